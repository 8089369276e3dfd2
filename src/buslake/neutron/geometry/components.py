"""A run's source, sample and monitors, and the axes of its beam, as the JSON that the views read."""

import msgspec
import numpy as np

from buslake.neutron.geometry.model import Floats, Geometry

MAX_COMPONENTS = 1000

_AXES = dict(zip("xyz", np.eye(3), strict=True))


def describe(geometry: Geometry, problems: list[str]) -> str:
    """The beam runs from the source to the sample, or without a source along the instrument's declared axis."""
    components = sorted(geometry.components, key=lambda c: ("source", "sample", "monitor").index(c.kind))
    if len(components) > MAX_COMPONENTS:
        problems.append(f"the components past the limit of {MAX_COMPONENTS:,} are left out")
    at = {component.kind: component.position for component in components}
    source, sample = (at.get(kind, np.full(3, np.nan)) for kind in ("source", "sample"))
    l1 = float(np.linalg.norm(sample - source))
    if l1 == 0:
        problems.append("the source is at the sample, so there is no l1")
        source, l1 = np.full(3, np.nan), np.nan
    beam = (sample - source) / l1 if np.isfinite(l1) else _AXES.get(geometry.along_beam, _AXES["z"])
    side = np.cross(_AXES.get(geometry.up, _AXES["y"]), beam)
    side /= np.linalg.norm(side) or np.nan  # a vertical beam has no azimuth
    vectors = {"sample_": sample, "beam_": beam, "up_": np.cross(beam, side)}
    described = {
        "beam": {"l1": l1}
        | {k: v for name, vector in vectors.items() for k, v in _named(name, vector).items()},
        "components": [
            {"kind": c.kind, "name": c.name, "pixel_id": c.pixel_id, "source": c.source}
            | _named("", c.position)
            | {"flight_path": float(np.linalg.norm(c.position - source))}
            for c in components[:MAX_COMPONENTS]
        ],
    }
    return msgspec.json.encode(described).decode()  # NaN becomes null


def _named(prefix: str, vector: Floats) -> dict[str, float | None]:
    is_known = np.isfinite(vector).all()
    return {
        prefix + axis: value + 0.0 if is_known else None
        for axis, value in zip("xyz", vector.tolist(), strict=True)
    }
