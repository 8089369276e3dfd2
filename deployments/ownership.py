"""Which `serve` has taken a flow run, and whether that one is dead."""

import fcntl
import itertools
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun, State
from prefect.states import Pending

HEARTBEAT_S = 20
SILENCE_S = 180
_TAKEN_BY = "Taken by buslake serve "


@contextmanager
def service_name(folder: Path) -> Iterator[str]:
    """Give a name that no living process has, and that the next start on this machine gets again.

    Each name is kept in a file, which is locked while the name is in use.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        with open(folder / f"serve-{number}", "a+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            if not file.tell():
                print(secrets.token_hex(4), end="", file=file, flush=True)
            file.seek(0)
            yield f"{file.read()} on {socket.gethostname()}"
            return


def claim(name: str) -> State[Any]:
    """The state that takes a run. It names the taker, so no run is ever ours without saying so."""
    return Pending(message=_TAKEN_BY + name)


class DeadRuns:
    """Finds the runs that nobody is running. A worker's runs are left to the worker."""

    def __init__(self, client: SyncPrefectClient, name: str) -> None:
        self._client = client
        self._name = name
        self._heard: dict[UUID, tuple[datetime | None, float, str | None]] = {}

    def among(self, runs: Sequence[FlowRun]) -> list[FlowRun]:
        """Of the active runs that have no process here: those under our name, and those of a silent `serve`."""
        now = time.monotonic()
        heard, dead = {}, []
        for run in runs:
            known = self._heard.get(run.id)
            if known is None or known[0] != run.updated:
                known = (run.updated, now, self.owner(run))
            _, since, owner = heard[run.id] = known
            if owner == self._name or (owner and now - since > SILENCE_S):
                dead.append(run)
        self._heard = heard
        return dead

    def owner(self, run: FlowRun) -> str | None:
        claims = [state for state in self._client.read_flow_run_states(run.id) if state.is_pending()]
        message = (claims and max(claims, key=lambda state: state.timestamp).message) or ""
        return message.removeprefix(_TAKEN_BY) if message.startswith(_TAKEN_BY) else None

    def forget_silences(self) -> None:
        """Silence proves nothing about a time when the API could not be reached."""
        self._heard = {}
