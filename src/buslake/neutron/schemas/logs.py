"""Decoders of sample logs and chopper times: f142, f144, se00 and tdct."""

import msgspec
import numpy as np
import pyarrow as pa

from buslake.neutron.schemas.batch import DecodedRows, MessageBatch, checked_times
from buslake.neutron.schemas.flatbuffer import NUMBER_TYPES, FlatTables, Integers, Mask, Values, doubles
from buslake.neutron.tables import ALARMS, CHOPPERS, LAST_TIME_NS, LOGS

MAX_STRING_ARRAY_BYTES = 16 << 20

MAX_SAMPLES = 1 << 22

_STRING = 21
_STRINGS = 22
"""The value union's tags, from 1, are NUMBER_TYPES as scalars, the same as arrays, and then these two."""
_SAMPLE_TYPES = (*NUMBER_TYPES[:8], "f8", "f4")
_SHARE_BEFORE = np.array([0, 0, 0.5, 1])
"""How much of an se00 packet precedes its time, by timestamp_location: unknown, start, middle, end."""
_STATUSES = (
    "NO_ALARM READ WRITE HIHI HIGH LOLO LOW STATE COS COMM TIMED HWLIMIT CALC SCAN LINK SOFT BAD_SUB UDF "
    "DISABLE SIMM READ_ACCESS WRITE_ACCESS"
)
_SEVERITIES = "MINOR MAJOR NO_ALARM INVALID"


