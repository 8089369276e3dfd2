"""A file's lines as rows of `mqtt.messages`."""

import json
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from buslake.errors import BadInputError
from buslake.lake.parquet.types import arrow_schema
from buslake.lake.rejects import Reject
from buslake.mqtt import metadata_file as format
from buslake.mqtt.columns import ENVELOPE, MESSAGE_COLUMNS, TIMES
from buslake.mqtt.ingest.json_kernels import ESCAPED_KEYS, NOT_PLAIN, Array
from buslake.mqtt.ingest.json_text import JsonText, spans_of

SCHEMA = arrow_schema(MESSAGE_COLUMNS)
_BLOCK_BYTES, _BLOCK_LINES = 4 << 20, 1 << 15
_REJECT_BYTES = 1 << 20
_KEYS = {parent: [key for where, key in ENVELOPE.values() if where == parent] for parent in ("header", "msg")}
_LINE_KEYS = ["topic", "host", "@timestamp", "header", "msg", "data", "error", "message"]
_FIELDS = [("", key) for key in _LINE_KEYS] + [(parent, key) for parent in _KEYS for key in _KEYS[parent]]
_DATA, _ERROR, _MESSAGE = map(_LINE_KEYS.index, ("data", "error", "message"))
_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


class Block(NamedTuple):
    rows: pa.Table
    rejects: list[Reject]
    bad_time: str
    """The first time that is written but cannot be read, with its line."""


def plain_json(value: object) -> bytes:
    """JSON that the kernels and DuckDB both take: half a surrogate pair becomes U+FFFD."""
    text = _encode(value)
    return (text if text.isascii() else _SURROGATE.sub("\ufffd", text)).encode()


def read_blocks(stream: BinaryIO, path: str) -> Iterator[Block]:
    """A file in pieces that are bounded in bytes and, since each line has a fixed cost, in lines too."""
    first_line = 1
    for block in format.blocks(stream, _BLOCK_BYTES):
        feeds, start = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")), 0
        for some in np.split(feeds, range(_BLOCK_LINES, len(feeds), _BLOCK_LINES)):
            yield _read_block(block[start : some[-1] + 1], some - start, path, first_line)
            start, first_line = some[-1] + 1, first_line + len(some)


def _read_block(block: bytes, feeds: Array, path: str, first_line: int) -> Block:
    """Plain lines are cut up where they lie. Any other is read by `format`, and written again plainly."""
    text = JsonText(block)
    lines = spans_of(np.r_[0, feeds[:-1] + 1], feeds - (text.bytes[feeds - 1] == ord("\r")))
    values, odd = _find_fields(text, lines)
    lacks_data = (values[_DATA, :, 1] == 0) | (text.bytes[values[_DATA, :, 0]] == ord("n"))
    odd |= lacks_data & ((values[_ERROR, :, 1] > 0) | (values[_MESSAGE, :, 1] > 0))
    odd |= lines[:, 1] - lines[:, 0] > format.MAX_LINE_BYTES
    if not _is_utf8(block):
        odd |= np.maximum.reduceat(text.bytes, lines[:, 0]) > 0x7F

    kept, recovered = ~odd, np.zeros(len(lines), np.bool_)
    rejects, rewritten = [], []
    odd_rows = np.flatnonzero(odd & (lines[:, 1] > lines[:, 0]))
    for row, (start, end) in zip(odd_rows.tolist(), lines[odd_rows].tolist(), strict=True):
        if line := format.trimmed(block[start:end]):
            try:
                document = format.read_line(line)
            except BadInputError as error:
                rejects.append(Reject(path, str(error), first_line + row, payload=line[:_REJECT_BYTES]))
                continue
            start = block.index(b"{", start)
            kept[row], lines[row] = True, (start, start + len(line))
            recovered[row] = isinstance(document, format.Recovered)
            rewritten.append(
                plain_json({key: document[key] for key in _LINE_KEYS[:_ERROR] if key in document})
            )
    if rewritten:
        text = JsonText(b"".join([block, *rewritten]))
        bounds = np.cumsum([len(block), *map(len, rewritten)])
        values[:, odd & kept] = _find_fields(text, spans_of(bounds[:-1], bounds[1:]))[0]
    if not kept.all():
        values, lines, recovered = np.ascontiguousarray(values[:, kept]), lines[kept], recovered[kept]

    numbers = np.flatnonzero(kept) + first_line
    columns = {name: text.strings(values[_FIELDS.index(field)]) for name, field in ENVELOPE.items()}
    bad_time = ""
    for name in TIMES:
        written, columns[name] = columns[name], _times(columns[name])
        if columns[name].null_count > written.null_count and not bad_time:
            row = int(np.argmax(np.asarray(columns[name].is_null()) & np.asarray(written.is_valid())))
            bad_time = f"line {numbers[row]}: {written[row].as_py()[:40]!r}"
    columns |= {
        "file": pa.repeat(pa.scalar(path, pa.string()), len(lines)),
        "line": numbers,
        "data": text.strings(values[_DATA], unquote=False),
        "recovered": recovered,
        "raw": text.strings(lines, unquote=False),
    }
    return Block(pa.table(columns, SCHEMA), rejects, bad_time)


def _find_fields(text: JsonText, lines: Array) -> tuple[Array, Array]:
    """The spans of `_FIELDS` in each line, and which lines the kernels cannot vouch for."""
    outer, verdicts = text.find(lines, _LINE_KEYS)
    odd = verdicts >= ESCAPED_KEYS
    outer[:, verdicts == NOT_PLAIN] = 0
    found = [outer]
    for parent, keys in _KEYS.items():
        inner, verdicts = text.find(outer[_LINE_KEYS.index(parent)], keys)
        odd |= verdicts == ESCAPED_KEYS
        found.append(inner)
    return np.concatenate(found), odd


def _is_utf8(block: bytes) -> bool:
    offsets = pa.py_buffer(np.array([0, len(block)], np.int32))
    try:
        pa.StringArray.from_buffers(1, offsets, pa.py_buffer(block)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _times(written: pa.StringArray) -> pa.Array:
    try:
        nanoseconds = written.cast(pa.timestamp("ns", "UTC"))
    except pa.ArrowInvalid:
        return pa.array(map(format.parse_time, written.to_pylist()), pa.timestamp("us"))
    return nanoseconds.cast(pa.timestamp("us"), safe=False)
