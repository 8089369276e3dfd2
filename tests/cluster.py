"""A backlog on a real Dask cluster, whose workers are processes of their own."""

import json
import signal
import subprocess
import sys
import time

from distributed import Client

from buslake.lake.lake import Lake
from buslake.lake.log.keys import STAGING
from tests import servers
from tests.support import free_port, wait_until

_DASK = (sys.executable, "-m", "dask")
_ON_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


def backlog_with_a_killed_worker(folder, lake, prefect_api, work, after_commits):
    """Kill one of two workers when it has staged files that are not yet in place. Returns the job's summary."""
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    (config := work / "dask.toml").write_text(f'dask = "{address}"')
    worker = (*_DASK, "worker", address, "--nthreads", 2, "--no-nanny", *_ON_LOOPBACK)
    command = (sys.executable, "-m", "buslake", "backlog", folder, lake, "--config", config, "--json")
    quiet, watched = {"stderr": subprocess.DEVNULL}, Lake(lake)
    with (
        servers.running(*_DASK, "scheduler", "--port", port, *_ON_LOOPBACK, port=port, **quiet),
        servers.running(*worker, **quiet) as victim,
        servers.running(*worker, **quiet),
        Client(address, set_as_default=False) as client,
    ):
        client.wait_for_workers(2)
        with servers.running(*command, env={"PREFECT_API_URL": prefect_api}, stdout=subprocess.PIPE) as job:
            wait_until(lambda: watched.log.head().number > after_commits or job.poll() is not None, 120)
            while not _stopped_in_mid_batch(victim, watched.store):
                assert job.poll() is None, "the job ended before a worker could be killed"
            victim.kill()
            summary = json.loads(job.communicate(timeout=200)[0])
    assert job.returncode == 0
    return summary


def _stopped_in_mid_batch(victim, store):
    """Pause a worker, and leave it so if some staged file then stays where it is."""

    def staged():
        return {entry.key for entry in store.walk(STAGING) if entry.key.endswith(".staged")}

    if not (before := staged()):
        return False
    victim.send_signal(signal.SIGSTOP)
    for _ in range(20):
        time.sleep(0.02)
        if not (before := before & staged()):
            victim.send_signal(signal.SIGCONT)
            return False
    return True
