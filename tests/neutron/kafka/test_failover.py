"""Leaders that change and logs that are cut, on Apache Kafka."""

import os
import signal

import pytest
from confluent_kafka import KafkaError, Message
from confluent_kafka.admin import NewTopic

from buslake.neutron.kafka import reader
from tests.neutron.beamline import ended, hear
from tests.neutron.broker import Broker
from tests.support import wait_until


@pytest.fixture
def more_brokers(kafka, tmp_path):
    quick = {"joins": kafka, "broker.heartbeat.interval.ms": 300}

    def count():
        kafka.reconnect()
        return len(kafka.admin.list_topics(timeout=30).brokers)

    with Broker(tmp_path / "second", **quick) as second, Broker(tmp_path / "third", **quick) as third:
        wait_until(lambda: count() == 3)
        yield second, third
    wait_until(lambda: count() == 1)


def test_a_leader_change_among_three_brokers_loses_and_doubles_nothing(new_beamline, kafka, request):
    beamline = new_beamline(events=0)
    topic = beamline.topic("events")

    def partitions():
        kafka.reconnect()
        return sorted(kafka.admin.list_topics(timeout=30).topics[topic].partitions.items())

    def send(pixels):
        for pixel in pixels:
            beamline.pulse(pixel, pixel, partition=pixel % 2)

    second, third = request.getfixturevalue("more_brokers")  # the other topics stay on the first
    replicas = [[second.port, third.port, 1], [third.port, second.port, 1]]
    kafka.admin.create_topics([NewTopic(topic, 2, replica_assignment=replicas)])[topic].result()
    wait_until(lambda: kafka.partitions(topic) == 2)
    beamline.start("1", 0)
    send(range(10))
    with beamline.running("--address", f"{second.address},{kafka.address}") as process:
        beamline.wait_for_events(10)
        assert [partition.leader for _, partition in partitions()] == [second.port, third.port]
        second.kill()
        send(range(10, 20))
        assert [partition.leader for _, partition in partitions()] == [third.port, third.port]
        beamline.wait_for_events(20)
        third.process.terminate()  # this one hands its partitions over
        send(range(20, 30))
        wait_until(lambda: [partition.leader for _, partition in partitions()] == [1, 1])
        beamline.stop("1", 100)
        beamline.wait_for("SELECT finished FROM neutron.runs")
        process.terminate()
        assert ended(process)["gaps"] == []
    assert beamline.by_run() == {"1": list(range(30))}


def test_a_log_that_was_cut_and_has_grown_again_is_a_gap_and_its_new_messages_are_read_once(
    new_beamline, kafka
):
    beamline = new_beamline(events=4)
    kept_and_added = [(0, 15), (4, 15), (4, 3), (4, 0)]
    sizes, expected = [], []

    def send(partition, pixels):
        for pixel in pixels:
            beamline.pulse(1, pixel, partition=partition)
        expected.extend(pixels)

    def segment(partition):
        return next((kafka.folder / "data" / f"{beamline.topic('events')}-{partition}").glob("*.log"))

    beamline.start("1", 0)
    for partition, (kept, _) in enumerate(kept_and_added):
        send(partition, range(100 * partition, 100 * partition + kept))
        sizes.append(segment(partition).stat().st_size)
        send(partition, range(100 * partition + kept, 100 * partition + 10))
    with beamline.running("--update-every", "3600") as process:
        hear(process, "lag 0")
        kafka.kill()
        hear(process, "does not answer")
        process.send_signal(signal.SIGSTOP)
        for partition, size in enumerate(sizes):
            os.truncate(segment(partition), size)
        kafka.start()
        wait_until(lambda: kafka.partitions(beamline.topic("events")) == 4)
        beamline.reconnect()
        for partition, (_, added) in enumerate(kept_and_added):
            send(partition, range(100 * partition + 50, 100 * partition + 50 + added))
        beamline.stop("1", 10)
        process.send_signal(signal.SIGCONT)
        beamline.wait_for("SELECT finished FROM neutron.runs")
        process.terminate()
        ended(process, status=1)
    assert not beamline.capture().failed
    assert beamline.pixels() == sorted(expected)
    assert beamline.sql("SELECT kafka_partition, first_offset, reason FROM neutron.gaps ORDER BY 1") == [
        (partition, kept, "the broker cut its log short")
        for partition, (kept, _) in enumerate(kept_and_added)
    ]
    assert beamline.sql("SELECT complete FROM neutron.runs") == [(False,)]


def test_an_error_that_names_no_partition_ends_the_capture_if_it_keeps_coming(beamline, monkeypatch):
    monkeypatch.setattr(reader, "TRIES_AT_ONE_OFFSET", 2)
    fault = Message(error=KafkaError(KafkaError._BAD_MSG, "a reply that cannot be parsed"))
    monkeypatch.setattr(reader.StreamReader, "_fetch", lambda *_: [fault])
    summary = beamline.capture(until_caught_up=False, duration=30)
    assert summary.failed
    assert "a reply that cannot be parsed" in summary.ending
