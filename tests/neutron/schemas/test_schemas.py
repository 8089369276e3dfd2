"""Our readers against the public package's writers and readers, and against captured payloads."""

import json

import numpy as np
import pyarrow as pa
import pytest
import streaming_data_types as public
from streaming_data_types.run_start_pl72 import DetectorSpectrumMap

from buslake.demo import neutron_wire as wire
from buslake.neutron.tables import ALARMS, CHOPPERS, EVENTS, HISTOGRAM_MESSAGES, LOGS, PULSE_MESSAGES
from tests.neutron.samples import SENT_MS, decoded, rows, written_and_read

NUMBERS = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
EVENT = ("source", "pulse_time", "tof_ns", "pixel_id")


@pytest.fixture
def serialise_f142(monkeypatch):
    """The public writer, given back the two names that numpy 2 took from it."""
    monkeypatch.setattr(np, "unicode_", np.str_, raising=False)
    monkeypatch.setattr(np, "string_", np.bytes_, raising=False)
    return public.serialise_f142


def test_captured_payloads_decode_as_the_public_package_reads_them(shared):
    payloads = {path.name: path.read_bytes() for path in (shared / "neutron" / "messages").iterdir()}
    for name in ("ev42.bin", "example_ev42_fb.dat"):
        event = public.deserialise_ev42(payloads[name])
        pairs = zip(event.time_of_flight, event.detector_id, strict=True)
        assert rows(decoded(payloads[name]), EVENTS, *EVENT) == [
            (event.source_name, event.pulse_time, *p) for p in pairs
        ]
    event = public.deserialise_ev44(payloads["example_ev44_fb.dat"])
    pairs = zip(event.time_of_flight, event.pixel_id, strict=True)
    expected = [("grace", event.reference_time[0], *pair) for pair in pairs]
    assert rows(decoded(payloads["example_ev44_fb.dat"]), EVENTS, *EVENT) == expected
    everything = decoded(*payloads.values())
    assert everything.rejects == []
    assert (794, 0, True, 0.0011053680209442973) in rows(
        everything, PULSE_MESSAGES, "events", "period", "running", "proton_charge"
    )
    assert rows(everything, LOGS, "source", "value", "time") == [
        tuple(public.deserialise_f144(payloads["f144.bin"]))
    ]
    image = public.deserialise_hs01(payloads["hs01.bin"])
    assert rows(everything, HISTOGRAM_MESSAGES, "shape", "counts", "info") == [
        ([64, 200], image["data"].ravel().tolist(), image["info"])
    ]
    alarm = public.deserialise_al00(payloads["al00.bin"])
    assert rows(everything, ALARMS, "source", "time", "severity", "message") == [
        (alarm.source, alarm.timestamp_ns, alarm.severity.name.replace("OK", "NO_ALARM"), alarm.message)
    ]


def test_events_keep_the_whole_range_of_both_schemas_and_their_pulses():
    contents = decoded(
        public.serialise_ev42("old", 1, 5, [2**32 - 1], [2**32 - 2]),
        public.serialise_ev44("new", 2, [10, 20, 30], [0, 2, 2], [-(2**31), 1, 2], [3, 4, -5]),
        public.serialise_ev44("monitor", 3, [40], [0], [6], []),
        public.serialise_ev44("new", 4, [50], [0], [], []),
        wire.encode("ev42", {2: np.uint64(60)}),
    )
    assert rows(contents, EVENTS, *EVENT) == [
        ("old", 5, 2**32 - 1, 2**32 - 2),
        ("new", 10, -(2**31), 3),
        ("new", 10, 1, 4),
        ("new", 30, 2, -5),
        ("monitor", 40, 6, None),
    ]
    pulses = sorted(rows(contents, PULSE_MESSAGES, "pulse_time", "events", "kafka_offset", "period"))
    assert pulses == [
        (5, 1, 0, None),
        (10, 2, 1, None),
        (20, 0, 1, None),
        (30, 1, 1, None),
        (40, 1, 2, None),
        (50, 0, 3, None),
        (60, 0, 4, None),
    ]


@pytest.mark.parametrize("count", [1, 2, 255, 256, 257, 258, 70_000])
def test_our_parquet_pages_read_back_in_pyarrow_and_duckdb_at_any_length_and_range(count):
    random = np.random.default_rng(count)
    flight, pixels = random.choice([-(2**31), 0, 2**31 - 1], count), random.integers(0, 2**20, count)
    times, wide = random.integers(0, 2**62, count), random.choice([0, 2**32 - 1], count)
    mixed = decoded(
        wire.ev44("bänk", 0, times, np.arange(count), flight, pixels),
        wire.ev44("monitor", 0, [5], [0], flight, []),
        public.serialise_ev42("old", 0, 6, wide, wide),
    ).of(EVENTS)
    (monitor,) = decoded(wire.ev44("", 0, [7], [0], flight, [])).of(EVENTS)
    events = written_and_read(pa.concat_tables(mixed).combine_chunks(), monitor)
    assert events["source"].to_pylist() == np.repeat(["old", "bänk", "monitor", ""], count).tolist()
    assert events["pulse_time"].cast(pa.int64()).to_pylist() == [
        *[6] * count,
        *times,
        *[5] * count,
        *[7] * count,
    ]
    assert events["tof_ns"].to_pylist() == [*wide, *flight, *flight, *flight]
    assert events["pixel_id"].to_pylist() == [*wide, *pixels, *[None] * 2 * count]


