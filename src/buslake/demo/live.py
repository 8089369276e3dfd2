"""Sources that go on while the demo is served: an instrument that counts, and trucks that upload."""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer

from buslake.demo.fleet import TRUCKS, drive, log_key, write_fleet
from buslake.demo.mf4 import write_log
from buslake.demo.neutron_run import PULSE_NS, run_messages
from buslake.demo.neutron_tour import INSTRUMENT, mock_cluster, produce

_RUN_S, _BETWEEN_RUNS_S, _HEAD_START_S = 300, 5, 30
_SPLIT_S = 60
_SESSION = 100

Steps = Iterator[float]
"""Work that yields each time of day that it has to wait for."""


@contextmanager
def counting_instrument() -> Iterator[tuple[str, str]]:
    """The address and the name of an instrument that makes one run after another, at their true pace."""
    with mock_cluster() as (address, producer):
        steps = _count(producer, int(time.time()) - _HEAD_START_S)
        while next(steps) < time.time():  # so that every topic exists
            pass
        producer.flush(30)
        with _paced(steps):
            yield address, INSTRUMENT


@contextmanager
def uploading_fleet(folder: Path) -> Iterator[None]:
    """Each truck is on a trip, and puts the log of its last minute into the folder."""
    write_fleet(folder, sessions=0)
    with _paced(_upload(folder, int(time.time()) - _SPLIT_S)):
        yield


def _count(producer: Producer, first_s: int) -> Steps:
    for run in itertools.count():
        start_s, pulse_s = first_s + run * (_RUN_S + _BETWEEN_RUNS_S), PULSE_NS / 1e9
        due = float(start_s)
        yield due
        for topic, payload in run_messages(
            INSTRUMENT, str(1001 + run), start_s * 1000, round(_RUN_S / pulse_s), 200
        ):
            produce(producer, topic, payload)
            if topic.endswith("_choppers"):  # one message in each pulse
                due += pulse_s
                yield due


def _upload(folder: Path, start_s: int) -> Steps:
    for split in itertools.count(1):
        end_s = split * _SPLIT_S
        yield start_s + end_s
        for truck, (device, (_, generation)) in enumerate(TRUCKS.items()):
            path = folder / log_key(device, _SESSION, split, start_s + end_s)
            path.parent.mkdir(exist_ok=True)
            traffic = drive(end_s - _SPLIT_S, end_s, seed=truck)
            part = path.with_suffix(".part")
            part.write_bytes(write_log(traffic, device, _SESSION, split, start_s, generation))
            part.replace(path)


@contextmanager
def _paced(steps: Steps) -> Iterator[None]:
    stop = threading.Event()

    def run() -> None:
        for due in steps:
            if stop.wait(due - time.time()):
                return

    thread = threading.Thread(target=run, name="buslake-demo", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
