"""The logger's compressed (MFC), encrypted (MFE) and combined (MFM) containers."""

import hashlib
import struct
import zlib
from collections.abc import Callable

import numpy as np

from buslake.errors import BadInputError
from buslake.kernels import Bytes, kernel, load, scratch

MAGIC = b"Generic File"
MAX_LOG_BYTES = 2 << 30
"""Before and after unwrapping. A CANedge splits its logs at 512 MB or less."""
MAX_KEY_ROUNDS = 1_000_000
_MAX_LAYERS = 4
_COMPRESSED, _ENCRYPTED = 0x22, 0x11


class PasswordError(BadInputError):
    """Another password may open the file."""


def unwrap(data: bytes, password_for: Callable[[str], str | None]) -> bytes:
    """Take a file out of any containers. No error that it raises holds a password."""
    for _ in range(_MAX_LAYERS):
        if not data.startswith(MAGIC):
            return data
        if len(data) < 32:
            raise BadInputError("the container is cut inside its header")
        header_version, version, kind = data[12:15]
        if header_version <= 1 and kind == _COMPRESSED and version <= 1:
            data = _decompress(data, has_checksum=version == 1)
        elif header_version <= 1 and kind == _ENCRYPTED and version == 0:
            data = _decrypt(data, password_for)
        else:
            raise BadInputError(
                f"unknown container: type 0x{kind:02X}, versions {header_version} and {version}"
            )
    raise BadInputError(f"containers are nested {_MAX_LAYERS} deep or more")


def _decrypt(data: bytes, password_for: Callable[[str], str | None]) -> bytes:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    if len(data) < 52 + 16:
        raise BadInputError("the encrypted container is cut")
    device = data[16:20].hex().upper()
    nonce, rounds, salt = struct.unpack_from(">12sI16s", data, 20)
    if not 0 < rounds <= MAX_KEY_ROUNDS:
        raise BadInputError(f"it asks for {rounds:,} key derivation rounds; the limit is {MAX_KEY_ROUNDS:,}")
    password = password_for(device)
    if password is None:
        raise PasswordError(
            f"it is encrypted, and passwords.json has no password for {device} and no default"
        )
    try:
        key = hashlib.pbkdf2_hmac("sha256", password.encode(errors="replace"), salt, rounds)
        return AESGCM(key).decrypt(nonce, memoryview(data)[52:], data[:52])
    except InvalidTag:
        raise PasswordError(
            f"the password for {device} in passwords.json is wrong, or the file is cut"
        ) from None


def _decompress(data: bytes, has_checksum: bool) -> bytes:
    lookahead_bits, window = struct.unpack_from(">II", data, 20)
    window_bits = window.bit_length() - 1
    if not (3 <= lookahead_bits < window_bits <= 15 and window == (1 << window_bits)):
        raise BadInputError(
            f"the compressed container is damaged: window {window}, lookahead {lookahead_bits}"
        )
    stream = memoryview(data)[28:-4] if has_checksum else memoryview(data)[28:]
    if has_checksum and (zlib.crc32(stream) ^ 0xFFFFFFFF) != int.from_bytes(data[-4:], "big"):
        raise BadInputError("the compressed container fails its checksum: it is cut or damaged")
    packed = np.frombuffer(stream, np.uint8)
    # Logs shrink to about a quarter. A stream that outgrows our guess was measured by then, but not held.
    size = 8 * len(stream)
    for _ in range(2):
        output = scratch(np.uint8, window + min(size, MAX_LOG_BYTES) + (1 << lookahead_bits))
        output[:window] = 0
        needed = _heatshrink(packed, window_bits, lookahead_bits, output) - window
        if needed > MAX_LOG_BYTES:
            raise BadInputError(f"it unpacks to more than the limit of {MAX_LOG_BYTES >> 30} GiB")
        if needed <= size:
            break
        size = needed
    return output[window : window + needed].tobytes()


@kernel
def _heatshrink(stream: Bytes, window_bits: int, lookahead_bits: int, output: Bytes) -> int:
    """Unpack after a window of zeros, as far as there is room, and return where the result would end.

    The heatshrink2 package does the same several times slower, and with no limit on the size.
    """
    position, end = 0, stream.size * 8
    at = 1 << window_bits
    room = output.size - (1 << lookahead_bits)
    reference_bits = 1 + window_bits + lookahead_bits
    while True:
        word = load(stream, position >> 3)
        # Take five bytes as a big-endian number, and shift the next unread bit to bit 39.
        word = (
            ((word & 0xFF) << 32)
            | ((word & 0xFF00) << 16)
            | (word & 0xFF0000)
            | ((word >> 16) & 0xFF00)
            | ((word >> 32) & 0xFF)
        )
        word = (word << (position & 7)) & ((1 << 40) - 1)
        literal = word >> 39
        position += 9 if literal else reference_bits
        if position > end:
            return at
        count = 1 if literal else 1 + ((word >> (40 - reference_bits)) & ((1 << lookahead_bits) - 1))
        if at <= room and literal:
            output[np.uint64(at)] = (word >> 31) & 0xFF
        elif at <= room:
            source = at - 1 - (word >> (39 - window_bits))
            for index in range(count):
                output[np.uint64(at + index)] = output[np.uint64(source + index)]
        at += count
