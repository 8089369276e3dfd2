"""The files that one transaction has written but not yet committed."""

import itertools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from buslake.lake.log.records import DataFile
from buslake.lake.parquet.arrow_writer import W
from buslake.storage.base import Store, transfers

STAGING = "_staging"
_SAFE_PATH = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)


class Staged(NamedTuple):
    table: str
    key: str
    staged_key: str
    file: DataFile


class Staging:
    """Staged files have no .parquet suffix, so that even a recursive glob passes them by."""

    def __init__(self, store: Store, commit_id: str) -> None:
        self._store = store
        self._id = commit_id
        self._serial = itertools.count()
        self._uploads: dict[str, Future[None]] = {}

    @contextmanager
    def create(self, into: list[Staged], table: str, name: str, begin: Callable[[Path], W]) -> Iterator[W]:
        """Write a file and add it to `into`, unless it ends with no rows. It is stored in the background."""
        if not _SAFE_PATH.fullmatch(f"{table}/{name}"):
            raise ValueError(f"{table}/{name} is not a safe path in the lake")
        writer = begin(self._store.scratch())
        try:
            yield writer
            file = writer.close()
        except BaseException:
            writer.abandon()
            raise
        if not file.parts:
            writer.path.unlink()
            return
        unique = f"{self._id}{next(self._serial):x}"
        staged = Staged(table, f"{table}/{name}-{unique}.parquet", f"{STAGING}/{unique}.staged", file)
        upload = transfers().submit(self._store.upload, writer.path, staged.staged_key)
        upload.add_done_callback(lambda _: writer.path.unlink(missing_ok=True))
        self._uploads[staged.staged_key] = upload
        into.append(staged)

    def wait(self) -> None:
        """Return once every file is stored, or raise what stopped one."""
        for upload in list(self._uploads.values()):
            upload.result()

    def discard(self, keep: frozenset[str] = frozenset()) -> None:
        """Delete staged files. Any that cannot be deleted now are swept by a later compaction."""
        wait(self._uploads.values())
        with suppress(OSError):
            self._store.each(self._store.delete, self._uploads.keys() - keep)
        self._uploads.clear()


def unstamped(table: str, key: str) -> str:
    """The name that a stored file was created with: its key without the table and the unique ending."""
    name = re.sub(r"(-[0-9a-f]{17,})?\.parquet$", "", key.removeprefix(f"{table}/"))
    return re.sub(r"[^\w/-]", "_", name, flags=re.ASCII)
