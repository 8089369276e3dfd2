"""The raw values of channels, cut from the records that asammdf unpacks.

asammdf's own cutting steps wrongly through arrays, ends UTF-16 text at its first zero byte, masks CANopen dates
too narrowly and overlooks the flag that all values are invalid.
"""

import struct
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from buslake.can.logs.mdf.layout import ALL_INVALID, HAS_INVALIDATION_BIT
from buslake.errors import BadInputError

Flags = NDArray[np.bool_]
Raw: TypeAlias = NDArray[Any] | pa.Array
"""Numbers are in numpy's arrays, and texts, times and lists in Arrow's."""

_VLSD, _MLSD, _VIRTUAL = 1, 5, (3, 6)
_BYTES, _DATE, _TIME, _COMPLEX, _MARKED_TEXT = 10, 13, 14, (15, 16), 17
_ENCODINGS = {6: "latin-1", 7: "utf-8", 8: "utf-16-le", 9: "utf-16-be", _MARKED_TEXT: "utf-8-sig"}
_VERSION_3_TYPES = {7: 6, 8: _BYTES, 9: 1, 10: 3, 11: 5, 12: 5, 13: 0, 14: 2, 15: 4, 16: 4}
"""As MDF 4 numbers them: unsigned, signed and float are 0, 2 and 4, and one more if big-endian."""
_VERSION_3_TIMES = {132: _DATE, 133: _TIME}


class UnreadableError(Exception):
    """One channel cannot be read. The message says why."""


class Step(NamedTuple):
    """How far an element of an array lies from the first."""

    bytes: int = 0
    invalidation_bits: int = 0


FIRST = Step()


