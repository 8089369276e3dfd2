"""What a capture keeps in the lake's log, beside its files."""

import time
from typing import Literal

import msgspec
import xxhash

from buslake.lake.log.records import sources_of
from buslake.lake.log.snapshot import Section, Snapshot
from buslake.neutron.tables import MINUTE_NS

ListenerKind = Literal["event", "histo"]
Accumulation = Literal["add", "replace", "append"]
OffsetRanges = list[tuple[str, str, int, int, int]]
"""Each has a topic, its `topic_identity`, a partition, a first offset, and the offset after the last."""


class PartitionPosition(msgspec.Struct, frozen=True, array_like=True):
    """How far one partition has been read."""

    next_offset: int
    last_offset: int = -1
    """The last message read. Transaction markers may lie between it and the next offset."""
    last_digest: str = ""


class TopicState(msgspec.Struct, frozen=True):
    """How far each partition of one topic has been read, and which topic on which cluster that was."""

    cluster: str
    name: str
    topic_id: str
    """Empty if the broker is too old to give one."""
    positions: dict[int, PartitionPosition]


class UnreadSpan(msgspec.Struct, frozen=True, array_like=True):
    """Offsets of one partition that a stream has passed without reading, and the times that they may hold."""

    first: int
    stop: int
    since_ns: int
    until_ns: int
    status: Literal["skipped", "wanted", "gone"]
    """A capture reads the wanted ones before anything else. Those that are gone have been reported."""


class StreamState(msgspec.Struct, frozen=True, kw_only=True):
    """Where the capture of a stream stands. A stream is one instrument and one listener.

    The record is committed with the rows that it accounts for, so no message is stored twice.
    """

    instrument: str
    writer: str
    """The id of the capture that may commit next. A new capture overwrites it, so there is no lock to free."""
    update_id: int
    """The last update. Each stream counts up from its own multiple of UPDATES_PER_STREAM."""
    chunk: int = 0
    """The number of the current `update_every` interval. The updates within one interval share it."""
    since_ns: int = 0
    """Runs that closed before this time had ended when the stream was first joined."""
    topics: list[TopicState] = []
    tof_bin_ns: int = 0
    ids_are_detectors: bool = False
    lists_unread: bool = False
    """False in a lake of format 1, until a capture has worked out from its rows what was never read."""


class StreamLayout(msgspec.Struct, frozen=True):
    """What a `nexus_structure` says of a run's streams. Runs with the same layout share one record."""

    topics: dict[str, list[str]] = {}
    """By type."""
    monitors: list[str] = []
    """The sources whose events or histograms are a monitor's."""
    units: dict[str, str] = {}
    """By source."""
    detectors: list[str] = []
    """The sources under an NXdetector that count neutrons."""

    @property
    def id(self) -> str:
        """A digest, which is empty if the layout is."""
        return "" if self == StreamLayout() else xxhash.xxh3_64_hexdigest(msgspec.json.encode(self))


class Motor(msgspec.Struct, frozen=True, array_like=True):
    """A log that a position depends on."""

    source: str
    topic: str = ""
    """Empty for an IDF's log, which has only a name."""
    statistic: str = "first_value"
    """Which of its values in the run counts, in an IDF's words."""


class MotorReading(msgspec.Struct, frozen=True, array_like=True):
    """The value that a run's positions were worked out with."""

    motor: Motor
    value: float | None = None
    moves: bool = False
    is_late: bool = False
    """Whether its first value comes after the run's start."""


