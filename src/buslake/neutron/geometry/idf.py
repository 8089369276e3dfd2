"""Pixel positions and shapes from a Mantid instrument definition file (IDF)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import msgspec
import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry import idf_locations
from buslake.neutron.geometry.idf_locations import number, whole_number
from buslake.neutron.geometry.model import Bank, Floats, Geometry, check_pixel_count, moved
from buslake.neutron.schemas.flatbuffer import Integers

MAX_COMPONENTS = 200_000
MAX_LOCATIONS = 2_000_000

_NO_ID = np.iinfo(np.int64).min
_SOLIDS = {"sphere", "cylinder", "hollow-cylinder", "infinite-cylinder", "slice-of-cylinder-ring", "cone"}
_SOLIDS |= {"infinite-cone", "infinite-plane", "cuboid", "hexahedron", "tapered-guide", "torus"}


@dataclass(frozen=True)
class _Pixels:
    """The pixels below a type, in document order, for each of the frames that the type is placed in."""

    positions: Floats
    """Indexed by frame, pixel and axis."""
    ids: Integers
    kinds: Integers
    """The number of each pixel's own type."""

    @classmethod
    def joined(cls, frames: int, parts: Sequence["_Pixels"]) -> "_Pixels":
        check_pixel_count(frames * sum(len(part.ids) for part in parts))
        none = np.zeros(0, np.int64)
        return cls(
            np.concatenate([np.zeros((frames, 0, 3)), *(part.positions for part in parts)], axis=1),
            np.concatenate([none, *(part.ids for part in parts)]),
            np.concatenate([none, *(part.kinds for part in parts)]),
        )


def read(root: Element) -> Geometry:
    return _Definition(root).geometry()


