"""Markers: a writer leaves one before it tries to commit, and removes it when its files are in place.

So they name every commit that may be unfinished. A marker is named for its transaction and for the first number
that the commit can get. It holds for the next `WINDOW` numbers, but only while their records are groups.
"""

from typing import Literal, NamedTuple

from buslake.lake.log.commits import CommitLog
from buslake.lake.log.groups import Needs, Record
from buslake.lake.log.keys import PENDING, marker_key, number_in

WINDOW = 64
NO_OFFER = b"-"
"""What a marker holds if its writer commits alone. To list an empty object would cost a request more."""

Standing = Record | Literal["open", "void", "unknown"]
"""The record that holds a commit; or that it may yet land, that it never will, or that a damaged record hides it."""


class Marker(NamedTuple):
    first: int
    id: str
    size: int = 0

    @property
    def key(self) -> str:
        return marker_key(self.first, self.id)

    def standing(self, log: CommitLog, head: int, needs: Needs | None = None) -> Standing:
        """What has become of the commit by record `head`. Without its `needs`, one that is void may pass for open."""
        for number in range(self.first, min(head + 1, self.first + WINDOW)):
            if (record := log.recall(number)) is None:
                return "unknown"
            if self.id in record.members:
                return record
            if not record.is_group or (needs and needs.clash(record.commit.changes)):
                return "void"
        return "open" if head + 1 < self.first + WINDOW else "void"


def list_markers(log: CommitLog) -> list[Marker]:
    """Oldest first."""
    found = [
        (Marker(number_in(entry.key), entry.key.partition(f"{PENDING}/")[2][11:], entry.size), entry.key)
        for entry in log.store.walk(PENDING)
    ]
    return sorted(marker for marker, key in found if marker.first and marker.key == key)