class Records:
    """The records of one channel group."""

    def __init__(self, mdf: Any, index: int) -> None:
        self._mdf = mdf._mdf
        self._group = mdf.groups[index]
        self._is_version_3 = mdf.version < "4"
        header = self._group.channel_group
        self.count: int = header.cycles_nr
        self.size: int = header.samples_byte_nr
        extra = getattr(header, "invalidation_bytes_nr", 0)
        data, apart = bytearray(), bytearray()
        for fragment in self._mdf._load_data(self._group):
            data += fragment[0] if self._is_version_3 else fragment.data
            apart += getattr(fragment, "invalidation_data", None) or b""
        if apart or getattr(self._group, "uses_ld", False):  # column storage
            self._bytes = self._rows(data, self.size)
            self._invalidation = self._rows(apart or bytearray(self.count * extra), extra)
        else:
            self._bytes, self._invalidation = np.hsplit(self._rows(data, self.size + extra), [self.size])

    def _rows(self, data: bytearray, width: int) -> NDArray[np.uint8]:
        if len(data) < self.count * width:
            raise BadInputError("the file is cut or damaged: a channel group lacks some of its records")
        return np.frombuffer(data, np.uint8)[: self.count * width].reshape(self.count, width)

    def invalid(self, channel: Any, step: Step = FIRST) -> Flags:
        """Which of a channel's values the file marks as invalid."""
        flags = 0 if self._is_version_3 else channel.flags
        if flags & ALL_INVALID or not (flags & HAS_INVALIDATION_BIT and self._invalidation.size):
            return np.full(self.count, bool(flags & ALL_INVALID))
        byte, bit = divmod(channel.pos_invalidation_bit + step.invalidation_bits, 8)
        if byte >= self._invalidation.shape[1]:
            raise UnreadableError("its invalidation bit lies outside the record")
        return np.asarray(self._invalidation[:, byte] >> bit & 1, bool)

    def raw(self, channel: Any, step: Step = FIRST) -> Raw:
        """A channel's values before their conversion."""
        if self._is_version_3:
            start = channel.start_offset + 8 * getattr(channel, "additional_byte_offset", 0)
            kind = self._version_3_type(channel)
            if channel.channel_type == 1 and not channel.bit_count:
                return np.arange(self.count) * (channel.sampling_rate or 1.0)
        elif channel.channel_type in _VIRTUAL:
            return np.arange(self.count)
        else:
            start, kind = 8 * (channel.byte_offset + step.bytes) + channel.bit_offset, channel.data_type
        bits, shift = channel.bit_count, start % 8
        if not 0 <= start < start + bits <= 8 * self.size:
            raise UnreadableError("it lies outside the record")
        cells = self._bytes[:, start // 8 : (start + bits + 7) // 8]
        if not self._is_version_3 and channel.channel_type == _VLSD:
            return _of_any_length(self._stored_apart(channel, _numbers(cells, 0, shift, bits)), kind)
        if (
            not self._is_version_3
            and channel.channel_type == _MLSD
            and (kind in _ENCODINGS or kind >= _BYTES)
        ):
            sizes = self._sizes(channel)
            return _of_any_length([bytes(row[:size]) for row, size in zip(cells, sizes, strict=True)], kind)
        return _of_fixed_length(cells, kind, shift, bits)

    def _version_3_type(self, channel: Any) -> int:
        if channel.conversion and channel.conversion.conversion_type in _VERSION_3_TIMES:
            return _VERSION_3_TIMES[channel.conversion.conversion_type]
        if channel.data_type < 4:
            return int(2 * min(channel.data_type, 2) + bool(self._mdf.identification.byte_order))
        return _VERSION_3_TYPES.get(channel.data_type, -1)

    def _sizes(self, channel: Any) -> list[int]:
        for other in self._group.channels:
            if other.address == channel.data_block_addr and other.channel_type != _MLSD:
                raw = self.raw(other)
                return [int(size) for size in (other.conversion.convert(raw) if other.conversion else raw)]
        raise UnreadableError("the channel that gives its length is missing")

    def _stored_apart(self, channel: Any, offsets: NDArray[Any]) -> list[bytes | None]:
        index = next(index for index, other in enumerate(self._group.channels) if other is channel)
        data = self._mdf._load_signal_data(self._group, index)
        values: list[bytes | None] = []
        total = 0
        for at, is_invalid in zip(offsets.tolist(), self.invalid(channel), strict=True):
            size = struct.unpack_from("<I", data, at)[0] if at + 4 <= len(data) else len(data)
            total += 0 if is_invalid else size
            if not is_invalid and (at + 4 + size > len(data) or total >= 1 << 31):
                raise UnreadableError("its values are missing or damaged")
            values.append(None if is_invalid else data[at + 4 : at + 4 + size])
        return values


def _of_fixed_length(cells: NDArray[np.uint8], kind: int, shift: int, bits: int) -> Raw:
    if kind in _ENCODINGS:
        return _of_any_length([row.tobytes() for row in cells], kind)
    if (0 <= kind < 4 and bits <= 64) or (kind in (4, 5) and bits in (16, 32, 64)):
        return _numbers(cells, kind, shift, bits)
    if kind == _DATE and bits >= 56:
        return _canopen_dates(cells)
    if kind == _TIME and bits >= 48:
        days, ms = _numbers(cells[:, 4:6], 0, 0, 16), _numbers(cells[:, :4], 0, 0, 28)
        return pa.array(np.datetime64("1984-01-01", "us") + (days * 86_400_000 + ms).astype("m8[ms]"))
    if kind in _COMPLEX and bits in (32, 64, 128):
        cells = np.ascontiguousarray(cells).view(f"{'<>'[kind - 15]}f{bits // 16}")
    elif not (0 <= kind < 4 or _BYTES <= kind < _DATE):
        raise UnreadableError("its data type is not supported")
    return as_lists(pa.array(cells.astype(np.float64).ravel()), np.full(len(cells), cells.shape[1]))


def _numbers(cells: NDArray[np.uint8], kind: int, shift: int, bits: int) -> NDArray[Any]:
    """Floats and integers of up to 53 bits come as float64 and int64, and wider integers as int64 or uint64."""
    if kind % 2:
        cells = cells[:, ::-1]
    padded = np.zeros((len(cells), 8), np.uint8)
    padded[:, : cells.shape[1]] = cells[:, :8]
    words: NDArray[Any] = padded.view("<u8")[:, 0] >> np.uint64(shift)
    if cells.shape[1] > 8:
        words |= cells[:, 8].astype(np.uint64) << np.uint64(64 - shift)
    if kind >= 4:
        with np.errstate(invalid="ignore"):
            return words.astype(f"u{bits // 8}").view(f"f{bits // 8}").astype(np.float64)
    words <<= np.uint64(64 - bits)
    if kind >= 2:
        return words.view(np.int64) >> (64 - bits)
    words >>= np.uint64(64 - bits)
    return words if bits > 53 else words.view(np.int64)


def _canopen_dates(cells: NDArray[np.uint8]) -> pa.Array:
    """The year has two digits, and is taken to lie between 1984 and 2083. An impossible date is NULL."""
    ms = _numbers(cells[:, :2], 0, 0, 16)
    minute, hour, day, month, year = (cells[:, 2:7] & np.array([63, 31, 31, 63, 127])).T
    months = (12 * (year + np.where(year < 84, 30, -70)) + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1)
    is_sound = (days.astype("M8[M]") == months) & (month >= 1) & (month <= 12) & (hour < 24) & (minute < 60)
    times = days.astype("M8[us]") + ((hour * 60 + minute) * 60_000 + ms).astype("m8[ms]")
    return pa.array(times, mask=~is_sound)


def _of_any_length(values: list[Any], kind: int) -> pa.Array:
    if kind in _ENCODINGS:
        texts = {value: _text(value, kind) for value in set(values) - {None}}
        return pa.array(map(texts.get, values), pa.string())
    content = np.frombuffer(b"".join(filter(None, values)), np.uint8)
    return as_lists(pa.array(content.astype(np.float64)), np.array([len(value or b"") for value in values]))


def _text(value: bytes, kind: int) -> str:
    is_utf_16 = kind == _MARKED_TEXT and value[:2] in (b"\xff\xfe", b"\xfe\xff")
    encoding = "utf-16" if is_utf_16 else _ENCODINGS[kind]
    if "16" in encoding:
        value = value[: len(value) & ~1]
    return value.decode(encoding, "replace").partition("\0")[0]


def as_lists(values: pa.Array, lengths: NDArray[Any]) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), values)
