"""Where a frame's fields lie in the records of one data group, taken from its channel blocks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.can.identifiers import LIN
from buslake.can.logs.mdf.blocks import MdfBlock, MdfBlocks, UnsupportedError
from buslake.errors import BadInputError
from buslake.kernels import Integers

UNKNOWN, SKIPPED, FRAME, PAYLOAD = range(4)
"""Kinds of record. A payload record has a length of its own, before its bytes."""

KIND, SIZE, TIME_IS_FLOAT, DATA_AT, DATA_BYTES, PAYLOADS = range(6)
TIME_AT, ID_AT, IDE_AT, BUS_AT, LENGTH_AT, RECEIVED_AT, POINTER_AT = range(6, 27, 3)
"""Each starts three columns: a field's byte, its shift and its mask."""
IDE_TABLE, BUS_TABLE, LENGTH_TABLE, RECEIVED_TABLE = range(4)
INLINE = -1
SIGNAL_DATA = 256
"""Values of PAYLOADS beside a record id: the payload is in the record, or in a block of its own."""

FRAME_CHANNELS = {"CAN_DataFrame": 0, "LIN_Frame": LIN}
DEFAULT_BUS = 1
DLC_BYTES = (*range(9), 12, 16, 20, 24, 32, 48, 64)

_VLSD, _MASTER, _VIRTUAL = 1, 2, 6
_UNSIGNED, _FLOAT = 0, 4


class RecordLayout(NamedTuple):
    """Where the fields of each kind of record lie, as arrays indexed by record id."""

    groups: Integers
    tables: NDArray[np.int16]
    """The meaning of each raw value of the small fields. A virtual field is always raw 0."""
    clocks: NDArray[np.float64]
    """Factor and offset from a raw time to nanoseconds."""
    signal_data: int
    """The position of the block that holds a finalized file's payloads, if any."""


class _Channel(NamedTuple):
    block: MdfBlock
    kind: int
    data_type: int
    shift: int
    byte: int
    bits: int


_known: dict[tuple[int, int], list[tuple[list[tuple[int, bytes]], RecordLayout]]] = {}


def layout_of(blocks: MdfBlocks, first_group: int, id_bytes: int) -> RecordLayout:
    """Parse the layout of a data group, or reuse one that was parsed from the same bytes.

    A logger repeats its channel blocks in every file, and comparing them is far quicker than parsing.
    """
    candidates = _known.get((first_group, id_bytes), [])
    for pieces, layout in candidates:
        if all(blocks.data.startswith(content, at) for at, content in pieces):
            return layout
    blocks.spans.clear()
    layout = _parse(blocks, first_group, id_bytes)
    spans = _joined(blocks.spans)
    if id_bytes and sum(end - start for start, end in spans) < (1 << 20):
        if len(_known) > 64:
            _known.clear()
        pieces = [(start, blocks.data[start:end]) for start, end in spans]
        _known[first_group, id_bytes] = [(pieces, layout), *candidates[:7]]
    return layout


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the spans that only padding separates. What else lies between them, such as a log's counters, stays out."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1] + 8:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end))
        else:
            joined.append((start, end))
    return joined


