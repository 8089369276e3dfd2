"""Our readers of da00, ad00, se00, al00, ep01, un00, vc00 and df12 against the facilities' own writers."""

import base64
import json
import zlib

import numpy as np
import pytest
import streaming_data_types as public
from streaming_data_types.alarm_al00 import Severity
from streaming_data_types.area_detector_ad00 import Attribute
from streaming_data_types.dataarray_da00 import Variable
from streaming_data_types.epics_connection_ep01 import ConnectionInfo
from streaming_data_types.run_start_pl72 import DetectorSpectrumMap

from buslake.demo import neutron_wire as wire
from buslake.neutron import tables
from buslake.neutron.schemas import arrays, logs
from buslake.neutron.schemas.flatbuffer import NUMBER_TYPES
from tests.neutron.samples import SENT_MS, decoded, rows
from tests.neutron.schemas.messages import one_of_each, spectrum_map

# Written by isis-streaming-data-types 0.1.4, which cannot be installed beside ESS's package.
UN00 = bytes.fromhex(
    "18000000756e30300000000000000a0014001000080004000a0000001c000000050000000000000004000000040000006865617400"
    "000000020000006d4b0000"
)
VC00 = zlib.decompress(
    base64.b64decode(
        "eJwTYWBgKEs2MGBg4GKQYOBh4GBgAbIYGESAmJWBoYGdAQEUgLiGkYEhB4gTgDgEiD2A2AaIDYBYBYglgJgHiBmA+AuQegHEd4D4AhAf"
        "AeIdQLwGiBcA8RQg7gCZCcQFQJwCxBFA7APEDkBsAsQaQCwDxAJAzMIw8gAo/JMz8gsKUovA/k/LTMsHiQMA0D0TwQ=="
    )
)


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_arrays_of_every_number_type_keep_their_values(dtype):
    limits = np.finfo(dtype) if dtype[0] == "f" else np.iinfo(dtype)
    values = np.array([limits.min, 1, limits.max], dtype)
    contents = decoded(
        public.serialise_da00("a", 1, [Variable("signal", values, ["x"])]),
        public.serialise_ad00("b", 1, 1, values),
        public.serialise_se00("c", 0, 10, 1, 0, values),
    )
    expected = values.astype(float).tolist()
    assert rows(contents, tables.HISTOGRAM_MESSAGES, "counts") == [(expected,)]
    assert rows(contents, tables.IMAGES, "pixels") == [(expected,)]
    samples = rows(contents, tables.LOGS, "value", "value_text")
    assert [json.loads(text) if text else value for value, text in samples] == values.tolist()


def test_da00_is_a_histogram_that_keeps_its_other_variables():
    counts = np.arange(6.0).reshape(2, 3)
    variables = [
        Variable("tof", np.array([0, 5, 10, 15]), ["tof"], unit="ms"),
        Variable("signal", counts, ["bank", "tof"], unit="counts"),
        Variable("errors", counts / 2, ["bank", "tof"]),
        Variable("start_time", 2**60 + 1, unit="ns"),
        Variable("mode", "Öffen"),
    ]
    columns = ("source", "time", "shape", "labels", "units", "edges", "counts", "errors", "info")
    ((*found, info),) = rows(
        decoded(public.serialise_da00("m", 9, variables)), tables.HISTOGRAM_MESSAGES, *columns
    )
    by_bin = counts.T.ravel()
    assert found == [
        "m",
        9,
        [3, 2],
        ["tof", "bank"],
        ["ms", ""],
        [[0, 5, 10, 15], []],
        [*by_bin],
        [*by_bin / 2],
    ]
    assert {name: (each["unit"], each.get("value")) for name, each in json.loads(info).items()} == {
        "tof": ("ms", None),
        "signal": ("counts", None),
        "errors": ("", None),
        "start_time": ("ns", 2**60 + 1),
        "mode": ("", "Öffen"),
    }


