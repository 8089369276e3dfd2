"""Which tables a frame goes to, given the DBC files of its device."""

import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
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


def scope(database: Database) -> str:
    """The bus that a DBC applies to, such as CAN1, or CAN or LIN for every bus of that type."""
    name = PurePosixPath(database.name).name
    if prefix := _PREFIX.match(name):
        return f"{prefix[1].upper()}{int(prefix[2])}"
    return "LIN" if name.lower() == "lin.dbc" or database.bus_type == "LIN" else "CAN"


@dataclass(frozen=True, eq=False)
class Destination:
    """The frames of one message from one sender. Multiplexing adds suffixes between `name` and `sender`."""

    name: str
    sender: str
    message: Message
    dbc: str


class TransportConnection(NamedTuple):
    """Frames that carry one transfer at a time."""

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


class _Bus:
    """The DBCs of one bus, indexed, with a table name for each message."""

    def __init__(self, bus: int, databases: Sequence[Database]) -> None:
        kinds = (bus_name(bus), "LIN" if bus & LIN else "CAN")
        self.indexes: dict[str, dict[object, Message]] = {}
        self.names: dict[Message, str] = {}
        self.j1939: set[str] = set()
        namesakes: defaultdict[str, list[tuple[Database, Message]]] = defaultdict(list)
        for database in (database for database in databases if scope(database) in kinds):
            index = self.indexes[database.name] = {}
            for message in database.messages:
                index[message.identifier] = message
                if message.by_pgn:
                    self.j1939.add(database.name)
                    index[pgn(message.identifier), message.identifier & 0xFF] = message
                    # Source 0xFE is how a DBC writes "any sender", so it beats one for a given sender.
                    if message.identifier & 0xFF == 0xFE or (pgn(message.identifier),) not in index:
                        index[(pgn(message.identifier),)] = message
                if not message.ignored:
                    namesakes[safe_name(message.name).lower()].append((database, message))
        for group in namesakes.values():
            self._name(bus_name(bus), group)

    def _name(self, bus: str, group: list[tuple[Database, Message]]) -> None:
        name = f"{bus}_{safe_name(group[0][1].name)}"
        if len(group) == 1 or len({message.layout for _, message in group}) == 1:
            self.names |= {message: name for _, message in group}
            return
        layouts: dict[int, str] = {}
        for database, message in group:
            self.names[message] = f"{name}_{identifier_text(message.identifier)}"
            if layouts.setdefault(message.identifier, message.layout) != message.layout:
                self.names[message] += f"_{safe_name(PurePosixPath(database.name).stem, 40)}"


class Router:
    """Safe to share between threads."""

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
        if bus_of(key) not in self._buses:
            self._buses[bus_of(key)] = _Bus(bus_of(key), self.databases)
        bus, identifier = self._buses[bus_of(key)], identifier_of(key)
        group = pgn(identifier) if identifier & EXTENDED else None
        destinations: dict[Destination, None] = {}
        connection = None
        digests = {}
        for name, index in bus.indexes.items():
            digest = ""
            if name in bus.j1939 and group in _J1939_TRANSPORT_PGNS and not key & WHOLE:
                connection = TransportConnection("J1939", key & ~0x1FFF0000)  # by bus, destination and source
                digest = "transport"
            message = index.get(identifier) or index.get((group, identifier & 0xFF)) or index.get((group,))
            if message and (message.ignored or all(signal.ignored for signal in message.signals)):
                digest += "ignored"
            elif message:
                sender = f"_S{identifier & 0xFF:02X}" if message.by_pgn else ""
                nulls = self.null_out_of_range or message.marks_absence_by_range
                digest += f"{bus.names[message]}{sender}{nulls}{message.layout}"
                if message.transport and not key & WHOLE:
                    connection = connection or TransportConnection(message.transport, key)
                elif message.transport or message.by_pgn or not key & WHOLE:
                    destination = Destination(bus.names[message], sender, message, name)
                    destinations[self._destinations.setdefault((destination.name, sender), destination)] = (
                        None
                    )
            if digest:
                digests[name] = xxhash.xxh3_64_hexdigest(f"{key}{digest}".encode())
        return Match(Route(tuple(destinations), connection) if destinations or connection else None, digests)
