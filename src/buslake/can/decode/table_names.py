"""Which table a message has. Messages of one name share one, unless a column would then hold two units."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from buslake.can.databases.model import Message
from buslake.can.identifiers import EXTENDED, identifier_text, pgn
from buslake.can.records import TableRecord
from buslake.lake.log.records import safe_name

_BRANCH_AND_SENDER = re.compile(r"(_([^_]+|_+)_M[0-9A-F]{2,})*(_S[0-9A-F]{2})?", re.IGNORECASE)
_MEGA = re.compile(r"M(Wh?|V|Ah?|Pa|Hz|J|Nm?|Ω|Ohm)")


class Claim(NamedTuple):
    """What a message brings to a table."""

    message: str
    identifier: int
    units: dict[str, str]
    """By column, in lower case."""
    by_pgn: bool = False
    is_partial: bool = False
    """Whether it has lines that could not be read, and so may fit a table that it has had to leave."""

    @classmethod
    def of(cls, message: Message) -> "Claim":
        units = {
            s.column.lower(): "bytes" if s.bits > 64 else s.unit for s in message.signals if not s.ignored
        }
        units |= {s.label_column.lower(): "" for s in message.signals if s.labels and not s.ignored}
        return cls(message.name, message.identifier, units, message.by_pgn, bool(message.unread_words))


class Place(NamedTuple):
    table: TableRecord
    tag: str
    """Sets apart the rows of each later identifier in a table, so that they can be replaced by themselves."""


def stems(table: str) -> Iterator[str]:
    """What a table's name may be without any multiplexor's branch and the sender, longest first."""
    stem = table
    while stem:
        if _BRANCH_AND_SENDER.fullmatch(table, len(stem)):
            yield stem
        stem = stem.rpartition("_")[0]


def is_later(name: str, other: str) -> bool:
    """Whether a message's table was named after another of its tables. Each gets a longer suffix or a higher number."""
    return (len(name), name.lower()) > (len(other), other.lower())


class BusTables:
    """The tables of one bus, by their names without the bus and in lower case."""

    def __init__(self, records: Iterable[TableRecord] = ()) -> None:
        self.records: dict[str, TableRecord] = {}
        self._by_message: defaultdict[str, list[str]] = defaultdict(list)
        for record in sorted(records, key=lambda record: (len(record.name), record.name)):
            self._add(record)

    def place(self, claim: Claim) -> Place:
        """Find a message's table, or give it one. It stays in a table that it has been in, while it fits."""
        namesakes = (self.records[key] for key in self._by_message[claim.message.lower()])
        fitting = [record for record in namesakes if not clashes(record, claim)]
        familiar = [record for record in fitting if _arrival(record, claim) is not None]
        record = (
            familiar[-claim.is_partial]
            if familiar
            else fitting[0]
            if fitting
            else self._add(self._new(claim))
        )
        if _arrival(record, claim) is None:
            record = replace(record, identifiers=[*record.identifiers, claim.identifier])
        if added := {
            c: unit for c, unit in claim.units.items() if c not in record.units or not record.units[c]
        }:
            record = replace(record, units=record.units | added)
        self.records[record.name.lower()] = record
        arrival = _arrival(record, claim)
        return Place(record, f"@{identifier_text(record.identifiers[arrival])}" if arrival else "")

    def holding(self, table: str) -> TableRecord | None:
        """The record of a table whose name may go on with a multiplexor's branch and a sender."""
        return next((self.records[key] for key in stems(table.lower()) if key in self.records), None)

    def _new(self, claim: Claim) -> TableRecord:
        plain = safe_name(claim.message)
        suffixed = f"{plain}_{identifier_text(claim.identifier)}"
        names = itertools.chain([plain, suffixed], (f"{suffixed}_{number}" for number in itertools.count(2)))
        return TableRecord(next(n for n in names if n.lower() not in self.records), claim.message, [], {})

    def _add(self, record: TableRecord) -> TableRecord:
        self.records[record.name.lower()] = record
        self._by_message[record.message.lower()].append(record.name.lower())
        return record


def clashes(record: TableRecord, claim: Claim) -> list[str]:
    """The columns that a table holds in another unit. A missing unit goes with any."""
    return [
        column
        for column, unit in claim.units.items()
        if unit and (held := record.units.get(column)) and held != unit and _spelling(held) != _spelling(unit)
    ]


def lost_columns(record: TableRecord, message: Message) -> list[str]:
    """The columns of a table that a message lacks because their lines cannot be read."""
    columns = {name.lower() for signal in message.signals for name in (signal.column, signal.label_column)}
    return sorted(message.unread_words.intersection(record.units) - columns)


def _spelling(unit: str) -> str:
    """A unit without blanks and letter case, except where milli would become mega."""
    text = "".join(unicodedata.normalize("NFKC", unit).split())
    return text if _MEGA.fullmatch(text) else text.casefold()


def _arrival(record: TableRecord, claim: Claim) -> int | None:
    """How many identifiers came to a table before that of a message, if it has come."""
    for index, known in enumerate(record.identifiers):
        if known == claim.identifier or (
            claim.by_pgn and known & EXTENDED and pgn(known) == pgn(claim.identifier)
        ):
            return index
    return None
