"""Events: a signal crossing two thresholds, with its state carried from day to day."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from buslake.can.days import DAY_US, write_by_day
from buslake.can.derived import chunks
from buslake.can.derived.chunks import TIME, Stream, gathered, numbers, side_by_side, stack, times
from buslake.can.derived.series import DeviceTables, sweep_with_state
from buslake.can.inputs.rules import Event, Events, General
from buslake.can.records import ADOPTION, EVENTS, KIND, adopted_events_owner
from buslake.can.vendor_rows import PAUSE_US, overlapping
from buslake.lake.log.records import files_of
from buslake.lake.parquet.selection import Rows
from buslake.lake.transaction import Transaction

POSITION_AGE_US = 10 * 10**6
"""An event gets the latest position that is at most this old, or one raster old if that is more."""
_AGE = "age"
"""The column that holds that limit until the event is located."""
_HELD_BYTES = 2 << 20


def compute_events(transaction: Transaction, tables: DeviceTables, rules: Events) -> int:
    """Bring one device's events up to date, and return how many were written."""
    watched = [
        (index, event, message, tables.days(message, event.raster))
        for index, event in enumerate(rules.events)
        for message in dict.fromkeys(name for names in event.sets(tables.messages) for name in names)
    ]
    positions = rules.general.messages_gps if rules.general.include_gps_data else []
    age = max([POSITION_AGE_US, *(event.raster for event in rules.events)])
    written = 0
    superseded: set[str] = set()
    examined: defaultdict[tuple[str, ...], list[tuple[int, int]]] = defaultdict(list)

    @cache
    def stored_owners() -> set[str]:
        files = transaction.snapshot.items(files_of(EVENTS)) if transaction.get(ADOPTION, KIND) else {}
        return {owner for file in files.values() for owner, _ in file.parts}

    def inputs(day: int) -> object:
        signals = [(m, tables.sampled_content(m, day, e.raster)) for _, e, m, days in watched if day in days]
        return rules, signals, [tables.sampled_content(message, day, age)[:2] for message in positions]

    def compute(day: int, state: bytes, owner: str) -> bytes:
        nonlocal written
        levels = msgspec.json.decode(state or b"{}", type=dict[str, int])
        streams = []
        for index, event, message, days in watched:
            if day in days:
                if (theirs := adopted_events_owner(tables.device, day, event.event_name)) in stored_owners():
                    superseded.add(theirs)
                    for signal, spans in _times_with_values(tables, day, event, message):
                        examined[event.event_name, message, signal] += spans
                found = gathered(
                    _events(tables, day, event, message, levels, f"{index}/{message}"), _HELD_BYTES
                )
                if (
                    first := next(found, None)
                ) is not None:  # most often that is all, and its source is closed
                    streams.append(chain([first], found))
        tracks = [_Track(tables, message, day, age, rules.general) for message in positions]
        located = (_locate(stack(rows), tracks) for rows in side_by_side(streams))
        for rows in gathered(located, chunks.WRITTEN_BYTES):
            write_by_day(transaction, EVENTS, tables.device, rows, owner)
            written += rows.num_rows
        return msgspec.json.encode(levels, order="sorted")

    days = {day for *_, found in watched for day in found}
    sweep_with_state(transaction, f"events/{tables.device}", EVENTS, days, inputs, compute)
    if superseded:  # the vendor's events stay where we had no values to find our own in
        is_examined = overlapping(("t", "t"), ("EventName", "Message", "Signal"), examined)
        transaction.drop_rows(EVENTS, Rows(superseded, conditions=(is_examined,)))
    return written


def _times_with_values(
    tables: DeviceTables, day: int, event: Event, message: str
) -> Iterator[tuple[str, list[tuple[int, int]]]]:
    """The spans in which each trigger signal has values, widened by what a raster or rounding may shift."""
    margin = event.raster + 1
    for rows in tables.sampled(message, day, event.raster, event.trigger_signals):
        for signal in event.trigger_signals:
            if (stamps := times(rows)[~np.isnan(numbers(rows, signal))]).size:
                breaks = np.flatnonzero(np.diff(stamps) > max(PAUSE_US, 2 * margin))
                firsts, lasts = stamps[np.append(0, breaks + 1)], stamps[np.append(breaks, -1)]
                yield signal, list(zip((firsts - margin).tolist(), (lasts + margin).tolist(), strict=True))


