"""Choosing the table of each group of decoded signals, and the column of each channel."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count
from typing import NamedTuple

import pyarrow as pa
import xxhash
from msgspec.structs import replace

from buslake.can.columns import Channel, Column, Group, GroupTable, described, unique_columns
from buslake.can.records import LISTS, RESERVED_COLUMNS
from buslake.lake.log.records import safe_name

_NAMING_CHANNELS = 3


class Place(NamedTuple):
    table: str
    columns: list[str]


class _Arrival(NamedTuple):
    group: Group
    channels: list[str]
    key: str
    columns: list[Column]

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(repr((self.group.name, self.group.source, self.channels)).encode())


def kind_of(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"{kind_of(kind.value_type)}_list"
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return "number"
    return "time" if pa.types.is_timestamp(kind) else "text"


class Naming:
    """Places the groups of one log among the known tables, and gathers what that changes in their records.

    `inherited` gives the columns that a new name already has in the lake, or None if the name is not to be had.
    """

    def __init__(
        self,
        known: dict[str, GroupTable],
        schemas: dict[str, pa.Schema],
        inherited: Callable[[str], dict[str, Column] | None],
    ) -> None:
        self._tables = dict(known)
        self._inherited = inherited
        self.changed: dict[str, GroupTable] = {}
        self.places: dict[str, Place] = {}
        self.notices: list[str] = []
        arrivals = sorted((_arrival(key, schema) for key, schema in schemas.items()), key=lambda a: a[:3])
        self._groups = Counter(group for group, _ in {(a.group, a.digest) for a in arrivals})
        self._names = Counter(group.name.lower() for group in self._groups)
        self._by_digest = {digest: key for key, table in known.items() for digest in table.channel_sets}
        self._used = {self._by_digest.get(arrival.digest) for arrival in arrivals}
        for arrival in arrivals:
            self._place(arrival)

    def _place(self, arrival: _Arrival) -> None:
        key = self._by_digest.get(arrival.digest) or self._relative(arrival)
        table = self._tables[key] if key else self._new_table(arrival)
        key = self._by_digest[arrival.digest] = table.name.lower()
        self._used.add(key)
        if any(place.table == table.name for place in self.places.values()):
            self.notices.append(f"several channel groups cannot be told apart, and share table {table.name}")
        elif arrival.group.name and key != safe_name(arrival.group.name).lower():
            self.notices.append(
                f"channel group {arrival.group.name} is in table {table.name}, since others have that name"
            )
        columns = dict(table.columns)
        self.places[arrival.key] = Place(table.name, self._place_columns(arrival, table.name, columns))
        table = replace(table, channel_sets=sorted({*table.channel_sets, arrival.digest}), columns=columns)
        if table != self._tables.get(key):
            self._tables[key] = self.changed[key] = table

    def _relative(self, arrival: _Arrival) -> str | None:
        """The table of the same group as it was before it gained or lost channels."""
        own = set(arrival.channels)
        group = arrival.group
        tables = sum(table.group == group for table in self._tables.values())
        is_known_by_name = group.name and self._groups[group] == tables == 1
        candidates = []
        for key, table in self._tables.items():
            is_same = table.group == group
            # A group loses its source when it gains a channel from another.
            may_be_same = table.group.name == group.name and not (table.group.source and group.source)
            if (is_same or may_be_same) and key not in self._used:
                theirs = set(_channel_names(table.columns.values()))
                likeness = len(own & theirs) / len(own | theirs)
                if (is_same and is_known_by_name) or likeness > 0.5 or own <= theirs or theirs <= own:
                    candidates.append((not is_same, -likeness, key))
        return min(candidates)[-1] if candidates else None

    def _new_table(self, arrival: _Arrival) -> GroupTable:
        group = arrival.group
        name = safe_name(group.name) if group.name else "Group"
        channels = _words(" ".join(arrival.channels[:_NAMING_CHANNELS]))
        is_known_by_name = group.name and self._groups[group] == 1
        if not is_known_by_name:
            name = f"{name}_{channels}".rstrip("_")
        names = [name, *[f"{name}_{_words(group.source)}"] * bool(_words(group.source))]
        if group.name and self._names[group.name.lower()] > 1:  # none of them has the better claim
            names = names[-1:]
        for name in chain(names, _numbered(f"{names[-1]}_{arrival.digest[:6]}")):
            if name.lower() not in (LISTS, *self._tables) and (columns := self._inherited(name)) is not None:
                break
        return GroupTable(name, group, [], columns or {})

    def _place_columns(self, arrival: _Arrival, table: str, columns: dict[str, Column]) -> list[str]:
        """Find or add a column for each of a group's. Labels come last, so that they take no channel's name."""
        by_meaning: dict[tuple[object, ...], list[str]] = {}
        for name, column in columns.items():
            by_meaning.setdefault(_meaning(column), []).append(name)
        taken = {name.lower(): name for name in (*RESERVED_COLUMNS, *columns)}
        signals = {n: c.channel for n, c in enumerate(arrival.columns) if not c.channel.holds_labels}
        titles = (f"{c.name}_{c.source}" if c.source else c.name for c in signals.values())
        wanted = dict(zip(signals, unique_columns(titles), strict=True))
        spoken_for = {name.lower() for name in wanted.values()}
        names: dict[int, str] = {}
        for index in sorted(range(len(arrival.columns)), key=lambda index: index not in signals):
            column = arrival.columns[index]
            if index not in signals:
                column = replace(column, channel=Channel(names[index - 1], holds_labels=True))
            plain = wanted.get(index) or f"{column.channel.name}_label"
            holder = columns.get(taken.get(plain.lower(), ""))
            if matches := by_meaning.get(_meaning(column)):
                name = matches.pop(0)
                column = replace(column, channel=_completed(columns[name].channel, column.channel))
            elif plain.lower() not in taken or holder == Column(Channel(""), column.kind):
                name = taken.get(plain.lower(), plain)
            else:
                suffix = column.kind if holder and holder.kind != column.kind else _words(column.channel.unit)
                others = _numbered(f"{plain}_{suffix}" if suffix else plain)
                name = next(n for n in others if n.lower() not in taken and n.lower() not in spoken_for)
            columns[name], names[index], taken[name.lower()] = column, name, name
            if holder and holder.channel.name in ("", column.channel.name) and name != taken[plain.lower()]:
                self.notices.append(
                    f"channel {column.channel.name} is in column {name} of {table}, since {plain} holds "
                    + ("another type" if holder.kind != column.kind else _unit_or_twin(holder, column))
                )
        return [names[index] for index in sorted(names)]


def _unit_or_twin(holder: Column, column: Column) -> str:
    if holder.channel.unit == column.channel.unit:
        return "another channel of that name"
    return holder.channel.unit or "values with no unit"


def _arrival(key: str, schema: pa.Schema) -> _Arrival:
    columns = [
        Column(described(field, Channel(field.name)), kind_of(field.type)) for field in list(schema)[1:]
    ]
    return _Arrival(described(schema, Group(key)), _channel_names(columns), key, columns)


def _channel_names(columns: Iterable[Column]) -> list[str]:
    """An array counts once, and not for each of its elements."""
    names = {column.channel.name for column in columns if not column.channel.holds_labels} - {""}
    return sorted(name for name in names if not (name[-1] == "]" and name.partition("[")[0] in names))


def _meaning(column: Column) -> tuple[object, ...]:
    channel = column.channel
    return channel.name, channel.source, channel.unit, channel.holds_labels, column.kind


def _completed(known: Channel, new: Channel) -> Channel:
    """The first description stands, so that files which disagree do not rewrite the record in turn."""
    return replace(known, comment=known.comment or new.comment, labels=new.labels | known.labels)


def _words(text: str) -> str:
    text = text.replace("%", " percent ").replace("°", "deg").replace("/", " per ")
    return "_".join(re.findall(r"[A-Za-z0-9]+", text))[:60]


def _numbered(name: str) -> Iterator[str]:
    return chain([name], (f"{name}_{number}" for number in count(2)))
