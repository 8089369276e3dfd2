"""The loop of `buslake serve`."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import ObjectNotFound
from prefect.logging import get_logger
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, get_current_settings, temporary_settings

from buslake.deployments.catalog import DeploymentPlan, ServeSettings
from buslake.deployments.history import delete_some_history
from buslake.deployments.live_capture import LiveCapture
from buslake.deployments.ownership import HEARTBEAT_S, service_name
from buslake.deployments.processes import on_stop_signals
from buslake.deployments.registration import catch_up, register
from buslake.deployments.runner import Runner
from buslake.deployments.runs import active_runs, due_runs
from buslake.errors import BuslakeError

_POLL_S = 1
_API_ERRORS = (httpx.HTTPError, ObjectNotFound)

logger = get_logger("runner")


def serve(
    plans: Sequence[DeploymentPlan], settings: ServeSettings, own_server: subprocess.Popen[bytes] | None
) -> None:
    """Serve until a signal, which cancels the runs."""
    prefect = get_current_settings()
    with service_name(prefect.home / "buslake") as name, get_client(sync_client=True) as client:
        try:
            service = _Service(client, {register(client, plan): plan for plan in plans}, settings, name)
            service.recover(is_server_new=own_server is not None)
        except _API_ERRORS as error:
            raise BuslakeError(f"the Prefect API at {prefect.api.url} failed: {error!r}") from None
        lake = plans[0].parameters["lake"]
        print(
            f"Serving {len(plans)} deployments. The UI is at {prefect.ui_url}",
            f"The lake is at {lake if '://' in lake else os.path.abspath(lake)}",
            sep="\n",
            file=sys.stderr,
            flush=True,
        )
        with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 1}):  # the loop tries again by itself
            service.run(own_server)


class _Service:
    def __init__(
        self,
        client: SyncPrefectClient,
        plans: Mapping[UUID, DeploymentPlan],
        settings: ServeSettings,
        name: str,
    ) -> None:
        self._client = client
        self._plans = plans
        self._kept_for = timedelta(days=settings.keep_runs_days)
        self._runner = Runner(client, plans, name)
        live = next((key for key, plan in plans.items() if plan.kept_running), None)
        self._live = LiveCapture(client, live, settings.restart_capture_after_s) if live else None
        self._heartbeat_at = 0.0
        self._deletion_at = 0.0 if self._kept_for else math.inf

    def recover(self, is_server_new: bool) -> None:
        """Close the runs that the last start left behind, and make up for the time since."""
        if is_server_new:  # version 0.1 did not sign its runs, and ended with its server
            for run in active_runs(self._client, self._plans):
                if not run.work_queue_id and not self._runner.dead.owner(run):
                    self._runner.close(run.id, run.state, "It was left behind when the server last stopped.")
        self._runner.look_after_runs()
        catch_up(self._client, self._plans)

    def run(self, own_server: subprocess.Popen[bytes] | None) -> None:
        signals: list[bool] = []
        on_stop_signals(lambda: signals.append(True))
        is_api_down = False
        try:
            while not signals:
                if own_server and own_server.poll() is not None:
                    raise BuslakeError(f"the Prefect server ended with status {own_server.returncode}")
                try:
                    self._take_turn()
                    is_api_down = False
                except _API_ERRORS as error:
                    if not is_api_down:
                        logger.warning("The Prefect API failed, and is tried until it answers: %r", error)
                    is_api_down = True
                    self._runner.dead.forget_silences()
                time.sleep(_POLL_S)
        finally:
            logger.info("Stopping.")
            with suppress(*_API_ERRORS):
                self._runner.cancel_all()
            self._runner.end_processes()
            with suppress(*_API_ERRORS):  # then the next start closes them
                self._runner.look_after_runs()

    def _take_turn(self) -> None:
        due = due_runs(self._client, self._plans)
        active = self._runner.look_after_runs()
        if self._live:
            self._live.keep_running([*active, *due], self._runner.has_process)
        for run in due:
            if (not self._live or self._live.admits(run, active)) and self._runner.start(run):
                active.append(run)
        if (now := time.monotonic()) >= self._heartbeat_at:
            self._runner.heartbeat()
            self._heartbeat_at = now + HEARTBEAT_S
        if now >= self._deletion_at:
            self._deletion_at = now + 3600
            if delete_some_history(self._client, self._plans, datetime.now(UTC) - self._kept_for):
                self._deletion_at = now + 5
