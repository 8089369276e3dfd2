"""The large backlog as a served flow run, and on an object store that answers late."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import psutil

from benchmarks import can_data
from benchmarks.bench_can import backlog
from benchmarks.harness import BUSLAKE, ENVIRONMENT, Result, timed
from buslake.storage import open_store
from tests import servers
from tests.support import free_port, wait_until


def _served(work: Path, folder: Path) -> float:
    """Seconds from asking for a run until it is Completed: the median of three."""
    port, config = free_port(), work / "served.toml"
    config.write_text(f'lake = "{work}/unused"\n[serve]\nport = {port}\n')
    env = ENVIRONMENT | {"PREFECT_HOME": str(work / "prefect"), "PREFECT_LOGGING_LEVEL": "WARNING"}
    with (
        servers.running(*BUSLAKE, "serve", config, port=port, env=env),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60) as api,
    ):
        found = wait_until(lambda: api.get("/deployments/name/backlog-to-parquet/backlog").json().get("id"))
        time.sleep(10)  # the server goes on starting for a while
        seconds = []
        for number in range(3):
            started, settings = (
                time.perf_counter(),
                {"input": str(folder), "lake": str(work / f"served-{number}")},
            )
            run = api.post(
                f"/deployments/{found}/create_flow_run", json={"parameters": {"settings": settings}}
            ).json()
            while run["state_type"] != "COMPLETED":
                if run["state_type"] in ("FAILED", "CRASHED"):
                    raise RuntimeError(run["state"]["message"])
                time.sleep(0.25)
                run = api.get(f"/flow_runs/{run['id']}").json()
            seconds.append(time.perf_counter() - started)
            time.sleep(3)
    return sorted(seconds)[1]


def run(work: Path) -> Iterator[Result]:
    folder = can_data.write_backlog(work / "input", can_data.truck(), 265, megabytes=2100)
    direct, served = backlog(folder).seconds, _served(work, folder)
    yield Result(
        "served backlog: extra time",
        served - direct,
        "s",
        "under",
        10,
        f"{served:.1f} s against {direct:.1f} s",
    )

    with servers.minio(work / "minio") as port:
        os.environ.update(servers.credentials(port))
        source, bucket = open_store(str(folder)), open_store(f"s3://{servers.BUCKET}/input")
        for entry in source.walk():
            bucket.write(entry.key, source.read(entry.key))
        for delay in (0, 50):
            with servers.proxy(port, delay / 1000) as late:
                os.sync()
                psutil.cpu_percent()
                timing = timed(
                    *BUSLAKE,
                    "backlog",
                    bucket.root,
                    f"s3://{servers.BUCKET}/lake-{delay}",
                    env=servers.credentials(late),
                )
                busy = psutil.cpu_percent()
            detail = f"{timing.seconds:.1f} s, {timing.peak_mb:.0f} MB; MinIO and the proxy share the cores"
            yield Result(
                f"backlog on S3, {delay} ms a request: cores busy",
                busy,
                "%",
                "at least" if delay else None,
                80,
                detail,
            )
