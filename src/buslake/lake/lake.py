"""The lake as its users meet it: a snapshot to read, or a transaction to write."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from buslake.errors import DamagedLakeError, SettingsError
from buslake.lake.integrity import Fault, damage_error
from buslake.lake.log import publish
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.keys import ASIDE, REPLACED, STAGING
from buslake.lake.log.records import UNIQUE_ENDING, files_of, table_of
from buslake.lake.log.snapshot import Snapshot
from buslake.storage import open_store

if TYPE_CHECKING:
    from buslake.lake.transaction import Transaction

_open: weakref.WeakValueDictionary[str, Lake] = weakref.WeakValueDictionary()
_received: deque[Lake] = deque(maxlen=1)
"""Keeps a remote worker's lake alive between its tasks, each of which would otherwise read the log anew."""


class Lake:
    """A lake at one location. Threads may share it. Opening it writes nothing; the first commit creates it."""

    def __init__(self, location: str) -> None:
        self.store = open_store(location)
        if self.store.is_local and os.path.isfile(self.store.root):
            raise SettingsError(f"lake: {location!r} is a file; a lake is a folder")
        self.log = CommitLog(self.store)
        self._commit_lock = threading.Lock()

    @classmethod
    def shared(cls, location: str) -> Lake:
        """The instance that this process already holds for a location, if any, with its state loaded.

        A job keeps one alive while it runs, so that its steps need not each read the log anew.
        """
        lake = cls(location)
        if lake.store.is_local and {"?", "\\"} & set(lake.store.root):
            raise SettingsError(
                f"lake: {lake.store.root!r}: DuckDB cannot write under a path with ? or \\; choose another folder"
            )
        return _open.setdefault(lake.store.root, lake)

    @classmethod
    def existing(cls, location: str) -> Lake:
        lake = cls(location)
        if not lake.log.head().number:
            lake._refuse_if_log_is_lost()
            raise SettingsError(
                f"lake: {location!r} is not a lake: nothing was committed there. Check the path, or run map "
                "to take over Parquet files that another tool wrote"
            )
        return lake

    def snapshot(self) -> Snapshot:
        """The latest state, with all of its files in place."""
        head = self.log.head()
        publish.finish(self.log, head)
        return head

    def snapshot_for_reading(self) -> tuple[Snapshot, dict[str, str]]:
        """Like `snapshot`, but a reader that cannot write gets the files still staged, by final key."""
        head = self.log.head()
        try:
            publish.finish(self.log, head)
        except (OSError, SettingsError):
            waiting = {entry.key for entry in self.store.walk(STAGING)}
            commits = [
                record.share_of(marker.id) for marker, record in publish.unpublished(self.log, head)[0]
            ]
            return head, {key: staged for c in commits for staged, key in c.moves if staged in waiting}
        return head, {}

    def still_faulty(self, faults: Mapping[str, Fault]) -> dict[str, Fault]:
        """Leave out the files that a writer has removed since they were looked for."""
        head = self.log.head() if faults else self.log.known
        return {key: fault for key, fault in faults.items() if head.get(files_of(table_of(key)), key)}

    @contextmanager
    def expecting(self, key: str, if_replaced: Exception) -> Iterator[None]:
        """Report a file that is not found as damage, unless a writer has removed it."""
        try:
            yield
        except FileNotFoundError:
            is_lost = self.still_faulty({key: "missing"})
            raise (damage_error(self.store, key, "missing") if is_lost else if_replaced) from None

    def transaction(self, job: str, snapshot: Snapshot | None = None) -> Transaction:
        """Begin a unit of work on the latest state, or on one that the caller has just looked at."""
        from buslake.lake.transaction import Transaction

        if snapshot is None:
            snapshot = self.log.head()
            if not snapshot.number:
                self._refuse_if_log_is_lost()
        return Transaction(self.log, job, self._commit_lock, snapshot)

    def renew_checkpoints(self, job: str) -> None:
        """Replace all checkpoints by two new ones, with an empty commit between them."""
        self.log.write_checkpoint(self.log.head(), keep_older=False)
        with self.transaction(job) as transaction:
            transaction.commit(even_if_empty=True)
        self.log.write_checkpoint(self.log.head())

    def has_files_of_ours(self) -> bool:
        return any(
            UNIQUE_ENDING.search(entry.key) and not entry.key.startswith((ASIDE, REPLACED))
            for entry in self.store.walk(on_error=lambda *_: None)
        )

    def _refuse_if_log_is_lost(self) -> None:
        """Raise if there are files of ours but no log. A new log beside them would store every row a second time."""
        if self.has_files_of_ours() and not self.log.head().number:
            raise DamagedLakeError(
                f"{self.store.root!r} holds a lake's files, but its commit log _lake is gone; restore that "
                "from a backup, or run buslake repair"
            )

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return _unpickle, (self.store.root,)


def _unpickle(location: str) -> Lake:
    _received.append(lake := Lake.shared(location))
    return lake