def test_pu00_tells_an_absent_field_from_zero():
    contents = decoded(
        wire.pu00("dae", 1, 7, 0, 0.5), wire.encode("pu00", {0: "dae", 2: np.int64(8), 3: np.uint32(5)})
    )
    found = rows(contents, PULSE_MESSAGES, "pulse_time", "period", "proton_charge", "vetos")
    assert found == [(7, 0, 0.5, None), (8, None, None, 5)]


@pytest.mark.parametrize("dtype", NUMBERS)
def test_logs_of_every_number_type_keep_their_value(dtype, serialise_f142):
    limits = np.finfo(dtype) if dtype[0] == "f" else np.iinfo(dtype)
    values = np.array([limits.min, 1, limits.max], dtype)
    payloads = [serialise_f142(value, "pv", 9) for value in (values[2], values)]
    payloads += [public.serialise_f144("pv", value, 9) for value in (values[2], values)]
    found = rows(decoded(*payloads), LOGS, "kafka_offset", "value", "value_array", "value_text", "time")
    assert len(found) == 4
    for offset, value, array, text, time in found:
        sent = values.tolist() if offset % 2 else values[2].item()
        assert (array if offset % 2 else value, time) == (np.array(sent, float).tolist(), 9)
        assert (text and json.loads(text)) == (sent if dtype in ("i8", "u8") else None)


def test_f142_strings_alarms_and_missing_times(serialise_f142):
    contents = decoded(serialise_f142("Öffen", "pv", 0, 3, 1), serialise_f142(np.array(["a", "b"]), "pv", 5))
    assert rows(contents, LOGS, "value_text", "time", "alarm_status", "alarm_severity") == [
        ("Öffen", SENT_MS * 10**6, "HIHI", "MAJOR"),
        ('["a","b"]', 5, None, None),
    ]


def test_chopper_times_get_a_row_each():
    contents = decoded(public.serialise_tdct("a", [1, 2], 7), public.serialise_tdct("b", [3]))
    assert rows(contents, CHOPPERS, "source", "time", "sequence_counter") == [
        ("a", 1, 7),
        ("a", 2, 7),
        ("b", 3, 0),
    ]


def test_run_commands_carry_their_fields():
    mapping = DetectorSpectrumMap(np.array([1, 2]), np.array([11, 12]), 2)
    start, stop = decoded(
        public.serialise_pl72("job", "f.nxs", 5000, 9000, "42", "{}", "", "LOKI", "", '{"a":1}', mapping),
        public.serialise_6s4t("job", "42", stop_time=0),
    ).commands
    assert (start.start.name, start.start.job_id, start.start.start_ns, start.start.stop_ns) == (
        "42",
        "job",
        5 * 10**9,
        9 * 10**9,
    )
    assert start.texts == {
        "instrument_name": "LOKI",
        "nexus_structure": "{}",
        "filename": "f.nxs",
        "metadata": '{"a":1}',
    }
    assert (start.spectrum_map.spectra.tolist(), start.spectrum_map.detectors.tolist()) == ([1, 2], [11, 12])
    assert (stop.name, stop.job_id, stop.stop_ns) == ("42", "job", SENT_MS * 10**6)


@pytest.mark.parametrize("factor", [1, 10**3, 10**6])
def test_a_run_time_in_finer_units_than_the_schemas_is_recognised(factor):
    (stop,) = decoded(wire.run_stop("1", SENT_MS * factor + 5 * factor)).commands
    assert stop.stop_ns == (SENT_MS + 5) * 10**6


@pytest.mark.parametrize(
    ("serialise", "dtype"),
    [(public.serialise_hs00, t) for t in ("u4", "u8", "f4", "f8")]
    + [(public.serialise_hs01, t) for t in ("i4", "i8", "f4", "f8")],
)
def test_histograms_of_every_array_type_decode(serialise, dtype):
    axes = [
        {"length": n, "unit": f"u{n}", "label": f"l{n}", "bin_boundaries": np.arange(n + 1, dtype=dtype)}
        for n in (2, 3)
    ]
    data = np.arange(6, dtype=dtype).reshape(2, 3)
    payload = serialise(
        {
            "source": "s",
            "timestamp": 4,
            "current_shape": [2, 3],
            "dim_metadata": axes,
            "data": data,
            "errors": data * 2,
        }
    )
    found = rows(
        decoded(payload), HISTOGRAM_MESSAGES, "counts", "errors", "edges", "units", "labels", "spectra"
    )
    assert found == [
        ([*range(6)], [*range(0, 12, 2)], [[0, 1, 2], [0, 1, 2, 3]], ["u2", "u3"], ["l2", "l3"], [0, 1, 2])
    ]


