"""A file's lines as rows of `mqtt.messages`."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from buslake.errors import BadInputError
from buslake.lake.parquet.types import arrow_schema
from buslake.lake.rejects import Reject
from buslake.mqtt import metadata_file
from buslake.mqtt.columns import ENVELOPE, MESSAGE_COLUMNS, TIMES
from buslake.mqtt.ingest.json_kernels import ESCAPED_KEYS, NOT_PLAIN, Array
from buslake.mqtt.ingest.json_text import JsonText, spans_of

SCHEMA = arrow_schema(MESSAGE_COLUMNS)
_BLOCK_BYTES = 4 << 20
_BLOCK_LINES = 1 << 15
_REJECT_BYTES = 1 << 20

_STORED_KEYS = ["topic", "host", "@timestamp", "header", "msg", "data"]
_LINE_KEYS = [*_STORED_KEYS, "error", "message"]
_NESTED_KEYS = {
    parent: [key for where, key in ENVELOPE.values() if where == parent] for parent in ("header", "msg")
}
_FIELDS = [
    *(("", key) for key in _LINE_KEYS),
    *((parent, key) for parent, keys in _NESTED_KEYS.items() for key in keys),
]
"""The values that are looked up in every line, each as its object and its key."""
_DATA = _FIELDS.index(("", "data"))
_ERROR = _FIELDS.index(("", "error"))
_MESSAGE = _FIELDS.index(("", "message"))

_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class MessageBlock(NamedTuple):
    """What some consecutive lines of a file became."""

    rows: pa.Table
    rejects: list[Reject]
    bad_time: str
    """The first time that is written but cannot be read, with its line."""


@dataclass
class _BlockLines:
    """The lines of a block while they are being read. Each array has an entry for each line."""

    text: JsonText
    numbers: Array
    spans: Array
    """Where each line lies in `text`."""
    fields: Array
    """Where its values lie in `text`, indexed by position in `_FIELDS` and then by line."""
    readable: Array
    """Whether the line's `fields` are known, so that it becomes a row."""
    recovered: Array
    """Whether its `data` was put back from `error.data`."""

    def drop_unreadable(self) -> None:
        keep = self.readable
        if keep.all():
            return
        self.numbers = self.numbers[keep]
        self.spans = self.spans[keep]
        self.fields = np.ascontiguousarray(self.fields[:, keep])
        self.readable = self.readable[keep]
        self.recovered = self.recovered[keep]


def plain_json(value: object) -> bytes:
    """Encode a value as JSON that both the kernels and DuckDB accept. A lone surrogate becomes U+FFFD."""
    text = _encode(value)
    return (text if text.isascii() else _SURROGATE.sub("\ufffd", text)).encode()


def read_blocks(stream: BinaryIO, path: str) -> Iterator[MessageBlock]:
    """Read a file in blocks. They are limited in lines as well as bytes, since even a short line takes memory."""
    first_line = 1
    for block in metadata_file.blocks(stream, _BLOCK_BYTES):
        all_feeds = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n"))
        start = 0
        for feeds in np.split(all_feeds, range(_BLOCK_LINES, len(all_feeds), _BLOCK_LINES)):
            end = feeds[-1] + 1
            yield _read_block(block[start:end], feeds - start, path, first_line)
            start = end
            first_line += len(feeds)


def _read_block(block: bytes, feeds: Array, path: str, first_line: int) -> MessageBlock:
    """Turn whole lines into rows and rejects. `feeds` has the position of each line feed."""
    lines = _find_plain_lines(block, feeds, first_line)
    rejects = _parse_other_lines(block, lines, path)
    lines.drop_unreadable()
    rows, bad_time = _make_columns(lines, path)
    return MessageBlock(rows, rejects, bad_time)


def _find_plain_lines(block: bytes, feeds: Array, first_line: int) -> _BlockLines:
    """Find the fields of all lines with the kernels, and mark as readable those that need nothing more."""
    text = JsonText(block)
    starts = np.r_[0, feeds[:-1] + 1]
    ends = np.where(text.bytes[feeds - 1] == ord("\r"), feeds - 1, feeds)
    spans = spans_of(starts, ends)
    fields, needs_parser = _find_fields(text, spans)

    present = fields[:, :, 1] > 0
    data_is_null = text.bytes[fields[_DATA, :, 0]] == ord("n")
    data_may_be_elsewhere = present[_ERROR] | present[_MESSAGE]
    needs_parser |= (~present[_DATA] | data_is_null) & data_may_be_elsewhere
    needs_parser |= (ends - starts) > metadata_file.MAX_LINE_BYTES
    if not _is_utf8(block):  # any line that is not ASCII may be the cause
        needs_parser |= np.maximum.reduceat(text.bytes, starts) > 0x7F

    numbers = np.arange(first_line, first_line + len(spans))
    return _BlockLines(
        text, numbers, spans, fields, readable=~needs_parser, recovered=np.zeros(len(spans), np.bool_)
    )


