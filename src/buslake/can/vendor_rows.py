"""Replacing the custom messages, events and trips that the vendor's tool computed by our own."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from buslake.can.records import is_adopted
from buslake.lake.parquet.selection import Condition, Mask, Period, Rows, times_of
from buslake.lake.transaction import Transaction

Spans = Mapping[tuple[str, ...], Sequence[tuple[int, int]]]
"""First and last times, by the values of some columns."""

PAUSE_US = 60 * 10**6
"""Values that are further apart than this, and than two rasters, have a time without data between them."""
TRIP_TIMES = ("TripStart", "TripEnd")
FIGURE = ("DeviceID", "Message", "Signal", "Aggregation")
"""The columns that tell the rows of one trip apart."""


class _Adopted:
    def __contains__(self, owner: object) -> bool:
        return is_adopted(str(owner))


def supersede(transaction: Transaction, table: str, ours: pa.Table, raster_us: int) -> None:
    """Remove the vendor's rows of a custom message where we have rows, or between two with no pause between them."""
    times = times_of(ours, "t")
    pauses = np.flatnonzero(np.diff(times) > max(PAUSE_US, 2 * raster_us))
    firsts, lasts = times[np.r_[0, pauses + 1]] - raster_us, times[np.r_[pauses, -1]] + raster_us

    def test(rows: pa.Table) -> Mask:
        theirs = times_of(rows, "t")
        return np.asarray(theirs <= lasts[np.searchsorted(firsts, theirs, "right") - 1])

    period = Period("t", int(firsts[0]), int(lasts[-1]))
    transaction.drop_rows(table, Rows(_Adopted(), period=period, conditions=(Condition(("t",), test),)))


def overlapping(times: tuple[str, str], names: tuple[str, ...], spans: Spans) -> Condition:
    """The rows whose first and last time meet a span that is listed for their values in the columns `names`."""
    lowered: dict[tuple[str, ...], list[tuple[int, int]]] = {}
    for key, found in spans.items():
        lowered.setdefault(_lower(key), []).extend(found)
    bounds = {key: np.array(found, np.int64).reshape(-1, 2).T for key, found in lowered.items()}

    def test(rows: pa.Table) -> Mask:
        keys = map(_lower, zip(*(rows[name].to_pylist() for name in names), strict=True))
        firsts, lasts = (times_of(rows, name) for name in times)
        return np.array(
            [
                key in bounds and ((bounds[key][0] <= last) & (first <= bounds[key][1])).any()
                for key, first, last in zip(keys, firsts, lasts, strict=True)
            ],
            bool,
        )

    return Condition((*dict.fromkeys(times), *names), test)


def _lower(values: Sequence[object]) -> tuple[str, ...]:
    return tuple(str(value).lower() for value in values)
