"""`buslake serve` as a user runs it, and what its API says."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support import sql, wait_until

ACTIVE = ("PENDING", "RUNNING", "CANCELLING")


class Api(httpx.Client):
    def __init__(self, url):
        super().__init__(
            base_url=url, timeout=60, event_hooks={"response": [httpx.Response.raise_for_status]}
        )

    def runs(self, deployment, *states):
        which = {
            "deployments": {"name": {"any_": [deployment]}},
            "flow_runs": {"state": {"type": {"any_": list(states)}}},
        }
        return self.post("/flow_runs/filter", json=which).json()

    def run(self, run):
        return self.get(f"/flow_runs/{run['id']}").json()

    def states(self, run):
        found = self.get("/flow_run_states/", params={"flow_run_id": run["id"]}).json()
        return [state["type"] for state in sorted(found, key=lambda state: state["timestamp"])]

    def outcomes(self, run):
        """What the cards of its summaries say."""
        which = {"artifacts": {"flow_run_id": {"any_": [run["id"]]}, "type": {"any_": ["markdown"]}}}
        return [found["description"] for found in self.post("/artifacts/filter", json=which).json()]

    def deployments(self):
        return {found["name"]: found for found in self.post("/deployments/filter").json()}

    def start(self, deployment, **body):
        return self.post(
            f"/deployments/{self.deployments()[deployment]['id']}/create_flow_run", json=body
        ).json()

    def cancel(self, run):
        self.post(f"/flow_runs/{run['id']}/set_state", json={"state": {"type": "CANCELLING"}})

    def pause(self, deployment):
        self.post(f"/deployments/{self.deployments()[deployment]['id']}/pause_deployment")


def soon(condition, seconds=120, every_s=0.5):
    """As `wait_until`, at a pace that leaves the server some time."""

    def check():
        if not (result := condition()):
            time.sleep(every_s)
        return result

    return wait_until(check, seconds)


@contextmanager
def serving(folder, *arguments):
    """Gives the process once it has said that it serves. Its `reader` copies its output to `serve.log`."""
    log = folder / "serve.log"
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", "buslake", "serve", *map(str, arguments)],
            cwd=folder,
            env=os.environ | {"PREFECT_HOME": str(folder / "home")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        with process.stdout:
            process.reader = subprocess.Popen("cat", stdin=process.stdout, stdout=output)
    try:
        wait_until(lambda: "The lake is at" in log.read_text() or process.poll() is not None, 240)
        assert process.poll() is None, log.read_text()
        yield process
    finally:
        with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
            process.terminate()
            process.wait(60)
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.reader.kill()
        process.reader.wait()
        print(log.read_text())


def process_of(service, run):
    (found,) = (child for child in service.children() if run["id"] in child.cmdline())
    return found


def wait_for_new_events(lake):
    since, newest = time.time(), "select epoch_ns(max(pulse_time)) / 1e9 from neutron.events"
    soon(lambda: any(Path(lake).glob("neutron/**/*.parquet")) and (sql(lake, newest)[0][0] or 0) > since)
