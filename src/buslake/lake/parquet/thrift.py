"""As much of Thrift's compact protocol as a Parquet footer needs."""

from collections.abc import Sequence
from functools import lru_cache

TRUE, FALSE, BYTE, I32, I64, BINARY, LIST, STRUCT = 1, 2, 3, 5, 6, 8, 9, 12
EMPTY_STRUCT = b"\0"


def template(**fields: tuple[int, int]) -> bytes:
    """A struct with a `%b` for each field's encoded value. Fields are given as number and type, in order."""
    encoded = b""
    previous = 0
    for number, kind in fields.values():
        encoded += bytes([((number - previous) << 4) | kind]).replace(b"%", b"%%")
        if kind not in (TRUE, FALSE):  # a boolean's value is its type
            encoded += b"%b"
        previous = number
    return encoded + b"\0"


@lru_cache(maxsize=4096)
def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([(number & 0x7F) | 0x80]) + _varint(number >> 7)


def integer(number: int) -> bytes:
    """Encode an integer that is not negative, in the protocol's zigzag form."""
    return _varint(2 * number)


def binary(value: bytes | str) -> bytes:
    data = value.encode() if isinstance(value, str) else value
    return _varint(len(data)) + data


def listing(kind: int, items: Sequence[bytes]) -> bytes:
    size = (
        bytes([(len(items) << 4) | kind]) if len(items) < 15 else bytes([0xF0 | kind]) + _varint(len(items))
    )
    return size + b"".join(items)
