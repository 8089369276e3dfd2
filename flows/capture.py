"""Kafka neutron streams into the lake."""

from prefect import flow

from buslake.jobs import capture as job
from buslake.jobs.capture import CaptureSummary
from buslake.neutron.settings import CaptureSettings
from buslake.tasks import capture as tasks
from buslake.tasks.report import report


@flow(name="kafka-capture", flow_run_name="capture {settings.instrument}")
def kafka_capture(settings: CaptureSettings) -> CaptureSummary:
    """Capture an instrument's events, logs and runs from Kafka, each message exactly once.

    It runs until it is cancelled, unless the settings give it an end. Its artifacts show the event
    rate, the lag, the detector image and the time-of-flight spectrum.
    """
    runner = tasks.CaptureRunner()
    return report("kafka-capture", job.run(settings, runner, tasks.load_block, runner.show_pictures))
