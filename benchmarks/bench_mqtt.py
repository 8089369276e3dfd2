"""Ingest against pandas, SQL against jq, and replay against elkless_replayer's method."""

import json
import shlex
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path

from benchmarks import real_trials
from benchmarks.harness import BUSLAKE, Result, Timing, timed
from buslake.demo.trial import write_trial
from tests.mqtt.brokers import Mosquitto, Subscriber

BASELINE = [sys.executable, "-m", "benchmarks.mqtt_baselines"]
TRIALS, TRIAL_MB = 6, 90  # of each form
JOINED_TRIALS = 3
REPLAY_MESSAGES = 100_000
PACED_SECONDS = 10
USUAL_FORM, TOPIC = "2022 agents", "agent/dialog"


def run(folder: Path) -> Iterator[Result]:
    lines = {
        form: sum(
            real_trials.grow(folder / "trials" / form, excerpts, TRIAL_MB, seed)
            for seed in range(number * TRIALS, (number + 1) * TRIALS)
        )
        for number, (form, excerpts) in enumerate(real_trials.EXCERPTS.items())
    }
    yield from small_trial(folder)
    yield from ingest(folder, lines)
    yield from large_file(folder)
    yield from many_topics(folder)
    yield from recipes(folder / "trials", folder / "lake")
    with Mosquitto(folder / "broker") as broker:
        yield from replay(folder, broker.port)
    # By default Mosquitto holds a subscriber's packets back for up to 40 ms, which would hide our timing.
    with Mosquitto(folder / "broker", set_tcp_nodelay="true") as broker:
        yield from real_time(folder, broker.port)


def read_into_cache(folder: Path) -> None:
    """So that neither side of a comparison waits for the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        path.read_bytes()


def timed_ingest(trials: Path, lake: Path) -> Timing:
    """The kernels are kept beside the lakes, so the suite's first ingest compiles them."""
    read_into_cache(trials)
    return timed(
        *BUSLAKE, "ingest", trials, lake, "--json", env={"NUMBA_CACHE_DIR": str(lake.parent / "numba")}
    )


def timed_baseline(method: str, trials: Path, lines: int) -> Timing:
    read_into_cache(trials)
    with tempfile.TemporaryDirectory() as written:
        theirs = timed(*BASELINE, method, trials, written)
    assert int(theirs.output) == lines
    return theirs


def compared(name: str, trials: Path, ours: Timing, their_seconds: float, target: float = 0) -> Result:
    megabytes = sum(path.stat().st_size for path in trials.rglob("*.metadata")) / 1e6
    detail = (
        f"{megabytes:.0f} MB in {ours.seconds:.1f} s ({ours.cpu_seconds:.1f} s CPU, {ours.peak_mb:.0f} MB) "
        f"against {their_seconds:.1f} s"
    )
    goal = "at least" if target else None
    return Result(f"mqtt: {name}", their_seconds / ours.seconds, "x", goal, target, detail)


def small_trial(folder: Path) -> Iterator[Result]:
    """The median trial of 2020 had 9,000 lines."""
    small = folder / "small"
    lines = real_trials.grow(small, [*chain(*real_trials.EXCERPTS.values())], 7, seed=1)
    cold, ours = timed_ingest(small, folder / "cold"), timed_ingest(small, folder / "warm")
    yield Result("mqtt: compile time of the first ingest", cold.seconds - ours.seconds, "s")
    theirs = timed_baseline("normalize", small, lines)
    yield compared("ingest of one small trial against pandas", small, ours, theirs.seconds)


def ingest(folder: Path, lines: dict[str, int]) -> Iterator[Result]:
    trials = folder / "trials"
    for form, count in lines.items():
        ours = timed_ingest(trials / form, folder / form)
        theirs = timed_baseline("normalize", trials / form, count)
        yield compared(f"ingest of {form} against pandas", trials / form, ours, theirs.seconds)
        if form == USUAL_FORM:
            theirs = timed_baseline("read_json", trials / form, count)
            yield compared("the same against DuckDB's bare read_json", trials / form, ours, theirs.seconds)
    ours = timed_ingest(trials, folder / "lake")
    assert json.loads(ours.output)["messages"] == sum(lines.values())
    theirs = timed_baseline("normalize", trials, sum(lines.values()))
    yield compared("ingest of all three forms against pandas", trials, ours, theirs.seconds, 6)
    yield Result("mqtt: memory of that ingest", ours.peak_mb, "MB", "under", 1000)
    yield Result("mqtt: ingest that finds nothing new", timed_ingest(trials, folder / "lake").seconds, "s")


def large_file(folder: Path) -> Iterator[Result]:
    """There is no baseline, since pandas would have one core and need gigabytes."""
    (folder / "large").mkdir()
    with (folder / "large" / "all.metadata").open("wb") as large:
        for path in sorted((folder / "trials" / USUAL_FORM).iterdir())[:JOINED_TRIALS]:
            large.write(path.read_bytes())
    ours = timed_ingest(folder / "large", folder / "large-lake")
    detail = f"{JOINED_TRIALS * TRIAL_MB} MB in {ours.seconds:.1f} s ({ours.peak_mb:.0f} MB)"
    yield Result("mqtt: cores at work on one large file", ours.cpu_seconds / ours.seconds, "", detail=detail)


