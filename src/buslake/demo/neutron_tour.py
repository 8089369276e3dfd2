"""The demo's neutron part, on the mock Kafka cluster that is built into confluent-kafka."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer

from buslake.demo.neutron_run import run_messages
from buslake.errors import BuslakeError
from buslake.jobs.summaries.base import Summary
from buslake.neutron.settings import CaptureSettings
from buslake.settings import Settings

INSTRUMENT = "DEMO"

_QUESTIONS = [
    (
        "Neutron runs, with their events and proton charge",
        "SELECT run_name, count(*) AS pulses, sum(events) AS events, round(sum(proton_charge), 4) AS uAh "
        "FROM neutron.pulses GROUP BY run_name ORDER BY run_name",
    ),
    (
        "Events by scattering angle, from the pixels' positions",
        "SELECT floor(degrees(atan2(sqrt(x * x + y * y), z)))::INT AS two_theta, count(*) AS events "
        "FROM neutron.events JOIN neutron.pixels USING (run_name, pixel_id) "
        "GROUP BY 1 ORDER BY 1 LIMIT 6",
    ),
]


@contextmanager
def mock_cluster() -> Iterator[tuple[str, Producer]]:
    """The loopback address of a cluster that lives as long as the block, and a producer to it."""
    with Producer({"test.mock.num.brokers": 1, "log_level": 0, "message.max.bytes": 4 << 20}) as producer:
        broker = next(iter(producer.list_topics(timeout=30).brokers.values()))
        yield f"{broker.host}:{broker.port}", producer


def produce(producer: Producer, topic: str, payload: bytes) -> None:
    producer.produce(topic, payload, partition=0 if topic.endswith("_runInfo") else -1)
    producer.poll(0)


@contextmanager
def demo_stream() -> Iterator[tuple[str, str]]:
    """The address and the instrument of a cluster that holds one finished run. Capture it from earliest."""
    with mock_cluster() as (address, producer):
        for topic, payload in run_messages(INSTRUMENT, "1001", (int(time.time()) - 30) * 1000):
            produce(producer, topic, payload)
        if producer.flush(30):
            raise BuslakeError("the demo's Kafka cluster did not take its messages")
        yield address, INSTRUMENT


def tour(folder: Path, lake: str, run: Callable[[str, Settings], Summary]) -> list[tuple[str, str]]:
    """Capture a generated run, and return the title and SQL of some questions to ask of it."""
    with demo_stream() as (address, instrument):
        settings = CaptureSettings(
            lake=lake,
            instrument=instrument,
            address=address,
            start_from="earliest",
            until_caught_up=True,
            grace=0,
        )
        run("kafka_capture", settings)
    return _QUESTIONS
