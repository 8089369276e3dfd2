"""Signal values, against big-integer arithmetic and cantools."""

import math
import random
import struct

import cantools
import duckdb
import numpy as np
import polars
import pyarrow.parquet as pq
import pytest
from asammdf import MDF

from buslake.can.identifiers import LIN
from buslake.demo.mf4 import Traffic, write_log
from tests.can.builders import DEVICE, EXTENDED, J1939, at, decode, log, put
from tests.support import sql


def raw_by_hand(payload, start, bits, big_endian):
    """Walks the bits one by one, as the DBC format numbers them."""
    positions = [start]
    for _ in range(bits - 1):
        last = positions[-1]
        positions.append((last + 15 if last % 8 == 0 else last - 1) if big_endian else last + 1)
    if max(positions) >= 8 * len(payload):
        return None
    digits = "".join(str(payload[p // 8] >> p % 8 & 1) for p in positions)
    return int(digits if big_endian else digits[::-1], 2)


def value_by_hand(payload, start, bits, big_endian, kind, factor, offset):
    raw = raw_by_hand(payload, start, bits, big_endian)
    if raw is None:
        return None
    if kind == "float":
        raw = struct.unpack("<f" if bits == 32 else "<d", raw.to_bytes(bits // 8, "little"))[0]
    elif kind == "signed" and raw >> bits - 1:
        raw -= 1 << bits
    return (
        raw if kind != "float" and bits > 53 and (factor, offset) == (1, 0) else float(raw) * factor + offset
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_signal_equals_bit_by_bit_arithmetic_and_cantools(folder, lake, seed):
    rng = random.Random(seed)
    size = rng.choice([8, 64]) if seed > 1 else (8, 64)[seed]
    specs = []
    for bits in [*range(1, 65), *rng.choices([32, 64], k=16)]:
        first, big_endian = rng.randrange(8 * size - bits + 1), rng.random() < 0.5
        kind = "float" if len(specs) >= 64 else rng.choice(["signed", "unsigned"])
        factor, offset = rng.choice([(1, 0), (1, 0), (0.1, -40), (-3, 7), (0, 5), (1e-7, 0)])
        specs.append((first ^ 7 if big_endian else first, bits, big_endian, kind, factor, offset))
    dbc = f'VERSION ""\nBS_:\nBU_: X\nBO_ 5 M: {size} X\n'
    for n, (start, bits, big_endian, kind, factor, offset) in enumerate(specs):
        sign = "-" if kind == "signed" else "+"
        dbc += f' SG_ S{n} : {start}|{bits}@{int(not big_endian)}{sign} ({factor},{offset}) [0|0] "" X\n'
    dbc += "".join(f"SIG_VALTYPE_ 5 S{n} : {s[1] // 32};\n" for n, s in enumerate(specs) if s[3] == "float")
    lengths = [length for length in (*range(9), 12, 16, 20, 24, 32, 48, 64) if length <= size]
    payloads = [bytes(size), b"\xff" * size, b"\x80" * size]
    payloads += [rng.randbytes(rng.choice([size, rng.choice(lengths)])) for _ in range(150)]
    frames = [(n / 100, 5, payload) for n, payload in enumerate(payloads)]
    put(folder, {"a.dbc": dbc, "a.MF4": log(frames, generation="ABC"[seed % 3])})
    decode(folder, lake)

    rows = sql(lake, "select * exclude (t, device, date_created) from can.can1_m order by t")
    reference = cantools.database.load_string(dbc, "dbc", strict=False).messages[0]
    singles = [
        cantools.database.Message(5, "M", size, [reference.get_signal_by_name(f"S{n}")])
        for n in range(len(specs))
    ]
    for payload, row in zip(payloads, rows, strict=True):
        assert repr(row) == repr(tuple(value_by_hand(payload, *spec) for spec in specs))
        if len(payload) == size:
            theirs = [value for message in singles for value in message.decode(payload).values()]
            assert list(row) == pytest.approx(theirs, rel=1e-12, nan_ok=True)


@pytest.mark.parametrize("count", [1, 2, 63, 65, 257, 258, 300_000])
def test_three_parquet_readers_agree_with_numpy_on_every_page_shape(folder, lake, count):
    """Constant, slow, noisy and wide signals, with no, some and only NULLs, and times with long pauses."""
    rng = np.random.default_rng(count)
    columns = {
        "Constant": (4, np.full(count, 9)),
        "Slow": (8, np.arange(count) // 700 % 256),
        "Bursts": (3, rng.integers(0, 8, count) * (np.arange(count) // 500 % 2)),
        "Noisy": (15, rng.integers(0, 1 << 15, count)),
        "Wide": (26, rng.integers(0, 1 << 26, count)),
        "Absent": (8, np.full(count, 255)),
    }
    limits = {"Bursts": 5, "Wide": 50_000_000, "Absent": 250}
    dbc, words, start = f"BO_ {EXTENDED | 0x18FF0000} M: 8 X\n", np.zeros(count, np.uint64), 0
    for name, (bits, values) in columns.items():
        dbc += f' SG_ {name} : {start}|{bits}@1+ (1,0) [0|{limits.get(name, 0)}] "" X\n'
        words |= values.astype(np.uint64) << np.uint64(start)
        start += bits
    elapsed = np.cumsum(rng.choice([0, 50, 10_000, 3_000_000], count, p=[0.01, 0.2, 0.789, 0.001]))
    fixed = [np.full(count, value) for value in (1, EXTENDED | 0x18FF0000, 8)]
    traffic = Traffic(elapsed, *fixed, words.view(np.uint8).reshape(-1, 8))
    put(folder, {"a.dbc": dbc + J1939, "a.MF4": write_log(traffic, DEVICE, 1, 1, 86400 * 20000)})
    summary = decode(folder, lake)

    slack = {name: limit + 0.5 for name, limit in limits.items()}
    expected = {n: np.where(v > slack.get(n, math.inf), np.nan, v) for n, (_, v) in columns.items()}
    assert summary.counts["out_of_range"] == sum(np.isnan(values).sum() for values in expected.values())
    (path,) = (lake / DEVICE / "CAN1_M_S00").rglob("*.parquet")
    for table in (
        pq.read_table(path),
        duckdb.read_parquet(str(path)).to_arrow_table(),
        polars.read_parquet(path).to_arrow(),
    ):
        assert str(table.schema.field("t").type) == "timestamp[us]"
        assert np.array_equal(table["t"].cast("int64"), elapsed + 86400 * 20000 * 10**6)
        for name, values in expected.items():
            assert np.array_equal(table[name].to_numpy(), values, equal_nan=True), name
            assert table[name].null_count == np.isnan(values).sum()
    middle = int(elapsed[count // 2]) + 86400 * 20000 * 10**6
    later = sql(lake, f"select count(*) from can.can1_m_s00 where t >= make_timestamp({middle})")
    assert later == [((elapsed >= elapsed[count // 2]).sum(),)]


@pytest.mark.parametrize("generation", "ABC")
def test_generated_logs_are_real_mdf_to_asammdf(tmp_path, generation):
    frames = [(0.5, 0x123, b"\1\2\3"), (1.5, 0x123, bytes(range(8)))]
    (tmp_path / "a.MF4").write_bytes(log(frames, generation=generation))
    with MDF(tmp_path / "a.MF4") as mdf:
        (group,) = [
            index
            for index, group in enumerate(mdf.groups)
            if group.channel_group.cycles_nr and group.channels
        ]
        identifiers, payloads = (mdf.get(f"CAN_DataFrame.{name}", group) for name in ("ID", "DataBytes"))
        assert (identifiers.samples.tolist(), identifiers.timestamps.tolist()) == (
            [0x123] * 2,
            pytest.approx([0.5, 1.5]),
        )
        assert bytes(payloads.samples[1]) == bytes(range(8))


def tables(lake):
    names = sql(lake, "select name from meta.tables where name like 'can.%'")
    return {
        name[4:]: sql(lake, f"select * exclude (t, device, date_created) from {name} order by t")
        for (name,) in names
    }


def signal(name, byte, rest="(1,0) [0|0]"):
    return f' SG_ {name} : {8 * byte}|8@1+ {rest} "" X\n'


def test_nested_and_multi_range_branches_get_their_own_tables(folder, lake):
    dbc = (
        "BO_ 1 D: 8 X\n" + signal("Mode_A M", 0, "(2,1) [0|0]") + signal("Sub m1M", 1) + signal("Deep m2", 2)
    )
    dbc += signal("Many m3", 1) + signal("Inner m4", 2) + signal("Always", 3)
    dbc += "SG_MUL_VAL_ 1 Sub Mode_A 1-1;\nSG_MUL_VAL_ 1 Deep Sub 34-34;\n"
    dbc += "SG_MUL_VAL_ 1 Many Mode_A 3-5, 10-11;\nSG_MUL_VAL_ 1 Inner Mode_A 4-4;\n"
    payloads = [
        (1, 34, 7, 9),
        (1, 35, 7, 9),
        (3, 6, 7, 9),
        (4, 6, 7, 9),
        (5, 6, 7, 9),
        (11, 6, 7, 9),
        (99, 6, 7, 9),
        (1,),
    ]
    decode(put(folder, {"a.dbc": dbc, "a.MF4": log([(n, 1, p) for n, p in enumerate(payloads)])}), lake)
    assert tables(lake) == {
        "can1_d_modea_m01_sub_m22": [(3, 34, 7, 9)],
        "can1_d_modea_m01": [(3, 35, 9), (3, None, None)],
        "can1_d_modea_m03": [(7, 6, 9), (11, 6, 9)],
        "can1_d_modea_m04": [(9, 6, 7, 9)],
        "can1_d_modea_m0a": [(23, 6, 9)],
        "can1_d": [(199, 9)],
    }


def test_j1939_matches_by_pgn_with_a_table_per_sender(folder, lake):
    dbc = f"BO_ {EXTENDED | 0x0CF004FE} Any: 8 X\n{signal('V', 0, '(1,0) [0|250]')}"
    dbc += f"BO_ {EXTENDED | 0x0CF00403} Own: 8 X\n{signal('V', 0)}"
    dbc += f"BO_ {EXTENDED | 0x18EAFEFE} Ask: 8 X\n{signal('V', 0)}"
    dbc += f"BO_ {EXTENDED | 0xFEFE} Zero: 8 X\n{signal('V', 0)}BO_ 7 Short: 8 X\n{signal('V', 0)}{J1939}"
    identifiers = [0x0CF00400, 0x18F00400, 0x0CF00421, 0x18F00403, 0x18EA0005, 0x18EAFF05]
    frames = [(n, EXTENDED | identifier, [n]) for n, identifier in enumerate(identifiers)]
    frames += [(7, EXTENDED | 0x0CF00400, [255]), (8, 7, [8]), (9, 8, [9])]
    summary = decode(put(folder, {"a.dbc": dbc, "a.MF4": log(frames)}), lake)
    assert tables(lake) == {
        "can1_any_s00": [(0,), (1,), (None,)],
        "can1_any_s21": [(2,)],
        "can1_own_s03": [(3,)],
        "can1_ask_s05": [(4, 0), (5, 255)],
        "can1_short": [(8,)],
    }
    assert summary.unknown_identifiers == {"CAN1": {"008": 1}}


def test_out_of_range_values_are_kept_and_counted_unless_nulls_are_asked_for(folder, lake):
    dbc = "BO_ 1 M: 8 X\n" + signal("Load", 0, "(0.39216,0) [0|100]") + signal("Low", 0, "(1,0) [0|10]")
    put(folder, {"a.dbc": dbc, "a.MF4": log([(0, 1, [10]), (1, 1, [253]), (2, 1, [])])})
    counts = decode(folder, lake).counts
    assert (counts["out_of_range"], counts["too_short"]) == (1, 1)
    assert sql(lake, "select Low from can.can1_m order by t") == [(10,), (253,), (None,)]
    decode(folder, lake, out_of_range="null")
    assert sql(lake, "select round(Load), Low from can.can1_m order by t") == [
        (4, 10),
        (99, None),
        (None, None),
    ]


def test_ignored_messages_and_signals_are_left_out(folder, lake):
    dbc = f"BO_ 1 A: 8 X\n{signal('Mux M', 0)}{signal('V m1', 1)}BO_ 2 B: 8 X\n{signal('V', 0)}"
    dbc += 'BA_DEF_DEF_ "MessageIgnore" 1;\nBA_ "MessageIgnore" BO_ 1 0;\nBA_ "SignalIgnore" SG_ 1 Mux 1;\n'
    summary = decode(put(folder, {"a.dbc": dbc, "a.MF4": log([(0, 1, [1, 5]), (1, 2, [6])])}), lake)
    assert tables(lake) == {"can1_a_mux_m01": [(5,)]}
    assert (summary.counts["ignored"], summary.counts["unknown"]) == (1, 0)


def test_colliding_names_are_told_apart_and_recorded(folder, lake):
    dbc = "BO_ 1 M: 8 X\n" + "".join(
        signal(name, n) for n, name in enumerate(["t", "Speed", "speed", "speed_2"])
    )
    dbc += f"BO_ 2 Twin: 8 X\n{signal('V', 0)}BO_ 3 Twin: 8 X\n{signal('V', 0)}"
    dbc += f"BO_ 4 Odd: 8 X\n{signal('V', 0)}BO_ {EXTENDED | 4} odd: 8 X\n{signal('V', 1)}"
    dbc += 'CM_ SG_ 1 t "it\'s hot";\nVAL_ 1 t 0 "Off" -1 "Error";\nBA_ "SystemSignalLongSymbol" SG_ 1 t "Temperature";'
    frames = [(n, identifier, [n, 7, 8, 9]) for n, identifier in enumerate([1, 3, 2, 4, EXTENDED | 4])]
    decode(put(folder, {"a.dbc": dbc, "a.MF4": log(frames)}), lake)
    assert sql(lake, "select t, t_2, Speed, speed_3, speed_2 from can.can1_m") == [(at(0), 0, 7, 8, 9)]
    found = tables(lake)
    assert (found["can1_twin"], found["can1_odd"]) == ([(1,), (2,)], [(3,), (7,)])
    described = sql(
        lake, "select original_name, full_name, comment, labels from meta.signals where signal = 't_2'"
    )
    assert described == [("t", "Temperature", "it's hot", {0: "Off", -1: "Error"})]


def test_a_signal_wider_than_64_bits_is_kept_as_bytes(folder, lake):
    dbc = 'BO_ 1 M: 24 X\n SG_ Vin : 8|136@1+ (1,0) [0|0] "" X\n SG_ Big : 15|136@0+ (1,0) [0|0] "" X\n'
    frames = [(0, 1, b"\0WVWZZZ1JZXW000001".ljust(24)), (1, 1, bytes(8))]
    decode(put(folder, {"a.dbc": dbc, "a.MF4": log(frames)}), lake)
    assert tables(lake) == {"can1_m": [(b"WVWZZZ1JZXW000001",) * 2, (None, None)]}


def test_a_dbc_applies_to_the_buses_that_its_name_says(folder, lake):
    dbcs = {
        name: f"BO_ 1 {name[0].upper()}{len(name)}: 8 X\n{signal('V', 0)}"
        for name in ("CAN2_x.DBC", "any.dbc", "lin.dbc")
    }
    frames = [(0, 1, [1], 1), (1, 1, [2], 2), (2, 1, [3], LIN | 1)]
    decode(put(folder, dbcs | {"a.MF4": log(frames)}), lake)
    assert tables(lake) == {"can1_a7": [(1,)], "can2_a7": [(2,)], "can2_c10": [(2,)], "lin1_l7": [(3,)]}


def test_rows_are_in_time_order_and_in_the_folder_of_their_own_day(folder, lake):
    frames = [(43_200.5, 1, [3]), (43_199.5, 1, [2]), (43_199.25, 1, [1])]
    decode(
        put(folder, {"a.dbc": f"BO_ 1 M: 8 X\n{signal('V', 0)}", "a.MF4": log(frames, session=7, split=3)}),
        lake,
    )
    paths = sorted((lake / DEVICE / "CAN1_M").rglob("*.parquet"))
    assert [("/".join(p.parts[-4:])[:28], pq.read_table(p)["V"].to_pylist()) for p in paths] == [
        ("2024/05/01/00000007_00000003", [1, 2]),
        ("2024/05/02/00000007_00000003", [3]),
    ]
