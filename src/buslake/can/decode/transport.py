"""Reassembling messages that span frames: ISO-TP, J1939 transport and NMEA 2000 fast packets."""

from typing import NamedTuple

import numpy as np

from buslake.can.databases.model import Transport
from buslake.can.frames import HEAD, KEY_SHIFT, LENGTH_MASK, TIME, WORD, Frames, store_payload
from buslake.can.identifiers import BUS_SHIFT, EXTENDED, WHOLE
from buslake.kernels import Bytes, Integers, i64, inlined, kernel

TIMEOUT_US = 2_000_000
"""The longest pause between two segments. The protocols themselves allow up to 1.25 s."""
MAX_EDGE_FRAMES = 600
"""Enough for the 4,095 bytes that ISO-TP carries on classic CAN."""

_ISOTP, _NMEA, _J1939 = range(3)
_PROTOCOLS = {"ISOTP": _ISOTP, "NMEATP": _NMEA, "J1939": _J1939}
_OTHER, _START, _NEXT, _ABORT = range(4)


class Transfers(NamedTuple):
    whole: Frames
    """Each has the time of its last segment."""
    broken: int
    """Not counting the head and the tail."""
    head: Integers
    """Leading segments of a transfer that began in an earlier log."""
    tail: Integers
    """The segments of a transfer that is still open."""


def reassemble(transport: Transport, rows: Integers, heap: Bytes) -> Transfers:
    """Put together the transfers of one channel, whose frames are given in time order."""
    whole = np.empty_like(rows)
    payloads = np.empty(int((rows[:, HEAD] & LENGTH_MASK).sum()), np.uint8)
    work = np.zeros(64, np.uint8), np.empty(LENGTH_MASK + 64, np.uint8)
    count, used, broken, head, tail = _reassemble(_PROTOCOLS[transport], rows, heap, whole, payloads, *work)
    if len(rows) - tail > MAX_EDGE_FRAMES:
        broken, tail = broken + 1, len(rows)
    return Transfers(
        Frames(whole[:count], payloads[:used]), broken, rows[: min(head, MAX_EDGE_FRAMES)], rows[tail:]
    )


@inlined
def _segment(protocol: int, key: int, frame: Bytes, length: int) -> tuple[int, int, int, int]:
    """A frame's role, where its data begins, its counter, and the size that a start announces."""
    first, second = i64(frame[0]), i64(frame[1])
    role, begin, counter, size = _OTHER, 1, 0, 0
    if length < 2:
        pass
    elif protocol == _ISOTP:
        if first >> 4 == 2:
            role, counter = _NEXT, first & 15
        elif first == 0 and length > 8:
            role, begin, size = _START, 2, second
        elif 0 < first < 16:
            role, size = _START, first
        elif first >> 4 == 1:
            role, begin, size = _START, 2, (first & 15) << 8 | second
            if not size:
                begin = 6
                for index in range(2, 6):
                    size = size << 8 | frame[index]
    elif protocol == _NMEA:
        role, begin, counter, size = (_NEXT, 1, first, 0) if first & 31 else (_START, 2, first, second)
    elif key >> 16 & 0xFF == 0xEB:
        role, counter = _NEXT, first
    elif first in (0x10, 0x20) and length >= 8:
        role, begin, size = _START, length, second | i64(frame[2]) << 8
    elif first == 0xFF:
        role = _ABORT
    return role, begin, counter, size


@kernel
def _reassemble(
    protocol: int, rows: Integers, heap: Bytes, whole: Integers, payloads: Bytes, frame: Bytes, message: Bytes
) -> tuple[int, int, int, int, int]:
    count = used = broken = head = opened = size = filled = expected = key = last_time = 0
    is_open, in_head, in_wreck = False, True, False
    for row in range(len(rows)):
        time, word = rows[row, TIME], rows[row, WORD]
        length, frame_key = min(rows[row, HEAD] & LENGTH_MASK, 64), rows[row, HEAD] >> KEY_SHIFT
        for index in range(max(length, 8)):
            frame[index] = word >> 8 * index & 0xFF if length <= 8 else heap[word + index]
        role, begin, counter, announced = _segment(protocol, frame_key, frame, length)
        if role == _OTHER:  # flow control
            continue
        in_head = in_head and role == _NEXT
        if in_head:
            head = row + 1
            continue
        late, last_time = time - last_time > TIMEOUT_US, time
        if role == _NEXT and is_open and not late and protocol == _J1939 and 0 < counter < expected:
            filled, expected = 7 * (counter - 1), counter  # the receiver asked for packets again
        if role != _NEXT or not is_open or late or counter != expected:
            # The further segments of a transfer that broke are not more broken transfers.
            broken += is_open or (role == _NEXT and not in_wreck)
            is_open, in_wreck = False, True
            if role != _START:
                continue
            single = protocol == _ISOTP and frame[0] < 16
            if not 0 < announced <= (length - begin if single else LENGTH_MASK):
                broken += 1
                continue
            is_open, in_wreck, opened, size, filled, key = True, False, row, announced, 0, frame_key
            if protocol == _J1939:
                group = (frame[5] | i64(frame[6]) << 8 | i64(frame[7]) << 16) & 0x3FFFF
                address = frame_key & 0xFF | (0 if frame[6] >= 0xF0 else frame_key & 0xFF00)
                identifier = 6 << 26 | (group if frame[6] >= 0xF0 else group & 0x3FF00) << 8 | address
                key = frame_key >> BUS_SHIFT << BUS_SHIFT | EXTENDED | identifier
        expected = counter + 1 & 15 if protocol == _ISOTP else counter + 1
        for index in range(begin, length):
            message[filled] = frame[index]
            filled += 1
        if filled >= size:
            whole[count, TIME], whole[count, HEAD] = time, (key | WHOLE) << KEY_SHIFT | size
            used = store_payload(whole, count, message, 0, payloads, used)
            count += 1
            is_open = False
        elif role == _NEXT and length < 8:  # only the last segment may be short
            broken, is_open, in_wreck = broken + 1, False, True
    return count, used, broken, head, opened if is_open else len(rows)
