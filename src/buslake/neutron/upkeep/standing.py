"""What a forgetting spares: the alarm, unit, veto mask and spectrum map that later data still goes by."""

import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from buslake.lake.parquet.selection import Condition, Mask, Rows, times_of
from buslake.lake.upkeep.erasure import Erasure
from buslake.neutron import tables
from buslake.neutron.records import ForgottenSpan

_BEAR_ON_LATER_DATA = {table.folder: table for table in tables.STANDING if table is not tables.CONNECTIONS}


def sparing_the_last(erasure: Erasure, stream: str, span: ForgottenSpan, rows: Rows) -> Rows:
    """Leave out of the rows of a span the last of each source, unless its table or all later data goes too."""
    table = _BEAR_ON_LATER_DATA.get(span.table)
    if table is None or erasure.selectors.tables is not None or span.until_ns > time.time_ns():
        return rows
    columns = tuple(name for name in ("source", "time") if name in table.columns)
    last: dict[str, int] = {}
    for part in erasure.read(span.table, set(columns), stream):
        for source, at in _moments(part):
            if last.get(source, span.since_ns) <= at < span.until_ns:
                last[source] = at

    def is_superseded(part: pa.Table) -> Mask:
        return np.array([last.get(source) != at for source, at in _moments(part)], bool)

    return replace(rows, conditions=(Condition(columns, is_superseded),))


def _moments(rows: pa.Table) -> Iterator[tuple[str, int]]:
    sources = rows["source"].to_pylist() if "source" in rows.column_names else [""] * rows.num_rows
    return zip(sources, times_of(rows, "time", "ns").tolist(), strict=True)
