"""Writing the rows of some trial files within one transaction, in bounded memory."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from itertools import islice
from typing import Self

import numpy as np
import pyarrow as pa

from buslake.lake.log.records import REJECTS, Part
from buslake.lake.parquet.arrow_writer import ArrowWriter, Encoding, schema_digest
from buslake.lake.rejects import Reject, write_rejects
from buslake.lake.transaction import Transaction
from buslake.mqtt.columns import TIMES
from buslake.mqtt.ingest.arrays import with_one_dictionary
from buslake.mqtt.ingest.helpers import Helpers
from buslake.mqtt.ingest.json_kernels import Array
from buslake.mqtt.ingest.message_rows import LABEL, SCHEMA
from buslake.mqtt.ingest.topic_rows import TypedRowBuilder
from buslake.mqtt.records import KIND, MESSAGES, TOPICS, TRIALS, TYPED_COLUMNS, TypedColumns, topic_folder

MAX_TYPED_TOPICS = 500
"""The most typed tables that one batch writes. Topics that contain an id would otherwise each get one."""
_GROUP_BYTES = 16 << 20
_TYPED_BYTES = 112 << 20
_HUGE_BLOCK_BYTES = 24 << 20
_REJECT_BYTES = 32 << 20
_BYTES_PER_REJECT = 500


class MessageWriter:
    """Buffers a batch's rows, and writes them to `mqtt.messages`, the typed tables and the rejects.

    Messages go to one file, a row group at a time. Typed rows are buffered for longer, since all values of
    a file must be seen before its column types can be chosen.
    """

    def __init__(self, transaction: Transaction, messages: ArrowWriter, helpers: Helpers) -> None:
        self.helpers = helpers
        self._transaction = transaction
        self._messages = messages
        self._writing: Future[None] | None = None
        self._unwritten: list[pa.RecordBatch] = []
        self._unwritten_parts: list[Part] = []
        self._unwritten_bytes = 0
        self._untyped: TypedRowBuilder | None = None
        self._untyped_parts: list[Part] = []
        self._reject_bytes = 0
        self._rejects: list[tuple[str, Reject]] = []
        self._typed_topics: set[str] = set()
        self.tables: defaultdict[str, set[str]] = defaultdict(lambda: {MESSAGES, TRIALS, REJECTS})
        """The folders in which each owner may have rows."""
        self.untyped_messages = 0

    @classmethod
    @contextmanager
    def open(cls, transaction: Transaction) -> Iterator[Self]:
        with transaction.create(MESSAGES, "part", SCHEMA, _encoding_of(SCHEMA)) as sink, Helpers() as helpers:
            yield cls(transaction, sink, helpers)

    def add(self, owner: str, rows: pa.RecordBatch) -> None:
        if not rows.num_rows:
            return
        self._unwritten.append(rows)
        self._unwritten_parts.append((owner, rows.num_rows))
        self._unwritten_bytes += rows.get_total_buffer_size()
        if self._unwritten_bytes > _GROUP_BYTES:
            self._write_messages()
        if len(rows["topic"].dictionary):
            self._untyped = self._untyped or TypedRowBuilder(_TYPED_BYTES + _GROUP_BYTES)
            self._untyped.add(rows)
            self._untyped_parts.append((owner, rows.num_rows))
            has_huge_line = rows.get_total_buffer_size() > _HUGE_BLOCK_BYTES  # writing copies it many times
            if self._untyped.size > _TYPED_BYTES or has_huge_line:
                self._write_typed()

    def reject(self, owner: str, rejects: list[Reject]) -> None:
        self._rejects += [(owner, reject) for reject in rejects]
        self._reject_bytes += sum(len(reject.payload or b"") + _BYTES_PER_REJECT for reject in rejects)
        if self._reject_bytes > _REJECT_BYTES:
            self._write_rejects()

    def finish(self) -> None:
        self._write_messages()
        self._write_typed()
        self._write_rejects()
        self._write_messages()

    def _write_messages(self) -> None:
        """Wait until the last row group is written, and have a helper write the next if there is one."""
        if self._writing:
            self._writing.result()
        if self._unwritten:
            rows = with_one_dictionary(self._unwritten)
            self._writing = self.helpers.submit(self._messages.write, rows, self._unwritten_parts)
        self._unwritten, self._unwritten_parts = [], []
        self._unwritten_bytes = 0

    def _write_rejects(self) -> None:
        write_rejects(self._transaction, KIND, self._rejects)
        self._rejects = []
        self._reject_bytes = 0

    def _write_typed(self) -> None:
        builder, parts = self._untyped, self._untyped_parts
        self._untyped, self._untyped_parts = None, []
        if builder is None:
            return
        topics = list(builder.topics())
        new = (topic for topic, _ in topics if topic not in self._typed_topics)
        self._typed_topics |= set(islice(new, MAX_TYPED_TOPICS - len(self._typed_topics)))
        self.untyped_messages += sum(len(rows) for topic, rows in topics if topic not in self._typed_topics)
        typed = {topic: positions for topic, positions in topics if topic in self._typed_topics}

        def write(topic: str) -> tuple[str, TypedColumns, list[Part]]:
            rows, columns = builder.rows(typed[topic])
            owners = _owners_at(typed[topic], parts)
            self._transaction.write(topic_folder(topic), "part", rows, owners, _encoding_of(rows.schema))
            return schema_digest(rows.schema), columns, owners

        written = self.helpers.map(write, typed)
        for topic, (digest, columns, owners) in zip(typed, written, strict=True):
            folder = topic_folder(topic)
            self._transaction.declare(TOPICS, folder, topic)
            self._transaction.declare(TYPED_COLUMNS, digest, columns)
            for owner, _ in owners:
                self.tables[owner].add(folder)


def _owners_at(positions: Array, parts: list[Part]) -> list[Part]:
    """Count how many of some ascending row positions fall into each owner's part of a table."""
    ends = np.cumsum([count for _, count in parts])
    counts = np.diff(np.searchsorted(positions, ends), prepend=0).tolist()
    return [(owner, count) for (owner, _), count in zip(parts, counts, strict=True) if count]


def _encoding_of(schema: pa.Schema) -> Encoding:
    """Choose the Parquet encodings for `mqtt.messages` or a typed table."""
    return Encoding(
        dictionary=tuple(c.name for c in schema if c.type in (LABEL, pa.string()) and c.name != "raw"),
        special=dict.fromkeys(("line", *TIMES), "DELTA_BINARY_PACKED"),
        statistics=("file", "trial_id", "line", *TIMES),
    )
