"""What a capture tells of itself: its status while it reads, and what it has committed."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

from buslake.lake.rejects import Reject
from buslake.neutron.capture.endings import Ending
from buslake.neutron.capture.update import CaptureCounts, Update
from buslake.neutron.kafka.resume import Gap
from buslake.neutron.runs import InstrumentRun

STATUS_EVERY_S = 1.0
_REJECTS_QUOTED = 10


class CaptureStatus(NamedTuple):
    events_per_s: float
    messages_read: int
    lag: int
    """Messages that the broker holds and the capture has not read."""
    run: InstrumentRun | None
    outage: str | None
    """Why the broker cannot be read at present, if it cannot."""


@dataclass
class CaptureOutcome:
    """What a capture has committed so far."""

    counts: CaptureCounts = field(default_factory=CaptureCounts)
    gaps: list[Gap] = field(default_factory=list)
    first_rejects: list[Reject] = field(default_factory=list)
    runs: dict[str, InstrumentRun] = field(default_factory=dict)
    resumed: bool = False
    messages_filled: int = 0
    """Those from behind the stream's positions."""
    rows_restored: int = 0
    files_merged: int = 0
    damage: list[str] = field(default_factory=list)
    ending: Ending | None = None

    def add(self, update: Update) -> None:
        self.counts.add(update.counts)
        quoted = update.rejects[: _REJECTS_QUOTED - len(self.first_rejects)]
        self.first_rejects += [reject._replace(payload=None) for reject in quoted]


class RateMeter:
    """Measures a capture once a second, and at its end."""

    def __init__(self, outcome: CaptureOutcome) -> None:
        self._outcome = outcome
        self._measured_at = time.monotonic()
        self._events = 0

    def measure(self, uncommitted: Update | None) -> tuple[float, int] | None:
        """Events per second since the last measurement, and all messages read. None if it is too soon."""
        now = time.monotonic()
        elapsed = now - self._measured_at
        if elapsed < STATUS_EVERY_S and not self._outcome.ending:
            return None
        counts = [self._outcome.counts, *([uncommitted.counts] if uncommitted else [])]
        events = sum(part.events for part in counts)
        rate = max(events - self._events, 0) / elapsed
        self._measured_at, self._events = now, events
        return rate, sum(part.messages for part in counts)
