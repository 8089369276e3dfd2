"""The flow that merges small files."""

from prefect import flow

from buslake.jobs import upkeep
from buslake.jobs.summaries.upkeep import CompactSummary
from buslake.settings import PoolSettings
from buslake.tasks import upkeep as tasks
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(name="compact-lake", flow_run_name="compaction of {settings.lake}")
def compact_lake(settings: PoolSettings) -> CompactSummary:
    """Merge each table's small files, per day. Other runs and queries can go on meanwhile."""
    runner = FlowRunner(
        tasks.plan_compaction,  # find the tables with small files
        tasks.merge_tables,  # per group of tables: merge, and commit
        refresh_mapping,  # bring buslake.duckdb up to date
        tasks.delete_leftovers,  # of killed runs, and old commit records
        dask=settings.dask,
    )
    return report("compaction-summary", upkeep.compact(settings, runner))
