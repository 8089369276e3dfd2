"""The flow that rebuilds `buslake.duckdb`."""

from buslake.jobs.summaries.upkeep import MapSummary
from buslake.jobs.upkeep.map import run
from buslake.settings import LakeSettings
from buslake.tasks import upkeep as tasks
from buslake.tasks.backlog import refresh_dashboard_tables
from buslake.tasks.job_flow import job_flow
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import FlowRunner


@job_flow("rebuild-mapping", run_name="mapping of {settings.lake}", artifact="mapping-summary")
def rebuild_mapping(settings: LakeSettings) -> MapSummary:
    """Rebuild buslake.duckdb, as after moving the lake, and take over files that the vendor's tool wrote."""
    runner = FlowRunner(
        tasks.adopt_files,  # commit the files of CSS Electronics' tool where they lie
        refresh_dashboard_tables,  # list the devices and their messages
        refresh_mapping,  # make every view anew
    )
    return run(settings, runner)
