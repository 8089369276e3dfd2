"""What a run start's `nexus_structure` says of the run's streams: their topics, monitors and units."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from buslake.neutron.records import StreamLayout

TOPIC_NAME = r"^[A-Za-z0-9._-]{1,249}$"

_TOPIC_TYPES = {
    **dict.fromkeys(("ev42", "ev43", "ev44"), "event"),
    **dict.fromkeys(("hs00", "hs01", "da00", "ad00"), "histogram"),
    "tdct": "chopper",
}
"""By schema. All others are logs and their alarms."""


class _Stream(msgspec.Struct):
    topic: Any = None
    source: Any = None
    writer_module: Any = None
    value_units: Any = None


class _Item(msgspec.Struct):
    """One object of the JSON, in either dialect. Arrays of values are skipped, and never built."""

    module: Any = None
    config: _Stream | None = None
    stream: _Stream | None = None
    attributes: Any = None
    children: "list[_Item | str | None] | None" = None
    nexus_structure: "_Item | None" = None


class _Source(NamedTuple):
    topic: str
    name: str
    topic_type: str
    component: str
    """NXmonitor or NXdetector, if it lies under one."""
    unit: str


def layout_in(structure: str) -> StreamLayout:
    """The streams that a structure names. One that cannot be read names none, and its geometry's note says why."""
    if '"topic"' not in structure:
        return StreamLayout()
    try:
        root = msgspec.json.decode(structure.removeprefix("\ufeff"), type=_Item)
        sources = list(_sources(root.nexus_structure or root, component=""))
    except (msgspec.DecodeError, RecursionError):
        return StreamLayout()
    topics = defaultdict(set)
    counters: defaultdict[str, set[str]] = defaultdict(set)
    for source in sources:
        counts_neutrons = source.topic_type in ("event", "histogram")
        if counts_neutrons:
            counters[source.component].add(source.name)
        is_monitor = counts_neutrons and source.component == "NXmonitor"
        if re.fullmatch(TOPIC_NAME, source.topic):
            topics["monitor" if is_monitor else source.topic_type].add(source.topic)
    return StreamLayout(
        topics={kind: sorted(names) for kind, names in sorted(topics.items())},
        monitors=sorted(counters["NXmonitor"] - counters["NXdetector"] - counters[""]),
        detectors=sorted(counters["NXdetector"]),
        units={source.name: source.unit for source in sources if source.unit},
    )


def _sources(group: _Item, component: str) -> Iterator[_Source]:
    nx_class = _attribute(group, "NX_class")
    if component != "NXmonitor" and nx_class in ("NXmonitor", "NXdetector"):
        component = nx_class
    for child in group.children or ():
        if not isinstance(child, _Item):
            continue  # a placeholder that the control system did not fill in
        stream = child.stream or child.config
        if stream and stream.topic and stream.source:
            topic_type = _TOPIC_TYPES.get(str(stream.writer_module or child.module), "sample")
            unit = stream.value_units or _attribute(child, "units") or _attribute(group, "units")
            yield _Source(str(stream.topic), str(stream.source), topic_type, component, str(unit).strip())
        yield from _sources(child, component)


def _attribute(item: _Item, name: str) -> str:
    given = item.attributes
    if isinstance(given, list):
        given = {str(entry.get("name")): entry.get("values") for entry in given if isinstance(entry, dict)}
    value = given.get(name) if isinstance(given, dict) else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value.strip() if isinstance(value, str) else ""
