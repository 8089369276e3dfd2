"""Runs, periods, accumulation and run transitions, on Apache Kafka."""

import time

import duckdb
import numpy as np
import pytest
from streaming_data_types import serialise_6s4t, serialise_ev42, serialise_pl72

from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_run import structure
from buslake.jobs import capture
from buslake.jobs.capture_display import draw_pictures
from buslake.jobs.runner import Runner
from buslake.neutron.capture import update
from tests.neutron.beamline import T0, ended, events, hear, histogram, ms, ns
from tests.support import cli, wait_until

COUNTS = (
    "SELECT name, run_name, chunk, spectrum, sum(counts) FROM neutron.workspaces GROUP BY ALL ORDER BY ALL"
)


def test_back_to_back_runs_divide_events_by_their_own_time_whatever_is_read_first(beamline):
    beamline.pulse(20, 4, partition=1)
    beamline.send("events", wire.ev44("bank", 0, [ns(10) - 1, ns(10), ns(30)], [0, 1, 2], [5] * 3, [2, 3, 5]))
    beamline.pulse(0, 1, partition=2)
    beamline.capture()
    assert beamline.by_run() == {None: [1, 2, 3, 4, 5]}
    beamline.send("runInfo", serialise_6s4t("job-1", "other name", stop_time=ms(10)), sent=10)
    beamline.send("runInfo", serialise_pl72("job-2", "f", ms(10), stop_time=ms(30), run_name="2"), sent=10)
    beamline.send("runInfo", serialise_pl72("job-1", "f", ms(0), run_name="1"), sent=0)
    beamline.capture()
    assert beamline.by_run() == {"1": [1, 2], "2": [3, 4], None: [5]}
    runs = "SELECT run_name, epoch(start_time), epoch(stop_time), finished FROM neutron.runs ORDER BY 1"
    assert beamline.sql(runs) == [("1", T0, T0 + 10, True), ("2", T0 + 10, T0 + 30, True)]


@pytest.mark.parametrize(
    ("accumulation", "expected"),
    [
        ("add", [(1, 7, 3), (1, 8, 1), (1, 9, 1)]),
        ("replace", [(1, 7, 1), (1, 9, 1)]),
        ("append", [(1, 7, 2), (1, 8, 1), (2, 7, 1), (2, 9, 1)]),
    ],
)
def test_accumulation_shapes_the_workspace_while_the_lake_keeps_every_event(beamline, accumulation, expected):
    beamline.start("0", -10)
    beamline.pulse(-5, 6)
    beamline.start("1", 0)
    with beamline.running("--accumulation", accumulation, "--output-name", "out'; --"):
        beamline.wait_for_events(1)
        beamline.pulse(1, 7, 7, 8)
        beamline.wait_for_events(4)
        beamline.pulse(2, 7, 9)
        beamline.wait_for_events(6)
    assert beamline.sql(COUNTS) == [("out'; --", "1", *row) for row in expected]
    assert beamline.by_run() == {"0": [6], "1": [7, 7, 7, 8, 9]}


def test_a_commit_that_comes_early_does_not_split_a_chunk(beamline, monkeypatch):
    monkeypatch.setattr(update, "FULL_AT_BYTES", 1)
    monkeypatch.setattr(
        "buslake.neutron.kafka.reader.BATCH_BYTES", 2_000_000
    )  # more batches than are decoded at once
    beamline.start("1", 0)
    beamline.send("events", *[wire.ev44("bank", 0, [ns(1)], [0], [1] * 12_000, [7] * 12_000)] * 500)
    beamline.capture(accumulation="replace")
    assert beamline.sql("SELECT count(*) > 1 FROM neutron.updates WHERE events > 0") == [(True,)]
    assert beamline.sql(COUNTS) == [(beamline.name, "1", 1, 7, 6_000_000)]


@pytest.mark.parametrize(
    ("transition", "expected"),
    [
        ("restart", [("out", "3", 3)]),
        ("rename", [("out", "3", 3), ("out_1", "1", 1), ("out_warm", "warm", 2)]),
        ("stop", [("out", "1", 1)]),
    ],
)
def test_a_run_transition_decides_which_runs_have_a_workspace(beamline, transition, expected):
    for number, name in enumerate(["1", "warm", "3"], 1):
        beamline.start(name, number * 100)
        beamline.pulse(number * 100 + 1, number)
        if number < 3:
            beamline.stop(name, number * 100 + 50)
    beamline.capture(run_transition=transition, output_name="out", until_caught_up=transition != "stop")
    assert beamline.sql("SELECT name, run_name, spectrum FROM neutron.workspaces ORDER BY 1") == expected


