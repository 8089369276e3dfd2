"""The flow that rebuilds `buslake.duckdb`."""

from prefect import flow

from buslake.jobs.summaries.upkeep import MapSummary
from buslake.jobs.upkeep.map import run
from buslake.settings import LakeSettings
from buslake.tasks import upkeep as tasks
from buslake.tasks.backlog import refresh_dashboard_tables
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(name="rebuild-mapping", flow_run_name="mapping of {settings.lake}")
def rebuild_mapping(settings: LakeSettings) -> MapSummary:
    """Rebuild buslake.duckdb, as after moving the lake, and take over files that the vendor's tool wrote."""
    runner = FlowRunner(
        tasks.adopt_files,  # commit the files of CSS Electronics' tool where they lie
        refresh_dashboard_tables,  # list the devices and their messages
        refresh_mapping,  # make every view anew
    )
    return report("mapping-summary", run(settings, runner))
