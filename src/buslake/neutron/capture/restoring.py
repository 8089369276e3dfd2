"""Reading again what a repair found lost, as far as Kafka still holds it."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import pyarrow as pa
from confluent_kafka import Message
from msgspec.structs import replace

from buslake.lake.lake import Lake
from buslake.lake.log.records import REJECTS
from buslake.lake.parquet.selection import Condition, Mask, Rows, is_in
from buslake.lake.transaction import Transaction
from buslake.neutron.capture.run_store import RunStore
from buslake.neutron.capture.update import Update
from buslake.neutron.kafka.cluster import KafkaCluster, Partition, TopicInfo, partitions_of
from buslake.neutron.kafka.payloads import decoded
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import (
    INPUTS,
    LostUpdate,
    UnreadSpan,
    UpdateRecord,
    forgotten_of,
    lost_starts_of,
    lost_updates_of,
    source_path,
    topic_identity,
    unread_of,
)
from buslake.neutron.row_selection import rows_in
from buslake.neutron.rows import day_folder, encoding_of, file_name, from_dicts
from buslake.neutron.schemas.run_control import RunStart
from buslake.neutron.tables import GAPS

_GONE = "the lake lost their rows, and Kafka no longer has them"


class Restorer:
    """Restores each update in a commit of its own. It adds the gaps that remain to `gaps`."""

    def __init__(
        self, lake: Lake, cluster: KafkaCluster, stream: InstrumentStream, runs: RunStore, gaps: list[Gap]
    ) -> None:
        self._lake = lake
        self._cluster = cluster
        self._stream = stream
        self._runs = runs
        self._gaps = gaps
        self.rows_restored = 0

    @property
    def has_work(self) -> bool:
        known = self._lake.log.known
        lost_updates = known.items(lost_updates_of(self._stream.key))
        return bool(lost_updates or known.items(lost_starts_of(self._runs.instrument)))

    def restore(self, after_each: Callable[[], None]) -> None:
        snapshot = self._lake.log.head()
        for number in snapshot.items(lost_updates_of(self._stream.key)):
            with self._lake.transaction("capture") as transaction:
                if lost := transaction.get(lost_updates_of(self._stream.key), number):
                    self._restore_update(transaction, int(number), lost)
            after_each()
        if run_ids := set(snapshot.items(lost_starts_of(self._runs.instrument))):
            self._restore_starts(run_ids)

    def _restore_update(self, transaction: Transaction, number: int, lost: LostUpdate) -> None:
        record = lost.record
        stream = self._stream.key
        instrument = self._runs.instrument
        readable, gaps = self._readable(record)
        name = file_name(record.committed_ns)
        with Update(
            transaction, self._stream, instrument, number, only=set(lost.rows_held), name=name
        ) as update:
            for messages in self._scan(readable):
                update.take(messages)
            update.write_rows()
        withhold_forgotten(transaction, stream, record.committed_ns)
        restored = 0
        for table, held in lost.rows_held.items():
            folder = table if table == REJECTS else f"neutron/{table}"
            if held < update.rows_read[table] <= record.rows[table]:
                of_update = _with_offsets_of(record) if table == REJECTS else is_in("update_id", [number])
                days = None if table == REJECTS else _days_around(record.committed_ns)
                transaction.drop_rows(folder, Rows([stream], days, conditions=(of_update,)))
                restored += update.rows_read[table] - held
            else:  # what is left in the lake is more than Kafka has, or these are other messages
                transaction.withhold(folder, Rows())
        if all(update.rows_read[table] == record.rows[table] for table in lost.rows_held):
            gaps = []
        elif not gaps:
            gaps = [
                Gap(topic, partition, start, None, _GONE) for topic, _, partition, start, _ in record.offsets
            ]
        constants = {"noticed_at": record.committed_ns, "instrument": instrument, "update_id": number}
        rows = from_dicts(GAPS, [gap._asdict() | constants for gap in gaps])
        transaction.write(GAPS.folder, name, rows, stream, encoding_of(GAPS))
        if gaps:
            transaction.put(unread_of(stream), str(number), [UnreadSpan(0, 0, *record.times, "gone")])
        transaction.delete(lost_updates_of(stream), str(number))
        if transaction.snapshot.items(lost_updates_of(stream)).keys() == {str(number)}:
            _show_as_whole(transaction, stream)
        transaction.commit()
        self._gaps += gaps
        self.rows_restored += restored

    def _readable(self, record: UpdateRecord) -> tuple[list[tuple[Partition, range]], list[Gap]]:
        """The offsets of an update that the broker still has, and those that it has not."""
        topics = self._cluster.topics({topic for topic, *_ in record.offsets})
        lows, highs = self._bounds(topics)
        readable, gone = [], []
        for topic, identity, partition, start, stop in record.offsets:
            key = (topic, partition)
            first = stop
            if key in lows and identity == topic_identity(self._cluster.id, topics[topic].topic_id):
                first = min(max(start, lows[key]), stop)
                readable.append((key, range(first, min(stop, highs[key]))))
            if first > start:
                gone.append(Gap(topic, partition, start, first - start, _GONE))
        return readable, gone

    def _bounds(self, topics: Mapping[str, TopicInfo]) -> tuple[dict[Partition, int], dict[Partition, int]]:
        return self._cluster.beginnings(partitions_of(topics)), self._cluster.ends(partitions_of(topics))

    def _scan(self, ranges: list[tuple[Partition, range]]) -> Iterator[list[Message]]:
        """A scan takes one range of each partition, and a stream's first update may have several."""
        while ranges:
            at_once = dict(ranges)
            yield from self._cluster.scan(at_once)
            ranges = [(key, offsets) for key, offsets in ranges if at_once[key] is not offsets]

    def _restore_starts(self, run_ids: set[str]) -> None:
        lows, highs = self._bounds(self._cluster.topics(self._stream.topics["run"]))
        for messages in self._cluster.scan({key: range(low, highs[key]) for key, low in lows.items()}):
            for command in decoded(messages).commands:
                if isinstance(command, RunStart) and command.run_id in run_ids:
                    self._runs.store_again(command)
                    run_ids.remove(command.run_id)
        with self._lake.transaction("capture") as transaction:
            section = lost_starts_of(self._runs.instrument)
            names = [transaction.get(section, run_id) for run_id in run_ids]
            for run_id in run_ids:
                transaction.delete(section, run_id)
            transaction.commit()
        topic = self._stream.topics["run"][0]
        self._gaps += [Gap(topic, 0, 0, 1, f"the start of run {name}: {_GONE}") for name in names]


