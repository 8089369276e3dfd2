"""Writing one Parquet file of the lake."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from buslake.lake.log.records import DataFile, Part
from buslake.lake.parquet.jumps import are_too_many, chunked_by_page

ROW_GROUP_ROWS = 1 << 20
_PAGE_ROWS = 1 << 15
_DELTAS = "DELTA_BINARY_PACKED"
TIME_KEY = b"buslake.time"
"""In a file's own metadata, names the column whose range the lake records."""


@dataclass(frozen=True)
class Encoding:
    """How columns are stored, which decides both speed and size. Columns not named are plain."""

    dictionary: tuple[str, ...] = ()
    special: Mapping[str, str] = field(default_factory=dict)
    """Column to DELTA_BINARY_PACKED, BYTE_STREAM_SPLIT and the like."""
    statistics: tuple[str, ...] = ()
    """Columns that queries filter on by range."""
    compression: str | Mapping[str, str] = "zstd"
    time_column: str | None = None
    """The column whose range the lake records. It must be a timestamp or an integer."""

    @classmethod
    def of(cls, file: pq.ParquetFile, is_foreign: bool) -> "Encoding":
        """The encoding that an existing file has, so that a rewrite keeps it.

        Another tool's file names no time column, so its first column of microseconds is taken for that.
        """
        if not file.metadata.num_row_groups:
            return cls()
        group = file.metadata.row_group(0)
        columns = [group.column(index) for index in range(group.num_columns)]
        special = (_DELTAS, "BYTE_STREAM_SPLIT", "DELTA_LENGTH_BYTE_ARRAY")
        found = {c.path_in_schema: e for c in columns for e in c.encodings if e in special}
        time = (file.metadata.metadata or {}).get(TIME_KEY, b"").decode()
        times = [column.name for column in file.schema_arrow if getattr(column.type, "unit", "") == "us"]
        if is_foreign and times:
            time = times[0]
        if any(c.path_in_schema == time and (is_foreign or not c.has_dictionary_page) for c in columns):
            found[time] = _DELTAS
        numbers = (column.name for column in file.schema_arrow if pa.types.is_floating(column.type))
        bounded = (c.path_in_schema for c in columns if c.is_stats_set and c.statistics.has_min_max)
        return cls(
            dictionary=tuple(
                c.path_in_schema for c in columns if c.has_dictionary_page and c.path_in_schema not in found
            ),
            special=found,
            statistics=(*numbers, *bounded),
            time_column=time or None,
        )


def schema_digest(schema: pa.Schema) -> str:
    """Dictionary columns count as their values, which is how they read back."""
    types = [str(kind.value_type if pa.types.is_dictionary(kind) else kind) for kind in schema.types]
    return xxhash.xxh3_64_hexdigest(repr(list(zip(schema.names, types, strict=True))).encode())


def file_digest(read: Callable[[int], bytes]) -> str:
    digest = xxhash.xxh3_64()
    while chunk := read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest()


def add_parts(parts: list[Part], more: Iterable[Part]) -> None:
    for owner, count in more:
        if parts and parts[-1][0] == owner:
            parts[-1] = (owner, parts[-1][1] + count)
        elif count:
            parts.append((owner, count))


class Writer(Protocol):
    """Builds a Parquet file at a scratch path."""

    path: Path

    def close(self) -> DataFile: ...

    def abandon(self) -> None: ...


W = TypeVar("W", bound=Writer)


