"""The aggregations of a trip's values. A long trip's values wait on disk, and give the same results."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from buslake.can.inputs.rules import Aggregation
from buslake.scratch import scratch_folder

Values = NDArray[np.float64]

HELD_VALUES = 1 << 18
_SIGN = np.uint64(1 << 63)


class Spool:
    """Doubles end to end. It must be closed."""

    def __init__(self, chunks: Iterable[Values] = ()) -> None:
        self._file = tempfile.SpooledTemporaryFile(8 * HELD_VALUES, dir=scratch_folder())  # noqa: SIM115
        self.count = 0
        for values in chunks:
            self.append(values)

    def append(self, values: Values) -> None:
        self._file.write(np.ascontiguousarray(values).data)
        self.count += len(values)

    def read(self, start: int, end: int) -> Values:
        self._file.seek(8 * start)
        return np.frombuffer(self._file.read(8 * (end - start)))

    def chunks(self, overlap: int = 0) -> Iterator[Values]:
        return (self.read(at, at + HELD_VALUES + overlap) for at in range(0, self.count, HELD_VALUES))

    def present(self) -> Iterator[Values]:
        """The values that are not NaN."""
        return (values[~np.isnan(values)] for values in self.chunks())

    def close(self) -> None:
        self._file.close()


def aggregate(aggregation: Aggregation, values: Spool, present: int) -> float:
    """`present` of the values are not NaN. The result is NaN if there is none."""
    if aggregation in ("first", "last"):
        at = 0 if aggregation == "first" else values.count - 1
        return float(values.read(at, at + 1)[0])
    if aggregation.startswith("delta"):
        return _sum(_wanted_steps(aggregation, np.diff(chunk)) for chunk in values.chunks(overlap=1))
    if not present:
        return np.nan
    if aggregation in ("min", "max"):
        extreme = np.min if aggregation == "min" else np.max
        return float(extreme([extreme(chunk) for chunk in values.present() if chunk.size]))
    if aggregation == "median":
        if present <= HELD_VALUES:
            return float(np.median(np.concatenate(list(values.present()))))
        return float(np.mean([_ranked(values, rank) for rank in {(present - 1) // 2, present // 2}]))
    return _sum(values.present()) / (present if aggregation == "avg" else 1)


def _wanted_steps(aggregation: Aggregation, steps: Values) -> Values:
    if aggregation == "delta_sum":
        return steps[~np.isnan(steps)]
    return steps[steps > 0 if aggregation == "delta_sum_pos" else steps < 0]


def _sum(chunks: Iterable[Values]) -> float:
    """Sum by halves as NumPy does, so that the rounding does not depend on where the chunks end."""
    with closing(Spool(chunks)) as terms:

        def total(start: int, end: int) -> float:
            if end - start <= HELD_VALUES:
                return float(terms.read(start, end).sum())
            middle = start + (end - start) // 16 * 8
            return total(start, middle) + total(middle, end)

        return total(0, terms.count)


def _ranked(values: Spool, rank: int) -> float:
    """The value with `rank` others below it, found 16 bits at a time in a form that sorts as the values do."""
    found = 0
    for shift in (48, 32, 16, 0):
        counts = np.zeros(1 << 16, np.int64)
        for chunk in values.present():
            bits = chunk.view(np.uint64)
            digits = np.where(bits >= _SIGN, ~bits, bits | _SIGN) >> shift
            counts += np.bincount(digits[digits >> 16 == found].astype(np.uint16), minlength=1 << 16)
        digit = int(np.searchsorted(np.cumsum(counts), rank, "right"))
        found, rank = found << 16 | digit, rank - int(counts[:digit].sum())
    key = np.uint64(found)
    return float((key ^ _SIGN if key >= _SIGN else ~key).view(np.float64))
