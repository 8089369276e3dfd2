"""The flow that replays a trial on MQTT."""

from prefect import flow

from buslake.jobs import replay
from buslake.jobs.summaries.replay import ReplaySummary
from buslake.mqtt.settings import ReplaySettings
from buslake.tasks import replay as tasks
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(flow_run_name="replay {settings.label} to {settings.host}")
def metadata_replay(settings: ReplaySettings) -> ReplaySummary:
    """Publish a trial, from a .metadata file or the lake, until the broker has acknowledged all of it.

    Args:
        settings: What to publish, to which broker, and how fast.
    """
    runner = FlowRunner(
        tasks.select_lines,  # from the lake, unless a file was given
        tasks.publish_trial,  # a retry goes on from the last acknowledged message
    )
    return report("metadata-replay", replay.run(settings, runner))
