"""A store on S3, Google Cloud Storage or Azure Blob Storage, with each cloud's usual credentials."""

from __future__ import annotations

import errno
import io
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any, BinaryIO, cast
from urllib.parse import quote

import obstore
import obstore.store
from obstore import exceptions

from buslake.errors import SettingsError
from buslake.storage import raw_listing
from buslake.storage.base import Entry, OnError, Store, new_stamp
from buslake.storage.failures import BeyondEndError, OddKeyError, translated

SCHEMES = ("s3", "gs", "az")
# The client rides out brief faults; longer ones fail the step, which the job retries.
RETRY: Any = {"max_retries": 4, "retry_timeout": timedelta(seconds=60)}
# The default of 30 s covers the whole body, which is too short for a large log on a slow line.
# Plain HTTP is only ever used if the user's own endpoint setting asks for it, as for MinIO.
CLIENT: Any = {"timeout": timedelta(minutes=15), "allow_http": True}
# The pauses between looks at a copy that Azure has accepted but not finished.
COPY_WAITS_S: tuple[float, ...] = (0.1, 0.2, 0.5, 1, 2, 4, 8)

_TAIL_BYTES = 1 << 16
_UNADDRESSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]|(^|/)\.{0,2}(/|$)")
_KEY_RULE = "cannot hold a control character, or a part that is empty, '.' or '..'"
# obstore takes these words for an error in the reply that ends a multipart upload, which echoes the key.
_ERROR_WORDS = re.compile("InternalError|SlowDown")


@cache
def _client(root: str) -> obstore.store.ObjectStore:
    """The client for a root. It is shared, so that connections and credentials last from step to step."""
    options: dict[str, Any] = {"retry_config": RETRY, "client_options": CLIENT}
    if root.startswith("s3:"):
        from buslake.storage import aws

        options |= aws.store_options(root)
    try:
        client: obstore.store.ObjectStore = obstore.store.from_url(quote(root, safe=":/@"), **options)
    except (exceptions.BaseError, ValueError) as error:
        raise SettingsError(f"{root}: {str(error).splitlines()[0]}") from error
    return client


