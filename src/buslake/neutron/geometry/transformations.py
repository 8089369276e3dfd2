"""NeXus transformations: the motion along a `depends_on` chain, and its units."""

import math

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry import nexus_json
from buslake.neutron.geometry.model import Floats, MotorValue, rotation, translation
from buslake.neutron.geometry.nexus_json import NexusNode
from buslake.neutron.records import Motor

MAX_CHAIN = 100

_METRES = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9}
_METRES |= dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "microns"), 1e-6)
_METRES |= {
    prefix + word: size
    for prefix, size in {"": 1.0, "centi": 1e-2, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}.items()
    for word in ("metre", "metres", "meter", "meters")
}
_RADIANS = dict.fromkeys(("deg", "degree", "degrees", "\u00b0"), math.pi / 180)
_RADIANS |= dict.fromkeys(("rad", "radian", "radians"), 1.0) | {"mrad": 1e-3}
_OTHER_PLACEMENTS = {"distance", "polar_angle", "azimuthal_angle"}
_LOG_SCHEMAS = ("f142", "f144", "se00")


def placement(component: NexusNode, value_of: MotorValue, is_point: bool = False) -> Floats:
    """The motion from a component's frame to the instrument's, along its `depends_on` chain.

    A point that turns about its own place, as a sample does, has no need of that motor's value.
    """
    dataset = component.get("depends_on")
    if dataset is None:
        placing = (
            child
            for child in component.children.values()
            if child.nx_class in ("NXtransformations", "NXgeometry")
        )
        if _OTHER_PLACEMENTS & component.children.keys() or any(child.children for child in placing):
            raise BadInputError("it describes a position, but has no depends_on")
        return np.eye(4)
    if (path := dataset.text()) is None:
        raise BadInputError("its depends_on has no fixed value")
    motion = np.eye(4)
    group = component
    for _ in range(MAX_CHAIN):
        if path in (".", "", None):
            return motion
        step = group.get(str(path))
        if step is None or step.parent is None:
            raise BadInputError(f"depends_on names {path}, which does not exist")
        motion = _motion(step, value_of, motion[:3, 3] if is_point else None) @ motion
        group = step.parent
        inner = step.get("depends_on")
        path = step.attribute("depends_on") or (inner.text() if inner else None)
    raise BadInputError(f"depends_on leads in a circle, or through over {MAX_CHAIN} steps")


def lengths(dataset: NexusNode) -> Floats:
    return dataset.numbers() * _scale(dataset.attribute("units"), _METRES, "m", dataset)


def one_value(values: Floats, node: NexusNode) -> float:
    if len(distinct := np.unique(values)) != 1:
        raise BadInputError(f"{node.path} has {len(distinct)} values instead of one")
    return float(distinct[0])


def _motion(step: NexusNode, value_of: MotorValue, point: Floats | None) -> Floats:
    """The motion of one transformation. Its offset applies before it, as in scippnexus."""
    value = step.get("value") or step  # an NXlog holds its value in a dataset, or in a log of its own
    described = NexusNode("", None, value.attributes | step.attributes)
    streams = value.streams or step.streams
    log = next((stream for stream in streams if stream.writer_module in _LOG_SCHEMAS and stream.source), None)
    if streams and not log:
        raise BadInputError(f"{step.path} is streamed, but not from a log")
    units = (log and str(log.value_units or "").strip()) or described.attribute("units")
    kind = (described.attribute("transformation_type") or "").lower()
    if kind not in ("translation", "rotation"):
        raise BadInputError(f"{step.path} is neither a translation nor a rotation")
    vector = _triple(described.attributes.get("vector"), f"the vector of {step.path}")
    offset = np.zeros(3)
    where = f"the offset of {step.path}"
    if (given := nexus_json.numbers(described.attributes.get("offset", 0), where)).any():  # it may be one 0
        offset_units = described.attribute("offset_units") or (units if kind == "translation" else None)
        offset = _triple(given, where) * _scale(offset_units, _METRES, "m", step)
    if kind == "rotation" and point is not None and not np.cross(vector, point + offset).any():
        return translation(offset)
    amount = (
        value_of(Motor(str(log.source), str(log.topic or ""))) if log else one_value(value.numbers(), step)
    )
    if kind == "translation":
        return translation(vector * amount * _scale(units, _METRES, "m", step) + offset)
    return rotation(vector, amount * _scale(units, _RADIANS, "deg", step)) @ translation(offset)


def _triple(values: object, where: str) -> Floats:
    triple = nexus_json.numbers(values, where).ravel()
    if len(triple) != 3:
        raise BadInputError(f"{where} has not three numbers")
    return triple


def _scale(units: str | None, scales: dict[str, float], default: str, node: NexusNode) -> float:
    """The factor from some units to metres or radians. With no units `default` applies, as in Mantid."""
    if (name := (units or default).lower()) not in scales:
        raise BadInputError(f"{node.path} has the unknown units {units!r}")
    return scales[name]
