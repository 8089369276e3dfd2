"""Running flow runs as child processes, and giving each the final state that it cannot give itself.

Prefect's runner leaves no trace of which runs it took, so after a kill nobody could tell which are dead.
"""

import subprocess
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import TaskRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.responses import SetStateStatus
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_logger
from prefect.states import Cancelled, Cancelling, Crashed

from buslake.deployments.ownership import DeadRuns, claim
from buslake.deployments.processes import start_module
from buslake.deployments.runs import active_runs, state_of
from buslake.tasks import markdown
from buslake.tasks.endings import TOLD_TO_STOP, UNFINISHED_WORK

SERVE_STOPPED = "buslake serve was stopped."
MAX_RUNS = 16
GRACE_S = 30

logger = get_logger("runner")


@dataclass
class _Child:
    process: subprocess.Popen[bytes]
    cancellation: State[Any] | None = None
    kill_at: float | None = None

    def stop(self, gently: bool = False) -> None:
        """Ask it to end, once. `gently` only starts the grace period."""
        if self.kill_at is None:
            self.kill_at = time.monotonic() + GRACE_S
            if not gently:
                self.process.terminate()


class Runner:
    """Any method may fail with the API, and can then be called again."""

    def __init__(self, client: SyncPrefectClient, deployments: Collection[UUID], name: str) -> None:
        self._client = client
        self._deployments = deployments
        self._name = name
        self._children: dict[UUID, _Child] = {}
        self.dead = DeadRuns(client, name)

    def start(self, run: FlowRun) -> bool:
        """Run it, unless there is no room, another has taken it, or its deployment's slot is in use."""
        if run.id in self._children or len(self._children) >= MAX_RUNS:
            return False
        if self._client.set_flow_run_state(run.id, claim(self._name)).status != SetStateStatus.ACCEPT:
            return False
        try:
            self._children[run.id] = _Child(start_module("buslake.deployments.run_process", run.id))
        except OSError as error:
            self.close(run.id, run.state, f"Its process could not start: {error}")
            return False
        return True

    def look_after_runs(self) -> list[FlowRun]:
        """Pass on cancellations, and close the runs whose process is gone. Gives the runs that go on."""
        ended = {key for key, child in self._children.items() if child.process.poll() is not None}
        active = {run.id: run for run in active_runs(self._client, self._deployments)}
        for key, child in list(self._children.items()):
            state = active[key].state if key in active else state_of(self._client, key)
            if state and state.is_cancelling():
                child.cancellation = state
            if key in ended:
                self._close_ended(key, child, state)
                del self._children[key]
                active.pop(key, None)
            elif state is None or state.is_cancelling() or state.is_final():
                child.stop(gently=state is not None and (state.is_completed() or state.is_failed()))
        self._kill_overdue()
        for run in self.dead.among([run for run in active.values() if run.id not in self._children]):
            self.close(run.id, run.state, "The buslake serve that ran it was killed, or lost its machine.")
            del active[run.id]
        return list(active.values())

    def heartbeat(self) -> None:
        """Show the UI that the deployments are served, and any other `serve` that our runs are alive."""
        self._client.get_scheduled_flow_runs_for_deployments(list(self._deployments), limit=1)
        for key, child in self._children.items():
            self._client.update_flow_run(key, infrastructure_pid=f"{self._name}:{child.process.pid}")

    def cancel_all(self) -> None:
        for key, child in self._children.items():
            if child.kill_at is None and child.process.poll() is None:
                state: State[Any] = Cancelling(message=SERVE_STOPPED)
                with suppress(ObjectNotFound):
                    if self._client.set_flow_run_state(key, state).status == SetStateStatus.ACCEPT:
                        child.cancellation = state

    def end_processes(self) -> None:
        """Stop all the processes, and wait for them. This needs no API."""
        for child in self._children.values():
            child.stop()
        while any(child.process.poll() is None for child in self._children.values()):
            time.sleep(0.1)
            self._kill_overdue()

    def close(self, run_id: UUID, state: State[Any] | None, reason: str) -> None:
        """End a run that has no process, which frees its slot."""
        logger.warning("Closing flow run %s. %s", run_id, reason)
        ending: State[Any] = (
            Cancelled(message=state.message) if state and state.is_cancelling() else Crashed(message=reason)
        )
        which = {"flow_run_id": {"any_": [run_id]}, "state": {"type": {"any_": ["RUNNING"]}}}
        for task in self._client.read_task_runs(task_run_filter=TaskRunFilter.model_validate(which)):
            self._client.set_task_run_state(task.id, Crashed(message=reason), force=True)
        if self._client.set_flow_run_state(run_id, ending).status == SetStateStatus.ACCEPT:
            self._summarise(run_id, ending, reason)

    def _summarise(self, run_id: UUID, ending: State[Any], reason: str) -> None:
        """Leave the summary that the run could not. The lake is not read, as it may be what hung."""
        outcome = f"{ending.name}. {reason}"
        lines = [UNFINISHED_WORK]
        match self._client.read_flow_run(run_id).parameters:
            case {"settings": {"lake": str(lake)}}:
                lines.append(f"The lake is {lake!r}.")
        text = f"**{markdown.escape(outcome)}**\n\n{markdown.from_lines(lines)}"
        self._client.create_artifact(
            ArtifactCreate(
                type="markdown",
                key="unfinished-run",
                description=markdown.escape(outcome),
                data=text,
                flow_run_id=run_id,
            )
        )

    def _close_ended(self, key: UUID, child: _Child, state: State[Any] | None) -> None:
        if state and state.is_crashed():
            ending = state
            if child.cancellation:  # Prefect takes a signal outside the flow's function for a crash
                ending = Cancelled(message=child.cancellation.message)
                self._client.set_flow_run_state(key, ending, force=True)
            if state.message != TOLD_TO_STOP:  # the one crash that a flow reports itself
                self._summarise(key, ending, state.message or "")
        elif state and (state.is_pending() or state.is_running() or state.is_cancelling()):
            code = child.process.returncode
            how = f"was killed by signal {-code}" if code < 0 else f"ended with status {code}"
            self.close(key, state, f"Its process {how}.")

    def _kill_overdue(self) -> None:
        for child in self._children.values():
            if child.kill_at is not None and time.monotonic() > child.kill_at:
                child.process.kill()

    def has_process(self, run_id: UUID) -> bool:
        return run_id in self._children
