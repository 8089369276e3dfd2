"""Telling whether a file is a new log, a copy of a known one, or its continuation."""

from collections.abc import Callable
from typing import NamedTuple

import xxhash

from buslake.can.frames import HEAD, LENGTH_MASK, TIME, WORD, Recording
from buslake.can.records import Log
from buslake.kernels import Bytes, Integers, kernel, load, low_bits, shift_down

_FIRST_RUNG = 1 << 12
_RUNG_DIGITS = 8
_MIX = -0x61C8864680B583EB


class Fingerprint(NamedTuple):
    family: str
    """Equal for logs that agree in their header and their first frame."""
    content: str
    """Equal for files that hold the same frames, in whatever order or form."""
    digest: str
    rungs: str


def fingerprint(trusted: memoryview, recording: Recording) -> Fingerprint:
    """`trusted` is the unwrapped file as far as its bytes are sure to be the logger's."""
    digest, rungs = xxhash.xxh3_128(), ""
    start, end = 0, _FIRST_RUNG
    while end <= len(trusted):
        digest.update(trusted[start:end])
        rungs += digest.hexdigest()[:_RUNG_DIGITS]
        start, end = end, 2 * end
    digest.update(trusted[start:])
    rows, heap = recording.frames
    start_us = recording.start_ns // 1000  # times are taken from the start, so that no time zone matters
    header = (recording.device, recording.written_start_ns, recording.session, recording.split)
    opening = [(frame[TIME] - start_us, frame[HEAD]) for frame in rows[:1].tolist()]
    frames = _checksum(rows, heap, start_us) if len(rows) else digest.hexdigest()
    family, content = (xxhash.xxh3_64_hexdigest(repr((header, part)).encode()) for part in (opening, frames))
    return Fingerprint(family, content, digest.hexdigest(), rungs)


@kernel
def _checksum(rows: Integers, heap: Bytes, start_us: int) -> int:
    """A sum of each frame's hash, which their order does not change."""
    total = 0
    for row in range(len(rows)):
        head, word = rows[row, HEAD], rows[row, WORD]
        if head & LENGTH_MASK > 8:
            at, length, word = word, head & LENGTH_MASK, 0
            for offset in range(0, length, 8):
                word = (
                    word ^ shift_down(word, 29) ^ low_bits(load(heap, at + offset), 8 * (length - offset))
                ) * _MIX
        mixed = ((rows[row, TIME] - start_us) * _MIX ^ head) * _MIX ^ word
        mixed = (mixed ^ shift_down(mixed, 32)) * _MIX
        total += mixed ^ shift_down(mixed, 29)
    return total


def recognise(
    trusted: memoryview,
    recording: Recording,
    mark: Fingerprint,
    path: str,
    family: list[Log],
    reread: Callable[[Log], bytes | None],
) -> tuple[Log | None, bool]:
    """The known log that this file belongs to, if any, and whether the file is to take its place."""
    for log in family:
        if log.content == mark.content:
            return (
                log,
                recording.can_grow and not log.can_grow,
            )  # only the logger's own bytes can tell a cut copy
    for log in family:
        if _one_starts_the_other(trusted, mark, log, reread):
            return log, (recording.whole_bytes, len(trusted)) > (log.extent, log.length)
    # The same header and first frame at the same path: the file was repaired or written again.
    return next(((log, True) for log in family if log.path == path), (None, False))


def _one_starts_the_other(
    trusted: memoryview, mark: Fingerprint, log: Log, reread: Callable[[Log], bytes | None]
) -> bool:
    if log.length <= len(trusted):
        return xxhash.xxh3_128_hexdigest(trusted[: log.length]) == log.digest
    if not log.rungs.startswith(mark.rungs):
        return False
    whole = reread(log)
    if whole is None or xxhash.xxh3_128_hexdigest(memoryview(whole)[: log.length]) != log.digest:
        return True  # the known log's file is gone or changed, so its rungs are all that we can go by
    return whole.startswith(trusted)
