"""Copying rows from stored files into a new one, with their owners: for replacement and compaction."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from buslake.lake.log.records import ADOPTED, DataFile, Part
from buslake.lake.parquet.arrow_writer import ROW_GROUP_ROWS, ArrowWriter

_BUFFER_BYTES = 64 << 20


@dataclass
class Removal:
    """The rows to take out of one table: those of some owners, and adopted ones within some times."""

    owners: set[str] = field(default_factory=set)
    spans: list[tuple[int, int]] = field(default_factory=list)

    def touches(self, file: DataFile) -> bool:
        owners = {owner for owner, _ in file.parts}
        if owners & self.owners:
            return True
        return ADOPTED in owners and any(
            file.span is None or (first <= file.span[1] and file.span[0] <= last)
            for first, last in self.spans
        )

    def empties(self, file: DataFile) -> bool:
        return all(owner in self.owners for owner, _ in file.parts)

    def apply(self, rows: pa.Table, owner: str) -> pa.Table:
        if owner in self.owners:
            return rows.slice(0, 0)
        if owner != ADOPTED or not self.spans:
            return rows
        times = rows["t"].cast(pa.timestamp("us"), safe=False).to_numpy().astype(np.int64)
        keep = np.ones(len(times), bool)
        for first, last in self.spans:
            keep &= (times < first) | (times > last)
        return rows.filter(pa.array(keep))


def stored_schema(file: pq.ParquetFile) -> pa.Schema:
    """A file's schema with zone-less times. Arrow reads the vendor's legacy annotation as zoned."""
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
