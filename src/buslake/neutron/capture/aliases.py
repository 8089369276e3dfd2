"""Brings back the runs that a stream ignored before it was given their instrument's name as an alias."""

from collections.abc import Callable

from buslake.lake.lake import Lake
from buslake.lake.log.snapshot import Snapshot
from buslake.neutron.kafka.cluster import KafkaCluster, Partition
from buslake.neutron.kafka.payloads import decoded
from buslake.neutron.kafka.run_search import plain_names
from buslake.neutron.kafka.topics import InstrumentStream
from buslake.neutron.records import RUN_NAMES, StreamState, partition_key, unread_of
from buslake.neutron.schemas.run_control import RunCommand


def record_runs_of_new_aliases(
    lake: Lake,
    cluster: KafkaCluster,
    stream: InstrumentStream,
    state: StreamState,
    record: Callable[[list[RunCommand]], None],
) -> None:
    """Storing a start or a stop twice changes nothing, so this may be cut off and repeated."""
    head = lake.log.head()
    names = plain_names([stream.instrument, *stream.aliases])
    before = set(head.get(RUN_NAMES, stream.key) or plain_names([stream.instrument]))
    if names == before:
        return
    if names - before:
        for messages in cluster.scan(_read_before(head, cluster, stream, state)):
            record(decoded(messages).commands)
    with lake.transaction("capture") as transaction:
        transaction.put(RUN_NAMES, stream.key, sorted(names))
        transaction.commit()


def _read_before(
    head: Snapshot, cluster: KafkaCluster, stream: InstrumentStream, state: StreamState
) -> dict[Partition, range]:
    """The offsets of the run topics that the stream has read and the broker still holds."""
    present = cluster.topics(stream.topics["run"])
    unread = head.items(unread_of(stream.key))
    ranges = {}
    for topic in state.topics:
        if topic.name in present and (topic.cluster, topic.topic_id) == (
            cluster.id,
            present[topic.name].topic_id,
        ):
            for number, at in topic.positions.items():
                skipped = (s.stop for s in unread.get(partition_key(topic, number), []) if s.status != "gone")
                ranges[topic.name, number] = range(max(skipped, default=0), at.next_offset)
    lows, ends = cluster.beginnings(ranges), cluster.ends(ranges)
    return {key: range(max(read.start, lows[key]), min(read.stop, ends[key])) for key, read in ranges.items()}
