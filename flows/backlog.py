from prefect import flow

from buslake.can.settings import BacklogSettings
from buslake.jobs import backlog
from buslake.tasks.backlog import BACKLOG_TASKS
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(name="backlog-to-parquet", flow_run_name="backlog of {settings.input}")
def backlog_to_parquet(settings: BacklogSettings) -> backlog.BacklogSummary:
    """Decode MDF logs into the lake. Logs that are already there are skipped, so run it as often as you like."""
    return report("backlog-summary", backlog.run(settings, FlowRunner(*BACKLOG_TASKS, dask=settings.dask)))
