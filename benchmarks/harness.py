"""Timing whole commands, and the rows of the final report."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import Literal

BUSLAKE = [sys.executable, "-m", "buslake"]
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PREFECT_API_URL": "",
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """Resident memory of the largest process."""
    output: str


@dataclass(frozen=True)
class Result:
    name: str
    value: float
    unit: str
    goal: Literal["at least", "under"] | None = None
    target: float = 0
    detail: str = ""

    @property
    def missed(self) -> bool:
        return self.goal is not None and (self.value >= self.target) != (self.goal == "at least")

    def __str__(self) -> str:
        verdict = f"{self.goal} {self.target:g}: {'MISSED' if self.missed else 'met'}" if self.goal else ""
        return f"{self.name:<58}{self.value:>9.2f} {self.unit:<7}{verdict:<24}{self.detail}"


def timed(*command: object, env: dict[str, str] | None = None) -> Timing:
    """Run a command to its end. It must succeed."""
    os.sync()  # so that it does not pay for what the command before it wrote
    with tempfile.NamedTemporaryFile("r") as usage:
        # GNU time forks from a small process; a child of ours would inherit our own peak memory.
        wrapped = ["time", "--format", "%U %S %M", "--output", usage.name, *map(str, command)]
        started = time.perf_counter()
        process = subprocess.run(
            wrapped, capture_output=True, text=True, env=os.environ | ENVIRONMENT | (env or {})
        )
        seconds = time.perf_counter() - started
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{process.stdout[-2000:]}{process.stderr[-2000:]}")
        user, system, peak_kb = map(float, usage.read().split())
    return Timing(seconds, user + system, peak_kb / 1024, process.stdout)
