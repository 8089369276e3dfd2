"""What the lake's rows say of the messages that a stream has read, which shows where a log was cut."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from buslake.errors import ConflictError
from buslake.lake.copying import read_columns
from buslake.lake.lake import Lake
from buslake.lake.log.records import REJECTS, files_of
from buslake.lake.log.snapshot import Snapshot
from buslake.neutron.kafka.cluster import KafkaCluster, Partition
from buslake.neutron.kafka.payloads import decoded, times_in
from buslake.neutron.records import (
    forgotten_of,
    unread_of,
)
from buslake.neutron.schemas.flatbuffer import Mask
from buslake.neutron.tables import OF_MESSAGES, StoredTable

WITH_ORIGIN = [table for table in OF_MESSAGES if "kafka_offset" in table.columns]
ORIGIN = {"topic", "kafka_partition", "kafka_offset"}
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
    for table in WITH_ORIGIN:
        columns = {*ORIGIN, str(table.time_column), *_TELLING}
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
            for table, rows in ((table, rows) for table, rows in batch.rows if table in WITH_ORIGIN):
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
