"""Compiled loops that find values in JSON text without making Python objects of them.

They take only plain, valid JSON and decide nothing about the rest: what they do not vouch for goes
to `format.read_line`. `text` is bytes, and `words` is the same memory as the little-endian 64-bit
word that starts at each byte. A position of -1 means "not plain JSON".
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from buslake.mqtt.columns import BOOLEAN, FLOAT, INTEGER, LONG_INTEGER, NESTED, TEXT

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

KNOWN_KEYS, OTHER_KEYS, ESCAPED_KEYS, NOT_PLAIN = range(4)
"""What `find_values` says of an object."""

_QUOTE, _BACKSLASH, _COMMA, _COLON, _MINUS, _PLUS, _POINT, _ZERO, _NINE = b'"\\,:-+.09'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_SPACE = 0x20
_E, _F, _N, _T, _U = b"efntu"
_LOWER_CASE = 0x20
_LONGEST_NUMBER = 4300  # Python's own limit on the digits of an integer
_ONES, _HIGH_BITS = np.uint64(0x0101010101010101), np.uint64(0x8080808080808080)
_WORDS = np.frombuffer(b"true\0false\0null\0NaN\0Infinity\0-Infinity\0", np.uint8)
_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n"))
_UNESCAPED = np.zeros(256, np.uint8)
_UNESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -1 << 20, np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


def _kernel(function: F) -> F:
    # They allocate nothing, so they can do without counting references to their arrays.
    return cast(F, numba.njit(nogil=True, cache=True, forceinline=True, _nrt=False)(function))


@_kernel
def _span(spans: Array, row: int) -> tuple[Any, Any]:
    return np.int64(spans[row, 0]), np.int64(spans[row, 1])


@_kernel
def _peek(text: Array, at: int, end: int) -> Any:
    return text[np.uint64(at)] if at < end else np.uint8(0)


@_kernel
def _maybe_equal(word: Any, byte: int) -> Any:
    """Sets the high bit of the first ASCII byte that equals `byte`, and of no ASCII byte before it."""
    return (word ^ _ONES * np.uint64(byte)) - _ONES


@_kernel
def _skip_space(text: Array, at: int, end: int) -> int:
    while _IS_SPACE[_peek(text, at, end)]:
        at += 1
    return at


@_kernel
def _skip_digits(text: Array, at: int, end: int) -> int:
    start = at
    while _ZERO <= _peek(text, at, end) <= _NINE:
        at += 1
    return at if at > start else -1


@_kernel
def _code_point(text: Array, at: int) -> Any:
    return _HEX[text[at]] * 4096 + _HEX[text[at + 1]] * 256 + _HEX[text[at + 2]] * 16 + _HEX[text[at + 3]]


@_kernel
def _skip_string(text: Array, words: Array, at: int, end: int) -> int:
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


@_kernel
def _skip_word(text: Array, at: int, end: int) -> int:
    length = 0
    for index in range(len(_WORDS)):
        byte = _WORDS[index]
        if not byte:
            if length > 0:
                return at + length
            length = 0
        elif length >= 0:
            length = length + 1 if _peek(text, at + length, end) == byte else -1
    return -1


@_kernel
def _skip_number_or_word(text: Array, start: int, end: int) -> int:
    at = start + 1 if _peek(text, start, end) == _MINUS else start
    at = at + 1 if _peek(text, at, end) == _ZERO else _skip_digits(text, at, end)
    if at < 0:
        return _skip_word(text, start, end)
    if _peek(text, at, end) == _POINT:
        at = _skip_digits(text, at + 1, end)
    if at >= 0 and _peek(text, at, end) | _LOWER_CASE == _E:
        sign = _peek(text, at + 1, end)
        at = _skip_digits(text, at + 1 + (sign == _MINUS) + (sign == _PLUS), end)
    return at if at - start <= _LONGEST_NUMBER else -1


@_kernel
def _key_index(text: Array, start: int, end: int, keys: Array, bounds: Array, guess: int) -> int:
    count = len(bounds) - 1
    for step in range(count):
        index = guess + step if guess + step < count else guess + step - count
        if bounds[index + 1] - bounds[index] == end - start:
            at, other = start, bounds[index]
            while at < end and text[np.uint64(at)] == keys[np.uint64(other)]:
                at, other = at + 1, other + 1
            if at == end:
                return index
    return -1


@_kernel
def find_values(
    text: Array,
    words: Array,
    objects: Array,
    keys: Array,
    bounds: Array,
    closers: Array,
    follows: Array,
    values: Array,
    verdicts: Array,
) -> None:
    """Check each span of `objects` as JSON, and set `values[key, object]` to the span of that key's value.

    `closers` is room for the brackets that are open, so its length limits the nesting. `follows`
    remembers which key came after which, since one publisher keeps to one order.
    """
    for row in range(len(objects)):
        at, end = _span(objects, row)
        depth, start, previous = 0, 0, 0
        index, verdict, complete = -1, KNOWN_KEYS, False
        if _peek(text, at, end) != _OPEN_OBJECT:
            at = -1
        while at >= 0:
            if complete:  # a value has ended; a comma or a closing bracket must follow
                if depth == 0:
                    break
                if depth == 1 and index >= 0:
                    values[index, row, 0], values[index, row, 1] = start, at
                at = _skip_space(text, at, end)
                byte = _peek(text, at, end)
                if byte == closers[depth - 1]:
                    at, depth = at + 1, depth - 1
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
                    index = _key_index(text, key, at - 1, keys, bounds, follows[previous])
                    if index >= 0:
                        follows[previous], previous = index, index + 1
                    else:
                        for inside in range(key, at):
                            verdict = max(verdict, ESCAPED_KEYS if text[inside] == _BACKSLASH else OTHER_KEYS)
                at = _skip_space(text, at, end)
                if _peek(text, at, end) != _COLON:
                    break
                at = _skip_space(text, at + 1, end)
            if depth == 1:
                start = at
            byte, complete = _peek(text, at, end), True
            if byte == _QUOTE:
                at = _skip_string(text, words, at, end)
            elif byte | _LOWER_CASE != _OPEN_OBJECT:
                at = _skip_number_or_word(text, at, end)
            elif depth == len(closers):
                break
            else:
                closers[depth] = byte + 2  # ASCII puts each closing bracket two after its opening one
                at = _skip_space(text, at + 1, end)
                if _peek(text, at, end) == closers[depth]:
                    at += 1
                else:
                    depth, complete = depth + 1, False
        verdicts[row] = verdict if at == end and depth == 0 else NOT_PLAIN


@_kernel
def kinds_of(text: Array, values: Array) -> int:
    """The kinds of value in some spans, as `layout` flags."""
    kinds = 0
    for row in range(len(values)):
        start, end = _span(values, row)
        first = _peek(text, start, end)
        if first == _QUOTE:
            kinds |= TEXT
        elif first | _LOWER_CASE == _OPEN_OBJECT:
            kinds |= NESTED
        elif (first == _T) | (first == _F):
            kinds |= BOOLEAN
        elif first and first != _N:
            start += first == _MINUS
            if _skip_digits(text, start, end) != end:
                kinds |= FLOAT
            else:
                kinds |= INTEGER if end - start <= 15 else LONG_INTEGER if end - start <= 38 else TEXT
    return kinds


@_kernel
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
    """Lay spans end to end, as Arrow holds strings. JSON's null and an empty span are not present.

    Whole words are copied, so `out` needs eight bytes to spare.
    """
    size = 0
    for row in range(len(values)):
        at, end = _span(values, row)
        first = _peek(text, at, end)
        present[row] = first != 0 and first != _N
        quoted = unquote and first == _QUOTE
        at, end = at + quoted, end - quoted if present[row] else at
        escapes = np.uint64(0)  # it may be set by bytes past the end, which only costs time
        if end <= len(words):
            for step in range(0, end - at, 8):
                word = words[np.uint64(at + step)]
                out_words[np.uint64(size + step)] = word
                escapes |= _maybe_equal(word, _BACKSLASH) & ~word
        else:
            escapes = _HIGH_BITS
            for step in range(end - at):
                out[size + step] = text[at + step]
        size = _unescape(text, at, end, out, size) if quoted and escapes & _HIGH_BITS else size + end - at
        offsets[row + 1] = size


@_kernel
def _unescape(text: Array, at: int, end: int, out: Array, size: int) -> int:
    while at < end:
        if text[at] != _BACKSLASH:
            out[size], at, size = text[at], at + 1, size + 1
        elif text[at + 1] != _U:
            out[size], at, size = _UNESCAPED[text[at + 1]], at + 2, size + 1
        else:
            code, at = _code_point(text, at + 2), at + 6
            more = 0 if code < 0x80 else 1 if code < 0x800 else 2
            out[size] = (0, 0xC0, 0xE0)[more] | code >> 6 * more
            for step in range(1, more + 1):
                out[size + step] = 0x80 | code >> 6 * (more - step) & 0x3F
            size += more + 1
    return size
