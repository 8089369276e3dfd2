"""Decoders of histograms: hs00, and hs01, which is the same with signed integers."""

from enum import IntEnum

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.schemas.axes import MAX_DIMENSIONS, Axis, Histogram, arranged
from buslake.neutron.schemas.batch import DecodedRows, MessageBatch
from buslake.neutron.schemas.flatbuffer import FlatTables, Values, doubles
from buslake.neutron.tables import HISTOGRAM_MESSAGES

_NO_AXIS = Axis("", "", np.zeros(0), 0)


class _HistogramSlot(IntEnum):
    """The slots of the table EventHistogram. A union takes two, and is named by the first."""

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
        return doubles(self._by_tag[int(self._tags[index])].one(index))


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
        # The axes of all messages lie end to end, and `_axes_of` says which are each message's.
        intact = tables.intact
        axes = axis_lists.tables(intact)
        self._axes_of = axis_lists.spans(intact)
        self._lengths = axes.scalar(_AxisSlot.LENGTH, f"{sign}4")
        self._edges = _Arrays(axes, _AxisSlot.BIN_BOUNDARIES, sign)
        self._units = axes.string(_AxisSlot.UNIT)
        self._labels = axes.string(_AxisSlot.LABEL)
        self._counts = _Arrays(tables, _HistogramSlot.DATA, sign)
        self._errors = _Arrays(tables, _HistogramSlot.ERRORS, sign)
        self._infos = tables.string(_HistogramSlot.INFO)

    def histogram(self, index: int) -> Histogram:
        """Read one message's histogram. Raises BadInputError if its fields do not fit together."""
        shape = self._shapes.one(index).tolist()
        corner = self._corners.one(index).tolist() or [0] * len(shape)
        counts = self._counts.one(index)
        errors = self._errors.one(index)
        if len(shape) == 2 and min(shape) > 0 and len(counts) == (shape[0] - 1) * shape[1]:
            # Mantid's layout counts edges instead of bins, and stores one spectrum after another.
            shape = [shape[0] - 1, shape[1]]
            counts = _by_bin(counts, shape)
            errors = _by_bin(errors, shape) if len(errors) == len(counts) else errors
        described = [self._axis(axis) for axis in self._axes_of[index]] or [_NO_AXIS] * len(shape)
        axes = [
            axis._replace(size=size, first=first)
            for axis, size, first in zip(described, shape, corner, strict=True)
        ]
        histogram = arranged(axes, counts, errors, self._infos.text(index))
        if 0 < len(histogram.edges[0]) <= histogram.corner[0] + histogram.shape[0]:
            raise BadInputError("the axis of the bins has too few bin boundaries for the data")
        return histogram

    def _axis(self, axis: int) -> Axis:
        label, unit = self._labels.text(axis), self._units.text(axis)
        return Axis(label, unit, self._edges.one(axis), size=0, length=int(self._lengths[axis]))


def hs00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    return _histograms(batch, tables, sign="u")


def hs01(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    return _histograms(batch, tables, sign="i")


def _histograms(batch: MessageBatch, tables: FlatTables, sign: str) -> DecodedRows:
    """A row per intact message. `sign` is numpy's letter for the schema's integers."""
    fields = _HistogramFields(tables, sign)
    times = batch.times(tables, _HistogramSlot.TIMESTAMP)
    return batch.rows_one_by_one(HISTOGRAM_MESSAGES, tables, times, fields.histogram)


def _by_bin(values: Values, shape: list[int]) -> Values:
    """Reorder values that come one spectrum after another, so that they come one bin after another."""
    bins, spectra = shape
    return values.reshape(spectra, bins).T.ravel()
