"""Looking after a lake: mapping it, compacting it, verifying it and reporting on it."""

from collections import Counter

from buslake.can.vendor.adoption import adopt_files
from buslake.can.vendor.dashboard_tables import refresh_dashboard_tables
from buslake.errors import SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.jobs.runner import Runner
from buslake.jobs.summaries.base import counted
from buslake.jobs.summaries.upkeep import CompactSummary, MapSummary, StatusSummary, VerifySummary
from buslake.lake.lake import Lake
from buslake.lake.log.records import FILES, LAST_COMMITS, REJECTS, SOURCES, files_of, sources_of
from buslake.lake.upkeep import compaction, verification
from buslake.settings import LakeSettings, PoolSettings


def map_lake(settings: LakeSettings, runner: Runner) -> MapSummary:
    lake = Lake.shared(settings.lake)
    adoption = runner.call(adopt_files, lake)
    if not lake.log.head().number:
        raise SettingsError(
            f"{settings.lake} is not a lake, and holds no Parquet files in the vendor's layout"
        )
    runner.call(refresh_dashboard_tables, lake)
    return MapSummary(runner.call(refresh_mapping, lake, rebuild=True), *adoption)


def compact(settings: PoolSettings, runner: Runner) -> CompactSummary:
    lake, summary = Lake.existing(settings.lake), CompactSummary()
    units = runner.call(compaction.plan_compaction, lake)
    failed = _merge(units, settings.pool_size, runner, summary, [])
    # One damaged file must not keep the other tables of its unit from being merged.
    alone = [compaction.Merge(lake, [table]) for unit in failed for table in unit.tables]
    _merge(alone, 1, runner, summary, summary.failures)
    runner.call(refresh_mapping, lake)
    summary.leftovers_deleted = runner.call(compaction.delete_leftovers, lake)
    return summary


def _merge(
    units: list[compaction.Merge], workers: int, runner: Runner, summary: CompactSummary, failures: list[str]
) -> list[compaction.Merge]:
    """Run the merges, and return those that failed."""
    failed = []
    for done, (unit, merged) in enumerate(runner.map(compaction.merge_tables, units, workers, failures), 1):
        if merged is None:
            failed.append(unit)
        else:
            summary.files_merged += merged.before
            summary.files_written += merged.after
        runner.progress(done, len(units), f"{counted(summary.files_merged, 'file')} merged")
    return failed


def verify(settings: LakeSettings, runner: Runner) -> VerifySummary:
    return VerifySummary(*runner.call(verification.verify, Lake.existing(settings.lake)))


def status(settings: LakeSettings, runner: Runner) -> StatusSummary:
    lake = Lake.existing(settings.lake)
    snapshot = lake.log.head()
    sources = {
        kind: dict(Counter(str(source.status) for source in snapshot.items(sources_of(kind)).values()))
        for kind in snapshot.names(SOURCES)
    }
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
    return StatusSummary(lake.store.root, snapshot.number, sources, tables, runs, rejects)
