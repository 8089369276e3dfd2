"""Giving each message of a run its table, in keeping with the tables that the lake has."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations

from buslake.can.columns import GROUP_TABLES
from buslake.can.databases.model import Database, Message
from buslake.can.decode.routing import applies, precedence, scope
from buslake.can.decode.table_names import BusTables, Claim, clashes, lost_columns
from buslake.can.identifiers import EXTENDED, identifier_text, pgn
from buslake.can.records import SIGNALS, TABLES, TableRecord, device_tables
from buslake.errors import SettingsError
from buslake.lake.log.records import safe_name
from buslake.lake.log.snapshot import Snapshot


def plan_tables(
    databases: Collection[Database], snapshot: Snapshot, notices: list[str]
) -> dict[str, list[TableRecord]]:
    """The tables of each bus that a database or the lake names, such as CAN1, and of CAN and LIN for all others.

    Only a table that has rows is bound to its units.
    """
    recorded = _recorded(snapshot)
    for group in snapshot.items(GROUP_TABLES).values():
        if found_name := re.fullmatch(r"((?:CAN|LIN)\d+)_(.+)", group.name, re.IGNORECASE):
            bus, name = found_name[1].upper(), found_name[2]
            recorded[bus].setdefault(name.lower(), TableRecord(name, "a channel group", [], {}))
    with_rows: defaultdict[str, set[str]] = defaultdict(set)
    for table in {table for _, table in device_tables(snapshot)}:
        bus, _, name = table.partition("_")
        with_rows[bus].add(name)
        with_rows[bus[:3]].add(name)
    planned = {}
    found: list[str] = []
    for bus in sorted({*recorded, *map(scope, databases)}):
        known = BusTables((recorded[bus[:3]] | recorded[bus]).values())
        tables = BusTables(
            {record.name: record for record in map(known.holding, with_rows[bus]) if record}.values()
        )
        for database in sorted((d for d in databases if applies(d, bus)), key=precedence):
            for message in sorted(database.messages, key=lambda message: message.identifier):
                if message.is_decoded or message.unread_words:
                    found += _place(tables, database, message)
        planned[bus] = list(tables.records.values())
    notices += dict.fromkeys(found)
    return planned


def _recorded(snapshot: Snapshot) -> defaultdict[str, dict[str, TableRecord]]:
    recorded: defaultdict[str, dict[str, TableRecord]] = defaultdict(dict)
    for key, record in snapshot.items(TABLES).items():
        recorded[key.partition("_")[0]][record.name.lower()] = record
    if recorded:
        return recorded
    # Format 1 has no such records, but its descriptions of signals tell the units.
    units: defaultdict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for row in (row for rows in snapshot.items(SIGNALS).values() for row in rows if row["identifier"]):
        units[row["bus"], row["message"], row["identifier"]][row["signal"].lower()] = row["unit"]
    tables: defaultdict[str, BusTables] = defaultdict(BusTables)
    for (bus, message, identifier), columns in sorted(units.items()):
        tables[bus].place(Claim(message, int(identifier, 16) | EXTENDED * (len(identifier) > 3), columns))
        recorded[bus] = tables[bus].records
    return recorded


def _place(tables: BusTables, database: Database, message: Message) -> Iterator[str]:
    """Give a message its table, and say what the user should know of that."""
    claim = Claim.of(message)
    table = tables.place(claim).table
    if table.name.lower() != (plain := safe_name(message.name).lower()) and (
        first := tables.records.get(plain)
    ):
        reasons = [
            f"{column} in {first.units[column]}, not {claim.units[column]}"
            for column in clashes(first, claim)
        ]
        if reasons or first.message.lower() != message.name.lower():
            held = ", ".join(reasons[:3]) if first.message.lower() == message.name.lower() else first.message
            yield f"{database.name}: {message.name} goes to the table {table.name}, since {first.name} holds {held}"
    if lost := lost_columns(table, message):
        yield (
            f"{database.name}: {message.name} lacks {', '.join(lost)} until its line is mended; "
            "the logs that are in the lake keep their rows"
        )


def check_rivals(databases: Sequence[Database]) -> Iterator[str]:
    """Give a notice where one database overrules another, and raise where neither can."""
    definitions: defaultdict[tuple[str, int], list[tuple[Database, Message]]] = defaultdict(list)
    for database in sorted(databases, key=precedence):
        for message in database.messages:
            number = pgn(message.identifier) << 8 | message.identifier & 0xFF
            definitions[message.name.lower(), -number if message.by_pgn else message.identifier].append(
                (database, message)
            )
    overruled: Counter[tuple[str, str]] = Counter()
    for (first, message), (second, rival) in (
        pair for found in definitions.values() for pair in combinations(found, 2)
    ):
        if first is second or not applies(second, scope(first)):
            continue
        if scope(first) != scope(second):
            overruled[first.name, second.name] += 1
        elif message.layout != rival.layout or clashes(
            TableRecord("", "", [], Claim.of(message).units), Claim.of(rival)
        ):
            raise SettingsError(
                f"{first.name} and {second.name} define {message.name} ({identifier_text(message.identifier)}) with "
                "different signals; remove one of the files, or rename one of the messages"
            )
    for (winner, loser), count in overruled.items():
        yield f"{loser}: {winner} has a channel prefix, and there overrules {count:,} of its messages"
