"""A device's committed tables, read a day at a time, for everything that is derived from them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import BinaryIO, TypeVar, cast

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from numpy.typing import NDArray

from buslake.can.days import DAY_US, day_of
from buslake.can.records import (
    ADOPTION,
    DAYS,
    KIND,
    LISTS,
    all_logs,
    split_transfers_of,
    split_transfers_owner,
)
from buslake.lake.integrity import open_checked
from buslake.lake.log.records import FILES, DataFile, files_of
from buslake.lake.log.snapshot import Section, Snapshot
from buslake.lake.transaction import Transaction
from buslake.storage.base import Store

TIME = pa.timestamp("us")
Record = TypeVar("Record")
_NO_ROWS = pa.Table.from_batches([], pa.schema({"t": TIME}))


def digest(*things: object) -> str:
    """Digest the `repr` of some things.

    The result is stored, so renaming a class or a field among them makes every lake derive its tables
    again.
    """
    return xxhash.xxh3_64_hexdigest(repr(things).encode())


def times(rows: pa.Table) -> NDArray[np.int64]:
    return np.asarray(rows["t"].cast(pa.int64()))


def numbers(rows: pa.Table, column: str) -> NDArray[np.float64]:
    """A column as doubles, with NaN for NULL, and all NaN if the rows lack it or it holds no numbers."""
    kind = rows[column].type if column in rows.column_names else pa.null()
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        return np.full(rows.num_rows, np.nan)
    return np.asarray(rows[column].cast(pa.float64(), safe=False))


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    """Put tables end to end, then in time order.

    Columns are matched by name, and an integer column beside a double one becomes double.
    """
    doubles = {field.name for table in tables for field in table.schema if pa.types.is_floating(field.type)}
    widened = [_with_doubles(table, doubles) for table in tables]
    rows = pa.concat_tables([_NO_ROWS, *widened], promote_options="permissive")
    stamps = times(rows)
    return rows if (stamps[1:] >= stamps[:-1]).all() else rows.take(np.argsort(stamps, kind="stable"))


def _with_doubles(rows: pa.Table, names: set[str]) -> pa.Table:
    if not any(field.name in names and pa.types.is_integer(field.type) for field in rows.schema):
        return rows
    fields = [field.with_type(pa.float64()) if field.name in names else field for field in rows.schema]
    return rows.cast(pa.schema(fields), safe=False)


class DeviceTables:
    """Reads one device's tables as they are in a snapshot, and tells when a day's rows have changed."""

    def __init__(self, store: Store, snapshot: Snapshot, device: str) -> None:
        self._store = store
        self._snapshot = snapshot
        self.device = device
        self.messages = [name for name in snapshot.names(f"{FILES}{device}/") if name != LISTS]
        self.files = cache(self._files)
        self._checked: set[str] = set()
        self._versions = {
            log.id: (log.content, log.decoding, log.zone + log.revision)
            for log in all_logs(snapshot, device).values()
        }
        self._versions |= {
            split_transfers_owner(key): (split.segments_digest, split.decoding, "")
            for key, split in snapshot.items(split_transfers_of(device)).items()
        }

    def _files(self, message: str) -> dict[int, dict[str, DataFile]]:
        """Group a message's files by day, in the order of the days."""
        days: defaultdict[int, dict[str, DataFile]] = defaultdict(dict)
        for key, file in self._snapshot.items(files_of(f"{self.device}/{message}")).items():
            if file.rows:
                days[day_of(key)][key] = file
        return dict(sorted(days.items()))

    def content(self, message: str, day: int) -> str:
        """Digest a day's rows. The result stays the same when their files are merged."""
        rows: defaultdict[str, int] = defaultdict(int)
        for file in self.files(message).get(day, {}).values():
            for owner, count in file.parts:
                rows[owner] += count
        return digest([(owner, rows[owner], self._versions.get(owner)) for owner in sorted(rows)])

    def span(self, message: str, day: int) -> tuple[int, int]:
        """The first and last time of a day that has rows."""
        spans = [file.span for file in self.files(message)[day].values() if file.span]
        if len(spans) < len(self.files(message)[day]):
            spans = [tuple(times(self.read(message, day, []))[[0, -1]].tolist())]
        return min(first for first, _ in spans), max(last for _, last in spans)

    def read(
        self, message: str, day: int, columns: Iterable[str] | None = None, since: int | None = None
    ) -> pa.Table:
        """A day's rows in time order. Equal times keep an order that no batching can change."""
        wanted = None if columns is None else ["t", *dict.fromkeys(columns)]
        files = self.files(message).get(day, {})
        keys = [key for key, file in files.items() if since is None or not file.span or file.span[1] >= since]
        pieces = []
        for key, rows in zip(
            keys, self._store.each(lambda key: self._read_file(key, files[key], wanted), keys), strict=True
        ):
            start = 0
            for owner, count in files[key].parts:
                pieces.append(
                    (rows["t"][start].value, self._versions.get(owner, (owner,)), rows.slice(start, count))
                )
                start += count
        rows = stack([piece for _, _, piece in sorted(pieces, key=lambda piece: piece[:2])])
        return rows if since is None else rows.slice(np.searchsorted(times(rows), since))

    def _read_file(self, key: str, stored: DataFile, columns: list[str] | None) -> pa.Table:
        with self._open(key, stored) as source, pq.ParquetFile(source, pre_buffer=False) as file:
            rows = file.read(
                columns and [c for c in columns if c in file.schema_arrow.names], use_threads=False
            )
        return rows.set_column(0, "t", rows["t"].cast(TIME, safe=False))

    def sampled(self, message: str, day: int, raster: int, columns: Iterable[str] | None = None) -> pa.Table:
        """A day's rows on a grid that is counted from midnight, or as they are if there is no raster.

        A grid point takes the latest row that is at most one raster old. The grid ends with the
        table's last row.
        """
        if not raster:
            return self.read(message, day, columns)
        midnight = day * DAY_US
        columns = None if columns is None else list(columns)
        rows = stack(
            [self.read(message, day - 1, columns, since=midnight - raster), self.read(message, day, columns)]
        )
        stamps = times(rows) - midnight
        if not len(stamps):
            return rows
        # Row i serves the grid points from its own time until it is too old or the next row comes.
        ends = np.minimum(stamps + raster, np.append(stamps[1:] - 1, self._grid_end(message, day) - midnight))
        last = ends // raster * raster
        serving = np.flatnonzero(last >= np.maximum(stamps, 0))
        twice = last[serving] - raster >= np.maximum(stamps[serving], 0)
        picks = np.repeat(serving, np.where(twice, 2, 1))
        grid = last[picks]
        grid[:-1][picks[1:] == picks[:-1]] -= raster  # the earlier of a row's two points
        rows = rows.take(picks).set_column(0, "t", pa.array(grid + midnight, TIME))
        if rows.num_columns > 1 and all(column.null_count for column in rows.columns[1:]):
            rows = rows.filter(np.logical_or.reduce([np.asarray(c.is_valid()) for c in rows.columns[1:]]))
        return rows

    def sampled_content(self, message: str, day: int, raster: int) -> tuple[object, ...]:
        """Describe all that `sampled` depends on, so that a change in its rows is seen."""
        if not raster or not self.files(message):
            return (self.content(message, day),)
        carried = self.content(message, day - 1) if self.carries_into(message, day, raster) else ""
        return self.content(message, day), carried, self._grid_end(message, day)

    def carries_into(self, message: str, day: int, raster: int) -> bool:
        """Whether rows of the day before are at most `raster` old at midnight."""
        return day - 1 in self.files(message) and self.span(message, day - 1)[1] >= day * DAY_US - raster

    def days(self, message: str, raster: int) -> set[int]:
        """The days on which `sampled` may have rows."""
        stored = self.files(message)
        return {
            *stored,
            *(day + 1 for day in stored if raster and self.carries_into(message, day + 1, raster)),
        }

    def _grid_end(self, message: str, day: int) -> int:
        return min((day + 1) * DAY_US - 1, self.span(message, max(self.files(message)))[1])

    def _open(self, key: str, file: DataFile) -> BinaryIO:
        """Open a file, checked against its digest. One on disk is read by several rules, and checked once."""
        if not self._store.is_local:
            return open_checked(self._store, key, file)
        if key not in self._checked:
            open_checked(self._store, key, file).close()
            self._checked.add(key)
        return cast(BinaryIO, pa.OSFile(self._store.url(key)))


