"""The flow that loads `.metadata` trial files."""

from prefect import flow

from buslake.jobs import ingest
from buslake.mqtt.settings import IngestSettings
from buslake.tasks.ingest import load_trials, plan_ingest
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(flow_run_name="ingest {settings.paths[0]}")
def metadata_ingest(settings: IngestSettings) -> ingest.IngestSummary:
    """Load new and changed .metadata trial files into mqtt.messages, mqtt.trials and a table per topic.

    Args:
        settings: The files or folders, and the lake.
    """
    runner = FlowRunner(plan_ingest, load_trials, refresh_mapping, dask=settings.dask)
    return report("metadata-ingest", ingest.run(settings, runner))