def _events(
    tables: DeviceTables, day: int, event: Event, message: str, levels: dict[str, int], key: str
) -> Stream:
    for rows in tables.sampled(message, day, event.raster, event.trigger_signals):
        if found := list(_crossings(tables.device, event, message, rows, levels, key)):
            yield stack(found)


def _crossings(
    device: str, event: Event, message: str, rows: pa.Table, levels: dict[str, int], key: str
) -> Iterator[pa.Table]:
    """Yield the events of each trigger signal. `levels` holds 1 for high and -1 for low, and is updated."""
    for signal in dict.fromkeys(event.trigger_signals):
        values = numbers(rows, signal)
        high = values == event.upper_threshold if event.exact_match else values >= event.upper_threshold
        low = values == event.lower_threshold if event.exact_match else values <= event.lower_threshold
        level = high.view(np.int8) - (low & ~high).view(np.int8)
        changes = np.flatnonzero(np.diff(level, prepend=np.int8(0)))
        decisive = changes[level[changes] != 0]
        if not decisive.size:
            continue
        steps = np.diff(level[decisive], prepend=levels.get(f"{key}/{signal}", level[decisive[0]]))
        levels[f"{key}/{signal}"] = int(level[decisive[-1]])
        if not (edges := decisive[steps != 0]).size:
            continue
        stamps = times(rows)[edges]
        starts = (level[edges] > 0) == event.rising_as_start
        yield pa.table(
            {
                "t": pa.array(stamps, TIME),
                "EventName": pa.repeat(event.event_name, len(edges)),
                "DeviceID": pa.repeat(device, len(edges)),
                "EventId": pc.binary_join_element_wise(event.event_name, device, _compact(stamps), "_"),
                "Message": pa.repeat(message, len(edges)),
                "Signal": pa.repeat(signal, len(edges)),
                "EventType": pc.if_else(starts, "Start", "Stop"),
                "EventValue": starts.astype(np.int64),
                "SignalValue": values[edges],
                _AGE: np.full(len(edges), max(POSITION_AGE_US, event.raster)),
            }
        )


def _compact(stamps: NDArray[np.int64]) -> pa.Array:
    """Times to the second, as in 20240501T120000. Arrow's `strftime` takes several times as long."""
    texts = pa.array(stamps // 10**6, pa.timestamp("s")).cast(pa.string())
    for old, new in (("-", ""), (":", ""), (" ", "T")):
        texts = pc.replace_substring(texts, old, new)
    return texts


class _Track:
    """The positions in one message, for times that never go back."""

    def __init__(self, tables: DeviceTables, message: str, day: int, age: int, general: General) -> None:
        self._columns = [general.signal_latitude, general.signal_longitude]
        self._stream = tables.read(message, [day - 1, day], self._columns, since=day * DAY_US - age)
        self._times = np.empty(0, np.int64)
        self._coordinates = np.empty((2, 0))

    def at(self, stamps: NDArray[np.int64], ages: NDArray[np.int64]) -> NDArray[np.float64]:
        """The latest position at each of these times, or NaN if it is too old."""
        position = np.full((2, len(stamps)), np.nan)
        while True:
            if self._times.size:
                latest = np.searchsorted(self._times, stamps, "right") - 1
                fresh = (latest >= 0) & (stamps - self._times[latest] <= ages)
                position[:, fresh] = self._coordinates[:, latest[fresh]]
                if self._times[-1] >= stamps[-1]:
                    return position
            if (fixes := next(self._stream, None)) is None:
                return position
            coordinates = np.array([numbers(fixes, column) for column in self._columns])
            good = ~np.isnan(coordinates).any(axis=0)
            self._times = np.append(self._times[-1:], times(fixes)[good])
            self._coordinates = np.hstack([self._coordinates[:, -1:], coordinates[:, good]])


def _locate(rows: pa.Table, tracks: list[_Track]) -> pa.Table:
    """Add each event's position, from the first message that has one. An event without one is kept."""
    position = np.full((2, rows.num_rows), np.nan)
    for track in tracks:
        position = np.where(np.isnan(position), track.at(times(rows), np.asarray(rows[_AGE])), position)
    rows = rows.drop_columns(_AGE).append_column("Latitude", pa.array(position[0], from_pandas=True))
    return rows.append_column("Longitude", pa.array(position[1], from_pandas=True))
