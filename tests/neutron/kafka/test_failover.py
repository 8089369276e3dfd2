"""Leaders that change and logs that are cut, on Apache Kafka."""

from confluent_kafka.admin import NewTopic

from tests.neutron.beamline import ended
from tests.neutron.broker import Broker
from tests.support import wait_until


def test_a_leader_change_among_three_brokers_loses_and_doubles_nothing(new_beamline, kafka, tmp_path):
    beamline = new_beamline(events=0)
    topic = beamline.topic("events")

    def partitions():
        return sorted(kafka.admin.list_topics(timeout=30).topics[topic].partitions.items())

    def send(pixels):
        for pixel in pixels:
            beamline.pulse(pixel, pixel, partition=pixel % 2)

    quick = {"broker.heartbeat.interval.ms": 300}
    with (
        Broker(tmp_path / "second", joins=kafka, **quick) as second,
        Broker(tmp_path / "third", joins=kafka, **quick) as third,
    ):
        wait_until(lambda: len(kafka.admin.list_topics(timeout=30).brokers) == 3)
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
    wait_until(lambda: len(kafka.admin.list_topics(timeout=30).brokers) == 1)
    kafka.delete(topic)
    assert beamline.by_run() == {"1": list(range(30))}
