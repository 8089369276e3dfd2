"""Selecting a stream's rows by time."""

from buslake.lake.log.records import REJECTS
from buslake.lake.parquet.selection import Period, Rows
from buslake.neutron import tables
from buslake.neutron.records import ForgottenSpan

TIME_COLUMNS = {
    **{table.folder: table.time_column for table in tables.OF_MESSAGES if table.time_column},
    tables.GAPS.folder: "noticed_at",
    REJECTS: "rejected_at",
}
"""By folder, the tables whose rows can be forgotten by their time."""
EARLIEST_NS, LATEST_NS = -(2**63), 2**63 - 1


def rows_in(stream_key: str, span: ForgottenSpan) -> Rows:
    if (span.since_ns, span.until_ns) == (EARLIEST_NS, LATEST_NS):
        return Rows([stream_key])
    return Rows([stream_key], period=Period(TIME_COLUMNS[span.table], span.since_ns, span.until_ns - 1, "ns"))
