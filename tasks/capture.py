"""The tasks of a capture, its secrets and its live pictures."""

import base64
from contextlib import suppress
from typing import cast
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.artifacts import create_image_artifact
from prefect.client.schemas.actions import ArtifactUpdate

from buslake.errors import BuslakeError
from buslake.jobs import capture
from buslake.neutron.capture.loop import Capture
from buslake.tasks.runner import FlowRunner, StepTask, step_task

join_stream = step_task(
    capture.join_stream,
    lambda joined: "the offsets to read from are committed" if joined else "stopped before it began",
)
restore_stream = step_task(capture.restore_stream, lambda outcome: f"{outcome.rows_restored:,} rows restored")
follow_stream = step_task(
    capture.follow_stream,
    lambda outcome: (
        f"{outcome.counts.rows['events']:,} events in {outcome.counts.messages:,} messages so far"
    ),
)


class CaptureRunner(FlowRunner):
    """Adds the live pictures. Trouble with showing anything never stops a capture."""

    def __init__(self, *tasks: StepTask) -> None:
        super().__init__(*tasks)
        self._pictures: dict[str, UUID] = {}

    def progress(self, done: float, total: float | None, text: str) -> None:
        with suppress(httpx.HTTPError):
            super().progress(done, total, text)

    def show_pictures(self, live: Capture) -> None:
        """Each picture is one artifact that is redrawn, or weeks of capture would fill Prefect's database."""
        try:
            for key, title, png in capture.draw_pictures(live):
                url = "data:image/png;base64," + base64.b64encode(png).decode()
                if key in self._pictures:
                    with get_client(sync_client=True) as client:
                        client.update_artifact(self._pictures[key], ArtifactUpdate(data=url))
                else:
                    self._pictures[key] = cast(UUID, create_image_artifact(url, key=key, description=title))
        except (BuslakeError, OSError, httpx.HTTPError) as error:
            get_run_logger().warning("no live pictures: %s", error)
