"""Merging small files, and clearing away what no one needs any more."""

import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from buslake.lake.lake import Lake
from buslake.lake.log.commits import COMMITS, COMMITS_PER_FOLDER, commit_key
from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.lake.staging import STAGING
from buslake.lake.transaction import LEASE_S
from buslake.storage.base import stamp_time

SMALL_BYTES = 32 << 20
TARGET_BYTES = 128 << 20
KEEP_LOG = timedelta(days=7)
"""Far longer than a transaction may stay open, so no writer can take a pruned number for the next one."""
_FILES_PER_COMMIT = 2000


class Merge(NamedTuple):
    lake: Lake
    tables: list[str]

    def __str__(self) -> str:
        return ", ".join(self.tables)


class Merged(NamedTuple):
    before: int
    after: int


def plan_compaction(lake: Lake) -> list[Merge]:
    """The tables that have something to merge, in units of one commit each."""
    snapshot = lake.snapshot()
    units: list[Merge] = []
    files = size = 0
    for table in snapshot.names(FILES):
        if found := [file for group in _groups(snapshot, table) for file in group.values()]:
            if not units or files >= _FILES_PER_COMMIT or size >= TARGET_BYTES:
                units.append(Merge(lake, []))
                files = size = 0
            units[-1].tables.append(table)
            files, size = files + len(found), size + sum(file.size for file in found)
    return units


def merge_tables(unit: Merge) -> Merged:
    """Concatenate each day's small files. Rows keep their owners, so any input can still be replaced."""
    before = after = 0
    with unit.lake.transaction("compact") as transaction:
        for table in unit.tables:
            for group in _groups(transaction.snapshot, table):
                transaction.merge(table, group)
                before, after = before + len(group), after + 1
        transaction.commit()
    return Merged(before, after)


def _groups(snapshot: Snapshot, table: str) -> Iterator[dict[str, DataFile]]:
    alike: defaultdict[tuple[str, str], list[tuple[str, DataFile]]] = defaultdict(list)
    for key, file in snapshot.items(files_of(table)).items():
        if file.size < SMALL_BYTES:
            alike[key.rpartition("/")[0], file.schema].append((key, file))
    for files in alike.values():
        groups: list[dict[str, DataFile]] = [{}]
        size = 0
        for key, file in sorted(files, key=lambda item: item[1].span or (0, 0)):
            if size + file.size > TARGET_BYTES:
                groups.append({})
                size = 0
            groups[-1][key], size = file, size + file.size
        yield from (group for group in groups if len(group) > 1)


def delete_leftovers(lake: Lake) -> int:
    """Delete staged files that killed writers left, and old commits that checkpoints cover. Returns how many."""
    store = lake.store
    lake.snapshot()  # files that were committed are now out of staging
    oldest = time.time() - 2 * LEASE_S
    doomed = [entry.key for entry in store.walk(STAGING) if stamp_time(entry.key.rpartition("/")[2]) < oldest]
    cutoff = (datetime.now(UTC).replace(tzinfo=None) - KEEP_LOG).isoformat()
    covered = min(lake.log.checkpoints(), default=0)
    for last in range(covered - covered % COMMITS_PER_FOLDER - 1, 0, -COMMITS_PER_FOLDER):
        commit = lake.log.read(last)
        if commit is None or commit.time < cutoff:
            doomed += [entry.key for entry in store.walk(COMMITS) if entry.key <= commit_key(last)]
            break
    store.each(store.delete, doomed)
    return len(doomed)
