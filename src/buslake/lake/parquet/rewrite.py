"""Copying rows from stored files into a new one, with their owners: for replacement and compaction."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from buslake.lake.log.records import DataFile, Part
from buslake.lake.parquet.arrow_writer import ROW_GROUP_ROWS, ArrowWriter

_BUFFER_BYTES = 64 << 20


class Period(NamedTuple):
    """One owner's rows whose time lies between two microseconds, both included."""

    owner: str
    time_column: str
    first_us: int
    last_us: int

    def may_hold_rows_of(self, file: DataFile) -> bool:
        return file.span is None or (self.first_us <= file.span[1] and file.span[0] <= self.last_us)


@dataclass
class Removal:
    """The rows to take out of one table: all those of some owners, and those of some periods."""

    owners: set[str] = field(default_factory=set)
    periods: list[Period] = field(default_factory=list)

    def touches(self, file: DataFile) -> bool:
        owners = {owner for owner, _ in file.parts}
        if owners & self.owners:
            return True
        return any(period.owner in owners and period.may_hold_rows_of(file) for period in self.periods)

    def empties(self, file: DataFile) -> bool:
        return all(owner in self.owners for owner, _ in file.parts)

    def apply(self, rows: pa.Table, owner: str) -> pa.Table:
        """What remains of some rows of one owner."""
        if owner in self.owners:
            return rows.slice(0, 0)
        periods = [period for period in self.periods if period.owner == owner]
        if not periods:
            return rows
        times = rows[periods[0].time_column].cast(pa.timestamp("us"), safe=False).to_numpy().astype(np.int64)
        keep = np.ones(len(times), bool)
        for period in periods:
            keep &= (times < period.first_us) | (times > period.last_us)
        return rows.filter(pa.array(keep))


def stored_schema(file: pq.ParquetFile) -> pa.Schema:
    """A file's schema with zone-less times. Arrow reads the legacy annotation of older writers as zoned."""
    return pa.schema(
        column.with_type(pa.timestamp(column.type.unit)) if pa.types.is_timestamp(column.type) else column
        for column in file.schema_arrow
    )


def owned_rows(file: pq.ParquetFile, parts: Collection[Part]) -> Iterator[tuple[str, pa.Table]]:
    """A file's rows in order, in slices that each have one owner."""
    if file.metadata.num_rows != sum(count for _, count in parts):
        raise pa.ArrowInvalid("it has other rows than its commit records")
    schema = stored_schema(file)
    batches = file.iter_batches(batch_size=1 << 16, use_threads=False)
    rest = schema.empty_table()
    for owner, count in parts:
        while count:
            if not rest.num_rows:
                rest = pa.Table.from_batches([next(batches)]).cast(schema)
            taken, rest = rest.slice(0, count), rest.slice(min(count, rest.num_rows))
            count -= taken.num_rows
            yield owner, taken


def copy_rows(slices: Iterator[tuple[str, pa.Table]], writer: ArrowWriter) -> None:
    """Write slices as row groups of a good size, however small the slices are."""
    held: list[tuple[str, pa.Table]] = []
    rows = size = 0

    def flush() -> None:
        if held:
            writer.write(pa.concat_tables(t for _, t in held), [(o, t.num_rows) for o, t in held])
            held.clear()

    for owner, table in slices:
        if rows + table.num_rows > ROW_GROUP_ROWS or size > _BUFFER_BYTES:
            flush()
            rows = size = 0
        held.append((owner, table))
        rows, size = rows + table.num_rows, size + table.nbytes
    flush()
