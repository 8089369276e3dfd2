"""Decoders of histograms: hs00, and hs01, which is the same with signed integers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.schemas.batch import MessageBatch
from buslake.neutron.schemas.events import DecodedRows
from buslake.neutron.schemas.flatbuffer import Tables, Values
from buslake.neutron.tables import HISTOGRAM_MESSAGES

MAX_DIMENSIONS = 8


class _Histogram(NamedTuple):
    """A histogram or a slice of one. As in Mantid, dimension 0 gives the bins and the others the spectra."""

    shape: list[int]
    corner: list[int]
    spectra: Values
    counts: Values
    errors: Values


class _Arrays:
    """A union of the four array types, in each of some tables."""

    def __init__(self, tables: Tables, tag_slot: int, sign: str) -> None:
        self._tags = tables.scalar(tag_slot, "u1")
        dtypes = ("u1", f"{sign}4", f"{sign}8", "f8", "f4")
        tables.refuse(self._tags >= len(dtypes), "an array has no known type")
        self._by_tag = [
            tables.table(tag_slot + 1, (self._tags == tag) & (tag > 0)).vector(0, dtype)
            for tag, dtype in enumerate(dtypes)
        ]

    def one(self, index: int) -> Values:
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            return self._by_tag[int(self._tags[index])].one(index).astype(np.float64)


def hs00(batch: MessageBatch, tables: Tables) -> DecodedRows:
    return _histograms(batch, tables, "u")


def hs01(batch: MessageBatch, tables: Tables) -> DecodedRows:
    return _histograms(batch, tables, "i")


def _histograms(batch: MessageBatch, tables: Tables, sign: str) -> DecodedRows:
    shapes, corners, axes = tables.vector(4, f"{sign}4"), tables.vector(5, f"{sign}4"), tables.vector(2, "u4")
    ranks = shapes.counts
    tables.refuse(
        (ranks < 1) | (ranks > MAX_DIMENSIONS), f"current_shape needs 1 to {MAX_DIMENSIONS} dimensions"
    )
    for counts in (axes.counts, corners.counts):
        tables.refuse(
            (counts != 0) & (counts != ranks), "current_shape, offset and dim_metadata differ in length"
        )
    described = tables.sound
    dimensions, firsts = axes.tables(described), np.append(0, np.cumsum(axes.counts * described))
    lengths, boundaries = dimensions.scalar(0, f"{sign}4"), _Arrays(dimensions, 3, sign)
    units, labels = dimensions.string(1), dimensions.string(2)
    data, errors = _Arrays(tables, 6, sign), _Arrays(tables, 8, sign)
    sources, infos, times = tables.string(0).texts(), tables.string(10), batch.times(tables, 1)
    kept, found, about = [], [], []
    for index in np.flatnonzero(tables.sound).tolist():
        own = range(firsts[index], firsts[index + 1])
        edges = [boundaries.one(axis) for axis in own]
        texts = ([units.text(axis) for axis in own], [labels.text(axis) for axis in own], infos.text(index))
        place = (shapes.one(index).tolist(), corners.one(index).tolist(), lengths[own].tolist())
        try:
            histogram = _checked(*place, edges, data.one(index), errors.one(index))
        except BadInputError as error:
            tables.payloads.fail(tables.rows[index : index + 1], str(error))
        if tables.payloads.sound[tables.rows[index]]:
            kept.append(index)
            found.append(histogram)
            about.append((edges, *texts))
    if kept:
        columns = dict(
            zip(("edges", "units", "labels", "info"), map(list, zip(*about, strict=True)), strict=True)
        )
        columns |= dict(zip(_Histogram._fields, map(list, zip(*found, strict=True)), strict=True))
        rows = tables.rows[kept]
        when = {"time": times[kept], "sent_at": batch.sent(rows), "source": sources.take(kept)}
        yield HISTOGRAM_MESSAGES, len(kept), {**columns, **when, **batch.origin(rows)}


def _checked(
    shape: list[int],
    corner: list[int],
    lengths: list[int],
    edges: Sequence[Values],
    counts: Values,
    errors: Values,
) -> _Histogram:
    corner = corner or [0] * len(shape)
    if len(errors) not in (0, len(counts)):
        raise BadInputError("errors and data differ in length")
    if len(shape) == 2 and min(shape) > 0 and len(counts) == (shape[0] - 1) * shape[1]:
        # Mantid's layout counts edges instead of bins, and stores one spectrum after another.
        shape = [shape[0] - 1, shape[1]]
        counts, errors = (a.reshape(shape[::-1]).T.ravel() if len(a) else a for a in (counts, errors))
    if min(shape) < 1 or min(corner) < 0 or len(counts) != math.prod(shape):
        raise BadInputError(f"{len(counts)} values do not fill the shape {shape} at offset {corner}")
    ends = [first + size for first, size in zip(corner, shape, strict=True)]
    if edges and 0 < len(edges[0]) <= ends[0]:
        raise BadInputError("dimension 0 has too few bin boundaries for the data")
    whole = list(map(max, ends, lengths or ends))
    if math.prod(whole[1:]) >= 2**62:
        raise BadInputError("the dimensions' lengths are too great to number the spectra")
    spectra = np.zeros(1, np.int64)
    for first, end, length in zip(corner[1:], ends[1:], whole[1:], strict=True):
        spectra = (spectra[:, None] * length + np.arange(first, end)).ravel()
    return _Histogram(shape, corner, spectra, counts, errors)
