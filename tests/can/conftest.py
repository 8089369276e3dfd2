import pytest


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "input").mkdir()
    return tmp_path / "input"


@pytest.fixture
def lake(tmp_path):
    return tmp_path / "lake"
