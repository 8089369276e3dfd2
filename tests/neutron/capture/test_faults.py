"""Exactly once, through kills, outages, retention and bad input, on Apache Kafka."""

import errno
import random
import signal
import threading
import time

import h5py
import msgspec
import numpy as np
import pyarrow.dataset
import pytest
from confluent_kafka.admin import NewPartitions
from streaming_data_types import serialise_ev42

from buslake import retries
from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_tour import mock_cluster
from buslake.lake.lake import Lake
from buslake.neutron.kafka import reader
from buslake.neutron.records import STREAM_STATES
from buslake.storage.local import LocalStore
from tests.neutron.beamline import ended, events, hear, ns
from tests.support import cli, free_port, wait_until


def test_a_real_run_comes_back_exactly_through_kills_and_a_broker_restart(new_beamline, shared):
    with h5py.File(shared / "neutron" / "SANS_test_reduced.hdf5") as file:
        data = {name: values[()] for name, values in file["raw_data_1/detector_1_events"].items()}
    flight, pixels = (
        (data["event_time_offset"].astype(float) * 1000).round().astype(np.int64),
        data["event_id"],
    )
    times, edges = (
        ns(0) + (data["event_time_zero"] * 1e9).astype(np.int64),
        [*data["event_index"], len(pixels)],
    )
    frames = [
        serialise_ev42("sans", k, at, flight[a:b], pixels[a:b])
        if k % 2
        else wire.ev44("sans", k, [at], [0], flight[a:b], pixels[a:b])
        for k, (at, a, b) in enumerate(zip(times, edges, edges[1:], strict=False))
    ]
    beamline, dice, numbers = new_beamline(events=4), random.Random(5), iter(range(len(frames)))

    def stream(count):
        for _, number in zip(range(count), numbers, strict=False):
            beamline.send("events", frames[number], partition=dice.randrange(4))
            time.sleep(0.01)

    beamline.start("33314", 0)
    for attempt in range(8):
        with beamline.running("--update-every", "0.02") as process:
            hear(process, "events/s")
            stream(dice.randrange(10, 30))
            if attempt == 3:
                beamline.broker.kill()
                hear(process, "does not answer")
                beamline.broker.start()
                stream(20)
                hear(process, "events/s")
            assert process.poll() is None
    assert 0 < beamline.sql("SELECT count(*) FROM neutron.events")[0][0] < len(pixels)
    stream(len(frames))
    beamline.stop("33314", 60)
    assert not beamline.capture().failed
    expected = sorted(
        zip(
            np.repeat(times, np.diff(np.array(edges, int))).tolist(),
            flight.tolist(),
            pixels.tolist(),
            strict=True,
        )
    )
    stored = "SELECT epoch_ns(pulse_time), tof_ns, pixel_id FROM neutron.events WHERE run_name = '33314'"
    assert len(expected) == 237_078
    assert sorted(beamline.sql(stored)) == expected
    assert pyarrow.dataset.dataset(beamline.lake / "neutron" / "events").count_rows() == 237_078
    assert beamline.sql("SELECT count(*) FROM neutron.gaps") == [(0,)]


def test_a_second_capture_takes_over_and_no_row_is_doubled(beamline):
    beamline.pulse(1, 1)
    with beamline.running() as first:
        beamline.wait_for_events(1)
        topics = [
            f"--{kind}-topic={beamline.topic(s)}"
            for kind, s in (("event", "events"), ("run", "runInfo"), ("sample", "sampleEnv"))
        ]
        with beamline.running("--instrument", beamline.name.lower(), *topics) as second:
            hear(second, "events/s")
            beamline.pulse(2, 2)
            assert "took over" in ended(first, status=1)["ending"]
            beamline.wait_for_events(2)
    assert beamline.sql("SELECT pixel_id, instrument FROM neutron.events ORDER BY 1") == [
        (1, beamline.name),
        (2, beamline.name),
    ]


