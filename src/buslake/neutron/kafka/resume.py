"""Checks stored positions against what the cluster holds now, and says what was lost in between."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import xxhash
from confluent_kafka import Message

from buslake.neutron.kafka.cluster import (
    KafkaCluster,
    Partition,
    TopicInfo,
    offset_of,
    partition_of,
    partitions_of,
)
from buslake.neutron.records import PartitionPosition, TopicState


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
    cluster: KafkaCluster, topics: Mapping[str, TopicInfo], stored: Sequence[TopicState]
) -> tuple[dict[Partition, PartitionPosition], list[Gap]]:
    """Where to go on in each partition. One that is new is read from its beginning."""
    lows, highs = cluster.beginnings(partitions_of(topics)), cluster.ends(partitions_of(topics))
    positions = {key: PartitionPosition(low) for key, low in lows.items()}
    gaps: list[Gap] = []
    for name, topic in topics.items():
        known = sorted((s for s in stored if s.name == name), key=lambda state: state.cluster == cluster.id)
        if not known:
            continue
        state = known[-1]  # the one on this cluster, if there is one
        if reason := _why_replaced(cluster, state, topic, lows, highs):
            gaps += [
                Gap(name, number, at.next_offset, None, reason) for number, at in state.positions.items()
            ]
            continue
        for number, at in state.positions.items():
            low, high = lows[name, number], highs[name, number]
            if at.next_offset < low:
                gaps.append(Gap(name, number, at.next_offset, low - at.next_offset, "retention deleted them"))
            elif at.next_offset > high:
                gaps.append(Gap(name, number, high, None, "the broker cut its log short"))
                positions[name, number] = PartitionPosition(high)
            else:
                positions[name, number] = at
    return positions, gaps


def _why_replaced(
    cluster: KafkaCluster,
    state: TopicState,
    topic: TopicInfo,
    lows: Mapping[Partition, int],
    highs: Mapping[Partition, int],
) -> str | None:
    """Why this is not the topic that was read before. A new one reuses the old one's offsets."""
    if state.cluster != cluster.id:
        return "the topic is now on another cluster"
    if state.topic_id and topic.topic_id:
        same = state.topic_id == topic.topic_id
    else:
        same = _holds_last_messages(cluster, state, lows, highs)
    return None if same else "the topic was deleted and made again"


def _holds_last_messages(
    cluster: KafkaCluster, state: TopicState, lows: Mapping[Partition, int], highs: Mapping[Partition, int]
) -> bool:
    """Whether each partition still has the message that was read last, unless retention deleted it."""
    positions = {(state.name, number): at for number, at in state.positions.items()}
    if any(at.next_offset > highs.get(key, -1) for key, at in positions.items()):
        return False
    last = {
        key: range(at.last_offset, at.last_offset + 1)
        for key, at in positions.items()
        if at.last_offset >= lows[key]
    }
    messages = [message for batch in cluster.scan(last) for message in batch]
    return all(position_after(m).last_digest == positions[partition_of(m)].last_digest for m in messages)
