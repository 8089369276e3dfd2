"""Checks stored positions against what the cluster holds now, and says what was lost in between."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import xxhash
from confluent_kafka import Message

from buslake.neutron.kafka.cluster import (
    KafkaCluster,
    Offsets,
    Partition,
    TopicInfo,
    offset_of,
    partition_of,
    partitions_of,
)
from buslake.neutron.records import PartitionPosition, TopicState

CutFinder = Callable[[Partition, range], int]
"""Gives the offset after the last message, among some that a partition holds now, that was stored before."""


class Gap(NamedTuple):
    """Messages that may have been sent and can no longer be read. Their number is not always known."""

    topic: str
    kafka_partition: int
    first_offset: int
    messages: int | None
    reason: str

    def __str__(self) -> str:
        place = f"{self.topic} partition {self.kafka_partition}"
        if self.messages is None:
            return f"{place}: messages from offset {self.first_offset} may be lost: {self.reason}"
        return f"{place}: {self.messages:,} messages from offset {self.first_offset} are lost: {self.reason}"


def position_after(message: Message) -> PartitionPosition:
    digest = xxhash.xxh3_64_hexdigest(message.value() or b"", seed=message.timestamp()[1] % 2**64)
    return PartitionPosition(offset_of(message) + 1, offset_of(message), digest)


def resume(
    cluster: KafkaCluster, topics: Mapping[str, TopicInfo], stored: Sequence[TopicState], find_cut: CutFinder
) -> tuple[dict[Partition, PartitionPosition], list[Gap]]:
    """Where to go on in each partition. One that is new is read from its beginning."""
    lows, highs = cluster.beginnings(partitions_of(topics)), cluster.ends(partitions_of(topics))
    positions = {key: PartitionPosition(low) for key, low in lows.items()}
    # Of several topics with one name, the one on this cluster counts.
    known = {s.name: s for s in sorted(stored, key=lambda s: s.cluster == cluster.id) if s.name in topics}
    changed = _changed_partitions(
        cluster, [s for s in known.values() if s.cluster == cluster.id], lows, highs
    )
    gaps: list[Gap] = []
    for name, state in known.items():
        is_changed = any((name, number) in changed for number in state.positions)
        reason = _why_replaced(cluster, state, topics[name], is_changed)
        for number, at in state.positions.items():
            key = (name, number)
            if reason:
                gaps.append(Gap(*key, at.next_offset, None, reason))
            elif at.next_offset < lows[key]:
                gaps.append(Gap(*key, at.next_offset, lows[key] - at.next_offset, "retention deleted them"))
            elif key in changed:
                cut = find_cut(key, range(lows[key], min(changed[key], highs[key])))
                gaps.append(Gap(*key, cut, None, "the broker cut its log short"))
                positions[key] = PartitionPosition(cut)
            else:
                positions[key] = at
    return positions, gaps


def _why_replaced(cluster: KafkaCluster, state: TopicState, topic: TopicInfo, is_changed: bool) -> str | None:
    """Why this is not the topic that was read before. A new one reuses the old one's offsets."""
    if state.cluster != cluster.id:
        return "the topic is now on another cluster"
    same = state.topic_id == topic.topic_id if state.topic_id and topic.topic_id else not is_changed
    return None if same else "the topic was deleted and made again"


def _changed_partitions(
    cluster: KafkaCluster, states: Sequence[TopicState], lows: Offsets, highs: Offsets
) -> Offsets:
    """The partitions that have lost their last message read, but not to retention, with an offset past the cut."""
    positions = {(state.name, number): at for state in states for number, at in state.positions.items()}
    changed = {key: at.next_offset for key, at in positions.items() if at.next_offset > highs.get(key, -1)}
    last = {
        key: range(at.last_offset, at.last_offset + 1)
        for key, at in positions.items()
        if key not in changed and at.last_offset >= lows[key]
    }
    for messages in cluster.scan(last):
        for message in messages:
            if position_after(message).last_digest != positions[partition_of(message)].last_digest:
                changed[partition_of(message)] = offset_of(message)
    return changed
