"""Writing the rows of some trial files within one transaction, in bounded memory."""

from collections import defaultdict
from itertools import islice

import numpy as np
import pyarrow as pa

from buslake.lake.log.records import REJECTS, Part
from buslake.lake.parquet.arrow_writer import ArrowWriter, Encoding, schema_digest
from buslake.lake.rejects import Reject, write_rejects
from buslake.lake.transaction import Transaction
from buslake.mqtt.columns import SHARED_COLUMNS, TIMES
from buslake.mqtt.ingest.json_kernels import Array
from buslake.mqtt.ingest.topic_rows import TypedRowBuilder, split_by_topic
from buslake.mqtt.records import KIND, MESSAGES, TOPICS, TRIALS, TYPED_COLUMNS, topic_folder

MAX_TYPED_TOPICS = 500
"""The most typed tables that one batch writes. Topics that contain an id would otherwise each get one."""
_GROUP_BYTES = 16 << 20
_TYPED_BYTES = 128 << 20
_REJECT_BYTES = 32 << 20
_BYTES_PER_REJECT = 500


class MessageWriter:
    """Buffers a batch's rows, and writes them to `mqtt.messages`, the typed tables and the rejects.

    Messages go to one file, a row group at a time. Typed rows are buffered for longer, since all values of
    a file must be seen before its column types can be chosen.
    """

    def __init__(self, transaction: Transaction, messages: ArrowWriter) -> None:
        self._transaction = transaction
        self._messages = messages
        self._unwritten: list[tuple[str, pa.Table]] = []
        self._untyped: list[tuple[str, pa.Table]] = []
        self._unwritten_bytes = 0
        self._untyped_bytes = 0
        self._reject_bytes = 0
        self._rejects: list[tuple[str, Reject]] = []
        self._typed_topics: set[str] = set()
        self.tables: defaultdict[str, set[str]] = defaultdict(lambda: {MESSAGES, TRIALS, REJECTS})
        """The folders in which each owner may have rows."""
        self.untyped_messages = 0

    def add(self, owner: str, rows: pa.Table) -> None:
        if rows.num_rows:
            for_typing = rows.select([*SHARED_COLUMNS, "topic", "data"])
            self._unwritten.append((owner, rows))
            self._untyped.append((owner, for_typing))
            self._unwritten_bytes += rows.get_total_buffer_size()
            self._untyped_bytes += for_typing.get_total_buffer_size()
        if self._unwritten_bytes > _GROUP_BYTES:
            self._write_messages()
        if self._untyped_bytes > _TYPED_BYTES:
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

    def _write_messages(self) -> None:
        if self._unwritten:
            self._messages.write(*_joined(self._unwritten))
        self._unwritten = []
        self._unwritten_bytes = 0

    def _write_rejects(self) -> None:
        write_rejects(self._transaction, KIND, self._rejects)
        self._rejects = []
        self._reject_bytes = 0

    def _write_typed(self) -> None:
        if not self._untyped:
            return
        messages, parts = _joined(self._untyped)
        self._untyped = []
        self._untyped_bytes = 0
        builder = TypedRowBuilder(messages)
        topics = list(split_by_topic(messages))
        del messages  # the builder has its own copy, so this frees memory
        new = (topic for topic, _ in topics if topic not in self._typed_topics)
        self._typed_topics |= set(islice(new, MAX_TYPED_TOPICS - len(self._typed_topics)))
        for topic, positions in topics:
            if topic not in self._typed_topics:
                self.untyped_messages += len(positions)
                continue
            rows, columns = builder.rows(positions)
            owners = _owners_at(positions, parts)
            folder = topic_folder(topic)
            self._transaction.write(folder, "part", rows, owners, encoding_of(rows.schema))
            self._transaction.declare(TOPICS, folder, topic)
            self._transaction.declare(TYPED_COLUMNS, schema_digest(rows.schema), columns)
            for owner, _ in owners:
                self.tables[owner].add(folder)


def _owners_at(positions: Array, parts: list[Part]) -> list[Part]:
    """Count how many of some ascending row positions fall into each owner's part of a table."""
    ends = np.cumsum([count for _, count in parts])
    counts = np.diff(np.searchsorted(positions, ends), prepend=0).tolist()
    return [(owner, count) for (owner, _), count in zip(parts, counts, strict=True) if count]


def _joined(held: list[tuple[str, pa.Table]]) -> tuple[pa.Table, list[Part]]:
    return pa.concat_tables(rows for _, rows in held), [(owner, rows.num_rows) for owner, rows in held]


def encoding_of(schema: pa.Schema) -> Encoding:
    """Choose the Parquet encodings for `mqtt.messages` or a typed table."""
    return Encoding(
        dictionary=tuple(c.name for c in schema if c.type == pa.string() and c.name != "raw"),
        special=dict.fromkeys(("line", *TIMES), "DELTA_BINARY_PACKED"),
        statistics=("file", "trial_id", "line", *TIMES),
    )
