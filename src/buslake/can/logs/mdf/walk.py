"""Walking a stream of records into frames."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from buslake.can.frames import HEAD, KEY_SHIFT, LENGTH_MASK, TIME, WORD, Frames, store_payload
from buslake.can.identifiers import BUS_SHIFT, EXTENDED
from buslake.can.logs.mdf import layout
from buslake.can.logs.mdf.blocks import check_size
from buslake.kernels import Bytes, Integers, i64, inlined, kernel, load, scratch, shift_down, subroutine

MAX_ELAPSED_NS = 2 * 10**18
_WAITING = 1 << 15
"""Set in the length of a frame whose WORD still points at its payload."""
_RAN_OUT, _NOT_A_RECORD, _HEAP_IS_FULL, _STRAYS_ARE_FULL = range(4)
"""Why the kernel stopped."""


class Walk(NamedTuple):
    stop: int
    """Where the last whole record ends."""
    ran_out: bool
    """Whether it stopped for lack of bytes, and not at something that cannot be a record."""
    frames: int
    orphans: int
    """Frames left out because their payload is missing."""


class Walker:
    """Gathers the frames of a file's record streams, of which there are at most `capacity`."""

    def __init__(self, capacity: int, start_ns: int) -> None:
        self._start_ns = start_ns
        self._rows = scratch(np.int64, capacity + 1, 3)  # pages that are never written take no memory
        self._heap = np.empty(0, np.uint8)
        self._count = self._used = 0

    @property
    def frames(self) -> Frames:
        return Frames(self._rows[: self._count], self._heap[: self._used])

    def drop_last(self, count: int) -> None:
        self._count -= count

    def walk(self, data: Bytes, span: range, records: layout.RecordLayout, signal_data: Bytes) -> Walk:
        """Read the records in `span`. `signal_data` is where a finalized file keeps their payloads.

        Both buffers have LEAD bytes to spare before their content.
        """
        if not layout.LEAD <= span.start <= span.stop <= len(data):
            raise IndexError("the records lie outside their buffer")
        first, position = self._count, span.start
        strays, offsets = np.empty((0, 2), np.int64), np.zeros(len(records.groups), np.int64)
        found = waiting = 0
        while True:
            position, reason, self._count, self._used, found, waiting = _walk(
                data[: span.stop],
                position,
                records.id_bytes,
                records.groups,
                records.tables,
                records.clocks,
                self._start_ns,
                signal_data,
                self._rows,
                self._heap,
                strays,
                offsets,
                (self._count, self._used, found, waiting),
            )
            if reason == _HEAP_IS_FULL:
                self._grow_heap(len(span) + 64)
            elif reason == _STRAYS_ARE_FULL:
                strays = scratch(np.int64, len(span) // 5 + 1, 2)
            else:
                break
        walked = kept = self._count - first
        if waiting:
            self._grow_heap(len(span))
            strays = strays[np.argsort(strays[:found, 0], kind="stable")]
            kept, self._used = _attach(data, self._rows[first : self._count], self._heap, self._used, strays)
            self._count = first + kept
        return Walk(position, reason == _RAN_OUT, kept, walked - kept)

    def _grow_heap(self, room: int) -> None:
        check_size(self._used)
        heap = scratch(np.uint8, self._used + max(room, self._used // 2))
        heap[: self._used] = self._heap[: self._used]
        self._heap = heap


@inlined
def _word(data: Bytes, at: int) -> int:
    """Eight bytes that are known to lie inside the buffer. The compiler makes one load of this."""
    word = 0
    for index in range(8):
        word |= i64(data[np.uint64(at) + np.uint64(index)]) << (8 * index)
    return word


@inlined
def _place(fields: Integers, column: int) -> tuple[int, int, int]:
    return fields[column], fields[column + 1] & 63, fields[column + 2]


@inlined
def _field(data: Bytes, record: int, place: tuple[int, int, int]) -> int:
    return shift_down(_word(data, record + place[0]), place[1]) & place[2]


@inlined
def _ending_at(data: Bytes, end: int, size: int) -> int:
    """The number in the `size` bytes before `end`, of which there are 0 to 8."""
    word = shift_down(_word(data, end - 8), (64 - 8 * size) & 63)
    return word if size else 0


@inlined
def _stored_length(data: Bytes, record: int) -> int:
    return _ending_at(data, record + 4, 4)


@inlined
def _key_bits(meanings: NDArray[np.int16], ide: int, bus: int) -> int:
    extended = i64(meanings[layout.IDE_TABLE, np.uint64(ide)]) * EXTENDED
    return extended | (i64(meanings[layout.BUS_TABLE, np.uint64(bus)]) << BUS_SHIFT)


@inlined
def _store(
    rows: Integers, row: int, head: int, length: int, data: Bytes, at: int, heap: Bytes, used: int
) -> int:
    rows[np.uint64(row), HEAD] = head | length
    if length > 8:
        return _store_long(rows, row, data, at, heap, used)
    rows[np.uint64(row), WORD] = _ending_at(data, at + length, length)
    return used


@subroutine
def _store_long(rows: Integers, row: int, data: Bytes, at: int, heap: Bytes, used: int) -> int:
    return store_payload(rows, row, data, at, heap, used)


@kernel
def _walk(
    data: Bytes,
    position: int,
    id_bytes: int,
    groups: Integers,
    tables: NDArray[np.int16],
    clocks: NDArray[np.float64],
    start_ns: int,
    signal_data: Bytes,
    rows: Integers,
    heap: Bytes,
    strays: Integers,
    offsets: Integers,
    state: tuple[int, int, int, int],
) -> tuple[int, int, int, int, int, int]:
    """Walk to the end of `data`, or until a buffer is full. `strays` lists payloads that follow no frame of theirs."""
    count, used, found, waiting = state
    end = data.size
    # With this added, every time is positive, and dividing it is cheaper.
    origin_ns = np.uint64(start_ns) + np.uint64(MAX_ELAPSED_NS + 500)
    while position < end and position + id_bytes <= end:
        record = position + id_bytes
        group = _ending_at(data, record, id_bytes)
        if not 0 <= group < len(groups) or groups[group, layout.KIND] == layout.UNKNOWN:
            return position, _NOT_A_RECORD, count, used, found, waiting
        fields = groups[np.uint64(group)]
        kind, size = fields[layout.KIND], fields[layout.SIZE]
        if kind >= layout.PAYLOAD:
            if record + 4 > end:
                break
            size = 4 + _stored_length(data, record)
            if kind == layout.PAYLOAD and size > 4 + 64:
                return position, _NOT_A_RECORD, count, used, found, waiting
        if record + size > end:
            break
        if kind != layout.FRAME:
            if kind == layout.PAYLOAD:
                if found == len(strays):
                    return position, _STRAYS_ARE_FULL, count, used, found, waiting
                strays[found, 0], strays[found, 1] = (group << layout.OFFSET_BITS) | offsets[group], record
                found += 1
                offsets[group] += size
            position = record + size
            continue

        # Frames of one kind come in runs, so their layout is looked up once for the run.
        meanings = tables[np.uint64(group)]
        time_at, id_at = _place(fields, layout.TIME_AT), _place(fields, layout.ID_AT)
        ide_at, bus_at = _place(fields, layout.IDE_AT), _place(fields, layout.BUS_AT)
        length_at, received_at = _place(fields, layout.LENGTH_AT), _place(fields, layout.RECEIVED_AT)
        pointer_at, data_at = _place(fields, layout.POINTER_AT), fields[layout.DATA_AT]
        is_float, source = fields[layout.TIME_IS_FLOAT], fields[layout.PAYLOADS]
        factor, offset = clocks[np.uint64(group), 0], clocks[np.uint64(group), 1]
        has_flags = ide_at[2] | bus_at[2] | received_at[2]
        fixed_id = fields[layout.FIXED_ID]
        fixed_key = fixed_id | _key_bits(meanings, 0, 0)
        while True:
            raw = _field(data, record, time_at)
            ticks = np.int64(raw).view(np.float64) if is_float else np.float64(raw)
            elapsed_ns = np.rint((ticks * factor + offset) * 1e9)
            if not abs(elapsed_ns) < MAX_ELAPSED_NS:
                return position, _NOT_A_RECORD, count, used, found, waiting
            length = i64(meanings[layout.LENGTH_TABLE, np.uint64(_field(data, record, length_at))])
            key = fixed_key
            if has_flags:
                key = fixed_id | _key_bits(
                    meanings, _field(data, record, ide_at), _field(data, record, bus_at)
                )
                if received_at[2]:
                    received = meanings[layout.RECEIVED_TABLE, np.uint64(_field(data, record, received_at))]
                    length = min(length, i64(received))
            if length > 8 and used + length > heap.size:
                return position, _HEAP_IS_FULL, count, used, found, waiting
            head = (key | _field(data, record, id_at)) << KEY_SHIFT
            shifted_us = (origin_ns + np.uint64(np.int64(elapsed_ns))) // np.uint64(1000)
            rows[np.uint64(count), TIME] = i64(shifted_us) - MAX_ELAPSED_NS // 1000
            position = record + size
            if source == layout.INLINE:
                used = _store(rows, count, head, length, data, record + data_at, heap, used)
            else:
                pointer = _field(data, record, pointer_at)
                is_there = False
                if source == layout.SIGNAL_DATA:
                    payload = layout.LEAD + pointer
                    stored = load(signal_data, payload) & 0xFFFFFFFF
                    is_there = payload + 4 + stored <= signal_data.size
                    if is_there:
                        used = _store(
                            rows, count, head, min(stored, length), signal_data, payload + 4, heap, used
                        )
                elif position + id_bytes + 4 <= end and pointer == offsets[np.uint64(source)]:
                    # Loggers write a payload right after its frame. Any other order is sorted out later.
                    payload = position + id_bytes
                    stored = _stored_length(data, payload)
                    is_next = _ending_at(data, payload, id_bytes) == source
                    is_there = is_next and stored <= 64 and payload + 4 + stored <= end
                    if is_there:
                        used = _store(rows, count, head, min(stored, length), data, payload + 4, heap, used)
                        offsets[np.uint64(source)] = pointer + 4 + stored
                        position = payload + 4 + stored
                if not is_there:
                    rows[count, HEAD] = head | _WAITING | length
                    rows[count, WORD] = (source << layout.OFFSET_BITS) | pointer
                    waiting += 1
            count += 1
            record = position + id_bytes
            if record + size > end or _ending_at(data, record, id_bytes) != group:
                break
    return position, _RAN_OUT, count, used, found, waiting


@kernel
def _attach(data: Bytes, rows: Integers, heap: Bytes, used: int, strays: Integers) -> tuple[int, int]:
    """Give waiting frames their payloads, and close the gaps left by those that have none."""
    kept = 0
    for row in range(len(rows)):
        for column in range(3):
            rows[kept, column] = rows[row, column]
        head, pointer = rows[kept, HEAD], rows[kept, WORD]
        if head & _WAITING:
            low, high = 0, len(strays)
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if strays[middle, 0] < pointer else (low, middle)
            if low == len(strays) or strays[low, 0] != pointer:
                continue
            length = min(_stored_length(data, strays[low, 1]), head & 0xFF)
            if used + length > heap.size:
                continue
            used = _store(rows, kept, head & ~LENGTH_MASK, length, data, strays[low, 1] + 4, heap, used)
        kept += 1
    return kept, used
