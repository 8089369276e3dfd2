"""Runs and topics as ESS and ISIS lay them out, on Apache Kafka."""

import json

import pytest
from streaming_data_types import serialise_6s4t, serialise_pl72

from buslake.demo import neutron_wire as wire
from buslake.errors import SettingsError
from buslake.neutron.structure import layout_in
from tests import servers
from tests.neutron.beamline import Beamline, events, histogram, ms, ns


def start_job(beamline, job_id, at, suffix="runInfo", filename="", **fields):
    fields = {"run_name": "", "instrument_name": beamline.name.lower(), "start_time": ms(at)} | fields
    beamline.send(suffix, serialise_pl72(job_id, filename, **fields), sent=at)


def stop_job(beamline, job_id, at, suffix="runInfo"):
    beamline.send(suffix, serialise_6s4t(job_id, run_name="", stop_time=ms(at)), sent=at)


def structure(beamline, **suffixes):
    """A structure with a group for each topic, given by its suffix with the group's class and its schema."""

    def group(suffix, nx_class, schema_id):
        config = {"topic": beamline.topic(suffix), "source": suffix, "value_units": "K"}
        attributes = [{"name": "NX_class", "values": nx_class}]
        children = [{"module": schema_id, "config": config}]
        return {"type": "group", "name": suffix, "attributes": attributes, "children": children}

    return json.dumps({"children": [group(suffix, *kinds) for suffix, kinds in suffixes.items()]})


BANK, MONITOR, LOG = ("NXdetector", "ev44"), ("NXmonitor", "ev44"), ("NXlog", "f144")


def test_runs_with_no_name_are_named_by_their_file_or_else_their_job(beamline):
    for job_id, filename, at, count in (
        ("job-a", "/data/2025/977695_00057.hdf", 0, 30),
        ("job-b", "", 100, 50),
    ):
        start_job(beamline, job_id, at, filename=filename)
        beamline.pulse(at + 1, *range(count))
        stop_job(beamline, job_id, at + 50)
    assert beamline.capture().runs == ["977695_00057", "job-b"]
    counts = {name: len(pixels) for name, pixels in beamline.by_run().items()}
    assert counts == {"977695_00057": 30, "job-b": 50}


@pytest.mark.parametrize("start_from", ["earliest", "start-of-run"])
@pytest.mark.parametrize("is_standard", [True, False])
def test_the_runs_of_other_instruments_on_a_shared_topic_are_ignored(new_beamline, is_standard, start_from):
    beamline = new_beamline()
    topic = beamline.topic("runInfo") if is_standard else f"filewriter-{beamline.name}"
    if not is_standard:
        beamline.broker.create({topic: 1})
    real_topic = beamline.topic
    beamline.topic = lambda suffix: topic if suffix == "runInfo" else real_topic(suffix)
    start_job(beamline, "earlier", -10, instrument_name="DREAM")
    start_job(beamline, "ours", 0)
    start_job(beamline, "theirs", 10, instrument_name="DREAM")
    beamline.pulse(11, 1)
    summary = beamline.capture(run_topics=[topic], start_from=start_from)
    assert any("ignored, as they are DREAM's" in notice for notice in summary.notices)
    stop_job(beamline, "theirs", 20)
    start_job(beamline, "later", 25, instrument_name="DREAM")
    beamline.pulse(30, 2)
    beamline.capture(run_topics=[topic], start_from=start_from)
    assert beamline.by_run() == {"ours": [1, 2]}
    assert beamline.sql("SELECT run_name, finished FROM neutron.runs") == [("ours", False)]


def test_an_instrument_may_have_another_name_in_its_run_starts(beamline, tmp_path):
    start_job(beamline, "ours", 0, instrument_name="SANS2D")
    assert beamline.capture(start_from="start-of-run").runs == ["ours"]
    elsewhere = {"lake": tmp_path / "other", "instrument": "ZOOM", "start_from": "start-of-run"}
    elsewhere |= {"run_topics": beamline.topic("runInfo")}
    with pytest.raises(SettingsError, match=r"to take topics from.* SANS2D.* --alias.* ZOOM_events"):
        beamline.capture(**elsewhere)
    elsewhere |= {"event_topics": beamline.topic("events"), "sample_topics": beamline.topic("sampleEnv")}
    with pytest.raises(SettingsError, match=r"no run start .* It has starts of SANS2D"):
        beamline.capture(**elsewhere)
    assert "capture again with --alias" in str(
        beamline.capture(**elsewhere | {"start_from": "earliest"}).notices
    )
    assert beamline.capture(**elsewhere, aliases="sans2d").runs == ["ours"]
    stop_job(beamline, "ours", 10)
    beamline.capture(**elsewhere)
    beamline.lake = elsewhere["lake"]
    assert beamline.sql("SELECT run_name, complete FROM neutron.runs") == [("ours", True)]


