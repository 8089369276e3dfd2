"""Checks stored positions against what the cluster holds now, and says what was lost in between."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import xxhash
from confluent_kafka import Message

from buslake.neutron.kafka.cluster import Cluster, Partition, Topic, offset_of, partition_of, partitions_of
from buslake.neutron.records import Position, TopicState


class Gap(NamedTuple):
    """Messages that may have been sent and can no longer be read. Their number is not always known."""

    topic: str
    kafka_partition: int
    first_offset: int
    messages: int | None
    reason: str

    def __str__(self) -> str:
        count, verb = ("", "may be") if self.messages is None else (f"{self.messages:,} ", "are")
        place = f"{self.topic} partition {self.kafka_partition}"
        return f"{place}: {count}messages from offset {self.first_offset} {verb} lost: {self.reason}"


def position_after(message: Message) -> Position:
    digest = xxhash.xxh3_64_hexdigest(message.value() or b"", seed=message.timestamp()[1] % 2**64)
    return Position(offset_of(message) + 1, offset_of(message), digest)


def resume(
    cluster: Cluster, topics: Mapping[str, Topic], stored: Sequence[TopicState]
) -> tuple[dict[Partition, Position], list[Gap]]:
    """Where to go on in each partition. One that is new is read from its beginning."""
    lows, highs = cluster.beginnings(partitions_of(topics)), cluster.ends(partitions_of(topics))
    positions = {key: Position(low) for key, low in lows.items()}
    gaps: list[Gap] = []
    for name, topic in topics.items():
        known = sorted((s for s in stored if s.name == name), key=lambda state: state.cluster == cluster.id)
        if not known:
            continue
        state = known[-1]
        if reason := _replaced(cluster, state, topic, lows, highs):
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
                positions[name, number] = Position(high)
            else:
                positions[name, number] = at
    return positions, gaps


def _replaced(
    cluster: Cluster,
    state: TopicState,
    topic: Topic,
    lows: Mapping[Partition, int],
    highs: Mapping[Partition, int],
) -> str | None:
    """Why this is not the topic that was read before. A new one reuses the old one's offsets."""
    if state.cluster != cluster.id:
        return "the topic is now on another cluster"
    positions = {(state.name, number): at for number, at in state.positions.items()}
    if state.topic_id and topic.topic_id:
        same = state.topic_id == topic.topic_id
    elif same := all(at.next_offset <= highs.get(key, -1) for key, at in positions.items()):
        last = {
            key: range(at.last_offset, at.last_offset + 1)
            for key, at in positions.items()
            if at.last_offset >= lows[key]
        }
        messages = [message for lot in cluster.scan(last) for message in lot]
        same = all(position_after(m).last_digest == positions[partition_of(m)].last_digest for m in messages)
    return None if same else "the topic was deleted and made again"
