"""Streams laid out as ESS and ISIS send them give the right numbers, on Apache Kafka."""

import json

import numpy as np
import pytest
import streaming_data_types as public
from streaming_data_types.dataarray_da00 import Variable

from buslake.demo import neutron_wire as wire
from tests.neutron import manual
from tests.neutron.beamline import events, ns
from tests.neutron.samples import dataset, group, instrument
from tests.neutron.schemas.messages import alarm, by_period, frame, spectrum_map, unit, veto_mask

BANK = group(
    "bank",
    "NXdetector",
    dataset("detector_number", [11, 12, 13, 14, 15]),
    dataset("x_pixel_offset", [1, 2, 3, 4, 5], units="m"),
    dataset("y_pixel_offset", [0] * 5, units="m"),
)


def structure(*components):
    return json.dumps(instrument(BANK, *components))


def stream(schema, topic, source, **more):
    return {"module": schema, "config": {"topic": topic, "source": source, **more}}


def image(beamline):
    return {x: counts for x, _, counts in beamline.sql(manual.IMAGE)}


def test_the_image_sums_to_the_events_when_a_name_repeats_and_a_spectrum_has_four_detectors(beamline):
    mapping = ([1, 1, 1, 1, 2, 2], [11, 12, 13, 14, 15, 70])  # a monitor does not take a detector's spectrum
    monitor = group("m", "NXmonitor", dataset("detector_id", 70))
    for start in (0, 20):
        beamline.start("1001", start, structure=structure(monitor), spectrum_map=mapping)
        beamline.pulse(start + 1, *[1] * 8, 2, 99)
        beamline.stop("1001", start + 10)
    beamline.capture(grace=0)
    assert image(beamline) == {1: 4, 2: 4, 3: 4, 4: 4, 5: 2, None: 2}


def test_monitors_on_the_event_topic_are_kept_apart_however_they_are_known(beamline):
    odd_name = "cbm's {stored}, \0"
    by_source = group("m1", "NXmonitor", stream("ev44", beamline.topic("events"), odd_name))
    by_id = [group(f"m{number}", "NXmonitor", dataset("detector_id", number)) for number in (-2, 11, 70)]
    beamline.send("events", frame(1), events(1, *[11] * 100, source=odd_name))  # ahead of their run's start
    beamline.send("events", events(1, *[11] * 10, -2, -2, 70), events(1, 11, 11, 11, source="Monitor_3"))
    beamline.send("events", wire.ev44("no ids", 0, [ns(1)], [0], [5] * 4, []))
    beamline.pulse(1, 12, 70, source="bank and monitors")
    mixed = group("rear", "NXdetector", stream("ev44", beamline.topic("events"), "bank and monitors"))
    beamline.start("1001", 0, structure=structure(by_source, mixed, *by_id))
    beamline.start("other", 10)
    beamline.pulse(11, 70, source=odd_name)
    beamline.capture(grace=0)
    expected = {None: 11, odd_name: 100, "m-2": 2, "m70": 2, "Monitor_3": 3, "no ids": 4}
    for counted in ("count(*) FROM neutron.events", "sum(counts) FROM neutron.spectra"):
        assert dict(beamline.sql(f"SELECT monitor, {counted} WHERE run_name = '1001' GROUP BY 1")) == expected
    detected = "SELECT run_name, count(*) FROM neutron.events WHERE NOT is_monitor GROUP BY 1 ORDER BY 1"
    assert beamline.sql(detected) == [("1001", 11), ("other", 1)]
    assert beamline.sql("SELECT events, monitor_events FROM neutron.pulses ORDER BY 1") == [(1, 0), (11, 111)]
    assert image(beamline) == {1: 10, 2: 1}


def test_vetoed_frames_stay_in_events_and_out_of_every_count_by_the_mask_in_force(new_beamline):
    beamline, neighbour = new_beamline(vetoConfig=1), new_beamline()
    neighbour.pulse(2, 11)
    neighbour.capture()
    beamline.start("1001", 0, structure=structure())
    for at in range(1, 11):  # the first frame is good, four have bit 0 set and five bit 1
        beamline.send("events", events(at, *[11] * 10), partition=at % 3)
        beamline.send("events", frame(at, vetos=(at > 1) + (at > 5), charge=0.5))
    beamline.send("events", events(10, 1, source="monitor"))

    def counts():
        beamline.capture()
        ours = f"instrument = '{beamline.name}'"
        sums = [
            f"SELECT count(*) FROM neutron.events WHERE {ours} AND NOT vetoed",
            f"SELECT sum(counts) FROM neutron.spectra WHERE {ours}",
            f"SELECT sum(counts) FROM neutron.workspaces WHERE {ours}",
            f"SELECT sum(events + monitor_events) FROM neutron.pulses WHERE {ours}",
            f"SELECT sum(proton_charge) * 20 FROM neutron.pulses WHERE {ours}",
        ]
        return {beamline.sql(text)[0][0] for text in sums}

    assert counts() == {10}
    assert dict(beamline.sql(manual.PER_CHARGE))["1001"] == 20
    assert beamline.sql("SELECT count(*), sum(vetoed::INT) FROM neutron.events") == [(102, 91)]
    raw = "SELECT sum(raw_events), sum(raw_proton_charge) FROM neutron.pulses WHERE run_name = '1001'"
    assert beamline.sql(raw) == [(100, 5)]
    beamline.send("vetoConfig", veto_mask(4, 0b10))  # so the frames at 4 and 5 s are good
    assert counts() == {30}


