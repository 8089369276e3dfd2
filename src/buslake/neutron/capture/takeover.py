"""Taking a stream over. From this commit on, any other capture of it fails at its next commit."""

import msgspec

from buslake.errors import SettingsError
from buslake.lake.lake import Lake
from buslake.neutron.capture.update import Tally, Update
from buslake.neutron.kafka.cluster import Cluster
from buslake.neutron.kafka.start_offsets import Beginning, find_beginning
from buslake.neutron.kafka.topics import Stream
from buslake.neutron.records import CHECKPOINTS, UPDATES_PER_STREAM, Checkpoint, Position, TopicState
from buslake.neutron.settings import CaptureSettings

FIRST_CONTACT_S = 10.0


def claim(
    lake: Lake, cluster: Cluster, stream: Stream, settings: CaptureSettings, writer: str
) -> tuple[Checkpoint, Tally | None]:
    """Commit the offsets to read from. The tally is of the earlier logs, or None if the stream resumes."""
    cluster.patiently(cluster.connect, min(FIRST_CONTACT_S, settings.broker_timeout))
    topics = cluster.patiently(lambda: cluster.topics(stream.names), settings.broker_timeout)
    if lack := stream.lack(topics):
        raise SettingsError(lack)
    beginning = Beginning({})
    if lake.log.head().get(CHECKPOINTS, stream.key) is None:
        beginning = cluster.patiently(
            lambda: find_beginning(cluster, stream, topics, settings), settings.broker_timeout
        )
    with lake.transaction("capture") as transaction:
        checkpoint, tally = transaction.get(CHECKPOINTS, stream.key), None
        if checkpoint is None:
            transaction.depend_on(CHECKPOINTS)
            others = transaction.snapshot.items(CHECKPOINTS).values()
            spellings = (
                o.instrument for o in others if o.instrument.casefold() == stream.instrument.casefold()
            )
            states = {
                name: TopicState(cluster.id, name, topic.topic_id, {}) for name, topic in topics.items()
            }
            for (name, number), offset in beginning.offsets.items():
                states[name].positions[number] = Position(offset)
            checkpoint = Checkpoint(
                instrument=next(spellings, stream.instrument),
                writer=writer,
                update_id=(len(others) + 1) * UPDATES_PER_STREAM,
                since_ns=beginning.since_ns,
                topics=list(states.values()),
            )
            with Update(transaction, stream, checkpoint.instrument, checkpoint.update_id) as update:
                if beginning.earlier_logs:
                    update.take(beginning.earlier_logs)
                update.close(chunk=0, gaps=[])
            tally = update.tally
        checkpoint = msgspec.structs.replace(
            checkpoint,
            writer=writer,
            chunk=checkpoint.chunk + 1,
            tof_bin_ns=round(settings.tof_bin_us * 1000),
            ids_are_detectors=settings.event_ids == "detectors",
        )
        transaction.put(CHECKPOINTS, stream.key, checkpoint)
        transaction.commit()
    return checkpoint, tally