def many_topics(folder: Path) -> Iterator[Result]:
    """Generated, since the excerpts have few topics. So many columns slow pandas down more than they do us."""
    trials, messages = folder / "wide", 100_000
    for seed in (1, 2):
        write_trial(trials, messages, seed, agents=73)  # with the testbed's own seven, 80 topics
    ours = timed_ingest(trials, folder / "wide-lake")
    theirs = timed_baseline("normalize", trials, 2 * (messages + 1))
    yield compared("ingest of 80 generated topics against pandas", trials, ours, theirs.seconds)


def recipes(trials: Path, lake: Path) -> Iterator[Result]:
    """Each documented jq pipeline, with a file to each core. Both sides must find as many messages."""
    ours_file = lake.with_name("buslake.out")
    select, where = f"""'select(.topic=="{TOPIC}")' "$0\"""", f"topic = '{TOPIC}'"

    def query(columns: str, order: str = "") -> list[object]:
        return ["sql", lake, f"SELECT {columns} FROM mqtt.messages WHERE {where} {order}", "--format", "csv"]

    @cache
    def jq(pipeline: str) -> tuple[Timing, int]:
        read_into_cache(trials)
        script = shlex.quote(f'{pipeline} > "$0.out"')
        each = f'xargs -0 -n 1 -P "$(nproc)" bash -o pipefail -c {script}'
        theirs = timed("bash", "-c", f'find "$0" -name "*.metadata" -print0 | {each}', trials)
        return theirs, sum(path.read_bytes().count(b"\n") for path in trials.rglob("*.out"))

    for name, pipeline, command, target in (
        ("count", f"jq -c {select}", query("count(*)"), 25),  # `wc -l` would add next to nothing
        ("filter to a file", f"jq -c {select}", ["export", lake, "--where", where], 0),
        (
            "select a field",
            f"jq {select} | jq .header.timestamp",
            query("header_timestamp", "ORDER BY file, line"),
            25,
        ),
    ):
        theirs, expected = jq(pipeline)
        read_into_cache(lake)
        ours = timed(*BUSLAKE, *command, "-o", ours_file)
        found = ours_file.read_bytes()
        found = found.partition(b"\n")[2] if command[0] == "sql" else found
        assert expected == (int(found) if name == "count" else found.count(b"\n"))
        detail = f"{ours.seconds:.2f} s against {theirs.seconds:.1f} s"
        goal = "at least" if target else None
        yield Result(f"mqtt: {name} against jq", theirs.seconds / ours.seconds, "x", goal, target, detail)


def replay(folder: Path, port: int) -> Iterator[Result]:
    trial = write_trial(folder / "replayed", REPLAY_MESSAGES)
    command = [*BUSLAKE, "replay", "-m", "127.0.0.1", "-p", port, "--json"]
    for qos, target in ((2, 3), (1, 3), (0, 2)):
        theirs = timed(*BASELINE, "one_at_a_time", trial, port, qos)
        ours = timed(*command, trial, "--qos", qos)
        assert json.loads(ours.output)["published"] == int(theirs.output) == REPLAY_MESSAGES
        detail = (
            f"{ours.seconds:.1f} s and {ours.peak_mb:.0f} MB "
            f"against {theirs.seconds:.1f} s and {theirs.peak_mb:.0f} MB"
        )
        ratio = theirs.seconds / ours.seconds
        yield Result(
            f"mqtt: replay at QoS {qos} against one at a time", ratio, "x", "at least", target, detail
        )

    for flags in ([], ["--sort"]):
        peak_mb = timed(*command, folder / "large" / "all.metadata", "--qos", 0, *flags).peak_mb
        name = " ".join([f"mqtt: memory to replay {JOINED_TRIALS * TRIAL_MB} MB", *flags])
        yield Result(name, peak_mb, "MB", "under", 150)


def real_time(folder: Path, port: int) -> Iterator[Result]:
    """Timed where it matters, at a subscriber."""
    count = 100 * PACED_SECONDS + 1
    trial = write_trial(folder / "paced", count, rate=100)
    with Subscriber(port, qos=0) as subscriber:
        timed(*BUSLAKE, "replay", trial, "-m", "127.0.0.1", "-p", port, "--real_time")
        arrivals = [message.timestamp for message in subscriber.wait_for(count)]
    off_ms = [abs(arrival - arrivals[0] - number / 100) * 1000 for number, arrival in enumerate(arrivals)]
    detail = f"99% of the messages within {sorted(off_ms)[99 * PACED_SECONDS]:.1f} ms"
    yield Result(
        f"mqtt: real-time replay, off schedule after {PACED_SECONDS} s", off_ms[-1], "ms", "under", 20, detail
    )
