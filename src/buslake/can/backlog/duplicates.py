"""Telling whether a file is a new log, a copy of a known one, or its continuation."""

from collections.abc import Callable
from typing import NamedTuple

import xxhash

from buslake.can.frames import HEAD, LENGTH_MASK, TIME, WORD, Recording
from buslake.can.records import LogRecord
from buslake.kernels import Bytes, Integers, kernel, load, low_bits, shift_down

_FIRST_PREFIX_BYTES = 1 << 12
_PREFIX_DIGITS = 8
_MIX = -0x61C8864680B583EB


class Fingerprint(NamedTuple):
    """The digests by which a file is compared with known logs."""

    start_digest: str
    """Equal for logs that agree in their header and their first frame."""
    content: str
    """Equal for files that hold the same frames, in whatever order or form."""
    digest: str
    """A digest of the trusted bytes."""
    prefix_digests: str
    """Short digests of the first 4 KiB, 8 KiB, 16 KiB and so on, end to end."""
    signals: str
    """A digest of the signals that it holds already decoded, if any, with their times counted from its start."""


def fingerprint_of(trusted: memoryview, recording: Recording) -> Fingerprint:
    """Digest a log. `trusted` is the unwrapped file as far as its bytes are sure to be the logger's."""
    digest = xxhash.xxh3_128()
    prefix_digests = ""
    start, end = 0, _FIRST_PREFIX_BYTES
    while end <= len(trusted):
        digest.update(trusted[start:end])
        prefix_digests += digest.hexdigest()[:_PREFIX_DIGITS]
        start, end = end, 2 * end
    digest.update(trusted[start:])
    rows, heap = recording.written_frames or recording.frames
    start_us = recording.start_ns // 1000  # times are taken from the start, so that no time zone matters
    header = _header(recording, recording.written_start_ns)
    first_frame = [(frame[TIME] - start_us, frame[HEAD]) for frame in rows[:1].tolist()]
    all_frames = _checksum(rows, heap, start_us) if len(rows) else digest.hexdigest()
    return Fingerprint(
        start_digest=xxhash.xxh3_64_hexdigest(repr((header, first_frame)).encode()),
        content=xxhash.xxh3_64_hexdigest(repr((header, all_frames)).encode()),
        digest=digest.hexdigest(),
        prefix_digests=prefix_digests,
        signals=_signals_digest(recording),
    )


def _signals_digest(recording: Recording) -> str:
    digest = xxhash.xxh3_64()
    for table in recording.tables.values():
        times = [table["t"][row].value - recording.start_ns // 1000 for row in (0, -1)]
        digest.update(repr((table.column_names, table.num_rows, times)).encode())
        for chunk in (chunk for column in table.columns[1:] for chunk in column.chunks):
            for buffer in filter(None, chunk.buffers()):
                digest.update(buffer)
    return digest.hexdigest() if recording.tables else ""


def differs_only_in_start(recording: Recording, log: LogRecord) -> bool:
    """Tell whether a file holds a known log's frames, or else its signals, under another start time."""
    rows = recording.frames.rows
    if not len(rows) or not log.span:
        return bool(log.signals) and log.signals == _signals_digest(recording)
    first_us = min([int(rows[:, TIME].min()), *(table["t"][0].value for table in recording.tables.values())])
    written_ns = recording.written_start_ns + 1000 * (log.span[0] - first_us)
    frames = _checksum(*(recording.written_frames or recording.frames), recording.start_ns // 1000)
    return log.content == xxhash.xxh3_64_hexdigest(repr((_header(recording, written_ns), frames)).encode())


def _header(recording: Recording, written_start_ns: int) -> tuple[object, ...]:
    return recording.device, written_start_ns, recording.session, recording.split


@kernel
def _checksum(rows: Integers, heap: Bytes, start_us: int) -> int:
    """Sum a hash of each frame, so that their order does not matter."""
    total = 0
    for row in range(len(rows)):
        head = rows[row, HEAD]
        word = rows[row, WORD]
        length = head & LENGTH_MASK
        if length > 8:
            at = word
            word = 0
            for offset in range(0, length, 8):
                piece = low_bits(load(heap, at + offset), 8 * (length - offset))
                word = (word ^ shift_down(word, 29) ^ piece) * _MIX
        mixed = ((rows[row, TIME] - start_us) * _MIX) ^ head
        mixed = (mixed * _MIX) ^ word
        mixed = (mixed ^ shift_down(mixed, 32)) * _MIX
        total += mixed ^ shift_down(mixed, 29)
    return total


def recognise(
    trusted: memoryview,
    recording: Recording,
    fingerprint: Fingerprint,
    path: str,
    candidates: list[LogRecord],
    reread: Callable[[LogRecord], bytes | None],
) -> tuple[LogRecord | None, bool]:
    """Find the known log that a file belongs to, if any, and tell whether the file is to take its place.

    `candidates` are the known logs with the same start digest.
    """
    for log in candidates:
        if log.content == fingerprint.content:
            # The logger's own bytes replace a finalized form, because only they can tell a cut copy.
            # They also replace the same bytes with padding after them, which put the last frame in doubt.
            is_surer = recording.whole_bytes == log.whole_bytes and len(trusted) > log.trusted_bytes
            has_new_signals = fingerprint.signals not in ("", log.signals) and (
                log.path == path or not log.signals
            )
            return log, has_new_signals or (recording.can_grow and (is_surer or not log.can_grow))
    for log in candidates:
        if _one_starts_the_other(trusted, fingerprint, log, reread):
            return log, (recording.whole_bytes, len(trusted)) > (log.whole_bytes, log.trusted_bytes)
    for log in candidates:
        if log.path == path:  # the file was repaired or written again
            return log, True
    return next((log for log in candidates if differs_only_in_start(recording, log)), None), False


def _one_starts_the_other(
    trusted: memoryview, fingerprint: Fingerprint, log: LogRecord, reread: Callable[[LogRecord], bytes | None]
) -> bool:
    if log.trusted_bytes <= len(trusted):
        return xxhash.xxh3_128_hexdigest(trusted[: log.trusted_bytes]) == log.digest
    if not log.prefix_digests.startswith(fingerprint.prefix_digests):
        return False
    whole = reread(log)
    if whole is None or xxhash.xxh3_128_hexdigest(memoryview(whole)[: log.trusted_bytes]) != log.digest:
        return True  # the known log's file is gone or changed, so its prefix digests have to decide
    return whole.startswith(trusted)
