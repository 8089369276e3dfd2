"""The Parquet file around pages that a source has encoded itself: its page headers and its footer."""

import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import xxhash
import zstandard

from buslake.lake.log.records import DataFile, Part
from buslake.lake.parquet.arrow_writer import TIME_KEY, add_parts, schema_digest
from buslake.lake.parquet.thrift import (
    BINARY,
    BYTE,
    EMPTY_STRUCT,
    FALSE,
    I32,
    I64,
    LIST,
    STRUCT,
    binary,
    integer,
    listing,
    template,
)
from buslake.version import VERSION

_MAGIC = b"PAR1"
_WORTH_COMPRESSING = 256
_SAMPLE_BYTES = 2048

# The enumerations and structs of the specification, with the fields that we write.
_BOOLEAN, _INT64, _DOUBLE, _BYTE_ARRAY = map(integer, (0, 2, 5, 6))
_PLAIN, _RLE, _DELTA, _RLE_DICTIONARY = map(integer, (0, 3, 5, 8))
_UNCOMPRESSED, _ZSTD = map(integer, (0, 6))
_DATA_PAGE, _DICTIONARY_PAGE = map(integer, (0, 2))
_REQUIRED, _OPTIONAL = map(integer, (0, 1))
_UTF8, _UINT_64 = map(integer, (0, 14))

_PAGE = {"type": (1, I32), "uncompressed_size": (2, I32), "compressed_size": (3, I32)}
_DATA_HEADER = template(**_PAGE, data_page=(5, STRUCT))
_DICTIONARY_HEADER = template(**_PAGE, dictionary_page=(7, STRUCT))
_DATA_DETAILS = template(values=(1, I32), encoding=(2, I32), definitions=(3, I32), repetitions=(4, I32))
_DICTIONARY_DETAILS = template(values=(1, I32), encoding=(2, I32))
_COLUMN = {"type": (1, I32), "encodings": (2, LIST), "path": (3, LIST), "codec": (4, I32), "values": (5, I64)}
_COLUMN |= {"uncompressed_size": (6, I64), "compressed_size": (7, I64), "data_page": (9, I64)}
_PLAIN_COLUMN = template(**_COLUMN, statistics=(12, STRUCT))
_INDEXED_COLUMN = template(**_COLUMN, dictionary_page=(11, I64), statistics=(12, STRUCT))
_CHUNK = template(file_offset=(2, I64), meta_data=(3, STRUCT))
_NULLS = template(nulls=(3, I64))
_BOUNDS = template(nulls=(3, I64), maximum=(5, BINARY), minimum=(6, BINARY))
_ROW_GROUP = template(columns=(1, LIST), size=(2, I64), rows=(3, I64))
_ELEMENT = {"type": (1, I32), "repetition": (3, I32), "name": (4, BINARY)}
_KEY_VALUE = template(key=(1, BINARY), value=(2, BINARY))
_TYPE_ORDER = template(type_order=(1, STRUCT)) % EMPTY_STRUCT
_FOOTER = template(
    version=(1, I32),
    schema=(2, LIST),
    rows=(3, I64),
    groups=(4, LIST),
    keys=(5, LIST),
    writer=(6, BINARY),
    orders=(7, LIST),
)
_MICROSECONDS, _NANOSECONDS = (
    template(timestamp=(8, STRUCT))
    % (
        template(adjusted_to_utc=(1, FALSE), unit=(2, STRUCT))
        % (template(unit=(number, STRUCT)) % EMPTY_STRUCT)
    )
    for number in (2, 3)
)
_STRING = template(string=(1, STRUCT)) % EMPTY_STRUCT
_UNSIGNED = template(integer=(10, STRUCT)) % (template(bits=(1, BYTE), signed=(2, FALSE)) % bytes([64]))
_BARE = template(**_ELEMENT)
_LOGICAL = template(**_ELEMENT, logical=(10, STRUCT))
_ANNOTATED = template(**_ELEMENT, converted=(6, I32), logical=(10, STRUCT))
_TYPES: dict[pa.DataType, tuple[bytes, bytes, tuple[bytes, ...]]] = {
    pa.bool_(): (_BOOLEAN, _BARE, ()),
    pa.int64(): (_INT64, _BARE, ()),
    pa.uint64(): (_INT64, _ANNOTATED, (_UINT_64, _UNSIGNED)),
    pa.float64(): (_DOUBLE, _BARE, ()),
    pa.binary(): (_BYTE_ARRAY, _BARE, ()),
    pa.string(): (_BYTE_ARRAY, _ANNOTATED, (_UTF8, _STRING)),
    pa.timestamp("us"): (_INT64, _LOGICAL, (_MICROSECONDS,)),
    pa.timestamp("ns"): (_INT64, _LOGICAL, (_NANOSECONDS,)),
}
_ENCODINGS = {
    _DELTA: listing(I32, [_RLE, _DELTA]),
    _PLAIN: listing(I32, [_RLE, _PLAIN]),
    _RLE_DICTIONARY: listing(I32, [_RLE, _PLAIN, _RLE_DICTIONARY]),
}


class ColumnChunk(NamedTuple):
    """One column of one row group."""

    dictionary: memoryview | bytes
    """Empty if the data page holds the values themselves."""
    data: memoryview | bytes
    nulls: int = 0
    deltas: bool = False
    """Whether those values are DELTA_BINARY_PACKED instead of plain."""
    bounds: tuple[int, int] | None = None
    """The least and greatest value, for a column of signed integers or times."""
    entries: int = 0
    """The dictionary's length, unless it has eight bytes per entry."""
    compressible: bool = True


