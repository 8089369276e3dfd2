"""The <location> elements of a Mantid instrument definition, as motions."""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import ArrayLike

from buslake.errors import BadInputError
from buslake.neutron.geometry.model import Floats, check_pixel_count, rotation, translation

_SPHERICAL = (("r", "r"), ("t", "theta"), ("p", "phi"))
_STEPPED = ("x", "y", "z", "r", "t", "p", "rot")


def number(element: Element, name: str, default: float | None = None) -> float:
    text = element.get(name) or default
    try:
        if math.isfinite(value := float("" if text is None else text)):
            return value
    except ValueError:
        pass
    raise BadInputError(f"<{element.tag}> needs a number for {name}, not {element.get(name)!r}")


def whole_number(element: Element, name: str, default: int | None = None) -> int:
    value = number(element, name, default)
    if not value.is_integer() or abs(value) >= 2**32:
        raise BadInputError(f"<{element.tag}> needs a whole number for {name}, not {element.get(name)!r}")
    return int(value)


def is_spherical(element: Element) -> bool:
    return any(name in element.attrib for pair in _SPHERICAL for name in pair)


def locations_of(component: Element) -> list[Element]:
    return [child for child in component if child.tag in ("location", "locations")]


def count_of(location: Element) -> int:
    count = whole_number(location, "n-elements") if location.tag == "locations" else 1
    if count < 1:
        raise BadInputError("<locations> needs at least one element")
    check_pixel_count(count)
    return count


def single_locations(location: Element) -> Iterator[Element]:
    """A <location> itself, or the evenly spaced ones that a <locations> stands for."""
    if location.tag == "location":
        yield location
        return
    count = count_of(location)
    first = whole_number(location, "name-count-start", 0)
    spans = {
        name: np.linspace(number(location, name, 0), number(location, f"{name}-end"), count).tolist()
        for name in _STEPPED
        if f"{name}-end" in location.attrib
    }
    for index in range(count):
        attributes = location.attrib | {name: repr(values[index]) for name, values in spans.items()}
        if "name" in attributes:
            attributes["name"] += str(first + index * whole_number(location, "name-count-increment", 1))
        yield Element("location", attributes)


def spherical(element: Element, radians_per_unit: float) -> tuple[float, float, float]:
    """The radius and the two angles, in radians. All are 0 for an element that gives x, y and z."""
    radius, theta, phi = (number(element, short, number(element, long, 0)) for short, long in _SPHERICAL)
    return radius, theta * radians_per_unit, phi * radians_per_unit


def cartesian(points: ArrayLike) -> Floats:
    """Spherical points, whose last axis holds the radius and the two angles, as x, y and z."""
    radius, theta, phi = np.moveaxis(np.asarray(points), -1, 0)
    across = radius * np.sin(theta)
    return np.stack([across * np.cos(phi), across * np.sin(phi), radius * np.cos(theta)], axis=-1)


def point(element: Element, radians_per_unit: float) -> Floats:
    if is_spherical(element):
        return cartesian(spherical(element, radians_per_unit))
    return np.array([number(element, axis, 0) for axis in "xyz"])


def motion(location: Element, radians_per_unit: float) -> Floats:
    """The motion that a <location> describes. A nested <rot> or <trans> acts in the frame of those around it."""

    def turn(element: Element, name: str) -> Floats:
        axis = [number(element, f"axis-{a}", default) for a, default in zip("xyz", (0, 0, 1), strict=True)]
        return rotation(axis, number(element, name, 0) * radians_per_unit)

    total = translation(point(location, radians_per_unit))
    element = location
    if "rot" in location.attrib:
        total = total @ turn(location, "rot")
    while steps := element.findall("trans") or element.findall("rot"):
        element = steps[0]  # Mantid ignores those beside it
        step = turn(element, "val") if element.tag == "rot" else translation(point(element, radians_per_unit))
        total = total @ step
    if (facing := location.find("facing")) is not None:
        total = total @ rotation((0, 0, 1), number(facing, "rot", 0) * radians_per_unit)
    return total


def facing_turns(frames: Floats, target: Floats) -> Floats:
    """The short turn of each frame, about its own axes, that points its z axis away from a target.

    A frame that points straight at the target has no short way. Mantid gives it half a turn about z.
    """
    away = np.einsum("nji,nj->ni", frames[:, :3, :3], frames[:, :3, 3] - target)
    length = np.linalg.norm(away, axis=1, keepdims=True)
    away = np.where(length < 1e-12, (0, 0, 1), away / length)
    cross = np.cross(np.eye(3), np.cross((0, 0, 1), away)[:, None, :])
    turns: Floats = np.eye(3) + cross + cross @ cross / (1 + away[:, 2, None, None])
    turns[away[:, 2] < -1 + 1e-12] = np.diag([-1, -1, 1])
    return turns
