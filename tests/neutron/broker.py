"""Apache Kafka on loopback, and a beamline that sends to it. The benchmarks use the broker too."""

import subprocess
import sys
from contextlib import suppress

from confluent_kafka import KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from tests.support import ROOT, free_port, listening, wait_until

SCRIPT = [sys.executable, str(ROOT / "scripts" / "kafka.py")]


class Broker:
    def __init__(self, folder, port=None, joins=None, **properties):
        """A broker that `joins` another one has its port for its id."""
        self.folder, self.port = folder, port or free_port()
        self.address = f"127.0.0.1:{self.port}"
        # Tests stamp records with dates long past, which retention by time would delete.
        properties = {"log.retention.ms": -1, "auto.create.topics.enable": "false", **properties}
        self._command = [*SCRIPT, str(folder), "--port", str(self.port)]
        self._command += ["--join", str(joins.folder)] if joins else []
        self._command += [f"--set={key}={value}" for key, value in properties.items()]
        self._log = folder.with_suffix(".log")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)
        wait_until(lambda: listening(self.port) or self.process.poll() is not None, 200)
        assert self.process.poll() is None, self._log.read_text()
        self.reconnect()

    def reconnect(self):
        """Forget the brokers that have left the cluster."""
        self.admin = AdminClient(self._client())
        wait_until(self._topics)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def producer(self, **properties):
        return Producer(self._client() | {"message.max.bytes": 100 << 20} | properties)

    def create(self, partitions):
        """Make topics, given as names with their numbers of partitions."""
        made = self.admin.create_topics([NewTopic(name, count) for name, count in partitions.items()])
        for future in made.values():
            future.result()
        wait_until(lambda: all(self.partitions(name) == count for name, count in partitions.items()))

    def configure(self, name, key, value):
        entry = ConfigEntry(key, str(value), incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource("topic", name, incremental_configs=[entry])
        self.admin.incremental_alter_configs([topic])[topic].result()
        asked = ConfigResource("topic", name)
        wait_until(lambda: self.admin.describe_configs([asked])[asked].result()[key].value == str(value))

    def expire(self, name, before, partition=0):
        """Delete the messages before an offset, as retention would."""
        for future in self.admin.delete_records([TopicPartition(name, partition, before)]).values():
            future.result()

    def delete(self, name):
        self.admin.delete_topics([name])[name].result()
        wait_until(lambda: not self.partitions(name))

    def partitions(self, name):
        topic = self._topics().topics.get(name)
        return sum(partition.leader >= 0 for partition in topic.partitions.values()) if topic else 0

    def _topics(self):
        with suppress(KafkaException):
            return self.admin.list_topics(timeout=5)

    def _client(self):
        return {"bootstrap.servers": self.address, "log_level": 0, "reconnect.backoff.max.ms": 200}
