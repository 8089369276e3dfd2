"""A store on S3, Google Cloud Storage or Azure Blob Storage, with each cloud's usual credentials."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, cast

import obstore
import obstore.store
from obstore import exceptions

from buslake.errors import SettingsError
from buslake.storage.base import Entry, Store, new_stamp

SCHEMES = ("s3", "gs", "az")
# The client rides out brief faults; longer ones fail the step, which the job retries.
RETRY: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=60)}
# The default of 30 s covers the whole body, which is too short for a large log on a slow line.
# Plain HTTP is only ever used if the user's own endpoint setting asks for it, as for MinIO.
CLIENT: Any = {"timeout": timedelta(minutes=15), "allow_http": True}


@contextmanager
def _translated(url: str) -> Iterator[None]:
    try:
        yield
    except exceptions.AlreadyExistsError as error:
        raise FileExistsError(url) from error
    except exceptions.BaseError as error:
        text = str(error).splitlines()[0]
        # A failed listing has no error type of its own, only its status in the text.
        if re.search(r"\b40[13] (Unauthorized|Forbidden)", text):
            raise SettingsError(f"{url}: access was refused; check the credentials") from None
        if "404 Not Found" in text:
            raise SettingsError(f"{url}: there is no such bucket or container") from None
        raise OSError(f"{url}: {text}") from error


@cache
def _client(root: str) -> obstore.store.ObjectStore:
    """One client per root keeps its connections and credentials from step to step."""
    options: dict[str, Any] = {"retry_config": RETRY, "client_options": CLIENT}
    if root.startswith("s3:") and not {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"} & os.environ.keys():
        options["credential_provider"] = _aws_credentials(root)
    try:
        client: obstore.store.ObjectStore = obstore.store.from_url(root, **options)
    except (exceptions.BaseError, ValueError) as error:
        raise SettingsError(f"{root}: {str(error).splitlines()[0]}") from error
    return client


def _aws_credentials(root: str) -> object:
    """obstore alone reads no profile and no single sign-on, so these come from AWS's own library."""
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        return Boto3CredentialProvider(ttl=timedelta(minutes=5))
    except (ValueError, BotoCoreError):
        raise SettingsError(
            f"{root}: no AWS credentials were found; set AWS_PROFILE or AWS_ACCESS_KEY_ID"
        ) from None


class CloudStore(Store):
    is_local = False

    def __init__(self, location: str) -> None:
        self.scheme = location.partition("://")[0]
        if self.scheme not in SCHEMES:
            raise SettingsError(f"{location}: expected a folder or an s3://, gs:// or az:// URL")
        self.root = location.rstrip("/")
        self._client = _client(self.root)

    def walk(self, folder: str = "", after: str = "") -> Iterator[Entry]:
        with _translated(self.url(folder)):
            for page in self._client.list(folder or None, offset=after or None, chunk_size=1000):
                yield from map(_entry, page)

    def stat(self, key: str) -> Entry:
        with _translated(self.url(key)):
            return _entry(self._client.head(key))._replace(key=key)

    def read(self, key: str) -> bytes:
        return bytes(self._fetch(key))

    def _fetch(self, key: str) -> obstore.Bytes:
        with _translated(self.url(key)):
            return self._client.get(key).bytes()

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

    def read_range(self, key: str, start: int, end: int) -> bytes:
        with _translated(self.url(key)):
            return bytes(self._client.get_range(key, start=start, end=end)) if start < end else b""


def _entry(meta: obstore.ObjectMeta) -> Entry:
    # Azure quotes an ETag in a header but not in a listing.
    stamp = (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"')
    return Entry(meta["path"], meta["size"], stamp)
