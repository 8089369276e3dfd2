"""Reads a stream's partitions from known positions, through outages, retention and changes of topics."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from confluent_kafka import Consumer, KafkaError, Message

from buslake.errors import TransientError
from buslake.neutron.kafka.cluster import (
    BATCH_BYTES,
    POLL_S,
    KafkaCluster,
    Partition,
    TopicInfo,
    offset_of,
    partition_of,
)
from buslake.neutron.kafka.resume import CutFinder, Gap, position_after, resume
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import PartitionPosition, TopicState
from buslake.neutron.schemas.batch import stamp_ns

BATCH_MESSAGES = 50_000
ENDS_EVERY_S = 1.0
TRIES_AT_ONE_OFFSET = 10


class StreamReader:
    """Reads all of a stream's partitions. Its positions cover exactly the messages that `read` has returned."""

    def __init__(
        self,
        cluster: KafkaCluster,
        stream: InstrumentStream,
        stored: Sequence[TopicState],
        find_cut: CutFinder,
    ) -> None:
        self._find_cut = find_cut
        self._cluster = cluster
        self._stream = stream
        self._stored = list(stored)
        self._cluster_id = cluster.id
        self._consumer: Consumer | None = None
        self._topics: dict[str, TopicInfo] = {}
        self._positions: dict[Partition, PartitionPosition] = {}
        self._sent_ns: dict[Partition, int] = {}
        self._faults: Counter[Partition | None] = Counter()
        """Errors since the last message, by their partition if it is known."""
        self._message_bytes = BATCH_BYTES / 16
        self._ends_due = 0.0
        self.gaps: list[Gap] = []
        """Found and not yet taken by the caller."""
        self.ends: dict[Partition, int] = {}
        self.ends_ns = 0
        """When the ends were asked for. Zero until the broker has answered."""
        self.outage: str | None = None
        """Why the broker cannot be read at present. It is cleared when the broker answers again."""
        self._outage_since = 0.0
        self.unreadable: str | None = None
        """Why a partition cannot be read any further, however often it is tried."""

    @property
    def lag(self) -> int:
        return sum(max(end - self._positions[key].next_offset, 0) for key, end in self.ends.items())

    @property
    def outage_s(self) -> float:
        return time.monotonic() - self._outage_since if self.outage else 0.0

    @property
    def wants_commit(self) -> bool:
        """Whether all that was read has to be committed before the next read, which may compare it with the log."""
        return bool(self.gaps) or self._consumer is None

    @property
    def topic_names(self) -> set[str]:
        return set(self._topics)

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
            self._consumer = None

    def states(self) -> list[TopicState]:
        """The positions to store. Those of topics that are missing now are kept, in case they come back."""
        positions: dict[str, dict[int, PartitionPosition]] = {name: {} for name in self._topics}
        for (name, number), position in self._positions.items():
            positions[name][number] = position
        cluster = self._cluster_id
        unseen = [state for state in self._stored if state.cluster != cluster or state.name not in positions]
        return unseen + [TopicState(cluster, n, t.topic_id, positions[n]) for n, t in self._topics.items()]

    def reached(self, end_offsets: Mapping[Partition, int], sent_after_ns: int | None = None) -> bool:
        """Whether each partition was read to its given end, or to a message that was sent after some time."""
        now = time.time_ns()
        return all(
            self._positions[key].next_offset >= min(end_offsets.get(key, 0), end)
            or (sent_after_ns is not None and sent_after_ns < self._sent_ns.get(key, 0) <= now)
            for key, end in self.ends.items()
        )

    def read(self, seconds: float) -> list[Message]:
        """The next messages, if any come in that time. A broker that does not answer sets `outage`."""
        messages: list[Message] = []
        try:
            consumer = self._open_consumer() if self._consumer is None else self._consumer
            if self.gaps:
                return []
            fetched = self._fetch(consumer, seconds)
            due = time.monotonic() >= self._ends_due
            if fetched or due:
                messages = self._accept(fetched, self._cluster.topics(self._stream.names))
            if due and self._consumer is not None and not self._cluster.stop.is_set():
                self._refresh_ends()
        except TransientError as error:
            if not self.outage:
                self._outage_since = time.monotonic()
            self.outage = str(error)
            self.close()  # the broker may come back with a shorter log
            self._cluster.stop.wait(POLL_S)
        return messages

    def _open_consumer(self) -> Consumer:
        """Check the positions against what the cluster holds now, and start a consumer at them."""
        self._cluster.connect()  # another cluster may have taken the address
        topics = self._cluster.topics(self._stream.names)
        stored = self.states()
        positions, gaps = resume(self._cluster, topics, stored, self._find_cut)
        self._stored = stored
        self._topics = topics
        self._positions = positions
        self._cluster_id = self._cluster.id
        self.gaps += gaps
        self.ends = {}
        self.ends_ns = 0
        self._ends_due = 0.0
        self._consumer = self._cluster.consumer({key: at.next_offset for key, at in positions.items()})
        return self._consumer

    def _refresh_ends(self) -> None:
        """Ask the broker for the partitions' ends.

        The answer also shows that the broker is alive, since an empty fetch looks the same from a quiet
        broker and from a dead one.
        """
        if missing := self._stream.missing_topics_error(self._topics):
            raise TransientError(missing)
        asked_ns = time.time_ns()
        self.ends = self._cluster.ends(self._positions)
        self.ends_ns = asked_ns
        self.outage = None
        self._ends_due = time.monotonic() + ENDS_EVERY_S

    def _fetch(self, consumer: Consumer, seconds: float) -> list[Message]:
        """Consume up to a batch of messages, with the client's error events among them."""
        messages: list[Message] = []
        size = 0
        deadline = time.monotonic() + seconds
        while size < BATCH_BYTES * 0.9 and len(messages) < BATCH_MESSAGES:
            # The size of one call predicts the next badly if the topics take turns, so calls stay small.
            wanted = min(int((BATCH_BYTES - size) / self._message_bytes) + 1, 2000)
            batch = consumer.consume(wanted, max(deadline - time.monotonic(), 0))
            messages += batch
            batch_bytes = sum(map(len, batch))
            size += batch_bytes
            if batch_bytes:
                self._message_bytes = batch_bytes / len(batch)
            if len(batch) < wanted:
                break
        return messages

    def _accept(self, fetched: list[Message], topics: dict[str, TopicInfo]) -> list[Message]:
        """Take the fetched messages, given the topics as they were after these were fetched.

        If a topic was made again meanwhile, the client may have gone on in the new one at the old
        offset. Its messages cannot be told apart, so they are read again from the new beginning.
        """
        if topics != self._topics:
            same = {
                n for n, topic in self._topics.items() if n in topics and topics[n].topic_id == topic.topic_id
            }
            fetched = [message for message in fetched if message.topic() in same]
            self.close()
        errors = [index for index, message in enumerate(fetched) if message.error() is not None]
        messages: list[Message] = []
        first = 0
        for end in [*errors, len(fetched)]:
            between_errors = fetched[first:end]
            self._advance(between_errors)
            messages += between_errors
            if end < len(fetched) and not self._goes_on_after(fetched[end]):
                self.close()  # the client skips what it cannot read, so nothing after a fault is trusted
                break
            first = end + 1
        return messages

    def _advance(self, messages: list[Message]) -> None:
        """Move each partition's position past the last of its messages."""
        for last in {(m.topic(), m.partition()): m for m in messages}.values():
            key = partition_of(last)
            self._positions[key] = position_after(last)
            self._sent_ns[key] = stamp_ns(last)
            self._faults.pop(key, None)
            self._faults.pop(None, None)

    def _goes_on_after(self, event: Message) -> bool:
        """Handle an error event, and say whether the messages after it can be trusted."""
        key = partition_of(event)
        error = event.error()
        if fault := self._cluster.fault_of(event):
            at = self._positions.get(key)
            place = key if at else None
            self._faults[place] += 1
            if self._faults[place] >= TRIES_AT_ONE_OFFSET:
                self.unreadable = (
                    f"{f'offset {at.next_offset}' if at else 'the stream'} cannot be read from {fault}"
                )
            self._cluster.stop.wait(POLL_S * self._faults[place])
            return False
        if error is not None and error.code() == KafkaError._PARTITION_EOF:
            at = self._positions[key]
            self._positions[key] = PartitionPosition(
                max(at.next_offset, offset_of(event)), at.last_offset, at.last_digest
            )
            self._faults.pop(key, None)
        return True
