"""Positions and shapes from a Mantid instrument definition file (IDF)."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import chain, groupby
from typing import NamedTuple
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry import idf_ids, idf_locations
from buslake.neutron.geometry.idf_frames import Frames, Place, Placer, default
from buslake.neutron.geometry.model import (
    Bank,
    Component,
    Floats,
    Geometry,
    MotorValue,
    check_pixel_count,
    moved,
)
from buslake.neutron.schemas.flatbuffer import Integers

MAX_COMPONENTS = 200_000
MAX_LOCATIONS = 2_000_000

_NO_ID = np.iinfo(np.int64).min
_POINTS = ("detector", "monitor", "source", "samplepos")
_SOLIDS = {"sphere", "cylinder", "hollow-cylinder", "infinite-cylinder", "slice-of-cylinder-ring", "cone"}
_SOLIDS |= {"infinite-cone", "infinite-plane", "cuboid", "hexahedron", "tapered-guide", "torus"}


class _Kind(NamedTuple):
    """What the pixels of a bank have in common. The source and the sample count as pixels until the end."""

    type: Element
    role: str
    name: str
    """Empty for detectors, which go by the name of their top-level component."""
    idlist: str | None


class _Pixels(NamedTuple):
    """The pixels below a type, in document order, for each of the frames that the type is placed in."""

    positions: Floats
    """Indexed by frame, pixel and axis."""
    ids: Integers
    """Those of panels. The others are numbered last."""
    kinds: Integers


def read(root: Element, start: datetime, value_of: MotorValue) -> Geometry:
    return _Definition(root, start, value_of).geometry()


class _Definition:
    """Places all the copies of a type at once, so a million pixels take a few array operations."""

    def __init__(self, root: Element, start: datetime, value_of: MotorValue) -> None:
        self._root = root
        self._types = {kind.get("name"): kind for kind in root.findall("type")}
        self._lists = {ids.get("idname"): ids for ids in root.iter("idlist")}
        self._problems: dict[str, None] = {}
        self._placer = Placer(root, start, value_of, self._problem)
        self._kinds: dict[_Kind, int] = {}
        self._places: dict[Element, list[Place]] = {}
        self._matters: dict[Element, bool | None] = {}
        self._components = 0
        self._locations = 0

    def geometry(self) -> Geometry:
        along, up = (
            default(self._root, f"reference-frame/{tag}", "axis") for tag in ("along-beam", "pointing-up")
        )
        geometry = Geometry(along_beam=along or "z", up=up or "y")
        instrument = self._placer.instrument()
        total = 0
        for component in self._root.findall("component"):
            pixels = _joined(1, self._place(component, instrument, None, frozenset()))
            total += len(pixels.ids)
            check_pixel_count(total)
            self._add(geometry, _name(component), pixels)
        for link in self._placer.other_links:
            name = link.get("id") or link.get("name", "")
            self._problem(f"a <component-link> moves the part {name}, so pixels are left unplaced")
            for bank in geometry.banks:
                bank.positions[bank.ids == int(name) if name.isdecimal() else ...] = np.nan
        geometry.problems = list(self._problems)
        return geometry

    def _add(self, geometry: Geometry, name: str, pixels: _Pixels) -> None:
        """Number a top-level component's pixels, and split them into a bank per kind."""
        kinds = list(self._kinds)
        positions, ids = pixels.positions[0], pixels.ids.copy()
        present = np.unique(pixels.kinds).tolist()
        for idlist in filter(None, dict.fromkeys(kinds[number].idlist for number in present)):
            waiting = np.isin(pixels.kinds, [number for number in present if kinds[number].idlist == idlist])
            if idlist not in self._lists:
                raise BadInputError(f"the idlist {idlist} is not defined")
            listed = idf_ids.listed_ids(self._lists[idlist])
            if len(listed) == waiting.sum():
                ids[waiting] = listed
            else:
                self._problem(f"{name} has {waiting.sum()} pixels for the {len(listed)} ids of {idlist}")
                kind = kinds[pixels.kinds[waiting][0]]
                geometry.banks.append(_bank(name, kind, listed, np.full((len(listed), 3), np.nan)))
        order = np.argsort(pixels.kinds, kind="stable")
        for number, chosen in zip(
            present, np.split(order, np.flatnonzero(np.diff(pixels.kinds[order])) + 1), strict=False
        ):
            kind = kinds[number]
            if kind.role in ("source", "samplepos"):  # of several, Mantid takes the last
                last = Component(
                    "source" if kind.role == "source" else "sample", kind.name, positions[chosen[-1]]
                )
                geometry.components = [*(c for c in geometry.components if c.kind != last.kind), last]
            elif ids[chosen[0]] != _NO_ID:
                geometry.banks.append(bank := _bank(kind.name or name, kind, ids[chosen], positions[chosen]))
                if bank.is_monitor:
                    placed = zip(bank.positions, bank.ids.tolist(), strict=True)
                    geometry.components += [Component("monitor", kind.name, *monitor) for monitor in placed]
            elif kind.idlist is None:
                self._problem(f"{name} has pixels with no idlist")

    def _place(
        self, component: Element, parents: Frames, idlist: str | None, excluded: frozenset[str | None]
    ) -> Iterator[_Pixels]:
        """The pixels of a component in each of its parent frames, without the locations that are excluded."""
        kind = self._type_of(component)
        if not self._holds_pixels(kind):
            return
        role = _role(kind)
        idlist = component.get("idlist") or idlist
        copies = len(parents.built)
        listed = self._places_of(component, 1 if role in _POINTS else copies)
        places = [place for place in listed if not (place.can_be_excluded and place.name in excluded)]
        if role in _POINTS and places:
            check_pixel_count(copies * len(places))
            kinds = [self._number(_point_kind(component, kind, place, idlist)) for place in places]
            yield _Pixels(
                self._placer.positions(places, parents), np.full(len(places), _NO_ID), np.array(kinds)
            )
            return
        for exclusions, group in groupby(places, _exclusions):
            alike = list(group)
            frames = self._placer.frames(alike, parents, can_face=role != "structureddetector")
            if role in idf_ids.PANELS:
                ids, points = idf_ids.panel(component, kind, role, len(frames.final))
                pixel = _Kind(self._types.get(kind.get("type"), kind), "detector", "", None)
                inner = _Pixels(moved(frames.final, points), ids, np.full(len(ids), self._number(pixel)))
            else:
                parts = (self._place(part, frames, idlist, exclusions) for part in kind.findall("component"))
                inner = _joined(len(frames.final), chain.from_iterable(parts))
            positions = inner.positions.reshape(copies, len(alike) * len(inner.ids), 3)
            yield _Pixels(positions, np.tile(inner.ids, len(alike)), np.tile(inner.kinds, len(alike)))

    def _places_of(self, component: Element, copies: int) -> list[Place]:
        """Count a component against the limits. Types nest, so a short file can ask for any amount of work."""
        self._components += 1
        self._locations += copies * sum(map(idf_locations.count_of, idf_locations.locations_of(component)))
        if self._components > MAX_COMPONENTS or self._locations > MAX_LOCATIONS:
            raise BadInputError(
                f"it is over the limit of {MAX_COMPONENTS:,} components or {MAX_LOCATIONS:,} locations"
            )
        if component not in self._places:
            self._places[component] = list(self._placer.places(component))
        return self._places[component]

    def _holds_pixels(self, kind: Element) -> bool:
        """Whether a type is or contains something to place. Slits and choppers do not, so their logs do not matter."""
        if kind not in self._matters:
            self._matters[kind] = None
            is_leaf = _role(kind) in (*_POINTS, *idf_ids.PANELS)
            parts = (
                [] if is_leaf else [self._holds_pixels(self._type_of(c)) for c in kind.findall("component")]
            )
            self._matters[kind] = is_leaf or any(parts)
        if self._matters[kind] is None:
            raise BadInputError(f"the type {kind.get('name')} contains itself")
        return bool(self._matters[kind])

    def _number(self, kind: _Kind) -> int:
        return self._kinds.setdefault(kind, len(self._kinds))

    def _problem(self, text: str) -> None:
        """Note a problem once, in the order that they are met."""
        self._problems[text] = None

    def _type_of(self, element: Element) -> Element:
        if element.get("type") not in self._types:
            raise BadInputError(f"the type {element.get('type')} is not defined")
        return self._types[element.get("type")]


