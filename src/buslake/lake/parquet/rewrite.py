"""Copying rows from stored files into a new one, with their owners: for replacement and compaction."""

from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from buslake.lake.log.records import Part
from buslake.lake.parquet.arrow_writer import ROW_GROUP_ROWS, ArrowWriter

_BUFFER_BYTES = 64 << 20


def stored_schema(file: pq.ParquetFile) -> pa.Schema:
    """A file's schema with zone-less times. Arrow reads the legacy annotation of older writers as zoned."""
    return pa.schema(
        column.with_type(pa.timestamp(column.type.unit)) if pa.types.is_timestamp(column.type) else column
        for column in file.schema_arrow
    )


def owned_rows(
    file: pq.ParquetFile, parts: Collection[Part], columns: Collection[str] | None = None
) -> Iterator[tuple[str, pa.Table]]:
    """A file's rows in order, in slices that each have one owner."""
    if file.metadata.num_rows != sum(count for _, count in parts):
        raise pa.ArrowInvalid("it has other rows than its commit records")
    schema = pa.schema(column for column in stored_schema(file) if columns is None or column.name in columns)
    if not schema.names:  # rows cannot be counted without a column
        schema = pa.schema([stored_schema(file).field(0)])
    chosen = None if columns is None else schema.names
    batches = file.iter_batches(batch_size=1 << 16, columns=chosen, use_threads=False)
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
