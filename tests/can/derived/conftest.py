import pytest

from tests.can.builders import decode, put
from tests.can.derived.journeys import RULES, journey, split_up


@pytest.fixture(scope="session", params=range(3))
def decoded(request, tmp_path_factory):
    frames, said = journey(request.param)
    folder, logs = tmp_path_factory.mktemp("input"), split_up(frames, request.param)
    lake = tmp_path_factory.mktemp("lake")
    assert not decode(put(folder, RULES | logs), lake).failed
    return lake, said, logs, request.param
