"""Distances, angles and converted times of captured runs, and runs that are placed as their logs arrive."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from buslake.demo import neutron_wire as wire
from buslake.jobs.runner import Runner
from buslake.jobs.upkeep import repair
from buslake.jobs.upkeep.settings import RepairSettings
from tests.neutron.beamline import Beamline, ns
from tests.neutron.samples import IDF, chain, dataset, detector, group, instrument, step
from tests.support import cli, sql

ROOT = Path(__file__).parents[3]
SOURCE, SAMPLE, MONITOR = np.array([[0.5, 0, -12], [0, 0, 3], [0.1, 0, 0]])


def at(name, nx_class, position, *children):
    shift = step("first", "translation", 1, list(position), "m")
    return group(name, nx_class, dataset("depends_on", "chain/first"), chain(shift), *children)


def manual_queries():
    return re.findall(r"```sql\n(.*?)```", (ROOT / "docs/neutron-geometry.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def counted(kafka, tmp_path_factory):
    """A run of random events on an instrument whose beam is off the z axis, and whose monitor has no id."""
    random = np.random.default_rng(0)
    run = Beamline(kafka, tmp_path_factory.mktemp("reduction") / "lake", monitors=1)
    run.places = random.uniform(-0.5, 0.5, (50, 3)) + np.array([0, 0, 7])
    offsets = [dataset(f"{axis}_pixel_offset", run.places[:, i].tolist()) for i, axis in enumerate("xyz")]
    stream = {"module": "ev44", "config": {"source": "monitor1", "topic": run.topic("monitors")}}
    structure = instrument(
        group("bank", "NXdetector", dataset("detector_number", list(range(50))), *offsets),
        at("moderator", "NXsource", SOURCE),
        at("can", "NXsample", SAMPLE),
        at("beam_monitor", "NXmonitor", MONITOR, group("events", "NXevent_data", stream)),
    )
    run.ids, run.tof = random.integers(0, 51, 5000), random.integers(5e6, 70e6, 5000)  # id 50 is no pixel
    run.monitor_tof = random.integers(3e6, 30e6, 3000)
    run.start("1001", 0, structure=json.dumps(structure))
    run.send("events", wire.ev44("bank", 0, [ns(1)], [0], run.tof, run.ids))
    run.send("monitors", wire.ev44("monitor1", 0, [ns(1)], [0], run.monitor_tof, [1] * 3000))
    run.capture()
    return run


def by_scippneutron(positions, tof_ns, *names, scatter=True):
    sc, scn = pytest.importorskip("scipp"), pytest.importorskip("scippneutron")
    coords = {
        "tof": sc.array(dims=["event"], values=tof_ns / 1000, unit="us"),
        "position": sc.vectors(dims=["event"], values=positions, unit="m"),
        "source_position": sc.vector(SOURCE, unit="m"),
        "sample_position": sc.vector(SAMPLE, unit="m"),
    }
    graphs = scn.conversion.graph
    graph = {**graphs.beamline.beamline(scatter=scatter), **graphs.tof.elastic("tof")}
    events = sc.DataArray(sc.ones(dims=["event"], shape=[len(tof_ns)]), coords=coords)
    columns = [events.transform_coords(name, graph).coords[name].values for name in names]
    return np.stack(np.broadcast_arrays(*columns), axis=1)


def test_events_get_the_wavelength_spacing_and_q_that_scippneutron_gives(counted):
    known = np.flatnonzero(counted.ids < 50)
    known = known[np.lexsort((counted.ids[known], counted.tof[known]))]
    names = ("L1", "L2", "two_theta", "wavelength", "dspacing", "Q")
    expected = by_scippneutron(counted.places[counted.ids[known]], counted.tof[known], *names)
    found = counted.sql(
        "SELECT l1, l2, two_theta, wavelength, d_spacing, q FROM neutron.converted_events"
        " WHERE NOT is_monitor ORDER BY pixel_id = 50, tof_ns, pixel_id"
    )
    np.testing.assert_allclose(np.array(found[: len(known)]), expected, rtol=1e-8)
    assert found[len(known) :] == [(None,) * 6] * (5000 - len(known))


def test_a_monitor_is_found_by_its_stream_and_not_by_a_pixels_id(counted):
    flights = np.sort(counted.monitor_tof)
    expected = by_scippneutron([MONITOR] * 3000, flights, "wavelength", scatter=False)
    found = counted.sql(
        "SELECT wavelength FROM neutron.converted_events WHERE is_monitor AND q IS NULL ORDER BY 1"
    )
    np.testing.assert_allclose(found, expected, rtol=1e-8)
    assert counted.sql("SELECT kind, name, z, source FROM neutron.components ORDER BY flight_path") == [
        ("source", "moderator", -12, None),
        ("monitor", "beam_monitor", 0, "monitor1"),
        ("sample", "can", 3, None),
    ]


def test_spectra_are_converted_at_the_middles_and_edges_of_their_bins(counted):
    rows = counted.sql(
        "SELECT spectrum, tof_low_ns, counts, wavelength_low, q FROM neutron.converted_spectra"
        " WHERE monitor IS NULL AND spectrum < 50"
    )
    spectra, lows, counts, wavelengths, q = np.array(rows).T
    places = counted.places[spectra.astype(int)]
    np.testing.assert_allclose(wavelengths, by_scippneutron(places, lows, "wavelength")[:, 0], rtol=1e-8)
    np.testing.assert_allclose(q, by_scippneutron(places, lows + 50_000, "Q")[:, 0], rtol=1e-8)
    assert counts.sum() == (counted.ids < 50).sum()


def test_the_manuals_intensity_is_that_of_a_reduction_in_numpy(counted):
    edges = np.linspace(2, 12, 101)
    known = counted.ids < 50
    l2, angle = by_scippneutron(counted.places, np.ones(50), "L2", "two_theta").T
    wavelength = by_scippneutron(counted.places[counted.ids[known]], counted.tof[known], "wavelength")[:, 0]
    incident = by_scippneutron([MONITOR] * 3000, counted.monitor_tof, "wavelength", scatter=False)
    flux = np.histogram(incident, edges)[0]
    counts = np.histogram2d(counted.ids[known], wavelength, [np.arange(51), edges])[0] * (flux > 0)
    bins = (4 * np.pi * np.sin(angle / 2)[:, None] / (edges[:-1] + 0.05) // 0.01).astype(int).ravel()
    expected = np.bincount(bins, np.outer(np.cos(angle) / l2**2, flux).ravel())
    seen = np.flatnonzero(expected)
    intensity = np.bincount(bins, counts.ravel())[seen] / expected[seen]
    found = np.array(counted.sql(manual_queries()[0]))
    assert len(seen) > 20
    np.testing.assert_allclose(found[:, :2], np.stack([(seen + 0.5) * 0.01, intensity], axis=1))


def test_the_manuals_intensity_stays_the_same_when_a_run_is_repeated_under_its_name(beamline):
    places = at("moderator", "NXsource", SOURCE), at("monitor1", "NXmonitor", (0, 0, 0.1))
    structure = json.dumps(
        instrument(at("bank", "NXdetector", (0.1, 0, 0), dataset("detector_number", 1)), *places)
    )
    intensities = []
    for start in (0, 20):
        beamline.start("1001", start, structure=structure)
        beamline.pulse(start + 1, 1, 1, tof_ns=10**7)
        beamline.pulse(start + 1, 1, tof_ns=10**7, source="monitor1")
        beamline.capture(grace=0)
        intensities += [intensity for _, intensity, _ in beamline.sql(manual_queries()[0])]
    assert intensities == pytest.approx([intensities[0]] * 2)


def test_the_manuals_unwrapping_adds_whole_periods(counted):
    found = counted.sql(
        f"SELECT unwrapped_wavelength FROM ({manual_queries()[1].strip(';' + chr(10))}) WHERE pixel_id = 7"
    )
    flights = counted.tof[counted.ids == 7] - 1.43e6
    early, late = (
        by_scippneutron([counted.places[7]] * len(flights), flights + added, "wavelength")[:, 0]
        for added in (0, 1e9 / 14)
    )
    assert (early < 3).any()
    np.testing.assert_allclose(
        np.sort(found, axis=None), np.sort(np.where(early < 3, late, early)), rtol=1e-6
    )


def test_angles_follow_the_axes_of_the_definition_and_a_spectrum_has_their_mean(beamline, tmp_path):
    frame = '<reference-frame><along-beam axis="x"/><pointing-up axis="z"/></reference-frame>'
    (tmp_path / f"{beamline.name}_Definition.xml").write_text(f"""<instrument><defaults>{frame}</defaults>
        <component type="source"><location x="-10"/></component><type name="source" is="Source"/>
        <component type="can"><location x="1"/></component><type name="can" is="SamplePos"/>
        <component type="monitor" idlist="monitor"><location x="-3"/><location x="-5" name="monitor2"/></component>
        <type name="monitor" is="monitor"/>
        <component type="pixel" idlist="ids"><location x="2" y="1"/><location x="1" z="2"/></component>
        <type name="pixel" is="detector"/><idlist idname="ids" start="11" end="12"/>
        <idlist idname="monitor" start="9" end="10"/></instrument>""")
    beamline.start("1", 0, spectrum_map=([1, 2, 2], [9, 11, 12]))
    beamline.pulse(1, 1, 2)
    beamline.pulse(2, 1, source="monitor2")  # with the id of the other monitor
    beamline.capture(idf_folder=str(tmp_path))
    angles = "l1, l2, degrees(two_theta), degrees(phi)"
    assert beamline.sql(f"SELECT {angles} FROM neutron.pixels ORDER BY pixel_id") == [
        (11, -4, None, None),
        (11, -6, None, None),
        pytest.approx((11, math.sqrt(2), 45, 0)),
        pytest.approx((11, 2, 90, 90)),
    ]
    assert beamline.sql(f"SELECT {angles} FROM neutron.converted_events ORDER BY pulse_time, pixel_id") == [
        (11, -4, None, None),
        pytest.approx((11, 1 + math.sqrt(2) / 2, 67.5, 45)),
        (11, -6, None, None),
    ]


def test_the_real_sans2d_is_seen_from_its_sample(beamline, shared, tmp_path):
    text = (shared / "neutron/idf/SANS2D_Definition.xml").read_text().replace("2014-02-01", "2100-01-01")
    (tmp_path / f"{beamline.name}_Definition.xml").write_text(text)
    beamline.start("1", 0)
    beamline.capture(idf_folder=str(tmp_path))
    x, y = np.meshgrid(*[np.arange(192) * 0.0051 - 0.48705] * 2)
    expected = np.median(np.arctan2([np.hypot(x, y), np.hypot(x + 1.1, y)], 4))
    found = beamline.sql("SELECT median(two_theta), max(l1) FROM neutron.pixels")
    assert found == [pytest.approx((expected, 19.281))]
    assert beamline.sql("SELECT idf FROM neutron.run_starts") == [(text.lstrip(),)]


def on_a_carriage(beamline):
    config = {"source": "carriage", "topic": beamline.topic("sampleEnv"), "value_units": "mm"}
    motor = group(
        "first",
        "NXlog",
        {"module": "f144", "config": config},
        transformation_type="translation",
        vector=[0, 0, 1],
    )
    return json.dumps(instrument(detector(chain(motor))))


def test_a_capture_that_joins_a_run_finds_its_motor_and_keeps_it_through_a_repair(beamline):
    beamline.send("sampleEnv", wire.f144("carriage", ns(-200_000), 2500), sent=-200_000)
    beamline.start("1", 0, structure=on_a_carriage(beamline))
    beamline.stop("1", 10)
    beamline.capture(start_from="start-of-run", grace=0)
    placed = "SELECT z, l2 FROM neutron.pixels WHERE pixel_id = 1"
    assert beamline.sql(placed) == [(2.5, pytest.approx(math.hypot(2.5, 0.1)))]
    (file,) = beamline.lake.glob("neutron/geometries/**/*.parquet")
    file.unlink()
    repair.run(RepairSettings(lake=beamline.lake), Runner())
    assert beamline.sql(placed) == []
    beamline.capture()
    assert beamline.sql(placed) == [(2.5, pytest.approx(math.hypot(2.5, 0.1)))]


def test_a_streamed_motor_places_each_run_by_its_value_at_the_start(beamline):
    structure = on_a_carriage(beamline)
    for name, start in [("none", -900_000), ("late", -500_000), ("rests", 0), ("moves", 20)]:
        beamline.start(name, start, structure=structure, spectrum_map=([5, 6], [1, 2]))
        beamline.stop(name, start + 10)
    beamline.start("open", 40, structure=structure)
    values = {-499_995: 1000, -400_000: 2000, 15: 7000, 20: 3000, 25: 4000}
    beamline.send("sampleEnv", *(wire.f144("carriage", ns(time), value) for time, value in values.items()))
    beamline.capture(grace=0)
    placed = (
        "SELECT run_name, z, spectrum, geometry_note FROM neutron.pixels JOIN neutron.runs USING (run_name)"
    )
    placed += " WHERE pixel_id = 1 ORDER BY start_time"
    assert beamline.sql(placed) == [
        ("none", None, 5, "the log carriage has no value, so what it moves is not placed"),
        (
            "late",
            1,
            5,
            "the log carriage has no value at the run's start, so positions are for its first, 1000",
        ),
        ("rests", 2, 5, None),
        ("moves", 3, 5, "the log carriage moves during the run, and positions are for 3000"),
        ("open", 4, 1, None),
    ]
    beamline.send("sampleEnv", wire.f144("carriage", ns(39), 5000))  # it comes late
    beamline.capture()
    assert beamline.sql(placed)[-1] == ("open", 5, 1, None)
    assert beamline.sql("SELECT count(*) FROM neutron.geometries") == [(10,)]
    cli("verify", beamline.lake)


def test_a_definitions_parameter_takes_its_statistic_of_a_block_when_the_run_ends(beamline, tmp_path):
    log = '<logfile id="height" eq="value/1000" extract-single-value-as="last_value"/>'
    file = tmp_path / f"{beamline.name}_Definition.xml"
    file.write_text(
        IDF.replace('name="rear"/>', f'name="rear"><parameter name="y">{log}</parameter></location>')
    )
    beamline.start("1", 0)
    beamline.send(
        "sampleEnv", *(wire.f144("IN:X:Height", ns(t), v) for t, v in [(-1, 500), (5, 750), (11, 9)])
    )
    beamline.capture(idf_folder=str(tmp_path))
    height = "SELECT y FROM neutron.pixels WHERE pixel_id = 100"
    assert beamline.sql(height) == [(0.5,)]
    beamline.stop("1", 10)
    beamline.capture(grace=0)  # the lake has the definition
    assert beamline.sql(height) == [(0.75,)]


@pytest.mark.parametrize("upgrade", ["repair", "capture"])
def test_a_released_lake_opens_whole_and_gains_its_angles(tmp_path, request, upgrade):
    lake = shutil.copytree(ROOT / "tests/lake/format-1", tmp_path / "lake")
    pixels = "SELECT pixel_id, is_monitor, x, y, z, spectrum, shape_json FROM neutron.pixels ORDER BY ALL"
    angles = "SELECT count(*), count(two_theta) FROM neutron.converted_events WHERE NOT is_monitor"
    before = sql(lake, pixels)
    assert sql(lake, angles) == [(30, 0)]
    if upgrade == "repair":
        repair.run(RepairSettings(lake=lake), Runner())
    else:
        ((name,),) = sql(lake, "SELECT instrument FROM neutron.runs")
        Beamline(request.getfixturevalue("kafka"), lake, name).capture()
    cli("verify", lake)
    assert (sql(lake, pixels), sql(lake, angles)) == (before, [(30, 30)])
    assert sql(lake, "SELECT max(abs(two_theta - acos(z / l2))) < 1e-12 FROM neutron.pixels") == [(True,)]
