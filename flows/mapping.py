from prefect import flow

from buslake.jobs import upkeep
from buslake.settings import LakeSettings
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner
from buslake.tasks.upkeep import MAP_TASKS


@flow(name="rebuild-mapping", flow_run_name="mapping of {settings.lake}")
def rebuild_mapping(settings: LakeSettings) -> upkeep.MapSummary:
    """Rebuild buslake.duckdb, as after moving the lake, and take over files that the vendor's tool wrote."""
    return report("mapping-summary", upkeep.map_lake(settings, FlowRunner(*MAP_TASKS)))