class _PerThread(threading.local):
    """Each thread has its own compressor: sharing one crashes the interpreter, and making one per page is slow."""

    def __init__(self) -> None:
        # Level -1 leaves out entropy coding, which gains little on packed bits.
        self.compress = zstandard.ZstdCompressor(level=-1).compress


_this_thread = _PerThread()


class FileSchema:
    """A file's columns. The one named as its time must give its bounds in every row group."""

    def __init__(self, schema: pa.Schema, time_column: str) -> None:
        elements = [template(name=(4, BINARY), children=(5, I32)) % (binary("schema"), integer(len(schema)))]
        self.columns = []
        for column in schema:
            physical, form, annotations = _TYPES[column.type]
            name = binary(column.name)
            elements.append(
                form % (physical, _OPTIONAL if column.nullable else _REQUIRED, name, *annotations)
            )
            self.columns.append((physical, listing(BINARY, [name])))
        self.elements = listing(STRUCT, elements)
        self.digest = schema_digest(schema)
        self.time_column, self.time_index = time_column, schema.get_field_index(time_column)


class PageWriter:
    def __init__(self, path: Path, layout: FileSchema) -> None:
        self.path, self._layout = path, layout
        self._file = path.open("wb", buffering=1 << 20)
        self._digest = xxhash.xxh3_64()
        self._size = 0
        self._groups: list[bytes] = []
        self._parts: list[Part] = []
        self._spans: list[tuple[int, int]] = []
        self._append(_MAGIC)

    def write(self, chunks: Sequence[ColumnChunk], parts: list[Part]) -> None:
        """Add a row group."""
        rows = integer(sum(count for _, count in parts))
        pieces: list[bytes | memoryview] = []
        described: list[bytes] = []
        at, group_size = self._size, 0
        for chunk, (physical, path) in zip(chunks, self._layout.columns, strict=True):
            dictionary, data, nulls, deltas, bounds, entries, compressible = chunk
            encoding = _RLE_DICTIONARY if dictionary else _DELTA if deltas else _PLAIN
            codec = _ZSTD if compressible and self._would_shrink(dictionary, data) else _UNCOMPRESSED
            pages = [(_DATA_HEADER, _DATA_PAGE, data, _DATA_DETAILS % (rows, encoding, _RLE, _RLE))]
            if dictionary:
                details = _DICTIONARY_DETAILS % (integer(entries or len(dictionary) // 8), _PLAIN)
                pages.insert(0, (_DICTIONARY_HEADER, _DICTIONARY_PAGE, dictionary, details))
            start, size = at, 0
            for form, kind, body, details in pages:
                stored = _this_thread.compress(body) if codec is _ZSTD else body
                header = form % (kind, integer(len(body)), integer(len(stored)), details)
                pieces += (header, stored)
                data_at, at, size = at, at + len(header) + len(stored), size + len(header) + len(body)
            statistics = _NULLS % integer(nulls)
            if bounds:
                statistics = _BOUNDS % (integer(nulls), *(binary(struct.pack("<q", n)) for n in bounds[::-1]))
            column = (
                physical,
                _ENCODINGS[encoding],
                path,
                codec,
                rows,
                *map(integer, (size, at - start, data_at)),
            )
            if dictionary:
                described.append(
                    _CHUNK % (integer(0), _INDEXED_COLUMN % (*column, integer(start), statistics))
                )
            else:
                described.append(_CHUNK % (integer(0), _PLAIN_COLUMN % (*column, statistics)))
            group_size += size
        self._append(b"".join(pieces))
        self._groups.append(_ROW_GROUP % (listing(STRUCT, described), integer(group_size), rows))
        add_parts(self._parts, parts)
        if span := chunks[self._layout.time_index].bounds:
            self._spans.append(span)

    def close(self) -> DataFile:
        footer = _FOOTER % (
            integer(2),
            self._layout.elements,
            integer(sum(count for _, count in self._parts)),
            listing(STRUCT, self._groups),
            listing(STRUCT, [_KEY_VALUE % (binary(TIME_KEY), binary(self._layout.time_column))]),
            binary(f"buslake version {VERSION}"),
            listing(STRUCT, [_TYPE_ORDER] * len(self._layout.columns)),
        )
        self._append(footer + struct.pack("<I", len(footer)) + _MAGIC)
        self._file.close()
        span = min(first for first, _ in self._spans), max(last for _, last in self._spans)
        return DataFile(self._size, self._layout.digest, tuple(self._parts), self._digest.hexdigest(), span)

    def abandon(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush as well
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _would_shrink(self, dictionary: memoryview | bytes, data: memoryview | bytes) -> bool:
        """Packed noise does not, and trying costs a tenth of a run, so a large page is judged by a sample."""
        if len(data) < 4 * _SAMPLE_BYTES:
            return len(dictionary) + len(data) >= _WORTH_COMPRESSING
        return len(_this_thread.compress(data[len(data) // 2 :][:_SAMPLE_BYTES])) < 0.8 * _SAMPLE_BYTES

    def _append(self, data: bytes) -> None:
        self._size += self._file.write(data)
        self._digest.update(data)