def test_a_capture_that_is_overtaken_with_rows_in_hand_commits_none_of_them(beamline):
    beamline.pulse(1, 1)
    with beamline.running("--update-every", "3600") as first:
        hear(first, "lag 0")
        beamline.capture()
        first.terminate()
        assert ended(first, status=1)["events"] == 0
    assert beamline.pixels() == [1]
    assert not list((beamline.lake / "_staging").iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_commits_what_was_read(beamline, number):
    beamline.start("[a](b)", 0)
    beamline.pulse(1, 1, 2)
    with beamline.running("--update-every", "3600") as process:
        assert hear(process, "lag 0 messages, run").endswith("run ?a??b?\n")
        assert beamline.pixels() == []
        process.send_signal(number)
        assert ended(process)["ending"] == "stopped on request"
    assert beamline.pixels() == [1, 2]


def test_a_malformed_message_is_set_aside_once_and_an_unknown_schema_is_kept(beamline):
    bad = [events(2, 2, 2)[:-9], b"", b"\0" * 8, b"plain text, sent by mistake"]
    alarm = wire.encode("x5f2", {0: "valve"})
    beamline.send("events", events(1, 1), *bad, alarm, events(3, 3), partition=2)
    arguments = beamline.arguments("--from", "earliest", "--until-caught-up")
    output = cli(*arguments, status=1).stdout
    assert "2 events in 7 messages, 4 rejected" in output
    assert "1 of schema x5f2" in output
    cli(*arguments, status=0)
    assert beamline.pixels() == [1, 3]
    rejects = beamline.sql('SELECT topic, partition, "offset", payload FROM meta.rejects ORDER BY 3')
    assert rejects == [(beamline.topic("events"), 2, 1 + index, data) for index, data in enumerate(bad)]
    assert beamline.sql("SELECT schema_id, kafka_offset, payload FROM neutron.raw_messages") == [
        ("x5f2", 5, alarm)
    ]
    assert beamline.sql("SELECT messages, events, rejected FROM meta.sources") == [(7, 2, 4)]


def test_retention_that_overtook_the_checkpoint_is_a_gap_and_the_rest_is_read(beamline):
    beamline.pulse(1, 1)
    beamline.capture()
    beamline.send("events", *(events(pixel, pixel) for pixel in range(2, 7)))
    beamline.broker.expire(beamline.topic("events"), 4)
    assert (
        "3 messages from offset 1 are lost" in cli(*beamline.arguments("--until-caught-up"), status=1).stdout
    )
    assert not beamline.capture().failed
    assert beamline.pixels() == [1, 5, 6]
    assert beamline.sql("SELECT kafka_partition, first_offset, messages FROM neutron.gaps") == [(0, 1, 3)]


def test_retention_that_overtakes_a_running_capture_is_a_gap_too(beamline):
    beamline.pulse(1, 1)
    with beamline.running() as process:
        beamline.wait_for_events(1)
        process.send_signal(signal.SIGSTOP)
        time.sleep(0.5)  # the fetch that the broker still holds comes back empty
        beamline.send("events", *(events(pixel, pixel) for pixel in range(2, 7)))
        beamline.broker.expire(beamline.topic("events"), 4)
        process.send_signal(signal.SIGCONT)
        beamline.wait_for_events(3)
        process.terminate()
        assert "retention" in ended(process, status=1)["gaps"][0]
    assert beamline.pixels() == [1, 5, 6]


def recreate(beamline, *pixels):
    beamline.broker.delete(beamline.topic("events"))
    beamline.broker.create({beamline.topic("events"): 1})
    beamline.reconnect()
    beamline.send("events", *(events(pixel, pixel) for pixel in pixels))


def forget_topic_ids(lake):
    """Leave the checkpoint as a broker from before topic ids would have."""
    with Lake(str(lake)).transaction("test") as transaction:
        for key, state in transaction.snapshot.items(STREAM_STATES).items():
            topics = [msgspec.structs.replace(topic, topic_id="") for topic in state.topics]
            transaction.put(STREAM_STATES, key, msgspec.structs.replace(state, topics=topics))
        transaction.commit()


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("pixels", [[3], [3, 4, 5, 6]])
def test_a_recreated_topic_is_a_gap_and_is_read_from_its_beginning(new_beamline, pixels, with_ids):
    beamline = new_beamline(events=1)
    beamline.send("events", events(1, 1), events(2, 2))
    beamline.send("sampleEnv", wire.f144("field", ns(1), 1))
    beamline.capture()
    if not with_ids:
        forget_topic_ids(beamline.lake)
    recreate(beamline, *pixels)
    assert beamline.capture().failed
    assert beamline.pixels() == [1, 2, *pixels]
    assert beamline.sql("SELECT count(*) FROM neutron.logs") == [(1,)]
    assert beamline.sql("SELECT topic, reason FROM neutron.gaps") == [
        (beamline.topic("events"), "the topic was deleted and made again")
    ]


@pytest.mark.parametrize("unseen", [True, False])
def test_a_topic_recreated_under_a_running_capture_loses_and_doubles_nothing(new_beamline, unseen):
    beamline = new_beamline(events=1)
    beamline.send("events", events(1, 1), events(2, 2))
    with beamline.running() as process:
        beamline.wait_for_events(2)
        process.send_signal(signal.SIGSTOP if unseen else signal.SIGCONT)
        recreate(beamline, 3, 4, 5, 6)
        process.send_signal(signal.SIGCONT)
        beamline.wait_for_events(6)
        process.terminate()
        assert len(ended(process, status=1)["gaps"]) == 1
    assert beamline.pixels() == [1, 2, 3, 4, 5, 6]


def test_moving_to_another_cluster_is_a_gap_and_moving_back_resumes(beamline):
    beamline.pulse(1, 1)
    beamline.capture()
    with mock_cluster() as (address, producer):
        for suffix in ("events", "runInfo", "sampleEnv"):
            producer.produce(beamline.topic(suffix), events(2, 2), partition=0)
        producer.flush()
        assert "now on another cluster" in beamline.capture(address=address).gaps[0]
    beamline.pulse(3, 3)
    assert not beamline.capture().failed
    assert beamline.pixels() == [1, 2, 2, 2, 3]


def test_new_partitions_and_an_optional_topic_that_appears_are_picked_up(beamline):
    beamline.pulse(1, 1)
    with beamline.running() as process:
        beamline.wait_for_events(1)
        topic = beamline.topic("events")
        beamline.broker.admin.create_partitions([NewPartitions(topic, 5)])[topic].result()
        beamline.broker.create({beamline.topic("monitors"): 1})
        wait_until(lambda: beamline.broker.partitions(topic) == 5)
        beamline.reconnect()
        beamline.pulse(2, 2, partition=4)
        beamline.send("monitors", events(3, 3))
        beamline.wait_for_events(3)
        process.terminate()
        ended(process)
    assert beamline.pixels() == [1, 2, 3]


def test_aborted_transactions_are_left_out_and_their_markers_are_no_gap(beamline):
    producer = beamline.broker.producer(**{"transactional.id": beamline.name})
    producer.init_transactions(60)
    for pixel, end in [
        (1, producer.commit_transaction),
        (2, producer.abort_transaction),
        (3, producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(beamline.topic("events"), events(1, pixel), partition=0)
        producer.flush(60)
        end(60)
    wait_until(lambda: not beamline.capture().failed and 3 in beamline.pixels())
    assert not beamline.capture().failed
    assert beamline.pixels() == [1, 3]


def test_a_dead_broker_is_not_mistaken_for_a_quiet_one(beamline, tmp_path):
    (tmp_path / "capture.toml").write_text("[capture]\nbroker_timeout = 2\n")
    beamline.start("1", 0)
    beamline.pulse(1, 1)
    beamline.send("runInfo", wire.run_stop("1", round(time.time() * 1000) + 4000))
    flags = ["--run-transition", "stop", "--grace", "0", "--update-every", "3600"]
    with beamline.running(*flags, "--config", str(tmp_path / "capture.toml")) as process:
        hear(process, "lag 0 messages, run 1")
        beamline.broker.process.send_signal(signal.SIGSTOP)
        try:
            ending = ended(process, status=1)["ending"]
            assert "does not answer" in ending
            assert "raise `broker_timeout`" in ending
        finally:
            beamline.broker.process.send_signal(signal.SIGCONT)
    assert beamline.pixels() == [1]
    assert beamline.sql("SELECT finished FROM neutron.runs") == [(False,)]
    wait_until(lambda: beamline.broker.partitions(beamline.topic("events")) == 3)


def test_a_required_topic_that_vanishes_is_not_mistaken_for_a_quiet_one(beamline, tmp_path):
    (tmp_path / "capture.toml").write_text("[capture]\nbroker_timeout = 0.5\n")
    with beamline.running("--config", str(tmp_path / "capture.toml")) as process:
        hear(process, "lag 0")
        beamline.broker.delete(beamline.topic("events"))
        assert f"the event topic {beamline.topic('events')}" in ended(process, status=1)["ending"]


def test_a_broker_that_was_never_there_is_named(tmp_path):
    (tmp_path / "capture.toml").write_text("[capture]\nbroker_timeout = 0.1\n")
    address = f"127.0.0.1:{free_port()}"
    flags = ["--instrument", "X", "--address", address, "--config", tmp_path / "capture.toml"]
    errors = cli("capture", tmp_path / "lake", *flags, status=1).stderr
    assert f"{address} does not answer" in errors
    assert "listens at --address" in errors
    assert not (tmp_path / "lake").exists()


@pytest.mark.parametrize("method", ["sync", "move"])
def test_a_storage_error_before_or_after_the_commit_point_is_retried_without_doubling(
    beamline, monkeypatch, method
):
    beamline.capture()
    beamline.pulse(1, 1, 2)
    real, failed = getattr(LocalStore, method), threading.Event()

    def once_full(store, *keys):
        if ".staged" in str(keys) and not failed.is_set():
            failed.set()
            raise OSError(errno.ENOSPC, "No space left on device")
        real(store, *keys)

    monkeypatch.setattr(LocalStore, method, once_full)
    monkeypatch.setattr(retries, "RETRY_DELAYS_S", (0,))
    assert not beamline.capture().failed
    assert failed.is_set()
    assert beamline.pixels() == [1, 2]


def test_a_batch_that_rotted_on_the_brokers_disk_is_never_stored_or_skipped(beamline, tmp_path):
    beamline.pulse(1, 1)
    beamline.capture()
    beamline.pulse(1, 2, source="rotten")
    beamline.pulse(1, 3)
    (segment,) = (beamline.broker.folder / "data" / f"{beamline.topic('events')}-0").glob("*.log")
    at = segment.read_bytes().index(b"rotten")
    for letter, pixels in ((b"R", [1]), (b"r", [1, 2, 3])):
        with segment.open("r+b") as file:
            file.seek(at)
            file.write(letter)
        result = cli(*beamline.arguments("--until-caught-up"), status=None, cwd=tmp_path)
        assert (result.returncode != 0) == (letter == b"R")
        assert beamline.pixels() == pixels


def test_a_batch_that_cannot_be_unpacked_is_named_and_what_came_before_is_committed(beamline, monkeypatch):
    monkeypatch.setattr(reader, "TRIES_AT_ONE_OFFSET", 2)
    beamline.pulse(1, 1)
    (segment,) = (beamline.broker.folder / "data" / f"{beamline.topic('events')}-0").glob("*.log")
    second = segment.stat().st_size
    beamline.pulse(1, 2)
    with segment.open("r+b") as file:
        file.seek(second + 16)  # the batch's format version, which its checksum does not cover
        file.write(b"\x09")
    beamline.pulse(1, 3)
    summary = beamline.capture()
    assert summary.failed
    assert f"offset 1 cannot be read from {beamline.topic('events')} partition 0" in summary.ending
    assert beamline.pixels() == [1]
