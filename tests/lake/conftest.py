import pytest

from buslake.lake.lake import Lake


@pytest.fixture
def lake(tmp_path):
    return Lake(str(tmp_path))
