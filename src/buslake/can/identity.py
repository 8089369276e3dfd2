"""Telling whether a file is a new log, a copy of a known one, or its continuation."""

from collections.abc import Callable
from typing import NamedTuple

import xxhash

from buslake.can.frames import HEAD, TIME, Recording
from buslake.can.records import Log

_FIRST_RUNG = 1 << 12
_RUNG_DIGITS = 8


class Fingerprint(NamedTuple):
    family: str
    digest: str
    rungs: str


def fingerprint(content: memoryview, recording: Recording) -> Fingerprint:
    """`content` is the unwrapped file up to its last good record."""
    first = recording.frames.rows[:1].tolist()
    opening = [(frame[TIME] - recording.start_ns // 1000, frame[HEAD]) for frame in first]
    header = (recording.written_start_ns, recording.session, recording.split, opening, list(recording.tables))
    digest, rungs = xxhash.xxh3_128(), ""
    start, end = 0, _FIRST_RUNG
    while end <= len(content):
        digest.update(content[start:end])
        rungs += digest.hexdigest()[:_RUNG_DIGITS]
        start, end = end, 2 * end
    digest.update(content[start:])
    return Fingerprint(xxhash.xxh3_64_hexdigest(repr(header).encode()), digest.hexdigest(), rungs)


def recognise(
    content: memoryview,
    mark: Fingerprint,
    path: str,
    family: list[Log],
    reread: Callable[[Log], bytes | None],
) -> tuple[Log | None, bool]:
    """The known log that this content belongs to, if any, and whether the content is to take its place."""
    for log in family:
        if log.digest == mark.digest:
            return log, False
    for log in family:
        if log.length < len(content) and xxhash.xxh3_128_hexdigest(content[: log.length]) == log.digest:
            return log, True
        if log.length > len(content) and log.rungs.startswith(mark.rungs):
            whole = reread(log)
            unchanged = (
                whole is not None and xxhash.xxh3_128_hexdigest(memoryview(whole)[: log.length]) == log.digest
            )
            if whole is None or not unchanged or whole.startswith(content):
                return log, False
    # The same header and first frame at the same path: the file was repaired or written again.
    return next(((log, True) for log in family if log.path == path), (None, False))
