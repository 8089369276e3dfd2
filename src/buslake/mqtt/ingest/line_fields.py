"""Finding the envelope and `data` of each line of a block, and the lines that are broken.

The kernels read plain lines. They also read the usual payloads that are held in a string: the `message` of
a 2020 dump, and `error.data`. `metadata_file.read_line` says what a line means, and reads all others.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from buslake.errors import BadInputError
from buslake.kernels import scratch
from buslake.lake.rejects import Reject
from buslake.mqtt import metadata_file
from buslake.mqtt.columns import ENVELOPE
from buslake.mqtt.ingest.json_kernels import ESCAPED_KEYS, Array
from buslake.mqtt.ingest.json_text import JsonText, spans_of
from buslake.mqtt.ingest.rewriting import plain_json, rewrite

_REJECT_BYTES = 1 << 20

_STORED_KEYS = ["topic", "host", "@timestamp", "header", "msg", "data"]
_LINE_KEYS = [*_STORED_KEYS, "error", "message"]
_NESTED_KEYS = {
    parent: [key for where, key in ENVELOPE.values() if where == parent] for parent in ("header", "msg")
}
FIELDS = [
    *(("", key) for key in _LINE_KEYS),
    *((parent, key) for parent, keys in _NESTED_KEYS.items() for key in keys),
]
"""The values that are looked up in every line, each as its object and its key."""
_HEADER, _MSG, DATA, _ERROR, _MESSAGE = map(_LINE_KEYS.index, ("header", "msg", "data", "error", "message"))
_ENVELOPE = [FIELDS.index(field) for field in ENVELOPE.values()]


@dataclass
class BlockLines:
    """The lines of a block while they are being read. Each array has an entry for each line."""

    text: JsonText
    """The block, and after it the payloads that had to be written again."""
    numbers: Array
    spans: Array
    """Where each line lies in `text`."""
    fields: Array
    """Where its values lie in `text`, indexed by position in `FIELDS` and then by line."""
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


def read_lines(
    text: JsonText, spans: Array, is_ascii: bool, path: str, first_line: int
) -> tuple[BlockLines, list[Reject]]:
    """Return the lines that become rows, and those that are broken."""
    fields, is_plain = _find_fields(text, spans)
    is_plain &= (spans[:, 1] - spans[:, 0]) <= metadata_file.MAX_LINE_BYTES
    if not is_ascii and not _is_utf8(own := text.bytes[spans[0, 0] : spans[-1, 1] + 1]):
        is_plain &= np.maximum.reduceat(own, spans[:, 0] - spans[0, 0]) <= 0x7F  # any other may be the cause
    may_be_elsewhere = (fields[_ERROR, :, 1] > 0) | (fields[_MESSAGE, :, 1] > 0)
    is_elsewhere = may_be_elsewhere & _is_null(text, fields[DATA])

    numbers = np.arange(first_line, first_line + len(spans))
    lines = BlockLines(text, numbers, spans, fields, is_plain & ~is_elsewhere, np.zeros(len(spans), np.bool_))
    if len(rows := np.flatnonzero(is_plain & is_elsewhere)):
        _read_held_payloads(lines, rows)
    rejects = _parse_other_lines(lines, path)
    lines.drop_unreadable()
    return lines, rejects


def _read_held_payloads(lines: BlockLines, rows: Array) -> None:
    """Read the lines whose payload is in a string, where that surely gives what parsing them would."""
    outer = lines.fields.take(rows, axis=1)
    present = outer[:, :, 1] > 0
    may_be_wrapped = present[_MESSAGE] & ~(present[_HEADER] | present[_MSG] | present[DATA])
    (former_data,), verdicts = lines.text.find(outer[_ERROR], ["data"])
    holders = np.where(may_be_wrapped[:, None], outer[_MESSAGE], former_data)
    is_exact = np.where(may_be_wrapped, ~present[_ERROR], verdicts < ESCAPED_KEYS)
    is_exact &= _is_text(lines.text, holders)

    payloads, spans = JsonText.of(*lines.text.strings(holders[None]))
    inner, is_plain = _find_fields(payloads, spans)
    is_exact &= is_plain & ~(may_be_wrapped & (inner[_ERROR, :, 1] > 0))
    inner[:, ~may_be_wrapped] = 0
    data = np.where(may_be_wrapped[:, None], inner[DATA], spans) * is_exact[:, None]

    block_end = len(lines.text.bytes)
    payloads_end = block_end + len(payloads.bytes)
    joined = scratch(np.uint8, payloads_end + int((data[:, 1] - data[:, 0]).sum()))
    np.concatenate([lines.text.bytes, payloads.bytes], out=joined[:payloads_end])
    inner += block_end * (inner[:, :, 1:] > 0).astype(np.int32)
    fields = np.where(present[:, :, None], outer, inner)
    fields[DATA], is_rewritten = rewrite(payloads, data, joined, payloads_end)

    lines.text = JsonText(joined.data)
    envelope = fields[_ENVELOPE]
    is_exact &= is_rewritten & (_is_text(lines.text, envelope) | _is_null(lines.text, envelope)).all(axis=0)
    lines.fields[:, rows] = fields
    lines.readable[rows] = is_exact
    lines.recovered[rows] = ~may_be_wrapped


def _parse_other_lines(lines: BlockLines, path: str) -> list[Reject]:
    """Parse in Python the lines that are not yet readable, update `lines`, and return those that are broken.

    Each document is written again as plain JSON after the end of the text. The kernels then find its
    fields there, so that all lines become columns in the same way.
    """
    rejects: list[Reject] = []
    parsed_rows: list[int] = []
    rewritten: list[bytes] = []
    is_empty = lines.spans[:, 1] <= lines.spans[:, 0]
    for row in np.flatnonzero(~lines.readable & ~is_empty).tolist():
        written = lines.text.cut(lines.spans[row])
        line = metadata_file.trimmed(written)
        if not line:
            continue
        try:
            document = metadata_file.read_line(line)
        except BadInputError as error:
            rejects.append(Reject(path, str(error), int(lines.numbers[row]), payload=line[:_REJECT_BYTES]))
            continue
        trimmed_start = lines.spans[row, 0] + written.index(b"{")
        lines.spans[row] = (trimmed_start, trimmed_start + len(line))
        lines.recovered[row] = isinstance(document, metadata_file.RecoveredDocument)
        parsed_rows.append(row)
        rewritten.append(plain_json({key: document[key] for key in _STORED_KEYS if key in document}))

    if rewritten:
        bounds = np.cumsum([len(lines.text.bytes), *map(len, rewritten)])
        lines.text = JsonText(b"".join([lines.text.bytes.data, *rewritten]))
        lines.fields[:, parsed_rows], _ = _find_fields(lines.text, spans_of(bounds))
        lines.readable[parsed_rows] = True
    return rejects


def _find_fields(text: JsonText, lines: Array) -> tuple[Array, Array]:
    """Return the spans of `FIELDS` in each line, and for each line whether the kernels could read it."""
    fields, verdicts = text.find(lines, _LINE_KEYS, _NESTED_KEYS)
    return fields, verdicts < ESCAPED_KEYS


def _is_text(text: JsonText, values: Array) -> Array:
    return _begins_with(text, values, '"') & (values[..., 1] > values[..., 0])


def _is_null(text: JsonText, values: Array) -> Array:
    return _begins_with(text, values, "n") | (values[..., 1] == values[..., 0])  # type: ignore[no-any-return]


def _begins_with(text: JsonText, values: Array, character: str) -> Array:
    return text.bytes.take(values[..., 0]) == ord(character)  # type: ignore[no-any-return]


def _is_utf8(text: Array) -> bool:
    offsets = pa.py_buffer(np.array([0, len(text)], np.int32))
    try:
        pa.StringArray.from_buffers(1, offsets, pa.py_buffer(text)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
