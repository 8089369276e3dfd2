"""Walking a logger's record stream into frames."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.can.frames import HEAD, KEY_SHIFT, LENGTH_MASK, TIME, WORD, Frames, store_payload
from buslake.can.identifiers import BUS_SHIFT, EXTENDED, ID_MASK
from buslake.can.logs.mdf import layout
from buslake.kernels import Bytes, Integers, i64, inlined, kernel, load, scratch, shift_down

MAX_ELAPSED_NS = 2e18
_OFFSET_BITS = 48
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
_WAITING = 1 << 15
"""Set in the length of a frame whose WORD still points at its payload."""


class Walk(NamedTuple):
    frames: Frames
    stop: int
    """Where the last whole record ends."""
    ran_out: bool
    """Whether it stopped for lack of bytes, and not at something that cannot be a record."""
    orphans: int
    """Frames left out because their payload is missing."""


def walk(
    data: Bytes, span: range, id_bytes: int, records: layout.RecordLayout, start_ns: int, signal_data: range
) -> Walk:
    """Read the records in `span`. `signal_data` is where a finalized file keeps their payloads."""
    sizes = records.groups[records.groups[:, layout.KIND] == layout.FRAME, layout.SIZE]
    # These are bounds. Pages that are never written take no memory.
    rows = scratch(np.int64, len(span) // max(1, id_bytes + int(sizes.min())) + 1, 3)
    heap = np.empty(len(span) + len(signal_data) + 64, np.uint8)
    payloads = np.empty((len(span) // 5 + 1 if id_bytes else 0, 2), np.int64)
    count, used, found, waiting, stop, ran_out = _walk(
        data,
        span.start,
        span.stop,
        id_bytes,
        records.groups,
        records.tables,
        records.clocks,
        start_ns,
        rows,
        heap,
        payloads,
        np.zeros(256, np.int64),
    )
    kept = count
    if waiting:
        payloads = payloads[:found]
        payloads = payloads[np.argsort(payloads[:, 0], kind="stable")]
        kept, used = _attach(data, rows[:count], heap, used, payloads, signal_data.start, signal_data.stop)
    return Walk(Frames(rows[:kept], heap[:used].copy()), stop, ran_out, count - kept)


@inlined
def _field(data: Bytes, record: int, fields: Integers, column: int) -> int:
    if not fields[column + 2]:
        return 0
    return shift_down(load(data, record + fields[column]), fields[column + 1]) & fields[column + 2]  # type: ignore[no-any-return]


@kernel
def _walk(
    data: Bytes,
    position: int,
    end: int,
    id_bytes: int,
    groups: Integers,
    tables: NDArray[np.int16],
    clocks: NDArray[np.float64],
    start_ns: int,
    rows: Integers,
    heap: Bytes,
    payloads: Integers,
    offsets: Integers,
) -> tuple[int, int, int, int, int, bool]:
    count = used = found = waiting = 0
    ran_out = True
    while position < end:
        group = i64(data[np.uint64(position)]) if id_bytes else 0
        record = position + id_bytes
        fields = groups[np.uint64(group)]
        kind, size = fields[layout.KIND], fields[layout.SIZE]
        if kind == layout.PAYLOAD:
            size = 4 + (load(data, record) & 0xFFFFFFFF)
        if kind == layout.UNKNOWN or (kind == layout.PAYLOAD and size > 4 + 64 and record + 4 <= end):
            ran_out = False
            break
        if record + size > end:
            break
        if kind == layout.PAYLOAD and id_bytes:
            pointer = (group << _OFFSET_BITS) | offsets[group]
            offsets[group] += size
            last = count - 1
            # Loggers write a payload right after its frame. Any other order is sorted out later.
            if count and rows[last, HEAD] & _WAITING and rows[last, WORD] == pointer:
                rows[last, HEAD] += min(size - 4, rows[last, HEAD] & 0xFF) - (rows[last, HEAD] & LENGTH_MASK)
                used = store_payload(rows, last, data, record + 4, heap, used)
                waiting -= 1
            else:
                payloads[found, 0], payloads[found, 1] = pointer, record
                found += 1
        elif kind == layout.FRAME:
            meanings = tables[np.uint64(group)]
            frame = rows[np.uint64(count)]
            raw = _field(data, record, fields, layout.TIME_AT)
            ticks = np.int64(raw).view(np.float64) if fields[layout.TIME_IS_FLOAT] else np.float64(raw)
            elapsed_ns = ticks * clocks[group, 0] + clocks[group, 1]
            if not abs(elapsed_ns) < MAX_ELAPSED_NS:
                ran_out = False
                break
            key = _field(data, record, fields, layout.ID_AT) & (EXTENDED | ID_MASK)
            ide_bit = meanings[layout.IDE_TABLE, _field(data, record, fields, layout.IDE_AT) & 0xFF]
            key |= i64(ide_bit) << 31  # this is EXTENDED
            bus = meanings[layout.BUS_TABLE, _field(data, record, fields, layout.BUS_AT) & 0xFF]
            length = min(
                meanings[layout.LENGTH_TABLE, _field(data, record, fields, layout.LENGTH_AT) & 0xFF],
                meanings[layout.RECEIVED_TABLE, _field(data, record, fields, layout.RECEIVED_AT) & 0xFF],
                fields[layout.DATA_BYTES],
            )
            frame[TIME] = (start_ns + np.int64(elapsed_ns + 0.5) + 500) // 1000
            frame[HEAD] = ((key | (np.int64(bus) << BUS_SHIFT)) << KEY_SHIFT) | length
            if fields[layout.PAYLOADS] == layout.INLINE:
                used = store_payload(rows, count, data, record + fields[layout.DATA_AT], heap, used)
            else:
                offset = _field(data, record, fields, layout.POINTER_AT) & _OFFSET_MASK
                frame[WORD] = (fields[layout.PAYLOADS] << _OFFSET_BITS) | offset
                frame[HEAD] |= _WAITING
                waiting += 1
            count += 1
        position = record + size
    return count, used, found, waiting, position, ran_out


@kernel
def _attach(
    data: Bytes, rows: Integers, heap: Bytes, used: int, payloads: Integers, block_start: int, block_end: int
) -> tuple[int, int]:
    """Give waiting frames their payloads, and close the gaps left by those that have none."""
    kept = 0
    for row in range(len(rows)):
        for column in range(3):
            rows[kept, column] = rows[row, column]
        if rows[kept, HEAD] & _WAITING:
            pointer = rows[kept, WORD]
            position, end = -1, data.size
            if (pointer >> _OFFSET_BITS) == layout.SIGNAL_DATA:
                position, end = block_start + (pointer & _OFFSET_MASK), block_end
            else:
                low, high = 0, len(payloads)
                while low < high:
                    middle = (low + high) // 2
                    low, high = (middle + 1, high) if payloads[middle, 0] < pointer else (low, middle)
                if low < len(payloads) and payloads[low, 0] == pointer:
                    position = payloads[low, 1]
            stored = load(data, position) & 0xFFFFFFFF
            length = min(stored, rows[kept, HEAD] & 0xFF)
            if position < 0 or position + 4 + stored > end or used + length > heap.size:
                continue
            rows[kept, HEAD] += length - (rows[kept, HEAD] & LENGTH_MASK)
            used = store_payload(rows, kept, data, position + 4, heap, used)
        kept += 1
    return kept, used
