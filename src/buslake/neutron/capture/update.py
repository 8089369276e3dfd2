"""An update, which is one commit of a capture. Messages are written as they come, so memory stays flat."""

import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Self

import numpy as np
import pyarrow as pa
from confluent_kafka import Message
from msgspec.structs import replace

from buslake.lake.log.records import REJECTS, InputRecord
from buslake.lake.parquet.arrow_writer import ArrowWriter
from buslake.lake.rejects import Reject, write_rejects
from buslake.lake.transaction import Transaction
from buslake.neutron.capture.event_writer import EventWriter
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import (
    INPUTS,
    RECORDED_DAYS,
    OffsetRanges,
    UpdateRecord,
    recorded_days,
    source_path,
    updates_of,
)
from buslake.neutron.rows import encoding_of, file_name, from_dicts, schema_of, update_rows
from buslake.neutron.schemas.batch import MessageBatch
from buslake.neutron.schemas.registry import decode
from buslake.neutron.schemas.run_control import RunCommand
from buslake.neutron.tables import EVENTS, GAPS, MINUTE_NS, PULSE_MESSAGES, UPDATES, StoredTable

ROW_GROUP_BYTES = 12 << 20
FILE_BYTES = 256 << 20
"""Both count Arrow's memory. Events take about a third of that on disk."""
FULL_AT_BYTES = 2 << 30
FULL_AT_REJECT_BYTES = 32 << 20

_REJECT_OVERHEAD_BYTES = 500


@dataclass
class CaptureCounts:
    """What some messages amounted to. `rows` is by table, and `raw` by the schemas that were kept raw."""

    messages: int = 0
    payload_bytes: int = 0
    rejected: int = 0
    rows: Counter[str] = field(default_factory=Counter)
    raw: Counter[str] = field(default_factory=Counter)

    @property
    def events(self) -> int:
        return self.rows[EVENTS.name]

    def add(self, other: "CaptureCounts") -> None:
        self.messages += other.messages
        self.payload_bytes += other.payload_bytes
        self.rejected += other.rejected
        self.rows += other.rows
        self.raw += other.raw


@dataclass
class _OpenFile:
    stack: ExitStack
    writer: ArrowWriter | EventWriter
    size: int = 0


def _abandon(file: _OpenFile) -> None:
    """Delete an unfinished file, by leaving its context as an error would."""
    file.stack.__exit__(InterruptedError, InterruptedError(), None)


class _TableWriter:
    """Gathers one table's rows into row groups, from any number of threads.

    A file's writer is not thread-safe, so a thread takes a file out of `_idle` for as long as it writes.
    """

    def __init__(self, transaction: Transaction, table: StoredTable, owner: str, name: str | None) -> None:
        self._transaction = transaction
        self._table = table
        self._owner = owner
        self._name = name
        self._lock = threading.Lock()
        self._buffered: list[pa.Table] = []
        self._buffered_bytes = 0
        self._idle: list[_OpenFile] = []

    def add(self, rows: pa.Table) -> None:
        with self._lock:
            self._buffered.append(rows)
            self._buffered_bytes += rows.nbytes
            if len(self._buffered) > 64:  # a slow stream brings a few rows at a time
                self._buffered = [pa.concat_tables(self._buffered).combine_chunks()]
        self._write(ROW_GROUP_BYTES)

    def close(self) -> None:
        self._write(0)
        while self._idle:
            self._idle.pop().stack.close()

    def abandon(self) -> None:
        while self._idle:
            _abandon(self._idle.pop())

    def _write(self, at_bytes: int) -> None:
        """Write the buffered rows as a row group, if they amount to `at_bytes`."""
        with self._lock:
            if not self._buffered or self._buffered_bytes < at_bytes:
                return
            buffered = self._buffered
            size = self._buffered_bytes
            self._buffered = []
            self._buffered_bytes = 0
            file = self._idle.pop() if self._idle else self._create()
        try:
            # One chunk has one dictionary; a second would switch the column to plain encoding.
            file.writer.write(pa.concat_tables(buffered).combine_chunks(), self._owner)
            file.size += size
        except BaseException:
            _abandon(file)  # a failed write leaves its writer in no state to be used again
            raise
        if file.size >= FILE_BYTES:
            file.stack.close()
        else:
            with self._lock:
                self._idle.append(file)

    def _create(self) -> _OpenFile:
        stack = ExitStack()
        table = self._table
        name = self._name or file_name()
        if table is EVENTS:
            events = self._transaction.create_with(table.folder, name, EventWriter)
            return _OpenFile(stack, stack.enter_context(events))
        creation = self._transaction.create(table.folder, name, schema_of(table), encoding_of(table))
        return _OpenFile(stack, stack.enter_context(creation))


