"""Values that stand for "not available" are no measurements."""

import pytest

from tests.can.builders import EXTENDED, J1939, decode, log, put
from tests.support import sql

NMEA_ID, J1939_ID = EXTENDED | 0x09F11201, EXTENDED | 0x18FEF101


def stored(folder, lake, signal, raws, identifier=256, more="", **settings):
    dbc = f'BO_ {identifier} M: 8 X\n SG_ V : 0|{signal} "" X\n{more}'
    frames = [(n, identifier, (raw % 2**64).to_bytes(8, "little")) for n, raw in enumerate(raws)]
    summary = decode(put(folder, {"a.dbc": dbc, "a.MF4": log(frames)}), lake, **settings)
    table = "can.can1_m" + "_s01" * (identifier != 256)
    return sql(lake, f"select * exclude (t, device, date_created) from {table} order by t"), summary


@pytest.mark.parametrize(
    ("signal", "raws", "values", "counted"),
    [
        ("16@1+ (1,0) [0|8000]", [10, 9000, 0xFFFD, 0xFFFE, 0xFFFF], [10, 9000, 0xFFFD, None, None], 4),
        ("8@1- (1,0) [-100|100]", [-1, -127, -128, 125, 126, 127], [-1, -127, None, 125, None, None], 5),
        ("64@1+ (1,0) [0|5]", [6, 2**64 - 3, 2**64 - 2, 2**64 - 1], [6, 2**64 - 3, None, None], 4),
        ("64@1- (1,0) [0|5]", [-1, -(2**63), 2**63 - 1], [-1, None, None], 3),
        ("8@1+ (1,0) [0|254]", [254, 255], [254, None], 1),
        ("8@1+ (1,0) [0|0]", [254, 255], [254, 255], 0),
        ("8@1+ (1,0) [0|1]", [7, 255], [7, 255], 0),
        ("8@1+ (0.01,0) [0|1]", [200, 255], [2, None], 2),
        ("7@1+ (1,0) [0|100]", [126, 127], [126, 127], 2),
    ],
)
def test_a_marker_outside_the_range_is_null_and_other_values_stay(
    folder, lake, signal, raws, values, counted
):
    rows, summary = stored(folder, lake, signal, raws)
    assert ([value for (value,) in rows], summary.counts["out_of_range"]) == (values, counted)


@pytest.mark.parametrize(
    ("identifier", "labels", "values"),
    [
        (NMEA_ID, "", [1, None, None]),
        (NMEA_ID, '1 "One"', [1, 0x7FFE, 0x7FFF]),
        (J1939_ID, "", [1, 0x7FFE, 0x7FFF]),
    ],
)
def test_nmea_numbers_have_markers_without_a_range(folder, lake, identifier, labels, values):
    more = f"{J1939}VAL_ {identifier} V {labels};\n"
    rows, _ = stored(folder, lake, "16@1- (1,0) [0|0]", [1, 0x7FFE, 0x7FFF], identifier, more)
    assert [value for (value,) in rows] == values


def test_the_label_of_a_value_that_becomes_null_is_kept_beside_it(folder, lake):
    more = f'{J1939}VAL_ {J1939_ID} V 0 "Neutral" 251 "Park" 254 "Größer";\n'
    rows, _ = stored(folder, lake, "8@1+ (1,0) [0|250]", [0, 251, 252, 254] * 40, J1939_ID, more)
    assert rows == [(0, None), (None, "Park"), (None, None), (None, "Größer")] * 40


def test_only_a_signal_whose_nulls_have_labels_gets_that_column(folder, lake):
    more = 'VAL_ 256 V 0 "Off" 200 "High" 128 "Lowest";\n'
    assert stored(folder, lake, "8@1+ (1,0) [0|100]", [0, 200], more=more)[0] == [(0,), (200,)]
    rows, _ = stored(folder, lake, "8@1+ (1,0) [0|100]", [0, 200], more=more, out_of_range="null")
    assert rows == [(0, None), (None, "High")]
    rows, _ = stored(folder, lake / "signed", "8@1- (1,0) [0|100]", [0, -128], more=more)
    assert rows == [(0, None), (None, "Lowest")]


def test_the_summary_names_the_signals_with_most_values_out_of_range(folder, lake):
    _, summary = stored(
        folder, lake, "8@1+ (1,0) [0|5]", [1, 0x0909, 9], more=' SG_ W : 8|8@1+ (1,0) [0|5] "" X\n'
    )
    assert list(summary.out_of_range_signals.items()) == [("M.V", 2), ("M.W", 1)]
    assert "M.V (2), M.W (1)" in "\n".join(summary.lines())


def test_the_real_boats_variation_is_never_its_marker(shared, folder, lake):
    dbc = (shared / "can/dbc/canboat.dbc").read_bytes() + b"\n" + J1939.encode()
    decode(put(folder, {"a.dbc": dbc, "a.MF4": (shared / "can/transport/nmea.MF4").read_bytes()}), lake)
    tables = sql(lake, "select name from meta.tables where name like 'can.%vesselheading%'")
    found = [
        sql(lake, f"select count(*), count(*) filter (variation > 3.2) from {name}")[0] for (name,) in tables
    ]
    assert (sum(rows for rows, _ in found) >= 2399, sum(markers for _, markers in found)) == (True, 0)
