"""What a lake holds, in a few lines for the end of a run."""

from collections import Counter

from buslake import folders
from buslake.errors import BuslakeError
from buslake.jobs.summaries.base import counted
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, REJECTS
from buslake.lake.log.summaries import table_totals

_SOURCES = {"can": "CAN logs", "mqtt": "MQTT trials", "neutron": "neutron streams"}


def is_lake(location: str) -> bool:
    return bool(Lake(location).log.head().number)


def describe(location: str, was_new: bool) -> list[str]:
    """Nothing if there is no lake, or none that can be read: the job has then said why."""
    try:
        lake = Lake(location)
        snapshot = lake.log.head()
        totals = {table: table_totals(snapshot, table) for table in snapshot.names(FILES)}
    except (BuslakeError, OSError):
        return []
    if not snapshot.number:
        return []
    rejects = totals.pop(REJECTS, None)
    rows: Counter[str] = Counter()
    for table, total in totals.items():
        rows[folders.OWNERS.get(table.partition("/")[0], "can")] += total.rows
    files, size = sum(total.files for total in totals.values()), sum(total.size for total in totals.values())
    return [
        f"{'Created the lake' if was_new else 'The lake is'} {lake.store.root!r}.",
        f"It now holds {counted(rows.total(), 'row')} in {counted(files, 'file')}, {size / 1e6:,.1f} MB.",
        *(f"  {counted(n, 'row')} from {_SOURCES.get(source, source)}" for source, n in sorted(rows.items())),
        *([f"  {counted(rejects.rows, 'reject')}, in meta.rejects"] if rejects else []),
    ]