class DayRecord(msgspec.Struct, frozen=True):
    """What a day of a derived table was computed from, and what it hands to the next."""

    inputs: str
    """A digest of all that the day's rows were computed from."""
    state: bytes
    """What the next day starts with."""


def sweep_days(
    transaction: Transaction,
    name: str,
    kind: type[Record],
    days: set[int],
    update: Callable[[int, Record | None], Record | None],
) -> None:
    """Visit in order each of `days` and each day that has a record under `name`, and keep the records.

    `update` takes a day and its record, if any. It returns that record if the day is up to date,
    a new one if it computed the day, or None if the day is to be forgotten.
    """
    section = Section(DAYS + name, kind)
    records = {int(day): record for day, record in transaction.snapshot.items(section).items()}
    for day in sorted(days | records.keys()):
        record = update(day, records.get(day))
        if record is None:
            transaction.delete(section, str(day))
        elif record is not records.get(day):
            transaction.put(section, str(day), record)


def sweep_with_state(
    transaction: Transaction,
    name: str,
    table: str,
    days: set[int],
    inputs: Callable[[int], object],
    compute: Callable[[int, bytes, str], bytes],
) -> None:
    """Compute again, in order, each day whose inputs or starting state changed.

    `compute` takes the day, the state and the owner of its rows, and returns the state that it
    ends with. The day's earlier rows are dropped from `table`.
    """
    state = b""
    adoption = transaction.get(ADOPTION, KIND)  # newly adopted rows have to be superseded

    def update(day: int, record: DayRecord | None) -> DayRecord | None:
        nonlocal state
        current = digest(inputs(day), state, adoption) if day in days else ""
        if record and record.inputs == current:
            state = record.state
            return record
        # The owner names the inputs, so that what is derived from these rows sees them change.
        transaction.drop([f"{name}/{day}/{record.inputs}"] if record else [], [table])
        if day not in days:
            return None
        state = compute(day, state, f"{name}/{day}/{current}")
        return DayRecord(current, state)

    sweep_days(transaction, name, DayRecord, days, update)
