"""Where in each partition a time begins, and what a stream has left unread if it begins there."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from buslake.neutron.kafka.cluster import KafkaCluster, Offsets, Partition, offset_of, partition_of
from buslake.neutron.kafka.payloads import decoded, origins_of, times_at, times_in
from buslake.neutron.kafka.run_search import FoundRun
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import UnreadSpan
from buslake.neutron.schemas.batch import stamp_ns
from buslake.neutron.tables import EVENTS, LAST_TIME_NS, LOGS, RAW_MESSAGES, STANDING

CLOCK_SKEW_NS = 10 * 10**9
"""How far a producer's clock, which stamps its Kafka records, may lag behind the times in its payloads."""
SETUP_LOOKBACK = 10
"""Spectrum maps are large, and each takes the place of the one before."""


@dataclass(frozen=True)
class Beginning:
    """Where one partition is to be read from."""

    offset: int
    standing: Collection[int]
    """The earlier messages that are still in force then, such as each log's last value."""
    bounds: Sequence[tuple[int, int]]
    """Offsets, each with a time that all messages before it precede."""
    low: int
    """The oldest message that the broker holds."""
    since_ns: int
    """From when on a message that the broker has deleted would be missed."""

    def applied_to(self, spans: Sequence[UnreadSpan]) -> list[UnreadSpan]:
        """Some unread spans, with those parts wanted that are to be read, or to be reported as lost."""
        cuts = {self.offset, self.low, *(offset for offset, _ in self.bounds)}
        cuts.update(self.standing, (offset + 1 for offset in self.standing))
        parts = [span for span in spans if span.status != "skipped"]
        for span in (span for span in spans if span.status == "skipped"):
            edges = sorted({span.first, span.stop, *(at for at in cuts if span.first < at < span.stop)})
            for first, stop in itertools.pairwise(edges):
                until_ns = min(
                    [span.until_ns, *(time_ns for offset, time_ns in self.bounds if stop <= offset)]
                )
                is_missed = self.offset == self.low and until_ns > max(self.since_ns, span.since_ns)
                is_wanted = first >= self.offset or first in self.standing or is_missed
                status = "wanted" if is_wanted else "skipped"
                parts.append(replace(span, first=first, stop=stop, until_ns=until_ns, status=status))
        return sorted(parts, key=lambda span: span.first)


def find_beginnings(
    cluster: KafkaCluster,
    stream: InstrumentStream,
    partitions: Collection[Partition],
    run: FoundRun,
    since_ns: int | None,
    log_lookback: int,
) -> dict[Partition, Beginning]:
    """The beginnings for a time, or with None for a run's start. The run topic begins at that run either way."""
    lows, ends = cluster.beginnings(partitions), cluster.ends(partitions)
    start_ns, sent_ns = (run.start.start_ns, run.start.sent_ns) if run.start else (LAST_TIME_NS, LAST_TIME_NS)
    run_ns = min(start_ns, sent_ns)
    is_now = since_ns == LAST_TIME_NS
    since_ns = run_ns if since_ns is None else min(since_ns, time.time_ns())
    data_ends = {key: end for key, end in ends.items() if key[0] in stream.data_topics}
    of_run = _first_at(cluster, lows, data_ends, run_ns) if since_ns else {}
    if not since_ns:
        offsets = lows
    elif is_now:
        offsets = data_ends
    else:
        offsets = of_run if since_ns == run_ns else _first_at(cluster, lows, data_ends, since_ns)
    offsets = {key: min(offsets.get(key, end), run.offsets.get(key, end)) for key, end in ends.items()}
    oldest_ns = _deleted_before(cluster, stream, {key: lows[key] for key in data_ends if lows[key]})
    in_run = {key: offsets[key] - 1 for key, first in of_run.items() if first < offsets[key]}
    skipped_ns = {key: max(at, start_ns) + 1 for key, at in times_at(cluster, in_run).items()}
    lookbacks = dict.fromkeys(stream.topics.get("setup", ()), SETUP_LOOKBACK)
    lookbacks |= dict.fromkeys(stream.topics.get("sample", ()), log_lookback)
    standing = _standing(
        cluster,
        {key: range(max(lows[key], at - lookbacks.get(key[0], 0)), at) for key, at in offsets.items()},
    )
    beginnings = {}
    for key, offset in offsets.items():
        if key in data_ends:
            bounds = [(lows[key], oldest_ns.get(key, 0))]
            # What lay before the oldest message is not known to precede anything but that message.
            until_ns = min(since_ns, skipped_ns.get(key, since_ns))
            for at, time_ns in ((offset, until_ns), (of_run.get(key, 0), run_ns)):
                bounds += [(at, time_ns)] if at > lows[key] else []
        else:
            bounds = [(offset, run_ns if run.start else 0)]
        beginnings[key] = Beginning(offset, standing[key], bounds, lows[key], max(since_ns, run_ns))
    return beginnings


def _deleted_before(cluster: KafkaCluster, stream: InstrumentStream, lows: Offsets) -> dict[Partition, int]:
    """For each partition, a time that all its deleted messages precede.

    A topic of logs or settings may be silent for longer than its retention, so its oldest message says little,
    and its retention time is asked for. Neutron counts are not trusted to that: an operator may delete them sooner.
    """
    counts = {name for kind in ("event", "monitor", "histogram") for name in stream.topics.get(kind, ())}
    kept_ns = cluster.kept_since({name for name, _ in lows} - counts)
    return {key: min(at, kept_ns.get(key[0], at)) for key, at in times_at(cluster, lows).items()}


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
        for table, rows in decoded(messages).rows:
            if table.time_column and table not in (EVENTS, RAW_MESSAGES):
                for topic, partition, offset in origins_of(rows.filter(times_in(table, rows) >= time_ns)):
                    offsets[topic, partition] = min(offsets[topic, partition], offset)
    return offsets


def _standing(cluster: KafkaCluster, ranges: Mapping[Partition, range]) -> defaultdict[Partition, set[int]]:
    """The offsets of the newest value, alarm and unit of each log, and of the newest mask and map, in some ranges."""
    newest: dict[tuple[str, tuple[object, ...]], tuple[int, int, int]] = {}
    for messages in cluster.scan(ranges):
        now = time.time_ns()
        for table, rows in decoded(messages).rows:
            if table not in (LOGS, *STANDING):
                continue
            times = times_in(table, rows)
            times = np.where(times > now + CLOCK_SKEW_NS, 0, times)  # a wrong date must not hide real values
            names = [rows[name].to_pylist() for name in ("source", "channel") if name in table.columns]
            for at, (topic, partition, offset), *log in zip(
                times.tolist(), origins_of(rows), *names, strict=True
            ):
                key, found = (topic, (table.name, *log)), (at, offset, partition)
                newest[key] = max(newest.get(key, found), found)
    offsets = defaultdict(set)
    for (topic, _), (_, offset, partition) in newest.items():
        offsets[topic, partition].add(offset)
    return offsets
