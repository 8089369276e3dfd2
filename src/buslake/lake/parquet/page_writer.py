"""Writes a Parquet file around pages that a source has encoded itself, adding their headers and the footer."""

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
    TRUE,
    binary,
    integer,
    listing,
    template,
)
from buslake.version import VERSION

_MAGIC = b"PAR1"
_WORTH_COMPRESSING = 1024
_SAMPLE_BYTES = 2048

# The enumerations and structs of the specification, with the fields that we write.
_BOOLEAN, _INT64, _DOUBLE, _BYTE_ARRAY = map(integer, (0, 2, 5, 6))
_PLAIN, _RLE, _DELTA, _RLE_DICTIONARY = map(integer, (0, 3, 5, 8))
_UNCOMPRESSED, _ZSTD = map(integer, (0, 6))
_DATA_PAGE, _DICTIONARY_PAGE = map(integer, (0, 2))
_REQUIRED, _OPTIONAL = map(integer, (0, 1))
_UTF8, _TIMESTAMP_MICROS, _UINT_64 = map(integer, (0, 10, 14))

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
_BOUNDS = template(
    nulls=(3, I64), maximum=(5, BINARY), minimum=(6, BINARY), is_maximum=(7, TRUE), is_minimum=(8, TRUE)
)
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
    pa.timestamp("us"): (_INT64, _ANNOTATED, (_TIMESTAMP_MICROS, _MICROSECONDS)),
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
    """The least and greatest value of a column of eight-byte values, each as the signed integer of its bits."""
    entries: int = 0
    """The dictionary's length, unless it has eight bytes per entry."""
    compressible: bool = True
    pages: Sequence[Sequence[int]] = ()
    """If the data is several pages, the rows and the bytes of each."""


class _PerThread(threading.local):
    """Each thread has its own compressor: sharing one crashes the interpreter, and making one per page is slow."""

    def __init__(self) -> None:
        # Level -1 leaves out entropy coding, which gains little on packed bits.
        self.compress = zstandard.ZstdCompressor(level=-1).compress


_this_thread = _PerThread()


class _Column(NamedTuple):
    physical_type: bytes
    path: bytes


class _Pages(NamedTuple):
    """A column chunk as it is stored: each page is a header and a body."""

    dictionary: list[bytes | memoryview]
    data: list[bytes | memoryview]
    encoding: bytes
    codec: bytes
    uncompressed_size: int


class FileSchema:
    """A file's columns. The one named as its time must give its bounds in every row group."""

    def __init__(self, schema: pa.Schema, time_column: str) -> None:
        elements = [template(name=(4, BINARY), children=(5, I32)) % (binary("schema"), integer(len(schema)))]
        self.columns: list[_Column] = []
        for column in schema:
            physical, form, annotations = _TYPES[column.type]
            name = binary(column.name)
            elements.append(
                form % (physical, _OPTIONAL if column.nullable else _REQUIRED, name, *annotations)
            )
            self.columns.append(_Column(physical, path=listing(BINARY, [name])))
        self.elements = listing(STRUCT, elements)
        self.digest = schema_digest(schema)
        self.time_column = time_column
        self.time_index = schema.get_field_index(time_column)


