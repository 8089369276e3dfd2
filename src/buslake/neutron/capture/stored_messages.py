"""What the lake's rows say of the messages that a stream has read, where its records do not say enough."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from buslake.errors import ConflictError
from buslake.lake.copying import read_columns
from buslake.lake.lake import Lake
from buslake.lake.log.records import REJECTS, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.neutron.kafka.cluster import KafkaCluster, Partition
from buslake.neutron.kafka.payloads import decoded, origins_of, times_in
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import (
    UPDATES_PER_STREAM,
    StreamState,
    UnreadSpan,
    forgotten_of,
    partition_key,
    unread_of,
)
from buslake.neutron.runs import stored_runs
from buslake.neutron.schemas.flatbuffer import Integers, Mask
from buslake.neutron.tables import GAPS, MINUTE_NS, OF_MESSAGES, UPDATES, StoredTable

_WITH_ORIGIN = [table for table in OF_MESSAGES if "kafka_offset" in table.columns]
_ORIGIN = {"topic", "kafka_partition", "kafka_offset"}
_NOT_IN_FORMAT_1 = ("lowest_id", "highest_id")
_TELLING = ("message_id", "events", "value", *_NOT_IN_FORMAT_1)


def stored_rows(
    lake: Lake, snapshot: Snapshot, folder: str, owner: str, columns: set[str]
) -> Iterator[pa.Table]:
    for key, file in snapshot.items(files_of(folder)).items():
        if any(its == owner for its, _ in file.parts):
            with lake.expecting(key, ConflictError(f"{key} was merged while it was read")):
                slices = read_columns(lake.store, key, file, columns)
                yield from (rows for its, rows in slices if its == owner)


def end_of_stored(lake: Lake, cluster: KafkaCluster, stream_key: str, key: Partition, offsets: range) -> int:
    """Where a log was cut: the offset after the last of some messages that the lake holds, or has forgotten."""
    snapshot = lake.log.head()
    skipped = [
        min(span.stop, offsets.stop)
        for name, spans in snapshot.items(unread_of(stream_key)).items()
        if name.split("/")[::2] == [key[0], str(key[1])]
        for span in spans
        if span.status != "gone"
    ]
    offsets = range(max([offsets.start, *skipped]), offsets.stop)
    forgotten = snapshot.items(forgotten_of(stream_key)).values()
    stored = [np.zeros(0, np.uint64)]
    for table in _WITH_ORIGIN:
        columns = {*_ORIGIN, str(table.time_column), *_TELLING}
        for rows in stored_rows(lake, snapshot, table.folder, stream_key, columns):
            stored.append(_fingerprints(table, rows.filter(_lie_in(rows, key, offsets))))
    known = np.concatenate(stored)
    rejects = {
        (row["offset"], row["payload"])
        for rows in stored_rows(
            lake, snapshot, REJECTS, stream_key, {"topic", "partition", "offset", "payload"}
        )
        for row in rows.to_pylist()
        if (row["topic"], row["partition"]) == key
    }
    unsearched, step = offsets, 100
    while unsearched:
        held: list[int] = []
        for messages in cluster.scan({key: unsearched[-step:]}):
            batch = decoded(messages)
            held += [r.offset or 0 for r in batch.rejects if (r.offset, r.payload) in rejects]
            for table, rows in ((table, rows) for table, rows in batch.rows if table in _WITH_ORIGIN):
                as_of_old = rows.select([name for name in rows.column_names if name not in _NOT_IN_FORMAT_1])
                is_held = np.isin(_fingerprints(table, rows), known) | np.isin(
                    _fingerprints(table, as_of_old), known
                )
                times = times_in(table, rows)
                for span in (span for span in forgotten if span.table == table.folder):
                    is_held |= (span.since_ns <= times) & (times < span.until_ns)
                held += rows["kafka_offset"].to_numpy()[is_held].tolist()
        if held:
            return max(held) + 1
        unsearched, step = unsearched[:-step], step * 4
    return offsets.start


def _lie_in(rows: pa.Table, key: Partition, offsets: range) -> Mask:
    at = rows["kafka_offset"].to_numpy()
    in_partition = (rows["topic"].to_numpy() == key[0]) & (rows["kafka_partition"].to_numpy() == key[1])
    return np.asarray(in_partition & (offsets.start <= at) & (at < offsets.stop))


def _fingerprints(table: StoredTable, rows: pa.Table) -> np.ndarray[tuple[int], np.dtype[np.uint64]]:
    """A number for each row, from its offset, its time and what else tells two messages apart."""
    telling = (rows[name].fill_null(0).to_numpy() for name in _TELLING if name in rows.column_names)
    mixed = np.zeros(rows.num_rows, np.uint64)
    for values in (rows["kafka_offset"].to_numpy(), times_in(table, rows), *telling):
        mixed = (mixed ^ values.view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return mixed


def unread_in_format_1(
    lake: Lake, snapshot: Snapshot, stream: InstrumentStream, state: StreamState
) -> dict[str, list[UnreadSpan]]:
    """What a stream of a format 1 lake never read: its gaps, and all before its first row of each partition.

    Its first update holds single messages from before that, which are the logs' last values.
    """
    firsts: dict[Partition, int] = {}
    singles: defaultdict[Partition, set[int]] = defaultdict(set)
    for folder in (*(table.folder for table in _WITH_ORIGIN), REJECTS):
        for rows in stored_rows(
            lake, snapshot, folder, stream.key, {*_ORIGIN, "update_id", "partition", "offset"}
        ):
            if folder == REJECTS:
                rows = rows.rename_columns({"partition": "kafka_partition", "offset": "kafka_offset"})
            else:
                is_single = rows["update_id"].to_numpy() % UPDATES_PER_STREAM == 0
                for topic, partition, offset in origins_of(rows.filter(is_single)):
                    singles[topic, partition].add(offset)
                rows = rows.filter(~is_single)
            least = rows.group_by(["topic", "kafka_partition"]).aggregate([("kafka_offset", "min")])
            for topic, partition, offset in origins_of(
                least.rename_columns({"kafka_offset_min": "kafka_offset"})
            ):
                firsts[topic, partition] = min(firsts.get((topic, partition), offset), offset)
    runs = [run for run in stored_runs(snapshot, state.instrument) if stream.listener in run.start.finished]
    run_ns = min(runs[0].start.start_ns, runs[0].start.sent_ns) if runs else 0
    unread = {"gaps": list(_gaps_in_format_1(lake, snapshot, stream.key))}
    for topic in state.topics:
        until_ns = (state.since_ns or run_ns) if topic.name in stream.data_topics else run_ns
        for number, position in topic.positions.items():
            first = min(firsts.get((topic.name, number), position.next_offset), position.next_offset)
            stops = [*sorted(at for at in singles[topic.name, number] if at < first), first]
            unread[partition_key(topic, number)] = [
                UnreadSpan(before + 1, stop, 0, until_ns, "skipped")
                for before, stop in zip([-1, *stops], stops, strict=False)
                if before + 1 < stop
            ]
    return unread


def _gaps_in_format_1(lake: Lake, snapshot: Snapshot, stream_key: str) -> Iterator[UnreadSpan]:
    """Each gap lies between the last pulse that was stored before it and the time when it was noticed."""
    noticed: dict[int, int] = {}
    for rows in stored_rows(lake, snapshot, GAPS.folder, stream_key, {"update_id", "noticed_at"}):
        times: Integers = rows["noticed_at"].cast(pa.int64()).to_numpy()
        noticed.update(zip(rows["update_id"].fill_null(0).to_pylist(), times.tolist(), strict=True))
    updates = stored_rows(lake, snapshot, UPDATES.folder, stream_key, {"update_id", "pulse_minutes"})
    minutes = {
        row["update_id"]: max(row["pulse_minutes"], default=0)
        for rows in (updates if noticed else ())
        for row in rows.to_pylist()
    }
    for update_id, noticed_ns in noticed.items():
        earlier = [number for number, minute in minutes.items() if minute and number < update_id]
        yield UnreadSpan(0, 0, minutes[max(earlier)] * MINUTE_NS if earlier else 0, noticed_ns, "gone")
