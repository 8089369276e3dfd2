"""Capture from Apache Kafka beside a plain consumer, and export beside capture.

Whole commands are timed, start-up included. The broker runs on the same machine, and holds every message before a
command starts.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import h5py

from benchmarks import neutron_endurance
from benchmarks.harness import BUSLAKE, ENVIRONMENT, Result, Timing, timed
from benchmarks.neutron_data import ORIGIN, RUN, START_MS, event_messages, fill, send
from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_run import structure
from tests.neutron.broker import Broker

EVENTS = 120_000_000
LOGS = 2_000_000
SIDE = 1000
EXPORTED_SIDE = 351 if RUN.exists() else SIDE
EVENTS_PER_MESSAGE = {"100 kB": 12_400, "6 kB": 790}


def run(folder: Path) -> Iterator[Result]:
    with Broker(folder / "kafka") as broker:
        for size, per_message in EVENTS_PER_MESSAGE.items():
            yield from _against_baseline(broker, folder, size, per_message)
        yield from _five_times_as_long(broker, folder)
        yield from _logs_and_geometry(broker, folder)
        yield from neutron_endurance.run(broker, folder)


def _against_baseline(broker: Broker, folder: Path, size: str, per_message: int) -> Iterator[Result]:
    name = f"E{per_message}"
    count = (
        fill(broker, name, "events", islice(event_messages(per_message), EVENTS // per_message)) * per_message
    )
    baseline = [sys.executable, "-m", "benchmarks.neutron_baseline", broker.address, f"{name}_events"]
    plain_folder = folder / "plain"
    plain_folder.mkdir(exist_ok=True)
    theirs, ours = [], []
    for _ in range(2):  # in turns, since the first reader also warms the broker up
        theirs.append(timed(*baseline, plain_folder))
        ours.append(_capture(broker, folder, name, events=count))
    plain, capture = (min(timings, key=lambda timing: timing.seconds) for timings in (theirs, ours))
    assert int(plain.output) == count
    rates = (
        f"{count / capture.seconds / 1e6:.1f} against {count / plain.seconds / 1e6:.1f} M events/s, {ORIGIN}"
    )
    speed = plain.seconds / capture.seconds
    yield Result(f"capture, {size} messages, against a consumer per core", speed, "x", "at least", 1.5, rates)
    yield _rate(f"capture, {size} messages", count, capture)
    stored = sum(path.stat().st_size for path in (folder / "lake").rglob("*.parquet"))
    detail = f"plain: {sum(path.stat().st_size for path in plain_folder.iterdir()) / count:.2f}"
    yield Result(
        f"  stored size; peak memory {capture.peak_mb:.0f} MB", stored / count, "B/event", detail=detail
    )
    _start_run_with_geometry(broker, folder, name)
    export = min((_export(folder, count - per_message) for _ in range(2)), key=lambda timing: timing.seconds)
    detail = (
        f"{count / export.seconds / 1e6:.1f} M events/s; {export.cpu_seconds:.1f} against "
        f"{capture.cpu_seconds:.1f} CPU seconds"
    )
    speed = capture.seconds / export.seconds
    yield Result(f"export as NeXus, {size} messages, against capture", speed, "x", "at least", 1, detail)
    broker.delete(f"{name}_events")


def _five_times_as_long(broker: Broker, folder: Path) -> Iterator[Result]:
    per_message = EVENTS_PER_MESSAGE["100 kB"]
    messages = event_messages(per_message)
    count = fill(broker, "LONG", "events", islice(messages, 5 * EVENTS // per_message)) * per_message
    capture = _capture(broker, folder, "LONG", events=count)
    yield Result("capture, peak memory at five times the length", capture.peak_mb, "MB", "under", 1000)
    yield _rate("capture, five times the length", count, capture)
    yield from _export_of_a_billion(broker, folder, messages, count, capture)
    with subprocess.Popen(
        command(broker, folder, "LONG"),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | ENVIRONMENT,
    ) as process:
        for _ in range(2):
            process.stderr.readline()
        began = time.perf_counter()
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    yield Result("capture, from SIGTERM at full speed to exit", time.perf_counter() - began, "s", "under", 3)
    broker.delete("LONG_events")


def _export_of_a_billion(
    broker: Broker, folder: Path, messages: Iterator[bytes], held: int, capture: Timing
) -> Iterator[Result]:
    """Go on with the long stream, of which a capture has just stored some events."""
    per_message = EVENTS_PER_MESSAGE["100 kB"]
    more = send(broker, "LONG_events", islice(messages, (10**9 - held) // per_message + 2))
    _start_run_with_geometry(broker, folder, "LONG")
    count = held + (more - 1) * per_message
    export = _export(folder, count)
    yield Result("export as NeXus, peak memory for a billion events", export.peak_mb, "MB", "under", 1000)
    speeds = count / export.seconds, held / capture.seconds
    detail = (
        f"{speeds[0] / 1e6:.1f} against {speeds[1] / 1e6:.1f} M events/s; {export.cpu_seconds / count * 1e9:.1f} "
        f"against {capture.cpu_seconds / held * 1e9:.1f} CPU seconds per billion"
    )
    yield Result(
        "export of a billion events, against capture", speeds[0] / speeds[1], "x", "at least", 1, detail
    )


def _start_run_with_geometry(broker: Broker, folder: Path, instrument: str) -> None:
    """Start run 2 just after the first pulse, with a pixel for every id, and bring the lake up to date."""
    send(broker, f"{instrument}_runInfo", [wire.pl72("2", START_MS + 1, structure=structure(EXPORTED_SIDE))])
    timed(*_resuming(broker, folder, instrument))


def _export(folder: Path, events: int) -> Timing:
    """The file is synced, as a capture's are."""
    path = folder / "run.nxs"
    timing = timed(*BUSLAKE, "export", folder / "lake", "--run", "2", "-o", path)
    with h5py.File(path) as file:
        assert len(file["entry/detector_events/event_id"]) == events
    path.unlink()
    return timing


