"""The stored days of a device's derived tables. A day whose record is deleted is derived again by the next run."""

from collections import defaultdict
from typing import NamedTuple

import msgspec

from buslake.can.records import DAYS, DERIVED_FROM, EVENTS, TRIPS, trips_owner
from buslake.lake.log.snapshot import Section, Snapshot
from buslake.lake.transaction import Transaction


class _Record(msgspec.Struct):
    """The fields of any table's day record that matter here."""

    inputs: str
    through: int | None = None
    owner: str = ""


class DerivedDay(NamedTuple):
    device: str
    table: str
    day: int
    last_day: int
    """Later than `day` if a trip that starts then lasts over midnight."""
    owner: str
    section: Section[_Record]

    def delete_record(self, transaction: Transaction) -> None:
        transaction.delete(self.section, str(self.day))
        transaction.delete(DERIVED_FROM, self.device)


def sections_by_device(snapshot: Snapshot) -> dict[str, list[str]]:
    """The names of each device's day sections: events/<device>, trips/<device> and custom/<device>/<name>."""
    names = defaultdict(list)
    for name in snapshot.names(DAYS):
        names[name.split("/")[1]].append(name)
    return names


def derived_days(snapshot: Snapshot, names: list[str]) -> list[DerivedDay]:
    """Every day that is recorded in some of those sections."""
    found = []
    for name in names:
        kind, _, rest = name.partition("/")
        device = rest.partition("/")[0]
        table = {"events": EVENTS, "trips": TRIPS}.get(kind, rest)
        section = Section(DAYS + name, _Record)
        for key, record in snapshot.items(section).items():
            day = int(key)
            owner = trips_owner(device, day) if table == TRIPS else f"{name}/{day}/{record.inputs}"
            found.append(
                DerivedDay(device, table, day, record.through or day, record.owner or owner, section)
            )
    return found
