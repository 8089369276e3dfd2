"""The flow that loads `.metadata` trial files."""

from prefect.runtime import flow_run

from buslake.jobs import ingest
from buslake.jobs.summaries.ingest import IngestSummary
from buslake.mqtt.settings import IngestSettings
from buslake.tasks import ingest as tasks
from buslake.tasks.job_flow import job_flow
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.runner import FlowRunner


@job_flow("metadata-ingest", run_name="ingest {settings.paths[0]}", artifact="metadata-ingest")
def metadata_ingest(settings: IngestSettings) -> IngestSummary:
    """Load new and changed .metadata trial files into mqtt.messages, mqtt.trials and a table per topic."""
    runner = FlowRunner(
        tasks.plan_ingest,  # batch the files that are new or changed
        tasks.load_trials,  # per batch: read its files, and commit them
        refresh_mapping,  # bring buslake.duckdb up to date
        dask=settings.dask,
    )
    is_scheduled = "auto-scheduled" in flow_run.tags  # as Prefect's scheduler marks its runs
    return ingest.run(settings, runner, is_scheduled)
