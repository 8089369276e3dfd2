"""Decoders of histograms: hs00, and hs01, which is the same with signed integers."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.schemas.batch import DecodedRows, MessageBatch
from buslake.neutron.schemas.flatbuffer import FlatTables, Values
from buslake.neutron.tables import HISTOGRAM_MESSAGES

MAX_DIMENSIONS = 8


class _HistogramSlot(IntEnum):
    """The slots of the table EventHistogram. A union takes two, and is named by the first."""

    SOURCE = 0
    TIMESTAMP = 1
    DIM_METADATA = 2
    CURRENT_SHAPE = 4
    OFFSET = 5
    DATA = 6
    ERRORS = 8
    INFO = 10


class _AxisSlot(IntEnum):
    """The slots of the table DimensionMetaData."""

    LENGTH = 0
    UNIT = 1
    LABEL = 2
    BIN_BOUNDARIES = 3


class _Histogram(NamedTuple):
    """A histogram or a slice of one. Each field is a column of `histogram_messages`.

    As in Mantid, dimension 0 gives the bins and the others the spectra.
    """

    shape: list[int]
    corner: list[int]
    """Where the slice begins in the whole histogram."""
    edges: list[Values]
    units: list[str]
    labels: list[str]
    info: str
    spectra: Values
    counts: Values
    errors: Values


class _Arrays:
    """A union of the four array types, in each of some tables."""

    def __init__(self, tables: FlatTables, tag_slot: int, sign: str) -> None:
        self._tags = tables.scalar(tag_slot, "u1")
        dtypes = ("u1", f"{sign}4", f"{sign}8", "f8", "f4")
        tables.reject(self._tags >= len(dtypes), "an array has no known type")
        self._by_tag = [
            tables.table(tag_slot + 1, (self._tags == tag) & (tag > 0)).vector(0, dtype)
            for tag, dtype in enumerate(dtypes)
        ]

    def one(self, index: int) -> Values:
        with np.errstate(invalid="ignore"):  # widening a signalling NaN
            return self._by_tag[int(self._tags[index])].one(index).astype(np.float64)


class _HistogramFields:
    """The fields of many histogram messages, located at once, from which each histogram is then read."""

    def __init__(self, tables: FlatTables, sign: str) -> None:
        self._shapes = tables.vector(_HistogramSlot.CURRENT_SHAPE, f"{sign}4")
        self._corners = tables.vector(_HistogramSlot.OFFSET, f"{sign}4")
        axis_lists = tables.vector(_HistogramSlot.DIM_METADATA, "u4")
        ranks = self._shapes.counts
        tables.reject(
            (ranks < 1) | (ranks > MAX_DIMENSIONS), f"current_shape needs 1 to {MAX_DIMENSIONS} dimensions"
        )
        for counts in (axis_lists.counts, self._corners.counts):
            tables.reject(
                (counts != 0) & (counts != ranks), "current_shape, offset and dim_metadata differ in length"
            )
        # The axes of all messages lie end to end, and `_first_axis` says where each message's begin.
        intact = tables.intact
        axes = axis_lists.tables(intact)
        self._first_axis = np.append(0, np.cumsum(np.where(intact, axis_lists.counts, 0)))
        self._lengths = axes.scalar(_AxisSlot.LENGTH, f"{sign}4")
        self._edges = _Arrays(axes, _AxisSlot.BIN_BOUNDARIES, sign)
        self._units = axes.string(_AxisSlot.UNIT)
        self._labels = axes.string(_AxisSlot.LABEL)
        self._counts = _Arrays(tables, _HistogramSlot.DATA, sign)
        self._errors = _Arrays(tables, _HistogramSlot.ERRORS, sign)
        self.sources = tables.string(_HistogramSlot.SOURCE).texts()
        self._infos = tables.string(_HistogramSlot.INFO)

    def histogram(self, index: int) -> _Histogram:
        """Read one message's histogram. Raises BadInputError if its fields do not fit together."""
        axes = range(self._first_axis[index], self._first_axis[index + 1])
        edges = [self._edges.one(axis) for axis in axes]
        units = [self._units.text(axis) for axis in axes]
        labels = [self._labels.text(axis) for axis in axes]
        info = self._infos.text(index)
        shape = self._shapes.one(index).tolist()
        corner = self._corners.one(index).tolist() or [0] * len(shape)
        counts = self._counts.one(index)
        errors = self._errors.one(index)
        if len(errors) not in (0, len(counts)):
            raise BadInputError("errors and data differ in length")
        if len(shape) == 2 and min(shape) > 0 and len(counts) == (shape[0] - 1) * shape[1]:
            # Mantid's layout counts edges instead of bins, and stores one spectrum after another.
            shape = [shape[0] - 1, shape[1]]
            counts = _by_bin(counts, shape)
            errors = _by_bin(errors, shape)
        if min(shape) < 1 or min(corner) < 0 or len(counts) != math.prod(shape):
            raise BadInputError(f"{len(counts)} values do not fill the shape {shape} at offset {corner}")
        if edges and 0 < len(edges[0]) <= corner[0] + shape[0]:
            raise BadInputError("dimension 0 has too few bin boundaries for the data")
        spectra = _spectrum_numbers(shape, corner, self._lengths[axes].tolist())
        return _Histogram(shape, corner, edges, units, labels, info, spectra, counts, errors)


def hs00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    return _histograms(batch, tables, sign="u")


def hs01(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    return _histograms(batch, tables, sign="i")


def _histograms(batch: MessageBatch, tables: FlatTables, sign: str) -> DecodedRows:
    """Yield a row per intact message. `sign` is numpy's letter for the schema's integers."""
    fields = _HistogramFields(tables, sign)
    times = batch.times(tables, _HistogramSlot.TIMESTAMP)
    histograms: dict[int, _Histogram] = {}
    for index in np.flatnonzero(tables.intact).tolist():
        try:
            histogram = fields.histogram(index)
        except BadInputError as error:
            tables.payloads.reject(tables.rows[index : index + 1], str(error))
            continue
        if tables.payloads.intact[tables.rows[index]]:  # reading a string may have rejected it
            histograms[index] = histogram
    if not histograms:
        return
    kept = list(histograms)
    rows = tables.rows[kept]
    columns = {name: [getattr(each, name) for each in histograms.values()] for name in _Histogram._fields}
    message = {"time": times[kept], "sent_at": batch.sent(rows), "source": fields.sources.take(kept)}
    yield HISTOGRAM_MESSAGES, len(kept), {**columns, **message, **batch.origin(rows)}


def _by_bin(values: Values, shape: list[int]) -> Values:
    """Reorder values that come one spectrum after another, so that they come one bin after another."""
    if not len(values):
        return values
    bins, spectra = shape
    return values.reshape(spectra, bins).T.ravel()


def _spectrum_numbers(shape: list[int], corner: list[int], lengths: list[int]) -> Values:
    """Number a slice's spectra by their place in the whole histogram, whose axes have these lengths."""
    ends = [first + size for first, size in zip(corner, shape, strict=True)]
    whole = list(map(max, ends, lengths or ends))
    if math.prod(whole[1:]) >= 2**62:
        raise BadInputError("the dimensions' lengths are too great to number the spectra")
    spectra = np.zeros(1, np.int64)
    for first, end, length in zip(corner[1:], ends[1:], whole[1:], strict=True):
        spectra = (spectra[:, None] * length + np.arange(first, end)).ravel()
    return spectra
