"""The vendor's four functions for custom messages. A user's own has the same form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from buslake.can.derived.chunks import numbers, times
from buslake.can.inputs.rules import Geofence

EARTH_RADIUS_KM = 6371.0
HIGH_SPEED = 20
RESTART_GAP_US = 60 * 10**6


@dataclass(frozen=True)
class FunctionContext:
    """What a function knows beside its rows, which are one device's, in time order.

    A user's function gets a whole day. Those below get it in chunks, and must give the same however it is cut.
    """

    device: str
    geofences: Sequence[Geofence]
    previous: dict[str, Any]
    """The numbers of the last input row before these, with `t` in microseconds; empty at the very start."""


def resample(rows: pa.Table, context: FunctionContext) -> pa.Table:
    return rows


def combine_dtcs(rows: pa.Table, context: FunctionContext) -> pa.Table:
    """J1939 trouble codes of all senders in one table, with the sender and the whole SPN."""
    names = rows["Message"].combine_chunks()
    senders = [int(name[-2:], 16) if name[-4:-2] == "_S" else None for name in names.dictionary.to_pylist()]
    spn = numbers(rows, "DM01_SPN") + numbers(rows, "DM01_SPN_High")
    rows = rows.append_column("SA", pa.array(senders, pa.int64()).take(names.indices))
    return rows.append_column("DM01_SPN_Final", pa.array(spn, from_pandas=True))


def custom_geofences(rows: pa.Table, context: FunctionContext) -> pa.Table:
    """The id of the first circle that holds each position, or 0."""
    latitude, longitude = np.radians(numbers(rows, "Latitude")), np.radians(numbers(rows, "Longitude"))
    found = np.zeros(rows.num_rows, np.int64)
    for fence in reversed(context.geofences):
        centre, reach = np.radians(fence.latitude), fence.radius / EARTH_RADIUS_KM
        near = np.flatnonzero(np.abs(latitude - centre) <= reach * 1.001)
        north, east = latitude[near] - centre, longitude[near] - np.radians(fence.longitude)
        haversine = np.sin(north / 2) ** 2 + np.cos(latitude[near]) * np.cos(centre) * np.sin(east / 2) ** 2
        found[near[2 * np.arcsin(np.sqrt(haversine.clip(0, 1))) <= reach]] = fence.id
    return pa.table({"t": rows["t"], "GeofenceId": found})


def delta_distance(rows: pa.Table, context: FunctionContext) -> pa.Table:
    """The distance since the row before. A trip counter that starts again after a pause gives none."""
    before = context.previous.get("DistanceTrip")
    delta = np.diff(numbers(rows, "DistanceTrip"), prepend=np.nan if before is None else before)
    delta[(delta < 0) & (np.diff(times(rows), prepend=context.previous.get("t", 0)) > RESTART_GAP_US)] = (
        np.nan
    )
    speed = np.where(numbers(rows, "SpeedValid") == 1, numbers(rows, "Speed"), np.nan)
    columns = {
        "DeltaDistance": delta,
        "DeltaDistanceHighSpeed": np.where(speed > HIGH_SPEED, delta, np.nan),
        "DeltaDistanceLowSpeed": np.where(speed <= HIGH_SPEED, delta, np.nan),
    }
    arrays = {name: pa.array(values, from_pandas=True) for name, values in columns.items()}
    return pa.table({"t": rows["t"], **arrays}).filter(~np.isnan(delta))
