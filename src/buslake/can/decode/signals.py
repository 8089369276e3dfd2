"""Turning payloads into the Parquet pages of their signals.

A general writer has to hash every double to find a column's dictionary, which took nearly half
of a run. Here the raw integer of a signal is its place in the dictionary, so only the distinct
values are ever scaled, and no column of doubles is made.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from buslake.can.databases.model import Signal
from buslake.can.frames import HEAD, LENGTH_MASK, TIME, WORD
from buslake.kernels import (
    Bytes,
    Integers,
    i64,
    inlined,
    kernel,
    load,
    low_bits,
    scratch,
    shift_down,
    store,
    subroutine,
)
from buslake.lake.parquet import encodings
from buslake.lake.parquet.page_writer import ColumnChunk, FileSchema

_SIGNED, _UNSIGNED, _FLOAT32, _FLOAT64 = range(4)
_WINDOW, _COLUMN, _SHIFT, _BITS, _KIND, _NEEDS, _EXACT = range(7)
_MAX_DICTIONARY = 1 << 16


class EncodedRowGroup(NamedTuple):
    chunks: list[ColumnChunk]
    """`t`, then each signal."""
    too_short: Integers
    """Per log, the frames that some signal lies outside of."""
    out_of_range: Integers
    """Per log, the values outside their DBC range."""


class SignalDecoder:
    def __init__(self, signals: Sequence[Signal], null_out_of_range: bool) -> None:
        self.signals = signals
        self._null_out_of_range = null_out_of_range
        self._specs = np.array(
            sorted(_spec(signal, column) for column, signal in enumerate(signals)), np.int64
        )
        self._scales = np.array([(s.factor, s.offset, *_limits(s)) for s in signals], np.float64)

    def decode(self, rows: Integers, ends: Integers, heap: Bytes) -> EncodedRowGroup:
        """Encode one row group. `ends` says where each log's frames end."""
        count = len(rows)
        room = count + 4 * encodings.BLOCK
        # A column is at most a dictionary entry, an index and a level per row.
        out = scratch(np.uint8, (len(self.signals) + 1) * (11 * room + 2048))
        layout, counts = np.empty((len(self.signals), 4), np.int64), np.zeros((2, len(ends)), np.int64)
        work = scratch(np.int64, 3, room), scratch(np.uint16, 4, room), scratch(np.uint16, _MAX_DICTIONARY)
        time_end, first, last = _decode(
            rows, ends, heap, self._specs, self._scales, self._null_out_of_range, out, layout, counts, *work
        )
        view = out.data
        chunks = [ColumnChunk(view[:0], view[:time_end], deltas=True, bounds=(first, last))]
        for signal, (start, middle, end, nulls) in zip(self.signals, layout.tolist(), strict=True):
            chunks.append(
                _wide(signal, rows, heap)
                if signal.bits > 64
                else ColumnChunk(view[start:middle], view[middle:end], nulls)
            )
        return EncodedRowGroup(chunks, counts[0], counts[1])


def schema_of(signals: Sequence[Signal]) -> FileSchema:
    """`t`, then a column per signal. The DBC alone decides it."""
    columns = [pa.field("t", pa.timestamp("us"), nullable=False)]
    for signal in signals:
        kind = (pa.int64() if signal.signed else pa.uint64()) if signal.stays_integer else pa.float64()
        columns.append(pa.field(signal.column, pa.binary() if signal.bits > 64 else kind))
    return FileSchema(pa.schema(columns), "t")


def raw_values(signal: Signal, rows: Integers, heap: Bytes) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """A multiplexor's bits in each frame, and whether the frame is long enough to hold them."""
    spec, words = _spec(signal, 0), np.empty(len(rows), np.int64)
    _gather(rows, heap, spec[_WINDOW], words)
    raw = words.view(np.uint64) >> np.uint64(spec[_SHIFT]) & np.uint64((1 << signal.bits) - 1)
    return raw, rows[:, HEAD] & LENGTH_MASK >= signal.bytes_needed


def _spec(signal: Signal, column: int) -> tuple[int, ...]:
    """Signals are cut from windows of 64 bits, and those that fit in the same window share its loading."""
    bits = min(signal.bits, 64)
    within = signal.first_bit % 64
    origin, within = (signal.first_bit - within, within) if within + bits <= 64 else (signal.first_bit, 0)
    shift = 64 - within - bits if signal.big_endian else within
    kind = (
        (_FLOAT32 if bits == 32 else _FLOAT64) if signal.is_float else _SIGNED if signal.signed else _UNSIGNED
    )
    return (
        origin << 1 | signal.big_endian,
        column,
        shift,
        bits,
        kind,
        signal.bytes_needed,
        signal.stays_integer,
    )


