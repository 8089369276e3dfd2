"""Topics and start modes, on Apache Kafka."""

import time
from datetime import UTC, datetime

import pytest

from buslake.demo import neutron_wire as wire
from buslake.errors import SettingsError
from tests.neutron.beamline import T0, ended, events, hear, ms, ns
from tests.support import cli


@pytest.fixture
def history(beamline):
    """A finished run, a pulse between runs, and a run that still counts."""
    beamline.start("1", 0)
    beamline.pulse(10, 1)
    beamline.stop("1", 50)
    beamline.pulse(60, 2, partition=1)
    beamline.start("2", 100)
    beamline.pulse(110, 3, partition=2)
    beamline.pulse(150, 4)
    return beamline


@pytest.mark.parametrize(
    ("start_from", "expected"),
    [
        ("earliest", {"1": [1], None: [2], "2": [3, 4, 5]}),
        ("start-of-run", {"2": [3, 4, 5]}),
        ("now", {"2": [5]}),
        (datetime.fromtimestamp(T0 + 5, UTC).isoformat(), {"1": [1], None: [2], "2": [3, 4, 5]}),
        (datetime.fromtimestamp(T0 + 120, UTC).strftime("%Y-%m-%d %H:%M:%S"), {"2": [4, 5]}),
        ("2200-01-01", {"2": [5]}),
    ],
)
def test_each_start_mode_begins_where_it_says_and_a_second_capture_resumes(history, start_from, expected):
    assert not history.capture(start_from=start_from).resumed
    history.pulse(160, 5, partition=1)
    assert history.capture(start_from="now").resumed
    assert history.by_run() == expected


def test_start_offsets_are_committed_before_anything_is_read(history):
    with history.running("--from", "now", "--update-every", "3600"):
        history.wait_for("SELECT count(*) FROM neutron.streams")
    history.pulse(160, 5)
    history.capture(start_from="now")
    assert history.pixels() == [5]


def test_the_newest_start_is_found_behind_any_number_of_other_messages(history):
    history.send("runInfo", *[wire.run_stop("0", ms(1)), wire.encode("wrdn", {}), b"noise"] * 20)
    history.send("runInfo", wire.pl72("far ahead", 4_000_000_000_000))
    history.capture(start_from="start-of-run")
    assert history.by_run() == {"2": [3, 4]}
    assert history.sql("SELECT DISTINCT run_name FROM neutron.workspaces") == [("2",)]


def test_a_run_topic_may_have_several_partitions(new_beamline):
    beamline = new_beamline(runInfo=3)
    beamline.start("1", 0)
    beamline.send("runInfo", wire.pl72("2", ms(100)), partition=1, sent=100)
    beamline.send("runInfo", wire.run_stop("2", ms(120)), partition=2, sent=120)
    for at in (50, 110, 130):
        beamline.pulse(at, at)
    beamline.capture(start_from="start-of-run")
    assert beamline.by_run() == {"2": [110], None: [130]}


def test_a_producer_whose_clock_lags_loses_none_of_the_runs_first_pulses(beamline):
    beamline.pulse(99, 1, sent=96)
    beamline.pulse(101, 2, sent=98)
    beamline.pulse(104, 3, sent=101)
    beamline.start("1", 100)
    beamline.capture(start_from="start-of-run")
    assert beamline.by_run() == {"1": [2, 3]}


@pytest.mark.parametrize("start_from", ["now", "start-of-run"])
def test_each_logs_last_value_from_before_the_start_is_kept(beamline, start_from):
    for at, name, value in [(1, "slit", 1), (2, "slit", 2), *((at, "field", at) for at in range(3, 50))]:
        beamline.send("sampleEnv", wire.f144(name, ns(at), value), sent=at)
    beamline.start("1", 100)
    beamline.capture(start_from=start_from)
    beamline.send("sampleEnv", wire.f144("field", ns(101), 7), sent=101)
    beamline.capture(start_from=start_from)
    logs = "SELECT run_name, source, value, before_start FROM neutron.run_logs ORDER BY time"
    assert beamline.sql(logs) == [("1", "slit", 2, True), ("1", "field", 49, True), ("1", "field", 7, False)]
    assert beamline.sql("SELECT count(*) FROM neutron.logs") == [(3,)]