def withhold_forgotten(transaction: Transaction, stream: str, committed_ns: int | None = None) -> None:
    """Keep forgotten times out of older messages' rows. Rejects go by when they were first committed, if ever."""
    transaction.depend_on(forgotten_of(stream))
    for span in transaction.snapshot.items(forgotten_of(stream)).values():
        if span.table != REJECTS:
            transaction.withhold(span.table, rows_in(stream, span))
        elif committed_ns and span.since_ns <= committed_ns < span.until_ns:
            transaction.withhold(REJECTS, Rows())


def _show_as_whole(transaction: Transaction, stream: str) -> None:
    if record := transaction.get(INPUTS, source_path(stream)):
        status = "partial" if record.counts["rejected"] else "loaded"
        transaction.put(INPUTS, source_path(stream), replace(record, status=status))


def _days_around(time_ns: int) -> set[str]:
    """The folders in which an update's files can lie. They are begun before it is committed."""
    return {day_folder(time_ns - 86_400 * 10**9), day_folder(time_ns)}


def _with_offsets_of(record: UpdateRecord) -> Condition:
    columns = ("topic", "partition", "offset")

    def test(rows: pa.Table) -> Mask:
        places = zip(*(rows[name].to_pylist() for name in columns), strict=True)
        return np.array([record.has_message(*place) for place in places], bool)

    return Condition(columns, test)
