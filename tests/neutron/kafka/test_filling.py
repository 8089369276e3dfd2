"""Which runs are complete, and filling in what a stream never read, on Apache Kafka."""

import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from msgspec.structs import replace

from buslake.demo import neutron_wire as wire
from buslake.lake.lake import Lake
from buslake.neutron.capture import update
from buslake.neutron.kafka.cluster import KafkaCluster
from buslake.neutron.kafka.filler import Filler
from buslake.neutron.records import STREAM_STATES, unread_of
from tests.lake.upkeep.jobs import forget, repair
from tests.neutron.beamline import T0, ms, ns
from tests.support import cli

ALL = {"1": [10, 20], None: [60], "2": [110, 120, 130, 140, 150]}


def send_history(beamline):
    """A finished run, a pulse between runs, and a run that still counts. Each pixel is its pulse's time."""
    beamline.start("1", 0)
    for at, name in [(1, "slit"), (2, "field"), (3, "field"), (115, "field"), (125, "field")]:
        beamline.send("sampleEnv", wire.f144(name, ns(at), at), sent=at)
    beamline.stop("1", 50)
    beamline.start("2", 100)
    for at in (10, 20, 60, 110, 120, 130, 140):
        beamline.pulse(at, at, partition=at // 10 % 2)


def send_the_rest(beamline):
    beamline.pulse(150, 150)
    beamline.stop("2", 160)


@pytest.fixture
def history(beamline):
    send_history(beamline)
    return beamline


def complete(beamline):
    return dict(beamline.sql("SELECT run_name, complete FROM neutron.runs"))


def logs(beamline):
    return [value for (value,) in beamline.sql("SELECT value FROM neutron.logs ORDER BY 1")]


def time_of(seconds):
    return datetime.fromtimestamp(T0 + seconds, UTC).isoformat()


def test_a_capture_begins_at_the_start_of_the_run_by_default(history):
    send_the_rest(history)
    cli(*history.arguments("--until-caught-up"))
    assert history.by_run() == {"2": ALL["2"]}
    assert complete(history) == {"2": True}


def test_a_run_joined_midway_is_incomplete_until_earlier_starts_have_filled_it_in_once(history):
    history.capture(start_from="now")
    send_the_rest(history)
    assert not history.capture(start_from="now").failed
    assert history.sql("SELECT finished, complete FROM neutron.runs") == [(True, False)]
    assert (history.pixels(), logs(history)) == ([150], [1, 125])
    assert "filled in 3 earlier messages, and resumed" in history.capture(start_from=time_of(122)).notices
    assert (history.pixels(), complete(history)) == ([130, 140, 150], {"2": False})
    history.capture(start_from="start-of-run")
    assert (history.by_run(), complete(history)) == ({"2": ALL["2"]}, {"2": True})
    history.capture(start_from=time_of(15))
    assert complete(history) == {"1": False, "2": True}
    assert [history.capture().messages for _ in range(2)] == [2, 0]
    assert (history.by_run(), logs(history)) == (ALL, [1, 2, 3, 115, 125])
    assert complete(history) == {"1": True, "2": True}
    assert history.sql("SELECT messages, (SELECT count(*) FROM neutron.gaps) FROM meta.sources") == [(17, 0)]


def test_the_run_after_the_one_that_was_joined_is_complete(history):
    history.capture(start_from="now")
    send_the_rest(history)
    history.start("3", 200)
    history.pulse(210, 210)
    history.capture(start_from="now")
    assert complete(history) == {"2": False, "3": False}
    history.stop("3", 220)
    history.capture(start_from="now")
    assert complete(history) == {"2": False, "3": True}


def test_a_fill_that_is_cut_off_is_finished_by_the_next_capture(history, monkeypatch):
    history.capture(start_from="now")
    send_the_rest(history)
    real_scan, real_read, reads = KafkaCluster.scan, Filler.read, []

    def one_by_one(cluster, ranges):
        return ([message] for messages in real_scan(cluster, ranges) for message in messages)

    def dying(filler):
        reads.append(filler)
        if len(reads) == 8:
            raise KeyboardInterrupt
        return real_read(filler)

    with monkeypatch.context() as patch:
        patch.setattr(KafkaCluster, "scan", one_by_one)
        patch.setattr(Filler, "read", dying)
        patch.setattr(update.Update, "full", True)
        with pytest.raises(KeyboardInterrupt):
            history.capture()
    assert 2 < history.sql("SELECT messages FROM meta.sources")[0][0] < 15
    assert not any(complete(history).values())
    history.capture(start_from="now")
    assert (history.by_run(), logs(history)) == (ALL, [1, 2, 3, 115, 125])


@pytest.mark.parametrize("start_from", ["start-of-run", "earliest", "now"])
def test_a_run_whose_start_retention_took_is_incomplete_and_has_a_gap(history, start_from):
    history.broker.expire(history.topic("events"), 2, partition=1)
    if start_from == "now":
        assert not history.capture(start_from="now").failed
        start_from = "start-of-run"
    send_the_rest(history)
    assert history.capture(start_from=start_from).failed
    assert not history.capture(start_from=start_from).failed
    assert history.by_run()["2"] == [120, 130, 140, 150]
    assert history.sql("SELECT finished, complete FROM neutron.runs WHERE run_name = '2'") == [(True, False)]
    assert history.sql("SELECT kafka_partition, first_offset, messages FROM neutron.gaps") == [(1, 0, 2)]


def test_retention_before_the_run_is_no_gap(history):
    history.broker.expire(history.topic("events"), 1)
    send_the_rest(history)
    assert not history.capture(start_from="start-of-run").failed
    assert complete(history) == {"2": True}


@pytest.mark.parametrize(("kept_since", "is_whole"), [(-1000, True), (1000, False)])
def test_a_quiet_topic_that_retention_emptied_counts_only_against_runs_older_than_its_retention(
    history, kept_since, is_whole
):
    topic = history.topic("sampleEnv")
    history.broker.configure(topic, "retention.ms", round(time.time() * 1000) - ms(kept_since))
    history.broker.expire(topic, 5)
    send_the_rest(history)
    assert history.capture(start_from="start-of-run").failed != is_whole
    assert complete(history) == {"2": is_whole}


def test_a_later_gap_makes_only_the_runs_that_it_may_touch_incomplete(history):
    history.capture()
    send_the_rest(history)
    history.pulse(155, 155)
    history.start("3", 200)
    history.stop("3", 220)
    history.broker.expire(history.topic("events"), 5)
    assert history.capture().failed
    assert complete(history) == {"1": True, "2": False, "3": True}


def test_a_run_is_incomplete_while_the_lake_has_lost_its_rows(history):
    send_the_rest(history)
    history.capture(start_from="start-of-run")
    for restorable in (True, False):
        for path in list(history.lake.glob("neutron/events/**/*.parquet")):
            path.unlink()
        repair(history.lake)
        assert complete(history) == {"2": False}
        if not restorable:
            history.broker.expire(history.topic("events"), 3)
        history.capture(start_from="now")
        assert complete(history) == {"2": restorable}


def test_filling_in_brings_back_nothing_of_a_forgotten_run(history):
    history.capture(start_from="now")
    send_the_rest(history)
    history.capture(start_from="now")
    forget(history.lake, run="2")
    history.capture()
    assert (history.pixels(), logs(history)) == ([10, 20, 60], [1, 2, 3])


def test_the_gaps_of_a_lake_of_format_1_count_against_the_runs_that_they_may_touch(history):
    history.capture()
    send_the_rest(history)
    history.broker.expire(history.topic("events"), 5)
    history.capture()
    with Lake(str(history.lake)).transaction("test") as transaction:
        ((key, state),) = transaction.snapshot.items(STREAM_STATES).items()
        transaction.put(STREAM_STATES, key, replace(state, lists_unread=False))
        for name in transaction.snapshot.items(unread_of(key)):
            transaction.delete(unread_of(key), name)
        transaction.commit()
    assert complete(history) == {"1": False, "2": False}
    assert not history.capture().failed
    assert complete(history) == {"1": True, "2": False}


def test_a_lake_of_format_1_is_filled_in_once(new_beamline):
    """Version 0.1.0 wrote it, from the time of 122 s in `send_history` to the end of `send_the_rest`."""
    beamline = new_beamline(name="RELEASED")
    shutil.copytree(Path(__file__).with_name("format-1"), beamline.lake)
    assert (beamline.pixels(), logs(beamline), complete(beamline)) == (
        [130, 140, 150],
        [1, 115, 125],
        {"2": False},
    )
    send_history(beamline)
    send_the_rest(beamline)
    other = beamline.lake.with_name("other")
    beamline.capture(lake=other)
    ids = {
        topic.name: topic for topic in Lake(str(other)).snapshot().get(STREAM_STATES, "released/event").topics
    }
    with Lake(str(beamline.lake)).transaction("test") as transaction:  # as if it had read this very broker
        state = transaction.get(STREAM_STATES, "released/event")
        topics = [replace(ids[topic.name], positions=topic.positions) for topic in state.topics]
        transaction.put(STREAM_STATES, "released/event", replace(state, topics=topics))
        transaction.commit()
    assert not beamline.capture(start_from="now").failed
    assert complete(beamline) == {"2": False}
    for _ in range(2):
        assert not beamline.capture().failed
        assert (beamline.by_run(), logs(beamline)) == (ALL, [1, 2, 3, 115, 125])
    assert complete(beamline) == {"1": True, "2": True}
