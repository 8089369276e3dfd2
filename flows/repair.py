"""The flow that mends a damaged lake."""

from buslake.jobs.summaries.upkeep import RepairSummary
from buslake.jobs.upkeep import repair
from buslake.jobs.upkeep.settings import RepairSettings
from buslake.tasks import upkeep as tasks
from buslake.tasks.backlog import refresh_dashboard_tables
from buslake.tasks.job_flow import job_flow
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import FlowRunner


@job_flow("repair-lake", run_name="repair of {settings.lake}", artifact="repair-summary")
def repair_lake(settings: RepairSettings) -> RepairSummary:
    """Make a damaged lake consistent, and mark the inputs whose rows were lost so that the next runs restore them."""
    runner = FlowRunner(
        tasks.mend_lake,  # find the damage, and mend it in one commit
        tasks.adopt_files,  # take over the files of CSS Electronics' tool
        refresh_dashboard_tables,  # list the devices and their messages
        tasks.scrub_records,  # finish a forgetting that was cut short
        refresh_mapping,  # bring buslake.duckdb up to date
    )
    return repair.run(settings, runner)