def _joined(frames: int, parts: Iterable[_Pixels]) -> _Pixels:
    none = np.zeros(0, np.int64)
    held = [_Pixels(np.zeros((frames, 0, 3)), none, none)]
    total = 0
    for part in parts:
        total += frames * len(part.ids)
        check_pixel_count(total)
        held.append(part)
    positions, ids, kinds = zip(*held, strict=True)
    return _Pixels(np.concatenate(positions, axis=1), np.concatenate(ids), np.concatenate(kinds))


def _point_kind(component: Element, kind: Element, place: Place, idlist: str | None) -> _Kind:
    role = _role(kind)
    if role == "detector" and "monitor" in (component.get("mark-as"), place.location.get("mark-as")):
        role = "monitor"
    has_id = role in ("detector", "monitor")
    return _Kind(kind, role, "" if role == "detector" else place.name, idlist if has_id else None)


def _exclusions(place: Place) -> frozenset[str | None]:
    return frozenset(exclude.get("sub-part") for exclude in place.location.findall("exclude"))


def _bank(name: str, kind: _Kind, ids: Integers, positions: Floats) -> Bank:
    return Bank(name, ids, positions, kind.role == "monitor", *_shape(kind.type))


def _name(component: Element) -> str:
    names = [location.get("name") for location in component.findall("location")[:2]]
    return (names[0] if len(names) == 1 else None) or component.get("name") or component.get("type", "")


def _role(kind: Element) -> str:
    """What a type is. One with components is an assembly, even if it calls itself a monitor or a detector."""
    role = kind.get("is", "").lower().replace("_", "")
    is_assembly = (
        kind.find("component") is not None and kind.find("combine-components-into-one-shape") is None
    )
    return "" if is_assembly and role not in ("source", "samplepos") else role


def _shape(kind: Element) -> tuple[str | None, str | None]:
    """The solid that a pixel is, such as cuboid, with the elements that define it as JSON."""
    solids = [child.tag for child in kind if child.tag in _SOLIDS]
    if not solids:
        return None, None
    parts = [
        {"element": child.tag, **child.attrib, **{part.tag: part.attrib for part in child}}
        for child in kind
        if child.tag in (*_SOLIDS, "algebra", "rotate-all")
    ]
    return solids[0] if len(solids) == 1 else "compound", msgspec.json.encode(parts).decode()
