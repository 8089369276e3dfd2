"""A backlog as a served flow run, and on an object store that answers late."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx

from benchmarks import can_data, real_logs
from benchmarks.bench_can import backlog
from benchmarks.harness import BUSLAKE, ENVIRONMENT, Result, Timing, timed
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
    folder = real_logs.grow(work / "input", real_logs.J1939, 1100)
    direct, served = backlog(folder, is_all_known=False).seconds, _served(work, folder)
    yield Result(
        "served backlog: extra time",
        served - direct,
        "s",
        "under",
        10,
        f"{served:.1f} s against {direct:.1f} s",
    )

    generated = can_data.write_backlog(work / "generated", can_data.truck(), 265, megabytes=1500)
    with servers.minio(work / "minio") as port:
        os.environ.update(servers.credentials(port))
        for logs in (folder, generated):
            source, bucket = open_store(str(logs)), open_store(f"s3://{servers.BUCKET}/{logs.name}")
            for entry in source.walk():
                bucket.write(entry.key, source.read(entry.key))
        whole = _on_s3(generated, "lake", port)
        detail = f"1,500 MB in {whole.seconds:.1f} s"
        yield Result(
            "backlog on S3, generated: memory with two workers", whole.peak_mb, "MB", "under", 1000, detail
        )
        yield _against_asammdf_on_s3("backlog on S3, real J1939", folder, port)
        with servers.proxy(port, 0.05) as late:
            yield _against_asammdf_on_s3("backlog on S3, real J1939, 50 ms a request", folder, late)


def _on_s3(logs: Path, lake: str, port: int) -> Timing:
    urls = (f"s3://{servers.BUCKET}/{name}" for name in (logs.name, lake))
    return timed(*BUSLAKE, "backlog", *urls, "--workers", 2, env=servers.credentials(port))


def _against_asammdf_on_s3(name: str, logs: Path, port: int) -> Result:
    ours = _on_s3(logs, f"lake-{port}", port)
    baseline = (
        Path(__file__).with_name("can_baseline.py"),
        logs,
        f"out-{port}",
        f"{servers.BUCKET}/{logs.name}",
    )
    theirs = timed(sys.executable, *baseline, env=servers.credentials(port))
    if not int(theirs.output):
        raise RuntimeError(f"asammdf decoded nothing of {logs}")
    detail = f"{ours.seconds:.1f} s against {theirs.seconds:.1f} s, in {ours.peak_mb:.0f} MB"
    return Result(name, theirs.seconds / ours.seconds, "x", "at least", 2, detail)
