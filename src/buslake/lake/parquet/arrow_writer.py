"""Writing one Parquet file of the lake."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from buslake.lake.log.records import DataFile, Part

ROW_GROUP_ROWS = 1 << 20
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
        special = ("DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT", "DELTA_LENGTH_BYTE_ARRAY")
        found = {c.path_in_schema: e for c in columns for e in c.encodings if e in special}
        time = (file.metadata.metadata or {}).get(TIME_KEY, b"").decode()
        times = [column.name for column in file.schema_arrow if getattr(column.type, "unit", "") == "us"]
        if is_foreign and times:
            time = times[0]
            found[time] = "DELTA_BINARY_PACKED"
        return cls(
            dictionary=tuple(
                c.path_in_schema for c in columns if c.has_dictionary_page and c.path_in_schema not in found
            ),
            special=found,
            statistics=tuple(
                c.path_in_schema for c in columns if c.is_stats_set and c.statistics.has_min_max
            ),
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
        self._groups: list[pq.FileMetaData] = []
        codecs = encoding.compression
        if not isinstance(codecs, str):
            codecs = {name: codecs.get(name, "zstd") for name in schema.names}
        self._sink = pa.OSFile(str(path), "wb")
        self._writer = pq.ParquetWriter(
            pa.BufferedOutputStream(self._sink, 1 << 18),
            schema,
            compression=codecs,
            use_dictionary=list(encoding.dictionary),
            column_encoding=dict(encoding.special) or None,
            write_statistics=[*encoding.statistics, *filter(None, [self._time])],
            write_batch_size=1 << 14,
            max_rows_per_page=ROW_GROUP_ROWS,
            store_schema=False,
            metadata_collector=self._groups,
        )

    def write(self, rows: pa.Table | pa.RecordBatch, owners: str | list[Part]) -> None:
        """Append rows that belong to one owner, or to several in turn."""
        parts = [(owners, rows.num_rows)] if isinstance(owners, str) else owners
        if sum(count for _, count in parts) != rows.num_rows:
            raise ValueError("the owners' row counts do not add up to the rows given")
        if rows.num_rows:
            self._writer.write(rows, row_group_size=ROW_GROUP_ROWS)
        add_parts(self._parts, parts)

    def close(self) -> DataFile:
        if self._time:
            self._writer.add_key_value_metadata({TIME_KEY: self._time})
        self._writer.close()
        self._writer.where.close()
        with self.path.open("rb", buffering=0) as file:
            digest = file_digest(file.read)
            size = file.tell()
        span = time_span(self._groups[0], self._time) if self._time else None
        return DataFile(size, schema_digest(self._schema), tuple(self._parts), digest, span)

    def abandon(self) -> None:
        try:
            self._writer.close()
            self._writer.where.close()
        except OSError:
            self._writer.is_open = False  # a full disk fails the footer as well
        finally:
            self.path.unlink(missing_ok=True)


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