@pytest.mark.parametrize(
    ("variables", "shape", "counts"),
    [
        ([Variable("signal", 7)], [1], [7]),
        ([Variable("signal", np.ones((1, 2)))], [1, 2], [1, 1]),
        ([Variable("x", np.arange(3), ["x"]), Variable("data", np.array([8, 9]), ["x"])], [2], [8, 9]),
    ],
)
def test_da00_needs_neither_axes_nor_the_usual_names(variables, shape, counts):
    contents = decoded(public.serialise_da00("m", 9, variables))
    assert rows(contents, tables.HISTOGRAM_MESSAGES, "shape", "counts") == [(shape, counts)]


def test_da00_errors_may_be_named_as_in_nexus():
    payload = da00(Variable("signal_errors", np.ones(2), ["x"]), Variable("signal", np.full(2, 4), ["x"]))
    assert rows(decoded(payload), tables.HISTOGRAM_MESSAGES, "counts", "errors") == [([4, 4], [1, 1])]


@pytest.mark.parametrize(
    ("axes", "order"),
    [
        (["x", "y"], ["x", "y"]),
        (["x", "y", "time_of_flight"], ["time_of_flight", "x", "y"]),
        (["spectrum", "Period", "TOF"], ["TOF", "Period", "spectrum"]),
        (["period", "spectrum", "wavelength"], ["wavelength", "period", "spectrum"]),
        (["period", "detector_number", "wavelength"], ["wavelength", "period", "detector_number"]),
        (["bank", "time channel"], ["time channel", "bank"]),
        (["cutoff", "t"], ["t", "cutoff"]),
    ],
)
def test_axes_go_by_their_labels_and_units(axes, order):
    signal = Variable("signal", np.ones([2] * len(axes)), axes)
    payload = public.serialise_da00("m", 9, [signal, Variable("t", np.arange(3), ["t"], unit="us")])
    assert rows(decoded(payload), tables.HISTOGRAM_MESSAGES, "labels") == [(order,)]


def test_ad00_keeps_its_shape_its_attributes_and_text():
    attributes = [
        Attribute("gain", "of the camera", "pv", 2.5),
        Attribute("roi", "", "", np.array([1, 2], "u2")),
    ]
    contents = decoded(
        public.serialise_ad00("cam", 7, 9, np.arange(6, dtype="u2").reshape(2, 3), attributes),
        public.serialise_ad00("cam", 8, 0, "closed"),
    )
    assert rows(contents, tables.IMAGES, "image_id", "time", "shape", "pixels", "text") == [
        (7, 9, [2, 3], [*range(6)], None),
        (8, SENT_MS * 10**6, [6], None, "closed"),
    ]
    assert json.loads(rows(contents, tables.IMAGES, "attributes")[0][0]) == {
        "gain": {"description": "of the camera", "source": "pv", "value": 2.5},
        "roi": {"description": "", "source": "", "value": [1, 2]},
    }


def test_se00_samples_get_their_own_times_to_the_nanosecond():
    t = 1_700_000_000_000_000_001
    contents = decoded(
        *(public.serialise_se00("s", place, t, 10, 0, [1, 2, 3], place) for place in range(4)),
        public.serialise_se00("s", 4, t, 10, 0, [1, 2], value_timestamps=[t + 7, t + 9]),
        public.serialise_se00("s", 5, t, 0, 0, [1, 2]),
        public.serialise_se00("s", 6, t, 10, 0, np.zeros(0)),
    )
    found = rows(contents, tables.LOGS, "channel", "time", "value", "value_array")
    shifts = [[0, 10, 20], [0, 10, 20], [-10, 0, 10], [-20, -10, 0], [7, 9]]
    timed = [
        (channel, t + shift, i + 1, None)
        for channel, each in enumerate(shifts)
        for i, shift in enumerate(each)
    ]
    assert (found, contents.rejects) == ([*timed, (5, t, None, [1, 2])], [])