def test_a_map_on_its_own_topic_serves_the_run_that_it_was_sent_for(new_beamline):
    beamline = new_beamline(detSpecMap=1)
    with_monitor = structure(*(group(f"m{n}", "NXmonitor", dataset("detector_id", n)) for n in (1, 2)))
    own = {"own": {"spectrum_map": ([1], [14])}}
    for start, name in enumerate(("unmapped", "1001", "early", "same", "own", "late")):
        beamline.start(name, start * 100, structure=with_monitor, **own.get(name, {}))
        beamline.pulse(start * 100 + 5, 1, 1, 9)
        if name != "1001":  # which is still open when the next run's map comes
            beamline.stop(name, start * 100 + 50)
    for sent, detector in ((101, 11), (199, 12), (502, 77)):
        beamline.send("detSpecMap", spectrum_map([1, 9, 1], [detector, 1, 2]), sent=sent)
    beamline.capture(grace=0)
    first = "SELECT run_name, max(pixel_id) FROM neutron.pixels WHERE spectrum = 1 GROUP BY 1"
    assert dict(beamline.sql(first)) == {
        "unmapped": 1,
        "1001": 11,
        "early": 12,
        "same": 12,
        "own": 14,
        "late": 77,
    }
    assert image(beamline) == {1: 2}
    assert beamline.sql("SELECT events, monitor_events FROM neutron.pulses WHERE run_name = '1001'") == [
        (2, 1)
    ]
    assert beamline.sql("SELECT count(*), count(spectrum) FROM neutron.pixels WHERE run_name = 'same'") == [
        (7, 3)
    ]


def test_time_of_flight_is_x_wherever_it_lies_among_the_axes(beamline):
    counts = np.arange(24).reshape(2, 3, 4)
    beamline.start("1001", 0, n_periods=2)
    beamline.send("eventSum", by_period(1, counts))
    points = Variable("frame_time", np.array([5.0, 15.0]), ["frame_time"], unit="us")
    for at in (1, 2):
        signal = Variable("signal", np.array([at, 10 * at]), ["frame_time"])
        beamline.send("eventSum", public.serialise_da00("cbm", ns(at), [signal, points]))
    beamline.capture(listener="histo", output_name="live")
    bins = [(p, s + 1, 10 * b, 10 * b + 10, "us", counts[p, s, b]) for p, s, b in np.ndindex(counts.shape)]
    columns = "period, spectrum, x_low, x_high, x_unit, counts"

    def shown(table, condition):
        return beamline.sql(f"SELECT {columns} FROM neutron.{table} WHERE {condition} ORDER BY ALL")

    assert shown("histograms", "source = 'monitors' AND error = counts / 2") == bins
    assert shown("workspaces", "name = 'live_2'") == bins[12:]
    assert shown("histograms", "source = 'cbm'") == [(0, 0, 5, 5, "us", 2), (0, 0, 15, 15, "us", 20)]
    assert beamline.sql(manual.SUMMED_HISTOGRAMS) == [("cbm", 5, 3), ("cbm", 15, 30)]


@pytest.fixture
def logs(beamline):
    def captured(columns, table="logs"):
        beamline.capture()
        return beamline.sql(f"SELECT {columns} FROM neutron.{table} ORDER BY source, time, channel")

    return captured


def test_a_value_has_the_alarm_that_was_in_force(beamline, logs):
    def f142(at, severity):
        value = {1: np.uint8(10), 2: {0: np.float64(at)}}
        return wire.encode("f142", {0: "old", **value, 3: np.uint64(ns(at)), 5: np.uint16(severity)})

    beamline.start("1001", 10)
    beamline.send("sampleEnv", *(wire.f144("temperature", ns(at), at) for at in (1, 11, 12, 13)))
    beamline.send("sampleEnv", alarm(12, "temperature", "OK"), alarm(2, "temperature", "INVALID", "UDF"))
    beamline.send("sampleEnv", alarm(0, "another", "MAJOR"), f142(11, 3), f142(12, 4), f142(13, 2))
    for at in (10.5, 11.5, 12.5):
        beamline.pulse(at, 1)
    assert logs("value, alarm_severity, alarm_message") == [
        (11, "INVALID", None),
        (12, "INVALID", None),  # 4 is "no change"
        (13, "NO_ALARM", None),
        (1, None, None),
        (11, "INVALID", "UDF"),
        (12, "NO_ALARM", ""),
        (13, "NO_ALARM", ""),
    ]
    assert beamline.sql("SELECT value, alarm_severity FROM neutron.run_logs WHERE before_start") == [
        (1, "INVALID")
    ]
    assert beamline.sql(manual.BY_TEMPERATURE) == [(12, 1)]


def test_logs_get_their_units_from_un00_or_else_from_the_run_start(beamline, logs):
    topic = beamline.topic("sampleEnv")
    for start, name in ((10, "mm"), (20, "m")):
        declared = [group(log, "NXlog", stream("f144", topic, log, value_units=name)) for log in ("a", "b")]
        beamline.start(name, start, structure=structure(*declared))
    beamline.send("sampleEnv", *(wire.f144(log, ns(at), 1) for log in "abc" for at in (1, 11, 21)), sent=1)
    beamline.send("sampleEnv", unit(15, "b", "cm"), unit(5, "c", "K"), unit(15, "c", ""))
    for channel in (1, 2):
        beamline.send("sampleEnv", public.serialise_se00("d", channel, ns(1), 0, 0, [channel]))
    units = ["mm", "mm", "m", "mm", "mm", "cm", "K", "K", None, None, None]
    assert [name for (name,) in logs("unit")] == units
    earlier = "SELECT source, channel, unit FROM neutron.run_logs WHERE before_start AND run_name = 'm' ORDER BY ALL"
    assert beamline.sql(earlier) == [
        ("a", None, "mm"),
        ("b", None, "mm"),
        ("c", None, "K"),
        ("d", 1, None),
        ("d", 2, None),
    ]
