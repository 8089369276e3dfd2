"""Ingest against pandas, SQL against jq, and replay against elkless_replayer's method."""

import json
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import BUSLAKE, Result, timed
from buslake.demo.trial import write_trial
from tests.mqtt.brokers import Mosquitto, Subscriber

BASELINE = [sys.executable, "-m", "benchmarks.mqtt_baselines"]
TRIALS, TRIAL_MESSAGES = 10, 134_500  # 100 MB each
REPLAY_MESSAGES = 100_000
TOPIC = "observations/state"


def run(folder: Path) -> Iterator[Result]:
    for seed in range(1, TRIALS + 1):
        write_trial(folder / "trials", TRIAL_MESSAGES, seed)
    yield from ingest(folder)
    yield from many_topics(folder)
    yield from recipes(folder)
    with Mosquitto(folder / "broker") as broker:
        yield from replay(folder, broker.port)
    # By default Mosquitto holds a subscriber's packets back for up to 40 ms, which would hide our timing.
    with Mosquitto(folder / "broker", set_tcp_nodelay="true") as broker:
        yield from real_time(folder, broker.port)


def read_into_cache(folder: Path) -> None:
    """So that neither side of a comparison waits for the disk."""
    for path in filter(Path.is_file, folder.rglob("*")):
        path.read_bytes()


def ingest(folder: Path) -> Iterator[Result]:
    trials, small = folder / "trials", write_trial(folder / "small", 100)
    megabytes = sum(path.stat().st_size for path in trials.iterdir()) / 1e6
    cold = timed(*BUSLAKE, "ingest", small, folder / "cold", env={"NUMBA_CACHE_DIR": str(folder / "numba")})
    timed(*BUSLAKE, "ingest", small, folder / "compiled")
    warm = timed(*BUSLAKE, "ingest", small, folder / "warm")
    yield Result("mqtt: compile time of the first ingest", cold.seconds - warm.seconds, "s")

    read_into_cache(trials)
    ours = timed(*BUSLAKE, "ingest", trials, folder / "lake", "--json")
    assert json.loads(ours.output)["messages"] == TRIALS * TRIAL_MESSAGES
    for method, name, target in (("normalize", "pandas", 6), ("read_json", "DuckDB's bare read_json", 0)):
        (folder / method).mkdir()
        read_into_cache(trials)
        theirs = timed(*BASELINE, method, trials, folder / method)
        assert int(theirs.output) == TRIALS * (TRIAL_MESSAGES + 1)
        shutil.rmtree(folder / method)
        detail = (
            f"{megabytes:.0f} MB in {ours.seconds:.1f} s ({ours.cpu_seconds:.1f} s CPU, {ours.peak_mb:.0f} MB) "
            f"against {theirs.seconds:.1f} s ({theirs.cpu_seconds:.1f} s CPU)"
        )
        goal = "at least" if target else None
        yield Result(f"mqtt: ingest against {name}", theirs.seconds / ours.seconds, "x", goal, target, detail)
    again = timed(*BUSLAKE, "ingest", trials, folder / "lake")
    yield Result("mqtt: ingest that finds nothing new", again.seconds, "s")


def many_topics(folder: Path) -> Iterator[Result]:
    """Kept apart, since so many columns slow pandas down far more than they do us."""
    trials = folder / "wide"
    for seed in (1, 2):
        write_trial(trials, TRIAL_MESSAGES, seed, agents=73)  # with the testbed's own seven, 80 topics
    ours = timed(*BUSLAKE, "ingest", trials, folder / "wide-lake")
    theirs = timed(*BASELINE, "normalize", trials, folder)
    detail = f"200 MB in {ours.seconds:.1f} s against {theirs.seconds:.1f} s"
    yield Result(
        "mqtt: ingest of 80 topics against pandas", theirs.seconds / ours.seconds, "x", detail=detail
    )


def recipes(folder: Path) -> Iterator[Result]:
    """Each of the documented jq pipelines over all ten trials. Both sides must find as many messages."""
    lake, theirs_file, ours_file = folder / "lake", folder / "jq.out", folder / "buslake.out"
    select, where = f"""'select(.topic=="{TOPIC}")' "$0"/*""", f"topic = '{TOPIC}'"

    def query(columns: str, order: str = "") -> list[object]:
        return ["sql", lake, f"SELECT {columns} FROM mqtt.messages WHERE {where} {order}", "--format", "csv"]

    for name, pipeline, command, target in (
        ("count", f"jq -c {select} | wc -l", query("count(*)"), 50),
        (
            "select a field",
            f"jq {select} | jq .header.timestamp",
            query("header_timestamp", "ORDER BY file, line"),
            50,
        ),
        ("filter to a file", f"jq -c {select}", ["export", lake, "--where", where], 0),
    ):
        read_into_cache(folder / "trials")
        theirs = timed("bash", "-o", "pipefail", "-c", f'{pipeline} > "$1"', folder / "trials", theirs_file)
        read_into_cache(lake)
        ours = timed(*BUSLAKE, *command, "-o", ours_file)
        expected, found = theirs_file.read_bytes(), ours_file.read_bytes()
        found = found.partition(b"\n")[2] if command[0] == "sql" else found
        assert found == expected if name == "count" else found.count(b"\n") == expected.count(b"\n")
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

    with (folder / "large.metadata").open("wb") as large:
        for path in sorted((folder / "trials").iterdir())[:5]:
            large.write(path.read_bytes())
    for flags in ([], ["--sort"]):
        peak_mb = timed(*command, large.name, "--qos", 0, *flags).peak_mb
        yield Result(" ".join(["mqtt: memory to replay 500 MB", *flags]), peak_mb, "MB", "under", 150)


def real_time(folder: Path, port: int) -> Iterator[Result]:
    """Timed where it matters, at a subscriber."""
    trial = write_trial(folder / "paced", 6001, rate=100)
    with Subscriber(port, qos=0) as subscriber:
        timed(*BUSLAKE, "replay", trial, "-m", "127.0.0.1", "-p", port, "--real_time")
        arrivals = [message.timestamp for message in subscriber.wait_for(6001)]
    off_ms = [abs(arrival - arrivals[0] - number / 100) * 1000 for number, arrival in enumerate(arrivals)]
    detail = f"99% of the messages within {sorted(off_ms)[5940]:.1f} ms"
    yield Result("mqtt: real-time replay, off schedule after 60 s", off_ms[-1], "ms", "under", 20, detail)
