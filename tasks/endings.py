"""Final states that tell whatever restarts a run whether it should."""

from contextlib import suppress
from typing import Any

import httpx
from prefect import get_client
from prefect.client.schemas.objects import State
from prefect.runtime import flow_run
from prefect.states import Cancelled, Crashed

WRONG_SETTINGS = "Wrong settings: "
"""Starts the message of a failure that the same settings would meet again."""
TOLD_TO_STOP = "The run's process was told to stop."
UNFINISHED_WORK = "What it had committed stays; run it again for the rest."


def ended_by_signal() -> State[Any]:
    """The state for a flow to return after SIGTERM, which may or may not stand for a cancellation.

    Left to itself, Prefect reports a crash whenever the flow handled the signal first, as a capture does.
    """
    with suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        state = client.read_flow_run(flow_run.id).state
        if state and (state.is_cancelling() or state.is_cancelled()):
            return Cancelled(message=state.message or "The run was cancelled.")
    return Crashed(message=TOLD_TO_STOP)