def _limits(signal: Signal) -> tuple[float, float]:
    """DBC files round their limits, as in 250.996 for 250.99609375, so allow for that but never half a step."""
    if not signal.has_range or signal.bits > 64:
        return -np.inf, np.inf
    size = max(abs(signal.minimum), abs(signal.maximum))
    slack = size * 1e-7 if signal.is_float else min(size * 1e-5, abs(signal.factor) / 2)
    return signal.minimum - slack, signal.maximum + slack


def _wide(signal: Signal, rows: Integers, heap: Bytes) -> ColumnChunk:
    """A signal of over 64 bits is no number: it is kept as its bytes, in the order of the frame."""
    first, end, size = signal.first_bit // 8, signal.bytes_needed, (signal.bits + 7) // 8
    shift = 8 * end - signal.first_bit - signal.bits if signal.big_endian else signal.first_bit % 8
    inside = rows[:, HEAD] & LENGTH_MASK >= end
    levels = np.empty(len(rows) + 4 * encodings.BLOCK, np.uint8)
    flags = np.pad(inside, (0, encodings.BLOCK)).astype(np.uint16)
    page = bytearray(levels[: _levels(levels, 0, flags, len(rows), True)].data)
    for at in rows[inside, WORD].tolist():
        number = int.from_bytes(heap[at + first : at + end].data, "big" if signal.big_endian else "little")
        page += size.to_bytes(4, "little")
        page += (number >> shift & (1 << signal.bits) - 1).to_bytes(
            size, "big" if signal.big_endian else "little"
        )
    return ColumnChunk(memoryview(b""), memoryview(page), len(rows) - int(inside.sum()))


@inlined
def _swap_bytes(word: int) -> int:
    word = (word & 0x00FF00FF00FF00FF) << 8 | shift_down(word, 8) & 0x00FF00FF00FF00FF
    word = (word & 0x0000FFFF0000FFFF) << 16 | shift_down(word, 16) & 0x0000FFFF0000FFFF
    return word << 32 | shift_down(word, 32)


@kernel
def _gather(rows: Integers, heap: Bytes, window: int, words: Integers) -> None:
    """Load one window of each payload. Bits past a payload's end are arbitrary."""
    big_endian, byte, bit = window & 1, window >> 4, window >> 1 & 7
    for row in range(len(rows)):
        word, ninth = rows[row, WORD], 0
        if rows[row, HEAD] & LENGTH_MASK > 8:
            word, ninth = load(heap, word + byte), load(heap, word + byte + 8) & 0xFF if bit else 0
        else:
            word = shift_down(word, 8 * byte & 63)
        if big_endian:
            word = _swap_bytes(word) << bit | ninth >> 8 - bit
        elif bit:
            word = shift_down(word, bit) | ninth << 64 - bit
        words[row] = word


@subroutine
def _cut(words: Integers, count: int, spec: Integers, raw: Integers) -> tuple[int, int]:
    """A signal's raw values, and the least and greatest of them."""
    up, down = 64 - spec[_SHIFT] - spec[_BITS] & 63, 64 - spec[_BITS] & 63
    mask = -1 if spec[_KIND] == _SIGNED else low_bits(-1, spec[_BITS])
    least, greatest = (1 << 63) - 1, -(1 << 63)
    for row in range(count):
        value = raw[row] = words[row] << up >> down & mask
        least, greatest = min(least, value), max(greatest, value)
    return least, greatest


@subroutine
def _index(
    raw: Integers,
    count: int,
    least: int,
    span: int,
    places: NDArray[np.uint16],
    distinct: Integers,
    indices: NDArray[np.uint16],
) -> int:
    """List the distinct raw values, give each row its place in that list, and return the list's length."""
    for value in range(span):
        places[value] = span == 1
    for row in range(count if span > 1 else 0):
        places[np.uint64(raw[row] - least)] = 1
    found = 0
    for value in range(span):
        distinct[found], seen = least + value, places[value]
        places[value] = found
        found += seen
    for row in range(count):
        indices[row] = places[np.uint64(raw[row] - least)]
    return found


