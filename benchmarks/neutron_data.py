"""Event messages grown from a real run of SANS2D, and the filling of topics."""

import itertools
from collections.abc import Iterable, Iterator
from functools import cache

import h5py
import numpy as np

from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_run import scatter
from tests.neutron.broker import Broker
from tests.support import SHARED

RUN = SHARED / "neutron" / "SANS_test_reduced.hdf5"
ORIGIN = "grown from SANS2D" if RUN.exists() else "generated"
PARTITIONS = 4
START_MS = 1_700_000_000_000
PULSE_NS = 100_000_000
_POOL = 1 << 23


@cache
def _hits() -> tuple[np.ndarray, np.ndarray]:
    """Times of flight and pixel ids, too many for a compressor to remember.

    They are the run's, in the order of its readout, again and again. Noise moves each by up to 20 us and a pixel.
    """
    random = np.random.default_rng(0)
    if not RUN.exists():
        return scatter(random, _POOL, 1000)
    with h5py.File(RUN) as file:
        events = file["raw_data_1/detector_1_events"]
        tof_ns = np.resize((events["event_time_offset"][:] * 1000).astype(np.int32), _POOL)
        pixels = np.resize(events["event_id"][:].astype(np.int32), _POOL)
    return (
        tof_ns + random.integers(-20_000, 20_001, _POOL, np.int32),
        pixels + random.integers(-1, 2, _POOL, np.int32),
    )


def event_messages(per_message: int) -> Iterator[bytes]:
    """Endless messages, each a pulse of its own. A pulse of the real run has about 790 events."""
    tof_ns, pixels = _hits()
    random = np.random.default_rng(1)
    for number in itertools.count():
        first = int(random.integers(len(pixels) - per_message))
        hits = slice(first, first + per_message)
        yield wire.ev44(
            "detector", number, [START_MS * 10**6 + number * PULSE_NS], [0], tof_ns[hits], pixels[hits]
        )


def fill(broker: Broker, instrument: str, suffix: str, payloads: Iterable[bytes]) -> int:
    """Make an instrument with one open run, send payloads to one of its topics, and count them."""
    partitions = {"runInfo": 1, "events": PARTITIONS, "sampleEnv": PARTITIONS}
    broker.create({f"{instrument}_{name}": count for name, count in partitions.items()})
    send(broker, f"{instrument}_runInfo", [wire.pl72("1", START_MS)])
    return send(broker, f"{instrument}_{suffix}", payloads)


def send(broker: Broker, topic: str, payloads: Iterable[bytes]) -> int:
    """Deal payloads out to a topic's partitions, and count them."""
    producer, count, partitions = broker.producer(**{"enable.idempotence": True}), 0, broker.partitions(topic)
    for count, payload in enumerate(payloads, 1):
        producer.produce(topic, payload, partition=count % partitions)
        if count % 2000 == 0:
            producer.flush()
    producer.flush()
    return count
