"""A site with all three sources, whose input arrives in rounds: CAN logs, trials and a Kafka stream."""

from contextlib import contextmanager

from buslake.demo.neutron_run import run_messages
from buslake.demo.neutron_tour import mock_cluster
from buslake.jobs import capture
from buslake.jobs.runner import Runner
from buslake.neutron.settings import CaptureSettings
from tests.can.builders import decode, put
from tests.can.derived.journeys import RULES, journey, split_up
from tests.mqtt.samples import ingest, message, write

ROUNDS = 3
T0_MS = 1_700_000_000_000


class Site:
    def __init__(self, folder, address, producer):
        self.folder, self._address, self._producer = folder, address, producer
        self._logs = list(split_up(journey(0)[0], 0, count=2 * ROUNDS).items())
        self._round = 0
        put(folder / "logs", RULES | {"empty.MF4": b""})

    def arrive(self):
        """Two logs, a trial with a bad line, and a run of 120 events with a bad message."""
        number = self._round
        put(self.folder / "logs", dict(self._logs[2 * number : 2 * number + 2]))
        lines = [message({"n": 10 * number + n}, topic=f"topic/{n % 2}", at=n) for n in range(6)]
        write(self.folder / "metadata" / f"{number}.metadata", *lines, b"{bad %d" % number)
        start_ms = T0_MS + number * 3_600_000
        for topic, payload in run_messages("SITE", f"run{number}", start_ms, 4, 10, side=4 + number):
            self._producer.produce(topic, payload, partition=0, timestamp=start_ms)
        self._producer.produce(
            "SITE_events", b"\0\0\0\0ev44 bad %d" % number, partition=0, timestamp=start_ms
        )
        assert self._producer.flush(30) == 0
        self._round += 1

    def backlog(self, lake):
        return decode(self.folder / "logs", lake)

    def ingest(self, lake):
        return ingest(lake, self.folder / "metadata")

    def capture(self, lake, start_from="earliest"):
        settings = CaptureSettings(
            lake=lake,
            instrument="SITE",
            address=self._address,
            start_from=start_from,
            until_caught_up=True,
            grace=0,
        )
        return capture.run(settings, Runner())

    @property
    def jobs(self):
        return [self.backlog, self.ingest, self.capture]


@contextmanager
def site_in(folder):
    with mock_cluster() as (address, producer):
        yield Site(folder, address, producer)
