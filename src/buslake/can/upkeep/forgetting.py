"""Forgetting CAN data: a device, some logs, a table or old days, with all that was derived from them.

A forgotten log keeps its record, without any frame, so that it and its copies stay out of the lake.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from datetime import date

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from buslake.can.days import DAY_US, day_folder, day_number
from buslake.can.inputs.folder import device_name
from buslake.can.records import (
    COUNTS,
    DAYS,
    DECODINGS,
    DERIVED_FROM,
    EVENTS,
    INPUTS,
    LISTS,
    LOGS,
    NAMES,
    TRIPS,
    LogRecord,
    days_of,
    logs_of,
    split_transfers_of,
    split_transfers_owner,
)
from buslake.lake.log.records import REJECTS, InputRecord, files_of
from buslake.lake.parquet.selection import Condition, Mask, Rows, is_in
from buslake.lake.upkeep.erasure import Erasure

_Days = tuple[int, int]
"""A first and a last day."""
_FIRST_DAY, _LAST_DAY = day_number(date(1000, 1, 1)), day_number(date(9999, 12, 30))


def forget_logs(erasure: Erasure) -> None:
    selectors, snapshot = erasure.selectors, erasure.transaction.snapshot
    if selectors.trial or selectors.run:
        return
    devices = {*snapshot.names(LOGS), *(t[:8] for t in erasure.tables if re.match(r"[0-9A-F]{8}/", t))}
    devices |= {owner.split("/")[1] for table in (EVENTS, TRIPS) for owner in _owners_in(erasure, table)}
    if selectors.device:
        wanted = device_name(selectors.device)
        devices = {wanted} & devices or {device for device in devices if device.lower() == wanted.lower()}
    sources = snapshot.items(INPUTS)
    by_log: defaultdict[str, dict[str, InputRecord]] = defaultdict(dict)
    for path, source in sources.items():
        by_log[source.owner][path] = source
    for device in sorted(devices):
        _DeviceErasure(erasure, device, by_log).select()
    if selectors.has_table(REJECTS) and not selectors.before:
        for path, source in by_log[""].items():  # a log that could not be read has only its path to go by
            folders = path.lower().split("/")
            if selectors.has_input(path) and (not selectors.device or selectors.device.lower() in folders):
                erasure.recognised = True
                if selectors.tables is None and source.status != "forgotten":
                    _forget_file(erasure, path, source)


def _forget_file(erasure: Erasure, path: str, source: InputRecord) -> None:
    identity = {name: value for name, value in source.counts.items() if name not in COUNTS}
    erasure.transaction.put(
        INPUTS, path, InputRecord(source.size, source.stamp, "forgotten", source.owner, counts=identity)
    )
    erasure.inputs.add(path)
    if source.status in ("rejected", "partial", "lost"):
        erasure.drop(REJECTS, Rows([path]), Rows(conditions=(is_in("path", [path]),)))


def _owners_in(erasure: Erasure, table: str) -> set[str]:
    files = erasure.transaction.snapshot.items(files_of(table)).values()
    return {owner for file in files for owner, _ in file.parts}


def _folders(days: _Days) -> tuple[str, str]:
    return day_folder(max(days[0], _FIRST_DAY)), day_folder(max(days[1], _FIRST_DAY))


class _DeviceErasure:
    """What the selectors mean for one device."""

    def __init__(self, erasure: Erasure, device: str, sources: dict[str, dict[str, InputRecord]]) -> None:
        self._erasure = erasure
        self._transaction = erasure.transaction
        self._snapshot = erasure.transaction.snapshot
        self._selectors = erasure.selectors
        self._device = device
        self._sources = sources
        """By log id, the files that hold that log."""
        self._last_day = day_number(erasure.selectors.before) - 1 if erasure.selectors.before else _LAST_DAY
        self._tables = [
            t for t in erasure.tables if t.startswith(f"{device}/") and self._selectors.has_table(t)
        ]
        self._splits = self._snapshot.items(split_transfers_of(device))

    def select(self) -> None:
        selectors = self._selectors
        groups = self._snapshot.items(logs_of(self._device))
        logs = {
            log.id: log
            for group in groups.values()
            for log in group
            if any(map(selectors.has_input, [log.path, *self._sources.get(log.id, {})]))
        }
        aggregations = list(filter(selectors.has_table, (EVENTS, TRIPS)))
        if not (logs or selectors.input is None) or not (self._tables or aggregations):
            return
        self._erasure.recognised = True
        changed = {log.id: new for log in logs.values() if (new := self._without_selected(log)) != log}
        for key, group in groups.items():
            if any(log.id in changed for log in group):
                self._transaction.put(logs_of(self._device), key, [changed.get(log.id, log) for log in group])
                self._erasure.scrub(logs_of(self._device))
        for log in changed.values():
            self._erasure.inputs.add(log.path)
            if log.is_forgotten:
                for path, source in self._sources.get(log.id, {}).items():
                    _forget_file(self._erasure, path, source)
        self._forget_splits([log.id for log in changed.values() if log.is_forgotten])
        if selectors.input is None:
            periods = [(_FIRST_DAY, self._last_day)]
            for table in self._tables:
                if not table.endswith(f"/{LISTS}") or not selectors.before:
                    self._erasure.drop(table, Rows(days=_folders(periods[0])))
        else:
            periods = self._drop_rows_of(logs.values())
        is_decoded = selectors.tables is None or changed
        for period in periods:
            self._drop_derived(period, [EVENTS, TRIPS] if is_decoded else aggregations, bool(is_decoded))
        if selectors.device and not (selectors.input or selectors.tables or selectors.before):
            self._forget_name()

    def _without_selected(self, log: LogRecord) -> LogRecord:
        """A log's record once the selected rows are gone. The segments that it keeps are frames, and go too."""
        first_day, last_day = _days_of(log)
        if log.is_forgotten or first_day > self._last_day:
            return log
        if self._selectors.tables is None and last_day <= self._last_day:
            return replace(log, head=b"", tail=b"", is_forgotten=True, is_lost=False, forgotten_until={})
        if self._selectors.tables is None:
            return replace(log, head=b"", forgotten_until=self._extended(log, [""]))
        tables = [
            table for table in self._tables_of(log) if self._selectors.has_table(f"{self._device}/{table}")
        ]
        return (
            replace(log, head=b"", tail=b"", forgotten_until=self._extended(log, tables)) if tables else log
        )

    def _extended(self, log: LogRecord, tables: list[str]) -> dict[str, int]:
        earlier = log.forgotten_until
        return earlier | {table: max(self._last_day, earlier.get(table, _FIRST_DAY)) for table in tables}

    def _splits_of(self, log_ids: Iterable[str]) -> list[str]:
        """The keys of the transfers that begin or end in some logs."""
        ids = set(log_ids)
        return [key for key, split in self._splits.items() if key in ids or split.before in ids]

    def _tables_of(self, log: LogRecord) -> set[str]:
        keys = [log.decoding]
        if log.head or log.tail:
            keys += [self._splits[key].decoding for key in self._splits_of([log.id])]
        return {
            table for key in keys if (found := self._snapshot.get(DECODINGS, key)) for table in found.tables()
        }

    def _forget_splits(self, log_ids: list[str]) -> None:
        for key in self._splits_of(log_ids):
            self._transaction.delete(split_transfers_of(self._device), key)
            if decoding := self._snapshot.get(DECODINGS, self._splits[key].decoding):
                for table in decoding.tables():
                    self._erasure.drop(
                        f"{self._device}/{table}", Rows([split_transfers_owner(key)]), _NO_ROWS
                    )

    def _drop_rows_of(self, logs: Iterable[LogRecord]) -> list[_Days]:
        """Drop the rows of some logs, and return the days whose derived rows may hold something of them."""
        by_days: defaultdict[_Days, list[LogRecord]] = defaultdict(list)
        for log in logs:
            first_day, last_day = _days_of(log)
            if first_day <= self._last_day and not log.is_forgotten:
                by_days[first_day, min(last_day, self._last_day)].append(log)
        for days, found in by_days.items():
            ids = [log.id for log in found]
            owners = {*ids, *map(split_transfers_owner, self._splits_of(ids))}
            for table in self._tables:
                self._erasure.drop(table, Rows(owners, _folders(days)))
        # A raster and an event's position reach over midnight, into the next day.
        return [(first_day, min(last_day + 1, self._last_day)) for first_day, last_day in by_days]

    def _drop_derived(self, days: _Days, aggregations: list[str], computes_again: bool) -> None:
        """Drop the derived rows of some days. Without their records, the next run derives them from what is left."""
        trip_days = days
        names = self._snapshot.names(DAYS) if computes_again else []
        for name in names:
            kind, device, *message = name.split("/")
            if device != self._device:
                continue
            for day, record in self._snapshot.items(days_of(name)).items():
                if int(day) <= days[1] and record.get("through", int(day)) >= days[0]:
                    self._transaction.delete(days_of(name), day)
                    self._transaction.delete(DERIVED_FROM, device)
                    self._erasure.scrub(days_of(name))
                    if kind == "trips":
                        trip_days = (min(int(day), trip_days[0]), trip_days[1])
                    elif message:
                        self._erasure.drop(
                            f"{device}/{message[0]}", Rows(days=_folders((int(day), int(day))))
                        )
        for table in aggregations:
            folders = _folders(trip_days if table == TRIPS else days)
            self._erasure.drop(
                table,
                Rows(_OfDevice(self._device), folders),
                Rows(days=folders, conditions=(self._is_ours(),)),
            )

    def _is_ours(self) -> Condition:
        def test(rows: pa.Table) -> Mask:
            return np.array(
                [str(name).upper() == self._device.upper() for name in rows["DeviceID"].to_pylist()], bool
            )

        return Condition(("DeviceID",), test)

    def _forget_name(self) -> None:
        if self._snapshot.get(NAMES, self._device):
            self._transaction.delete(NAMES, self._device)
            self._erasure.scrub(NAMES)


class _OfDevice:
    """The owners of one device's events and trips, which are `<kind>/<device>/<day>...`."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __contains__(self, owner: object) -> bool:
        return str(owner).split("/")[1:2] == [self._device]


_NO_ROWS = Rows(owners=())


def _days_of(log: LogRecord) -> _Days:
    """The days of a log's first and last frame. One with no frames never expires."""
    return (log.span[0] // DAY_US, log.span[1] // DAY_US) if log.span else (_LAST_DAY, _LAST_DAY)
