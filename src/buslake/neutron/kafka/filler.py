"""Reads the messages behind a stream's positions that it has skipped and now wants."""

import bisect
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress

from confluent_kafka import Message
from msgspec.structs import replace

from buslake.errors import TransientError
from buslake.neutron.kafka.cluster import KafkaCluster, Partition, StoppedError, offset_of, partition_of
from buslake.neutron.kafka.payloads import times_at
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.records import OffsetRanges, TopicState, UnreadSpan, partition_key, topic_identity

Unread = dict[str, list[UnreadSpan]]

_GONE = "retention deleted them before they were asked for, and they may belong to a run"


class Filler:
    """What `progress` gives covers exactly the messages that `read` has returned."""

    def __init__(
        self, cluster: KafkaCluster, topics: Sequence[TopicState], unread: Mapping[str, list[UnreadSpan]]
    ) -> None:
        self._cluster = cluster
        self._topics = {topic.name: topic for topic in topics if topic.cluster == cluster.id}
        self._others: dict[Partition, list[UnreadSpan]] = {}
        self._wanted: dict[Partition, list[UnreadSpan]] = {}
        for topic in self._topics.values():
            for number in topic.positions:
                spans = unread.get(partition_key(topic, number), [])
                if wanted := [span for span in spans if span.status == "wanted"]:
                    self._wanted[topic.name, number] = wanted
                    self._others[topic.name, number] = [span for span in spans if span.status != "wanted"]
        self._batches: Generator[list[Message], None, None] | None = None
        self._passed: OffsetRanges = []
        self._gaps: list[Gap] = []

    @property
    def lag(self) -> int:
        return sum(span.stop - span.first for spans in self._wanted.values() for span in spans)

    def close(self) -> None:
        if self._batches:
            self._batches.close()
            self._batches = None

    def read(self) -> list[Message] | None:
        """The next messages, or None after the last. It may be called again after a TransientError."""
        batches = self._batches or self._scan()
        self._batches = None
        messages = next(batches, None)
        self._batches = batches
        return messages

    def progress(self) -> tuple[Unread, OffsetRanges, list[Gap]]:
        """What is still unread, and the offsets that were read and found gone since the last call."""
        unread = {
            partition_key(self._topics[name], number): sorted(
                self._others[name, number] + wanted, key=lambda span: span.first
            )
            for (name, number), wanted in self._wanted.items()
        }
        passed, gaps = self._passed, self._gaps
        self._passed, self._gaps = [], []
        return unread, passed, gaps

    def _scan(self) -> Generator[list[Message], None, None]:
        present = self._cluster.topics(self._topics)
        partitions = [
            (name, number)
            for (name, number), spans in self._wanted.items()
            if spans and name in present and present[name].topic_id == self._topics[name].topic_id
        ]
        lows = self._cluster.beginnings(partitions)
        lows = {key: low for key, low in lows.items() if self._wanted[key][0].first < low}
        for key, oldest_ns in times_at(self._cluster, lows).items():
            gone = self._take_before(key, lows[key])
            self._others[key] += [
                replace(s, until_ns=min(s.until_ns, oldest_ns), status="gone") for s in gone
            ]
            self._gaps.append(Gap(*key, gone[0].first, sum(span.stop - span.first for span in gone), _GONE))
        ranges = {
            key: range(spans[0].first, spans[-1].stop) for key in partitions if (spans := self._wanted[key])
        }
        for messages in self._cluster.scan(ranges):
            wanted = list(filter(self._is_wanted, messages))
            for key, last in {partition_of(message): message for message in messages}.items():
                self._pass(key, offset_of(last) + 1)
            yield wanted
        for key, offsets in ranges.items():
            self._pass(key, offsets.stop)

    def _is_wanted(self, message: Message) -> bool:
        spans = self._wanted[partition_of(message)]
        index = bisect.bisect_right(spans, offset_of(message), key=lambda span: span.first)
        return index > 0 and offset_of(message) < spans[index - 1].stop

    def _pass(self, key: Partition, offset: int) -> None:
        topic = self._topics[key[0]]
        place = (topic.name, topic_identity(topic.cluster, topic.topic_id), key[1])
        for span in self._take_before(key, offset):
            adjoining = [read for read in self._passed[-64:] if read[:3] == place and read[4] == span.first]
            for read in adjoining:
                self._passed.remove(read)
            self._passed.append((*place, adjoining[0][3] if adjoining else span.first, span.stop))

    def _take_before(self, key: Partition, offset: int) -> list[UnreadSpan]:
        spans = self._wanted[key]
        self._wanted[key] = [replace(s, first=max(s.first, offset)) for s in spans if s.stop > offset]
        return [replace(s, stop=min(s.stop, offset)) for s in spans if s.first < offset]


def after_gaps(
    cluster: KafkaCluster,
    topics: Sequence[TopicState],
    unread: Mapping[str, list[UnreadSpan]],
    gaps: Sequence[Gap],
    since_ns: int,
) -> Unread:
    """The unread spans of the partitions in which a reader has just found gaps, which begin after some time."""
    present = {topic.name: topic for topic in topics if topic.cluster == cluster.id}
    offsets = {}
    for gap in gaps:
        positions = present[gap.topic].positions
        number = min(gap.kafka_partition, max(positions))  # a new topic may have fewer partitions
        offsets[gap.topic, number] = positions[number].next_offset
    times = dict.fromkeys(offsets, time.time_ns())
    with suppress(TransientError, StoppedError):
        times = times_at(cluster, offsets)
    changed: Unread = {}
    for (name, number), until_ns in times.items():
        key, at = partition_key(present[name], number), offsets[name, number]
        # A log that was cut gives its later offsets to other messages, which the reader will read.
        earlier = [replace(s, first=min(s.first, at), stop=min(s.stop, at)) for s in unread.get(key, [])]
        earlier = [s if s.first < s.stop else replace(s, status="gone") for s in earlier]
        changed[key] = [*earlier, UnreadSpan(at, at, since_ns, until_ns, "gone")]
    return changed
