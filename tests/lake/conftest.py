import secrets

import pytest

from tests import servers
from tests.support import need


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    need(servers.MINIO, "needs MinIO")
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture(scope="session")
def az():
    need(servers.AZURITE, "needs Azurite")
    with servers.azurite() as port:
        yield port


@pytest.fixture(params=["disk", "s3", "az"])
def place(request, tmp_path, monkeypatch):
    """An empty folder on each kind of store."""
    if request.param == "disk":
        return str(tmp_path / "place")
    for name, value in servers.credentials(request.getfixturevalue(request.param)).items():
        monkeypatch.setenv(name, value)
    return f"{request.param}://{servers.BUCKET}/{secrets.token_hex(4)}"
