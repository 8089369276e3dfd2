"""The lake as its users meet it: a snapshot to read, or a transaction to write."""

from __future__ import annotations

import errno
import os
import threading
import weakref
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from buslake.errors import SettingsError
from buslake.lake.log import publish
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.records import files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.storage import open_store

if TYPE_CHECKING:
    from buslake.lake.transaction import Transaction

_open: weakref.WeakValueDictionary[str, Lake] = weakref.WeakValueDictionary()


class Lake:
    """Safe to share between threads. Opening one writes nothing; the first commit creates the lake."""

    def __init__(self, location: str) -> None:
        self.store = open_store(location)
        if self.store.is_local and os.path.isfile(self.store.root):
            raise SettingsError(f"{location} is a file; a lake is a folder")
        self.log = CommitLog(self.store)
        self._turn = threading.Lock()

    @classmethod
    def shared(cls, location: str) -> Lake:
        """The instance that this process already holds for a location, if any, with its state loaded.

        A job keeps one alive while it runs, so that its steps need not each read the log anew.
        """
        lake = cls(location)
        return _open.setdefault(lake.store.root, lake)

    @classmethod
    def existing(cls, location: str) -> Lake:
        lake = cls(location)
        if not lake.log.head().number:
            raise SettingsError(
                f"{location} is not a lake: nothing was committed there. To take over Parquet files that "
                "another tool wrote, run buslake map on it"
            )
        return lake

    def snapshot(self) -> Snapshot:
        """The latest state, with all of its files in place."""
        head = self.log.head()
        publish.finish(self.log, head)
        return head

    def snapshot_for_reading(self) -> tuple[Snapshot, dict[str, str]]:
        """Like `snapshot`, but a reader that may not write gets the files still staged, by final key."""
        head = self.log.head()
        try:
            publish.finish(self.log, head)
        except (OSError, SettingsError) as error:
            if isinstance(error, OSError) and error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            waiting = {entry.key for entry in self.store.walk("_staging")}
            commits = [commit for _, _, commit in publish.unpublished(self.log, head) if commit]
            return head, {key: staged for c in commits for staged, key in c.moves if staged in waiting}
        return head, {}

    def size_of(self, key: str) -> int:
        """A file's size, from its record if it has one, which spares a request."""
        tables = (files_of(str(folder)) for folder in PurePosixPath(key).parents)
        file = next(filter(None, (self.log.known.get(table, key) for table in tables)), None)
        return file.size if file else self.store.stat(key).size

    def transaction(self, job: str) -> Transaction:
        from buslake.lake.transaction import Transaction

        return Transaction(self.log, job, self._turn)

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _unpickle, (self.store.root,)


def _unpickle(location: str) -> Lake:
    return Lake.shared(location)
