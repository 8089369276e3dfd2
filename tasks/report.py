"""The summary with which a flow run ends, in its log and as an artifact."""

import logging
from contextlib import suppress

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact

from buslake import forms
from buslake.jobs.summaries import holdings
from buslake.jobs.summaries.base import Summary, printable
from buslake.settings import Settings
from buslake.tasks import markdown
from buslake.tasks.run_log import FORESEEN, Display
from buslake.tasks.runner import current_runner

_UNTIL_THEN = "Until then: "


class Report:
    """Each way to end publishes the artifact, and gives the outcome in one line."""

    def __init__(self, key: str, model: type[Settings]) -> None:
        self._key = key
        self._model = model
        self._settings: Settings | None = None
        self._lake: str | None = None
        self._lake_is_new = False

    def begin(self, settings: Settings) -> None:
        self._settings = settings
        self._lake = settings.lake_in_use
        if self._lake:
            with suppress(*FORESEEN):  # the job meets the same fault, and reports it
                self._lake_is_new = not holdings.is_lake(self._lake)

    def summary(self, summary: Summary) -> str:
        """The job ran to its end."""
        outcome, *details = summary.lines()
        if summary.failed and summary.commits_the_rest:
            details.insert(0, "The run counts as failed for what is listed here. All the rest is committed.")
        return self._publish(logging.WARNING if summary.failed else logging.INFO, "", outcome, details)

    def failure(self, verdict: str, error: Exception) -> str:
        """An error ended the job. Its first line is the outcome, and any others are listed below that."""
        found = (str(error) or repr(error)).splitlines()
        if self._settings:
            found = [forms.blame(line, self._settings) for line in found]
        first, *others = (forms.in_form_words(line, self._model) for line in found)
        details = [f"  {line.strip()}" for line in others if line.strip()]
        return self._publish(logging.ERROR, verdict, first, details + _work_done())

    def interruption(self, verdict: str) -> str:
        first, *details = _work_done() or ["What it had committed stays; run it again for the rest."]
        return self._publish(logging.WARNING, f"{verdict}. ", first.removeprefix(_UNTIL_THEN), details)

    def _publish(self, level: int, verdict: str, outcome: str, details: list[str]) -> str:
        outcome = verdict + printable(outcome)
        # Indented lines hold names from the input, which are not to be taken for those of settings.
        details = [line if line[:1] == " " else forms.in_form_words(line, self._model) for line in details]
        lake = holdings.describe(self._lake, self._lake_is_new) if self._lake else []
        logged = [outcome, *details, *(lake[:2] if level < logging.ERROR else [])]
        get_run_logger().log(level, "%s", printable("\n".join(logged)))
        text = f"**{markdown.escape(outcome)}**\n\n{markdown.from_lines(details)}"
        if lake:
            text += f"\n\n### Lake\n\n{markdown.from_lines(lake)}"
        if runner := current_runner.get():
            runner.show_progress(retries=1)
        # A card shows only its first few words, and the counts of a failed run start with what went well.
        card = f"Incomplete. {outcome}" if level > logging.INFO and not verdict else outcome
        with Display("The summary").updating(retries=3):
            create_markdown_artifact(text, key=self._key, description=markdown.escape(card))
        return outcome


def _work_done() -> list[str]:
    with suppress(*FORESEEN):  # the lake may be what failed
        if (runner := current_runner.get()) and (summary := runner.so_far()):
            first, *others = summary.lines()
            if not summary.commits_the_rest:
                return [first, *others]
            return [
                _UNTIL_THEN + first.rstrip("; "),
                *others,
                "What it committed stays, and the next run goes on from there.",
            ]
    return []
