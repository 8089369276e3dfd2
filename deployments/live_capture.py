"""Keeping one live capture running, without undoing a cancellation or fighting another capture."""

import os
import time
from collections.abc import Callable, Sequence
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_logger
from prefect.states import Cancelled

from buslake.deployments.runner import SERVE_STOPPED
from buslake.deployments.runs import start_now, state_of
from buslake.errors import BuslakeError
from buslake.neutron.kafka.topics import stream_of
from buslake.neutron.settings import CaptureSettings
from buslake.tasks.endings import WRONG_SETTINGS

TRIES_WITH_WRONG_SETTINGS = 3
"""More than one, since a broker that is starting up may not show its topics yet."""
_LONGEST_WAIT_S = _HEALTHY_AFTER_S = 300

logger = get_logger("runner")


class LiveCapture:
    """Starts a run when `serve` starts, when the deployment is resumed, and after one has died."""

    def __init__(self, client: SyncPrefectClient, deployment: UUID, restart_after_s: float) -> None:
        self._client = client
        self._deployment = deployment
        self._restart_after_s = restart_after_s
        self._followed: UUID | None = None
        self._followed_since = 0.0
        self._start_at: float | None = 0.0
        self._wait_s = 0.0
        self._refusals = 0

    def keep_running(self, runs: Sequence[FlowRun], is_ending: Callable[[UUID], bool]) -> None:
        """`runs` are the active runs and then the due ones. `is_ending` tells if a run still has a process."""
        ours = [run.id for run in runs if run.deployment_id == self._deployment]
        if self._followed and self._followed not in ours:
            state = state_of(self._client, self._followed)
            if is_ending(self._followed) or (state and not state.is_final()):
                return
            self._start_at = None if ours else self._next_start(state)
            self._followed = None
        if ours and not self._followed:
            self._follow(ours[0])
        if self._followed:
            return
        if self._is_paused():
            self._start_at = 0.0
        elif self._start_at is not None and time.monotonic() >= self._start_at:
            self._follow(start_now(self._client, self._deployment))

    def admits(self, run: FlowRun, active: Sequence[FlowRun]) -> bool:
        """Two captures of one stream would take it from each other, so the one that came first keeps it.

        The live capture waits for its turn, and any other is cancelled. Both wait for one that is ending.
        """
        is_live = run.deployment_id == self._deployment
        captures = [other for other in active if other.flow_id == run.flow_id]
        live = [other for other in captures if other.deployment_id == self._deployment]
        if any(other.state and other.state.is_cancelling() for other in live):
            return False
        rivals = [other for other in captures if (other in live) != is_live]
        if not rivals or (stream := _stream(run)) is None or stream not in map(_stream, rivals):
            return True
        if not is_live:
            message = (
                "live-capture is already capturing this stream. Cancel its run first, or give another lake."
            )
            self._client.set_flow_run_state(run.id, Cancelled(message=message))
        return False

    def _is_paused(self) -> bool:
        try:
            return self._client.read_deployment(self._deployment).paused
        except ObjectNotFound:
            return True

    def _follow(self, run_id: UUID) -> None:
        self._followed, self._followed_since = run_id, time.monotonic()

    def _next_start(self, state: State[Any] | None) -> float | None:
        message = (state and state.message) or ""
        self._refusals = self._refusals + 1 if message.startswith(WRONG_SETTINGS) else 0
        has_died = state and (state.is_failed() or state.is_crashed() or message == SERVE_STOPPED)
        if not has_died or self._refusals >= TRIES_WITH_WRONG_SETTINGS:
            logger.warning("live-capture stays stopped until you run it, or restart serve. %s", message)
            self._wait_s = 0
            return None
        was_healthy = time.monotonic() - self._followed_since > _HEALTHY_AFTER_S
        self._wait_s = max(
            self._restart_after_s, 0 if was_healthy else min(2 * self._wait_s, _LONGEST_WAIT_S)
        )
        logger.warning("live-capture starts again in %g s. %s", self._wait_s, message)
        return time.monotonic() + self._wait_s


def _stream(run: FlowRun) -> tuple[str, str] | None:
    """A run's lake and stream, or None if its settings are wrong, which the run will say itself."""
    try:
        settings = CaptureSettings.model_validate(run.parameters.get("settings"))
        return os.path.realpath(settings.lake), stream_of(settings).key
    except (ValueError, OSError, BuslakeError):
        return None