class ArrowWriter:
    """Writes rows to a scratch file and remembers whose they are. Each `write` ends a row group."""

    def __init__(self, path: Path, schema: pa.Schema, encoding: Encoding) -> None:
        self.path = path
        self._schema = schema
        self._time = encoding.time_column
        self._parts: list[Part] = []
        self._encoding = encoding
        self._groups: list[pq.FileMetaData] = []
        self._deltas = [name for name in schema.names if encoding.special.get(name) == _DELTAS]
        self._bounded = {*encoding.statistics, self._time} & set(schema.names)
        self._writer: pq.ParquetWriter | None = None

    def write(self, rows: pa.Table | pa.RecordBatch, owners: str | list[Part]) -> None:
        """Append rows that belong to one owner, or to several in turn."""
        parts = [(owners, rows.num_rows)] if isinstance(owners, str) else owners
        if sum(count for _, count in parts) != rows.num_rows:
            raise ValueError("the owners' row counts do not add up to the rows given")
        if rows.num_rows:
            self._write(rows if isinstance(rows, pa.Table) else pa.Table.from_batches([rows]))
        add_parts(self._parts, parts)

    def close(self) -> DataFile:
        writer = self._writer = self._writer or self._begin()
        if self._time:
            writer.add_key_value_metadata({TIME_KEY: self._time})
        self._finish(writer)
        with self.path.open("rb", buffering=0) as file:
            digest = file_digest(file.read)
            size = file.tell()
        span = time_span(self._groups[-1], self._time) if self._time else None
        return DataFile(size, schema_digest(self._schema), tuple(self._parts), digest, span)

    def abandon(self) -> None:
        self.path.unlink(missing_ok=True)
        if self._writer:
            with suppress(OSError):  # a full disk fails the footer as well
                self._finish(self._writer)
            self._writer.is_open = False

    def _write(self, rows: pa.Table) -> None:
        floats = [n for n in self._bounded if pa.types.is_floating(rows.schema.field(n).type)]
        if any(True in rows[name].is_nan().unique().to_pylist() for name in floats):
            # pyarrow's bounds leave out NaN, and DuckDB then skips its rows or takes them for a match.
            self._bounded -= set(floats)
            self._write_again()
        paged = {name: chunked_by_page(rows[name]) for name in self._deltas}
        if self._writer is None:
            self._deltas = [n for n in paged if not are_too_many(paged[n].num_chunks, rows.num_rows)]
            self._writer = self._begin()
        columns = [paged[n] if n in self._deltas else _in_large_chunks(rows[n]) for n in rows.column_names]
        self._writer.write(pa.Table.from_arrays(columns, schema=rows.schema), row_group_size=ROW_GROUP_ROWS)

    def _write_again(self) -> None:
        """Begin the file anew with the rows that it has, since pyarrow cannot change its settings on the way."""
        if self._writer:
            self._finish(self._writer)
            self._writer = None
            with pq.ParquetFile(self.path) as written:
                self.path.unlink()
                for group in range(written.num_row_groups):
                    self._write(written.read_row_group(group).cast(self._schema))

    def _finish(self, writer: pq.ParquetWriter) -> None:
        writer.close()
        writer.where.close()

    def _begin(self) -> pq.ParquetWriter:
        encoding = self._encoding
        codecs = encoding.compression
        if not isinstance(codecs, str):
            codecs = {name: codecs.get(name, "zstd") for name in self._schema.names}
        special = {n: kind for n, kind in encoding.special.items() if kind != _DELTAS or n in self._deltas}
        return pq.ParquetWriter(
            pa.BufferedOutputStream(pa.OSFile(str(self.path), "wb"), 1 << 18),
            self._schema,
            compression=codecs,
            use_dictionary=list(encoding.dictionary),
            column_encoding=special or None,
            write_statistics=list(self._bounded),
            data_page_version="1.0",  # in pages of version 2, fastparquet takes all deltas for 32 bits
            data_page_size=1,  # so that a page ends with each chunk of a column
            write_batch_size=_PAGE_ROWS,
            max_rows_per_page=_PAGE_ROWS,
            store_schema=False,
            metadata_collector=self._groups,
        )


def _in_large_chunks(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Join a column's chunks if they would make small pages."""
    is_fine = column.nbytes < column.num_chunks << 16
    return column.combine_chunks() if is_fine and column.num_chunks > 1 else column


def time_span(metadata: pq.FileMetaData, column: str) -> tuple[int, int] | None:
    """The least and greatest raw value of a column, from a file's statistics."""
    paths = [metadata.schema.column(index).path for index in range(metadata.num_columns)]
    if column not in paths:
        return None
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    found = [group.column(paths.index(column)).statistics for group in groups]
    if not found or not all(stats is not None and stats.has_min_max for stats in found):
        return None
    return min(stats.min_raw for stats in found), max(stats.max_raw for stats in found)