class Update:
    """The rows, rejects and counts of one commit.

    `take` may run on several threads at once. The caller commits the transaction after `close`.
    """

    def __init__(
        self,
        transaction: Transaction,
        stream: InstrumentStream,
        instrument: str,
        update_id: int,
        only: Collection[str] | None = None,
        name: str | None = None,
    ) -> None:
        """To restore an update, give `only` the tables to write and the `name` that its files had."""
        self.transaction = transaction
        self.update_id = update_id
        self.counts = CaptureCounts()
        self.rejects: list[Reject] = []
        self._owner = stream.key
        self._instrument = instrument
        self._only = only
        self._name = name
        self._monitors = stream.monitor_topics
        self._constants = {"instrument": instrument, "update_id": update_id}
        self._lock = threading.Lock()
        self._writers: dict[StoredTable, _TableWriter] = {}
        self._minutes: set[int] = set()
        self._reject_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for writer in self._writers.values():
            writer.abandon()

    @property
    def full(self) -> bool:
        """Whether to commit early: rejects are held in memory, and a kill should not cost much reading."""
        return self.counts.payload_bytes > FULL_AT_BYTES or self._reject_bytes > FULL_AT_REJECT_BYTES

    @property
    def rows_read(self) -> Counter[str]:
        """The rows of the messages taken, as an update's record counts them."""
        return self.counts.rows + Counter({REJECTS: self.counts.rejected})

    def take(self, messages: Sequence[Message]) -> list[RunCommand]:
        """Store the messages' rows, and return their run commands."""
        contents = decode(MessageBatch(messages, self._monitors), self._constants)
        counts = CaptureCounts(
            len(messages), sum(map(len, messages)), len(contents.rejects), raw=contents.raw
        )
        for table, rows in contents.rows:
            counts.rows[table.name] += (
                len(rows["tof_ns"].chunk(0).values) if table is EVENTS else rows.num_rows
            )
            if self._only is None or table.name in self._only:
                self._writer_of(table).add(rows)
        with self._lock:
            self.counts.add(counts)
            self.rejects += contents.rejects
            self._reject_bytes += sum(_REJECT_OVERHEAD_BYTES + (r.bytes_lost or 0) for r in contents.rejects)
            for rows in contents.of(PULSE_MESSAGES):
                times = np.asarray(rows["pulse_time"].cast(pa.int64()))
                self._minutes.update(np.unique(times // MINUTE_NS).tolist())
        return contents.commands

    def write_rows(self) -> None:
        """Write the rows that are still buffered, and the rejects."""
        for writer in self._writers.values():
            writer.close()
        if self._only is None or REJECTS in self._only:
            write_rejects(self.transaction, "neutron", [(self._owner, reject) for reject in self.rejects])

    def close(self, chunk: int, gaps: Sequence[Gap], offsets: OffsetRanges) -> None:
        """Write all rows, with the update's own row and record. `offsets` are those of the messages taken."""
        counts = self.rows_read + Counter({GAPS.name: len(gaps), UPDATES.name: min(self.counts.messages, 1)})
        record = UpdateRecord(
            chunk,
            time.time_ns(),
            self.counts.messages,
            sorted(self._minutes),
            dict(counts),
            offsets,
            list(gaps),
        )
        for table, rows in update_rows(self._instrument, self.update_id, record).items():
            if rows:
                self._writer_of(table).add(from_dicts(table, rows))
        self.write_rows()
        if counts:
            self._keep_record(record)
        self._count_in_sources()

    def _keep_record(self, record: UpdateRecord) -> None:
        transaction = self.transaction
        today = datetime.fromtimestamp(record.committed_ns // 10**9, UTC).date()
        section = updates_of(self._owner, str(today))
        if not transaction.snapshot.version(section.name):  # the day's first update clears old days away
            for day in recorded_days(transaction.snapshot, self._owner):
                if day < str(today - timedelta(RECORDED_DAYS)):
                    for update_id in transaction.snapshot.items(updates_of(self._owner, day)):
                        transaction.delete(updates_of(self._owner, day), update_id)
        transaction.put(section, str(self.update_id), record)

    def _count_in_sources(self) -> None:
        """Add this update to the stream's totals in `meta.sources`."""
        path = source_path(self._owner)
        old = self.transaction.get(INPUTS, path) or InputRecord(0, "", "loaded")
        added = {
            "messages": self.counts.messages,
            "events": self.counts.events,
            "rejected": self.counts.rejected,
        }
        totals: dict[str, int | str] = {name: int(old.counts.get(name, 0)) + n for name, n in added.items()}
        size = old.size + self.counts.payload_bytes
        source = InputRecord(
            size, "", "partial" if totals["rejected"] else "loaded", self._owner, counts=totals
        )
        self.transaction.put(INPUTS, path, replace(source, status="lost") if old.status == "lost" else source)

    def _writer_of(self, table: StoredTable) -> _TableWriter:
        with self._lock:
            return self._writers.setdefault(
                table, _TableWriter(self.transaction, table, self._owner, self._name)
            )
