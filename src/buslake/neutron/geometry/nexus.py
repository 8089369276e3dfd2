"""Pixel positions and shapes from NeXus geometry."""

import math
from typing import TypeVar

import msgspec
import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry import nexus_json
from buslake.neutron.geometry.model import (
    Bank,
    Floats,
    Geometry,
    check_pixel_count,
    moved,
    rotation,
    translation,
)
from buslake.neutron.geometry.nexus_json import NexusNode
from buslake.neutron.schemas.flatbuffer import Integers

MAX_CHAIN = 100

Array = TypeVar("Array", Floats, Integers)

_METRES = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9}
_METRES |= dict.fromkeys(("um", "\u00b5m", "\u03bcm", "micron", "microns"), 1e-6)
_METRES |= {
    prefix + word: size
    for prefix, size in {"": 1.0, "centi": 1e-2, "milli": 1e-3, "micro": 1e-6, "nano": 1e-9}.items()
    for word in ("metre", "metres", "meter", "meters")
}
_RADIANS = dict.fromkeys(("deg", "degree", "degrees", "\u00b0"), math.pi / 180)
_RADIANS |= dict.fromkeys(("rad", "radian", "radians"), 1.0) | {"mrad": 1e-3}
_SHAPES = {"NXoff_geometry": "mesh", "NXcylindrical_geometry": "cylinder"}
_OTHER_PLACEMENTS = {"distance", "polar_angle", "azimuthal_angle"}


def read(text: str) -> Geometry:
    """Place the detectors and monitors of a `nexus_structure`."""
    geometry = Geometry()
    total = 0
    for node in nexus_json.parse(text).walk():
        if node.nx_class not in ("NXdetector", "NXmonitor"):
            continue
        try:
            ids = _ids(node)
        except BadInputError as error:
            geometry.problems.append(f"{node.path}: {error}")
            continue
        if ids is not None:
            total += ids.size
            check_pixel_count(total)
            geometry.banks.append(_bank(node, ids, geometry.problems))
    return geometry


def _ids(component: NexusNode) -> Integers | None:
    dataset = component.get("detector_number") or component.get("detector_id")
    return _integers(dataset) if dataset else None


def _bank(component: NexusNode, ids: Integers, problems: list[str]) -> Bank:
    positions = np.full((ids.size, 3), np.nan)
    shape: tuple[str | None, str | None] = (None, None)
    try:
        positions = moved(_placement(component), _offsets(component, ids))
    except BadInputError as error:
        problems.append(f"{component.path} is not placed: {error}")
    try:
        shape = _shape(component)
    except BadInputError as error:
        problems.append(f"{component.path} has no shape: {error}")
    return Bank(component.name, ids.ravel(), positions, component.nx_class == "NXmonitor", *shape)


def _offsets(component: NexusNode, ids: Integers) -> Floats:
    """Each pixel's place in its component's own frame."""
    axes = [component.get(f"{axis}_pixel_offset") for axis in "xyz"]
    if not any(axes) and (whole := component.get("detector_shape")):
        return _centres(whole, ids.ravel())
    if not any(axes) and ids.size > 1:
        raise BadInputError("it has no x_pixel_offset")
    offsets = np.zeros((ids.size, 3))
    for column, dataset in enumerate(axes):
        if dataset:
            values = _lengths(dataset)
            both_are_grids = values.squeeze().ndim > 1 and ids.squeeze().ndim > 1
            other_grid = both_are_grids and values.squeeze().shape != ids.squeeze().shape
            if values.size not in (1, ids.size) or other_grid:
                raise BadInputError(f"{dataset.name} has the shape {values.shape}, and its ids {ids.shape}")
            offsets[:, column] = values.ravel()
    return offsets


def _centres(shape: NexusNode, ids: Integers) -> Floats:
    """The middle of each pixel's faces or cylinder, in a shape that spans the whole detector."""
    vertices = _vertices(shape)
    if shape.nx_class == "NXcylindrical_geometry":
        cylinders = _indexes(shape, "cylinders", len(vertices), width=3)
        pixel_ids = _integers(_field(shape, "detector_number")).ravel()
        centres = vertices[cylinders[:, ::2]].mean(1)  # vertices 0 and 2 are the ends of the axis
        if len(pixel_ids) != len(centres):
            raise BadInputError(f"{shape.path} has not one detector_number for each cylinder")
    else:
        winding = _indexes(shape, "winding_order", len(vertices)).ravel()
        faces = _indexes(shape, "faces", len(winding)).ravel()
        corners = np.diff(faces, append=len(winding))
        pairs = _rows(_integers(_field(shape, "detector_faces")), 2, f"{shape.path}/detector_faces")
        if corners.min() < 1 or pairs[:, 0].min() < 0 or pairs[:, 0].max() >= len(faces):
            raise BadInputError(f"the faces of {shape.path} are out of order or out of range")
        pixel_ids = pairs[:, 1]
        centres = (np.add.reduceat(vertices[winding], faces) / corners[:, None])[pairs[:, 0]]
    known, places, counts = np.unique(pixel_ids, return_inverse=True, return_counts=True)
    if not np.isin(ids, known).all():
        raise BadInputError(f"{shape.path} leaves out some of the detector numbers")
    means = np.stack([np.bincount(places, column) / counts for column in centres.T], axis=1)
    return means[np.searchsorted(known, ids)]


