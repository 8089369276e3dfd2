"""Decoders of sample logs and chopper times: f142, f144 and tdct."""

import msgspec
import numpy as np
import pyarrow as pa

from buslake.neutron.schemas.batch import MessageBatch, checked_times
from buslake.neutron.schemas.events import DecodedRows
from buslake.neutron.schemas.flatbuffer import Integers, Mask, Tables, Values
from buslake.neutron.tables import CHOPPERS, LOGS

MAX_STRING_ARRAY_BYTES = 16 << 20

_NUMBERS = ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8")
_STRING, _STRINGS = 21, 22
_STATUSES = (
    "NO_ALARM READ WRITE HIHI HIGH LOLO LOW STATE COS COMM TIMED HWLIMIT CALC SCAN LINK SOFT BAD_SUB UDF "
    "DISABLE SIMM READ_ACCESS WRITE_ACCESS"
)
_SEVERITIES = "MINOR MAJOR NO_ALARM INVALID"


def f142(batch: MessageBatch, tables: Tables) -> DecodedRows:
    alarms = {
        "alarm_status": _named(tables, 4, _STATUSES.split()),
        "alarm_severity": _named(tables, 5, _SEVERITIES.split()),
    }
    yield from _logs(batch, tables, batch.times(tables, 3), alarms, tag_slot=1, last_tag=_STRINGS)


def f144(batch: MessageBatch, tables: Tables) -> DecodedRows:
    tables.require(0, "source_name")
    yield from _logs(batch, tables, batch.times(tables, 1), {}, tag_slot=2, last_tag=2 * len(_NUMBERS))


def tdct(batch: MessageBatch, tables: Tables) -> DecodedRows:
    tables.require(0, "name")
    tables.require(1, "timestamps")
    names, stamps, counters = tables.string(0).texts(), tables.vector(1, "u8"), tables.scalar(2, "u8")
    owners = np.repeat(np.arange(len(counters)), stamps.counts * tables.sound)
    times = checked_times(tables, stamps.joined(tables.sound), owners)
    owners, times = owners[tables.sound[owners]], times[tables.sound[owners]]
    columns = {"source": names.take(owners), "time": times, "sequence_counter": counters[owners]}
    yield CHOPPERS, len(times), columns | batch.origin(tables.rows[owners])


def _named(tables: Tables, slot: int, names: list[str]) -> pa.Array:
    """An enumeration by name. Its last member and default, "no change", is NULL."""
    codes = tables.scalar(slot, "u2", default=len(names)).astype(np.int32)
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes >= len(names)), names)


def _logs(
    batch: MessageBatch,
    tables: Tables,
    times: Integers,
    alarms: dict[str, pa.Array],
    tag_slot: int,
    last_tag: int,
) -> DecodedRows:
    shared = {"source": tables.string(0).texts(), "time": pa.array(times), **alarms}
    tags = tables.scalar(tag_slot, "u1")
    tables.require(tag_slot + 1, "value")
    tables.refuse((tags == 0) | (tags > last_tag), "the value has no known type")
    for tag in np.unique(tags[tables.sound]).tolist():
        chosen = np.flatnonzero(tags == tag)
        holders = tables.where(tags == tag).table(tag_slot + 1)
        values = _values(holders, tag)
        keep = holders.sound
        columns = {name: column.filter(keep) for name, column in values.items()}
        columns |= {name: column.take(chosen[keep]) for name, column in shared.items()}
        yield LOGS, int(keep.sum()), columns | batch.origin(holders.rows[keep])


def _values(holders: Tables, tag: int) -> dict[str, pa.Array]:
    """Numbers become doubles. What a double cannot hold exactly is also given as JSON text."""
    if tag == _STRING:
        return {"value_text": holders.string(0).texts().dictionary_decode()}
    if tag == _STRINGS:
        return {"value_text": pa.array(_string_arrays(holders), pa.string())}
    dtype = _NUMBERS[(tag - 1) % len(_NUMBERS)]
    texts: list[bytes | None] = [None] * len(holders.rows)
    if tag <= len(_NUMBERS):
        numbers = holders.scalar(0, dtype)
        for index in np.flatnonzero(_inexact(numbers)):
            texts[index] = msgspec.json.encode(numbers[index].item())
        return {"value": _doubles(numbers), "value_text": pa.array(texts, pa.string())}
    vectors = holders.vector(0, dtype)
    numbers, edges = vectors.joined(np.ones(len(texts), bool)), np.append(0, np.cumsum(vectors.counts))
    for index in np.unique(np.searchsorted(edges, np.flatnonzero(_inexact(numbers)), "right") - 1):
        texts[index] = msgspec.json.encode(vectors.one(index).tolist())
    arrays = pa.ListArray.from_arrays(edges.astype(np.int32), _doubles(numbers))
    return {"value_array": arrays, "value_text": pa.array(texts, pa.string())}


def _doubles(numbers: Values) -> pa.Array:
    return pa.array(numbers).cast(pa.float64(), safe=False)


def _inexact(numbers: Values) -> Mask:
    if numbers.dtype.kind == "f":
        return np.zeros(len(numbers), bool)
    return (numbers > 2**53) | (numbers < -(2**53))


def _string_arrays(holders: Tables) -> list[bytes]:
    arrays, texts = holders.vector(0, "u4"), []
    for index in range(len(holders.rows)):
        strings = arrays.strings(index)
        # Offsets may all point at one string, so the message's own size bounds nothing.
        fits = (strings.counts + 16).sum() <= MAX_STRING_ARRAY_BYTES
        if not fits:
            holders.payloads.fail(strings.rows[:1], "the array of strings is over the limit of 16 MiB")
        texts.append(msgspec.json.encode([strings.text(i) for i in range(len(strings.rows) if fits else 0)]))
    return texts