def test_stop_waits_out_the_grace_for_late_events_and_the_next_capture_takes_the_next_run(beamline):
    now = time.time() - T0
    beamline.start("1", now - 10)
    beamline.pulse(now - 9, 1)
    with beamline.running("--run-transition", "stop", "--grace", "3") as process:
        beamline.wait_for_events(1)
        beamline.send("runInfo", wire.run_stop("someone else's", 0))
        beamline.send("runInfo", wire.run_stop("1", 0))
        hear(process, "run 1 has ended")
        beamline.send("events", events(now - 8, 2), partition=1)
        assert ended(process)["ending"] == "run 1 ended"
    assert beamline.by_run() == {"1": [1, 2]}
    beamline.start("2", time.time() - T0, stop_ms=round(time.time() * 1000) + 1000)
    assert beamline.capture(run_transition="stop", until_caught_up=False, grace=0).ending == "run 2 ended"


def test_stop_from_now_passes_over_a_run_that_was_already_over(beamline):
    beamline.start("1", 0)
    beamline.stop("1", 10)
    assert beamline.capture(start_from="now", run_transition="stop").ending == "caught up"
    assert beamline.sql("SELECT finished FROM neutron.runs") == [(True,)]


def test_far_future_times_neither_stall_a_run_nor_end_it_early(beamline):
    far = 200 * 365 * 86400
    beamline.start("1", 0, stop_ms=ms(far))
    beamline.pulse(far, 9, sent=3000)
    beamline.send("runInfo", wire.run_stop("1", ms(far)))
    beamline.pulse(1, 1, partition=1)
    beamline.start("2", 10)
    beamline.stop("2", 20)
    assert beamline.capture(run_transition="stop", until_caught_up=False).ending == "run 1 ended"
    assert beamline.by_run() == {"1": [1], None: [9]}


def test_periods_get_a_workspace_each_and_a_pulses_charge_counts_once(beamline):
    def isis(at, period, *pixels):
        facts = {"period_number": period, "run_state": 1, "proton_charge": 0.5}
        return serialise_ev42("dae", 0, ns(at), [150_000] * len(pixels), list(pixels), facts)

    beamline.start("1", 0, n_periods=2)
    beamline.send("events", isis(1, 0, 5), isis(1, 0, 5), isis(2, 1, 6), events(3, 6, tof_ns=199_999))
    beamline.send("events", wire.pu00("dae", 0, ns(3), 1, 0.25), partition=2)
    beamline.capture(output_name="out")
    pulses = (
        "SELECT period, proton_charge, events FROM neutron.pulses WHERE run_name = '1' ORDER BY pulse_time"
    )
    assert beamline.sql(pulses) == [(0, 0.5, 2), (1, 0.5, 1), (1, 0.25, 1)]
    shown = "SELECT name, spectrum, x_low, x_high, counts FROM neutron.workspaces ORDER BY 1"
    assert beamline.sql(shown) == [("out_1", 5, 100, 200, 2), ("out_2", 6, 100, 200, 2)]


def test_spectra_count_as_numpy_does_and_keep_monitors_apart(new_beamline):
    beamline, random = new_beamline(monitors=1), np.random.default_rng(1)
    flight, pixels = random.integers(-500_000, 2_000_000, 5000), random.integers(0, 4, 5000)
    beamline.start("1", 0)
    beamline.send("events", wire.ev44("bank", 0, [ns(1)], [0], flight, pixels))
    beamline.send("monitors", wire.ev44("m1", 0, [ns(1)], [0], [1, 2], []), events(1, 0, source="m2"))
    beamline.capture(tof_bin_us=250)
    expected, *_ = np.histogram2d(pixels, flight, [np.arange(5), np.arange(-2, 9) * 250_000])
    found = "SELECT counts FROM neutron.spectra WHERE monitor IS NULL ORDER BY spectrum, tof_low_ns"
    assert [counts for (counts,) in beamline.sql(found)] == expected.ravel().tolist()
    monitors = "SELECT monitor, spectrum, counts FROM neutron.spectra WHERE monitor NOTNULL ORDER BY 1"
    assert beamline.sql(monitors) == [("m1", None, 2), ("m2", 0, 1)]


@pytest.mark.parametrize(
    ("event_ids", "ids", "expected"),
    [
        ("spectra", (7, 8, 8), [(7, 1, [1, 2]), (8, 2, [3])]),
        ("detectors", (1, 2, 3), [(7, 2, [1, 2]), (8, 1, [3])]),
    ],
)
def test_the_detector_spectrum_map_ties_spectra_to_pixels(beamline, event_ids, ids, expected):
    beamline.start("1", 0, structure=structure(2), spectrum_map=([8, 7, 7], [3, 1, 2]))
    beamline.pulse(1, *ids)
    beamline.capture(event_ids=event_ids)
    joined = "neutron.spectra JOIN neutron.pixels USING (run_id, spectrum)"
    assert (
        beamline.sql(
            f"SELECT spectrum, counts, list(pixel_id ORDER BY pixel_id) FROM {joined} GROUP BY ALL ORDER BY 1"
        )
        == expected
    )


