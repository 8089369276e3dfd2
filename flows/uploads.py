from prefect import flow

from buslake.can.settings import DecodeSettings
from buslake.jobs import backlog
from buslake.tasks.backlog import BACKLOG_TASKS
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(name="new-uploads", flow_run_name="new uploads in {settings.input}")
def new_uploads(settings: DecodeSettings) -> backlog.BacklogSummary:
    """Decode every new log, whatever backlog.json says, and emit its events for automations to send on."""
    return report("uploads-summary", backlog.run(settings, FlowRunner(*BACKLOG_TASKS, dask=settings.dask)))
