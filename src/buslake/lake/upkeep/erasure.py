"""Removing rows for good: from their tables, from spare copies of files, and from old commit records."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from buslake.errors import ConflictError, DamagedLakeError
from buslake.lake import staging
from buslake.lake.copying import count_selected, read_columns
from buslake.lake.lake import Lake
from buslake.lake.log import encoding
from buslake.lake.log.keys import ASIDE, COMMITS, COPIES, REPLACED, commit_key
from buslake.lake.log.markers import list_markers
from buslake.lake.log.records import FILES, REJECTS, DataFile, all_files, files_of, table_of
from buslake.lake.log.restart import stub
from buslake.lake.log.snapshot import UNSCRUBBED, Changes, Section
from buslake.lake.parquet.selection import FileSelection, Period, Rows, is_in
from buslake.lake.transaction import Transaction
from buslake.lake.upkeep.verification import strays
from buslake.storage.base import Entry

_RECORDS_AT_ONCE = 64


@dataclass(frozen=True)
class Selectors:
    """What to forget: the rows that meet all that is given."""

    inputs: tuple[str, ...] = ()
    """The spellings of one input, or of one folder of inputs."""
    tables: frozenset[str] | None = None
    """By their folders."""
    before: date | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    """The selectors that only some sources have, such as a device."""

    def has_input(self, path: str) -> bool:
        return not self.inputs or any(f"{path}/".startswith(f"{given.rstrip('/')}/") for given in self.inputs)

    def has_table(self, table: str) -> bool:
        return self.tables is None or table in self.tables

    @property
    def is_age_alone(self) -> bool:
        return self.before is not None and self == Selectors(before=self.before)

    @property
    def last_us(self) -> int:
        """The last selected moment, in microseconds since 1970."""
        return ((self.before or date.max) - date(1970, 1, 1)).days * 86_400 * 10**6 - 1

    def is_only(self, name: str) -> bool:
        return replace(self, names={}) == Selectors() and self.names.keys() == {name}


class Erasure:
    """One forgetting in the making. Each source names its rows here, and edits its records in the transaction."""

    def __init__(self, lake: Lake, transaction: Transaction, selectors: Selectors) -> None:
        self.transaction = transaction
        self.selectors = selectors
        self.store = lake.store
        self.inputs: set[str] = set()
        """The inputs that stay out from now on, whole or in part."""
        self.recognised = False
        """Whether the selectors name something that the lake knows, even if it is already forgotten."""
        self._lake = lake
        self._selections: defaultdict[str, list[Rows]] = defaultdict(list)
        self._in_spare_files: defaultdict[str, list[Rows]] = defaultdict(list)
        self._owners: dict[str, set[str]] = {}
        self._sections: set[str] = set()
        self._spares: defaultdict[str, list[Entry]] = defaultdict(list)
        for folder, depth in ((REPLACED, 1), (ASIDE, 2)):
            for entry in lake.store.walk(folder):
                self._spares[table_of(entry.key.split("/", depth)[-1])].append(entry)
        self.tables = sorted({*transaction.snapshot.names(FILES), *self._spares})
        """Every table that has files, if only spare ones."""
        transaction.keeps_foreign_files = False

    def drop(self, table: str, rows: Rows, in_spare_files: Rows | None = None) -> None:
        """Select some of a table's rows.

        A spare file records no owners, so it goes if it has rows that meet the rest of the selection, or
        that meet `in_spare_files` where that is given.
        """
        self._selections[table].append(rows)
        self._in_spare_files[table].append(in_spare_files or replace(rows, owners=None))
        self.transaction.drop_rows(table, rows)

    def scrub(self, section: Section[Any]) -> None:
        """Have the earlier versions of the records that change in a section overwritten, since they hold data."""
        self._sections.add(section.name)

    def count(self, table: str, *selections: Rows) -> Counter[str]:
        """How many rows of a table are selected, by owner."""
        counts: Counter[str] = Counter()
        for key, file in self.transaction.snapshot.items(files_of(table)).items():
            with self._expecting(key):
                counts.update(count_selected(self.store, key, FileSelection(key, file, selections)))
        return counts

    def read(self, table: str, columns: set[str], owner: str) -> Iterator[pa.Table]:
        """Some columns of one owner's rows."""
        for key, file in self.transaction.snapshot.items(files_of(table)).items():
            with self._expecting(key):
                yield from (
                    rows for its, rows in read_columns(self.store, key, file, columns) if its == owner
                )

    def owners_in(self, table: str) -> set[str]:
        if table not in self._owners:
            files = self.transaction.snapshot.items(files_of(table)).values()
            self._owners[table] = {owner for file in files for owner, _ in file.parts}
        return self._owners[table]

    def drop_rejects_of(self, owner: str, path: str) -> None:
        self.drop(REJECTS, Rows([owner]), in_spare_files=Rows(conditions=(is_in("path", [path]),)))

    def drop_old_rejects(self) -> None:
        """Select rejects by the time at which they were set aside, if only a table or an age was given."""
        selectors = self.selectors
        if replace(selectors, tables=None, before=None) == Selectors() and selectors.has_table(REJECTS):
            self.drop(REJECTS, Rows(period=Period("rejected_at", 0, selectors.last_us)))
            self.recognised = True

    def preview(self) -> Counter[str]:
        """The rows that would go, by table."""
        return +Counter({table: self.count(table, *rows).total() for table, rows in self._selections.items()})

    def refuse_unknown_files(self) -> None:
        """Raise if a top folder of the selection holds Parquet files of no commit, whose rows would stay."""
        folders = {
            "" if self.selectors.is_age_alone else table.partition("/")[0] for table in self._selections
        }
        listings = self.store.each(lambda folder: list(self.store.walk(folder)), folders)
        listed = [entry for entries in listings for entry in entries]
        if unknown := strays(self.store, listed, all_files(self._lake.snapshot())):
            raise DamagedLakeError(
                f"the lake does not know {self.store.url(unknown[0].key)}, which may hold such rows; "
                "run buslake repair first"
            )

    def spare_files(self) -> list[str]:
        """The files in REPLACED and ASIDE that may hold selected rows."""
        return [
            entry.key
            for table, selections in self._in_spare_files.items()
            for entry in self._spares.get(table, [])
            if self._may_hold(entry, selections)
        ]

    def commit(self, spare_files: list[str]) -> Counter[str]:
        """Remove it all in one commit, and return the rows that went, by table. Call `scrub_records` next."""
        for key in spare_files:
            self.transaction.delete_file(key)
        # `scrub_records` then writes a checkpoint, which keeps a repair from going back past the forgetting.
        if self._sections or self.inputs:
            self.transaction.put(UNSCRUBBED, self.transaction.id, sorted(self._sections))
        self.transaction.commit()
        return +self.transaction.rows_dropped

    def _expecting(self, key: str) -> AbstractContextManager[None]:
        return self._lake.expecting(key, ConflictError(f"another writer replaced {key}"))

    def _may_hold(self, entry: Entry, selections: list[Rows]) -> bool:
        selection = FileSelection(entry.key, DataFile(entry.size, "", (("", 1),)), selections)
        if not selection.columns:
            return bool(selection)
        try:
            with self.store.open_ranged(entry) as stream:
                file = pq.ParquetFile(stream)
                columns = sorted(selection.columns.intersection(file.schema_arrow.names))
                batches = file.iter_batches(columns=columns)
                return any(selection.mask("", pa.Table.from_batches([rows])).any() for rows in batches)
        except (pa.ArrowException, OSError, ValueError):  # what cannot be read may hold anything
            return True


