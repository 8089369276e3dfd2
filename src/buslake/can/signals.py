"""Turning payloads into columns of signal values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from buslake.can.bits import Bytes, Integers, inlined, kernel, load, low_bits, shift_down
from buslake.can.database import Signal
from buslake.can.frames import HEAD, LENGTH_MASK, TIME, WORD

_SIGNED, _UNSIGNED, _FLOAT32, _FLOAT64 = range(4)
_WINDOW, _COLUMN, _SHIFT, _BITS, _KIND, _NEEDS, _EXACT = range(7)
_BLOCK_ROWS = 1024  # so that a block's words stay in the first-level cache while its signals are cut out


class Decoded(NamedTuple):
    table: pa.RecordBatch
    too_short: NDArray[np.bool_]
    """Per frame, whether some signal lies outside it."""
    out_of_range: NDArray[np.int32]
    """Per frame, how many of its values lie outside the DBC's range."""


class SignalDecoder:
    """Decodes a fixed list of signals, so the DBC alone decides the schema."""

    def __init__(self, signals: Sequence[Signal], null_out_of_range: bool) -> None:
        self.signals = signals
        self._null_out_of_range = null_out_of_range
        time = pa.field("t", pa.timestamp("us"), nullable=False)
        self.schema = pa.schema([time, *((signal.column, _arrow_type(signal)) for signal in signals)])
        self._types = self.schema.types[1:]
        self._specs = np.array(
            sorted(_spec(s, column) for column, s in enumerate(signals)), np.int64
        ).reshape(-1, 7)
        self._scales = np.array([(s.factor, s.offset, *_limits(s)) for s in signals], np.float64).reshape(
            -1, 4
        )

    def decode(self, rows: Integers, heap: Bytes) -> Decoded:
        count, width = len(rows), len(self.signals)
        times, values = np.empty(count, np.int64), np.empty((width, count), np.float64)
        bitmaps, nulls = np.empty((width, (count + 7) // 8), np.uint8), np.zeros(width, np.int64)
        too_short, out_of_range = np.zeros(count, np.bool_), np.zeros(count, np.int32)
        outputs = (times, values, bitmaps, nulls, too_short, out_of_range)
        _decode(rows, heap, self._specs, self._scales, self._null_out_of_range, *outputs)
        columns = [pa.Array.from_buffers(pa.timestamp("us"), count, [None, pa.py_buffer(times)])]
        for index, (kind, missing) in enumerate(zip(self._types, nulls.tolist(), strict=True)):
            if self.signals[index].bits > 64:
                columns.append(_wide(self.signals[index], rows, heap))
            else:
                buffers = [pa.py_buffer(bitmaps[index]) if missing else None, pa.py_buffer(values[index])]
                columns.append(pa.Array.from_buffers(kind, count, buffers, missing))
        return Decoded(pa.RecordBatch.from_arrays(columns, schema=self.schema), too_short, out_of_range)


def raw_values(signal: Signal, rows: Integers, heap: Bytes) -> tuple[NDArray[np.uint64], NDArray[np.bool_]]:
    """A multiplexor's bits in each frame, and whether the frame is long enough to hold them."""
    spec = _spec(signal, 0)
    words, lengths = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)
    _gather(rows, heap, spec[_WINDOW], words, lengths)
    raw = words.view(np.uint64) >> np.uint64(spec[_SHIFT]) & np.uint64((1 << signal.bits) - 1)
    return raw, lengths >= signal.bytes_needed


def _arrow_type(signal: Signal) -> pa.DataType:
    if signal.bits > 64:
        return pa.binary()
    return (pa.int64() if signal.signed else pa.uint64()) if signal.stays_integer else pa.float64()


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


def _wide(signal: Signal, rows: Integers, heap: Bytes) -> pa.Array:
    """A signal of over 64 bits is no number: it is kept as its bytes, in the order of the frame."""
    first, end = signal.first_bit // 8, signal.bytes_needed
    shift = 8 * end - signal.first_bit - signal.bits if signal.big_endian else signal.first_bit % 8

    def cut(at: int) -> bytes:
        number = int.from_bytes(
            heap[at + first : at + end].tobytes(), "big" if signal.big_endian else "little"
        )
        number = number >> shift & (1 << signal.bits) - 1
        return number.to_bytes((signal.bits + 7) // 8, "big" if signal.big_endian else "little")

    return pa.array(
        [cut(at) if head & LENGTH_MASK >= end else None for _, head, at in rows.tolist()], pa.binary()
    )


@inlined
def _swap_bytes(word: int) -> int:
    word = (word & 0x00FF00FF00FF00FF) << 8 | shift_down(word, 8) & 0x00FF00FF00FF00FF
    word = (word & 0x0000FFFF0000FFFF) << 16 | shift_down(word, 16) & 0x0000FFFF0000FFFF
    return word << 32 | shift_down(word, 32)


@kernel
def _gather(rows: Integers, heap: Bytes, window: int, words: Integers, lengths: Integers) -> None:
    """Load one window of each payload. Bits past a payload's end are arbitrary."""
    big_endian, byte, bit = window & 1, window >> 4, window >> 1 & 7
    for row in range(len(rows)):
        length, word, ninth = rows[row, HEAD] & LENGTH_MASK, rows[row, WORD], 0
        if length > 8:
            word, ninth = load(heap, word + byte), load(heap, word + byte + 8) & 0xFF
        else:
            word = shift_down(word, 8 * byte & 63)
        if big_endian:
            word = _swap_bytes(word) << bit | ninth >> 8 - bit
        elif bit:
            word = shift_down(word, bit) | ninth << 64 - bit
        words[row], lengths[row] = word, length


@kernel
def _decode(
    rows: Integers,
    heap: Bytes,
    specs: Integers,
    scales: NDArray[np.float64],
    null_out_of_range: bool,
    times: Integers,
    values: NDArray[np.float64],
    bitmaps: Bytes,
    nulls: Integers,
    too_short: NDArray[np.bool_],
    out_of_range: NDArray[np.int32],
) -> None:
    """Each inner loop is kept free of branches, so that the compiler turns it into vector instructions."""
    words, lengths, raw = (
        np.empty(_BLOCK_ROWS, np.int64),
        np.empty(_BLOCK_ROWS, np.int64),
        np.empty(_BLOCK_ROWS, np.int64),
    )
    valid = np.zeros(_BLOCK_ROWS, np.uint8)
    eights = valid.view(np.int64)
    for row in range(len(rows)):
        times[row] = rows[row, TIME]
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = rows[start : start + _BLOCK_ROWS]
        count, window, most_needed = len(block), -1, 0
        shorts, strays = too_short[start : start + count], out_of_range[start : start + count]
        for spec in specs:
            column, shift, bits, kind, needs = (
                spec[_COLUMN],
                spec[_SHIFT],
                spec[_BITS],
                spec[_KIND],
                spec[_NEEDS],
            )
            factor, offset, low, high = (
                scales[column, 0],
                scales[column, 1],
                scales[column, 2],
                scales[column, 3],
            )
            if spec[_WINDOW] != window:
                window = spec[_WINDOW]
                _gather(block, heap, window, words, lengths)
            most_needed = max(most_needed, needs)
            out = values[column, start : start + count]
            if kind == _SIGNED:
                for row in range(count):
                    raw[row] = words[row] << 64 - shift - bits >> 64 - bits
                    out[row] = raw[row] * factor + offset
            else:
                mask = low_bits(-1, bits)
                for row in range(count):
                    raw[row] = shift_down(words[row], shift) & mask
                if kind == _UNSIGNED:
                    for row in range(count):
                        out[row] = np.uint64(raw[row]) * factor + offset
                elif kind == _FLOAT32:
                    for row in range(count):
                        out[row] = np.uint32(raw[row]).view(np.float32) * factor + offset
                else:
                    for row in range(count):
                        out[row] = np.int64(raw[row]).view(np.float64) * factor + offset
            present = 0
            for row in range(count):
                inside = lengths[row] >= needs
                stray = inside & ((out[row] < low) | (out[row] > high))
                keep = inside & (not (stray & null_out_of_range))
                strays[row] += stray
                valid[row] = keep
                present += keep
            nulls[column] += count - present
            bitmap = bitmaps[column, start // 8 : (start + count + 7) // 8]
            for byte in range(bitmap.size):
                bitmap[byte] = shift_down(eights[byte] * 0x0102040810204080, 56)
            if spec[_EXACT]:
                for row in range(count):
                    out[row] = np.int64(raw[row]).view(np.float64)
        for row in range(count):
            shorts[row] = block[row, HEAD] & LENGTH_MASK < most_needed
