"""Decoders of histograms: hs00, and hs01, which is the same with signed integers."""

import math

import numpy as np
import pyarrow as pa

from buslake.errors import BadInputError
from buslake.neutron.batch import Batch
from buslake.neutron.events import Decoded
from buslake.neutron.flatbuffer import Tables, Values
from buslake.neutron.tables import HISTOGRAM_MESSAGES

MAX_DIMENSIONS = 8


def hs00(batch: Batch, tables: Tables) -> Decoded:
    return _histograms(batch, tables, "u")


def hs01(batch: Batch, tables: Tables) -> Decoded:
    return _histograms(batch, tables, "i")


def _histograms(batch: Batch, tables: Tables, sign: str) -> Decoded:
    tables.require(4, "current_shape")
    times = batch.times(tables, 1)
    for index in np.flatnonzero(tables.sound):
        table = tables.where(tables.rows == tables.rows[index])
        try:
            columns = _histogram(table, sign)
        except BadInputError as error:
            table.refuse(True, str(error))
        if table.sound.all():
            columns |= {"time": times[index : index + 1], "sent_at": batch.sent(table.rows)}
            yield HISTOGRAM_MESSAGES, 1, columns | batch.origin(table.rows)


def _histogram(table: Tables, sign: str) -> dict[str, object]:
    """As in Mantid, dimension 0 gives the bins. The others, in row-major order, number the spectra."""
    shapes, corners, axes = table.vector(4, f"{sign}4"), table.vector(5, f"{sign}4"), table.vector(2, "u4")
    rank = int(shapes.counts[0])
    if not 1 <= rank <= MAX_DIMENSIONS:
        raise BadInputError(f"the histogram has {rank} dimensions; expected 1 to {MAX_DIMENSIONS}")
    if axes.counts[0] not in (0, rank) or corners.counts[0] not in (0, rank):
        raise BadInputError("current_shape, offset and dim_metadata differ in length")
    shape, corner = shapes.one(0).tolist(), corners.one(0).tolist() or [0] * rank
    counts, errors = _array(table, 6, sign), _array(table, 8, sign)
    if len(errors) not in (0, len(counts)):
        raise BadInputError("errors and data differ in length")
    if rank == 2 and min(shape) > 0 and len(counts) == (shape[0] - 1) * shape[1]:
        # Mantid's layout counts edges instead of bins, and stores one spectrum after another.
        shape[0] -= 1
        counts, errors = (a.reshape(shape[::-1]).T.ravel() if len(a) else a for a in (counts, errors))
    if min(shape) < 1 or min(corner) < 0 or len(counts) != math.prod(shape):
        raise BadInputError(f"{len(counts)} values do not fill the shape {shape} at offset {corner}")
    dimensions = axes.tables(0)
    each = [dimensions.where(np.arange(rank) == axis) for axis in range(axes.counts[0])]
    edges = [_array(dimension, 3, sign) for dimension in each]
    ends = [first + size for first, size in zip(corner, shape, strict=True)]
    if any(0 < len(found) <= end for found, end in zip(edges[:1], ends, strict=False)):
        raise BadInputError("dimension 0 has too few bin boundaries for the data")
    whole = np.maximum(ends, dimensions.scalar(0, f"{sign}4") if each else 0).tolist()
    if math.prod(whole[1:]) >= 2**62:
        raise BadInputError("the dimensions' lengths are too great to number the spectra")
    spectra = np.zeros(1, np.int64)
    for first, end, length in zip(corner[1:], ends[1:], whole[1:], strict=True):
        spectra = (spectra[:, None] * length + np.arange(first, end)).ravel()
    return {
        "source": table.string(0).text(0),
        "shape": [shape],
        "corner": [corner],
        "units": pa.array([[dimension.string(1).text(0) for dimension in each]], pa.list_(pa.string())),
        "labels": pa.array([[dimension.string(2).text(0) for dimension in each]], pa.list_(pa.string())),
        "edges": pa.array([edges], pa.list_(pa.list_(pa.float64()))),
        "spectra": _one_list(spectra),
        "counts": _one_list(counts),
        "errors": _one_list(errors) if len(errors) else None,
        "info": [table.string(10).text(0)],
    }


def _array(table: Tables, tag_slot: int, sign: str) -> Values:
    tag = int(table.scalar(tag_slot, "u1")[0])
    if tag > 4:
        raise BadInputError("an array has no known type")
    if tag == 0:
        return np.zeros(0)
    numbers = table.table(tag_slot + 1).vector(0, (f"{sign}4", f"{sign}8", "f8", "f4")[tag - 1]).one(0)
    with np.errstate(invalid="ignore"):  # widening a signalling NaN
        return numbers.astype(np.float64)


def _one_list(values: Values) -> pa.Array:
    return pa.ListArray.from_arrays([0, len(values)], values)
