"""How a flow run ends: a summary artifact, and a state that tells the truth."""

import textwrap
from typing import Any, TypeVar, cast

from prefect import Flow, get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.states import Failed

from buslake.errors import JobFailedError
from buslake.jobs.summaries.base import Summary
from buslake.settings import Settings

S = TypeVar("S", bound=Summary)


class FlowFailedError(JobFailedError):
    """Ends a flow run as Failed, and carries its summary to a caller in the same process."""

    summary: Summary


def report(key: str, summary: S) -> S:
    """Publish a summary as the artifact `key`, and give what the flow is to return."""
    text = "\n".join(summary.lines())
    get_run_logger().info("%s", text)
    # As an indented code block, names from input files cannot turn into markup.
    create_markdown_artifact(textwrap.indent(text, "    "), key=key, description="Summary of the run")
    if summary.failed:
        error = FlowFailedError(summary.lines()[0])
        error.summary = summary
        # Returning the state, unlike raising, logs no traceback. A caller of the flow still gets the error.
        return cast(S, Failed(message=str(error), data=error))
    return summary


def summary_of(flow: Flow[..., Any], settings: Settings) -> Summary:
    """Run a flow and return its summary, whether it ends Completed or Failed."""
    try:
        summary: Summary = flow(settings)
    except FlowFailedError as error:
        return error.summary
    return summary
