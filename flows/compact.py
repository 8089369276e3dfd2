from prefect import flow

from buslake.jobs import upkeep
from buslake.settings import PoolSettings
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner
from buslake.tasks.upkeep import COMPACT_TASKS


@flow(name="compact-lake", flow_run_name="compaction of {settings.lake}")
def compact_lake(settings: PoolSettings) -> upkeep.CompactSummary:
    """Merge each table's small files, per day. Other runs and queries can go on meanwhile."""
    return report(
        "compaction-summary", upkeep.compact(settings, FlowRunner(*COMPACT_TASKS, dask=settings.dask))
    )
