"""The values that a run's logs give to the positions that depend on them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from buslake.neutron.geometry.model import Floats
from buslake.neutron.records import Motor, MotorReading
from buslake.neutron.schemas.flatbuffer import Integers


class Motors:
    """Gives a reader the values that are known, and keeps the readings that it asked for."""

    def __init__(self, known: Iterable[MotorReading] = ()) -> None:
        self._known = {reading.motor: reading for reading in known}
        self.asked: dict[Motor, MotorReading] = {}

    def __call__(self, motor: Motor) -> float:
        reading = self.asked.setdefault(motor, self._known.get(motor) or MotorReading(motor))
        return math.nan if reading.value is None else reading.value


def reading_of(
    motor: Motor, times: Integers, values: Floats, start_ns: int, end_ns: int | None
) -> MotorReading:
    """A motor's reading, from its log in order of time.

    Until the run has an end that is the value at its start, whatever the statistic, or the pixels would be
    stored anew with every update.
    """
    first = max(int(np.searchsorted(times, start_ns, side="right")) - 1, 0)
    last = len(times) if end_ns is None else int(np.searchsorted(times, max(end_ns, start_ns + 1)))
    times, values = times[first:last], values[first:last]
    if not len(values):
        return MotorReading(motor)
    moves = bool((values != values[0]).any())
    value = values[0]
    if moves and end_ns is not None:
        value = {
            "first_value": values[0],
            "last_value": values[-1],
            "minimum": values.min(),
            "maximum": values.max(),
            "median": np.median(values),
            "mean": np.average(values, weights=np.diff(times.clip(start_ns), append=end_ns)),
        }[motor.statistic]
    return MotorReading(motor, float(value), moves, bool(times[0] > start_ns))


def is_wanting(reading: MotorReading) -> bool:
    """Whether the log's value at the run's start is unknown."""
    return reading.value is None or reading.is_late


def notes_on(readings: Sequence[MotorReading]) -> list[str]:
    notes = []
    for reading in sorted(readings, key=lambda reading: reading.value is not None):
        log = f"the log {reading.motor.source}"
        if reading.value is None:
            notes.append(f"{log} has no value, so what it moves is not placed")
        elif reading.moves:
            notes.append(f"{log} moves during the run, and positions are for {reading.value:g}")
        elif reading.is_late:
            notes.append(
                f"{log} has no value at the run's start, so positions are for its first, {reading.value:g}"
            )
    return list(dict.fromkeys(notes))
