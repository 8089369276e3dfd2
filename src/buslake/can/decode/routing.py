"""Which tables a frame goes to, given the DBC files of its device."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple

import xxhash

from buslake.can.databases.model import Database, Message, Transport
from buslake.can.identifiers import (
    EXTENDED,
    LIN,
    WHOLE,
    bus_name,
    bus_of,
    identifier_of,
    identifier_text,
    pgn,
)
from buslake.lake.log.records import safe_name

_PREFIX = re.compile(r"(can|lin)(\d{1,2})(?![a-z0-9])", re.IGNORECASE)
_J1939_TRANSPORT_PGNS = (0xEC00, 0xEB00)
_PRIORITY_AND_FORMAT_BITS = 0x1FFF0000
_ANY_SENDER = 0xFE


def scope(database: Database) -> str:
    """The bus that a DBC applies to, such as CAN1, or CAN or LIN for every bus of that type."""
    if database.bus:
        return database.bus
    name = PurePosixPath(database.file).name
    if prefix := _PREFIX.match(name):
        return f"{prefix[1].upper()}{int(prefix[2])}"
    return "LIN" if name.lower() == "lin.dbc" or database.bus_type == "LIN" else "CAN"


@dataclass(frozen=True, eq=False)
class Destination:
    """Where the frames of one message from one sender go.

    Their table is `name`, any suffixes for multiplexing, then `sender`.
    """

    name: str
    sender: str
    message: Message
    dbc: str


class TransportConnection(NamedTuple):
    """The frames that pass between two nodes, and carry one transfer at a time."""

    transport: Transport
    key: int


class Route(NamedTuple):
    destinations: tuple[Destination, ...]
    connection: TransportConnection | None


class Match(NamedTuple):
    route: Route | None
    """None if the frame is not to be decoded."""
    digests: dict[str, str]
    """For each DBC that knows the frame, a digest of all that it does with it."""


class _MessageIndex:
    """Finds the message that one database has for an identifier."""

    def __init__(self, database: Database) -> None:
        self._by_identifier: dict[int, Message] = {}
        self._by_pgn_and_sender: dict[tuple[int, int], Message] = {}
        self._by_pgn: dict[int, Message] = {}
        for message in database.messages:
            self._by_identifier[message.identifier] = message
            if message.by_pgn:
                group = pgn(message.identifier)
                sender = message.identifier & 0xFF
                self._by_pgn_and_sender[group, sender] = message
                if sender == _ANY_SENDER or group not in self._by_pgn:
                    self._by_pgn[group] = message

    def find(self, identifier: int) -> Message | None:
        if identifier in self._by_identifier or not identifier & EXTENDED:
            return self._by_identifier.get(identifier)
        group = pgn(identifier)
        return self._by_pgn_and_sender.get((group, identifier & 0xFF)) or self._by_pgn.get(group)

    def is_j1939_segment(self, key: int) -> bool:
        """Tell whether this is a J1939 database and the frame belongs to that protocol's transport."""
        if not self._by_pgn or key & WHOLE or not key & EXTENDED:
            return False
        return pgn(identifier_of(key)) in _J1939_TRANSPORT_PGNS


class _Hit(NamedTuple):
    """What one database knows of a frame."""

    dbc: str
    is_j1939_segment: bool
    is_ignored: bool
    destination: Destination | None


