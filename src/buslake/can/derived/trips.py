"""Trip summaries. A trip belongs to the day on which it starts, however long it lasts."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter
from typing import cast

import msgspec
import numpy as np
import pyarrow as pa

from buslake.can.days import DAY_US, day_folder, day_number
from buslake.can.derived.aggregates import Spool, aggregate
from buslake.can.derived.chunks import TIME, Stream, numbers, times
from buslake.can.derived.series import DeviceTables, digest, sweep_days
from buslake.can.inputs.rules import Aggregation, Details, TripLimits, Trips
from buslake.can.records import ADOPTION, KIND, TRIPS, trips_owner
from buslake.can.vendor_rows import FIGURE, TRIP_TIMES, overlapping
from buslake.lake.log.snapshot import Section
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.parquet.selection import Rows
from buslake.lake.transaction import Transaction

_SCHEMA = pa.schema(
    dict.fromkeys(("DeviceID", "Message", "Signal", "Aggregation"), pa.string())
    | {"SignalValue": pa.float64(), "SignalCount": pa.int64(), "Duration": pa.float64()}
    | {"TripStart": TIME, "TripEnd": TIME, "TripID": pa.string(), "Cluster": pa.string()}
)
_PERIODS = Section("can/trip-periods", list[tuple[int, int]])
"""By device, every range of days that was asked for. They are kept right when late logs arrive."""


class _TripDay(msgspec.Struct, frozen=True):
    inputs: str
    through: int
    """The day on which its last trip ends."""
    owner: str = ""
    """That of its rows. Format 1 has none, and used `trips_owner`, which the vendor's rows have."""


def period(rules: Trips) -> tuple[int, int]:
    """The first and last day that the control file asks for now."""
    dates = rules.config.date
    if dates.mode == "previous_day":
        yesterday = day_number(datetime.now(UTC).date()) - 1
        return yesterday, yesterday
    return day_number(dates.start_date), day_number(dates.end_date)


