"""Where the first capture of a stream begins."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from confluent_kafka import Message

from buslake.errors import SettingsError
from buslake.neutron.kafka.cluster import (
    KafkaCluster,
    Partition,
    TopicInfo,
    offset_of,
    partition_of,
    partitions_of,
)
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import StartRecord
from buslake.neutron.schemas.batch import MessageBatch, stamp_ns
from buslake.neutron.schemas.registry import decode
from buslake.neutron.schemas.run_control import RunStart
from buslake.neutron.settings import CaptureSettings
from buslake.neutron.tables import EVENTS, LOGS, RAW_MESSAGES, StoredTable

CLOCK_SKEW_NS = 10 * 10**9
"""How far a producer's clock, which stamps its Kafka records, may lag behind the times in its payloads."""

_NO_UPDATE = {"instrument": "", "update_id": 0}

Offsets = dict[Partition, int]


@dataclass(frozen=True)
class StartOffsets:
    offsets: Offsets
    since_ns: int = 0
    earlier_logs: list[Message] = field(default_factory=list)
    """The last message of each log from before the offsets."""


def find_start_offsets(
    cluster: KafkaCluster,
    stream: InstrumentStream,
    topics: Mapping[str, TopicInfo],
    settings: CaptureSettings,
) -> StartOffsets:
    """The offsets that `start_from` asks for. The run topic starts at the start of the run in progress."""
    partitions = partitions_of(topics)
    lows = cluster.beginnings(partitions)
    now = time.time_ns()
    if settings.start_from == "earliest":
        return StartOffsets(lows)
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
    return StartOffsets(offsets, since, _last_logs(cluster, before))


def _shares_data(stream: InstrumentStream, topic: str) -> bool:
    """Whether a run topic also carries data."""
    return any(topic in names for kind, names in stream.topics.items() if kind != "run")


def _find_run(
    cluster: KafkaCluster, ranges: dict[Partition, range], at_ns: int
) -> tuple[StartRecord, Offsets] | None:
    """The last run to start by some time, else the first after it, and offsets that skip all older runs.

    Each partition is searched backwards in growing steps, since one start can take megabytes.
    """
    offsets = {key: span.start for key, span in ranges.items()}
    begun: dict[Partition, tuple[int, StartRecord]] = {}
    coming: list[StartRecord] = []
    step = 8
    while ranges := {key: span for key, span in ranges.items() if span and key not in begun}:
        for messages in cluster.scan({key: span[-step:] for key, span in ranges.items()}):
            for command in decode(MessageBatch(messages), _NO_UPDATE).commands:
                if isinstance(command, RunStart) and command.start.start_ns <= at_ns:
                    begun[partition_of(messages[command.row])] = (
                        offset_of(messages[command.row]),
                        command.start,
                    )
                elif isinstance(command, RunStart):
                    coming.append(command.start)
        ranges = {key: span[:-step] for key, span in ranges.items()}
        step *= 4
    if not begun:
        return (min(coming, key=lambda start: start.start_ns), offsets) if coming else None
    run = max((start for _, start in begun.values()), key=lambda start: start.start_ns)
    for key, (offset, start) in begun.items():
        offsets[key] = offset if start is run else offset + 1
    return run, offsets


def _first_at(cluster: KafkaCluster, lows: Offsets, ends: Offsets, time_ns: int) -> Offsets:
    """The first message of each partition that was sent at or after a time, or that holds such a time."""
    offsets = cluster.offsets_at(ends, time_ns)
    early = cluster.offsets_at(ends, time_ns - CLOCK_SKEW_NS)
    # A broker with no time index, such as the mock cluster, answers as if all its messages were older.
    newest = {key: range(lows[key], end)[-1:] for key, end in ends.items() if early[key] == end}
    for messages in cluster.scan(newest):
        for message in messages:
            if stamp_ns(message) >= time_ns:
                early[partition_of(message)] = lows[partition_of(message)]
    for messages in cluster.scan({key: range(early[key], offsets[key]) for key in ends}):
        for message in messages:
            if stamp_ns(message) >= time_ns:
                offsets[partition_of(message)] = min(offsets[partition_of(message)], offset_of(message))
        for table, rows in decode(MessageBatch(messages), _NO_UPDATE).rows:
            if table.time_column and table not in (EVENTS, RAW_MESSAGES):
                late = rows.filter(_times(table, rows) >= time_ns)
                for topic, partition, offset in _origins(late):
                    offsets[topic, partition] = min(offsets[topic, partition], offset)
    return offsets


def _last_logs(cluster: KafkaCluster, ranges: dict[Partition, range]) -> list[Message]:
    """The message with the newest value of each log, within some ranges of offsets."""
    last: dict[tuple[str, str], tuple[int, Message]] = {}
    for messages in cluster.scan(ranges):
        by_origin = {(*partition_of(message), offset_of(message)): message for message in messages}
        now = time.time_ns()
        for rows in decode(MessageBatch(messages), _NO_UPDATE).of(LOGS):
            times = _times(LOGS, rows)
            times = np.where(times > now + CLOCK_SKEW_NS, 0, times)  # a wrong date must not hide real values
            for source, at, origin in zip(
                rows["source"].to_numpy(), times.tolist(), _origins(rows), strict=True
            ):
                log = (origin[0], source)
                if log not in last or at >= last[log][0]:
                    last[log] = (at, by_origin[origin])
    return [message for _, message in last.values()]


def _times(table: StoredTable, rows: pa.Table) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    return np.asarray(rows[table.time_column].cast(pa.int64()))


def _origins(rows: pa.Table) -> list[tuple[str, int, int]]:
    columns = (rows[name].to_numpy().tolist() for name in ("topic", "kafka_partition", "kafka_offset"))
    return list(zip(*columns, strict=True))
