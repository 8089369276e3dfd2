"""The tasks of a capture, its secrets and its live pictures."""

import base64

from prefect import get_run_logger
from prefect.artifacts import create_image_artifact
from prefect.blocks.system import Secret

from buslake.errors import BuslakeError, SettingsError
from buslake.jobs import capture
from buslake.neutron.capture import Capture
from buslake.tasks.runner import step_task

join_stream = step_task(
    "join-stream",
    capture.join_stream,
    lambda joined: "the offsets to read from are committed" if joined else "stopped before it began",
)
follow_stream = step_task(
    "follow-stream",
    capture.follow_stream,
    lambda outcome: f"{outcome.tally.rows['events']:,} events in {outcome.tally.messages:,} messages so far",
)


def load_block(name: str) -> str:
    try:
        return str(Secret.load(name, _sync=True).get())  # type: ignore[call-arg, union-attr]
    except ValueError:
        raise SettingsError(f"there is no Secret block named {name}") from None


def show_pictures(live: Capture) -> None:
    """Publish the detector image and the spectrum as artifacts. Failing at that never stops a capture."""
    try:
        for key, title, png in capture.draw_pictures(live):
            url = "data:image/png;base64," + base64.b64encode(png).decode()
            create_image_artifact(url, key=key, description=title)
    except (BuslakeError, OSError) as error:
        get_run_logger().warning("no live pictures: %s", error)
