"""MDF 4 files of decoded signals, written block by block."""

import struct
from typing import NamedTuple

from tests.can.writers import START_NS, File


class Channel(NamedTuple):
    name: str
    cells: list[bytes]
    """Its bytes in each record."""
    data_type: int = 0
    unit: str = ""
    comment: str = ""
    conversion: tuple | None = None
    """Its kind, its numbers, and the texts or conversions that it refers to."""
    flags: int = 0
    invalid: tuple[int, ...] = ()
    """The records in which its invalidation bit is set."""
    shape: tuple[int, ...] = ()
    array_flags: int = 0
    bits: int = 0
    shift: int = 0
    is_stored_apart: bool = False


class Group(NamedTuple):
    name: str
    channels: list[Channel]
    source: str = ""


def doubles(name, values, **more):
    return Channel(name, [struct.pack("<d", value) for value in values], 4, **more)


def octets(name, values, **more):
    return Channel(name, [bytes([value]) for value in values], **more)


def linear(factor, offset=0):
    return 1, [offset, factor], []


def _text(file, text):
    return file.block(b"TX", [], text.encode() + bytes(8 - len(text.encode()) % 8)) if text else 0


def _conversion(file, conversion):
    if not isinstance(conversion, tuple):
        return _text(file, conversion)
    kind, numbers, parts = conversion
    fields = struct.pack(f"<BxHHH16x{len(numbers)}d", kind, 0, len(parts), len(numbers), *numbers)
    return file.block(b"CC", [0, 0, 0, 0, *(_conversion(file, part) for part in parts)], fields)


def channel_block(file, following, channel, byte, position, kind=0):
    """Returns its block and its bytes in each record."""
    cells, width, child, data = channel.cells, len(channel.cells[0]), 0, 0
    if channel.is_stored_apart:
        values = [struct.pack("<I", len(cell)) + cell for cell in cells]
        cells = [struct.pack("<Q", len(b"".join(values[:row]))) for row in range(len(cells))]
        kind, width, data = 1, 8, file.block(b"SD", [], b"".join(values))
    if shape := channel.shape:
        for size in shape:
            width //= size
        fields = struct.pack(f"<BBHIiI{len(shape)}Q", 0, 0, len(shape), channel.array_flags, width, 0, *shape)
        child = file.block(b"CA", [0], fields)
    links = [following, child, _text(file, channel.name), 0, _conversion(file, channel.conversion), data]
    links += [_text(file, channel.unit), _text(file, channel.comment)]
    flags = channel.flags | 2 * bool(channel.invalid)
    place = (channel.shift, byte, channel.bits or 8 * width, flags, position)
    return file.block(
        b"CN", links, struct.pack("<4B4I52x", kind, kind == 2, channel.data_type, *place)
    ), cells


def signal_file(*groups, start_s=0, base=None):
    """Each record is a second after the last. With `base`, the groups are added to that MDF 4 file."""
    file = File(base or b"MDF     4.10    other   " + struct.pack("<4xH34x", 410))
    if not base:
        history = file.block(b"HD", [0] * 6, struct.pack("<Q4xB19x", START_NS + start_s * 10**9, 2)) + 32
        struct.pack_into("<Q", file, history, file.block(b"FH", [0, 0], bytes(16)))
    (first,) = struct.unpack_from("<Q", file, 88)
    for group in reversed(groups):
        count = len(group.channels[0].cells)
        following, records = channel_block(file, 0, doubles("time", range(count)), 0, 0, kind=2)
        for position, channel in reversed(list(enumerate(group.channels))):
            following, cells = channel_block(file, following, channel, len(records[0]), position)
            records = [record + cell for record, cell in zip(records, cells, strict=True)]
        marks = [sum((row in c.invalid) << n for n, c in enumerate(group.channels)) for row in range(count)]
        extra = 4 * any(marks)
        data = b"".join(r + m.to_bytes(extra, "little") for r, m in zip(records, marks, strict=True))
        source = group.source and file.block(b"SI", [_text(file, group.source), 0, 0], b"\2\2" + bytes(6))
        links = [0, following, _text(file, group.name), source or 0, 0, 0]
        header = file.block(b"CG", links, struct.pack("<QQHH4xII", 0, count, 0, 46, len(records[0]), extra))
        first = file.block(b"DG", [first, header, file.block(b"DT", [], data), 0], bytes(8))
    struct.pack_into("<Q", file, 88, first)
    return bytes(file)
