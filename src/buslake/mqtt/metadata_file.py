"""The `.metadata` format: what a line is and what it means. Ingest and replay both read through here."""

import gzip
import io
import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, BinaryIO

import msgspec
from isal import igzip, isal_zlib

from buslake.errors import BadInputError

MAX_LINE_BYTES = 32 << 20
MAX_DEPTH = 200
MAX_LEADING_BAD_LINES = 1000
"""A file with no message among its first so many lines is some other kind of file."""
EXPORT = "export"

Document = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_GZIP_ERRORS: Any = (EOFError, gzip.BadGzipFile, isal_zlib.error)


class RecoveredDocument(Document):
    """A document whose `data` was put back from `error.data`."""


@contextmanager
def unpacked(file: BinaryIO) -> Iterator[BinaryIO]:
    """Give a file's content from its start, decompressed if it is gzipped."""
    file.seek(0)
    gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    try:
        yield io.BufferedReader(igzip.open(file)) if gzipped else file  # type: ignore[no-untyped-call]
    except _GZIP_ERRORS as error:
        raise BadInputError(f"the gzip stream is cut short or damaged ({error})") from error


def blocks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    """Yield runs of whole lines, each ending in a line feed.

    Only the start of a line over the length limit is kept, so that such a line cannot fill the memory.
    """
    buffer = bytearray(size)
    unfinished = bytearray()
    ends_lines_with_cr = None
    while count := stream.readinto(buffer):  # type: ignore[attr-defined]
        if ends_lines_with_cr is None:
            ends_lines_with_cr = buffer.find(b"\n", 0, count) < 0 <= buffer.find(b"\r", 0, count - 1)
        block = buffer.replace(b"\r", b"\n") if ends_lines_with_cr else buffer
        if cut := block.rfind(b"\n", 0, count) + 1:
            yield b"".join([unfinished, memoryview(block)[:cut]])
            unfinished = block[cut:count]
        elif len(unfinished) <= MAX_LINE_BYTES:
            unfinished += block[:count]
    if unfinished:
        yield b"".join([unfinished, b"\n"])


def trimmed(line: bytes) -> bytes:
    """Remove a byte-order mark and the white space around a line.

    Files that were concatenated have such marks on any line. A line over the length limit is left as it is,
    so that it is still rejected.
    """
    return line if len(line) > MAX_LINE_BYTES else line.removeprefix(BOM_UTF8).strip()


def lines(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line that is not blank, with its number."""
    number = 0
    for block in blocks(stream, 1 << 18):
        for line in block.split(b"\n")[:-1]:
            number += 1
            if line := trimmed(line):
                yield number, line


def first_document(stream: BinaryIO) -> Document | None:
    """Return the first line that can be read, or None for a blank file.

    Raises BadInputError if the file does not begin like a file of messages.
    """
    problem = ""
    for number, line in islice(lines(stream), MAX_LEADING_BAD_LINES):
        try:
            return read_line(line)
        except BadInputError as error:
            problem = problem or f"line {number}: {error}"
    if problem:
        raise BadInputError(
            f"{problem}; no message follows either. Expected UTF-8 text with one JSON object on each line, "
            "as jq -c . writes it (for an array, jq -c '.[]')"
        )
    return None


def first_time(stream: BinaryIO) -> int | None:
    """Return the time of the first message that has one, if that is near the file's start."""
    for _, line in islice(lines(stream), MAX_LEADING_BAD_LINES):
        with suppress(BadInputError):
            document = read_line(line)
            time = parse_time(part(document, "header").get("timestamp") or document.get("@timestamp"))
            if time is not None and not is_export_header(document):
                return time
    return None


def read_line(line: bytes) -> Document:
    """Parse a line into its document.

    A line that holds only `message` is unwrapped, and `data` is put back if it was moved to `error`.
    """
    if len(line) > MAX_LINE_BYTES:
        raise BadInputError(f"longer than the limit of {MAX_LINE_BYTES >> 20} MB")
    document = parse(line)
    if not isinstance(document, dict):
        raise BadInputError("not a JSON object")
    if (wrapped := wrapped_text(document)) is not None:
        with suppress(BadInputError):
            if isinstance(inner := parse(wrapped.encode(errors="surrogatepass")), dict):
                del document["message"]
                document = inner | document
    if "error" in document and document.get("data") is None:
        return _recover(document)
    return document


def parse(text: bytes, depth: int = MAX_DEPTH) -> Any:
    """Parse JSON as leniently as Python's own reader, since the testbed's agents write NaN and the like."""
    try:
        try:
            value = msgspec.json.decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError):  # it is stricter: no NaN, no lone surrogate
            value = json.loads(text.decode())
    except UnicodeDecodeError as error:
        raise BadInputError(f"not UTF-8 at byte {error.start + 1}") from None
    except ValueError as error:
        found = error if not isinstance(error, json.JSONDecodeError) else f"{error.msg}: column {error.colno}"
        raise BadInputError(f"not valid JSON ({found})") from None
    except RecursionError:
        raise BadInputError(_TOO_DEEP) from None
    if text.count(b"{") + text.count(b"[") > depth and _too_deep(value, depth):
        raise BadInputError(_TOO_DEEP)
    return value


def wrapped_text(document: Document) -> str | None:
    """Return the payload of a line that holds it only as the string `message`, or else None."""
    if "header" in document or "msg" in document or "data" in document:
        return None
    text = document.get("message")
    return text if isinstance(text, str) else None


def part(document: Document, key: str) -> Document:
    """Return the object under a key, or an empty one if there is no object."""
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def is_export_header(document: Document) -> bool:
    return document.get("topic") is None and part(document, "header").get("message_type") == EXPORT


def parse_time(text: object) -> int | None:
    """Convert an ISO 8601 time to microseconds since 1970, or return None. A time with no zone is UTC."""
    if not isinstance(text, str):
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
    return (moment - _EPOCH) // _MICROSECOND


def _recover(document: Document) -> Document:
    """Put `data` back from `error.data`, where Elasticsearch's dead-letter pipeline left it as a string."""
    former = part(document, "error").get("data")
    if former is None:
        return document
    if isinstance(former, str):
        with suppress(BadInputError):
            former = parse(former.encode(errors="surrogatepass"), MAX_DEPTH - 1)
    return RecoveredDocument(document, data=former)


def _too_deep(value: object, depth: int) -> bool:
    """Tell whether objects and arrays are nested more than `depth` levels deep."""
    level = [value]
    for _ in range(depth):
        children: list[object] = []
        for item in level:
            if isinstance(item, dict):
                children.extend(item.values())
            elif isinstance(item, list):
                children.extend(item)
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
