"""The flow that captures Kafka neutron streams."""

from prefect import flow

from buslake.jobs import capture
from buslake.jobs.summaries.capture import CaptureSummary
from buslake.neutron.settings import CaptureSettings
from buslake.tasks import capture as tasks
from buslake.tasks.mapping import refresh_mapping
from buslake.tasks.report import report


@flow(name="kafka-capture", flow_run_name="capture {settings.instrument}")
def kafka_capture(settings: CaptureSettings) -> CaptureSummary:
    """Capture an instrument's events, logs and runs from Kafka, each message exactly once.

    It runs until it is cancelled, unless the settings give it an end. Its artifacts show the event
    rate, the lag, the detector image and the time-of-flight spectrum.
    """
    runner = tasks.CaptureRunner(
        tasks.join_stream,  # check the topics, and commit the offsets to read from
        tasks.restore_stream,  # only after a repair: read again what the lake lost
        tasks.follow_stream,  # again and again: read and commit for up to a minute
        refresh_mapping,  # after each of those, and the pictures with it
    )
    return report("kafka-capture", capture.run(settings, runner, runner.show_pictures))
