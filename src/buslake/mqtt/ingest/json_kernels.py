"""Compiled loops that find values in JSON text without making Python objects of them.

They accept only plain, valid JSON. A line that they do not accept is left to `metadata_file.read_line`,
which decides whether it is broken.

`text` is an array of bytes, and `words` is the same memory seen as the little-endian 64-bit word that
starts at each byte. A `_skip` function returns the position after what it skipped, or -1 if the text
there is not plain JSON.
"""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from buslake.kernels import inlined, kernel
from buslake.mqtt.columns import BOOLEAN, FLOAT, INTEGER, LONG_INTEGER, NESTED, TEXT

Array = NDArray[Any]

# The verdicts of `find_values` on an object, from best to worst.
KNOWN_KEYS = 0
"""It has only keys that were asked for."""
OTHER_KEYS = 1
"""It has other keys too."""
ESCAPED_KEYS = 2
"""One of the other keys has a backslash, so it may be another spelling of a key that was asked for."""
NOT_PLAIN = 3
"""It is no object, or not plain JSON. The spans found in it mean nothing."""

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _NINE = b'"\\,:-+.09'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_SPACE = 0x20
_E, _F, _N, _T, _U = b"efntu"
_LOWER_CASE = 0x20  # setting this bit turns "E" into "e", and "[" into "{"
_LONGEST_NUMBER = 4300  # Python's own limit on the digits of an integer
_DOUBLE_DIGITS = 15
_DECIMAL_DIGITS = 38
_ONES = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)
_LITERALS = np.frombuffer(b"true\0false\0null\0NaN\0Infinity\0-Infinity\0", np.uint8)
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -(1 << 20), np.int64)  # any other character makes a code point negative
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


@inlined
def _span(spans: Array, row: int) -> tuple[Any, Any]:
    return np.int64(spans[row, 0]), np.int64(spans[row, 1])


@inlined
def _peek(text: Array, at: int, end: int) -> Any:
    """Return the byte at a position, or 0 past the end."""
    return text[np.uint64(at)] if at < end else np.uint8(0)


@inlined
def _maybe_equal(word: Any, byte: int) -> Any:
    """Compare eight bytes with `byte` at once.

    The result has the high bit set in the first ASCII byte that is equal, and in no ASCII byte before it.
    """
    return (word ^ (_ONES * np.uint64(byte))) - _ONES


@inlined
def _skip_space(text: Array, at: int, end: int) -> int:
    while _IS_SPACE[_peek(text, at, end)]:
        at += 1
    return at


@inlined
def _skip_digits(text: Array, at: int, end: int) -> int:
    start = at
    while _ZERO <= _peek(text, at, end) <= _NINE:
        at += 1
    return at if at > start else -1


@inlined
def _code_point(text: Array, at: int) -> Any:
    """Read four hexadecimal digits. The result is negative if one of them is no digit."""
    return _HEX[text[at]] * 4096 + _HEX[text[at + 1]] * 256 + _HEX[text[at + 2]] * 16 + _HEX[text[at + 3]]


@inlined
def _skip_string(text: Array, words: Array, at: int, end: int) -> int:
    """Skip a string from its opening quote. An escaped surrogate does not count as plain JSON."""
    at += 1
    while True:
        while at < len(words) and at < end:  # eight bytes at a time, up to a quote, backslash or control
            word = words[np.uint64(at)]
            controls = word - _ONES * np.uint64(_SPACE)
            stops = (_maybe_equal(word, _QUOTE) | _maybe_equal(word, _BACKSLASH) | controls) & ~word
            if stops & _HIGH_BITS:
                at += int(np.int64(trailing_zeros(stops & _HIGH_BITS))) >> 3
                break
            at += 8
        byte = _peek(text, at, end)
        if byte == _QUOTE:
            return at + 1
        if byte < _SPACE:
            return -1
        if byte != _BACKSLASH:
            at += 1
        elif _UNESCAPED[_peek(text, at + 1, end)]:
            at += 2
        elif at + 6 <= end and text[at + 1] == _U:
            code = _code_point(text, at + 2)
            if code < 0 or 0xD800 <= code <= 0xDFFF:
                return -1
            at += 6
        else:
            return -1