def scrub_records(lake: Lake) -> int:
    """Overwrite what old checkpoints and commit records still hold of forgotten data. Returns how many records."""
    head = lake.snapshot()
    pending = head.items(UNSCRUBBED)
    if not pending:
        return 0
    lake.log.write_checkpoint(head, keep_older=False)
    stored = {*lake.log.numbers(COMMITS), *lake.log.numbers(COPIES)} if any(pending.values()) else set()
    numbers = sorted((number for number in stored if number <= head.number), reverse=True)
    count = 0
    for number, data in _scrubbed(lake, numbers, pending):
        for folder in (COPIES, COMMITS):  # a rerun judges by the latter
            lake.store.write(commit_key(number, folder), data)
        count += 1
    with lake.transaction("forget") as transaction:
        for commit_id in pending:
            transaction.delete(UNSCRUBBED, commit_id)
        transaction.commit()
    lake.log.write_checkpoint(lake.log.head())
    return count


def _scrubbed(lake: Lake, numbers: list[int], pending: dict[str, list[str]]) -> Iterator[tuple[int, bytes]]:
    """The records that change, newest first. Each gets the forgetting's values, so the log adds up as before."""
    successors: Changes = {}

    def read(number: int) -> Any:
        try:
            return lake.log.read(number)
        except DamagedLakeError as error:
            return error

    for start in range(0, len(numbers), _RECORDS_AT_ONCE):
        some = numbers[start : start + _RECORDS_AT_ONCE]
        for number, commit in zip(some, lake.store.each(read, some), strict=True):
            if isinstance(commit, DamagedLakeError):
                yield number, stub("")
            elif commit:
                outdated = [
                    (name, key)
                    for name in commit.changes.keys() & successors.keys()
                    for key, raw in commit.changes[name].items()
                    if successors[name].get(key, raw) != raw
                ]
                for name, key in outdated:
                    commit.changes[name][key] = successors[name][key]
                if outdated:
                    yield number, encoding.encode(commit)
                forgettings = commit.changes.get(UNSCRUBBED.name, {})
                for name in (name for key in forgettings for name in pending.get(key, [])):
                    successors[name] = commit.changes.get(name, {}) | successors.get(name, {})


def sweep_all_staged(lake: Lake) -> int:
    """Delete all that is staged, since a killed run may have left copies of forgotten rows there."""
    lake.snapshot()
    if list_markers(lake.log):  # a marker shields its files, and may hold frames, until a record voids it
        with lake.transaction("forget") as transaction:
            transaction.commit(even_if_empty=True)
        lake.snapshot()
    return staging.sweep(lake.store, math.inf)