@subroutine
def _scale(
    values: Integers, count: int, spec: Integers, scale: NDArray[np.float64], strays: NDArray[np.uint16]
) -> int:
    """Turn raw values into the bits of physical ones, mark those out of range, and return how many are."""
    kind, exact, total = spec[_KIND], spec[_EXACT], 0
    factor, offset, low, high = scale[0], scale[1], scale[2], scale[3]
    for index in range(count):
        raw = values[index]
        if kind == _SIGNED:
            number = np.float64(raw)
        elif kind == _UNSIGNED:
            number = np.float64(np.uint64(raw))
        elif kind == _FLOAT32:
            number = np.float64(np.uint32(raw).view(np.float32))
        else:
            number = np.int64(raw).view(np.float64)
        number = number * factor + offset
        values[index] = raw if exact else np.float64(number).view(np.int64)
        stray = strays[index] = (number < low) | (number > high)
        total += i64(stray)
    return total


@kernel
def _levels(out: Bytes, at: int, present: NDArray[np.uint16], count: int, has_nulls: bool) -> int:
    """The start of a data page: which rows have a value, after the length of that list."""
    end = (
        encodings.hybrid(out, at + 4, present, count, 1)
        if has_nulls
        else encodings.run(out, at + 4, 1, count, 1)
    )
    for byte in range(4):
        out[at + byte] = end - at - 4 >> 8 * byte & 0xFF
    return end


@subroutine
def _plain(out: Bytes, at: int, values: Integers, count: int) -> int:
    for index in range(count):
        store(out, at + 8 * index, values[index])
    return at + 8 * count


@kernel
def _decode(
    rows: Integers,
    ends: Integers,
    heap: Bytes,
    specs: Integers,
    scales: NDArray[np.float64],
    null_out_of_range: bool,
    out: Bytes,
    layout: Integers,
    counts: Integers,
    wide: Integers,
    narrow: NDArray[np.uint16],
    places: NDArray[np.uint16],
) -> tuple[int, int, int]:
    """Fill `out` with the time page, then each signal's dictionary and data page, at the places in `layout`."""
    words, raw, distinct = wide[0], wide[1], wide[2]
    lengths, indices, strays, present = narrow[0], narrow[1], narrow[2], narrow[3]
    count, first, last, shortest = len(rows), rows[0, TIME], rows[0, TIME], LENGTH_MASK
    for row in range(count):
        time, length = rows[row, TIME], rows[row, HEAD] & LENGTH_MASK
        raw[row], lengths[row] = time, length
        first, last, shortest = min(first, time), max(last, time), min(shortest, length)
    at = time_end = encodings.deltas(out, 0, raw, count, distinct)
    window, most_needed = -1, 0
    for number in range(len(specs)):
        spec = specs[number]
        column, needs = spec[_COLUMN], spec[_NEEDS]
        most_needed = max(most_needed, needs)
        if spec[_WINDOW] != window:
            window = spec[_WINDOW]
            _gather(rows, heap, window, words)
        least, greatest = _cut(words, count, spec, raw)
        indexed = 0 <= greatest - least < min(_MAX_DICTIONARY, 256 + 4 * count)
        values = distinct if indexed else raw
        size = (
            _index(raw, count, least, greatest - least + 1, places, distinct, indices) if indexed else count
        )
        kept = count
        if _scale(values, size, spec, scales[column], strays) or shortest < needs:
            kept = start = 0
            for log in range(ends.size):
                found = 0
                for row in range(np.uint64(start), np.uint64(ends[log])):
                    inside = lengths[row] >= needs
                    stray = inside & (strays[np.uint64(indices[row]) if indexed else row] != 0)
                    keep = present[row] = inside & (not (stray & null_out_of_range))
                    if indexed:
                        indices[np.uint64(kept)] = indices[row]
                    else:
                        raw[np.uint64(kept)] = raw[row]
                    kept, found = kept + keep, found + stray
                counts[1, log], start = counts[1, log] + found, ends[log]
        layout[column, 0] = at
        at = layout[column, 1] = _plain(out, at, values, size if indexed else 0)
        at = _levels(out, at, present, count, kept < count)
        if indexed:
            width = out[at] = max(1, encodings.bit_width(size - 1))
            at = encodings.hybrid(out, at + 1, indices, kept, width)
        else:
            at = _plain(out, at, raw, kept)
        layout[column, 2], layout[column, 3] = at, count - kept
    log = 0
    for row in range(count if shortest < most_needed else 0):
        while row >= ends[log]:
            log += 1
        counts[0, log] += lengths[row] < most_needed
    return time_end, first, last