class CloudStore(Store):
    """The prefix in a URL is taken literally, as the clouds' own commands take it: `%20` is no space."""

    is_local = False

    def __init__(self, location: str) -> None:
        self.root = location.rstrip("/")
        self.scheme, _, path = self.root.partition("://")
        self._bucket, slash, prefix = path.partition("/")
        if self.scheme not in SCHEMES or not re.fullmatch(r"[\w.@$-]+", self._bucket, re.ASCII):
            raise SettingsError(f"{location}: expected a folder or an s3://, gs:// or az:// URL")
        if _UNADDRESSABLE.search(path):
            raise SettingsError(f"{location!r}: a prefix {_KEY_RULE}")
        if self.scheme == "az" and "\\" in prefix:
            raise SettingsError(f"{location}: Azure turns a backslash into a slash; write a slash")
        self._prefix = prefix + slash
        self._client = _client(self.root)
        self._uploaded: dict[str, Entry] = {}
        """Most uploads are moved soon after, which then need not ask for their size and ETag."""

    def walk(self, folder: str = "", after: str = "", on_error: OnError | None = None) -> Iterator[Entry]:
        start = f"{folder}/" if folder else ""
        given: set[str] = set()
        try:
            for entry in self._list(start, after):
                given.add(entry.key)
                yield entry
        except OddKeyError as error:
            for entry in self._list_raw(start, error):
                is_placeholder = not entry.size and f"/{entry.key}".endswith("/")
                if entry.key <= after or entry.key in given or is_placeholder:
                    continue
                if not _UNADDRESSABLE.search(entry.key):
                    yield entry
                elif on_error:
                    on_error(entry.key, OSError(errno.EINVAL, f"a key {_KEY_RULE}; rename it"))

    def _list(self, start: str, after: str) -> Iterator[Entry]:
        """List with obstore, which shows the placeholder of a folder `a/` as an empty file `a`."""
        empty: list[Entry] = []
        folders: set[str] = set()
        with translated(self.url(start), "list"):
            for page in self._client.list(start[:-1] or None, offset=after or None, chunk_size=1000):
                for entry in map(_entry, page):
                    folders.add(entry.key.rpartition("/")[0])
                    # Some servers ignore the offset.
                    if entry.key <= after or not entry.key.startswith(start):
                        continue
                    if entry.size:
                        yield entry
                    else:
                        empty.append(entry)
        doubtful = [entry for entry in empty if entry.key not in folders]
        # Not on the shared threads, since a caller may itself be running on them.
        with ThreadPoolExecutor(16) as threads:
            yield from compress(doubtful, threads.map(self._is_empty_file, doubtful))

    def _is_empty_file(self, entry: Entry) -> bool:
        try:
            return not self.stat(entry.key).size
        except FileNotFoundError:
            return False
        except PermissionError:
            return True  # whoever reads it will report that

    def _list_raw(self, start: str, cause: OddKeyError) -> Iterator[Entry]:
        lister = {"s3": raw_listing.list_s3, "az": raw_listing.list_azure}.get(self.scheme)
        if lister:
            with suppress(NotImplementedError):
                for entry in lister(self.url(start), self._bucket, self._prefix + start):
                    yield entry._replace(key=entry.key.removeprefix(self._prefix))
                return
        raise SettingsError(f"{cause}; rename or delete that object") from cause

    def stat(self, key: str) -> Entry:
        try:
            with translated(self.url(key), "read"):
                return _entry(self._client.head(key))._replace(key=key)
        except PermissionError:
            # The reply to a HEAD has no error code. That to a GET tells if the credentials are at fault.
            self.read_range(key, 0, 1)
            raise

    def read(self, key: str) -> bytes:
        return bytes(self._fetch(key))

    def _fetch(self, key: str) -> obstore.Bytes:
        with translated(self.url(key), "read"):
            return self._client.get(key).bytes()

    def read_range(self, key: str, start: int, end: int) -> bytes:
        if start < end:
            with suppress(BeyondEndError), translated(self.url(key), "read"):
                return bytes(self._client.get_range(key, start=start, end=end))
        return b""

    def open(self, key: str) -> BinaryIO:
        with ExitStack() as on_failure:
            copy = on_failure.enter_context(tempfile.TemporaryFile())
            with translated(self.url(key), "read"):
                copy.writelines(self._client.get(key).stream())
            copy.seek(0)
            on_failure.pop_all()
        return cast(BinaryIO, copy)

    def open_ranged(self, entry: Entry) -> BinaryIO:
        return cast(BinaryIO, _RangedReader(self, entry))

    def write(self, key: str, data: bytes) -> None:
        self._put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        with suppress(FileExistsError), translated(self.url(key), "change"):
            self._client.put(key, data, mode="create")
            return True
        return False

    def scratch(self) -> Path:
        return Path(tempfile.gettempdir(), f"buslake-{new_stamp()}.draft")

    def upload(self, path: Path, key: str) -> None:
        if e_tag := self._put(key, path):
            self._uploaded[key] = Entry(key, path.stat().st_size, e_tag.strip('"'))
        path.unlink()

    def _put(self, key: str, content: bytes | Path) -> str | None:
        self._uploaded.pop(key, None)
        multipart = False if _ERROR_WORDS.search(self.url(key)) else None
        with translated(self.url(key), "change"):
            return self._client.put(key, content, use_multipart=multipart)["e_tag"]

    def move(self, key: str, target: str) -> None:
        """Copy, check and delete. The check is needed because obstore does not read a copy's outcome."""
        source = self._uploaded.pop(key, None) or self.stat(key)
        arrived = self._copy_on_azure(source, target) if self.scheme == "az" else self._copy(source, target)
        if not arrived:
            self.stat(key)  # raises FileNotFoundError if another process has moved the file meanwhile
            raise OSError(f"{self.url(target)}: the copy did not arrive whole, so {key} was kept")
        self.delete(key)

    def _copy(self, source: Entry, target: str) -> bool:
        """Copy a file, and tell whether it arrived. S3 may report a failure inside a 200 reply."""
        self._request_copy(source.key, target, overwrite=True)
        return self._holds(target, source)

    def _copy_on_azure(self, source: Entry, target: str) -> bool:
        """Copy a file, and tell whether it arrived. Azure keeps the target empty while a copy is pending.

        So a finished copy is never made again: the process that made it may be deleting the source.
        """
        try:
            self._request_copy(source.key, target, overwrite=False)
            if (copy := self._stat_if_present(target)) and copy.size == source.size:
                return True
        except FileExistsError:
            if self._holds(target, source):
                return True
            with suppress(FileExistsError):  # another process's copy is pending
                self._request_copy(source.key, target, overwrite=True)
        for wait_s in COPY_WAITS_S:
            time.sleep(wait_s)
            self.stat(source.key)  # a copy cannot finish without its source
            if self._holds(target, source):
                return True
        return False

    def _request_copy(self, key: str, target: str, overwrite: bool) -> None:
        with translated(self.url(key), "change"):
            self._client.copy(key, target, overwrite=overwrite)

    def _holds(self, target: str, source: Entry) -> bool:
        """Whether the target is a copy of the source, and not an older file of the same size.

        On S3 a copy keeps the ETag, unless the file came in parts or is encrypted. Otherwise the ends
        are compared, which hold a Parquet file's footer.
        """
        copy = self._stat_if_present(target)
        if not copy or copy.size != source.size:
            return False
        if copy.stamp == source.stamp:
            return True
        tail = (max(0, source.size - _TAIL_BYTES), source.size)
        return self.read_range(source.key, *tail) == self.read_range(target, *tail)

    def _stat_if_present(self, key: str) -> Entry | None:
        with suppress(FileNotFoundError):
            return self.stat(key)
        return None

    def delete(self, key: str) -> None:
        self._uploaded.pop(key, None)
        try:
            self._request_delete(key)
        except OSError:
            # obstore does not repeat a delete whose connection was reset, though that is safe.
            self._request_delete(key)

    def _request_delete(self, key: str) -> None:
        with suppress(FileNotFoundError), translated(self.url(key), "change"):
            self._client.delete(key)


class _RangedReader(io.RawIOBase):
    """Makes one request for each read. obstore's own reader spends another on the size, and reads ahead."""

    def __init__(self, store: Store, entry: Entry) -> None:
        self._store = store
        self._entry = entry
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._entry.size}[whence]
        if origin + offset < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start", self._store.url(self._entry.key))
        self._position = origin + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read_to(self._position + len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._read_to(self._entry.size)

    def _read_to(self, end: int) -> bytes:
        data = self._store.read_range(self._entry.key, self._position, min(end, self._entry.size))
        self._position += len(data)
        return data


def _entry(meta: obstore.ObjectMeta) -> Entry:
    # Azure quotes an ETag in a header but not in a listing.
    stamp = (meta["e_tag"] or meta["last_modified"].isoformat()).strip('"')
    return Entry(meta["path"], meta["size"], stamp)
