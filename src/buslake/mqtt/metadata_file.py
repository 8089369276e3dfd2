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
MAX_BAD_START = 1000
"""A file with no message among its first so many lines is some other kind of file."""
EXPORT = "export"

Document = dict[str, Any]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
_GZIP_ERRORS: Any = (EOFError, gzip.BadGzipFile, isal_zlib.error)


class Recovered(Document):
    """A document whose `data` was put back from `error.data`."""


@contextmanager
def unpacked(file: BinaryIO) -> Iterator[BinaryIO]:
    """A file's content from its start, gzipped or not."""
    file.seek(0)
    gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    try:
        yield io.BufferedReader(igzip.open(file)) if gzipped else file  # type: ignore[no-untyped-call]
    except _GZIP_ERRORS as error:
        raise BadInputError(f"the gzip stream is cut short or damaged ({error})") from error


def blocks(stream: BinaryIO, size: int) -> Iterator[bytes]:
    """Runs of whole lines, each ending in a line feed. Of a line past the limit only the start is held."""
    block, unfinished = stream.read(size), bytearray()
    ends_lines_with_cr = b"\n" not in block and b"\r" in block[:-1]
    while block:
        if ends_lines_with_cr:
            block = block.replace(b"\r", b"\n")
        if cut := block.rfind(b"\n") + 1:
            yield b"".join([unfinished, memoryview(block)[:cut]])
            unfinished = bytearray(block[cut:])
        elif len(unfinished) <= MAX_LINE_BYTES:
            unfinished += block
        block = stream.read(size)
    if unfinished:
        yield b"".join([unfinished, b"\n"])


def trimmed(line: bytes) -> bytes:
    """A line without white space around it or a byte-order mark, which joined files have anywhere."""
    return line if len(line) > MAX_LINE_BYTES else line.removeprefix(BOM_UTF8).strip()


def lines(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    number = 0
    for block in blocks(stream, 1 << 18):
        for line in block.split(b"\n")[:-1]:
            number += 1
            if line := trimmed(line):
                yield number, line


def first_document(stream: BinaryIO) -> Document | None:
    """The first line that can be read, or None for a blank file. Raises if this is no file of messages."""
    problem = ""
    for number, line in islice(lines(stream), MAX_BAD_START):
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


def read_line(line: bytes) -> Document:
    """A line's document, with `message` unwrapped where it is all there is and `data` put back."""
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
    """Any JSON value that Python's own reader takes, which is what the testbed's agents write."""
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
    """The payload of a line that holds it only as the string `message`."""
    if "header" in document or "msg" in document or "data" in document:
        return None
    text = document.get("message")
    return text if isinstance(text, str) else None


def part(document: Document, key: str) -> Document:
    """The object under a key, or an empty one."""
    value = document.get(key)
    return value if isinstance(value, dict) else {}


def is_export_header(document: Document) -> bool:
    return document.get("topic") is None and part(document, "header").get("message_type") == EXPORT


def parse_time(text: object) -> int | None:
    """An ISO 8601 time as microseconds since 1970. With no zone it is UTC."""
    if not isinstance(text, str):
        return None
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None
    return (moment - _EPOCH) // _MICROSECOND


def _recover(document: Document) -> Document:
    """Elasticsearch's dead-letter pipeline moved `data` into `error`, as a JSON string."""
    former = part(document, "error").get("data")
    if former is None:
        return document
    if isinstance(former, str):
        with suppress(BadInputError):
            former = parse(former.encode(errors="surrogatepass"), MAX_DEPTH - 1)
    return Recovered(document, data=former)


def _too_deep(value: object, depth: int) -> bool:
    level = [value]
    for _ in range(depth):
        groups = (v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list))
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        if not level:
            return False
    return True