@inlined
def _skip_literal(text: Array, at: int, end: int) -> int:
    """Skip one of `_LITERALS`, such as true or NaN."""
    length = 0  # how much of the current literal has matched, or -1 after a difference
    for index in range(len(_LITERALS)):
        byte = _LITERALS[index]
        if not byte:
            if length > 0:
                return at + length
            length = 0
        elif length >= 0:
            length = length + 1 if _peek(text, at + length, end) == byte else -1
    return -1


@inlined
def _skip_number_or_literal(text: Array, start: int, end: int) -> int:
    at = start + 1 if _peek(text, start, end) == _MINUS else start
    at = at + 1 if _peek(text, at, end) == _ZERO else _skip_digits(text, at, end)
    if at < 0:
        return _skip_literal(text, start, end)
    if _peek(text, at, end) == _POINT:
        at = _skip_digits(text, at + 1, end)
    if at >= 0 and (_peek(text, at, end) | _LOWER_CASE) == _E:
        sign = _peek(text, at + 1, end)
        at += 2 if (sign == _MINUS) | (sign == _PLUS) else 1
        at = _skip_digits(text, at, end)
    return at if at - start <= _LONGEST_NUMBER else -1


@inlined
def _key_index(text: Array, start: int, end: int, keys: Array, key_bounds: Array, guess: int) -> int:
    """Return which of the keys the text from `start` to `end` is, or -1. The search begins at `guess`."""
    count = len(key_bounds) - 1
    for step in range(count):
        index = guess + step if guess + step < count else guess + step - count
        if key_bounds[index + 1] - key_bounds[index] == end - start:
            at = start
            other = key_bounds[index]
            while at < end and text[np.uint64(at)] == keys[np.uint64(other)]:
                at += 1
                other += 1
            if at == end:
                return index
    return -1


@kernel
def find_values(
    text: Array,
    words: Array,
    objects: Array,
    keys: Array,
    key_bounds: Array,
    closers: Array,
    next_key: Array,
    values: Array,
    verdicts: Array,
) -> None:
    """Check each span of `objects` as JSON, and set `values[key, object]` to the span of that key's value.

    `keys` holds the names end to end, divided at `key_bounds`. `closers` is the stack of the closing brackets
    that are still to come, so its length limits the nesting. `next_key` remembers which key followed which,
    since a publisher keeps to one order and the first guess is then right.
    """
    for row in range(len(objects)):
        at, end = _span(objects, row)
        depth = 0
        after_value = False
        verdict = KNOWN_KEYS
        index = -1  # which of `keys` the current member of the outer object has
        start = 0  # where that member's value starts
        previous = 0  # the slot of `next_key` for the last key that was found
        if _peek(text, at, end) != _OPEN_OBJECT:
            at = -1
        while at >= 0:  # each round reads a separator, a key if in an object, and the start of a value
            if after_value:  # a value has ended; a comma or a closing bracket must follow
                if depth == 0:
                    break
                if depth == 1 and index >= 0:
                    values[index, row, 0] = start
                    values[index, row, 1] = at
                at = _skip_space(text, at, end)
                byte = _peek(text, at, end)
                if byte == closers[depth - 1]:
                    at += 1
                    depth -= 1
                    continue
                if byte != _COMMA:
                    break
                at = _skip_space(text, at + 1, end)
            if depth and closers[depth - 1] == _CLOSE_OBJECT:
                key = at + 1
                at = _skip_string(text, words, at, end) if _peek(text, at, end) == _QUOTE else -1
                if at < 0:
                    break
                if depth == 1:
                    index = _key_index(text, key, at - 1, keys, key_bounds, next_key[previous])
                    if index >= 0:
                        next_key[previous] = index
                        previous = index + 1
                    else:
                        for inside in range(key, at):
                            verdict = max(verdict, ESCAPED_KEYS if text[inside] == _BACKSLASH else OTHER_KEYS)
                at = _skip_space(text, at, end)
                if _peek(text, at, end) != _COLON:
                    break
                at = _skip_space(text, at + 1, end)
            if depth == 1:
                start = at
            byte = _peek(text, at, end)
            after_value = True
            if byte == _QUOTE:
                at = _skip_string(text, words, at, end)
            elif (byte | _LOWER_CASE) != _OPEN_OBJECT:
                at = _skip_number_or_literal(text, at, end)
            elif depth == len(closers):
                break
            else:
                closers[depth] = byte + 2  # ASCII puts each closing bracket two after its opening one
                at = _skip_space(text, at + 1, end)
                if _peek(text, at, end) == closers[depth]:
                    at += 1
                else:
                    depth += 1
                    after_value = False
        verdicts[row] = verdict if at == end and depth == 0 else NOT_PLAIN


