"""Replacing the custom messages, events and trips that the vendor's tool computed by our own."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from buslake.can.records import is_adopted
from buslake.lake.parquet.selection import Condition, Mask, Period, Rows, times_of
from buslake.lake.transaction import Transaction

Spans = Mapping[tuple[str, ...], Sequence[tuple[int, int]]]
"""First and last times, by the values of some columns."""

TRIP_TIMES = ("TripStart", "TripEnd")
FIGURE = ("DeviceID", "Message", "Signal", "Aggregation")
"""The columns that tell the rows of one trip apart."""


class _Adopted:
    def __contains__(self, owner: object) -> bool:
        return is_adopted(str(owner))


def supersede(transaction: Transaction, table: str, first_us: int, last_us: int) -> None:
    """Remove the vendor's rows whose `t` lies between two times, both included."""
    transaction.drop_rows(table, Rows(_Adopted(), period=Period("t", first_us, last_us)))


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
