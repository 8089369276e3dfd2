"""A Kafka cluster as a capture sees it, and the one place that tells fatal errors from transient ones."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import (
    OFFSET_BEGINNING,
    OFFSET_END,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource  # type: ignore[attr-defined]

from buslake.errors import BuslakeError, SettingsError, TransientError

REQUEST_S = 1.5
"""The longest that a call may block. Python cannot handle a signal until the client returns."""
POLL_S = 0.1
TRIES_PER_CLIENT = 3
BATCH_BYTES = 16_000_000
RESUME_REMEDY = ". Capture again to go on from the last commit, or raise `broker_timeout` to wait for longer"

Partition = tuple[str, int]
Offsets = dict[Partition, int]
T = TypeVar("T")

_CONSUMER: dict[str, Any] = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "auto.offset.reset": "error",  # the default would silently skip to the end
    "enable.partition.eof": True,
    "check.crcs": True,  # the payloads have no checksum of their own
    "fetch.wait.max.ms": 100,
    "fetch.queue.backoff.ms": 5,
    "fetch.max.bytes": 8 << 20,
    "max.partition.fetch.bytes": 2 << 20,
    "queued.max.messages.kbytes": 32 << 10,
    "receive.message.max.bytes": 2**31 - 1,
}
_ABSENT = (
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
)


class StoppedError(BuslakeError):
    """A stop was requested while the broker was awaited."""


class TopicInfo(NamedTuple):
    topic_id: str
    partitions: int


class KafkaCluster:
    """Asks a cluster about its topics and offsets, and makes consumers of it.

    Each method makes one attempt, and raises TransientError if the broker does not answer.
    """

    def __init__(self, address: str, properties: Mapping[str, object], stop: threading.Event) -> None:
        self.address = address
        self.id = ""
        self.stop = stop
        self._last_error = ""
        self._security_error: str | None = None
        self._has_topic_ids = False
        self._failures: Counter[str] = Counter()
        self._known: dict[str, TopicInfo] = {}
        self._config: dict[str, Any] = {
            "client.id": "buslake",
            "reconnect.backoff.ms": 20,  # a new client also waits half of this between its first connections
            **properties,
            "bootstrap.servers": address,
            "allow.auto.create.topics": False,
            "reconnect.backoff.max.ms": 1000,
            "socket.keepalive.enable": True,
            "log_level": 0,
            "error_cb": self._on_client_error,
        }
        self._group = self._config.pop("group.id", "buslake")  # required, though no group is joined
        try:
            self._admin = AdminClient(self._config)
            self._offsets_client = self.consumer({})
        except KafkaException as error:
            raise SettingsError(f"the Kafka client refuses its settings: {error.args[0].str()}") from None

    def close(self) -> None:
        self._offsets_client.close()

    def connect(self) -> None:
        """Learn the cluster's id, and whether it gives ids to its topics."""
        metadata = self._request("cluster", lambda: self._admin.list_topics(timeout=REQUEST_S))
        self.id = metadata.cluster_id or ""
        # Topics are described by the controller, which librdkafka's mock cluster lacks.
        self._has_topic_ids = metadata.controller_id in metadata.brokers

    def retry(self, attempt: Callable[[], T], seconds: float, remedy: str = RESUME_REMEDY) -> T:
        """Repeat an attempt until the broker answers. After `seconds` it raises an error that is not retried."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return attempt()
            except TransientError as error:
                if self.stop.wait(POLL_S):
                    raise StoppedError(str(error)) from None
                if time.monotonic() > deadline:
                    raise BuslakeError(f"{error}{remedy}") from None

    def topics(self, names: Collection[str]) -> dict[str, TopicInfo]:
        """Those of the named topics that exist."""
        found = self._request(
            "topics", lambda: dict(self._describe(names) if self._has_topic_ids else self._list(names))
        )
        # A client keeps its idea of a topic's partitions for minutes.
        if any(self._known.get(name, topic) != topic for name, topic in found.items()):
            self._renew_offsets_client()
        self._known |= found
        return found

    def ends(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OFFSET_END)

    def beginnings(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        return self._offsets(partitions, OFFSET_BEGINNING)

    def offsets_at(self, ends: Mapping[Partition, int], time_ns: int) -> dict[Partition, int]:
        """The first offset whose Kafka timestamp is not before a time, or else the given end."""
        found = self._offsets(ends, max(time_ns // 10**6, 0))
        return {key: end if found[key] < 0 else min(found[key], end) for key, end in ends.items()}

    def kept_since(self, names: Collection[str]) -> dict[str, int]:
        """For the topics that delete by age alone, the time after which they still hold every message.

        A topic whose settings the broker will not show is left out.
        """
        if not (names and self._has_topic_ids):
            return {}
        asked = [ConfigResource("topic", name) for name in names]
        kept = {}
        for topic, reply in self._admin.describe_configs(asked, request_timeout=REQUEST_S).items():
            if not reply.exception():
                config = {key: entry.value for key, entry in reply.result().items()}
                age_ms = int(config.get("retention.ms") or -1)
                if age_ms >= 0 and config.get("retention.bytes") == "-1":
                    kept[topic.name] = max(time.time_ns() - age_ms * 10**6, 0)
        return kept

    def consumer(self, offsets: Mapping[Partition, int]) -> Consumer:
        consumer = Consumer({**self._config, **_CONSUMER, "group.id": self._group})
        if offsets:
            consumer.assign([TopicPartition(*key, offset) for key, offset in offsets.items()])
        return consumer

    def scan(self, ranges: Mapping[Partition, range]) -> Iterator[list[Message]]:
        """Yield the messages in some ranges of offsets, in batches, through a consumer of its own."""
        ends = {key: offsets.stop for key, offsets in ranges.items() if offsets}
        if not ends:
            return
        with closing(self.consumer({key: ranges[key].start for key in ends})) as consumer:
            last_answer = time.monotonic()
            count = 100
            while ends:
                if self.stop.is_set():
                    raise StoppedError("stopped while looking for the start")
                if time.monotonic() - last_answer > 10 * REQUEST_S:
                    raise self._no_answer_error()
                batch = []
                for message in consumer.consume(count, POLL_S / 4):
                    last_answer = time.monotonic()
                    key = partition_of(message)
                    if (key in ends or key not in ranges) and (fault := self.fault_of(message)):
                        raise TransientError(fault)
                    if key in ends and not message.error() and offset_of(message) < ends[key]:
                        batch.append(message)
                    if key in ends and (message.error() or offset_of(message) + 1 >= ends[key]):
                        del ends[key]
                        consumer.pause([TopicPartition(*key)])
                if batch:
                    count = min(BATCH_BYTES * len(batch) // (sum(map(len, batch)) + 1) + 1, 10_000)
                    yield batch

    def fault_of(self, message: Message) -> str | None:
        """What went wrong, if a consumer gave an error in place of a message. A denied topic raises."""
        error = message.error()
        if error is None or error.code() in (
            KafkaError._PARTITION_EOF,
            KafkaError.GROUP_AUTHORIZATION_FAILED,
        ):
            return None
        place = f"{message.topic()} partition {message.partition()}" if message.topic() else self.address
        text = f"{place}: {error.str()}"
        if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            raise SettingsError(text)
        return text

    def _list(self, names: Collection[str]) -> Iterator[tuple[str, TopicInfo]]:
        """Find topics by listing all of them, since asking for one by name may create it."""
        listed = self._admin.list_topics(timeout=REQUEST_S).topics
        return ((name, TopicInfo("", len(listed[name].partitions))) for name in names if name in listed)

    def _describe(self, names: Collection[str]) -> Iterator[tuple[str, TopicInfo]]:
        replies = self._admin.describe_topics(TopicCollection(list(names)), request_timeout=REQUEST_S)
        for name, reply in replies.items():
            # Raising a reply's error ties it into a cycle with this frame, and most streams lack some topic.
            error = reply.exception()
            if not (isinstance(error, KafkaException) and error.args[0].code() in _ABSENT):
                topic = reply.result()
                known = topic.topic_id.get_most_significant_bits() != 0
                yield name, TopicInfo(str(topic.topic_id) if known else "", len(topic.partitions))

    def _offsets(self, partitions: Collection[Partition], when: int) -> dict[Partition, int]:
        """The offsets at a time in milliseconds, or at OFFSET_END or OFFSET_BEGINNING."""
        if not partitions:
            return {}
        asked = [TopicPartition(*key, when) for key in partitions]
        found = self._request(
            "offsets", lambda: self._offsets_client.offsets_for_times(asked, timeout=REQUEST_S)
        )
        for entry in found:
            if entry.error or (when < 0 and entry.offset < 0):
                raise TransientError(
                    f"{entry.topic} partition {entry.partition} has no leader at {self.address}"
                )
        return {(entry.topic, entry.partition): entry.offset for entry in found}

    def _request(self, kind: str, request: Callable[[], T]) -> T:
        """Make one request, and turn its failure into one of our errors.

        A client may wait for minutes for a broker that has died while the others are well, so it is replaced.
        """
        try:
            answer = request()
        except KafkaException as error:
            self._last_error = error.args[0].str()
            failure = self._no_answer_error()
            self._failures[kind] += 1
            if self._failures[kind] >= TRIES_PER_CLIENT:
                self._failures.clear()
                self._admin = AdminClient(self._config)
                self._renew_offsets_client()
            raise failure from None
        del self._failures[kind]
        self._run_error_callbacks()
        self._security_error = None
        return answer

    def _renew_offsets_client(self) -> None:
        self._offsets_client.close()
        self._offsets_client = self.consumer({})

    def _run_error_callbacks(self) -> None:
        """Let the clients call `_on_client_error`, which is how they say why they cannot connect."""
        self._offsets_client.poll(0)
        self._admin.poll(0)

    def _no_answer_error(self) -> BuslakeError:
        """The error for a failed request: fatal if TLS or the login was refused, else transient."""
        self._run_error_callbacks()
        if self._security_error:
            return SettingsError(f"no secure connection to {self.address}: {self._security_error}")
        return TransientError(f"the broker at {self.address} does not answer: {self._last_error}")

    def _on_client_error(self, error: KafkaError) -> None:
        text = error.str()
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._last_error = text
        # Both codes also come when a broker goes down in the middle of a handshake.
        refused = error.code() == KafkaError._AUTHENTICATION and "transport failure" not in text.lower()
        if refused or (error.code() == KafkaError._SSL and "certificate" in text):
            self._security_error = text


def partition_of(message: Message) -> Partition:
    return message.topic(), message.partition()  # type: ignore[return-value]


def offset_of(message: Message) -> int:
    return message.offset()  # type: ignore[return-value]


def partitions_of(topics: Mapping[str, TopicInfo]) -> list[Partition]:
    return [(name, number) for name, topic in topics.items() for number in range(topic.partitions)]
