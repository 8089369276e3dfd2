"""The typed table of each topic: a column for each key of `data`."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from buslake.lake.parquet.types import arrow_type
from buslake.mqtt import metadata_file
from buslake.mqtt.columns import (
    EXTRA,
    MAX_KEY_COLUMNS,
    SHARED_COLUMNS,
    can_be_column,
    column_names,
    common_type,
)
from buslake.mqtt.ingest.json_kernels import ESCAPED_KEYS, KNOWN_KEYS, NOT_PLAIN, Array
from buslake.mqtt.ingest.json_text import JsonText, spans_of
from buslake.mqtt.ingest.message_rows import plain_json
from buslake.mqtt.records import TypedColumns

_SAMPLE_ROWS = 16
_SAMPLE_ROUNDS = 4
_RARE_SHARE = 0.05
"""When there are too many keys, one in less than this share of the rows gets no column: it is likely an id."""


def split_by_topic(messages: pa.Table) -> Iterator[tuple[str, Array]]:
    """Yield each topic with the positions of its rows, the busiest first."""
    topics = messages["topic"].combine_chunks().dictionary_encode()
    codes = topics.indices.fill_null(len(topics.dictionary)).to_numpy()
    counts = np.bincount(codes, minlength=len(topics.dictionary))
    order = np.argsort(codes, kind="stable")
    ends = np.cumsum(counts)
    names = topics.dictionary.to_pylist()
    for code in np.argsort(-counts[: len(names)], kind="stable"):
        yield names[code], order[ends[code] - counts[code] : ends[code]]


class TypedRowBuilder:
    """Makes typed rows from rows of `mqtt.messages`."""

    def __init__(self, messages: pa.Table) -> None:
        data = pa.concat_arrays([chunk.storage for chunk in messages["data"].chunks])
        _, offsets, content = data.buffers()
        bounds = np.frombuffer(offsets, np.int32, len(data) + 1)
        self._text = JsonText(content)
        self._objects = spans_of(bounds[:-1], bounds[1:])
        self._shared = messages.select(SHARED_COLUMNS).combine_chunks()

    def rows(self, positions: Array) -> tuple[pa.Table, TypedColumns]:
        """Return the typed rows for the messages at some positions, and a record of their columns."""
        objects = self._objects[positions]
        values, verdicts = self._find_keys(objects)
        columns = dict(zip(SHARED_COLUMNS, self._shared.take(positions).columns, strict=True))
        types = {}
        names = column_names(values)
        for key in sorted(values):
            types[key], columns[names[key]] = self._column(values[key])
        leftovers = np.flatnonzero((verdicts != KNOWN_KEYS) & (objects[:, 1] > objects[:, 0]))
        if len(leftovers):
            extra: list[bytes | None] = [None] * len(positions)
            for row in leftovers.tolist():
                extra[row] = self._extra(objects[row], values, row, verdicts[row] == ESCAPED_KEYS)
            columns[EXTRA] = pa.array(extra, pa.string()).cast(pa.json_())
        return pa.table(columns), TypedColumns(types, EXTRA in columns)

    def _extra(self, span: Array, values: dict[str, Array], row: int, escaped: bool) -> bytes:
        """Return, as a JSON object, the part of a row's `data` that no column holds.

        The kernels match keys as they are written. If a key has escapes, it may repeat one that has a
        column, so the values are compared too.
        """

        def in_column(key: str, value: object) -> bool:
            if key not in values or not values[key][row, 1]:
                return False
            return not escaped or bool(metadata_file.parse(self._text.cut(values[key][row])) == value)

        data = metadata_file.parse(self._text.cut(span))
        if not isinstance(data, dict):
            return plain_json({"data": data})
        return plain_json({key: value for key, value in data.items() if not in_column(key, value)})

    def _find_keys(self, objects: Array) -> tuple[dict[str, Array], Array]:
        """Choose the keys that get a column, and return the spans of their values and each row's verdict.

        Parsing every row in Python is slow. So the keys are learnt from a sample, and then from samples of
        the rows that turn out to have others. Only if that fails are all rows parsed.
        """
        keys: dict[str, None] = {}
        with_other_keys = np.arange(len(objects))
        for _ in range(_SAMPLE_ROUNDS):
            known = len(keys)
            keys |= dict.fromkeys(self._count_keys(objects[with_other_keys], _SAMPLE_ROWS))
            if len(keys) > MAX_KEY_COLUMNS:
                break
            values, verdicts = self._text.find(objects, list(keys))
            with_other_keys = np.flatnonzero((verdicts != KNOWN_KEYS) & (verdicts != NOT_PLAIN))
            if not len(with_other_keys):
                return dict(zip(keys, values, strict=True)), verdicts
            if len(keys) == known:
                break
        return self._find_commonest_keys(objects)

    def _find_commonest_keys(self, objects: Array) -> tuple[dict[str, Array], Array]:
        """Like `_find_keys`, but count the keys of every row and choose the most frequent."""
        counts = self._count_keys(objects, len(objects))
        least = 0.0
        if len(counts) > MAX_KEY_COLUMNS:
            least = max(_RARE_SHARE * len(objects), min(len(objects), 2))
        chosen = [key for key, count in counts.most_common(MAX_KEY_COLUMNS) if count >= least]
        values, verdicts = self._text.find(objects, chosen)
        return dict(zip(chosen, values, strict=True)), verdicts

    def _count_keys(self, objects: Array, sample: int) -> Counter[str]:
        """Count the keys that could name a column, in about `sample` evenly spaced rows."""
        counts: Counter[str] = Counter()
        for span in objects[:: max(len(objects) // sample, 1)]:
            if (text := self._text.cut(span)).startswith(b"{"):
                counts.update(metadata_file.parse(text).keys())
        return Counter({key: count for key, count in counts.items() if can_be_column(key)})

    def _column(self, values: Array) -> tuple[str, pa.Array]:
        """Return the SQL type and the column for one key. A number too large for a double makes it text."""
        kinds = self._text.kinds(values)
        if not kinds:
            return "NULL", pa.nulls(len(values))
        kind = common_type(kinds)
        written = self._text.strings(values, unquote=kind != "JSON")
        column = written.cast(arrow_type(kind))
        if kind == "DOUBLE" and pc.any(infinite := pc.is_inf(column)).as_py():
            overflowed = pc.invert(pc.ends_with(written.filter(infinite), "Infinity"))
            if pc.any(overflowed).as_py():
                return "VARCHAR", written
        return kind, column
