"""What the lake remembers about CAN logs and their tables."""

import re
from typing import Any

import msgspec

from buslake.lake.log.records import FILES, sources_of
from buslake.lake.log.snapshot import Section, Snapshot

KIND = "can"
INPUTS = sources_of(KIND)
LISTS = "messages"
"""The folder in which the vendor's lakes list a device's messages."""
DEVICE_META, EVENTS, TRIPS = "aggregations/devicemeta", "aggregations/events", "aggregations/tripsummary"
LOGS, UNANNOUNCED = "can/logs/", "can/unannounced/"
RESERVED_COLUMNS = ("t", "device", "date_created", "__buslake_path")
"""Names that no signal's column may take."""
COUNTS = (
    "frames",
    "decoded",
    "unknown",
    "ignored",
    "too_short",
    "out_of_range",
    "transfers",
    "joined_transfers",
    "broken_transfers",
    "rows",
)
"""What `meta.sources` counts for each log."""
ADOPTED = "adopted"
"""The owner of signal rows that the vendor's tool wrote."""
_LOGGER_ID = re.compile(r"[0-9A-F]{8}")


class Use(msgspec.Struct, frozen=True):
    """What one DBC made of a log."""

    effect: str
    tables: list[str]


class Profile(msgspec.Struct, frozen=True):
    """The frame keys of a log and their decoding: enough to tell whether a changed DBC affects it."""

    keys: list[int]
    uses: dict[str, Use]


class Log(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """One recording, however many files hold it. Its id owns its rows, and outlives a replacement."""

    id: str
    path: str
    stem: str
    content: str
    """A digest of its header and frames."""
    extent: int
    """Where its file's last whole record ends."""
    length: int
    digest: str
    """Of the first `length` bytes, which are all but those that damage may have touched."""
    rungs: str
    """Short digests of ever longer prefixes, to recognise a cut copy once the whole file is gone."""
    profile: str
    span: tuple[int, int] | None
    can_grow: bool
    zone: str = ""
    """The time zone that its start time was read in, if it needed one."""
    session: int | None = None
    split: int | None = None
    broken_transfers: int = 0
    head: bytes = b""
    tail: bytes = b""


class Seam(msgspec.Struct, frozen=True):
    """The transfers that begin in one log and end in the next, kept under the id of the later log."""

    before: str
    edges: str
    """A digest of the frames that they were made from."""
    profile: str
    joined: int


PROFILES = Section("can/profiles", Profile)
"""By digest, since the logs of a fleet share a few."""
SIGNALS = Section("can/signals", list[dict[str, Any]])
"""The rows of `meta.signals`, by DBC."""


ADOPTION = Section("can/adoption", str)
"""Under KIND, the latest commit that took over files which the vendor's tool wrote."""
NAMES = Section("can/names", str)
"""What users call each device."""
WATCHED = Section("can/watched", bool)
"""Input folders whose first run over new uploads is done."""


def unannounced_of(device: str) -> Section[int]:
    """New uploads whose events were not yet emitted, with the time at which their new frames begin."""
    return Section(UNANNOUNCED + device, int)


def logs_of(device: str) -> Section[list[Log]]:
    """A device's logs by family: those that agree in their header and first frame, and so may be copies."""
    return Section(LOGS + device, list[Log])


def homes_of(content: str) -> Section[tuple[str, str]]:
    """The device and family of each content, so that a copy in another folder or form is found."""
    return Section(f"can/homes/{content[0]}", tuple[str, str])


def all_logs(snapshot: Snapshot, device: str) -> dict[str, Log]:
    return {log.id: log for family in snapshot.items(logs_of(device)).values() for log in family}


def seams_of(device: str) -> Section[Seam]:
    return Section(f"can/seams/{device}", Seam)


def trips_owner(device: str, day: int) -> str:
    return f"trips/{device}/{day}"


def adopted_events_owner(device: str, day: int, name: str | None) -> str:
    return f"adopted events/{device}/{day}/{name}"


def device_tables(snapshot: Snapshot) -> list[tuple[str, str]]:
    """Each device and message that has rows. A folder is a device if we decoded its logs or it is a logger's id."""
    decoded = set(snapshot.names(LOGS))
    pairs = (folder.partition("/") for folder in snapshot.names(FILES))
    return [(top, rest) for top, _, rest in pairs if top in decoded or _LOGGER_ID.fullmatch(top)]
