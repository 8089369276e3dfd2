"""What both geometry readers give, and the rigid motions that they share."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

from buslake.errors import BadInputError
from buslake.neutron.schemas.flatbuffer import Integers

MAX_PIXELS = 20_000_000

Floats = NDArray[np.float64]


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


@dataclass
class Geometry:
    banks: list[Bank] = field(default_factory=list)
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
