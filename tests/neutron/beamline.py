"""One instrument's topics on a real broker, and captures of them into one lake."""

import itertools
import json
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
from streaming_data_types import serialise_ev44, serialise_hs01

from buslake import query
from buslake.demo import neutron_wire as wire
from buslake.errors import SettingsError
from buslake.jobs import capture
from buslake.jobs.runner import Runner
from buslake.neutron.settings import CaptureSettings
from tests.support import wait_until

T0 = 1_700_000_000
"""Tests give times in seconds after this one."""

_numbers = itertools.count()


def ms(seconds):
    return T0 * 1000 + round(seconds * 1000)


def ns(seconds):
    return ms(seconds) * 10**6


def events(at, *pixels, tof_ns=1000, source="bank"):
    return serialise_ev44(source, 0, [ns(at)], [0], [tof_ns] * len(pixels), list(pixels))


def histogram(at, counts, source="image"):
    counts = np.array(counts, float)
    axes = [{"length": n, "bin_boundaries": np.arange(n + 1) * 10.0, "unit": "us"} for n in counts.shape]
    fields = {"source": source, "timestamp": ns(at), "current_shape": list(counts.shape)}
    return serialise_hs01({**fields, "dim_metadata": axes, "data": counts})


class Beamline:
    def __init__(self, broker, lake, name=None, **partitions):
        self.broker, self.lake, self.name = broker, lake, name or f"BEAM{next(_numbers)}"
        partitions = {"runInfo": 1, "events": 3, "sampleEnv": 1, "eventSum": 1} | partitions
        broker.create({self.topic(suffix): count for suffix, count in partitions.items() if count})
        self._producer = broker.producer(**{"linger.ms": 0, "enable.idempotence": True})

    def topic(self, suffix):
        return f"{self.name}_{suffix}"

    def send(self, suffix, *payloads, partition=0, sent=None):
        """`sent` is the Kafka timestamp; by default it is the present."""
        failures = []
        for payload in payloads:
            self._producer.produce(
                self.topic(suffix),
                payload,
                partition=partition,
                timestamp=0 if sent is None else ms(sent),
                on_delivery=lambda error, _: failures.append(error),
            )
        assert self._producer.flush(60) == 0
        assert not any(failures), failures

    def reconnect(self):
        """Forget what the producer knew of the topics."""
        self._producer = self.broker.producer()

    def start(self, name, at, **fields):
        self.send("runInfo", wire.pl72(name, ms(at), **fields), sent=at)

    def stop(self, name, at, job_id=""):
        self.send("runInfo", wire.run_stop(name, ms(at), job_id), sent=at)

    def pulse(self, at, *pixels, partition=0, sent=None, **fields):
        self.send(
            "events", events(at, *pixels, **fields), partition=partition, sent=at if sent is None else sent
        )

    def settings(self, **changes):
        given = {"lake": self.lake, "instrument": self.name, "address": self.broker.address}
        return CaptureSettings(**given | {"start_from": "earliest", "until_caught_up": True} | changes)

    def capture(self, **changes):
        return capture.run(self.settings(**changes), Runner())

    def arguments(self, *flags):
        return [
            "capture",
            str(self.lake),
            "--instrument",
            self.name,
            "--address",
            self.broker.address,
            *flags,
        ]

    @contextmanager
    def running(self, *flags, env=None):
        """The real command, in the background. It has begun to read by the time it first reports."""
        arguments = self.arguments("--json", "--from", "earliest", "--update-every", "0.2", *flags)
        with subprocess.Popen(
            [sys.executable, "-m", "buslake", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def sql(self, text):
        return query.run(str(self.lake), text, lambda connection: connection.sql(text).fetchall())

    def pixels(self):
        return [pixel for (pixel,) in self.sql("SELECT pixel_id FROM neutron.events ORDER BY 1")]

    def by_run(self):
        return dict(
            self.sql("SELECT run_name, list(pixel_id ORDER BY pixel_id) FROM neutron.events GROUP BY 1")
        )

    def wait_for(self, text):
        def answer():
            try:
                return self.sql(text)[0][0]
            except SettingsError:  # there is no lake yet
                return False

        return wait_until(answer)

    def wait_for_events(self, count):
        self.wait_for(f"SELECT count(*) >= {count} FROM neutron.events")


def ended(process, status=0):
    """The summary of a command that is about to end."""
    output, errors = process.communicate(timeout=60)
    assert process.returncode == status, output + errors
    assert "Traceback" not in errors, errors
    return json.loads(output)


def hear(process, words):
    """Wait for a status line that holds some words."""
    heard = ""
    for line in process.stderr:
        if words in line:
            return line
        heard += line
    raise AssertionError(f"the command ended without saying {words!r}:\n{heard}")
