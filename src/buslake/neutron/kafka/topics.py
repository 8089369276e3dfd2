"""Which brokers and topics a capture reads: its settings, then Facilities.xml, then its runs and the standard names."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element

from buslake.errors import BadInputError, SettingsError
from buslake.neutron.records import Accumulation, ListenerKind, StreamLayout, stream_key_of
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
_ISIS_SUFFIXES = {"sample": ["_runLog"], "monitor": ["_monitorHistograms"]}
_SETUP_SUFFIXES = ("_detSpecMap", "_vetoConfig")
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
    aliases: list[str] = field(default_factory=list)
    """Other names that run starts give the instrument."""
    named_types: set[str] = field(default_factory=set)
    """The types whose topics the settings or the facilities file give."""
    adopted: dict[str, set[str]] = field(default_factory=dict)
    """By type, the topics that run starts have named."""

    @property
    def key(self) -> str:
        return stream_key_of(self.instrument, self.listener)

    @property
    def data_topics(self) -> set[str]:
        return {name for kind, names in self.topics.items() if kind != "run" for name in names}

    @property
    def names(self) -> list[str]:
        return sorted({name for names in self.topics.values() for name in names})

    @property
    def monitor_topics(self) -> set[str]:
        others = {name for kind in ("event", "histogram") for name in self.topics.get(kind, ())}
        return set(self.topics.get("monitor", ())) - others

    def wanted_in(self, layout: StreamLayout) -> dict[str, set[str]]:
        """By type, the topics of a run's layout that this stream reads.

        The histogram listener leaves those that also carry events or logs to the other, which reads all.
        """
        topics = {kind: set(names) for kind, names in layout.topics.items()}
        if self.listener == "histo":
            return (
                {}
                if "histogram" in self.named_types
                else {"histogram": topics.pop("histogram", set()).difference(*topics.values())}
            )
        passed_over = {name for kind in self.named_types for name in topics.pop(kind, ())} - set(self.names)
        return {kind: names - passed_over for kind, names in topics.items()}

    def adopt(self, layout: StreamLayout) -> set[str]:
        """Add the topics of a run's layout, and return their names."""
        wanted = self.wanted_in(layout)
        for kind, names in wanted.items():
            self.adopted.setdefault(kind, set()).update(names)
            self.topics[kind] = sorted({*self.topics.get(kind, ()), *names})
        return set().union(*wanted.values())

    def missing_topics_error(self, existing: Container[str]) -> str | None:
        """A sentence that names each required topic which does not exist, if there is one."""
        missing = " and ".join(f"the {kind} topic {name}" for name, kind in self._missing(existing).items())
        return f"the broker at {self.address} lacks, or will not show, {missing}" if missing else None

    def remedy_for_missing(self, existing: Container[str]) -> str:
        kinds = dict.fromkeys(self._missing(existing).values())
        flags = " and ".join(f"--{kind}-topic (`{kind}_topics`)" for kind in kinds)
        remedy = f"Give the names on the broker with {flags}"
        if kinds.keys() - self.named_types:
            remedy += ", or check --instrument, which standard names begin with in the same letter case"
        return remedy

    def _missing(self, existing: Container[str]) -> dict[str, str]:
        """Once the topics of a run are there, the standard ones are needed only for data that it lacks a topic for."""
        present = {kind for kind, names in self.adopted.items() if any(name in existing for name in names)}
        waived = (
            {"sample", *present, *({"event"} - self.adopted.keys())} - self.named_types if present else set()
        )
        return {
            name: kind for name, kind in self.required.items() if name not in existing and kind not in waived
        }


@dataclass
class _FacilityEntry:
    """What a facilities file says of one instrument."""

    name: str
    short_name: str = field(default="", compare=False)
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
    named = {kind: getattr(settings, f"{kind}_topics") for kind in _SUFFIXES}
    kinds = [*_TYPES[listener], *(["histogram"] if listener == "event" and named["histogram"] else [])]
    notices = entry.notices + [
        f"the histogram listener does not read the {kind} topic {name}; the event listener does"
        for kind in _SUFFIXES
        if kind not in kinds
        for name in named[kind]
    ]
    named = {kind: names for kind in kinds if (names := named[kind] or entry.topics.get(kind))}
    topics = {"setup": [entry.name + suffix for suffix in _SETUP_SUFFIXES]}
    required: dict[str, str] = {}
    for kind in kinds:
        standard = [entry.name + suffix for suffix in (_SUFFIXES[kind], *_ISIS_SUFFIXES.get(kind, ()))]
        topics[kind] = list(named.get(kind, standard))
        if kind != "chopper" and (kind != "monitor" or kind in named):
            required |= dict.fromkeys(named.get(kind, standard[:1]), kind)
    accumulation = settings.accumulation or ("add" if listener == "event" else "replace")
    output = settings.output_name or entry.name + ("_histo" if listener == "histo" else "")
    aliases = [settings.instrument, *filter(None, [entry.short_name]), *settings.aliases]
    return InstrumentStream(
        entry.name, listener, address, topics, required, accumulation, output, notices, aliases, set(named)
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
    entry = _FacilityEntry(
        instrument.get("name") or instrument.get("shortname", ""), instrument.get("shortname", "")
    )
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
