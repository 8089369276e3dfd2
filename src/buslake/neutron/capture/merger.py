"""Merges a stream's small files on a thread beside its capture, in commits of their own."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from buslake.errors import BuslakeError, ConflictError, DamagedLakeError
from buslake.lake.copying import CopyAbandonedError, abandoning_copies
from buslake.lake.lake import Lake
from buslake.lake.log.records import REJECTS, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.upkeep.tiers import FULL_BYTES, due_groups
from buslake.neutron import tables
from buslake.neutron.rows import day_folder

EVERY_UPDATES = 50
"""A merge deletes files under the queries that are running, so it is not done as often as it could be."""
REST_S = 2.0
BYTES_PER_S = 16 << 20
"""After a commit the thread rests, and the longer the more it has rewritten."""
_FILES_PER_COMMIT = 2000
_OF_RUNS = (tables.RUNS.folder, tables.RUN_STARTS.folder)
_OF_UPDATES = (*(table.folder for table in (*tables.OF_MESSAGES, tables.UPDATES, tables.GAPS)), REJECTS)

logger = logging.getLogger("buslake.capture")


class _Merged(NamedTuple):
    files: int = 0
    size: int = 0

    @property
    def is_full(self) -> bool:
        """Whether that is enough for one commit."""
        return self.files >= _FILES_PER_COMMIT or self.size >= 2 * FULL_BYTES


class Merger:
    """Its methods are for one thread at a time. A merge that fails changes nothing, and capture goes on."""

    def __init__(
        self, lake: Lake, stream_key: str, instrument: str, stop: threading.Event, remap: Callable[[], object]
    ) -> None:
        """`remap` is called after each commit in the background, since the mapping then names deleted files."""
        self._lake = lake
        self._stream_key = stream_key
        self._instrument = instrument
        self._stop = stop
        self._remap = remap
        self._updates = 0
        self._thread: threading.Thread | None = None
        self._ending = threading.Event()
        self._is_closed = False
        self._passed_over: set[str] = set()
        self.files_merged = 0
        self.damage: list[str] = []
        """Each damaged file that was met. The files that were to be merged with it stay as they are."""

    def count_update(self) -> None:
        """Note that an update was committed, and begin to merge if that is due. It never waits."""
        self._updates += 1
        if self._updates >= EVERY_UPDATES and not (self._thread and self._thread.is_alive()):
            self._updates = 0
            self._thread = threading.Thread(target=self._merge_all, name="buslake-merge")
            self._thread.start()

    def finish(self) -> None:
        """Make one last commit, unless a stop is requested. So captures of few updates leave few files too."""
        self._join()
        self._try_merge()

    def close(self) -> None:
        """Abandon the merge that is under way, if any."""
        self._is_closed = True
        self._join()

    def _join(self) -> None:
        self._ending.set()
        if self._thread:
            self._thread.join()

    def _merge_all(self) -> None:
        while (merged := self._try_merge()).files:
            try:
                if not self._ending.is_set():  # or else the job is about to do that
                    self._remap()
            except (BuslakeError, OSError) as error:
                logger.warning("the mapping is out of date after a merge: %s", error)
            if self._ending.wait(max(merged.size / BYTES_PER_S, REST_S)) or not merged.is_full:
                return

    def _try_merge(self) -> _Merged:
        try:
            with abandoning_copies(lambda: self._is_closed or self._stop.is_set()):
                return self._merge()
        except (ConflictError, CopyAbandonedError):  # the files are left for the next time
            pass
        except Exception as error:
            logger.warning("small files could not be merged: %s", error)
        return _Merged()

    def _merge(self) -> _Merged:
        """Merge as many groups as make one commit, the lightest first."""
        merged = _Merged()
        with self._lake.transaction("capture") as transaction:
            for table, group in sorted(self._groups(transaction.snapshot), key=lambda due: _size(due[1])):
                try:
                    transaction.merge(table, group)
                except DamagedLakeError as error:
                    logger.warning("%s", error)
                    self.damage.append(str(error))
                    self._passed_over.update(group)
                    continue
                merged = _Merged(merged.files + len(group), merged.size + _size(group))
                if merged.is_full:
                    break
            transaction.commit()
        self.files_merged += merged.files
        return merged

    def _groups(self, snapshot: Snapshot) -> Iterator[tuple[str, dict[str, DataFile]]]:
        today = day_folder(time.time_ns())
        for table in (*_OF_UPDATES, *_OF_RUNS):
            ours = {
                key: file
                for key, file in snapshot.items(files_of(table)).items()
                if key not in self._passed_over and any(self._owns(table, owner) for owner, _ in file.parts)
            }
            yield from ((table, group) for group in due_groups(table, ours, today))

    def _owns(self, table: str, owner: str) -> bool:
        if table in _OF_RUNS:
            return f"{owner}/".startswith(f"{self._instrument}/")
        return owner == self._stream_key


def _size(group: dict[str, DataFile]) -> int:
    return sum(file.size for file in group.values())
