"""Forgetting and restoring neutron data, on Apache Kafka."""

import pytest
from confluent_kafka import TopicPartition

from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_run import structure
from buslake.errors import SettingsError
from buslake.lake.lake import Lake
from buslake.neutron.capture import update
from buslake.neutron.records import recorded_days, updates_of
from tests.lake.upkeep.jobs import all_values, compact, forget, repair
from tests.neutron.beamline import ns

DAY = 86400


@pytest.fixture
def two_runs(beamline):
    """A run on 2023-11-14 with a reject, and one two days later, each in an update of its own."""
    for name, start, pixels, side in (("secret", 0, (7771, 7772), 2), ("kept", 2 * DAY, (3, 4), 3)):
        beamline.start(name, start, structure=structure(side))
        beamline.pulse(start + 1, *pixels)
        beamline.send("sampleEnv", wire.f144("heat", ns(start + 2), pixels[0] + 0.5))
        beamline.stop(name, start + 10)
        if name == "secret":
            beamline.send("events", b"\0\0\0\0ev44 secret")
        beamline.capture(grace=0)
    compact(beamline.lake)
    return beamline


def lose(beamline, table):
    for path in list(beamline.lake.glob(f"neutron/{table}/**/*.parquet")):
        path.unlink()


def test_a_forgotten_run_is_in_no_file_and_no_capture_or_repair_brings_it_back(two_runs):
    forget(two_runs.lake, run="secret")
    for table in ("events", "logs", "run_starts"):
        lose(two_runs, table)
    repair(two_runs.lake)
    assert not two_runs.capture().failed
    assert not [text for text in ("secret", "7771,", "7771.5") if text in all_values(two_runs.lake)]
    assert two_runs.by_run() == {"kept": [3, 4]}
    assert two_runs.sql("select count(*) from neutron.geometries") == [(9,)]
    assert two_runs.sql("select distinct run_name from neutron.run_windows order by 1") == [
        ("kept",),
        (None,),
    ]


def test_old_data_goes_by_its_own_time_and_selectors_combine(two_runs):
    assert forget(two_runs.lake, table="neutron.logs", run="kept").rows == {"neutron/logs": 1}
    forget(two_runs.lake, before="2023-11-16")
    assert (two_runs.by_run(), two_runs.sql("select run_name from neutron.runs")) == (
        {"kept": [3, 4]},
        [("kept",)],
    )
    with pytest.raises(SettingsError, match="no rows of its own"):
        forget(two_runs.lake, table="neutron.spectra")
    forget(two_runs.lake, input=f"kafka:{two_runs.name.upper()}/event")
    assert all_values(two_runs.lake) == "[]"
    two_runs.pulse(3 * DAY, 5)
    two_runs.capture()
    assert two_runs.pixels() == [5]


def test_what_retention_took_is_a_gap_and_the_rest_is_restored(two_runs):
    lose(two_runs, "events")
    for future in two_runs.broker.admin.delete_records(
        [TopicPartition(two_runs.topic("events"), 0, 2)]
    ).values():
        future.result()
    assert "if Kafka still holds that" in repair(two_runs.lake).to_restore[0]
    assert two_runs.sql("select status from meta.sources") == [("lost",)]
    summary = two_runs.capture()
    assert two_runs.sql("select status from meta.sources") == [("partial",)]
    assert (summary.failed, two_runs.by_run()) == (True, {"kept": [3, 4]})
    assert "2 messages from offset 0 are lost: the lake lost their rows" in summary.gaps[0]
    assert (two_runs.sql("select count(*) from neutron.gaps"), two_runs.capture().failed) == ([(1,)], False)


def test_a_running_capture_restores_what_a_repair_beside_it_marks(two_runs):
    with two_runs.running():
        two_runs.pulse(2 * DAY + 3, 5)
        two_runs.wait_for_events(5)
        lose(two_runs, "events")
        assert not repair(two_runs.lake).failed
        two_runs.wait_for_events(5)
    assert two_runs.by_run() == {"secret": [7771, 7772], "kept": [3, 4, 5]}


def test_rows_that_are_off_the_record_are_named_and_their_events_stay_visible(two_runs):
    lake, stream = Lake(str(two_runs.lake)), f"{two_runs.name.lower()}/event"
    with lake.transaction("test") as transaction:  # as in a lake of format 1
        for day in recorded_days(transaction.snapshot, stream):
            for key in transaction.snapshot.items(updates_of(stream, day)):
                transaction.delete(updates_of(stream, day), key)
        transaction.commit()
    lose(two_runs, "logs")
    lose(two_runs, "updates")
    assert repair(two_runs.lake).beyond_restoring == [
        f"kafka:{stream}: 2 rows of neutron/logs, whose offsets are no longer on record"
    ]
    assert two_runs.by_run() == {"secret": [7771, 7772], "kept": [3, 4]}
    assert two_runs.sql("select reason from neutron.gaps") == [("the lake lost 2 rows of neutron/logs",)]


def test_records_of_old_updates_are_cleared_away(beamline, monkeypatch):
    now = update.time.time_ns
    for days_ago in (40, 20, 0):
        monkeypatch.setattr(
            update, "time", type("Clock", (), {"time_ns": lambda ago=days_ago: now() - ago * DAY * 10**9})
        )
        if days_ago == 40:
            beamline.start("run", 0)
        beamline.pulse(1, days_ago)
        beamline.capture()
    assert len(recorded_days(Lake(str(beamline.lake)).snapshot(), f"{beamline.name.lower()}/event")) == 2