def hs00(shape, data, corner=(), lengths=()):
    axes = [{0: np.uint32(n), 3: np.uint8(3), 4: {0: np.arange(n + 1.0)}} for n in lengths]
    fields = {
        2: axes,
        4: np.array(shape, "u4"),
        5: np.array(corner, "u4"),
        6: np.uint8(3),
        7: {0: np.array(data, float)},
    }
    return wire.encode("hs00", fields)


def test_mantids_histogram_layout_and_slices_are_brought_to_one_form():
    mantid = hs00([4, 2], [1, 2, 3, 10, 20, 30], lengths=[3, 2])
    piece = hs00([1, 2, 1], [5, 6], corner=[2, 1, 3], lengths=[3, 4, 5])
    assert rows(decoded(mantid, piece), HISTOGRAM_MESSAGES, "shape", "corner", "spectra", "counts") == [
        ([3, 2], [0, 0], [0, 1], [1, 10, 2, 20, 3, 30]),
        ([1, 2, 1], [2, 1, 3], [8, 13], [5, 6]),
    ]


def test_what_the_generator_writes_the_public_package_reads():
    event = public.deserialise_ev44(wire.ev44("s", 3, [7, 8], [0, 1], [1, 2], [5, 6]))
    assert [np.asarray(field).tolist() for field in event] == ["s", 3, [7, 8], [0, 1], [1, 2], [5, 6]]
    assert tuple(public.deserialise_f144(wire.f144("s", 4, 2.5))) == ("s", 2.5, 4)
    assert public.deserialise_tdct(wire.tdct("c", [1, 2])).timestamps.tolist() == [1, 2]
    start = public.deserialise_pl72(wire.pl72("r", 5, stop_ms=6, job_id="j", instrument="I", structure="{}"))
    assert (start.run_name, start.start_time, start.stop_time, start.job_id, start.instrument_name) == (
        "r",
        5,
        6,
        "j",
        "I",
    )


ONE_STRING_MANY_TIMES = bytearray(
    wire.encode("f142", {1: np.uint8(22), 2: {0: np.zeros(5000, "u4")}, 0: "x" * 5000})
)
_VECTOR = ONE_STRING_MANY_TIMES.index((5000).to_bytes(4, "little")) + 4
_STRING = ONE_STRING_MANY_TIMES.index(b"xxxx") - 4
ONE_STRING_MANY_TIMES[_VECTOR : _VECTOR + 20_000] = (
    (_STRING - _VECTOR - 4 * np.arange(5000)).astype("<u4").tobytes()
)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (b"ev44", "too short"),
        (wire.encode("\0\0\0\0", {}), "no schema id"),
        (public.serialise_ev44("detector_bank_1", 0, [1], [0], [1], [1])[:-8], "outside the message"),
        (wire.ev44("s", 0, [1, 2], [0], [1], [1]), "differ in length"),
        (wire.ev44("s", 0, [1], [0], [1, 2], [1]), "differ in length"),
        (wire.ev44("s", 0, [1], [1], [1, 2], [1, 2]), "must start at 0"),
        (wire.ev44("s", 0, [1, 2, 3], [0, 2, 1], [1, 2], [1, 2]), "never fall"),
        (wire.ev44("s", 0, [1, 2], [0, 3], [1, 2], [1, 2]), "within the events"),
        (wire.ev44("s", 0, [], [], [1], [1]), "no reference_time"),
        (wire.ev44("café", 0, [1], [0], [1], [1]).replace(b"\xc3", b"\xff"), "not UTF-8"),
        (wire.encode("ev44", {0: "s"}), "required field reference_time"),
        (public.serialise_ev42("s", 0, 15957411269133089792, [1], [1]), "1970 to 2261"),
        (wire.tdct("c", [1, 2**63]), "1970 to 2261"),
        (wire.run_stop("1", 2**64 - 1), "1970 to 2261"),
        (wire.pl72("x" * 1025, 1), "limit of 1024 bytes"),
        (wire.encode("f144", {0: "s", 2: np.uint8(21), 3: {0: "text"}}), "no known type"),
        (ONE_STRING_MANY_TIMES, "limit of 16 MiB"),
        (hs00([2, 2], [1, 2, 3]), "do not fill the shape"),
        (hs00([2**32 - 1] * 8, [1]), "do not fill the shape"),
        (hs00([1] * 9, [1]), "1 to 8 dimensions"),
        (hs00([3], [1, 2, 3], lengths=[2]), "too few bin boundaries"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_refused_with_its_reason_and_its_neighbours_are_not(payload, reason):
    good = wire.ev44("good", 0, [1], [0], [2], [3])
    contents = decoded(good, payload, good)
    (reject,) = contents.rejects
    assert reason in reject.reason
    assert (reject.offset, reject.payload) == (1, bytes(payload))
    assert rows(contents, EVENTS, *EVENT) == [("good", 1, 2, 3)] * 2
    assert {table for table, _ in contents.rows} == {EVENTS, PULSE_MESSAGES}
    assert not contents.commands
