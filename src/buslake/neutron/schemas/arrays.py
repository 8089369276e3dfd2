"""Decoders of typed arrays with named companions: da00, which is stored as a histogram, and ad00."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.schemas.axes import MAX_DIMENSIONS, Axis, Histogram, arranged
from buslake.neutron.schemas.batch import DecodedRows, MessageBatch
from buslake.neutron.schemas.flatbuffer import NUMBER_TYPES, FlatTables, FlatVectors, Values, doubles
from buslake.neutron.tables import HISTOGRAM_MESSAGES, IMAGES

MAX_VALUES = 1 << 26
MAX_COMPANIONS = 1000

_TEXT = len(NUMBER_TYPES)
_NO_VALUES = np.zeros(0)
_MOST_REUSE = 4


class _Variable(NamedTuple):
    name: str
    unit: str
    label: str
    source: str
    axes: list[str]
    shape: list[int]
    values: Values | str


class _Image(NamedTuple):
    """Each field is a column of `images`."""

    image_id: int
    shape: list[int]
    pixels: Values | None
    text: str | None
    attributes: str


def da00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode da00. The variable `signal` is the histogram, and whatever has no column goes into `info`."""
    tables.require(0, "source_name")
    variables, of_message = _companions(tables, 2)
    variables.require(0, "name")
    texts = [variables.string(slot) for slot in range(4)]
    types = variables.scalar(4, "i1").astype(int) - 1
    axis_lists, shapes, data = variables.vector(5, "u4"), variables.vector(6, "i8"), variables.vector(7, "u1")
    too_many = np.maximum(axis_lists.counts, shapes.counts) > MAX_DIMENSIONS
    variables.reject(too_many, f"a variable has more than {MAX_DIMENSIONS} dimensions")
    keep = variables.intact
    axes, of_variable = axis_lists.all_strings(keep), axis_lists.spans(keep)
    _refuse_reuse(*texts, axes, data)

    def variable(index: int) -> _Variable:
        name, unit, label, source = (strings.text(index) for strings in texts)
        names = [axes.text(axis) for axis in of_variable[index]]
        values = _typed(data, index, types[index])
        return _Variable(name, unit, label, source, names, shapes.one(index).tolist(), values)

    def read(index: int) -> Histogram:
        return _histogram([variable(each) for each in of_message[index]])

    yield from batch.rows_one_by_one(HISTOGRAM_MESSAGES, tables, batch.times(tables, 1), read)


def ad00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode ad00: an area detector's image, with its attributes as JSON."""
    tables.require(0, "source_name")
    ids, types = tables.scalar(1, "i4"), tables.scalar(4, "i1")
    shapes, data = tables.vector(3, "i8"), tables.vector(5, "u1")
    tables.reject(shapes.counts > MAX_DIMENSIONS, f"there are more than {MAX_DIMENSIONS} dimensions")
    attributes, of_message = _companions(tables, 6)
    names, descriptions, sources = (attributes.string(slot) for slot in range(3))
    value_types, values = attributes.scalar(3, "i1"), attributes.vector(4, "u1")
    _refuse_reuse(names, descriptions, sources, values)

    def read(index: int) -> _Image:
        described = {
            names.text(each): {"description": descriptions.text(each), "source": sources.text(each)}
            | {"value": _plain(_typed(values, each, value_types[each]))}
            for each in of_message[index]
        }
        shape, pixels = shapes.one(index).tolist(), _typed(data, index, types[index])
        if isinstance(pixels, str):
            return _Image(int(ids[index]), shape, None, pixels, _json(described))
        if min(shape, default=0) < 0 or len(pixels) != math.prod(shape):
            raise BadInputError(f"{len(pixels)} values do not fill the shape {shape}")
        return _Image(int(ids[index]), shape, doubles(pixels), None, _json(described))

    yield from batch.rows_one_by_one(IMAGES, tables, batch.times(tables, 2), read)


def _companions(tables: FlatTables, slot: int) -> tuple[FlatTables, list[range]]:
    """The tables that each message lists in a field, end to end, and which of them are each message's."""
    lists = tables.vector(slot, "u4")
    tables.reject(lists.counts > MAX_COMPANIONS, f"there are over {MAX_COMPANIONS:,} variables or attributes")
    keep = tables.intact
    return lists.tables(keep), lists.spans(keep)


def _refuse_reuse(*fields: FlatVectors) -> None:
    """Offsets may all point at the same bytes, so that a small message would unfold into a huge row."""
    payloads = fields[0].payloads
    sizes = sum(np.bincount(field.rows, field.counts, len(payloads.starts)) for field in fields)
    unfolding = np.flatnonzero(sizes > _MOST_REUSE * (payloads.ends - payloads.starts))
    payloads.reject(unfolding, f"its fields hold over {_MOST_REUSE} times the bytes of the message")


def _typed(data: FlatVectors, index: int, code: int) -> Values | str:
    """A vector of bytes as what it holds. `code` counts the types from 0, as ad00 does."""
    if code == _TEXT:
        return data.text(index).rstrip("\0")
    if not 0 <= code < _TEXT:
        raise BadInputError("an array has no known type")
    dtype = np.dtype("<" + NUMBER_TYPES[code])
    if data.counts[index] % dtype.itemsize:
        raise BadInputError(f"{data.counts[index]} bytes are no whole number of {dtype.name} values")
    if data.counts[index] > MAX_VALUES * dtype.itemsize:
        raise BadInputError(f"an array is over the limit of {MAX_VALUES:,} values")
    return data.one(index).view(dtype)


def _histogram(variables: list[_Variable]) -> Histogram:
    numbers = {each.name: each.values for each in variables if not isinstance(each.values, str)}
    by_name = {each.name: each for each in variables}
    if len(by_name) < len(variables):
        raise BadInputError("two variables have one name")
    if not numbers:
        raise BadInputError("there is no variable of numbers")
    # Without ESS's name for it, the data is the variable that the others can be coordinates of.
    signal = max(
        (by_name[name] for name in numbers),
        key=lambda each: (each.name == "signal", len(each.axes), each.axes != [each.name], len(each.values)),
    )
    counts = numbers.pop(signal.name)
    errors_name = "errors" if "errors" in numbers else f"{signal.name}_errors"
    errors = numbers.pop(errors_name, _NO_VALUES)
    shape = signal.shape if signal.axes or len(counts) != 1 else [1]  # a scalar's shape may count its bytes
    if not shape or len(signal.axes) not in (0, len(shape)):
        raise BadInputError(f"the shape {shape} does not fit the axes or the data")
    stored = {signal.name, errors_name} if len(errors) else {signal.name}
    axes = []
    for label, size in zip(signal.axes or [""] * len(shape), shape, strict=True):
        if label in numbers and len(numbers[label]) - size in (0, 1):
            axes.append(Axis(label, by_name[label].unit, doubles(numbers[label]), size))
            stored.add(label)
        else:
            axes.append(Axis(label, "", _NO_VALUES, size))
    info = {
        each.name: {field: getattr(each, field) for field in ("unit", "label", "source", "axes")}
        | ({} if each.name in stored else {"shape": each.shape, "value": _plain(each.values)})
        for each in variables
    }
    return arranged(axes, doubles(counts), doubles(errors), _json(info))


def _plain(values: Values | str) -> object:
    if isinstance(values, str):
        return values
    return values.item() if len(values) == 1 else values.tolist()


def _json(value: Mapping[str, object]) -> str:
    return msgspec.json.encode(value).decode()
