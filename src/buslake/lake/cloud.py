"""A store on S3, Google Cloud Storage or Azure Blob Storage, with each cloud's usual credentials."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import obstore
import obstore.store
from obstore import exceptions

from buslake.errors import SettingsError
from buslake.lake.store import Entry, Store, new_stamp

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SCHEMES = ("s3", "gs", "az")
# The client rides out brief faults; longer ones fail the step, which the job retries.
RETRY: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=60)}
# The default of 30 s covers the whole body, which is too short for a large log on a slow line.
CLIENT: Any = {"timeout": timedelta(minutes=15)}


@contextmanager
def _translated(url: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError) as error:
        raise SettingsError(f"{url}: access was refused; check the credentials") from error
    except exceptions.AlreadyExistsError as error:
        raise FileExistsError(url) from error
    except exceptions.BaseError as error:
        raise OSError(f"{url}: {str(error).splitlines()[0]}") from error


@cache
def _client(root: str) -> obstore.store.ObjectStore:
    """One client per root keeps its connections and credentials from step to step."""
    try:
        return obstore.store.from_url(root, retry_config=RETRY, client_options=CLIENT)
    except (exceptions.BaseError, ValueError) as error:
        raise SettingsError(f"{root}: {str(error).splitlines()[0]}") from error


class CloudStore(Store):
    is_local = False

    def __init__(self, location: str) -> None:
        self.scheme = location.partition("://")[0]
        if self.scheme not in SCHEMES:
            raise SettingsError(f"{location}: expected a folder or an s3://, gs:// or az:// URL")
        self.root = location.rstrip("/")
        self._client = _client(self.root)

    def walk(self, folder: str = "") -> Iterator[Entry]:
        with _translated(self.url(folder)):
            for page in self._client.list(folder or None, chunk_size=1000):
                yield from map(_entry, page)

    def stat(self, key: str) -> Entry:
        with _translated(self.url(key)):
            return _entry(self._client.head(key))._replace(key=key)

    def read(self, key: str) -> bytes:
        with _translated(self.url(key)):
            return bytes(self._client.get(key).bytes())

    def open(self, key: str) -> BinaryIO:
        copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        with _translated(self.url(key)):
            copy.writelines(self._client.get(key).stream())
        copy.seek(0)
        return cast(BinaryIO, copy)

    def write(self, key: str, data: bytes) -> None:
        with _translated(self.url(key)):
            self._client.put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        with suppress(FileExistsError), _translated(self.url(key)):
            self._client.put(key, data, mode="create")
            return True
        return False

    def scratch(self) -> Path:
        return Path(tempfile.gettempdir(), f"buslake-{new_stamp()}.draft")

    def upload(self, path: Path, key: str) -> None:
        with _translated(self.url(key)):
            self._client.put(key, path)
        path.unlink()

    def move(self, key: str, target: str) -> None:
        with _translated(self.url(key)):
            self._client.copy(key, target)
        self.delete(key)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), _translated(self.url(key)):
            self._client.delete(key)

    def attach(self, connection: DuckDBPyConnection) -> None:
        from obstore.fsspec import FsspecStore

        filesystem = FsspecStore(cast(Any, self.scheme), retry_config=RETRY)
        connection.register_filesystem(filesystem)


def _entry(meta: obstore.ObjectMeta) -> Entry:
    # Azure quotes an ETag in a header but not in a listing.
    stamp = (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"')
    return Entry(meta["path"], meta["size"], stamp)
