"""The <location> elements of a Mantid instrument definition, as motions."""

import math
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry.model import Floats, check_pixel_count, rotation, translation

_SPHERICAL = (("r", "r"), ("t", "theta"), ("p", "phi"))
_STEPPED = ("x", "y", "z", "r", "t", "p", "rot")
_MOVING = {"x", "y", "z", "r-position", "t-position", "p-position", "rotx", "roty", "rotz"}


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


def moving_parameter(element: Element) -> str | None:
    """The name of a <parameter> that moves its component. Its value usually comes from a run's logs."""
    names = (parameter.get("name", "").lower() for parameter in element.findall("parameter"))
    return next((name for name in names if name in _MOVING), None)


def is_spherical(element: Element) -> bool:
    return any(name in element.attrib for pair in _SPHERICAL for name in pair)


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


def point(element: Element, radians_per_unit: float) -> tuple[float, float, float]:
    if not is_spherical(element):
        return number(element, "x", 0), number(element, "y", 0), number(element, "z", 0)
    radius, theta, phi = (number(element, short, number(element, long, 0)) for short, long in _SPHERICAL)
    theta, phi = theta * radians_per_unit, phi * radians_per_unit
    across = radius * math.sin(theta)
    return across * math.cos(phi), across * math.sin(phi), radius * math.cos(theta)


def motion(location: Element, radians_per_unit: float) -> Floats:
    """The motion that a <location> describes. A nested <rot> or <trans> acts in the frame of those around it."""

    def turn(element: Element, name: str) -> Floats:
        axis = [number(element, f"axis-{a}", default) for a, default in zip("xyz", (0, 0, 1), strict=True)]
        return rotation(axis, number(element, name, 0) * radians_per_unit)

    total = translation(point(location, radians_per_unit))
    element = location
    if "rot" in location.attrib:
        total = total @ turn(location, "rot")
    while steps := [child for child in element if child.tag in ("rot", "trans")]:
        if len(steps) > 1:
            raise BadInputError("<rot> and <trans> stand side by side instead of one inside the other")
        element = steps[0]
        step = turn(element, "val") if element.tag == "rot" else translation(point(element, radians_per_unit))
        total = total @ step
    if (facing := location.find("facing")) is not None:
        total = total @ rotation((0, 0, 1), number(facing, "rot", 0) * radians_per_unit)
    return total


def faced(frames: Floats, target: tuple[float, float, float]) -> Floats:
    """Frames turned the short way, so that their z axes point away from a target.

    A frame that points straight at the target has no short way, and Mantid's versions differ on
    it: its axes become NaN.
    """
    away = np.einsum("nji,nj->ni", frames[:, :3, :3], frames[:, :3, 3] - target)
    length = np.linalg.norm(away, axis=1, keepdims=True)
    away = np.where(length < 1e-12, (0, 0, 1), away / length)
    cross = np.cross(np.eye(3), np.cross((0, 0, 1), away)[:, None, :])
    closeness = np.where(away[:, 2] > -1 + 1e-12, 1 + away[:, 2], np.nan)
    turned = frames.copy()
    turned[:, :3, :3] = frames[:, :3, :3] @ (np.eye(3) + cross + cross @ cross / closeness[:, None, None])
    return turned