@pytest.mark.parametrize("is_planned", [True, False])
def test_an_open_run_goes_on_after_a_short_job(beamline, tmp_path, is_planned):
    start_job(beamline, "long", 0)
    start_job(beamline, "short", 10, stop_time=ms(20) if is_planned else 0)
    beamline.send("events", events(5, 1), events(15, 2), sent=15)
    beamline.capture()
    if not is_planned:
        stop_job(beamline, "short", 20)
    beamline.pulse(25, 3)
    for lake in (beamline.lake, tmp_path / "joined after the job"):
        beamline.lake = lake
        beamline.capture(start_from="start-of-run")
        assert beamline.by_run() == {"long": [1, 3], "short": [2]}
        runs = "SELECT run_name, end_time IS NULL, finished FROM neutron.runs ORDER BY 1"
        assert beamline.sql(runs) == [("long", True, False), ("short", False, True)]
        assert beamline.sql("SELECT DISTINCT run_name FROM neutron.workspaces") == [("long",)]


def test_the_run_in_progress_is_found_by_its_start_time_and_not_its_place(beamline):
    beamline.start("2", 100)
    beamline.send("runInfo", *[wire.pl72("1", ms(0), stop_ms=ms(50))] * 20, sent=105)
    beamline.pulse(10, 1)
    beamline.pulse(110, 2)
    beamline.capture(start_from="start-of-run")
    assert beamline.by_run() == {"2": [2]}


def test_the_event_listener_reads_a_histogram_topic_that_it_is_given(beamline):
    beamline.start("1", 0)
    beamline.pulse(1, 1)
    beamline.send("eventSum", histogram(2, [[1, 2], [3, 4]]))
    summary = beamline.capture(histogram_topics=[beamline.topic("eventSum")])
    assert (summary.events, summary.histograms) == (1, 1)
    assert beamline.sql("SELECT run_name, sum(counts) FROM neutron.histograms GROUP BY 1") == [("1", 10)]
    with pytest.raises(SettingsError, match="the histogram topic absent"):
        beamline.capture(histogram_topics=["absent"])


def test_topics_monitors_and_units_come_from_the_run_start(new_beamline):
    beamline = new_beamline(events=0, sampleEnv=0, eventSum=0, front=2, rear=1, beam=1, heat=1)
    for suffix in ("front", "rear"):
        beamline.send(suffix, events(-100, 99, source=suffix), sent=-100)
    beamline.send("heat", wire.f144("heat", ns(-200), 1), wire.f144("heat", ns(-100), 4), sent=-100)
    first = structure(beamline, front=BANK, beam=MONITOR, heat=LOG, absent=LOG)
    start_job(beamline, "first", 0, nexus_structure=first)
    beamline.send("front", events(1, 1, source="front"), partition=1, sent=1)
    beamline.send("beam", events(1, 2, source="beam"), sent=1)
    summary = beamline.capture(start_from="start-of-run")
    assert any(notice.endswith(f"show: {beamline.topic('absent')}") for notice in summary.notices)
    stop_job(beamline, "first", 50)
    start_job(beamline, "second", 100, nexus_structure=structure(beamline, front=BANK, rear=BANK))
    beamline.send("rear", events(101, 3, source="rear"), sent=101)
    stop_job(beamline, "second", 150)
    assert not beamline.capture(start_from="start-of-run").failed
    found = beamline.sql("SELECT run_name, pixel_id, is_monitor FROM neutron.events ORDER BY 2")
    assert found == [("first", 1, False), ("first", 2, True), ("second", 3, False)]
    assert beamline.sql("SELECT value, unit FROM neutron.run_logs WHERE run_name = 'first'") == [(4, "K")]
    assert beamline.sql("SELECT count(*) FROM neutron.runs WHERE complete") == [(2,)]


def test_named_topics_take_the_place_of_a_runs_own(new_beamline):
    beamline = new_beamline(front=1, heat=1)
    start_job(beamline, "job", 0, nexus_structure=structure(beamline, front=BANK, heat=LOG))
    beamline.send("front", events(1, 1))
    beamline.send("heat", wire.f144("heat", ns(1), 4))
    beamline.pulse(1, 2)
    assert beamline.capture(event_topics=[beamline.topic("events")]).logs == 1
    assert beamline.pixels() == [2]


