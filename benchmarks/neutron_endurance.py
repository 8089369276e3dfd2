"""Two captures of one live stream, by the command and by the flow, each committing as often as it can."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import BUSLAKE, ENVIRONMENT, Result, timed
from benchmarks.neutron_data import PARTITIONS, event_messages, fill
from buslake import query
from buslake.lake.lake import Lake
from buslake.lake.log.records import all_files
from buslake.neutron.records import STREAM_STATES, UPDATES_PER_STREAM
from buslake.neutron.tables import EVENTS, UPDATES
from tests import servers
from tests.neutron.broker import Broker

COMMITS = 10_000
PULSES_PER_S = 200
EVENTS_PER_PULSE = 790
_IN_MEMORY = Path("/dev/shm")
"""The lakes lie here if they can, since syncs would take most of the time and change nothing that is measured."""


class _Watched:
    """A running capture, with samples of its commits, its resident memory and its files."""

    def __init__(self, broker: Broker, lake: Path, api: str) -> None:
        flags = f"--instrument LIVE --address {broker.address} --from earliest --update-every 0.002 --json"
        self._command = [*BUSLAKE, "capture", str(lake), *flags.split()]
        self.lake = Lake(str(lake))
        self._errors = lake.with_suffix(".log")
        with self._errors.open("w") as errors:
            self.process = subprocess.Popen(
                self._command,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=os.environ
                | ENVIRONMENT
                | {"PREFECT_API_URL": api, "PREFECT_HOME": str(lake.with_suffix(".home"))},
            )
        self.commits = self.most_files = 0
        self._resident_kb: list[tuple[int, int]] = []

    def sample(self) -> None:
        assert self.process.poll() is None, self._errors.read_text()[-2000:]
        head = self.lake.log.head()
        self.commits = sum(
            state.update_id % UPDATES_PER_STREAM for state in head.items(STREAM_STATES).values()
        )
        self.most_files = max(self.most_files, len(all_files(head, [EVENTS.folder, UPDATES.folder])))
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        self._resident_kb.append((self.commits, int(re.search(r"VmRSS:\s*(\d+)", status)[1])))

    def results(self, name: str) -> Iterator[Result]:
        summary = json.loads(self.process.communicate()[0])
        sql = "SELECT count(*) FROM neutron.events WHERE run_name = '1'"
        assert query.run(self.lake.store.root, sql, lambda db: db.sql(sql).fetchall()) == [
            (summary["events"],)
        ]
        # Merges and mappings come and go, so the lowest sample counts. Allocators settle as merges reach full size.
        fifths = [
            min(kb for commits, kb in self._resident_kb if 5 * commits // COMMITS == fifth and commits > 100)
            for fifth in range(5)
        ]
        growth = (fifths[4] - fifths[2]) / (2 * COMMITS / 5)
        detail = f"by fifths of {COMMITS:,} commits: {', '.join(f'{kb / 1024:.0f}' for kb in fifths)} MB"
        yield Result(f"capture by the {name}, growth", growth, "kB/commit", "under", 10, detail)
        timed(*self._command, "--until-caught-up")  # it merges what the stopped capture has left
        files = len(all_files(self.lake.log.head(), [EVENTS.folder, UPDATES.folder]))
        detail = f"at most {self.most_files} while it ran, of {2 * self.commits:,} written"
        yield Result(
            "  files behind neutron.events, after the next capture", files, "files", "under", 100, detail
        )


def run(broker: Broker, folder: Path) -> Iterator[Result]:
    fill(broker, "LIVE", "events", [])
    with ExitStack() as stack:
        has_room = _IN_MEMORY.is_dir() and shutil.disk_usage(_IN_MEMORY).free > 2 << 30
        lakes = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=_IN_MEMORY if has_room else folder)))
        apis = {"command": "", "flow": stack.enter_context(servers.prefect(folder / "prefect"))}
        captures = {name: _Watched(broker, lakes / name, api) for name, api in apis.items()}
        for capture in captures.values():
            stack.callback(capture.process.kill)
        _feed(broker, list(captures.values()))
        for name, capture in captures.items():
            yield from capture.results(name)


def _feed(broker: Broker, running: list[_Watched]) -> None:
    """Send pulses until each capture has made its commits, and stop it then."""
    producer = broker.producer(**{"linger.ms": 0})
    for number, payload in enumerate(event_messages(EVENTS_PER_PULSE)):
        producer.produce("LIVE_events", payload, partition=number % PARTITIONS)
        producer.poll(0)
        time.sleep(1 / PULSES_PER_S)
        if number % PULSES_PER_S == 0:
            for capture in list(running):
                capture.sample()
                if capture.commits >= COMMITS:
                    capture.process.send_signal(signal.SIGINT)
                    running.remove(capture)
            if not running:
                return