def _logs_and_geometry(broker: Broker, folder: Path) -> Iterator[Result]:
    distinct = (wire.f144(f"pv{n % 2000}", START_MS * 10**6 + n * 10**5, n / 7) for n in range(LOGS // 10))
    logs = islice(cycle(distinct), LOGS)
    capture = _capture(broker, folder, "LOGS", logs=fill(broker, "LOGS", "sampleEnv", logs))
    yield Result("capture, f144 logs of 2,000 sources", LOGS / capture.seconds / 1e3, "k/s")
    fill(broker, "PIXELS", "runInfo", [wire.pl72("2", START_MS + 1, structure=structure(SIDE))])
    capture = _capture(broker, folder, "PIXELS", notices=["run 1: no geometry, and no idf_folder is set"])
    yield Result(
        "capture, a run start with a million pixels", capture.seconds, "s", detail=f"{capture.peak_mb:.0f} MB"
    )


def command(broker: Broker, folder: Path, instrument: str) -> list[str]:
    """A capture of all that the broker holds, into a new lake."""
    shutil.rmtree(folder / "lake", ignore_errors=True)
    return _resuming(broker, folder, instrument)


def _resuming(broker: Broker, folder: Path, instrument: str) -> list[str]:
    flags = [
        "--instrument",
        instrument,
        "--address",
        broker.address,
        "--from",
        "earliest",
        "--until-caught-up",
    ]
    return [*BUSLAKE, "capture", str(folder / "lake"), *flags, "--json"]


def _capture(broker: Broker, folder: Path, instrument: str, **expected: object) -> Timing:
    timing = timed(*command(broker, folder, instrument))
    summary = json.loads(timing.output)
    assert {key: summary[key] for key in expected} == expected, summary
    return timing


def _rate(name: str, count: int, timing: Timing) -> Result:
    detail = (
        f"Mantid publishes 10; {count / 1e6:.0f} M events, {timing.cpu_seconds / timing.seconds:.2f} cores"
    )
    return Result(name, count / timing.seconds / 1e6, "M ev/s", "at least", 40, detail)
