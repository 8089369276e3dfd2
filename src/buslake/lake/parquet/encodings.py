"""Parquet's integer encodings, as the format's specification defines them.

Each function writes at a position in a buffer and returns where it ended. It may scribble on the
eight bytes after that.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from buslake.kernels import Bytes, Integers, i64, inlined, shift_down, store, subroutine
from buslake.lake.parquet.jumps import WIDEST_DELTA

BLOCK = 64
"""Values that are packed together. An array of values must have room for a last, partial block."""
_DELTA_BLOCKS = 4


@inlined
def bit_width(largest: int) -> int:
    width = 0
    while shift_down(largest, width):
        width += 1
    return width


@inlined
def zigzag(number: int) -> int:
    return (number << 1) ^ (number >> 63)


@subroutine
def varint(out: Bytes, at: int, number: int) -> int:
    while shift_down(number, 7):
        out[at] = (number & 0x7F) | 0x80
        number = shift_down(number, 7)
        at += 1
    out[at] = number
    return at + 1


@inlined
def _pack(out: Bytes, at: int, values: NDArray[Any], groups: int, width: int) -> int:
    """Pack groups of eight values, of at most 56 bits each."""
    if width <= 8:
        for group in range(groups):
            word = 0
            for index in range(8):
                word |= i64(values[8 * group + index]) << (index * width)
            store(out, at + group * width, word)
    else:
        word = filled = 0
        end = at
        for index in range(8 * groups):
            word |= i64(values[index]) << filled
            filled += width
            store(out, end, word)
            # The whole bytes are done with; the bits left over start the next word.
            word = shift_down(word, filled & 56)
            end += filled >> 3
            filled &= 7
    return at + groups * width


@subroutine
def run(out: Bytes, at: int, value: int, count: int, width: int) -> int:
    """Write one value many times over, in the hybrid encoding."""
    if not count:
        return at
    at = varint(out, at, count << 1)
    store(out, at, value)
    return at + (width + 7) // 8


@subroutine
def hybrid(out: Bytes, at: int, values: NDArray[np.uint16], count: int, width: int) -> int:
    """Write runs where whole blocks are equal, and packed bits elsewhere. Going by blocks needs few branches."""
    for index in range(count, count + (-count % BLOCK)):
        values[index] = values[count - 1]
    repeated = repeats = 0
    for start in range(0, count, BLOCK):
        block = values[start : start + BLOCK]
        size = min(BLOCK, count - start)
        differences = 0
        for index in range(BLOCK):
            differences |= block[index] ^ block[0]
        if differences or block[0] != repeated:
            at = run(out, at, repeated, repeats, width)
            repeated = i64(block[0])
            repeats = 0
        if differences:
            groups = (size + 7) // 8
            out[at] = (groups << 1) | 1
            at = _pack(out, at + 1, block, groups, width)
        else:
            repeats += size
    return run(out, at, repeated, repeats, width)


@subroutine
def deltas(out: Bytes, at: int, values: Integers, count: int, steps: Integers) -> int:
    """Write DELTA_BINARY_PACKED, or return -1 if a delta would be too wide. `steps` is work space."""
    size = _DELTA_BLOCKS * BLOCK
    for number in (size, _DELTA_BLOCKS, count, zigzag(values[0])):
        at = varint(out, at, number)
    for start in range(0, count - 1, size):
        used = min(size, count - 1 - start)
        source = values[start:]
        least = 1 << 62
        for index in range(used):
            steps[index] = source[index + 1] - source[index]
            least = min(least, steps[index])
        for index in range(size):
            steps[index] = steps[index] - least if index < used else 0
        widths = varint(out, at, zigzag(least))
        at = widths + _DELTA_BLOCKS
        for part in range(_DELTA_BLOCKS):
            block = steps[part * BLOCK :]
            bits = 0
            for index in range(BLOCK):
                bits |= block[index]
            if shift_down(bits, WIDEST_DELTA):
                return -1
            width = out[widths + part] = bit_width(bits)
            at = _pack(out, at, block, BLOCK // 8, width)
    return at
