"""What a capture keeps in the lake's log, beside its files."""

from typing import Literal

import msgspec

from buslake.lake.log.snapshot import Section

ListenerKind = Literal["event", "histo"]
Accumulation = Literal["add", "replace", "append"]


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
    finished: dict[str, bool] = {}
    """For each listener that met this run, whether it has read past the run's end."""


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


UPDATES_PER_STREAM = 10**12

STREAM_STATES = Section("neutron/checkpoints", StreamState)
WORKSPACES = Section("neutron/workspaces", Workspace)
GEOMETRY_SIZES = Section("neutron/geometries", int)


def starts_of(instrument: str) -> Section[StartRecord]:
    """An instrument's run starts, by run id."""
    return Section(f"neutron/starts/{instrument}", StartRecord)


def stops_of(instrument: str) -> Section[StopRecord]:
    """An instrument's run stops, by job id, name and time."""
    return Section(f"neutron/stops/{instrument}", StopRecord)