def test_runs_with_one_geometry_share_its_rows_and_a_broken_one_stops_nothing(beamline):
    for name, text in [("1", structure(2)), ("2", structure(2)), ("3", '{"children": [')]:
        beamline.start(name, int(name), structure=text)
    beamline.pulse(4, 1)
    summary = beamline.capture()
    assert not summary.failed
    assert "run 3: nexus_structure cannot be read" in summary.notices[-1]
    assert beamline.by_run() == {"3": [1]}
    placed = beamline.sql("SELECT run_name, x, y, z, shape FROM neutron.pixels WHERE pixel_id = 2 ORDER BY 1")
    assert placed == [(name, 0.25, -0.25, 4, "mesh") for name in "12"]
    assert beamline.sql("SELECT count(*) FROM neutron.geometries") == [(4,)]


@pytest.mark.parametrize(
    ("accumulation", "expected"),
    [(None, [(1, 0, 8), (1, 1, 10)]), ("append", [(1, 0, 2), (1, 1, 4), (2, 0, 8), (2, 1, 10)])],
)
def test_histograms_are_never_summed(new_beamline, accumulation, expected):
    beamline = new_beamline(eventSum=2)
    beamline.start("1", 0)
    beamline.send("eventSum", histogram(200 * 365 * 86400, [[9, 9], [9, 9]]), sent=0.5)
    beamline.send("eventSum", histogram(1, [[1, 2], [1, 2]]), sent=1)
    beamline.capture(listener="histo", accumulation=accumulation)
    beamline.stop("1", 10)
    beamline.send("eventSum", histogram(11, [[3, 4], [5, 6]]), sent=11)
    beamline.send("eventSum", histogram(5, [[2, 3], [2, 3]]), partition=1, sent=12)
    beamline.capture(listener="histo", accumulation=accumulation)
    assert beamline.sql(COUNTS) == [(f"{beamline.name}_histo", "1", *row) for row in expected]
    bins = "SELECT spectrum, x_low, x_high, counts FROM neutron.histograms WHERE run_name = '1' ORDER BY ALL"
    assert beamline.sql(bins) == [(0, 0, 10, 3), (0, 10, 20, 5), (1, 0, 10, 4), (1, 10, 20, 6)]


def test_the_mapping_file_catches_up_while_a_capture_runs_on_a_quiet_stream(beamline):
    beamline.pulse(1, 1)
    with beamline.running() as process:
        wait_until((beamline.lake / "buslake.duckdb").exists)
        with duckdb.connect(beamline.lake / "buslake.duckdb", read_only=True) as client:
            assert client.sql("SELECT pixel_id FROM neutron.events").fetchall() == [(1,)]
        assert process.poll() is None


@pytest.mark.parametrize("listener", ["event", "histo"])
def test_both_live_pictures_are_drawn_without_a_run_or_geometry(beamline, listener):
    beamline.send("events", wire.ev44("bank", 0, [ns(1)], [0], [10**6, 10**7], [1, 2]))
    beamline.send("eventSum", histogram(1, [[1, 2], [3, 4]]))
    drawn = []
    capture.run(
        beamline.settings(listener=listener),
        Runner(),
        watch=lambda live: drawn.extend(draw_pictures(live)),
    )
    assert [(key, png[1:4]) for key, _, png in drawn] == [
        ("detector-image", b"PNG"),
        ("tof-spectrum", b"PNG"),
    ]


def test_adding_histograms_is_refused(beamline):
    result = cli(*beamline.arguments("--listener", "histo", "--accumulation", "Add"), status=2)
    assert "histograms are cumulative" in result.stderr


def test_both_listeners_and_two_instruments_share_a_lake_without_mixing(new_beamline):
    first, second = new_beamline(), new_beamline()
    for beamline, name, pixel in ((first, "a", 1), (second, "b", 2)):
        beamline.start(name, 0)
        beamline.pulse(1, pixel)
        beamline.capture()
    first.send("eventSum", histogram(1, [4]))
    first.capture(listener="histo")
    assert first.by_run() == {"a": [1], "b": [2]}
    assert first.sql("SELECT run_name FROM neutron.runs ORDER BY 1") == [("a",), ("b",)]
    totals = dict(first.sql("SELECT name, sum(counts) FROM neutron.workspaces GROUP BY 1"))
    assert totals == {first.name: 1, f"{first.name}_histo": 4, second.name: 1}