@kernel
def kinds_of(text: Array, values: Array) -> int:
    """Return the kinds of value that occur in some spans, as the flags of `columns`."""
    kinds = 0
    for row in range(len(values)):
        start, end = _span(values, row)
        first = _peek(text, start, end)
        if first == _QUOTE:
            kinds |= TEXT
        elif (first | _LOWER_CASE) == _OPEN_OBJECT:
            kinds |= NESTED
        elif (first == _T) | (first == _F):
            kinds |= BOOLEAN
        elif first and first != _N:
            if first == _MINUS:
                start += 1
            if _skip_digits(text, start, end) != end:
                kinds |= FLOAT
            elif end - start <= _DOUBLE_DIGITS:
                kinds |= INTEGER
            elif end - start <= _DECIMAL_DIGITS:
                kinds |= LONG_INTEGER
            else:
                kinds |= TEXT
    return kinds


@kernel
def copy_values(
    text: Array,
    words: Array,
    values: Array,
    unquote: bool,
    out: Array,
    out_words: Array,
    offsets: Array,
    present: Array,
) -> None:
    """Copy spans end to end, as Arrow holds strings. JSON's null and an empty span become nulls.

    Whole words are copied, so `out` needs eight bytes to spare.
    """
    size = 0
    for row in range(len(values)):
        at, end = _span(values, row)
        first = _peek(text, at, end)
        present[row] = first != 0 and first != _N
        quoted = unquote and first == _QUOTE
        if quoted:
            at += 1
            end -= 1
        elif not present[row]:
            end = at
        backslashes = np.uint64(0)  # it may be set by bytes past the end, which only costs time
        if end <= len(words):
            for step in range(0, end - at, 8):
                word = words[np.uint64(at + step)]
                out_words[np.uint64(size + step)] = word
                backslashes |= _maybe_equal(word, _BACKSLASH) & ~word
        else:
            backslashes = _HIGH_BITS
            for step in range(end - at):
                out[size + step] = text[at + step]
        if quoted and (backslashes & _HIGH_BITS):
            size = _unescape(text, at, end, out, size)
        else:
            size += end - at
        offsets[row + 1] = size


@inlined
def _unescape(text: Array, at: int, end: int, out: Array, size: int) -> int:
    """Write a string's content at `out[size]` with its escapes resolved, and return the new size."""
    while at < end:
        if text[at] != _BACKSLASH:
            out[size] = text[at]
            at += 1
            size += 1
        elif text[at + 1] != _U:
            out[size] = _UNESCAPED[text[at + 1]]
            at += 2
            size += 1
        else:
            size = _write_utf8(_code_point(text, at + 2), out, size)
            at += 6
    return size


@inlined
def _write_utf8(code: int, out: Array, size: int) -> int:
    """Write a code point below 0x10000 at `out[size]`, and return the new size."""
    if code < 0x80:
        out[size] = code
        return size + 1
    if code < 0x800:
        out[size] = 0xC0 | (code >> 6)
        out[size + 1] = 0x80 | (code & 0x3F)
        return size + 2
    out[size] = 0xE0 | (code >> 12)
    out[size + 1] = 0x80 | ((code >> 6) & 0x3F)
    out[size + 2] = 0x80 | (code & 0x3F)
    return size + 3