def test_alarms_connections_units_and_masks_carry_their_fields():
    contents = decoded(
        *(public.serialise_al00("pv", 3, severity, "HIHI") for severity in Severity),
        *(public.serialise_ep01(4, status, "pv", "forwarder") for status in ConnectionInfo),
        UN00,
        VC00,
    )
    assert rows(contents, tables.ALARMS, "source", "time", "severity", "message") == [
        ("pv", 3, name, "HIHI") for name in ("NO_ALARM", "MINOR", "MAJOR", "INVALID")
    ]
    assert rows(contents, tables.CONNECTIONS, "source", "time", "status", "service_id") == [
        ("pv", 4, status.name, "forwarder") for status in ConnectionInfo
    ]
    assert rows(contents, tables.LOG_UNITS, "source", "time", "unit") == [("heat", 5, "mK")]
    assert rows(contents, tables.VETO_MASKS, "time", "mask", "names") == [
        (7, 0x80000005, ["fifo", "chopper", *[""] * 30])
    ]


def test_df12_is_the_table_that_a_run_start_embeds():
    mapping = DetectorSpectrumMap(np.array([1, 2]), np.array([11, 12]), 2)
    start = public.serialise_pl72("job", "f.nxs", 5000, detector_spectrum_map=mapping)
    root = public.run_start_pl72.RunStart.RunStart.GetRootAsRunStart(start, 0)
    payload = root.DetectorSpectrumMap()._tab.Pos.to_bytes(4, "little") + b"df12" + start[8:]
    found = rows(decoded(payload), tables.SPECTRUM_MAPS, "time", "spectra", "detectors")
    assert found == [(SENT_MS * 10**6, [1, 2], [11, 12])]


def da00(*variables):
    return public.serialise_da00("s", 1, list(variables))


def ad00(shape, data, code=1):
    return wire.encode("ad00", {0: "s", 3: np.array(shape, "i8"), 4: np.int8(code), 5: np.zeros(data, "u1")})


def one_variable_many_times():
    payload = bytearray(wire.encode("da00", {0: "s", 2: [{}] * 49 + [{0: "x", 7: np.zeros(5000, "u1")}]}))
    vector = payload.index((50).to_bytes(4, "little")) + 4
    offsets = np.frombuffer(payload, "<u4", 50, vector)
    offsets[:] = offsets[-1] + 4 * np.arange(50)[::-1]
    return bytes(payload)


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (da00(Variable("note", "text")), "no variable of numbers"),
        (da00(Variable("signal", 1), Variable("signal", 2)), "one name"),
        (da00(Variable("signal", np.ones(2), ["x", "y"])), "does not fit the axes"),
        (da00(Variable("signal", np.ones(2)), Variable("errors", np.ones(3))), "differ in length"),
        (da00(Variable("signal", np.ones([1] * 9))), "more than 8 dimensions"),
        (wire.encode("da00", {0: "s", 2: [{}] * 1001}), "over 1,000 variables"),
        (one_variable_many_times(), "times the bytes of the message"),
        (ad00([2, 2], 3), "do not fill the shape"),
        (ad00([-1, -3], 3), "do not fill the shape"),
        (ad00([1], 3, code=2), "no whole number of int16"),
        (ad00([1], 1, code=11), "no known type"),
        (ad00([101], 101), "limit of 100 values"),
        (public.serialise_se00("s", 0, 5, 0, 0, [1, 2], value_timestamps=[1]), "differ in length"),
        (public.serialise_se00("s", 0, 5, 1e300, 0, [1, 2], 1), "1970 to 2261"),
        (public.serialise_se00("s", 0, 5, 1, 0, [1] * 101), "limit of 100"),
        (wire.encode("al00", {0: "s", 2: np.int16(-1)}), "severity is none"),
        (wire.encode("ep01", {1: np.int16(2)}), "required field source_name"),
        (wire.encode("vc00", {2: [""] * 33}), "more than 32"),
        (spectrum_map([1, 2], [1]), "differ in length"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_message_is_refused_with_its_reason_and_its_neighbours_are_not(
    payload, reason, monkeypatch
):
    monkeypatch.setattr(arrays, "MAX_VALUES", 100)
    monkeypatch.setattr(logs, "MAX_SAMPLES", 100)
    good = one_of_each(1)
    contents = decoded(*good, payload, *good)
    (reject,) = contents.rejects
    assert reason in reject.reason
    stored = {at for table, _ in contents.rows for (at,) in rows(contents, table, "kafka_offset")}
    assert stored == set(range(2 * len(good) + 1)) - {len(good)}
