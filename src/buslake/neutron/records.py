"""What a capture keeps in the lake's log, beside its files."""

from typing import Literal

import msgspec

from buslake.lake.log.snapshot import Section

Listener = Literal["event", "histo"]
Accumulation = Literal["add", "replace", "append"]


class Position(msgspec.Struct, frozen=True, array_like=True):
    """How far one partition has been read."""

    next_offset: int
    last_offset: int = -1
    """The last message read. Transaction markers may lie between it and the next offset."""
    last_digest: str = ""


class TopicState(msgspec.Struct, frozen=True):
    cluster: str
    name: str
    topic_id: str
    """Empty if the broker is too old to give one."""
    positions: dict[int, Position]


class Checkpoint(msgspec.Struct, frozen=True, kw_only=True):
    """One stream: an instrument and a listener. It commits with the rows that it accounts for."""

    instrument: str
    writer: str
    """The capture that may commit next. The newest takes over, so a killed one holds nothing up."""
    update_id: int
    """The last update. Each stream counts up from its own multiple of UPDATES_PER_STREAM."""
    chunk: int = 0
    since_ns: int = 0
    """Runs that closed before this time had ended when the stream was first joined."""
    topics: list[TopicState] = []
    tof_bin_ns: int = 0
    ids_are_detectors: bool = False


class Start(msgspec.Struct, frozen=True, kw_only=True, gc=False):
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


class Stop(msgspec.Struct, frozen=True, gc=False):
    name: str
    job_id: str
    stop_ns: int
    sent_ns: int


class Workspace(msgspec.Struct, frozen=True):
    """What Mantid would hold under one name. With no run it is the data outside all runs."""

    instrument: str
    listener: Listener
    accumulation: Accumulation
    run_id: str | None
    n_periods: int


UPDATES_PER_STREAM = 10**12

CHECKPOINTS = Section("neutron/checkpoints", Checkpoint)
WORKSPACES = Section("neutron/workspaces", Workspace)
GEOMETRY_SIZES = Section("neutron/geometries", int)


def starts_of(instrument: str) -> Section[Start]:
    """An instrument's run starts, by run id."""
    return Section(f"neutron/starts/{instrument}", Start)


def stops_of(instrument: str) -> Section[Stop]:
    return Section(f"neutron/stops/{instrument}", Stop)