def test_the_streams_of_real_structures_are_found_in_both_dialects(shared):
    legacy, module = (
        layout_in((shared / "neutron" / f"structure-{name}-dialect.json").read_text())
        for name in ("legacy", "module")
    )
    assert legacy.topics == {"event": ["TEST_events"], "sample": ["TEST_sampleEnv"]}
    assert (module.topics["event"], module.topics["sample"]) == (["local_detector"], ["local_choppers"])
    assert module.detectors == ["detector_events", "image_data"]
    assert (module.monitors, module.units) == (["monitor_data"], {"local:choppers:rotation_speed": "Hz"})


@pytest.mark.parametrize("text", ["", '{"topic"', '["topic"]', '{"children": [{"config": "topic"}]}'])
def test_a_structure_that_cannot_be_read_names_no_streams(text):
    assert not layout_in(text).id


def test_skipped_and_repeated_message_ids_get_a_notice_and_other_ids_do_not(beamline):
    beamline.start("1", 0, structure="")
    sources = {
        "lossy": [0, 1, 2, 5, 6],
        "stutters": [7, 8, 8, 9],
        "restarts": [50, 51, 52, 53, 0, 1],
        "sound": range(9),
        "constant": [0] * 4,
        "clock": [ns(1), ns(2), ns(4)],
    }
    for partition, at, ids in ((0, 1, [50, 51]), (1, 2, [0, 1])):
        restarted = [wire.ev44("restarts elsewhere", number, [ns(at)], [0], [5], [1]) for number in ids]
        beamline.send("events", *restarted, partition=partition)
    for source, ids in sources.items():
        for place, number in enumerate(ids):
            message = wire.ev44(source, number, [ns(1), ns(2)], [0, 1], [5, 5], [1, 2])
            beamline.send("events", message, partition=place % 3)
    summary = beamline.capture()
    assert not summary.failed
    assert [notice.split(", source ")[1].split(" of its")[0] for notice in summary.notices[1:]] == [
        "lossy: 2",
        "stutters: 1",
    ]
    assert "skipped" in summary.notices[1]
    assert "repeated" in summary.notices[2]


def test_the_ids_between_those_filled_in_and_those_resumed_with_are_not_skipped(beamline):
    beamline.start("1", 0)
    for first, start_from in ((0, "now"), (3, "now"), (6, "earliest")):
        numbers = range(first, first + 3)
        beamline.send("events", *(wire.ev44("bank", n, [ns(n)], [0], [5], [n]) for n in numbers))
        assert "message ids" not in str(beamline.capture(start_from=start_from).notices)
    assert beamline.pixels() == list(range(9))


def test_there_is_a_notice_if_no_event_falls_in_any_run(beamline):
    beamline.start("1", 0)
    beamline.stop("1", 50)
    beamline.send("events", events(-5, 1), events(60, 1))
    assert "no event falls in any run" in beamline.capture().notices[-1]
    beamline.send("events", events(10, 1), events(70, 1))
    assert "no event falls" not in str(beamline.capture().notices)


def test_a_tombstone_is_counted_and_is_no_reject(beamline):
    beamline.send("sampleEnv", None)
    summary = beamline.capture()
    assert (summary.messages, summary.tombstones, summary.rejected, summary.failed) == (1, 1, 0, False)


def test_two_listeners_store_the_run_topics_rejects_and_raw_messages_once(beamline):
    beamline.send("runInfo", b"noise", wire.encode("wrdn", {}))
    beamline.send("events", b"noise")
    beamline.capture()
    beamline.send("runInfo", b"noise", wire.encode("wrdn", {}))
    beamline.capture(listener="histo")
    beamline.capture()
    assert beamline.sql('SELECT topic, "offset" FROM meta.rejects ORDER BY ALL') == [
        (beamline.topic("events"), 0),
        (beamline.topic("runInfo"), 0),
        (beamline.topic("runInfo"), 2),
    ]
    assert beamline.sql("SELECT kafka_offset FROM neutron.raw_messages ORDER BY 1") == [(1,), (3,)]


def test_a_capture_into_minio_resumes_and_fills_in(kafka, s3, monkeypatch):
    for name, value in servers.credentials(s3).items():
        monkeypatch.setenv(name, value)
    beamline = Beamline(kafka, f"s3://{servers.BUCKET}/captured")
    beamline.start("1", 0)
    beamline.pulse(1, 1, 2)
    beamline.capture(start_from="now")
    beamline.pulse(2, 3, partition=1)
    beamline.stop("1", 10)
    assert not beamline.capture(start_from="start-of-run").failed
    assert beamline.by_run() == {"1": [1, 2, 3]}
    assert beamline.sql("SELECT complete FROM neutron.runs") == [(True,)]
