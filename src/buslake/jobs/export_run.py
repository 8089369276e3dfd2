"""A neutron run, written out as a NeXus file."""

from functools import partial
from importlib.util import find_spec
from pathlib import Path

from duckdb import DuckDBPyConnection, OutOfMemoryException

from buslake import query
from buslake.errors import SettingsError
from buslake.jobs.summaries.base import counted
from buslake.lake.lake import Lake
from buslake.neutron.export.run import VIEWS, find_run
from buslake.neutron.records import STREAM_STATES

SQL_MEMORY = "300MB"
"""DuckDB sorts and joins what is larger on disk. Each of its threads needs a share."""


def export_run(location: str, run: str, target: Path) -> tuple[list[str], bool]:
    """Write a run that is given by name or id. Returns the lines of a summary, and whether data is missing."""
    if not find_spec("h5py"):
        raise SettingsError("NeXus files need h5py: pip install 'buslake[nexus]'")
    lake = Lake.existing(location)
    if not lake.log.known.items(STREAM_STATES):
        raise SettingsError(f"{location} holds no neutron runs")
    return query.run(location, VIEWS, partial(_write, lake, run, target))


def _write(lake: Lake, run: str, target: Path, connection: DuckDBPyConnection) -> tuple[list[str], bool]:
    from buslake.neutron.export.nexus_file import write_run

    found = find_run(connection, run)
    connection.execute(f"SET threads = 2; SET memory_limit = '{SQL_MEMORY}'")
    try:
        written = write_run(lake, found, target)
    except OutOfMemoryException:  # a single value, such as a histogram or a structure, can be that large
        connection.execute("RESET memory_limit")
        written = write_run(lake, found, target)
    parts = [
        f"{counted(written.counts.events, 'event')} in {counted(written.frames, 'frame')}",
        counted(written.counts.monitor_events, "monitor event"),
        counted(written.logs, "log"),
        counted(written.histograms, "histogram"),
    ]
    return [f"Exported run {written.name}: {', '.join(parts)}.", *written.notices], written.lacks_data