def _parse(blocks: MdfBlocks, first_group: int, id_bytes: int) -> RecordLayout:
    count = 256 if id_bytes else 1
    layout = RecordLayout(
        np.zeros((count, 27), np.int64), np.zeros((count, 4, 256), np.int16), np.zeros((count, 2)), 0
    )
    groups = dict(blocks.chain(first_group, b"CG", 2))
    for block in groups.values():
        record, flags, size, invalidation = blocks.fields(block, "<Q8xH6xII")
        record = record if id_bytes else 0
        if record >= count or layout.groups[record, KIND] or not (id_bytes or size):
            raise BadInputError("the header is damaged: its record ids or sizes are impossible")
        row = layout.groups[record]
        row[KIND] = PAYLOAD if flags & 1 else SKIPPED
        row[SIZE] = size + invalidation
        channels = {} if flags & 1 else _channels(blocks, block.links[1])
        for parent, bus_type in FRAME_CHANNELS.items():
            members = {
                name.removeprefix(f"{parent}."): c for name, c in channels.items() if name.startswith(parent)
            }
            if "ID" not in members or "DataBytes" not in members:
                continue
            if invalidation:
                raise UnsupportedError
            row[KIND] = FRAME
            _place_time(blocks, channels, row, layout.clocks[record])
            _place_members(blocks, members, bus_type, row, layout.tables[record])
            payload = members["DataBytes"]
            if payload.kind != _VLSD:
                row[PAYLOADS] = INLINE
                row[DATA_AT] = payload.byte
                row[DATA_BYTES] = min(payload.bits // 8, 64)
                if payload.byte + row[DATA_BYTES] > size:
                    raise BadInputError("the header is damaged: a payload lies outside its record")
                continue
            _place(payload, row, POINTER_AT)
            row[DATA_BYTES] = 64
            if (link := payload.block.links[5]) in groups:
                row[PAYLOADS] = blocks.fields(groups[link], "<Q")[0] & 0xFF
            elif not id_bytes:
                row[PAYLOADS] = SIGNAL_DATA
                layout = layout._replace(signal_data=link)
            else:
                raise UnsupportedError
    return layout


def _channels(blocks: MdfBlocks, first: int, nested: bool = False) -> dict[str, _Channel]:
    found = {}
    for _, block in blocks.chain(first, b"CN", 6):
        found[blocks.text(block.links[2])] = _Channel(block, *blocks.fields(block, "<BxBBII"))
        if block.links[1] and not nested and blocks.read(block.links[1]).kind == b"CN":
            found |= _channels(blocks, block.links[1], nested=True)
    return found


def _place(channel: _Channel, row: Integers, column: int) -> None:
    if channel.shift + channel.bits > 64:
        raise UnsupportedError
    if channel.byte * 8 + channel.shift + channel.bits > row[SIZE] * 8:
        raise BadInputError("the header is damaged: a channel lies outside its record")
    row[column : column + 3] = (
        channel.byte,
        channel.shift & 63,
        (1 << channel.bits) - 1 if channel.bits < 64 else -1,
    )


def _place_time(
    blocks: MdfBlocks, channels: dict[str, _Channel], row: Integers, clock: NDArray[np.float64]
) -> None:
    master = next((channel for channel in channels.values() if channel.kind == _MASTER), None)
    if master is None or (master.data_type != _UNSIGNED and (master.data_type, master.bits) != (_FLOAT, 64)):
        raise UnsupportedError
    kind, values = _conversion(blocks, master)
    if kind != 1:
        raise UnsupportedError
    _place(master, row, TIME_AT)
    row[TIME_IS_FLOAT] = master.data_type == _FLOAT
    clock[:] = values[1] * 1e9, values[0] * 1e9


def _place_members(
    blocks: MdfBlocks, members: dict[str, _Channel], bus_type: int, row: Integers, tables: NDArray[np.int16]
) -> None:
    def meanings(name: str, column: int, default: int) -> Integers:
        if name not in members:
            return np.full(256, default)
        channel = members[name]
        kind, values = _conversion(blocks, channel)
        if channel.data_type != _UNSIGNED or (channel.kind == _VIRTUAL and (kind != 1 or values[1])):
            raise UnsupportedError
        if channel.kind != _VIRTUAL:
            _place(channel._replace(bits=min(channel.bits, 8)), row, column)
        raw = np.arange(256)
        with np.errstate(all="ignore"):
            physical = values[0] + values[1] * raw if kind == 1 else np.interp(raw, values[::2], values[1::2])
        result: Integers = np.nan_to_num(physical).round().clip(0, 1023).astype(np.int64)
        return result

    if members["ID"].kind == _VIRTUAL or members["ID"].data_type != _UNSIGNED:
        raise UnsupportedError
    _place(members["ID"], row, ID_AT)
    tables[IDE_TABLE] = meanings("IDE", IDE_AT, 0) != 0
    tables[BUS_TABLE] = meanings("BusChannel", BUS_AT, DEFAULT_BUS) | bus_type
    tables[RECEIVED_TABLE] = meanings("ReceivedDataByteCount", RECEIVED_AT, 64)
    if "DataLength" in members:
        tables[LENGTH_TABLE] = meanings("DataLength", LENGTH_AT, 0)
    else:
        tables[LENGTH_TABLE] = np.take(DLC_BYTES, meanings("DLC", LENGTH_AT, 15), mode="clip")


def _conversion(blocks: MdfBlocks, channel: _Channel) -> tuple[int, tuple[float, ...]]:
    """Read a channel's conversion: kind 1 with an offset and a factor, or kind 4 or 5 with pairs of values."""
    if channel.block.links[4]:
        block = blocks.read(channel.block.links[4], b"CC")
        kind, count = blocks.fields(block, "<B5xH")
        if kind in (1, 4, 5) and count >= 2 and not count % 2:
            return kind, blocks.fields(block, f"<{count}d", skip=24)
        if kind:
            raise UnsupportedError
    return 1, (0.0, 1.0)
