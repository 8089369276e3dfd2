"""Arrow rows for the stored tables, and how they are encoded in Parquet."""

import time
from collections.abc import Mapping, Sequence
from functools import cache

import msgspec
import numpy as np
import pyarrow as pa

from buslake.lake.log.records import Part
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.parquet.types import arrow_type
from buslake.neutron.records import UpdateRecord
from buslake.neutron.runs import InstrumentRun
from buslake.neutron.tables import EVENTS, GAPS, RUNS, UPDATES, StoredTable

Columns = Mapping[str, object]
"""Arrays or lists by name. A str or an int stands for that value in every row."""

_NAME = pa.dictionary(pa.int32(), pa.string())
_REPEATED = {"instrument", "source", "topic", "schema_id", "alarm_status", "alarm_severity"}
_REPEATED |= {"component", "shape", "shape_json", "geometry_id"}


@cache
def schema_of(table: StoredTable) -> pa.Schema:
    """The schema of a table's rows in memory.

    Events have a row per pulse, with lists of 32-bit values as they were sent. A pulse with no ids has an empty one.
    """
    types = {
        name: _NAME if name in _REPEATED and kind == "VARCHAR" else arrow_type(kind)
        for name, kind in table.columns.items()
    }
    if table is EVENTS:
        types |= dict.fromkeys(("tof_ns", "pixel_id"), pa.list_view(pa.int32())) | {"is_unsigned": pa.bool_()}
    return pa.schema(types)


def encoding_of(table: StoredTable) -> Encoding:
    names = tuple(column.name for column in schema_of(table) if column.type == _NAME)
    keys = tuple(name for name in ("update_id", "geometry_id", "run_id") if name in table.columns)
    return Encoding(names, statistics=keys, time_column=table.time_column)


def file_name(time_ns: int | None = None) -> str:
    """A new file's name, from the present time. A wrong time in a message therefore cannot scatter files."""
    return time.strftime("%Y/%m/%d/%H%M%S", time.gmtime(None if time_ns is None else time_ns // 10**9))


def day_folder(time_ns: int) -> str:
    return time.strftime("%Y/%m/%d", time.gmtime(time_ns // 10**9))


def from_columns(table: StoredTable, count: int, columns: Columns) -> pa.Table:
    """Rows of a table. A column that is not given is NULL."""
    schema = schema_of(table)
    return pa.Table.from_arrays([_array(columns.get(f.name), f.type, count) for f in schema], schema=schema)


def from_dicts(table: StoredTable, rows: Sequence[Mapping[str, object]]) -> pa.Table:
    return pa.Table.from_pylist(rows, schema_of(table))


def run_rows(instrument: str, runs: Sequence[InstrumentRun]) -> tuple[pa.Table, list[Part]]:
    """The rows of `neutron.runs`, and their owners."""
    rows = [
        msgspec.structs.asdict(run.start)
        | {
            "run_name": run.start.title,
            "start_time": run.start.start_ns,
            "stop_time": run.stop_ns,
            "end_time": run.end_ns,
            "finished": all(run.start.finished.values()),
            "instrument": instrument,
            "run_id": run.run_id,
        }
        for run in runs
    ]
    return from_dicts(RUNS, rows), [(f"{instrument}/{run.run_id}", 1) for run in runs]


def update_rows(
    instrument: str, update_id: int, record: UpdateRecord
) -> dict[StoredTable, list[dict[str, object]]]:
    """The rows that an update has in `neutron.updates` and `neutron.gaps`."""
    constants = {"instrument": instrument, "update_id": update_id}
    gaps = [
        dict(zip(GAPS.columns, (*gap, record.committed_ns), strict=False)) | constants for gap in record.gaps
    ]
    own = {
        "chunk": record.chunk,
        "committed_at": record.committed_ns,
        "messages": record.messages,
        "events": record.rows.get(EVENTS.name, 0),
        "pulse_minutes": record.pulse_minutes,
    }
    return {GAPS: gaps, UPDATES: [own | constants] if record.rows.get(UPDATES.name) else []}


def _array(values: object, kind: pa.DataType, count: int) -> pa.Array:
    if values is None:
        return pa.nulls(count, kind)
    if isinstance(values, str):
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [values])
    if isinstance(values, int):
        return pa.array(np.full(count, values))
    if isinstance(values, list):
        return pa.array(values, kind)
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values)
    return array if array.type == kind else array.cast(kind)
