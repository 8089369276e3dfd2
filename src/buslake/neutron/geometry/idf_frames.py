"""Where a Mantid instrument definition puts each copy of a component."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry import idf_locations, idf_parameters
from buslake.neutron.geometry.model import Floats, MotorValue


class Frames(NamedTuple):
    """The copies of one component. Each array has an entry per copy."""

    built: Floats
    """As the locations alone give them. Facing is worked out in these."""
    final: Floats
    """With neutronic positions and parameters too."""
    spherical: Floats
    """The radius and angles that delta offsets add to."""
    paths: Sequence[str]
    """The names from the instrument down to each copy, if a <component-link> needs them."""


class Place(NamedTuple):
    """One location of a component."""

    name: str
    location: Element
    motion: Floats
    neutronic: Floats | None
    spherical: tuple[float, float, float] | None
    parameters: dict[str, Element]
    can_be_excluded: bool = False
    """Mantid excludes a <location>, but none of a <locations>."""


class Placer:
    """Applies a definition's defaults, parameters and links to its locations."""

    def __init__(
        self, root: Element, start: datetime, value_of: MotorValue, problem: Callable[[str], None]
    ) -> None:
        if not default(root, "length", "unit", "metre").startswith(("metre", "meter")):
            raise BadInputError("its lengths are not in metres")
        self._name = root.get("name", "")
        self._start = start
        self._value_of = value_of
        self._problem = problem
        self._angle = 1.0 if default(root, "angle", "unit").startswith("rad") else math.pi / 180
        self._delta_offsets = default(root, "offsets", "spherical") == "delta"
        self._is_indirect = root.find("defaults/indirect-neutronic-positions") is not None
        self._facing = root.find("defaults/components-are-facing")
        self._links: defaultdict[str, list[tuple[re.Pattern[str] | None, Element]]] = defaultdict(list)
        """By the name of what they move, each with a pattern of the path above that."""
        self.other_links: list[Element] = []
        """Those that move a pixel by its id, or a part of a panel."""
        for link in filter(idf_parameters.moving, root.findall("component-link")):
            *above, name = link.get("name", "").split("/")
            if link.get("id") or re.search(r"\((\d+,\d+(,\d+)?|[xz]=\d+.*)\)$", name):
                self.other_links.append(link)
            else:
                path = "".join(f"(?>.*?/{re.escape(step)}(?=/))" for step in above)
                self._links[name].append((re.compile(path) if above else None, link))
        self._has_paths = any(path for links in self._links.values() for path, _ in links)
        self._own_parameters = idf_parameters.moving(root)

    def instrument(self) -> Frames:
        """The frame of the top-level components."""
        origin = np.eye(4)[None]
        itself = Place(self._name, Element("location"), origin[0], None, None, self._own_parameters)
        return self.frames([itself], Frames(origin, origin, np.zeros((1, 3)), ["/"]), can_face=False)

    def places(self, component: Element) -> Iterator[Place]:
        shared = idf_parameters.moving(component)
        for element in idf_locations.locations_of(component):
            for location in idf_locations.single_locations(element):
                name = location.get("name") or component.get("name") or component.get("type", "")
                yield self._place(name, location, shared)._replace(can_be_excluded=location is element)

    def _place(self, name: str, location: Element, shared: dict[str, Element]) -> Place:
        """Read a location. One that cannot be read is NaN, which leaves everything below it unplaced."""
        neutronic = location.find("neutronic") if self._is_indirect else None
        try:
            is_delta = self._delta_offsets and idf_locations.is_spherical(location)
            others = (*location.iter("trans"), *location.iter("neutronic"))
            if self._delta_offsets and any(map(idf_locations.is_spherical, others)):
                raise BadInputError("it has a spherical <trans> or <neutronic> among delta offsets")
            return Place(
                name,
                location,
                idf_locations.motion(location, self._angle),
                None if neutronic is None else idf_locations.motion(neutronic, self._angle),
                idf_locations.spherical(location, self._angle) if is_delta else None,
                shared | idf_parameters.moving(location),
            )
        except BadInputError as error:
            self._problem(f"{name} is not placed: {error}")
            return Place(name, location, np.full((4, 4), np.nan), None, None, {})

    def positions(self, places: Sequence[Place], parents: Frames) -> Floats:
        """Where the places are in each parent, indexed by parent, place and axis."""
        shifts = self._shifts(places, parents)[0]
        for index, place in enumerate(places):
            if place.neutronic is not None:
                shifts[:, index] = place.neutronic[:3, 3]
            for chosen, values in self._parameters(place, parents):
                shifts[chosen, index] = idf_parameters.shifted(shifts[chosen, index], values, self._angle)
        return np.asarray(shifts @ parents.final[:, :3, :3].swapaxes(1, 2) + parents.final[:, None, :3, 3])

    def frames(self, places: Sequence[Place], parents: Frames, can_face: bool = True) -> Frames:
        """The frames of the places in each parent, parent by parent."""
        shifts, spherical = self._shifts(places, parents)
        built = np.tile([place.motion for place in places], (len(shifts), 1, 1, 1))
        built[..., :3, 3] = shifts
        final = np.empty_like(built)
        for index, place in enumerate(places):
            facing = next(iter(place.location.findall("facing")), self._facing)
            if can_face and facing is not None and "val" not in facing.attrib:
                target = idf_locations.point(facing, self._angle)
                turns = idf_locations.facing_turns(parents.built @ built[:, index], target)
                built[:, index, :3, :3] = built[:, index, :3, :3] @ turns
            own = final[:, index]
            own[:] = built[:, index]
            if place.neutronic is not None:
                own[:, :3, :3] = own[:, :3, :3] @ place.neutronic[:3, :3]
            for chosen, values in self._parameters(place, parents):
                own[chosen, :3, :3] = idf_parameters.turned(own[chosen, :3, :3], values, self._angle)
        final[..., :3, 3] = 0
        final = parents.final[:, None] @ final
        final[..., :3, 3] = self.positions(places, parents)
        paths = (
            [f"{path}{place.name}/" for path in parents.paths for place in places] if self._has_paths else []
        )
        built = parents.built[:, None] @ built
        return Frames(built.reshape(-1, 4, 4), final.reshape(-1, 4, 4), spherical.reshape(-1, 3), paths)

    def _shifts(self, places: Sequence[Place], parents: Frames) -> tuple[Floats, Floats]:
        """Each place in each parent's own frame, and its radius and angles if it is a delta offset."""
        shifts = np.tile([place.motion[:3, 3] for place in places], (len(parents.built), 1, 1))
        spherical = np.zeros(shifts.shape)
        if deltas := [index for index, place in enumerate(places) if place.spherical]:
            own = np.array([places[index].spherical for index in deltas])
            above = parents.spherical[:, None]
            spherical[:, deltas] = above + own
            cartesian = idf_locations.cartesian
            shifts[:, deltas] += cartesian(above + own) - cartesian(above) - cartesian(own)
        return shifts, spherical

    def _parameters(self, place: Place, parents: Frames) -> Iterator[tuple[list[int], dict[str, float]]]:
        """The values of the parameters that move a place, with the parents in which they do."""
        links = self._links.get(place.name, [])
        if not links and not place.parameters:
            return
        groups = defaultdict(list)
        for index in range(len(parents.built)):
            linked = (link for path, link in links if not path or path.match(parents.paths[index]))
            groups[tuple(linked)].append(index)
        for elements, chosen in groups.items():
            parameters = place.parameters | idf_parameters.moving(*elements)
            yield chosen, {name: self._value(place, parameter) for name, parameter in parameters.items()}

    def _value(self, place: Place, parameter: Element) -> float:
        try:
            return idf_parameters.value_in(parameter, self._start, self._value_of)
        except (BadInputError, ValueError) as error:
            self._problem(f"{place.name} is not placed: {error}")
            return math.nan


def default(root: Element, tag: str, name: str, value: str = "") -> str:
    """An attribute of an element in a definition's <defaults>, in lower case."""
    element = root.find(f"defaults/{tag}")
    return (value if element is None else element.get(name, value)).lower()
