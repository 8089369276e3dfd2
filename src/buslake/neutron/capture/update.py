"""One commit in the making: messages are decoded and written as they come, so memory stays flat."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from buslake.lake.log.records import Source, sources_of
from buslake.lake.parquet.arrow_writer import ArrowWriter
from buslake.lake.rejects import Reject, write_rejects
from buslake.lake.transaction import Transaction
from buslake.neutron.capture.event_writer import EventFile
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.topics import Stream
from buslake.neutron.records import Stop
from buslake.neutron.rows import encoding_of, file_name, from_dicts, schema_of
from buslake.neutron.schemas.batch import Batch
from buslake.neutron.schemas.registry import decode
from buslake.neutron.schemas.run_control import RunStart
from buslake.neutron.tables import EVENTS, GAPS, MINUTE_NS, PULSE_MESSAGES, UPDATES, Stored

ROW_GROUP_BYTES = 12 << 20
FILE_BYTES = 256 << 20
"""Both count Arrow's memory. Events take about a third of that on disk."""
FULL_AT_BYTES = 2 << 30
FULL_AT_REJECT_BYTES = 32 << 20

_REJECT_OVERHEAD_BYTES = 500


@dataclass
class Tally:
    messages: int = 0
    payload_bytes: int = 0
    rejected: int = 0
    rows: Counter[str] = field(default_factory=Counter)
    raw: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.messages += other.messages
        self.payload_bytes += other.payload_bytes
        self.rejected += other.rejected
        self.rows += other.rows
        self.raw += other.raw


@dataclass
class _File:
    stack: ExitStack
    writer: ArrowWriter | EventFile
    size: int = 0


class _Spool:
    """Gathers one table's rows into row groups. Threads that write at once each get a file."""

    def __init__(self, transaction: Transaction, table: Stored, owner: str) -> None:
        self._transaction, self._table, self._owner = transaction, table, owner
        self._lock = threading.Lock()
        self._held: list[pa.Table] = []
        self._held_bytes = 0
        self._idle: list[_File] = []

    def add(self, rows: pa.Table) -> None:
        with self._lock:
            self._held.append(rows)
            self._held_bytes += rows.nbytes
            if len(self._held) > 64:  # a slow stream brings a few rows at a time
                self._held = [pa.concat_tables(self._held).combine_chunks()]
        self._write(ROW_GROUP_BYTES)

    def close(self) -> None:
        self._write(0)
        while self._idle:
            self._idle.pop().stack.close()

    def abandon(self) -> None:
        while self._idle:
            self._idle.pop().stack.__exit__(InterruptedError, InterruptedError(), None)

    def _write(self, at_bytes: int) -> None:
        with self._lock:
            if not self._held or self._held_bytes < at_bytes:
                return
            held, size, self._held, self._held_bytes = self._held, self._held_bytes, [], 0
            file = self._idle.pop() if self._idle else self._create()
        try:
            # One chunk has one dictionary; a second would switch the column to plain encoding.
            file.writer.write(pa.concat_tables(held).combine_chunks(), self._owner)
            file.size += size
        finally:
            if file.size < FILE_BYTES:
                self._idle.append(file)
        if file.size >= FILE_BYTES:
            file.stack.close()

    def _create(self) -> _File:
        stack, table = ExitStack(), self._table
        if table is EVENTS:
            return _File(
                stack,
                stack.enter_context(self._transaction.create_with(table.folder, file_name(), EventFile)),
            )
        creation = self._transaction.create(table.folder, file_name(), schema_of(table), encoding_of(table))
        return _File(stack, stack.enter_context(creation))


class Update:
    """`take` may run on several threads at once. The caller commits the transaction after `close`."""

    def __init__(self, transaction: Transaction, stream: Stream, instrument: str, update_id: int) -> None:
        self.transaction, self.update_id, self.tally = transaction, update_id, Tally()
        self.rejects: list[Reject] = []
        self._owner, self._monitors = stream.key, stream.monitor_topics
        self._constants = {"instrument": instrument, "update_id": update_id}
        self._lock = threading.Lock()
        self._spools: dict[Stored, _Spool] = {}
        self._minutes: set[int] = set()
        self._reject_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for spool in self._spools.values():
            spool.abandon()

    @property
    def full(self) -> bool:
        """Whether to commit early: rejects are held in memory, and a kill should not cost much reading."""
        return self.tally.payload_bytes > FULL_AT_BYTES or self._reject_bytes > FULL_AT_REJECT_BYTES

    def take(self, messages: Sequence[Message]) -> list[RunStart | Stop]:
        """Store the messages' rows, and return their run commands."""
        contents = decode(Batch(messages, self._monitors), self._constants)
        tally = Tally(len(messages), sum(map(len, messages)), len(contents.rejects), raw=contents.raw)
        for table, rows in contents.rows:
            tally.rows[table.name] += (
                len(rows["tof_ns"].chunk(0).values) if table is EVENTS else rows.num_rows
            )
            self._spool(table).add(rows)
        with self._lock:
            self.tally.add(tally)
            self.rejects += contents.rejects
            self._reject_bytes += sum(_REJECT_OVERHEAD_BYTES + (r.bytes_lost or 0) for r in contents.rejects)
            for rows in contents.of(PULSE_MESSAGES):
                times = np.asarray(rows["pulse_time"].cast(pa.int64()))
                self._minutes.update(np.unique(times // MINUTE_NS).tolist())
        return contents.commands

    def close(self, chunk: int, gaps: Sequence[Gap]) -> None:
        now = time.time_ns()
        if gaps:
            lost = [{**gap._asdict(), "noticed_at": now, **self._constants} for gap in gaps]
            self._spool(GAPS).add(from_dicts(GAPS, lost))
        if self.tally.messages:
            counts = {"messages": self.tally.messages, "events": self.tally.rows[EVENTS.name]}
            row = {"chunk": chunk, "committed_at": now, "pulse_minutes": sorted(self._minutes), **counts}
            self._spool(UPDATES).add(from_dicts(UPDATES, [row | self._constants]))
        for spool in self._spools.values():
            spool.close()
        write_rejects(self.transaction, "neutron", [(self._owner, reject) for reject in self.rejects])
        self._count_in_sources()

    def _count_in_sources(self) -> None:
        section, path, tally = sources_of("neutron"), f"kafka:{self._owner}", self.tally
        old = self.transaction.get(section, path) or Source(0, "", "loaded")
        added = {"messages": tally.messages, "events": tally.rows[EVENTS.name], "rejected": tally.rejected}
        counts: dict[str, int | str] = {name: int(old.counts.get(name, 0)) + n for name, n in added.items()}
        size = old.size + tally.payload_bytes
        source = Source(size, "", "partial" if counts["rejected"] else "loaded", self._owner, counts=counts)
        self.transaction.put(section, path, source)

    def _spool(self, table: Stored) -> _Spool:
        with self._lock:
            return self._spools.setdefault(table, _Spool(self.transaction, table, self._owner))
