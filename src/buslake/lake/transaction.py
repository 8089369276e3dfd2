"""One unit of work: files and records that become visible together or not at all."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Self, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from buslake.errors import BuslakeError, ConflictError
from buslake.lake.log import publish
from buslake.lake.log.commits import CommitLog
from buslake.lake.log.records import FILES, LAST_COMMITS, DataFile, LastCommit, Part, files_of
from buslake.lake.log.snapshot import DELETED, FORMAT, Changes, Commit, Section, Snapshot
from buslake.lake.parquet.arrow_writer import ArrowWriter, Encoding, W
from buslake.lake.parquet.rewrite import Period, Removal, copy_rows, owned_rows, stored_schema
from buslake.lake.staging import Staged, Staging, unstamped
from buslake.storage.base import new_stamp, stamp_time

LEASE_S = 24 * 3600
"""A transaction must commit within this time. Staged files twice as old count as abandoned."""
REPLACED = "_replaced"

T = TypeVar("T")


class Transaction:
    """Use it in a `with` block and end with `commit`; leaving the block early discards everything.

    Records that were read with `get` or changed with `put` or `delete` must be the same at the
    commit as in `snapshot`, or the commit raises ConflictError. That is what makes a job exactly
    once: put the record that says "this input is consumed" in the transaction that holds its rows.
    Files may be written from several threads at once.
    """

    def __init__(self, log: CommitLog, job: str, turn: threading.Lock) -> None:
        self._log, self._store, self._job, self._turn = log, log.store, job, turn
        self.id = new_stamp()
        self.snapshot = log.head()
        self._staging = Staging(log.store, self.id)
        self._added: list[Staged] = []
        self._removed: list[tuple[str, str, DataFile]] = []
        self._removals: defaultdict[str, Removal] = defaultdict(Removal)
        self._remainders: dict[str, list[Staged]] = {}
        self._changes: Changes = {}
        self._guarded: set[tuple[str, str]] = set()
        self._guarded_sections: set[str] = set()
        self._maybe_committed: frozenset[str] = frozenset()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._staging.discard(keep=self._maybe_committed)

    def get(self, section: Section[T], key: str) -> T | None:
        """A record as this transaction would leave it."""
        self._guarded.add((section.name, key))
        raw = self._changes.get(section.name, {}).get(key)
        if raw is None:
            return self.snapshot.get(section, key)
        return None if raw == DELETED else msgspec.json.decode(raw, type=section.record)

    def put(self, section: Section[T], key: str, record: T) -> None:
        self._guarded.add((section.name, key))
        self._set(section.name, key, record)

    def delete(self, section: Section[T], key: str) -> None:
        self._guarded.add((section.name, key))
        self._set(section.name, key, None)

    def declare(self, section: Section[T], key: str, record: T) -> None:
        """Like `put`, for a record on which writers need not agree: the last one stands."""
        if self.snapshot.raw(section.name, key) != msgspec.Raw(msgspec.json.encode(record)):
            self._set(section.name, key, record)

    def depend_on(self, section: Section[T]) -> None:
        """Conflict with any change to a section, new keys included."""
        self._guarded_sections.add(section.name)

    def create(
        self, table: str, name: str, schema: pa.Schema, encoding: Encoding
    ) -> AbstractContextManager[ArrowWriter]:
        """Write the file `<table>/<name>-<unique>.parquet`. A name may begin with `YYYY/MM/DD/`."""
        return self.create_with(table, name, lambda path: ArrowWriter(path, schema, encoding))

    def create_with(self, table: str, name: str, begin: Callable[[Path], W]) -> AbstractContextManager[W]:
        """`create`, for a source that encodes its rows itself."""
        return self._staging.create(self._added, table, name, begin)

    def write(
        self, table: str, name: str, rows: pa.Table, owners: str | list[Part], encoding: Encoding
    ) -> None:
        """`create`, for rows that are all at hand."""
        if rows.num_rows:
            with self.create(table, name, rows.schema, encoding) as writer:
                writer.write(rows, owners)

    def drop(self, owners: Iterable[str], tables: Iterable[str]) -> None:
        """Remove the rows that these owners have in these tables, but not those written here."""
        if owners := set(owners):
            for table in tables:
                self._removals[table].owners |= owners

    def drop_period(self, table: str, period: Period) -> None:
        """Like `drop`, for only those rows of an owner that lie within a period."""
        self._removals[table].periods.append(period)

    def merge(self, table: str, files: dict[str, DataFile]) -> None:
        """Replace files of one schema by a single one that holds their rows end to end."""
        if not self._removed:
            publish.finish(self._log, self.snapshot)
        try:
            self._copy(self._added, table, files, Removal())
        except FileNotFoundError:
            self._raise_unless_overtaken(table, files)
            raise ConflictError(f"another writer replaced a file of {table}") from None
        for key, file in files.items():
            self._guarded.add((FILES + table, key))
            self._removed.append((table, key, file))

    def commit(self) -> None:
        """Make the work visible and move its files into place. With nothing to do it does nothing."""
        if self.snapshot.number and not (self._changes or self._added or self._removed or self._removals):
            return
        self._staging.wait()
        with self._turn:  # threads of one process would only waste each other's attempts
            attempt = self._append()
        if attempt:
            publish.publish(self._log, *attempt)
            with suppress(OSError):  # the next commit tries again
                self._log.checkpoint_if_due(attempt[0])

    def _append(self) -> tuple[int, Commit] | None:
        while True:
            head = self._log.head()
            self._check(head)
            commit = self._prepare(head)
            if commit is None:
                continue
            if not commit.changes and head.number:
                return None
            commit.changes[LAST_COMMITS.name] = {
                self._job: msgspec.Raw(msgspec.json.encode(LastCommit(commit.time)))
            }
            number = head.number + 1
            self._store.write(publish.marker_key(number, self.id), b"")
            self._maybe_committed = frozenset(staged for staged, _ in commit.moves)
            if self._log.append(number, commit):
                return number, commit
            self._maybe_committed = frozenset()
            self._store.delete(publish.marker_key(number, self.id))

    def _check(self, head: Snapshot) -> None:
        if time.time() - stamp_time(self.id) > LEASE_S:
            raise ConflictError("the transaction was open for over a day, so its files may be gone")

        def moved(name: str) -> bool:
            return head.version(name) != self.snapshot.version(name)

        for name in filter(moved, self._guarded_sections):
            raise ConflictError(f"another writer changed {name} first")
        for name, key in self._guarded:
            if moved(name) and head.raw(name, key) != self.snapshot.raw(name, key):
                raise ConflictError(f"another writer committed {key} first")

    def _prepare(self, head: Snapshot) -> Commit | None:
        """The record to append after `head`, or None if the lake moved on meanwhile.

        Rows to drop are looked up now, not when they were asked for, so that a compaction or a
        neighbour's replacement in between costs one more rewrite instead of the whole unit of work.
        """
        added, removed = list(self._added), list(self._removed)
        touched = list(self._touched(head))
        if touched or removed:
            publish.finish(self._log, head)  # a file must be in place before it is read or removed
        for table, key, file in touched:
            if key not in self._remainders:
                remainder: list[Staged] = []
                try:
                    if not self._removals[table].empties(file):
                        self._copy(remainder, table, {key: file}, self._removals[table])
                except FileNotFoundError:
                    self._raise_unless_overtaken(table, [key])
                    return None
                self._remainders[key] = remainder
            if sum(staged.file.rows for staged in self._remainders[key]) < file.rows:
                added += self._remainders[key]
                removed.append((table, key, file))
        self._staging.wait()
        changes = {name: dict(records) for name, records in self._changes.items()}
        for table, key, _ in removed:
            changes.setdefault(FILES + table, {})[key] = DELETED
        for table, key, _, file in added:
            changes.setdefault(FILES + table, {})[key] = msgspec.Raw(msgspec.json.encode(file))
        return Commit(
            format=FORMAT,
            id=self.id,
            job=self._job,
            time=datetime.now(UTC).replace(tzinfo=None).isoformat(timespec="seconds"),
            changes=changes,
            moves=[(staged.staged_key, staged.key) for staged in added]
            + [(key, f"{REPLACED}/{key}") for _, key, file in removed if not file.digest],
            deletes=[key for _, key, file in removed if file.digest],
        )

    def _touched(self, head: Snapshot) -> Iterator[tuple[str, str, DataFile]]:
        for table, removal in self._removals.items():
            for key, file in head.items(files_of(table)).items():
                if removal.touches(file):
                    yield table, key, file

    def _copy(self, into: list[Staged], table: str, files: dict[str, DataFile], removal: Removal) -> None:
        def slices() -> Iterator[tuple[str, pa.Table]]:
            for key, file in files.items():
                with self._store.open(key) as stream:
                    for owner, rows in owned_rows(pq.ParquetFile(stream), file.parts):
                        yield owner, removal.apply(rows, owner).cast(schema)

        first = next(iter(files))
        try:
            with self._store.open(first) as stream:
                model = pq.ParquetFile(stream)
                schema, encoding = (
                    stored_schema(model),
                    Encoding.of(model, is_foreign=not files[first].digest),
                )
            begin = partial(ArrowWriter, schema=schema, encoding=encoding)
            with self._staging.create(into, table, unstamped(table, first), begin) as writer:
                copy_rows(slices(), writer)
        except pa.ArrowInvalid as error:
            raise BuslakeError(f"a file of {table} is damaged ({error}); run buslake verify") from error

    def _raise_unless_overtaken(self, table: str, keys: Iterable[str]) -> None:
        head = self._log.head()
        if all(head.get(files_of(table), key) for key in keys):
            raise BuslakeError(f"a committed file of {table} is missing; run buslake verify")

    def _set(self, name: str, key: str, record: object) -> None:
        self._changes.setdefault(name, {})[key] = msgspec.Raw(msgspec.json.encode(record))