class _Definition:
    """Places all the copies of a type at once, so a million pixels take a few array operations."""

    def __init__(self, root: Element) -> None:
        self._root = root
        self._types = root.findall("type")
        self._numbers = {kind.get("name"): index for index, kind in enumerate(self._types)}
        self._lists = {ids.get("idname"): ids for ids in root.findall("idlist")}
        self._problems: dict[str, None] = {}
        self._components = 0
        self._locations = 0

        def default(tag: str, name: str, value: str = "") -> str:
            element = root.find(f"defaults/{tag}")
            return (value if element is None else element.get(name, value)).lower()

        if not default("length", "unit", "metre").startswith(("metre", "meter")):
            raise BadInputError("its lengths are not in metres")
        self._angle = 1.0 if default("angle", "unit").startswith("rad") else math.pi / 180
        self._delta_offsets = default("offsets", "spherical") == "delta"
        self._facing = root.find("defaults/components-are-facing")
        self._linked = {
            link.get("name", "").rpartition("/")[2]: parameter
            for link in root.findall("component-link")
            if (parameter := idf_locations.moving_parameter(link))
        }
        self._unmet_links = set(self._linked)

    def geometry(self) -> Geometry:
        banks: list[Bank] = []
        total = 0
        for component in self._root.findall("component"):
            pixels = self._place(component, np.eye(4)[None], ())
            total += len(pixels.ids)
            check_pixel_count(total)
            banks += self._banks(_name(component), pixels)
        for name in self._unmet_links:  # such as one pixel of a panel, or the whole instrument
            self._problem(f"nothing is placed: a <component-link> moves {name}, which was not found")
            for bank in banks:
                bank.positions[:] = np.nan
        return Geometry(banks, list(self._problems))

    def _banks(self, name: str, pixels: _Pixels) -> list[Bank]:
        """Split a top-level component's pixels into a bank per type. Those with no id are left out."""
        if (pixels.ids == _NO_ID).any():
            self._problem(f"{name} has pixels with no idlist")
        order = np.flatnonzero(pixels.ids != _NO_ID)
        if not len(order):
            return []
        order = order[np.argsort(pixels.kinds[order], kind="stable")]
        banks = []
        for chosen in np.split(order, np.flatnonzero(np.diff(pixels.kinds[order])) + 1):
            kind = self._types[pixels.kinds[chosen[0]]]
            is_monitor = _role(kind) == "monitor"
            banks.append(
                Bank(name, pixels.ids[chosen], pixels.positions[0, chosen], is_monitor, *_shape(kind))
            )
        return banks

    def _place(self, component: Element, parents: Floats, above: tuple[int, ...]) -> _Pixels:
        """The pixels of a component in each of its parent frames. `above` is the types that enclose it."""
        index = self._type_of(component)
        kind = self._types[index]
        role = _role(kind)
        places = [child for child in component if child.tag in ("location", "locations")]
        count = sum(map(idf_locations.count_of, places))
        leaf = role in ("detector", "monitor")
        self._count_work(count if leaf else max(count, count * len(parents)))
        if index in above:
            raise BadInputError(f"the type {kind.get('name')} contains itself")
        if not count or not (leaf or role.endswith("detector") or kind.find("component") is not None):
            return _Pixels.joined(len(parents), [])
        singles = [single for place in places for single in idf_locations.single_locations(place)]
        motions = np.stack([self._motion(component, single, parents) for single in singles])
        if leaf:
            check_pixel_count(len(parents) * count)
            pixels = _Pixels(moved(parents, motions[:, :3, 3]), np.full(count, _NO_ID), np.full(count, index))
        else:
            frames = self._apply_facing(component, singles, parents[:, None] @ motions)
            inner = self._contents(component, kind, frames.reshape(-1, 4, 4), (*above, index))
            positions = inner.positions.reshape(len(parents), count * len(inner.ids), 3)
            pixels = _Pixels(positions, np.tile(inner.ids, count), np.tile(inner.kinds, count))
        if any(single.find("exclude") is not None for single in singles):
            self._problem(f"{_name(component)} is not placed: it uses <exclude>")
            pixels.positions[:] = np.nan
        return self._assign_ids(component, pixels) if component.get("idlist") else pixels

    def _contents(self, component: Element, kind: Element, frames: Floats, above: tuple[int, ...]) -> _Pixels:
        """The pixels inside a type that is not itself a pixel."""
        if _role(kind) == "rectangulardetector":
            return self._panel(component, kind, frames)
        if _role(kind).endswith("detector"):
            self._problem(f"{_name(component)} is left out: it is a {kind.get('is')}")
            return _Pixels.joined(len(frames), [])
        parts = []
        total = 0
        for inner in kind.findall("component"):
            parts.append(self._place(inner, frames, above))
            total += len(frames) * len(parts[-1].ids)
            check_pixel_count(total)
        return _Pixels.joined(len(frames), parts)

    def _panel(self, component: Element, kind: Element, frames: Floats) -> _Pixels:
        """The pixels of a rectangular detector, numbered as its component says."""
        across, up = (max(whole_number(kind, f"{axis}pixels"), 0) for axis in "xy")
        check_pixel_count(max(across, up, len(frames) * across * up))
        ix, iy = np.divmod(np.arange(across * up), max(up, 1))
        x = number(kind, "xstart", 0) + ix * number(kind, "xstep", 0)
        y = number(kind, "ystart", 0) + iy * number(kind, "ystep", 0)
        y_first = (component.get("idfillbyfirst") or "y").lower() == "y"
        along, rows, row_length = (iy, ix, up) if y_first else (ix, iy, across)
        ids = whole_number(component, "idstart", 0) + along * whole_number(component, "idstep", 1)
        ids += rows * whole_number(component, "idstepbyrow", row_length)
        points = np.stack([x, y, np.zeros(len(ids))], axis=1)
        return _Pixels(moved(frames, points), ids, np.full(len(ids), self._type_of(kind)))

    def _motion(self, component: Element, location: Element, parents: Floats) -> Floats:
        """A location's motion, or NaN, which leaves everything below it unplaced."""
        name = location.get("name") or _name(component)
        self._unmet_links.discard(name)
        try:
            parameter = self._linked.get(name) or idf_locations.moving_parameter(location)
            if parameter := parameter or idf_locations.moving_parameter(component):
                raise BadInputError(f"the parameter {parameter} moves it")
            if self._delta_offsets and idf_locations.is_spherical(location) and parents[:, :3, 3].any():
                raise BadInputError('it uses <offsets spherical="delta">')
            return idf_locations.motion(location, self._angle)
        except BadInputError as error:
            self._problem(f"{name} is not placed: {error}")
            return np.full((4, 4), np.nan)

    def _apply_facing(self, component: Element, singles: Sequence[Element], frames: Floats) -> Floats:
        for index, location in enumerate(singles):
            facing = next(iter(location.findall("facing")), self._facing)
            if facing is not None and "val" not in facing.attrib:
                unplaced = np.isnan(frames[:, index]).sum()
                frames[:, index] = idf_locations.faced(
                    frames[:, index], idf_locations.point(facing, self._angle)
                )
                if np.isnan(frames[:, index]).sum() > unplaced:
                    self._problem(f"{_name(component)} is not placed: its <facing> is a half turn")
        return frames

    def _assign_ids(self, component: Element, pixels: _Pixels) -> _Pixels:
        """Give an idlist's ids to the pixels that have none. If the counts differ, those ids are left unplaced."""
        waiting = pixels.ids == _NO_ID
        name = component.get("idlist")
        if not waiting.any():
            return pixels
        if name not in self._lists:
            raise BadInputError(f"the idlist {name} is not defined")
        ids = _listed_ids(self._lists[name])
        if len(ids) == waiting.sum():
            pixels.ids[waiting] = ids
            return pixels
        self._problem(f"{_name(component)} has {waiting.sum()} pixels for the {len(ids)} ids of {name}")
        frames = len(pixels.positions)
        check_pixel_count(frames * len(ids))
        lost = _Pixels(
            np.full((frames, len(ids), 3), np.nan), ids, np.full(len(ids), pixels.kinds[waiting][0])
        )
        kept = _Pixels(pixels.positions[:, ~waiting], pixels.ids[~waiting], pixels.kinds[~waiting])
        return _Pixels.joined(frames, [kept, lost])

    def _problem(self, text: str) -> None:
        """Note a problem once, in the order that they are met."""
        self._problems[text] = None

    def _type_of(self, element: Element) -> int:
        if element.get("type") not in self._numbers:
            raise BadInputError(f"the type {element.get('type')} is not defined")
        return self._numbers[element.get("type")]

    def _count_work(self, locations: int) -> None:
        """Count a component against the limits. Types nest, so a short file can ask for any amount of work."""
        self._components += 1
        self._locations += locations
        if self._components > MAX_COMPONENTS or self._locations > MAX_LOCATIONS:
            raise BadInputError(
                f"it is over the limit of {MAX_COMPONENTS:,} components or {MAX_LOCATIONS:,} locations"
            )


def _listed_ids(idlist: Element) -> Integers:
    spans = []
    for entry in idlist.findall("id"):
        first, last = (
            whole_number(entry, "val" if "val" in entry.attrib else end) for end in ("start", "end")
        )
        step = whole_number(entry, "step", 1) or 1
        spans.append(range(first, last + (1 if step > 0 else -1), step))
    check_pixel_count(sum(map(len, spans)))
    return np.concatenate([np.zeros(0, np.int64), *(np.arange(s.start, s.stop, s.step) for s in spans)])


def _name(component: Element) -> str:
    names = [location.get("name") for location in component.findall("location")[:2]]
    return (names[0] if len(names) == 1 else None) or component.get("name") or component.get("type", "")


def _role(kind: Element) -> str:
    return kind.get("is", "").lower().replace("_", "")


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