class _Bus:
    """The databases of one bus, indexed, with a table name for each message."""

    def __init__(self, bus: int, databases: Sequence[Database]) -> None:
        scopes = (bus_name(bus), "LIN" if bus & LIN else "CAN")
        own = [database for database in databases if scope(database) in scopes]
        self._indexes = {database.name: _MessageIndex(database) for database in own}
        self._names: dict[Message, str] = {}
        namesakes: defaultdict[str, list[tuple[Database, Message]]] = defaultdict(list)
        for database in own:
            for message in database.messages:
                if not message.ignored:
                    namesakes[safe_name(message.name).lower()].append((database, message))
        for group in namesakes.values():
            self._name(bus_name(bus), group)

    def look_up(self, key: int) -> Iterator[_Hit]:
        """Yield a hit for each database that knows a frame."""
        for dbc, index in self._indexes.items():
            is_segment = index.is_j1939_segment(key)
            message = index.find(identifier_of(key))
            if message is None:
                if is_segment:
                    yield _Hit(dbc, is_segment, is_ignored=False, destination=None)
            elif message.ignored or all(signal.ignored for signal in message.signals):
                yield _Hit(dbc, is_segment, is_ignored=True, destination=None)
            else:
                sender = f"_S{key & 0xFF:02X}" if message.by_pgn else ""
                destination = Destination(self._names[message], sender, message, dbc)
                yield _Hit(dbc, is_segment, is_ignored=False, destination=destination)

    def _name(self, bus: str, group: list[tuple[Database, Message]]) -> None:
        """Name the tables of messages that share a name. They share a table only if their layouts are equal."""
        name = f"{bus}_{safe_name(group[0][1].name)}"
        if len(group) == 1 or len({message.layout for _, message in group}) == 1:
            self._names |= {message: name for _, message in group}
            return
        layouts: dict[int, str] = {}
        for database, message in group:
            self._names[message] = f"{name}_{identifier_text(message.identifier)}"
            if layouts.setdefault(message.identifier, message.layout) != message.layout:
                self._names[message] += f"_{safe_name(PurePosixPath(database.file).stem + database.part, 40)}"


class Router:
    """Matches frames to the messages of some databases, and remembers each match. Threads may share it."""

    def __init__(self, databases: Sequence[Database], null_out_of_range: bool) -> None:
        self.databases = databases
        self.null_out_of_range = null_out_of_range
        self._buses: dict[int, _Bus] = {}
        self._destinations: dict[tuple[str, str], Destination] = {}
        self._matches: dict[int, Match] = {}
        self._lock = threading.Lock()

    def match(self, key: int) -> Match:
        if key not in self._matches:
            with self._lock:
                self._matches[key] = self._match(key)
        return self._matches[key]

    def digests(self, keys: Iterable[int]) -> dict[str, str]:
        """For each DBC that knows any of these frames, a digest that changes when their rows would."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for key in keys:
            for name, digest in self.match(key).digests.items():
                found[name].append(digest)
        return {name: xxhash.xxh3_64_hexdigest("".join(digests).encode()) for name, digests in found.items()}

    def _match(self, key: int) -> Match:
        bus = bus_of(key)
        if bus not in self._buses:
            self._buses[bus] = _Bus(bus, self.databases)
        hits = list(self._buses[bus].look_up(key))
        return Match(self._route(key, hits), {hit.dbc: self._digest(key, hit) for hit in hits})

    def _route(self, key: int, hits: list[_Hit]) -> Route | None:
        is_reassembled = bool(key & WHOLE)
        destinations = []
        connection = None
        for hit in hits:
            if hit.is_j1939_segment:  # its bus, receiver and sender make the connection
                connection = TransportConnection("J1939", key & ~_PRIORITY_AND_FORMAT_BITS)
            if hit.destination is None:
                continue
            message = hit.destination.message
            if message.transport and not is_reassembled:
                connection = connection or TransportConnection(message.transport, key)
            elif message.transport or message.by_pgn or not is_reassembled:
                # All frames of one table get the same object, so that they are written together.
                table = (hit.destination.name, hit.destination.sender)
                destinations.append(self._destinations.setdefault(table, hit.destination))
        if not destinations and not connection:
            return None
        return Route(tuple(dict.fromkeys(destinations)), connection)

    def _digest(self, key: int, hit: _Hit) -> str:
        """Digest what a database does with a frame. It is stored, so the text must keep its form."""
        text = str(key)
        if hit.is_j1939_segment:
            text += "transport"
        if hit.is_ignored:
            text += "ignored"
        if destination := hit.destination:
            nulls = self.null_out_of_range or destination.message.marks_absence_by_range
            text += f"{destination.name}{destination.sender}{nulls}{destination.message.layout}"
        return xxhash.xxh3_64_hexdigest(text.encode())
