"""The status job: what a lake holds."""

from collections import Counter

from buslake.jobs.runner import Runner
from buslake.jobs.summaries.upkeep import StatusSummary
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, LAST_COMMITS, REJECTS, SOURCES, files_of, sources_of
from buslake.settings import LakeSettings


def run(settings: LakeSettings, runner: Runner) -> StatusSummary:
    lake = Lake.existing(settings.lake)
    snapshot = lake.log.head()
    sources, stale = {}, 0
    for kind in snapshot.names(SOURCES):
        records = snapshot.items(sources_of(kind)).values()
        sources[kind] = dict(Counter(str(source.status) for source in records))
        stale += sum(source.stale for source in records)
    tables = {}
    for table in snapshot.names(FILES):
        files = snapshot.items(files_of(table)).values()
        tables[table] = {
            "files": len(files),
            "rows": sum(f.rows for f in files),
            "bytes": sum(f.size for f in files),
        }
    rejects = tables.pop(REJECTS, {}).get("rows", 0)
    runs = {job: run.time for job, run in snapshot.items(LAST_COMMITS).items()}
    return StatusSummary(lake.store.root, snapshot.number, sources, tables, runs, rejects, stale)
