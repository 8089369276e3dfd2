"""Encodes events as Parquet pages, several times faster than pyarrow's writer.

Events arrive as a row per pulse, with lists of times of flight and pixels. What a pulse's events share
is written as one run each, so it is never spelt out event by event.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa

from buslake.kernels import Bytes, Integers, kernel, scratch
from buslake.lake.log.records import DataFile
from buslake.lake.parquet import encodings
from buslake.lake.parquet.page_writer import ColumnChunk, FileSchema, PageWriter
from buslake.lake.parquet.types import arrow_type
from buslake.neutron.tables import EVENTS

_FILE_SCHEMA = FileSchema(
    pa.schema(
        pa.field(name, arrow_type(kind), nullable=name == "pixel_id") for name, kind in EVENTS.columns.items()
    ),
    "pulse_time",
)
_NO_DELTAS = bytes([0x80, 0x02, 4, 0, 0])
"""Blocks of 256 in 4 parts, no values, and a first value of 0."""


class EventWriter:
    """Builds one file of events. Any thread may call it, but only one at a time."""

    def __init__(self, path: Path) -> None:
        self._file = PageWriter(path, _FILE_SCHEMA)
        self.path = path

    def close(self) -> DataFile:
        return self._file.close()

    def abandon(self) -> None:
        self._file.abandon()

    def write(self, pulses: pa.Table, owners: str) -> None:
        """Add a row group. The table has one chunk, and none of its pulses is empty."""
        columns = {name: pulses[name].chunk(0) for name in EVENTS.columns}
        sizes = np.diff(columns["tof_ns"].offsets.to_numpy()).astype(np.int64)
        chunks = [_chunk(name, column, sizes) for name, column in columns.items()]
        self._file.write(chunks, [(owners, int(sizes.sum()))])


def compile_kernels() -> None:
    """Compile the kernels before they are needed.

    After an install that takes a few seconds, which would delay the last commit of a stopped capture.
    """
    _chunk("pixel_id", pa.array([[0]]), np.ones(1, np.int64))


def _chunk(name: str, column: pa.Array, sizes: Integers) -> ColumnChunk:
    """Encode one column. `sizes` is the number of events in each pulse."""
    if pa.types.is_list(column.type):
        levels = b""
        if name == "pixel_id":
            levels = _runs(column.is_valid().to_numpy(zero_copy_only=False).astype(np.int64), sizes, 1)
            levels = len(levels).to_bytes(4, "little") + levels
        values = column.flatten().to_numpy()
        page = _deltas(levels, values) if len(values) else levels + _NO_DELTAS
        nulls = int(sizes.sum()) - len(values)
        if page is None:
            return ColumnChunk(b"", levels + values.astype("<i8").tobytes(), nulls)
        return ColumnChunk(b"", page, nulls, deltas=True, compressible=False)
    if pa.types.is_boolean(column.type):
        flags = column.to_numpy(zero_copy_only=False)
        each = np.repeat(flags, sizes) if flags.any() else np.zeros(sizes.sum(), bool)
        return ColumnChunk(b"", np.packbits(each, bitorder="little").tobytes())
    if pa.types.is_dictionary(column.type):
        used, codes = np.unique(column.indices.to_numpy(), return_inverse=True)
        words = [word.encode() for word in column.dictionary.take(used).to_pylist()]
        dictionary = b"".join(len(word).to_bytes(4, "little") + word for word in words)
        return ColumnChunk(dictionary, _indexes(codes, sizes, len(used)), entries=len(used))
    numbers, codes = np.unique(column.cast(pa.int64()).to_numpy(), return_inverse=True)
    bounds = (int(numbers[0]), int(numbers[-1]))
    return ColumnChunk(numbers.astype("<i8").tobytes(), _indexes(codes, sizes, len(numbers)), bounds=bounds)


def _indexes(codes: Integers, sizes: Integers, entries: int) -> bytes:
    """A page of dictionary indexes, in which each code is repeated for the events of its pulse."""
    width = max(entries - 1, 1).bit_length()
    return bytes([width]) + _runs(codes, sizes, width)


def _runs(values: Integers, sizes: Integers, width: int) -> bytes:
    """Run-length encode values of `width` bits, each repeated by its size."""
    firsts = np.flatnonzero(np.diff(values, prepend=-1))
    out = np.empty(16 * len(firsts) + 8, np.uint8)
    return out[: _write_runs(out, values[firsts], np.add.reduceat(sizes, firsts), width)].tobytes()


def _deltas(prefix: bytes, values: Integers) -> memoryview | None:
    """Delta-encode values after a prefix, unless they lie too far apart."""
    out = scratch(np.uint8, len(prefix) + 4 * len(values) + 4096)
    out[: len(prefix)] = np.frombuffer(prefix, np.uint8)
    end = encodings.write_deltas(out, len(prefix), values, np.empty(4 * encodings.BLOCK, np.int64))
    return out[:end].data if end >= 0 else None


@kernel
def _write_runs(out: Bytes, values: Integers, counts: Integers, width: int) -> int:
    at = 0
    for index in range(len(values)):
        at = encodings.run(out, at, values[index], counts[index], width)
    return at
