"""The tasks of a capture, its secrets and its live pictures."""

import base64
from typing import cast
from uuid import UUID

from prefect.artifacts import create_markdown_artifact

from buslake.jobs import capture
from buslake.jobs.capture_display import draw_pictures
from buslake.neutron.capture.loop import Capture
from buslake.neutron.sql.picture_queries import RECENT_EVENTS
from buslake.tasks.markdown import escape
from buslake.tasks.run_log import Display
from buslake.tasks.runner import FlowRunner, StepTask, redraw, step_task

_ABOUT = (
    f"It shows the run's newest data, up to about {RECENT_EVENTS:,} events. "
    "While the capture runs, reload the page for a newer picture."
)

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

    progress_every_s = 10.0

    def __init__(self, *tasks: StepTask) -> None:
        super().__init__(*tasks)
        self._pictures: dict[str, UUID] = {}
        self._display = Display("The live pictures")

    def show_pictures(self, live: Capture) -> None:
        """Each picture is one artifact that is redrawn, or weeks of capture would fill Prefect's database."""
        with self._display.updating(retries=2):
            for key, caption, png in draw_pictures(live):
                # An image artifact would print its whole address, which is the picture itself, across the page.
                page = f"![{key}](data:image/png;base64,{base64.b64encode(png).decode()})\n\n{_ABOUT}"
                caption = escape(caption)
                if key in self._pictures:
                    redraw(self._pictures[key], page, caption)
                else:
                    self._pictures[key] = cast(UUID, create_markdown_artifact(page, key, caption))
