"""The flow that removes data for good."""

from buslake.jobs.summaries.upkeep import ForgetSummary
from buslake.jobs.upkeep import forget
from buslake.jobs.upkeep.settings import ForgetSettings
from buslake.tasks import upkeep as tasks
from buslake.tasks.backlog import refresh_dashboard_tables
from buslake.tasks.job_flow import job_flow
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import FlowRunner


@job_flow("forget-data", run_name="forget {settings.selection}", artifact="forget-summary")
def forget_data(settings: ForgetSettings) -> ForgetSummary:
    """Remove the rows that meet all the selectors, for good. Until Remove is on, only show what would go."""
    runner = FlowRunner(
        tasks.forget_rows,  # remove them in one commit
        tasks.sweep_all_staged,  # killed runs may have left copies of them
        refresh_dashboard_tables,  # list the devices and their messages
        tasks.scrub_records,  # overwrite what old commit records hold of them
        refresh_mapping,  # bring buslake.duckdb up to date
    )
    return forget.run(settings, runner)
