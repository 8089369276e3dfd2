"""When a capture ends: on request, after a fault, or as its settings say."""

import threading
import time
from typing import NamedTuple

from buslake.neutron.kafka.cluster import RESUME_REMEDY, Partition
from buslake.neutron.kafka.reader import StreamReader
from buslake.neutron.settings import CaptureSettings


class Ending(NamedTuple):
    """Why a capture ended."""

    reason: str
    failed: bool = False
    """Whether a fault ended it, with the stream not read as far as was asked."""


CAUGHT_UP = Ending("caught up")


class EndConditions:
    """The duration counts from when this is made."""

    def __init__(self, settings: CaptureSettings, stop: threading.Event) -> None:
        self._settings = settings
        self._stop = stop
        self._began = time.monotonic()
        self._first_ends: dict[Partition, int] | None = None

    @property
    def time_is_up(self) -> bool:
        duration = self._settings.duration
        return bool(duration and time.monotonic() - self._began >= duration)

    def forget_ends(self) -> None:
        """The stream has new topics, and has to catch up with those too."""
        self._first_ends = None

    def reason(self, reader: StreamReader) -> Ending | None:
        """The ending that is called for now, if any."""
        settings = self._settings
        if self._stop.is_set():
            return Ending("stopped on request")
        if reader.unreadable:
            return Ending(reader.unreadable, failed=True)
        if reader.outage:
            if self.time_is_up or reader.outage_s > settings.broker_timeout:
                return Ending(reader.outage + RESUME_REMEDY, failed=True)
            return None
        if self.time_is_up:
            return Ending(f"{settings.duration:g} s have passed")
        if (settings.until_caught_up or not settings.update_every) and self._caught_up(reader):
            return CAUGHT_UP
        return None

    def _caught_up(self, reader: StreamReader) -> bool:
        """Whether the partitions were read to their ends as first seen. A busy stream's ends keep moving."""
        if not reader.ends_ns:
            return False
        self._first_ends = self._first_ends or reader.ends
        return reader.reached(self._first_ends)
