"""Where the first capture of a stream begins."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from buslake.errors import SettingsError
from buslake.neutron.kafka.cluster import Cluster, Partition, Topic, offset_of, partition_of, partitions_of
from buslake.neutron.kafka.topics import Stream
from buslake.neutron.records import Start
from buslake.neutron.schemas.batch import Batch, stamp_ns
from buslake.neutron.schemas.registry import decode
from buslake.neutron.schemas.run_control import RunStart
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.tables import EVENTS, LOGS, RAW_MESSAGES, Stored

CLOCK_SKEW_NS = 10 * 10**9
"""How far a producer's clock, which stamps its Kafka records, may lag behind the times in its payloads."""

_NO_UPDATE = {"instrument": "", "update_id": 0}

Offsets = dict[Partition, int]


@dataclass(frozen=True)
class Beginning:
    offsets: Offsets
    since_ns: int = 0
    earlier_logs: list[Message] = field(default_factory=list)
    """The last message of each log from before the offsets."""


def find_beginning(
    cluster: Cluster, stream: Stream, topics: Mapping[str, Topic], settings: CaptureSettings
) -> Beginning:
    partitions = partitions_of(topics)
    lows, now = cluster.beginnings(partitions), time.time_ns()
    if settings.start_from == "earliest":
        return Beginning(lows)
    ends = cluster.ends(partitions)
    asked = settings.start_time
    since = min(round(asked.timestamp() * 1000) * 10**6, now) if asked else now

    def of_type(kind: str) -> list[Partition]:
        return [key for key in partitions if key[0] in stream.topics.get(kind, ())]

    found = _find_run(cluster, {key: range(lows[key], ends[key]) for key in of_type("run")}, since)
    if found is None:
        raise SettingsError(
            f"there is no run start (pl72) in {', '.join(stream.topics['run'])}; start a run, or capture "
            "from earliest"
        )
    run, run_offsets = found
    offsets = dict(ends)
    if settings.start_from == "start-of-run":
        since = 0
        offsets = _first_at(cluster, lows, ends, min(run.start_ns, run.sent_ns))
    elif since < now:
        offsets = _first_at(cluster, lows, ends, since)
    for key, offset in run_offsets.items():
        offsets[key] = min(offset, offsets[key]) if _shares_data(stream, key[0]) else offset
    before = {
        key: range(max(lows[key], offsets[key] - settings.log_lookback), offsets[key])
        for key in of_type("sample")
    }
    return Beginning(offsets, since, _last_logs(cluster, before))


def _shares_data(stream: Stream, topic: str) -> bool:
    return any(topic in names for kind, names in stream.topics.items() if kind != "run")


def _find_run(cluster: Cluster, ranges: dict[Partition, range], at_ns: int) -> tuple[Start, Offsets] | None:
    """The last run to start by some time, else the first after it, and offsets that skip all older runs.

    Each partition is searched backwards in growing steps, since one start can take megabytes.
    """
    offsets = {key: span.start for key, span in ranges.items()}
    begun: dict[Partition, tuple[int, Start]] = {}
    coming: list[Start] = []
    step = 8
    while ranges := {key: span for key, span in ranges.items() if span and key not in begun}:
        for lot in cluster.scan({key: span[-step:] for key, span in ranges.items()}):
            for command in decode(Batch(lot), _NO_UPDATE).commands:
                if isinstance(command, RunStart) and command.start.start_ns <= at_ns:
                    begun[partition_of(lot[command.row])] = offset_of(lot[command.row]), command.start
                elif isinstance(command, RunStart):
                    coming.append(command.start)
        ranges, step = {key: span[:-step] for key, span in ranges.items()}, step * 4
    if not begun:
        return (min(coming, key=lambda start: start.start_ns), offsets) if coming else None
    run = max((start for _, start in begun.values()), key=lambda start: start.start_ns)
    return run, offsets | {key: offset + (start is not run) for key, (offset, start) in begun.items()}


def _first_at(cluster: Cluster, lows: Offsets, ends: Offsets, time_ns: int) -> Offsets:
    """The first message of each partition that was sent at or after a time, or that holds such a time."""
    offsets, early = cluster.offsets_at(ends, time_ns), cluster.offsets_at(ends, time_ns - CLOCK_SKEW_NS)
    # A broker with no time index, such as the mock cluster, answers as if all its messages were older.
    for lot in cluster.scan(
        {key: range(lows[key], end)[-1:] for key, end in ends.items() if early[key] == end}
    ):
        early |= {partition_of(last): lows[partition_of(last)] for last in lot if stamp_ns(last) >= time_ns}
    for lot in cluster.scan({key: range(early[key], offsets[key]) for key in ends}):
        for message in lot:
            if stamp_ns(message) >= time_ns:
                offsets[partition_of(message)] = min(offsets[partition_of(message)], offset_of(message))
        for table, rows in decode(Batch(lot), _NO_UPDATE).rows:
            if table.time_column and table not in (EVENTS, RAW_MESSAGES):
                late = rows.filter(_times(table, rows) >= time_ns)
                for topic, partition, offset in _origins(late):
                    offsets[topic, partition] = min(offsets[topic, partition], offset)
    return offsets


def _last_logs(cluster: Cluster, ranges: dict[Partition, range]) -> list[Message]:
    last: dict[tuple[str, str], tuple[int, Message]] = {}
    for lot in cluster.scan(ranges):
        messages = {(*partition_of(message), offset_of(message)): message for message in lot}
        now = time.time_ns()
        for rows in decode(Batch(lot), _NO_UPDATE).of(LOGS):
            times = _times(LOGS, rows)
            times = np.where(times > now + CLOCK_SKEW_NS, 0, times)  # a wrong date must not hide real values
            for source, at, origin in zip(
                rows["source"].to_numpy(), times.tolist(), _origins(rows), strict=True
            ):
                if at >= last.get((origin[0], source), (0,))[0]:
                    last[origin[0], source] = at, messages[origin]
    return [message for _, message in last.values()]


def _times(table: Stored, rows: pa.Table) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return np.asarray(rows[table.time_column].cast(pa.int64()))


def _origins(rows: pa.Table) -> list[tuple[str, int, int]]:
    columns = (rows[name].to_numpy().tolist() for name in ("topic", "kafka_partition", "kafka_offset"))
    return list(zip(*columns, strict=True))
