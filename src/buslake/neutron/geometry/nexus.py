"""Positions and shapes from NeXus geometry."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import msgspec
import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.geometry import nexus_json, transformations
from buslake.neutron.geometry.model import (
    Bank,
    Component,
    Floats,
    Geometry,
    MotorValue,
    check_pixel_count,
    moved,
)
from buslake.neutron.geometry.nexus_json import NexusNode
from buslake.neutron.geometry.transformations import lengths, one_value
from buslake.neutron.schemas.flatbuffer import Integers

Array = TypeVar("Array", Floats, Integers)

_SHAPES = {"NXoff_geometry": "mesh", "NXcylindrical_geometry": "cylinder"}
_COUNT_SCHEMAS = ("ev42", "ev43", "ev44", "hs00", "hs01", "da00")


def read(text: str, value_of: MotorValue) -> Geometry:
    """Place the detectors, monitors, source and sample of a `nexus_structure`."""
    problems: list[str] = []
    banks = {}
    groups = defaultdict(list)
    total = 0
    for node in nexus_json.parse(text).walk():
        groups[node.nx_class].append(node)
        if node.nx_class not in ("NXdetector", "NXmonitor"):
            continue
        try:
            ids = _ids(node)
        except BadInputError as error:
            problems.append(f"{node.path}: {error}")
            continue
        total += 0 if ids is None else ids.size
        check_pixel_count(total)
        if ids is not None:
            banks[node] = _bank(node, ids, value_of, problems)
    components = _components(groups, banks, value_of, problems)
    return Geometry(list(banks.values()), components, problems=problems)


def _components(
    groups: Mapping[str | None, list[NexusNode]],
    banks: Mapping[NexusNode, Bank],
    value_of: MotorValue,
    problems: list[str],
) -> list[Component]:
    """The sample, the source and the monitors. A sample that is given no place is at the origin, as NeXus has it."""

    def position(node: NexusNode, distance_from: Floats) -> Floats:
        try:
            if not node.get("depends_on") and (distance := node.get("distance")):
                along = one_value(lengths(distance), distance)
                is_source = node.nx_class in ("NXsource", "NXmoderator")
                return np.asarray(np.add(distance_from, (0, 0, -abs(along) if is_source else along)))
            motion = transformations.placement(node, value_of, is_point=True)
            if node.get("depends_on") or node.nx_class == "NXsample":
                return motion[:3, 3]
        except BadInputError as error:
            problems.append(f"{node.path} is not placed: {error}")
        return np.full(3, np.nan)

    def placed(*classes: str) -> list[NexusNode]:
        nodes = [node for name in classes for node in groups[name] if not _is_accelerator(node)]
        return [node for node in nodes if node.children.keys() & {"depends_on", "distance"}] or nodes

    samples = [Component("sample", node.name, position(node, np.zeros(3))) for node in placed("NXsample")[:1]]
    found = samples or [Component("sample", "sample", np.zeros(3))]
    sample = found[0].position
    found += [
        Component("source", node.name, position(node, sample))
        for node in placed("NXsource", "NXmoderator")[:1]
    ]
    for node in groups["NXmonitor"]:
        streams = (stream for inner in node.walk() for stream in inner.streams if stream.source)
        source = next((str(s.source) for s in streams if s.writer_module in _COUNT_SCHEMAS), None)
        bank = banks[node] if node in banks and len(banks[node].ids) == 1 else None
        if bank and not node.get("depends_on"):
            bank.positions[:] = position(node, sample)
        at = bank.positions[0] if bank else position(node, sample)
        found.append(Component("monitor", node.name, at, int(bank.ids[0]) if bank else None, source))
    return found


def _is_accelerator(node: NexusNode) -> bool:
    """ESS describes its proton beam as an NXsource too."""
    return "probe" in node.children and node.children["probe"].text() == "proton"


def _ids(component: NexusNode) -> Integers | None:
    dataset = component.get("detector_number") or component.get("detector_id")
    return _integers(dataset) if dataset else None


def _bank(component: NexusNode, ids: Integers, value_of: MotorValue, problems: list[str]) -> Bank:
    positions = np.full((ids.size, 3), np.nan)
    shape: tuple[str | None, str | None] = (None, None)
    is_monitor = component.nx_class == "NXmonitor"
    try:
        if not is_monitor or ids.size > 1 or component.get("depends_on"):  # else it is placed as a component
            positions = moved(transformations.placement(component, value_of), _offsets(component, ids))
    except BadInputError as error:
        problems.append(f"{component.path} is not placed: {error}")
    try:
        shape = _shape(component)
    except BadInputError as error:
        problems.append(f"{component.path} has no shape: {error}")
    return Bank(component.name, ids.ravel(), positions, is_monitor, *shape)


def _offsets(component: NexusNode, ids: Integers) -> Floats:
    """Each pixel's place in its component's own frame."""
    datasets = {axis: found for axis in "xyz" if (found := component.get(f"{axis}_pixel_offset"))}
    if not datasets and (whole := component.get("detector_shape")):
        return _centres(whole, ids.ravel())
    if not datasets and ids.size > 1:
        raise BadInputError("it has no x_pixel_offset")
    values = {axis: lengths(dataset) for axis, dataset in datasets.items()}
    grid = ids.squeeze().shape
    sizes = tuple(values[axis].size for axis in "zyx" if axis in values and values[axis].size > 1)
    if len(grid) == 1 and math.prod(sizes) == ids.size:  # a flat list of the ids of a grid
        grid = sizes
    offsets = np.zeros((*grid, 3))
    for axis, dataset in datasets.items():
        named = _named_dimension(component, dataset) if grid == ids.shape else None
        spread = _spread(values[axis], grid, "xyz".index(axis), named)
        if spread is None:
            raise BadInputError(f"{dataset.name} has the shape {values[axis].shape}, and its ids {ids.shape}")
        offsets[..., "xyz".index(axis)] = spread
    return offsets.reshape(-1, 3)


def _named_dimension(component: NexusNode, dataset: NexusNode) -> int | None:
    """The dimension of the ids that a list of offsets runs along, if an attribute says so."""
    axes = component.attributes.get("axes")
    names = re.split(r"[:,]\s*", axes) if isinstance(axes, str) else axes
    if isinstance(names, list) and dataset.name in names:
        return names.index(dataset.name)
    if (index := component.attribute(f"{dataset.name}_indices") or "").isdecimal():
        return int(index)
    return int(index) - 1 if (index := dataset.attribute("axis") or "").isdecimal() else None


def _spread(values: Floats, grid: tuple[int, ...], axis: int, named: int | None) -> Floats | None:
    """Offsets in a shape that broadcasts to a grid of ids, or None if they do not fit it.

    A list runs along the dimension that is named, else the only one of its length, else with x fastest.
    """
    values = values.squeeze()
    if values.size == 1 or (values.shape == grid[-values.ndim :] and values.ndim > 1):
        return values
    if values.size == math.prod(grid) and 1 in (values.ndim, len(grid)):
        return values.reshape(grid)
    fitting = [index for index, size in enumerate(grid) if (size,) == values.shape]
    for dimension in (named, *(fitting if len(fitting) == 1 else ()), len(grid) - 1 - axis):
        if dimension in fitting:
            return values.reshape([-1 if index == dimension else 1 for index in range(len(grid))])
    return None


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
    return _rows(lengths(_field(shape, "vertices")), 3, f"{shape.path}/vertices")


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
