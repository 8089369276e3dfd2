"""Both listeners of an instrument read its run topic. Their rows of such a message are stored once."""

from collections import defaultdict
from typing import get_args

import numpy as np
import pyarrow as pa

from buslake.lake.log.records import REJECTS
from buslake.lake.parquet.selection import Condition, Mask, Period, Rows
from buslake.lake.transaction import Transaction
from buslake.neutron.kafka.payloads import origins_of, times_in
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import ListenerKind, stream_key_of
from buslake.neutron.schemas.registry import DecodedBatch
from buslake.neutron.tables import EVENTS, HISTOGRAM_MESSAGES, PULSE_MESSAGES, StoredTable

_REJECT = ("topic", "partition", "offset", "payload")


class SharedMessages:
    """An update's rows from the topics that the other listener may read too.

    They replace the other's rows as they are at the commit, so it does not matter which commits first.
    Histograms stay with both, since each listener's updates are its workspace's chunks.
    """

    def __init__(self, transaction: Transaction, stream: InstrumentStream) -> None:
        self._transaction = transaction
        self._others = [
            stream_key_of(stream.instrument, kind)
            for kind in get_args(ListenerKind)
            if kind != stream.listener
        ]
        self._topics = {
            name for kind in ("run", "setup", "histogram") for name in stream.topics.get(kind, ())
        }
        self._rejects: set[tuple[object, ...]] = set()
        self._rows: defaultdict[StoredTable, set[tuple[tuple[str, int, int], int]]] = defaultdict(set)

    def add(self, batch: DecodedBatch) -> None:
        self._rejects.update(
            (r.topic, r.partition, r.offset, r.payload) for r in batch.rejects if r.topic in self._topics
        )
        for table, rows in batch.rows:
            if table not in (EVENTS, PULSE_MESSAGES, HISTOGRAM_MESSAGES):
                topics = rows["topic"].chunk(0)
                is_shared = np.array([name in self._topics for name in topics.dictionary.to_pylist()])
                if is_shared.any():
                    self._rows[table].update(_keys(table, rows.filter(is_shared[topics.indices.to_numpy()])))

    def replace_the_others(self) -> None:
        def are_our_rejects(rows: pa.Table) -> Mask:
            found = zip(*(rows[name].to_pylist() for name in _REJECT), strict=True)
            return np.array([reject in self._rejects for reject in found], bool)

        if self._rejects:
            self._transaction.drop_rows(
                REJECTS, Rows(self._others, conditions=(Condition(_REJECT, are_our_rejects),))
            )
        for table, keys in self._rows.items():
            if keys:
                self._transaction.drop_rows(table.folder, self._rows_of_others(table))

    def _rows_of_others(self, table: StoredTable) -> Rows:
        def are_ours(rows: pa.Table) -> Mask:
            return np.array([key in self._rows[table] for key in _keys(table, rows)], bool)

        column, times = str(table.time_column), [time_ns for _, time_ns in self._rows[table]]
        same = Condition(("topic", "kafka_partition", "kafka_offset", column), are_ours)
        return Rows(self._others, period=Period(column, min(times), max(times), "ns"), conditions=(same,))


def _keys(table: StoredTable, rows: pa.Table) -> list[tuple[tuple[str, int, int], int]]:
    """A topic that was made again reuses its offsets, so a row is known by its time too."""
    return list(zip(origins_of(rows), times_in(table, rows).tolist(), strict=True))