def _parse_other_lines(block: bytes, lines: _BlockLines, path: str) -> list[Reject]:
    """Parse in Python the lines that are not yet readable, update `lines`, and return those that are broken.

    Each document is written again as plain JSON after the end of the block. The kernels then find its
    fields there, so that all lines become columns in the same way.
    """
    rejects: list[Reject] = []
    parsed_rows: list[int] = []
    rewritten: list[bytes] = []
    is_empty = lines.spans[:, 1] <= lines.spans[:, 0]
    rows = np.flatnonzero(~lines.readable & ~is_empty)
    for row, (start, end) in zip(rows.tolist(), lines.spans[rows].tolist(), strict=True):
        line = metadata_file.trimmed(block[start:end])
        if not line:
            continue
        try:
            document = metadata_file.read_line(line)
        except BadInputError as error:
            rejects.append(Reject(path, str(error), int(lines.numbers[row]), payload=line[:_REJECT_BYTES]))
            continue
        trimmed_start = block.index(b"{", start)
        lines.spans[row] = (trimmed_start, trimmed_start + len(line))
        lines.recovered[row] = isinstance(document, metadata_file.RecoveredDocument)
        parsed_rows.append(row)
        rewritten.append(plain_json({key: document[key] for key in _STORED_KEYS if key in document}))

    if rewritten:
        lines.text = JsonText(b"".join([block, *rewritten]))
        bounds = np.cumsum([len(block), *map(len, rewritten)])
        fields, _ = _find_fields(lines.text, spans_of(bounds[:-1], bounds[1:]))
        lines.fields[:, parsed_rows] = fields
        lines.readable[parsed_rows] = True
    return rejects


def _make_columns(lines: _BlockLines, path: str) -> tuple[pa.Table, str]:
    """Return the rows of `mqtt.messages`, and a description of the first unreadable time if there is one."""
    text = lines.text
    columns = {name: text.strings(lines.fields[_FIELDS.index(field)]) for name, field in ENVELOPE.items()}
    bad_time = ""
    for name in TIMES:
        written = columns[name]
        times = _parse_times(written)
        columns[name] = times
        if times.null_count > written.null_count and not bad_time:
            row = int(np.argmax(np.asarray(times.is_null()) & np.asarray(written.is_valid())))
            bad_time = f"line {lines.numbers[row]}: {written[row].as_py()[:40]!r}"
    columns |= {
        "file": pa.repeat(pa.scalar(path, pa.string()), len(lines.numbers)),
        "line": lines.numbers,
        "data": text.strings(lines.fields[_DATA], unquote=False),
        "recovered": lines.recovered,
        "raw": text.strings(lines.spans, unquote=False),
    }
    return pa.table(columns, SCHEMA), bad_time


def _find_fields(text: JsonText, lines: Array) -> tuple[Array, Array]:
    """Return the spans of `_FIELDS` in each line, and for each line whether Python has to parse it instead."""
    outer, verdicts = text.find(lines, _LINE_KEYS)
    needs_parser = verdicts >= ESCAPED_KEYS
    outer[:, verdicts == NOT_PLAIN] = 0
    found = [outer]
    for parent, keys in _NESTED_KEYS.items():
        inner, verdicts = text.find(outer[_LINE_KEYS.index(parent)], keys)
        needs_parser |= verdicts == ESCAPED_KEYS
        found.append(inner)
    return np.concatenate(found), needs_parser


def _is_utf8(block: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(block)], np.int32))
    try:
        pa.StringArray.from_buffers(1, offsets, pa.py_buffer(block)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _parse_times(written: pa.StringArray) -> pa.Array:
    """Parse a column of times with Arrow, or one by one if Arrow refuses any of them."""
    try:
        nanoseconds = written.cast(pa.timestamp("ns", "UTC"))
    except pa.ArrowInvalid:
        return pa.array(map(metadata_file.parse_time, written.to_pylist()), pa.timestamp("us"))
    return nanoseconds.cast(pa.timestamp("us"), safe=False)