@pytest.mark.parametrize("start_from", ["now", "start-of-run", "2023-01-01"])
def test_all_modes_but_earliest_need_a_run_start(beamline, start_from):
    beamline.stop("1", 5)
    beamline.pulse(1, 1)
    with pytest.raises(SettingsError, match=f"no run start .* in {beamline.name}_runInfo"):
        beamline.capture(start_from=start_from)
    assert not beamline.lake.exists()
    beamline.capture()
    assert beamline.sql("SELECT run_name, spectrum, counts FROM neutron.workspaces") == [(None, 1, 1)]


def test_a_live_capture_of_an_idle_instrument_waits_for_its_first_run(beamline):
    with beamline.running("--from", "start-of-run") as process:
        hear(process, "waiting for the first run start")
        beamline.start("1", 0)
        beamline.pulse(1, 7)
        beamline.wait_for_events(1)
        process.terminate()
        assert ended(process)["runs"] == ["1"]


@pytest.mark.parametrize(
    ("suffix", "kind"), [("events", "event"), ("runInfo", "run"), ("sampleEnv", "sample")]
)
def test_a_missing_required_topic_is_named_and_nothing_is_touched(new_beamline, suffix, kind):
    beamline = new_beamline(**{suffix: 0})
    assert f"the {kind} topic {beamline.topic(suffix)}" in cli(*beamline.arguments(), status=2).stderr
    assert not beamline.lake.exists()


def test_a_monitor_topic_is_required_only_when_named_and_a_chopper_topic_never(beamline):
    assert not beamline.capture(chopper_topics=["absent"]).failed
    with pytest.raises(
        SettingsError, match=r"the monitor topic absent.* --monitor-topic \(`monitor_topics`\)$"
    ):
        beamline.capture(monitor_topics=["absent"])


def test_the_histogram_listener_needs_only_its_own_topic_and_the_run_topic(new_beamline):
    assert not new_beamline(events=0, sampleEnv=0).capture(listener="histo").failed
    with pytest.raises(
        SettingsError, match=r"the histogram topic BEAM.*_eventSum.* --histogram-topic .* --instrument"
    ):
        new_beamline(eventSum=0).capture(listener="histo")


def test_a_facilities_file_gives_the_address_and_several_topics_of_a_type(new_beamline, tmp_path):
    beamline = new_beamline(events=0, front=1, rear=2, beam=1, discs=1)
    types = {"front": "event", "rear": "event", "beam": "monitor", "discs": "chopper"}
    topics = "".join(f'<topic name="{beamline.topic(name)}" type="{kind}"/>' for name, kind in types.items())
    (tmp_path / "Facilities.xml").write_text(
        f'<facilities><facility name="F"><instrument name="{beamline.name}" shortname="B"><livedata>'
        f'<connection name="e" address="{beamline.broker.address}" listener="KafkaEventListener"/>{topics}'
        "</livedata></instrument></facility></facilities>"
    )
    beamline.send("front", events(1, 1))
    beamline.send("rear", events(1, 2), partition=1)
    beamline.send("beam", events(1, 3))
    beamline.send("discs", wire.tdct("disc", [ns(1), ns(2)]))
    flags = ["--facilities", tmp_path / "Facilities.xml", "--from", "earliest", "--until-caught-up"]
    assert "3 events in 4 messages" in cli("capture", beamline.lake, "--instrument", "b", *flags).stdout
    found = beamline.sql("SELECT pixel_id, is_monitor, instrument FROM neutron.events ORDER BY 1")
    assert found == [(pixel, pixel == 3, beamline.name) for pixel in (1, 2, 3)]
    assert beamline.sql("SELECT source, epoch_ns(time) FROM neutron.choppers ORDER BY 2") == [
        ("disc", ns(1)),
        ("disc", ns(2)),
    ]


def test_an_update_interval_of_zero_takes_one_chunk_and_ends(history):
    assert history.capture(update_every=0, until_caught_up=False).ending == "caught up"
    assert history.sql("SELECT count(DISTINCT chunk), sum(events) FROM neutron.updates") == [(1, 4)]


def test_a_duration_ends_the_capture_with_what_was_read_committed(history):
    began = time.monotonic()
    assert history.capture(duration=1.5, until_caught_up=False, update_every=3600).events == 4
    assert time.monotonic() - began >= 1.5
    assert history.pixels() == [1, 2, 3, 4]