def f142(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode f142: a log value of any type, with its alarm."""
    alarms = {
        "alarm_status": _named(tables, 4, _STATUSES.split()),
        "alarm_severity": _named(tables, 5, _SEVERITIES.split()),
    }
    times = batch.times(tables, 3)
    yield from _logs(batch, tables, times, alarms, tag_slot=1, last_tag=_STRINGS)
    # An alarm is sent when it changes, and holds for the values after it.
    status, severity = (names.dictionary_decode() for names in alarms.values())
    changed = np.flatnonzero(
        tables.intact & (np.asarray(status.is_valid()) | np.asarray(severity.is_valid()))
    )
    if len(changed):
        columns = {"source": tables.string(0).texts(), "time": times, "status": status, "severity": severity}
        kept = {name: column.take(changed) for name, column in columns.items()}
        yield ALARMS, len(changed), kept | batch.origin(tables.rows[changed])


def f144(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode f144: a numeric log value."""
    tables.require(0, "source_name")
    yield from _logs(batch, tables, batch.times(tables, 1), {}, tag_slot=2, last_tag=2 * len(NUMBER_TYPES))


def se00(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode se00: a row per sample, or one row with an array if the samples have no times of their own."""
    tables.require(0, "name")
    tables.require(6, "values")
    tags = tables.scalar(5, "u1")
    tables.reject((tags == 0) | (tags > len(_SAMPLE_TYPES)), "the values have no known type")
    for tag in np.unique(tags[tables.intact]).tolist():
        yield from _packets(batch, tables.where(tags == tag), _SAMPLE_TYPES[tag - 1])


def tdct(batch: MessageBatch, tables: FlatTables) -> DecodedRows:
    """Decode tdct: a row for each of a chopper's top-dead-centre times."""
    tables.require(0, "name")
    tables.require(1, "timestamps")
    names = tables.string(0).texts()
    stamps = tables.vector(1, "u8")
    counters = tables.scalar(2, "u8")
    table_of = np.repeat(np.arange(len(counters)), np.where(tables.intact, stamps.counts, 0))
    times = checked_times(tables, stamps.joined(tables.intact), table_of)
    keep = tables.intact[table_of]
    table_of = table_of[keep]
    times = times[keep]
    columns = {"source": names.take(table_of), "time": times, "sequence_counter": counters[table_of]}
    yield CHOPPERS, len(times), columns | batch.origin(tables.rows[table_of])


def _packets(batch: MessageBatch, tables: FlatTables, dtype: str) -> DecodedRows:
    """Yield the log rows of se00 messages whose samples are of one type."""
    shared = {"source": tables.string(0).texts(), "channel": pa.array(tables.scalar(1, "i4"))}
    packet_times, steps, locations = batch.times(tables, 2), tables.scalar(3, "f8"), tables.scalar(4, "u1")
    holders = tables.table(6)
    samples, stamps = holders.vector(0, dtype), tables.vector(7, "i8")
    is_stamped = stamps.counts > 0
    tables.reject(is_stamped & (stamps.counts != samples.counts), "values and timestamps differ in length")
    tables.reject(samples.counts > MAX_SAMPLES, f"there are more values than the limit of {MAX_SAMPLES:,}")
    tables.reject(locations >= len(_SHARE_BEFORE), "timestamp_location is none that the schema has")
    is_timed = is_stamped | (steps > 0) | (samples.counts <= 1)
    timed = tables.intact & is_timed
    table_of, places = samples.places(timed)
    before = _SHARE_BEFORE.take(locations, mode="clip") * (samples.counts - 1)
    steps = np.where(steps > 0, steps, 0).clip(max=LAST_TIME_NS)
    shifts = ((places - before[table_of]) * steps[table_of]).round().clip(-LAST_TIME_NS, LAST_TIME_NS)
    times = packet_times[table_of] + shifts.astype(np.int64)  # a sum that overflows comes out negative
    times[is_stamped[table_of]] = stamps.joined(timed)
    checked_times(tables, times, table_of)
    keep = tables.intact[table_of]
    whole = tables.intact & ~is_timed
    for chosen, at, values in (
        (table_of[keep], times[keep], _scalars(samples.joined(timed)[keep])),
        (np.flatnonzero(whole), packet_times[whole], _arrays(holders.where(whole), dtype)),
    ):
        columns = {name: column.take(chosen) for name, column in shared.items()}
        yield LOGS, len(chosen), {**columns, **values, "time": at, **batch.origin(tables.rows[chosen])}


def _named(tables: FlatTables, slot: int, names: list[str]) -> pa.Array:
    """An enumeration by name. Its last member and default, "no change", is NULL."""
    codes = tables.scalar(slot, "u2", default=len(names)).astype(np.int32)
    return pa.DictionaryArray.from_arrays(pa.array(codes, mask=codes >= len(names)), names)


def _logs(
    batch: MessageBatch,
    tables: FlatTables,
    times: Integers,
    alarms: dict[str, pa.Array],
    tag_slot: int,
    last_tag: int,
) -> DecodedRows:
    """Yield the log rows of each type of value in turn. The value union begins at `tag_slot`."""
    shared = {"source": tables.string(0).texts(), "time": pa.array(times), **alarms}
    tags = tables.scalar(tag_slot, "u1")
    tables.require(tag_slot + 1, "value")
    tables.reject((tags == 0) | (tags > last_tag), "the value has no known type")
    for tag in np.unique(tags[tables.intact]).tolist():
        chosen = np.flatnonzero(tags == tag)
        holders = tables.where(tags == tag).table(tag_slot + 1)
        values = _values(holders, tag)
        keep = holders.intact
        columns = {name: column.filter(keep) for name, column in values.items()}
        columns |= {name: column.take(chosen[keep]) for name, column in shared.items()}
        yield LOGS, int(keep.sum()), columns | batch.origin(holders.rows[keep])


def _values(holders: FlatTables, tag: int) -> dict[str, pa.Array]:
    """The value columns for one type. Numbers become doubles, and JSON text too if a double rounds them."""
    if tag == _STRING:
        return {"value_text": holders.string(0).texts().dictionary_decode()}
    if tag == _STRINGS:
        return {"value_text": pa.array(_string_arrays(holders), pa.string())}
    dtype = NUMBER_TYPES[(tag - 1) % len(NUMBER_TYPES)]
    return _scalars(holders.scalar(0, dtype)) if tag <= len(NUMBER_TYPES) else _arrays(holders, dtype)


def _scalars(numbers: Values) -> dict[str, pa.Array]:
    texts: list[bytes | None] = [None] * len(numbers)
    for index in np.flatnonzero(_inexact(numbers)):
        texts[index] = msgspec.json.encode(numbers[index].item())
    return {"value": pa.array(doubles(numbers)), "value_text": pa.array(texts, pa.string())}


def _arrays(holders: FlatTables, dtype: str) -> dict[str, pa.Array]:
    texts: list[bytes | None] = [None] * len(holders.rows)
    vectors, every = holders.vector(0, dtype), np.ones(len(texts), bool)
    numbers, edges = vectors.joined(every), vectors.edges(every)
    for index in np.unique(np.searchsorted(edges, np.flatnonzero(_inexact(numbers)), "right") - 1):
        texts[index] = msgspec.json.encode(vectors.one(index).tolist())
    arrays = pa.ListArray.from_arrays(edges.astype(np.int32), doubles(numbers))
    return {"value_array": arrays, "value_text": pa.array(texts, pa.string())}


def _inexact(numbers: Values) -> Mask:
    if numbers.dtype.kind == "f":
        return np.zeros(len(numbers), bool)
    return (numbers > 2**53) | (numbers < -(2**53))


def _string_arrays(holders: FlatTables) -> list[bytes]:
    """Each array of strings as JSON."""
    arrays = holders.vector(0, "u4")
    texts = []
    for index in range(len(holders.rows)):
        strings = arrays.strings(index)
        # Offsets may all point at one string, so the message's own size bounds nothing.
        words = []
        if (strings.counts + 16).sum() <= MAX_STRING_ARRAY_BYTES:
            words = [strings.text(i) for i in range(len(strings.rows))]
        else:
            holders.payloads.reject(strings.rows[:1], "the array of strings is over the limit of 16 MiB")
        texts.append(msgspec.json.encode(words))
    return texts
