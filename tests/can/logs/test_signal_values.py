"""The values that are read from files of decoded signals."""

import struct
from datetime import UTC, datetime, timedelta, timezone
from tempfile import TemporaryDirectory

import mdfr
import numpy as np
import pytest
from asammdf import MDF, Signal
from asammdf.blocks.v2_v3_blocks import ChannelConversion

from buslake.can.logs.formats import read_log
from tests.can.builders import START
from tests.can.signal_files import Channel, Group, channel_block, doubles, linear, octets, signal_file
from tests.can.writers import File


def columns(data):
    recording = read_log(data, "UTC")
    (table,) = recording.tables.values()
    return table.to_pydict(), recording.notices


def read(*channels):
    found, notices = columns(signal_file(Group("G", list(channels))))
    assert not notices
    del found["t"]
    return found


def version_3(signal, start=None):
    with TemporaryDirectory() as folder, MDF(version="3.30") as mdf:
        mdf.header.start_time = start or START.replace(tzinfo=UTC)
        mdf.append([signal])
        return mdf.save(f"{folder}/a.mdf").read_bytes()


def test_numbers_texts_and_conversions_equal_those_of_mdfr(tmp_path):
    rng = np.random.default_rng(0)
    channels = [
        Channel(
            f"n{kind}_{bits}",
            [rng.bytes((shift + bits + 7) // 8) for _ in range(200)],
            kind,
            bits=bits,
            shift=shift,
        )
        for kind in range(4)
        for bits, shift in ((3, 2), (8, 0), (12, 3), (16, 0), (24, 0), (32, 0), (48, 0), (64, 0))
    ]
    floats = rng.integers(0, 16, 200) / 4
    channels += [
        Channel("single", [struct.pack(">f", value) for value in floats], 5),
        doubles("ranges", floats + 0.1, conversion=(8, [0.5, 2.5], [linear(10), linear(1)])),
        doubles("steps", floats + 0.1, conversion=(6, [0.5, 1.5, 7, 1.5, 3, 8, -1], [])),
        octets("rational", range(200), conversion=(2, [1, 2, 3, 0, 1, 4], [])),
        octets("formula", range(200), conversion=(3, [], ["X^2/4-1"])),
        octets("curve", range(200), conversion=(4, [0, 0, 100, 5, 150, 50], [])),
        Channel("little", [f"ü{n:03}".encode("utf-16-le") for n in range(200)], 8),
        Channel("apart", [f"é{n}".encode() for n in range(200)], 7, is_stored_apart=True),
    ]
    (tmp_path / "a.mf4").write_bytes(signal_file(Group("G", channels)))
    reference = mdfr.Mdfr(str(tmp_path / "a.mf4"))
    reference.load_all_channels_data_in_memory()
    for name, values in read(*channels).items():
        expected = list(reference.get_channel_data(name))
        if name == "ranges":  # mdfr gives texts for any table that could hold one
            expected = [float(text) for text in expected]
        assert values == (expected if name.startswith("n") else pytest.approx(expected)), name


@pytest.mark.parametrize(("flags", "expected"), [(0, [1, 2, 3, 4, 5, 6]), (0x40, [1, 3, 5, 2, 4, 6])])
def test_each_element_of_an_array_has_its_own_value(flags, expected):
    cells = [struct.pack("<6H", *range(2, 14, 2))] * 2
    found = read(Channel("m", cells, shape=(2, 3), array_flags=flags, conversion=linear(0.5), invalid=(1,)))
    assert found.pop("m")[0] == expected
    assert found == {f"m_{n // 3}__{n % 3}_": [value, None] for n, value in enumerate(expected)}


def test_a_range_of_integers_includes_its_upper_bound_and_one_of_floats_does_not():
    steps = (6, [1, 2, 10, 3, 4, 20, -1], [])
    found = read(octets("i", [0, 2, 3, 4], conversion=steps), doubles("f", [1, 2, 3.5, 4], conversion=steps))
    assert found == {"i": [-1, 10, 20, 20], "f": [10, -1, 20, -1]}


@pytest.mark.parametrize("is_apart", [False, True])
@pytest.mark.parametrize(
    ("kind", "encoding"), [(6, "latin-1"), (7, "utf-8"), (8, "utf-16-le"), (9, "utf-16-be")]
)
def test_text_is_whole_in_every_encoding(kind, encoding, is_apart):
    texts = ["zero", "größe", ""]
    cells = [f"{text}\0x".encode(encoding).ljust(0 if is_apart else 16, b"\0") for text in texts]
    assert read(Channel("s", cells, kind, is_stored_apart=is_apart)) == {"s": texts}


def test_only_a_channel_that_labels_some_values_and_scales_others_has_a_column_of_labels():
    assert read(
        octets("v", [20, 255, 255], conversion=(7, [255], ["Fault", linear(0.5)]), invalid=(2,)),
        octets("w", [20, 250, 0], conversion=(8, [1, 200], [linear(2), "Off scale"])),
        octets("gear", [0, 1, 9], conversion=(7, [0, 1], ["P", "D", ""])),
    ) == {
        "v": [10, None, None],
        "v_label": [None, "Fault", None],
        "w": [40, None, None],
        "w_label": [None, "Off scale", "Off scale"],
        "gear": [0, 1, 9],
    }


def test_tables_with_texts_as_keys_are_applied():
    cells = [b"on\0", b"off"]
    assert read(
        Channel("n", cells, 7, conversion=(9, [1, -1], ["on"])),
        Channel("s", cells, 7, conversion=(10, [], ["on", "an", ""])),
    ) == {"n": [1, -1], "s": ["an", "off"]}


def test_invalid_values_are_null():
    found = read(octets("all", [1, 2], flags=1), octets("one", [1, 2], invalid=(0,)), octets("none", [1, 2]))
    assert found == {"all": [None, None], "one": [None, 2], "none": [1, 2]}


def test_canopen_times_and_dates_are_times():
    time = datetime(2024, 5, 29, 23, 59, 58, 7000)
    days = (time - datetime(1984, 1, 1)).days
    assert read(
        Channel("a", [struct.pack("<IH", 86_398_007, days), bytes(6)], 14),
        Channel("b", [struct.pack("<H5B", 58_007, 59, 0x80 | 23, 3 << 5 | 29, 5, 24), bytes(7)], 13),
    ) == {"a": [time, datetime(1984, 1, 1)], "b": [time, None]}


def test_a_channel_that_cannot_be_read_is_named_and_costs_only_itself():
    bad = [
        octets("Formula", [1], conversion=(3, [], ["open(X)"])),
        octets("Type", [1], data_type=99),
        octets("Outside", [1], bits=4000),
        Channel("Array", [bytes(4)], shape=(4,), bits=800),
    ]
    found, notices = columns(signal_file(Group("G", [*bad, octets("Good", [1])])))
    assert list(found) == ["t", "Good"]
    assert [notice.split()[1] for notice in notices] == [channel.name for channel in bad]


@pytest.mark.parametrize("formula", ['"0.5*{X}-40"', '"({X}-80)/2"'])
def test_the_formula_that_inca_writes_as_a_default_text_scales(formula):
    conversion = ChannelConversion(
        conversion_type=12, ref_param_nr=2, lower_0=255, upper_0=255, text_0=b"SNA"
    )
    conversion.referenced_blocks["default_addr"] = formula.encode()
    found, _ = columns(version_3(Signal(np.uint8([100, 255]), [0, 1], name="v", conversion=conversion)))
    assert (found["v"], found["v_label"]) == ([10, None], [None, "SNA"])


@pytest.mark.parametrize("hours", [8, 1, 0, -5, 5.5])
def test_an_mdf_3_file_that_asammdf_wrote_starts_at_its_utc_stamp(hours):
    start = START.replace(tzinfo=UTC).astimezone(timezone(timedelta(hours=hours)))
    assert columns(version_3(Signal([1.0], [0.0], name="v"), start))[0]["t"] == [START]


@pytest.mark.parametrize("summer", [0, 1])
@pytest.mark.parametrize("hours", [8, 1, -5])
def test_an_mdf_3_stamp_in_local_standard_time_is_turned_into_utc(hours, summer):
    wall = (START + timedelta(hours=hours + summer)).replace(tzinfo=UTC)
    data = bytearray(version_3(Signal([1.0], [0.0], name="v"), wall))
    data[16:24] = b"other   "
    struct.pack_into("<Qh", data, 64 + 164, (int(wall.timestamp()) - 3600 * summer) * 10**9, hours)
    assert columns(bytes(data))[0]["t"] == [START]


def test_each_member_of_an_array_of_structures_is_an_array():
    file = File(signal_file(Group("G", [Channel("s", [bytes([1, 2, 3, 4])], 10, shape=(2,))])))
    second, _ = channel_block(file, 0, octets("y", [0]), 9, 0)
    first, _ = channel_block(file, second, octets("x", [0]), 8, 0)
    struct.pack_into("<Q", file, file.index(b"##CA") + 24, first)
    found, notices = columns(bytes(file + bytes(200)))
    assert (found["x"], found["y"], found["y_1_"], notices) == ([[1, 3]], [[2, 4]], [4], [])


def test_columns_that_share_another_groups_time_channel_are_in_its_table():
    file = File(signal_file(Group("G", [octets("a", [1, 2])])))
    file[8:12], file[28:30] = b"4.20", struct.pack("<H", 420)
    channel, _ = channel_block(file, 0, octets("b", [0]), 0, 0)
    links = [0, channel, 0, 0, 0, 0, file.index(b"##CG")]
    group = file.block(b"CG", links, struct.pack("<QQHH4xII", 0, 2, 0x08, 0, 1, 0))
    column = file.block(b"DG", [0, group, file.block(b"DV", [], bytes([3, 4])), 0], bytes(8))
    struct.pack_into("<Q", file, file.index(b"##DG") + 24, column)
    found, notices = columns(bytes(file + bytes(200)))
    assert (found["a"], found["b"], notices) == ([1, 2], [3, 4], [])


def test_a_list_of_states_keeps_its_numbers_though_a_dbc_gave_it_a_factor_of_one():
    assert read(
        octets("gear", [0, 1, 9], conversion=(8, [0, 0, 1, 1], ["P", "D", linear(1)])),
        octets("heat", [0, 1, 255], conversion=(7, [0, 255], ["Open", "Short", linear(1)])),
        octets("flow", [0, 1, 2], conversion=(7, [0, 1], ["Off", "Low", linear(2)])),
    ) == {
        "gear": [0, 1, 9],
        "heat": [None, 1, None],
        "heat_label": ["Open", None, "Short"],
        "flow": [None, None, 4],
        "flow_label": ["Off", "Low", None],
    }


@pytest.mark.parametrize("formula", ["exp(X-1)*2", "max(x,2)", "X11*2"])
def test_an_mdf_3_formula_is_read_as_it_was_written(formula):
    conversion = ChannelConversion(conversion_type=10, formula=formula)
    assert columns(version_3(Signal([1.0], [0.0], name="v", conversion=conversion)))[0]["v"] == [2]


def test_the_members_of_an_invalid_structure_are_null():
    file = File(signal_file(Group("G", [Channel("s", [b"\1", b"\2"], 10, invalid=(1,))])))
    member, _ = channel_block(file, 0, octets("x", [0]), 8, 0)
    struct.pack_into("<Q", file, file.rindex(b"##CN", 0, member) + 32, member)
    assert columns(bytes(file + bytes(200)))[0]["x"] == [1, None]


@pytest.mark.parametrize(
    ("cut", "padding", "kept"),
    [(0, b"", [7, 0x0102, 0]), (1, b"\0", [7, 0x0102]), (11, b"\0", [7]), (11, b"\xff", [7])],
)
def test_padding_after_an_unfinalized_file_gives_no_false_values(cut, padding, kept):
    file = File(signal_file(Group("G", [Channel("x", [bytes(2)])])))
    file[:8], file[60] = b"UnFinMF ", 0x05
    struct.pack_into("<Q", file, file.index(b"##DG") + 40, file.block(b"DT", [], b""))
    file += b"".join(struct.pack("<dH", *record) for record in enumerate([7, 0x0102, 0]))
    found, notices = columns(bytes(file[: len(file) - cut] + padding * 64))
    assert (found["x"], bool(notices)) == (kept, bool(padding))
