"""Reads a stream's partitions from known positions, through outages, retention and changes of topics."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence

from confluent_kafka import Consumer, KafkaError, Message

from buslake.errors import TransientError
from buslake.neutron.kafka.cluster import POLL_S, Cluster, Partition, Topic, offset_of, partition_of
from buslake.neutron.kafka.resume import Gap, position_after, resume
from buslake.neutron.kafka.topics import Stream
from buslake.neutron.records import Position, TopicState
from buslake.neutron.schemas.batch import stamp_ns

BATCH_BYTES = 8_000_000
BATCH_MESSAGES = 50_000
SURVEY_EVERY_S = 1.0
TRIES_AT_ONE_OFFSET = 10


class Reader:
    """Its positions cover exactly the messages that `read` has returned."""

    def __init__(self, cluster: Cluster, stream: Stream, stored: Sequence[TopicState]) -> None:
        self._cluster, self._stream, self._stored = cluster, stream, list(stored)
        self._cluster_id = cluster.id
        self._consumer: Consumer | None = None
        self._topics: dict[str, Topic] = {}
        self._positions: dict[Partition, Position] = {}
        self._sent_ns: dict[Partition, int] = {}
        self._held: list[Message] = []
        self._faults: Counter[Partition] = Counter()
        self._message_bytes = BATCH_BYTES / 16
        self._survey_due = 0.0
        self.gaps: list[Gap] = []
        """Found and not yet taken by the caller."""
        self.ends: dict[Partition, int] = {}
        self.ends_ns = 0
        """When the ends were asked for. Zero until the broker has answered."""
        self.trouble: str | None = None
        self._trouble_since = 0.0
        self.dead_end: str | None = None
        """Why a partition cannot be read any further, however often it is tried."""

    @property
    def lag(self) -> int:
        return sum(max(end - self._positions[key].next_offset, 0) for key, end in self.ends.items())

    @property
    def trouble_s(self) -> float:
        return time.monotonic() - self._trouble_since if self.trouble else 0.0

    def close(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
            self._consumer = None

    def states(self) -> list[TopicState]:
        """What to store. Topics that are out of sight keep their place, in case they come back."""
        positions: dict[str, dict[int, Position]] = {name: {} for name in self._topics}
        for (name, number), position in self._positions.items():
            positions[name][number] = position
        cluster = self._cluster_id
        unseen = [state for state in self._stored if state.cluster != cluster or state.name not in positions]
        return unseen + [TopicState(cluster, n, t.topic_id, positions[n]) for n, t in self._topics.items()]

    def reached(self, marks: Mapping[Partition, int], sent_after_ns: int | None = None) -> bool:
        """Whether each partition was read to its mark, or to a message that was sent after some time."""
        now = time.time_ns()
        return all(
            self._positions[key].next_offset >= min(marks.get(key, 0), end)
            or (sent_after_ns is not None and sent_after_ns < self._sent_ns.get(key, 0) <= now)
            for key, end in self.ends.items()
        )

    def read(self) -> list[Message]:
        """The next messages, if any come soon. A broker that does not answer sets `trouble`."""
        messages: list[Message] = []
        try:
            consumer = self._align() if self._consumer is None else self._consumer
            self._held = self._held or self._fetch(consumer)
            due = time.monotonic() >= self._survey_due
            if self._held or due:
                messages = self._accept(self._cluster.topics(self._stream.names))
            if due and self._consumer is not None and not self._cluster.stop.is_set():
                self._survey()
        except TransientError as error:
            if not self.trouble:
                self._trouble_since = time.monotonic()
            self.trouble, self._survey_due = str(error), 0.0
            self._cluster.stop.wait(POLL_S)
        return messages

    def _align(self) -> Consumer:
        self._cluster.connect()  # another cluster may have taken the address
        topics = self._cluster.topics(self._stream.names)
        stored = self.states()
        positions, gaps = resume(self._cluster, topics, stored)
        self._stored, self._topics, self._positions = stored, topics, positions
        self._cluster_id = self._cluster.id
        self.gaps += gaps
        self.ends, self.ends_ns, self._survey_due = {}, 0, 0.0
        self._consumer = self._cluster.consumer({key: at.next_offset for key, at in positions.items()})
        return self._consumer

    def _survey(self) -> None:
        """Silence proves nothing, as a dead broker is silent too. An answer to this question does."""
        if lack := self._stream.lack(self._topics):
            raise TransientError(lack)
        asked_ns = time.time_ns()
        self.ends, self.ends_ns = self._cluster.ends(self._positions), asked_ns
        self.trouble, self._survey_due = None, time.monotonic() + SURVEY_EVERY_S

    def _fetch(self, consumer: Consumer) -> list[Message]:
        messages: list[Message] = []
        size, deadline = 0, time.monotonic() + POLL_S
        while size < BATCH_BYTES * 0.9 and len(messages) < BATCH_MESSAGES:
            # The size of one lot predicts the next badly if the topics take turns, so lots stay small.
            wanted = min(int((BATCH_BYTES - size) / self._message_bytes) + 1, 2000)
            lot = consumer.consume(wanted, max(deadline - time.monotonic(), 0))
            messages += lot
            lot_bytes = sum(map(len, lot))
            size += lot_bytes
            if lot_bytes:
                self._message_bytes = lot_bytes / len(lot)
            if len(lot) < wanted:
                break
        return messages

    def _accept(self, topics: dict[str, Topic]) -> list[Message]:
        """Take the held messages, given the topics as they were after these were fetched.

        If a topic was made again meanwhile, the client may have gone on in the new one at the old
        offset. Its messages cannot be told apart, so they are read again from the new beginning.
        """
        held, self._held = self._held, []
        if topics != self._topics:
            same = {n for n, topic in self._topics.items() if n in topics and topics[n][0] == topic.topic_id}
            held = [message for message in held if message.topic() in same]
            self.close()
        errors = [index for index, message in enumerate(held) if message.error() is not None]
        messages: list[Message] = []
        for after, before in zip([-1, *errors], [*errors, len(held)], strict=True):
            self._advance(held[after + 1 : before])
            messages += held[after + 1 : before]
            if before < len(held) and not self._goes_on_after(held[before]):
                self.close()  # the client skips what it cannot read, so nothing after a fault is trusted
                break
        return messages

    def _advance(self, messages: list[Message]) -> None:
        for last in {(m.topic(), m.partition()): m for m in messages}.values():
            key = partition_of(last)
            self._positions[key] = position_after(last)
            self._sent_ns[key] = stamp_ns(last)
            self._faults.pop(key, None)

    def _goes_on_after(self, event: Message) -> bool:
        key, error = partition_of(event), event.error()
        if fault := self._cluster.fault_of(event):
            self._faults[key] += key in self._positions
            if self._faults[key] >= TRIES_AT_ONE_OFFSET:
                self.dead_end = f"offset {self._positions[key].next_offset} cannot be read from {fault}"
            self._cluster.stop.wait(POLL_S * self._faults[key])
            return False
        if error is not None and error.code() == KafkaError._PARTITION_EOF:
            at = self._positions[key]
            self._positions[key] = Position(
                max(at.next_offset, offset_of(event)), at.last_offset, at.last_digest
            )
            self._faults.pop(key, None)
        return True