def _placement(component: NexusNode) -> Floats:
    """The motion from a component's frame to the instrument's, along its `depends_on` chain."""
    dataset = component.get("depends_on")
    if dataset is None:
        classes = {child.nx_class for child in component.children.values()}
        if _OTHER_PLACEMENTS & component.children.keys() or classes & {"NXtransformations", "NXgeometry"}:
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
        motion = _motion(step) @ motion
        group = step.parent
        inner = step.get("depends_on")
        path = step.attribute("depends_on") or (inner.text() if inner else None)
    raise BadInputError(f"depends_on leads in a circle, or through over {MAX_CHAIN} steps")


def _motion(step: NexusNode) -> Floats:
    """The motion of one transformation in a `depends_on` chain."""
    value = step.get("value") or step  # an NXlog holds its value in a dataset
    if step.streamed or value.streamed:
        raise BadInputError(f"{step.path} is streamed, so it has no fixed value")
    amounts = np.unique(value.numbers())
    attributes = NexusNode("", None, value.attributes | step.attributes)
    if len(amounts) != 1:
        raise BadInputError(f"{step.path} has {len(amounts)} values instead of one")
    kind = (attributes.attribute("transformation_type") or "").lower()
    units = attributes.attribute("units")
    vector = _triple(attributes.attributes.get("vector"), f"the vector of {step.path}")
    offset = _triple(attributes.attributes.get("offset", (0, 0, 0)), f"the offset of {step.path}")
    offset_units = attributes.attribute("offset_units") or (units if kind == "translation" else None)
    shift = translation(offset * _scale(offset_units, _METRES, "m", step))
    if kind == "translation":
        return shift @ translation(vector * amounts[0] * _scale(units, _METRES, "m", step))
    if kind == "rotation":
        return shift @ rotation(vector, amounts[0] * _scale(units, _RADIANS, "deg", step))
    raise BadInputError(f"{step.path} is neither a translation nor a rotation")


def _shape(component: NexusNode) -> tuple[str | None, str | None]:
    """The kind of a pixel's shape, and for one that all pixels share its arrays, in the pixel's own frame."""
    shape = component.get("pixel_shape") or component.get("shape")
    if shape is None:
        whole = component.get("detector_shape")
        return _SHAPES.get(whole.nx_class or "") if whole else None, None
    if shape.nx_class not in _SHAPES:
        raise BadInputError(f"{shape.path} is neither {' nor '.join(_SHAPES)}")
    vertices = _vertices(shape)
    arrays = {"vertices": vertices.tolist()}
    if shape.nx_class == "NXcylindrical_geometry":
        arrays["cylinders"] = _indexes(shape, "cylinders", len(vertices), width=3).tolist()
    else:
        arrays["winding_order"] = _indexes(shape, "winding_order", len(vertices)).ravel().tolist()
        arrays["faces"] = _indexes(shape, "faces", len(arrays["winding_order"])).ravel().tolist()
    return _SHAPES[shape.nx_class], msgspec.json.encode(arrays).decode()


def _field(group: NexusNode, name: str) -> NexusNode:
    if dataset := group.get(name):
        return dataset
    raise BadInputError(f"{group.path} lacks {name}")


def _vertices(shape: NexusNode) -> Floats:
    return _rows(_lengths(_field(shape, "vertices")), 3, f"{shape.path}/vertices")


def _indexes(shape: NexusNode, name: str, limit: int, width: int = 1) -> Integers:
    indexes = _rows(_integers(_field(shape, name)), width, f"{shape.path}/{name}")
    if indexes.min() < 0 or indexes.max() >= limit:
        raise BadInputError(f"{shape.path}/{name} holds an index that is out of range")
    return indexes


def _rows(values: Array, width: int, where: str) -> Array:
    if not values.size or values.size % width:
        raise BadInputError(f"{where} does not hold rows of {width}")
    return values.reshape(-1, width)


def _integers(dataset: NexusNode) -> Integers:
    values = dataset.numbers()
    if (values != values.round()).any() or (abs(values) > 2**53).any():
        raise BadInputError(f"{dataset.path} holds a value that is not a whole number")
    return values.astype(np.int64)


def _lengths(dataset: NexusNode) -> Floats:
    return dataset.numbers() * _scale(dataset.attribute("units"), _METRES, "m", dataset)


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