class StartRecord(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A run start (pl72), without its long texts, and what the capture has learnt of that run."""

    name: str
    job_id: str
    start_ns: int
    stop_ns: int | None
    sent_ns: int
    n_periods: int = 1
    grace_ns: int = 0
    geometry: str | None = None
    geometry_id: str | None = None
    geometry_note: str | None = None
    components: str | None = None
    """The source, sample and monitors as JSON. Lakes of format 1 have none until their runs are placed again."""
    motors: list[MotorReading] = []
    finished: dict[str, bool] = {}
    """For each listener that met this run, whether it has read past the run's end."""
    is_forgotten: bool = False
    file_stem: str = ""
    instrument_name: str = ""
    layout_id: str | None = None
    """Its key in LAYOUTS. None in a lake of format 1, until a capture has read the stored structure."""

    @property
    def title(self) -> str:
        """The run's name in the lake. `name` is what was sent, which at ESS is empty."""
        named = self.name or self.file_stem or self.job_id
        return named or time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(self.start_ns // 10**9))


class StopRecord(msgspec.Struct, frozen=True, gc=False):
    """A run stop (6s4t). It is matched with its start when the runs are resolved."""

    name: str
    job_id: str
    stop_ns: int
    sent_ns: int


class Workspace(msgspec.Struct, frozen=True):
    """What Mantid would hold under one name. With no run it is the data outside all runs."""

    instrument: str
    listener: ListenerKind
    accumulation: Accumulation
    run_id: str | None
    n_periods: int


class UpdateRecord(msgspec.Struct, frozen=True, array_like=True):
    """What one update read and stored, so that a repair can tell what it lost, and a capture read that again."""

    chunk: int
    committed_ns: int
    messages: int
    pulse_minutes: list[int]
    rows: dict[str, int]
    """By table name, and for rejects by their folder."""
    offsets: OffsetRanges
    gaps: list[tuple[str, int, int, int | None, str]]

    @property
    def times(self) -> tuple[int, int]:
        """The span of its pulses, or without any the hour before its commit."""
        if not self.pulse_minutes:
            return self.committed_ns - 60 * MINUTE_NS, self.committed_ns
        return min(self.pulse_minutes) * MINUTE_NS, (max(self.pulse_minutes) + 1) * MINUTE_NS

    def has_message(self, topic: str, partition: int, offset: int) -> bool:
        return any(
            (name, number) == (topic, partition) and start <= offset < stop
            for name, _, number, start, stop in self.offsets
        )


class LostUpdate(msgspec.Struct, frozen=True):
    record: UpdateRecord
    rows_held: dict[str, int]
    """For each table that lost rows of the update, how many it still has."""


class ForgottenSpan(msgspec.Struct, frozen=True, array_like=True):
    """Times that were forgotten in the table stored in a folder. They stay out when an update is restored."""

    table: str
    since_ns: int
    until_ns: int


RECORDED_DAYS = 31
"""How long an update's record is kept. Few brokers hold its messages for longer."""
UPDATES_PER_STREAM = 10**12

INPUTS = sources_of("neutron")
LOST_STREAMS = Section("neutron/lost-streams", bool)
"""The instruments, in lower case, whose files a repair set aside. Their new streams start at the beginning."""
STREAM_STATES = Section("neutron/checkpoints", StreamState)
RUN_NAMES = Section("neutron/run-names", list[str])
"""The names that a stream with aliases last took run starts by."""
WORKSPACES = Section("neutron/workspaces", Workspace)
GEOMETRY_SIZES = Section("neutron/geometries", int)
LAYOUTS = Section("neutron/layouts", StreamLayout)


def starts_of(instrument: str) -> Section[StartRecord]:
    """An instrument's run starts, by run id."""
    return Section(f"neutron/starts/{instrument}", StartRecord)


def stops_of(instrument: str) -> Section[StopRecord]:
    """An instrument's run stops, by job id, name and time."""
    return Section(f"neutron/stops/{instrument}", StopRecord)


def layout_of(snapshot: Snapshot, start: StartRecord) -> StreamLayout:
    return snapshot.get(LAYOUTS, start.layout_id or "") or StreamLayout()


def source_path(stream_key: str) -> str:
    """What `meta.sources` calls a stream."""
    return f"kafka:{stream_key}"


def topic_identity(cluster_id: str, topic_id: str) -> str:
    """A short digest that tells a topic from another of its name, whose offsets mean other messages."""
    return xxhash.xxh32_hexdigest(f"{cluster_id}/{topic_id}".encode())


def partition_key(topic: TopicState, partition: int) -> str:
    return f"{topic.name}/{topic_identity(topic.cluster, topic.topic_id)}/{partition}"


def stream_key_of(instrument: str, listener: str) -> str:
    return f"{instrument.casefold()}/{listener}"


def updates_of(stream_key: str, day: str) -> Section[UpdateRecord]:
    """The updates that were committed on a day, given as YYYY-MM-DD, by their ids."""
    return Section(f"neutron/updates/{stream_key}/{day}", UpdateRecord)


def recorded_days(snapshot: Snapshot, stream_key: str) -> list[str]:
    return snapshot.names(updates_of(stream_key, "").name)


def unread_of(stream_key: str) -> Section[list[UnreadSpan]]:
    """By `partition_key`. An update that could not be restored is listed by its id."""
    return Section(f"neutron/unread/{stream_key}", list[UnreadSpan])


def lost_updates_of(stream_key: str) -> Section[LostUpdate]:
    return Section(f"neutron/lost/{stream_key}", LostUpdate)


def lost_starts_of(instrument: str) -> Section[str]:
    """The names of the runs whose start message has to be read again, by run id."""
    return Section(f"neutron/lost-starts/{instrument}", str)


def forgotten_of(stream_key: str) -> Section[ForgottenSpan]:
    return Section(f"neutron/forgotten/{stream_key}", ForgottenSpan)
