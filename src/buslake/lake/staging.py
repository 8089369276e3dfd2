"""The files that one transaction has written but not yet committed.

Beside them lies the transaction's *lease*. Whoever clears them away deletes the lease first and then
spares them if there is a commit marker; the writer leaves its marker first and then commits only if
there is a lease. So, whatever their clocks say, no commit names a file that was cleared away.
"""

import itertools
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from buslake.errors import ConflictError
from buslake.lake.integrity import seal
from buslake.lake.log.keys import PENDING, STAGING, lease_key
from buslake.lake.log.records import UNIQUE_ENDING, DataFile
from buslake.lake.parquet.arrow_writer import W
from buslake.storage.base import Store, stamp_time, transfers

_SAFE_PATH = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)
_ID_DIGITS = 18


class Staged(NamedTuple):
    table: str
    key: str
    staged_key: str
    file: DataFile


class Staging:
    """Stores one transaction's files. They have no .parquet suffix yet, so a recursive glob passes them by."""

    def __init__(self, store: Store, commit_id: str) -> None:
        self._store = store
        self._id = commit_id
        self._serial = itertools.count()
        self._uploads: list[Future[None]] = []
        """The first is the lease's."""
        self._keys: set[str] = set()
        self._unsynced: list[str] = []
        self._lease_key = lease_key(commit_id)
        self._lock = threading.Lock()

    @contextmanager
    def create(self, into: list[Staged], table: str, name: str, begin: Callable[[Path], W]) -> Iterator[W]:
        """Write a file and add it to `into`, unless it ends with no rows. `wait` makes it durable."""
        if not _SAFE_PATH.fullmatch(f"{table}/{name}"):
            raise ValueError(f"{table}/{name} is not a safe path in the lake")
        key = f"{table}/{name}-{self._id}{next(self._serial):x}.parquet"
        staged_key = staged_key_of(key)
        self._take_lease()
        in_place = self._store.in_place(staged_key)
        writer = begin(in_place or self._store.scratch())
        try:
            yield writer
            file = writer.close()
        except BaseException:
            writer.abandon()
            raise
        if not file.parts:
            writer.path.unlink()
            return
        seal(writer.path, file)
        with self._lock:
            self._keys.add(staged_key)
            if in_place:
                self._unsynced.append(staged_key)
            else:
                self._uploads.append(transfers().submit(self._upload, writer.path, staged_key))
        into.append(Staged(table, key, staged_key, file))

    def wait(self) -> None:
        """Return once every file is stored durably, or raise what stopped one."""
        for upload in list(self._uploads):
            upload.result()
        with self._lock:
            self._store.sync(self._unsynced)
            self._unsynced.clear()

    def check_files(self) -> None:
        """Raise unless every file is stored and still there."""
        self.wait()
        if self._keys:
            listed = {entry.key for entry in self._store.walk(STAGING, after=f"{STAGING}/{self._id}")}
            if self._keys - listed:
                raise ConflictError("files that were staged for a commit have been deleted")

    def check_lease(self) -> None:
        """Raise if the files were cleared away. The commit's marker must be in place first."""
        if self._keys and not self._store.exists(self._lease_key):
            raise ConflictError("files that were staged for a commit have been cleared away")

    def discard(self, keep: frozenset[str] = frozenset()) -> None:
        """Delete staged files. Any that cannot be deleted now are swept by a later compaction."""
        wait(self._uploads)
        with suppress(OSError):
            self._store.each(self._store.delete, self._keys - keep)
        for held in (self._keys, self._uploads, self._unsynced):
            held.clear()

    def _take_lease(self) -> None:
        with self._lock:
            if not self._keys:
                if path := self._store.in_place(self._lease_key):
                    path.touch()  # it need not outlast a power cut, since its writer does not
                else:
                    self._uploads.append(transfers().submit(self._store.write, self._lease_key, b""))
                self._keys.add(self._lease_key)

    def _upload(self, path: Path, key: str) -> None:
        try:
            self._uploads[0].result()
            self._store.upload(path, key)
        finally:
            path.unlink(missing_ok=True)


def staged_key_of(key: str) -> str:
    """Where a file lay before its commit, or nothing if another tool wrote it."""
    ending = UNIQUE_ENDING.search(key)
    return f"{STAGING}/{ending[1]}.staged" if ending else ""


def sweep(store: Store, begun_before: float) -> int:
    """Delete what transactions that began before some time have staged, and return how many files that was.

    A transaction that is still alive then fails at its commit, and its step runs again.
    """
    names = [entry.key.rpartition("/")[2] for entry in store.walk(STAGING)]
    old = [name for name in names if stamp_time(name) < begun_before]
    store.each(store.delete, {lease_key(name[:_ID_DIGITS]) for name in old})
    committing = {entry.key[-_ID_DIGITS:] for entry in store.walk(PENDING)}
    doomed = [name for name in old if name[:_ID_DIGITS] not in committing and not name.endswith(".lease")]
    store.each(store.delete, [f"{STAGING}/{name}" for name in doomed])
    return len(doomed)
