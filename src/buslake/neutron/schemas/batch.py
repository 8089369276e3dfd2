"""Kafka messages in columns, as the decoders take them, and the rows that decoders give."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from buslake.errors import BadInputError
from buslake.neutron.rows import Columns
from buslake.neutron.schemas.flatbuffer import FlatTables, Integers, Mask, Payloads, Values
from buslake.neutron.tables import LAST_TIME_NS, StoredTable

DecodedRows = Iterator[tuple[StoredTable, int, Columns]]
"""What a decoder yields: a stored table, a number of rows, and their columns."""


def stamp_ns(message: Message) -> int:
    """A message's Kafka timestamp, which is negative if it has none."""
    return message.timestamp()[1] * 10**6


def sent_ns(message: Message) -> int:
    """A message's Kafka timestamp, or the present if it has none or one in the future."""
    now, sent = time.time_ns(), stamp_ns(message)
    return sent if 0 < sent < now else now


def checked_times(tables: FlatTables, values: Values, table_of: Integers | None = None) -> Integers:
    """Convert nanosecond times to int64, and reject each message that has one out of range.

    There is a time per table, unless `table_of` gives the index of each time's table.
    """
    times = values.astype(np.int64)
    rows = tables.rows if table_of is None else tables.rows[table_of]
    tables.payloads.reject(rows[(times < 0) | (times >= LAST_TIME_NS)], "a time lies outside 1970 to 2261")
    return times


class MessageBatch:
    """Messages that are decoded together, by one thread. A `row` is a message's index among them."""

    def __init__(self, messages: Sequence[Message], monitor_topics: Collection[str] = ()) -> None:
        self.messages = messages
        self.payloads = Payloads([message.value() or b"" for message in messages])
        self._monitor_topics = monitor_topics

    def origin(self, rows: Integers) -> dict[str, object]:
        """The columns that say where each of these rows came from."""
        topics, partitions, offsets = self._origins
        return {
            "topic": topics.take(rows),
            "kafka_partition": partitions[rows],
            "kafka_offset": offsets[rows],
        }

    def from_monitor(self, rows: Integers) -> Mask:
        """Whether each of these rows came from a monitor topic."""
        topics = self._origins[0]
        monitors = np.array([name in self._monitor_topics for name in topics.dictionary.to_pylist()])
        return np.asarray(monitors[topics.indices.to_numpy()[rows]])

    def sent(self, rows: Integers) -> Integers:
        """When each of these rows was sent, in nanoseconds."""
        return np.array([sent_ns(self.messages[row]) for row in rows.tolist()], np.int64)

    def times(self, tables: FlatTables, slot: int) -> Integers:
        """A time field. Zero means that the producer had no time, and the message's own stands in."""
        times = checked_times(tables, tables.scalar(slot, "i8"))
        times[times == 0] = self.sent(tables.rows[times == 0])
        return times

    def rows_one_by_one(
        self, table: StoredTable, tables: FlatTables, times: Integers, read: Callable[[int], NamedTuple]
    ) -> DecodedRows:
        """Yield a row per intact message, for schemas whose messages are large and few.

        `read` gives the columns of the message with an index, or raises BadInputError. The source is in slot 0.
        """
        sources = tables.string(0).texts()
        found: dict[int, NamedTuple] = {}
        for index in np.flatnonzero(tables.intact).tolist():
            try:
                found[index] = read(index)
            except BadInputError as error:
                self.payloads.reject(tables.rows[index : index + 1], str(error))
        if kept := np.flatnonzero(tables.intact).tolist():  # reading a string may have rejected more
            rows = tables.rows[kept]
            own = {name: [getattr(found[index], name) for index in kept] for name in found[kept[0]]._fields}
            shared = {"time": times[kept], "sent_at": self.sent(rows), "source": sources.take(kept)}
            yield table, len(kept), {**own, **shared, **self.origin(rows)}

    @cached_property
    def _origins(self) -> tuple[pa.DictionaryArray, Values, Integers]:
        messages = self.messages
        return (
            pa.array([message.topic() for message in messages], pa.string()).dictionary_encode(),
            np.array([message.partition() for message in messages], np.int32),
            np.array([message.offset() for message in messages], np.int64),
        )
