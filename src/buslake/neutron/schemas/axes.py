"""Brings a histogram of any schema to one form: the bins' axis first, then those of periods and spectra."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from buslake.errors import BadInputError
from buslake.neutron.schemas.flatbuffer import Values

MAX_DIMENSIONS = 8

_FLIGHT = re.compile(r"(?<![a-z])(to[fa]|time.?of.?(flight|arrival)|frame.time|time.offset)(?![a-z])", re.I)
_TIME_UNIT = re.compile(r"[nuµμm]s|(nano|micro|milli)seconds?", re.I)
_TIME = re.compile(r"time(.?(bin|channel)s?)?", re.I)
_PIXEL = re.compile(r"(spectr(um|a)|(detector|pixel|monitor)s?)(.?(number|no|id|index))?", re.I)
_PERIOD = re.compile(r"periods?(.(number|index))?", re.I)
_SPECTRUM = re.compile(r"spectr(um|a)(.(number|no))?", re.I)


class Axis(NamedTuple):
    label: str
    unit: str
    edges: Values
    """Of the whole histogram. There may be none, or a point for each bin."""
    size: int
    first: int = 0
    """Where the slice begins."""
    length: int = 0
    """That of the whole histogram, if it is known."""

    @property
    def places(self) -> Values:
        return np.arange(self.first, self.first + self.size)


class Histogram(NamedTuple):
    """A histogram or a slice of one. Each field is a column of `histogram_messages`."""

    shape: list[int]
    corner: list[int]
    edges: list[Values]
    units: list[str]
    labels: list[str]
    spectra: Values
    """The spectrum of each value of one bin."""
    periods: Values | None
    """The same for periods, if an axis gives them."""
    counts: Values
    errors: Values
    info: str


def arranged(axes: Sequence[Axis], counts: Values, errors: Values, info: str) -> Histogram:
    """Reorder values that lie in C order along some axes. Raises BadInputError if they do not fit those."""
    shape, corner = [axis.size for axis in axes], [axis.first for axis in axes]
    if len(errors) not in (0, len(counts)):
        raise BadInputError("errors and data differ in length")
    if min(shape) < 1 or min(corner) < 0 or len(counts) != math.prod(shape):
        raise BadInputError(f"{len(counts)} values do not fill the shape {shape} at offset {corner}")
    x, *others = sorted(range(len(axes)), key=lambda index: _unlikeness_to_x(axes[index]))
    period = [index for index in others if _PERIOD.fullmatch(axes[index].label)][:1]
    order = [x, *period, *sorted(set(others).difference(period))]
    counts, errors = (v.reshape(shape).transpose(order).ravel() if len(v) else v for v in (counts, errors))
    axes = [axes[index] for index in order]
    spectra, periods = _spectrum_numbers(axes[1 + len(period) :]), None
    if period:
        spectra, periods = np.tile(spectra, axes[1].size), np.repeat(axes[1].places, len(spectra))
    labels, units, edges, shape, corner, _ = map(list, zip(*axes, strict=True))
    return Histogram(shape, corner, edges, units, labels, spectra, periods, counts, errors, info)


def _unlikeness_to_x(axis: Axis) -> int:
    """The bins lie along the time of flight. Failing that it is the first axis, as in Mantid."""
    if _FLIGHT.search(axis.label):
        return 0
    if _PERIOD.fullmatch(axis.label):
        return 4
    if _PIXEL.fullmatch(axis.label):
        return 3
    return 1 if _TIME_UNIT.fullmatch(axis.unit) or _TIME.fullmatch(axis.label) else 2


def _spectrum_numbers(axes: Sequence[Axis]) -> Values:
    """The numbers that a spectrum axis states, or else each spectrum's place in the whole histogram."""
    if len(axes) == 1 and _SPECTRUM.fullmatch((axis := axes[0]).label):
        stated = np.ceil(axis.edges[axis.first : axis.first + axis.size])  # edges may lie at the halves
        if len(np.unique(stated[np.abs(stated) < 2**53])) == axis.size:
            return stated.astype(np.int64)
    lengths = [max(axis.first + axis.size, axis.length) for axis in axes]
    if math.prod(lengths) >= 2**62:
        raise BadInputError("the dimensions' lengths are too great to number the spectra")
    spectra = np.zeros(1, np.int64)
    for axis, length in zip(axes, lengths, strict=True):
        spectra = (spectra[:, None] * length + axis.places).ravel()
    return spectra
