"""Merging small files, and clearing away what no one needs any more."""

import math
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from buslake.errors import DamagedLakeError
from buslake.lake import staging
from buslake.lake.lake import Lake
from buslake.lake.log.keys import COMMITS, COMMITS_PER_FOLDER, COPIES, number_in
from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Snapshot

SMALL_BYTES = 32 << 20
TARGET_BYTES = 128 << 20
KEEP_LOG = timedelta(days=7)
KEEP_STAGED = timedelta(days=2)
_NEARLY_FULL_BYTES = 16 << 20
"""With less room than this, all that is staged counts as left over."""
_FILES_PER_COMMIT = 2000


class Merge(NamedTuple):
    lake: Lake
    tables: list[str]

    def __str__(self) -> str:
        return self.tables[0] + (f" and {len(self.tables) - 1} more" if len(self.tables) > 1 else "")


@dataclass
class Merged:
    before: int = 0
    after: int = 0
    damage: list[str] = field(default_factory=list)
    """Each damaged file that was met. The other files of its day were left as they are."""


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
            files += len(found)
            size += sum(file.size for file in found)
    return units


def merge_tables(unit: Merge) -> Merged:
    """Concatenate each day's small files. Rows keep their owners, so any input can still be replaced."""
    merged = Merged()
    with unit.lake.transaction("compact") as transaction:
        for table in unit.tables:
            for group in _groups(transaction.snapshot, table):
                try:
                    transaction.merge(table, group)
                except DamagedLakeError as error:
                    merged.damage.append(str(error))
                else:
                    merged.before += len(group)
                    merged.after += 1
        transaction.commit()
    return merged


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
            groups[-1][key] = file
            size += file.size
        yield from (group for group in groups if len(group) > 1)


def delete_leftovers(lake: Lake) -> int:
    """Delete what killed writers staged, and old commit records that checkpoints cover. Returns how many files."""
    store = lake.store
    head, _ = lake.snapshot_for_reading()  # files that were committed are now out of staging
    is_full = store.is_local and shutil.disk_usage(store.root).free < _NEARLY_FULL_BYTES
    swept = staging.sweep(store, math.inf if is_full else time.time() - KEEP_STAGED.total_seconds())
    cutoff = (datetime.now(UTC).replace(tzinfo=None) - KEEP_LOG).isoformat()
    covered = min([head.base.number, *lake.log.checkpoints.numbers()])
    for last in range(covered - covered % COMMITS_PER_FOLDER - 1, 0, -COMMITS_PER_FOLDER):
        if _committed_at(lake, last) < cutoff:
            records = [entry.key for folder in (COMMITS, COPIES) for entry in store.walk(folder)]
            old = [key for key in records if 0 < number_in(key) <= last]
            store.each(store.delete, old)
            return swept + len(set(map(number_in, old)))
    return swept


def _committed_at(lake: Lake, number: int) -> str:
    with suppress(DamagedLakeError):
        if commit := lake.log.read(number):
            return commit.time
    return ""
