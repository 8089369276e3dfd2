"""The flow that captures Kafka neutron streams."""

from buslake.jobs import capture
from buslake.jobs.summaries.capture import CaptureSummary
from buslake.neutron.settings import CaptureSettings
from buslake.tasks import capture as tasks
from buslake.tasks.job_flow import job_flow
from buslake.tasks.mapping import refresh_mapping


@job_flow("kafka-capture", run_name="capture {settings.instrument}", artifact="kafka-capture")
def kafka_capture(settings: CaptureSettings) -> CaptureSummary:
    """Capture an instrument's events, logs and runs from Kafka, each message exactly once.

    It runs until it is cancelled, unless the settings give it an end. Its log gives the event
    rate and the lag, and its artifacts the detector image and the time-of-flight spectrum.
    """
    runner = tasks.CaptureRunner(
        tasks.join_stream,  # check the topics, and commit the offsets to read from
        tasks.restore_stream,  # only after a repair: read again what the lake lost
        tasks.follow_stream,  # again and again: read and commit for up to a minute
        refresh_mapping,  # after each of those, and the pictures with it
    )
    return capture.run(settings, runner, runner.show_pictures)