def compute_trips(transaction: Transaction, tables: DeviceTables, rules: Trips) -> int:
    """Bring one device's summaries up to date, and return how many trips were written."""
    device = tables.device
    limits = rules.config.trip
    if not (clusters := rules.clusters_of(device)):
        return 0
    earlier = transaction.get(_PERIODS, device) or []
    if (periods := _merge([*earlier, period(rules)])) != earlier:
        transaction.put(_PERIODS, device, periods)
    trip_messages = sorted({details.trip_identifier.message for details in clusters.values()})
    messages = sorted(
        {*trip_messages, *(m.message for details in clusters.values() for m in details.aggregations)}
    )

    def inputs(day: int, through: int) -> str:
        contents = [tables.content(message, d) for message in messages for d in range(day, through + 1)]
        edges = [
            _around(tables, trip_message, day, through, _gap_us(limits)) for trip_message in trip_messages
        ]
        return digest(limits, clusters, contents, edges, transaction.get(ADOPTION, KIND))

    days = {
        day
        for trip_message in trip_messages
        for day in tables.files(trip_message)
        if any(a <= day <= b for a, b in periods)
    }
    written = 0
    superseded: set[str] = set()
    figures: defaultdict[tuple[str, ...], list[tuple[int, int]]] = defaultdict(list)

    def update(day: int, record: _TripDay | None) -> _TripDay:
        nonlocal written
        if record and record.inputs == inputs(day, record.through):
            return record
        rows: list[dict[str, object]] = []
        through = day
        for cluster, details in clusters.items():
            trips = _trips(tables, details.trip_identifier.message, day, limits)
            through = max([through, *(end // DAY_US for _, end in trips)])
            trips = [
                (start, end) for start, end in trips if end - start >= round(limits.trip_min_length_min * 6e7)
            ]
            rows += (
                {"DeviceID": device, "Cluster": cluster} | row for row in _summaries(tables, details, trips)
            )
            written += len(trips)
        owner = f"{trips_owner(device, day)}/derived"
        transaction.drop([record.owner or trips_owner(device, day) if record else owner], [TRIPS])
        if transaction.get(ADOPTION, KIND):  # the vendor cuts trips at midnight, by its host's clock
            superseded.update(trips_owner(device, near) for near in range(day - 1, through + 2))
            for row in rows:
                span = cast(tuple[int, int], itemgetter(*TRIP_TIMES)(row))
                figures[itemgetter(*FIGURE)(row)].append(span)
        table = pa.Table.from_pylist(rows, _SCHEMA).sort_by("TripStart")
        transaction.write(TRIPS, f"{day_folder(day)}/{device}", table, owner, Encoding(tuple(_SCHEMA.names)))
        return _TripDay(inputs(day, through), through, owner)

    sweep_days(transaction, f"trips/{device}", _TripDay, days, update)
    if figures:
        transaction.drop_rows(TRIPS, Rows(superseded, conditions=(overlapping(TRIP_TIMES, FIGURE, figures),)))
    return written


def _merge(periods: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(periods):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], last))
        else:
            merged.append((first, last))
    return merged


def _gap_us(limits: TripLimits) -> int:
    return round(limits.trip_gap_min * 6e7)


def _around(
    tables: DeviceTables, trip_message: str, day: int, through: int, gap: int
) -> tuple[int | None, int | None]:
    """Find a message's last time before a range of days and its first after, if a trip could reach them."""
    days = list(tables.files(trip_message))
    before, after = bisect_left(days, day), bisect_left(days, through + 1)
    last = tables.span(trip_message, days[before - 1])[1] if before else None
    first = tables.span(trip_message, days[after])[0] if after < len(days) else None
    return (
        last if last is not None and last >= day * DAY_US - gap else None,
        first if first is not None and first <= (through + 1) * DAY_US + gap else None,
    )


def _trips(tables: DeviceTables, trip_message: str, day: int, limits: TripLimits) -> list[tuple[int, int]]:
    """The first and last time of each trip that starts on a day."""
    gap = _gap_us(limits)

    def stretches(of_day: int) -> list[tuple[int, int]]:
        found: list[tuple[int, int]] = []
        for stamps in map(times, filter(len, tables.read(trip_message, [of_day], []))):
            breaks = np.flatnonzero(np.diff(stamps) > gap)
            starts, ends = stamps[np.append(0, breaks + 1)].tolist(), stamps[np.append(breaks, -1)].tolist()
            if found and starts[0] - found[-1][1] <= gap:
                starts[0] = found.pop()[0]
            found += zip(starts, ends, strict=True)
        return found

    if day not in tables.files(trip_message):
        return []
    trips = stretches(day)
    last, following = _around(tables, trip_message, day, day, gap)
    if last is not None and trips[0][0] - last <= gap:
        del trips[0]
    while trips and following is not None and following - trips[-1][1] <= gap:
        day = following // DAY_US
        more = stretches(day)
        trips[-1] = (trips[-1][0], more[0][1])
        following = _around(tables, trip_message, day, day, gap)[1] if len(more) == 1 else None
    return trips


def _summaries(
    tables: DeviceTables, details: Details, trips: list[tuple[int, int]]
) -> Iterator[dict[str, object]]:
    if not trips:
        return
    for measure in details.aggregations:
        days = range(trips[0][0] // DAY_US, trips[-1][1] // DAY_US + 1)
        stream = tables.read(measure.message, days, measure.signal)
        for (start, end), shares in groupby(_by_trip(stream, trips), itemgetter(0)):
            began = datetime(1970, 1, 1) + timedelta(microseconds=start)
            trip = {"TripStart": start, "TripEnd": end, "TripID": f"{tables.device}_{began:%Y%m%dT%H%M%S.%f}"}
            found = _measures((rows for _, rows in shares), measure.signal, measure.aggregation)
            yield from ({"Message": measure.message} | row | trip for row in found)


def _by_trip(stream: Stream, trips: list[tuple[int, int]]) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    for rows in stream:
        bounds = np.searchsorted(times(rows), np.add(trips, [0, 1])).tolist()
        yield from ((trip, rows[a:b]) for trip, (a, b) in zip(trips, bounds, strict=True) if a < b)


def _measures(
    stream: Stream, signals: list[str], aggregations: list[Aggregation]
) -> Iterator[dict[str, object]]:
    """Aggregate the rows of one trip."""
    with ExitStack() as spools:
        values = {signal: spools.enter_context(closing(Spool())) for signal in signals}
        spans = []
        for rows in stream:
            spans.append((rows["t"][0].value, rows["t"][-1].value))
            for signal in values.keys() & rows.column_names:
                values[signal].append(numbers(rows, signal))
        for signal in (signal for signal in signals if values[signal].count):
            present = sum(map(len, values[signal].present()))
            for aggregation in aggregations:
                value = aggregate(aggregation, values[signal], present)
                yield {
                    "Signal": signal,
                    "Aggregation": aggregation,
                    "SignalValue": None if np.isnan(value) else value,
                    "SignalCount": present,
                    "Duration": (spans[-1][1] - spans[0][0]) / 1e6,
                }
