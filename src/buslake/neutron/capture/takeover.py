"""Taking a stream over. From this commit on, any other capture of it fails at its next commit."""

from collections.abc import Mapping

import msgspec
from confluent_kafka import Message

from buslake.errors import SettingsError
from buslake.lake.lake import Lake
from buslake.lake.transaction import Transaction
from buslake.neutron.capture.update import CaptureCounts, Update
from buslake.neutron.kafka.cluster import KafkaCluster, TopicInfo, offset_of, partition_of
from buslake.neutron.kafka.start_offsets import StartOffsets, find_start_offsets
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import (
    LOST_STREAMS,
    STREAM_STATES,
    UPDATES_PER_STREAM,
    PartitionPosition,
    StreamState,
    TopicState,
    topic_identity,
)
from buslake.neutron.settings import CaptureSettings

FIRST_CONTACT_S = 10.0


def take_over(
    lake: Lake, cluster: KafkaCluster, stream: InstrumentStream, settings: CaptureSettings, writer: str
) -> tuple[StreamState, CaptureCounts | None]:
    """Name `writer` as the stream's capture, and for a new stream commit the offsets to read from.

    Returns the state, and the counts of the earlier logs that were stored, or None if the stream resumes.
    """
    cluster.retry(cluster.connect, min(FIRST_CONTACT_S, settings.broker_timeout))
    topics = cluster.retry(lambda: cluster.topics(stream.names), settings.broker_timeout)
    if missing := stream.missing_topics_error(topics):
        raise SettingsError(missing)
    beginning = StartOffsets({})
    if (head := lake.log.head()).get(STREAM_STATES, stream.key) is None:
        if head.get(LOST_STREAMS, stream.instrument.casefold()):
            settings = settings.model_copy(update={"start_from": "earliest"})
        beginning = cluster.retry(
            lambda: find_start_offsets(cluster, stream, topics, settings), settings.broker_timeout
        )
    with lake.transaction("capture") as transaction:
        state = transaction.get(STREAM_STATES, stream.key)
        counts = None
        if state is None:
            states = _topic_states(cluster.id, topics, beginning)
            state = _first_state(transaction, stream, writer, beginning.since_ns, states)
            with Update(transaction, stream, state.instrument, state.update_id) as update:
                if beginning.earlier_logs:
                    update.take(beginning.earlier_logs)
                update.close(
                    0, [], [_range_of(message, cluster, topics) for message in beginning.earlier_logs]
                )
            counts = update.counts
        state = msgspec.structs.replace(
            state,
            writer=writer,
            chunk=state.chunk + 1,
            tof_bin_ns=round(settings.tof_bin_us * 1000),
            ids_are_detectors=settings.event_ids == "detectors",
        )
        transaction.put(STREAM_STATES, stream.key, state)
        transaction.commit()
    return state, counts


def _range_of(
    message: Message, cluster: KafkaCluster, topics: Mapping[str, TopicInfo]
) -> tuple[str, str, int, int, int]:
    topic, partition = partition_of(message)
    offset = offset_of(message)
    return topic, topic_identity(cluster.id, topics[topic].topic_id), partition, offset, offset + 1


def _topic_states(cluster_id: str, topics: Mapping[str, TopicInfo], start: StartOffsets) -> list[TopicState]:
    states = {name: TopicState(cluster_id, name, topic.topic_id, {}) for name, topic in topics.items()}
    for (name, number), offset in start.offsets.items():
        states[name].positions[number] = PartitionPosition(offset)
    return list(states.values())


def _first_state(
    transaction: Transaction, stream: InstrumentStream, writer: str, since_ns: int, topics: list[TopicState]
) -> StreamState:
    """The state of a new stream. It gets its own range of update ids, and the lake's spelling of its name."""
    transaction.depend_on(STREAM_STATES)
    others = transaction.snapshot.items(STREAM_STATES).values()
    folded = stream.instrument.casefold()
    spellings = (other.instrument for other in others if other.instrument.casefold() == folded)
    return StreamState(
        instrument=next(spellings, stream.instrument),
        writer=writer,
        update_id=(len(others) + 1) * UPDATES_PER_STREAM,
        since_ns=since_ns,
        topics=topics,
    )
