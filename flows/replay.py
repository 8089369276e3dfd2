"""The flow that replays a trial on MQTT."""

from prefect import flow

from buslake.jobs import replay
from buslake.mqtt.settings import ReplaySettings
from buslake.tasks.replay import publish_trial, read_password, select_lines
from buslake.tasks.report import report
from buslake.tasks.runner import FlowRunner


@flow(flow_run_name="replay {settings.label} to {settings.host}")
def metadata_replay(settings: ReplaySettings) -> replay.ReplaySummary:
    """Publish a trial, from a .metadata file or the lake, until the broker has acknowledged all of it.

    Args:
        settings: What to publish, to which broker, and how fast.
    """
    password = read_password(settings.password_block) if settings.password_block else None
    return report("metadata-replay", replay.run(settings, FlowRunner(select_lines, publish_trial), password))
