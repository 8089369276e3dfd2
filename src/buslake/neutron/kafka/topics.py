"""Which brokers and topics a capture reads: its settings, then Facilities.xml, then the standard names."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

from buslake.errors import BadInputError, SettingsError
from buslake.neutron.records import Accumulation, ListenerKind
from buslake.neutron.settings import ADDRESS, CaptureSettings
from buslake.neutron.structure import TOPIC_NAME
from buslake.neutron.xmlfile import read_xml

MAX_FACILITIES_MIB = 16

_SUFFIXES = {
    "run": "_runInfo",
    "event": "_events",
    "sample": "_sampleEnv",
    "monitor": "_monitors",
    "chopper": "_choppers",
    "histogram": "_eventSum",
}
_TYPES = {"event": ("run", "event", "sample", "monitor", "chopper"), "histo": ("run", "histogram")}
_LISTENERS: dict[str, ListenerKind] = {"kafkaeventlistener": "event", "kafkahistolistener": "histo"}


@dataclass(frozen=True)
class InstrumentStream:
    """The brokers and topics of one instrument and one listener, and how its workspace is shown."""

    instrument: str
    listener: ListenerKind
    address: str
    topics: dict[str, list[str]]
    """By type."""
    required: dict[str, str]
    """The topics that must exist, each with its type."""
    accumulation: Accumulation
    output_name: str
    notices: list[str]

    @property
    def key(self) -> str:
        return f"{self.instrument.casefold()}/{self.listener}"

    @property
    def names(self) -> list[str]:
        return sorted({name for names in self.topics.values() for name in names})

    @property
    def monitor_topics(self) -> set[str]:
        return set(self.topics.get("monitor", ())) - set(self.topics.get("event", ()))

    def missing_topics_error(self, existing: Container[str]) -> str | None:
        """A sentence that names each required topic which does not exist, if there is one."""
        missing = [f"the {kind} topic {name}" for name, kind in self.required.items() if name not in existing]
        if not missing:
            return None
        return f"the broker at {self.address} lacks, or will not show, {' and '.join(missing)}"


@dataclass
class _FacilityEntry:
    """What a facilities file says of one instrument."""

    name: str
    addresses: dict[ListenerKind, str] = field(default_factory=dict)
    """The default connection comes first."""
    topics: dict[str, list[str]] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


def stream_of(settings: CaptureSettings) -> InstrumentStream:
    entry = (
        _look_up(settings, settings.facilities)
        if settings.facilities
        else _FacilityEntry(settings.instrument)
    )
    listener = settings.listener or next(iter(entry.addresses), "event")
    address = settings.address or entry.addresses.get(listener) or next(iter(entry.addresses.values()), "")
    if not re.match(ADDRESS, address):
        lacks = (
            f"{settings.facilities} has no usable Kafka connection" if settings.facilities else "no broker"
        )
        raise SettingsError(f"{lacks} for {entry.name}; give its address as HOST:PORT")
    if listener == "histo" and settings.accumulation == "add":
        raise SettingsError("histograms are cumulative, so adding them counts twice; use replace or append")
    topics: dict[str, list[str]] = {}
    required: dict[str, str] = {}
    for kind in _TYPES[listener]:
        named = getattr(settings, f"{kind}_topics") or entry.topics.get(kind)
        topics[kind] = named or [entry.name + _SUFFIXES[kind]]
        optional = kind == "chopper" or (kind == "monitor" and not named)
        if not optional:
            required |= dict.fromkeys(topics[kind], kind)
    accumulation = settings.accumulation or ("add" if listener == "event" else "replace")
    output = settings.output_name or entry.name + ("_histo" if listener == "histo" else "")
    return InstrumentStream(
        entry.name, listener, address, topics, required, accumulation, output, entry.notices
    )


def _look_up(settings: CaptureSettings, path: str) -> _FacilityEntry:
    """Find the instrument in a facilities file.

    A full name beats a short one, and an instrument with a Kafka connection beats one without.
    """
    try:
        root = read_xml(Path(path).expanduser(), MAX_FACILITIES_MIB)
    except BadInputError as error:
        raise SettingsError(str(error)) from None
    instruments = [
        (facility.get("name", ""), instrument)
        for facility in root.iter("facility")
        if not settings.facility or facility.get("name", "").casefold() == settings.facility.casefold()
        for instrument in facility.findall("instrument")
    ]
    for attribute in ("name", "shortname"):
        found = [
            (facility, _entry(instrument, path))
            for facility, instrument in instruments
            if instrument.get(attribute, "").casefold() == settings.instrument.casefold()
        ]
        found = [pair for pair in found if pair[1].addresses] or found
        if any(entry != found[0][1] for _, entry in found):
            places = ", ".join(f"{entry.name} at {facility}" for facility, entry in found)
            raise SettingsError(
                f"{path}: {settings.instrument} may be {places}; give its full name and facility"
            )
        if found:
            return found[0][1]
    within = f" in the facility {settings.facility}" if settings.facility else ""
    raise SettingsError(f"{path} lists no instrument {settings.instrument}{within}")


def _entry(instrument: Element, path: str) -> _FacilityEntry:
    entry = _FacilityEntry(instrument.get("name") or instrument.get("shortname", ""))
    for block in instrument.findall("livedata"):
        default = block.get("default", "").casefold()
        for link in sorted(
            block.findall("connection"), key=lambda c: c.get("name", "").casefold() != default
        ):
            if listener := _LISTENERS.get(link.get("listener", "").lower()):
                entry.addresses.setdefault(listener, link.get("address", ""))
        for topic in block.iter("topic"):
            name, kind = topic.get("name", ""), topic.get("type", "").lower()
            if re.match(TOPIC_NAME, name) and kind in _SUFFIXES:
                entry.topics.setdefault(kind, []).append(name)
            else:
                entry.notices.append(f"{path}: ignored the topic {name!r} of type {kind!r}")
    return entry
