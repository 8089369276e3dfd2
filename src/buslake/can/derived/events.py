"""Events: a signal crossing two thresholds, with its state carried from day to day."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from buslake.can.days import DAY_US, write_by_day
from buslake.can.derived.series import TIME, DeviceTables, numbers, stack, sweep_with_state, times
from buslake.can.inputs.rules import Event, Events, General
from buslake.can.records import EVENTS, adopted_events_owner
from buslake.lake.transaction import Transaction

POSITION_AGE_US = 10 * 10**6
"""An event gets the latest position that is at most this old, or one raster old if that is more."""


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

    def inputs(day: int) -> object:
        signals = [(m, tables.sampled_content(m, day, e.raster)) for _, e, m, days in watched if day in days]
        return rules, signals, [tables.sampled_content(message, day, age)[:2] for message in positions]

    def compute(day: int, state: bytes, owner: str) -> bytes:
        nonlocal written
        levels = msgspec.json.decode(state or b"{}", type=dict[str, int])
        names = {event.event_name for _, event, _, days in watched if day in days}
        transaction.drop([adopted_events_owner(tables.device, day, name) for name in names], [EVENTS])
        found, ages = [], []
        for index, event, message, days in watched:
            if day in days:
                rows = tables.sampled(message, day, event.raster, event.trigger_signals)
                for edges in _crossings(tables.device, event, message, rows, levels, f"{index}/{message}"):
                    found.append(edges)
                    ages += [np.full(edges.num_rows, max(POSITION_AGE_US, event.raster))]
        if found:
            rows = _locate(
                pa.concat_tables(found), np.concatenate(ages), tables, day, positions, rules.general
            )
            write_by_day(transaction, EVENTS, tables.device, stack([rows]), owner)
            written += rows.num_rows
        return msgspec.json.encode(levels, order="sorted")

    days = {day for *_, found in watched for day in found}
    sweep_with_state(transaction, f"events/{tables.device}", EVENTS, days, inputs, compute)
    return written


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
        seconds = pc.strftime(pa.array(stamps // 10**6, pa.timestamp("s")), "%Y%m%dT%H%M%S")
        yield pa.table(
            {
                "t": pa.array(stamps, TIME),
                "EventName": pa.repeat(event.event_name, len(edges)),
                "DeviceID": pa.repeat(device, len(edges)),
                "EventId": pc.binary_join_element_wise(event.event_name, device, seconds, "_"),
                "Message": pa.repeat(message, len(edges)),
                "Signal": pa.repeat(signal, len(edges)),
                "EventType": pc.if_else(starts, "Start", "Stop"),
                "EventValue": starts.astype(np.int64),
                "SignalValue": values[edges],
            }
        )


def _locate(
    rows: pa.Table,
    ages: NDArray[np.int64],
    tables: DeviceTables,
    day: int,
    messages: list[str],
    general: General,
) -> pa.Table:
    """Add each event's position, from the first message that has one. An event without one is kept."""
    stamps = times(rows)
    columns = [general.signal_latitude, general.signal_longitude]
    position = np.full((2, rows.num_rows), np.nan)
    for message in reversed(messages):
        before = tables.read(message, day - 1, columns, since=day * DAY_US - int(ages.max()))
        fixes = stack([before, tables.read(message, day, columns)])
        coordinates = np.array([numbers(fixes, column) for column in columns])
        good = ~np.isnan(coordinates).any(axis=0)
        if good.any():
            fix_times = times(fixes)[good]
            latest = np.searchsorted(fix_times, stamps, "right") - 1
            fresh = (latest >= 0) & (stamps - fix_times[latest] <= ages)
            position[:, fresh] = coordinates[:, good][:, latest[fresh]]
    rows = rows.append_column("Latitude", pa.array(position[0], from_pandas=True))
    return rows.append_column("Longitude", pa.array(position[1], from_pandas=True))