class PageWriter:
    """Builds one file. Any thread may call it, but only one at a time."""

    def __init__(self, path: Path, schema: FileSchema) -> None:
        self.path = path
        self._schema = schema
        self._file = path.open("wb", buffering=1 << 16)
        self._digest = xxhash.xxh3_64()
        self._size = 0
        self._groups: list[bytes] = []
        self._parts: list[Part] = []
        self._spans: list[tuple[int, int]] = []
        self._append(_MAGIC)

    def write(self, chunks: Sequence[ColumnChunk], parts: list[Part]) -> None:
        """Add a row group."""
        count = sum(count for _, count in parts)
        rows = integer(count)
        pieces: list[bytes | memoryview] = []
        described: list[bytes] = []
        offset = self._size
        uncompressed_size = 0
        for chunk, column in zip(chunks, self._schema.columns, strict=True):
            pages = _pages(chunk, count)
            data_offset = offset + sum(map(len, pages.dictionary))
            end = data_offset + sum(map(len, pages.data))
            described.append(_chunk_metadata(column, chunk, pages, rows, offset, data_offset, end))
            pieces += pages.dictionary + pages.data
            uncompressed_size += pages.uncompressed_size
            offset = end
        self._append(b"".join(pieces))
        self._groups.append(_ROW_GROUP % (listing(STRUCT, described), integer(uncompressed_size), rows))
        add_parts(self._parts, parts)
        if span := chunks[self._schema.time_index].bounds:
            self._spans.append(span)

    def close(self) -> DataFile:
        footer = _FOOTER % (
            integer(2),
            self._schema.elements,
            integer(sum(count for _, count in self._parts)),
            listing(STRUCT, self._groups),
            listing(STRUCT, [_KEY_VALUE % (binary(TIME_KEY), binary(self._schema.time_column))]),
            binary(f"buslake version {VERSION}"),
            listing(STRUCT, [_TYPE_ORDER] * len(self._schema.columns)),
        )
        self._append(footer + struct.pack("<I", len(footer)) + _MAGIC)
        self._file.close()
        span = min(first for first, _ in self._spans), max(last for _, last in self._spans)
        return DataFile(self._size, self._schema.digest, tuple(self._parts), self._digest.hexdigest(), span)

    def abandon(self) -> None:
        with suppress(OSError):  # a full disk fails the last flush as well
            self._file.close()
        self.path.unlink(missing_ok=True)

    def _append(self, data: bytes) -> None:
        self._size += self._file.write(data)
        self._digest.update(data)


def _pages(chunk: ColumnChunk, rows: int) -> _Pages:
    """Compress a chunk's pages where that pays, and put a header before each."""
    codec = _ZSTD if chunk.compressible and _would_shrink(chunk) else _UNCOMPRESSED
    encoding = _DELTA if chunk.deltas else _PLAIN
    dictionary: list[bytes | memoryview] = []
    size = len(chunk.dictionary) + len(chunk.data)
    if chunk.dictionary:
        encoding = _RLE_DICTIONARY
        details = _DICTIONARY_DETAILS % (integer(chunk.entries or len(chunk.dictionary) // 8), _PLAIN)
        dictionary = _page(_DICTIONARY_HEADER, _DICTIONARY_PAGE, details, chunk.dictionary, codec)
        size += len(dictionary[0])
    data: list[bytes | memoryview] = []
    start = 0
    for count, length in chunk.pages or [(rows, len(chunk.data))]:
        details = _DATA_DETAILS % (integer(count), encoding, _RLE, _RLE)
        data += _page(_DATA_HEADER, _DATA_PAGE, details, chunk.data[start : start + length], codec)
        size += len(data[-2])
        start += length
    return _Pages(dictionary, data, encoding, codec, uncompressed_size=size)


def _page(
    header: bytes, page_type: bytes, details: bytes, body: memoryview | bytes, codec: bytes
) -> list[bytes | memoryview]:
    stored = _this_thread.compress(body) if codec is _ZSTD else body
    return [header % (page_type, integer(len(body)), integer(len(stored)), details), stored]


def _would_shrink(chunk: ColumnChunk) -> bool:
    """Whether compression is likely to pay. A large page is judged by a sample, since noise costs time to try."""
    if len(chunk.data) < len(chunk.pages) * _WORTH_COMPRESSING:
        return False
    if len(chunk.data) < 4 * _SAMPLE_BYTES:
        return len(chunk.dictionary) + len(chunk.data) >= _WORTH_COMPRESSING
    middle = len(chunk.data) // 2
    return len(_this_thread.compress(chunk.data[middle : middle + _SAMPLE_BYTES])) < 0.8 * _SAMPLE_BYTES


def _chunk_metadata(
    column: _Column, chunk: ColumnChunk, pages: _Pages, rows: bytes, start: int, data_start: int, end: int
) -> bytes:
    """What the footer says of a chunk that lies between two offsets of the file."""
    statistics = _NULLS % integer(chunk.nulls)
    if chunk.bounds:
        minimum, maximum = (binary(struct.pack("<q", bound)) for bound in chunk.bounds)
        statistics = _BOUNDS % (integer(chunk.nulls), maximum, minimum)
    description = (column.physical_type, _ENCODINGS[pages.encoding], column.path, pages.codec, rows)
    place = (integer(pages.uncompressed_size), integer(end - start), integer(data_start))
    if pages.dictionary:
        metadata = _INDEXED_COLUMN % (*description, *place, integer(start), statistics)
    else:
        metadata = _PLAIN_COLUMN % (*description, *place, statistics)
    return _CHUNK % (integer(0), metadata)
