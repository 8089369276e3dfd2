"""What both geometry readers give, and the rigid motions that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buslake.errors import BadInputError
from buslake.neutron.records import Motor
from buslake.neutron.schemas.flatbuffer import Integers

MAX_PIXELS = 20_000_000

Floats = NDArray[np.float64]
MotorValue = Callable[[Motor], float]
"""Gives a log's value for the run, or NaN, which leaves what it moves unplaced."""


@dataclass(frozen=True)
class Bank:
    """Pixels of one component that have one shape."""

    component: str
    ids: Integers
    positions: Floats
    """A row of x, y and z in metres for each id. NaN where the pixel could not be placed."""
    is_monitor: bool
    shape: str | None = None
    shape_json: str | None = None


@dataclass(frozen=True)
class Component:
    """The source, the sample or a monitor."""

    kind: Literal["source", "sample", "monitor"]
    name: str
    position: Floats
    pixel_id: int | None = None
    source: str | None = None
    """The name of a monitor's stream."""


@dataclass
class Geometry:
    banks: list[Bank] = field(default_factory=list)
    components: list[Component] = field(default_factory=list)
    along_beam: str = "z"
    """The axis that the beam follows, for want of a source."""
    up: str = "y"
    problems: list[str] = field(default_factory=list)
    """Each construct that could not be placed."""


def check_pixel_count(count: int) -> None:
    if count > MAX_PIXELS:
        raise BadInputError(f"there are more pixels than the limit of {MAX_PIXELS:,}")


def translation(shift: ArrayLike) -> Floats:
    """The motion that shifts by a vector. A motion is a 4 x 4 matrix, and `a @ b` applies b first."""
    motion = np.eye(4)
    motion[:3, 3] = shift
    return motion


def rotation(axis: ArrayLike, radians: float) -> Floats:
    """A right-handed turn about an axis through the origin."""
    motion = np.eye(4)
    if radians:
        if not (length := np.linalg.norm(axis)):
            raise BadInputError("a rotation has no axis")
        cross = np.cross(np.eye(3), np.divide(axis, length))
        motion[:3, :3] += np.sin(radians) * cross + (1 - np.cos(radians)) * cross @ cross
    return motion


def moved(motions: Floats, points: Floats) -> Floats:
    """Points under one motion, or under each of a stack of motions."""
    return np.asarray(points @ np.swapaxes(motions[..., :3, :3], -1, -2) + motions[..., None, :3, 3])
