"""The flow that loads `.metadata` trial files."""

from prefect import flow
from prefect.runtime import flow_run

from buslake.jobs import ingest
from buslake.jobs.summaries.ingest import IngestSummary
from buslake.mqtt.settings import IngestSettings
from buslake.tasks import ingest as tasks
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(flow_run_name="ingest {settings.paths[0]}")
def metadata_ingest(settings: IngestSettings) -> IngestSummary:
    """Load new and changed .metadata trial files into mqtt.messages, mqtt.trials and a table per topic.

    Args:
        settings: The files or folders, and the lake.
    """
    runner = FlowRunner(
        tasks.plan_ingest,  # batch the files that are new or changed
        tasks.load_trials,  # per batch: read its files, and commit them
        refresh_mapping,  # bring buslake.duckdb up to date
        dask=settings.dask,
    )
    is_scheduled = "auto-scheduled" in flow_run.tags  # as Prefect's scheduler marks its runs
    return report("metadata-ingest", ingest.run(settings, runner, is_scheduled))
