"""When each message is due: on the trial's own timeline, and then on the clock."""

import math

STALL_S = 0.1
"""Lateness up to this is made up. Any more moves the schedule, since making it up would be a flood."""
_JITTER_S = 5.0
_RATE_SLACK_S = 0.002


class Timeline:
    """Turns recorded times, which may step back, into seconds from the start, which never do.

    A small step back is jitter: that message goes at once and delays nothing. A large one starts a
    side clock, so that an older stretch is paced too and a stray old line causes no wait on return.
    """

    def __init__(self, speed: float = 1, max_gap_s: float = math.inf) -> None:
        self._speed, self._max_gap_s = speed, max_gap_s
        self._clocks: list[tuple[int, float]] = []  # the main one and a side one: a time and when it was due
        self._due_s = 0.0

    def due_s(self, time_us: int | None) -> float:
        if time_us is None:
            return self._due_s
        for index, (latest_us, latest_due_s) in enumerate(self._clocks):
            gap_s = (time_us - latest_us) / 1e6
            if gap_s >= 0:
                self._due_s = max(self._due_s, latest_due_s + min(gap_s / self._speed, self._max_gap_s))
                self._clocks[index:] = [(time_us, self._due_s)]
            if gap_s >= -_JITTER_S:
                return self._due_s
        self._clocks[1:] = [(time_us, self._due_s)]
        return self._due_s


class Pacer:
    """Deadlines are absolute, so the cost of publishing does not add up as it would with sleeps."""

    def __init__(self, paced: bool, rate: float | None) -> None:
        self._paced = paced
        self._interval_s = 1 / rate if rate else 0.0
        self._origin: float | None = None
        self._allowed = -math.inf

    def deadline(self, due_s: float, now: float) -> float:
        if self._origin is None:
            self._origin = now - due_s
        return max(self._origin + due_s, self._allowed)

    def sent(self, due_s: float, now: float) -> float:
        """Note that a message has left, and return by how much that moved the schedule."""
        self._allowed = max(self._allowed, now - _RATE_SLACK_S) + self._interval_s
        if not self._paced or self._origin is None or (late_s := now - self._origin - due_s) <= STALL_S:
            return 0
        self._origin += late_s
        return late_s
