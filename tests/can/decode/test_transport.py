"""Messages that span frames, and logs."""

import random
from functools import partial

import pytest

from tests.can import segments
from tests.can.builders import EXTENDED, at, decode, log, put
from tests.can.segments import expected_row, fast_packet, iso_tp, j1939
from tests.support import sql

PAYLOAD = bytes(range(1, 31))
PROTOCOLS = {"can1_iso": iso_tp, "can1_fast_s17": fast_packet, "can1_big_s03": j1939}


def timed(frames, start=0):
    return [(start + n / 100, *frame) for n, frame in enumerate(frames)]


def rows(lake, table):
    return sql(lake, f"select B0, B7, B19, B99 from can.{table} order by t")


@pytest.fixture
def folder(folder):
    return put(folder, {"a.dbc": segments.DBC})


@pytest.mark.parametrize(
    ("table", "cut", "sizes"),
    [
        ("can1_iso", iso_tp, [1, 7, 8, 13, 14, 100, 200, 4095, 5000]),
        ("can1_iso", partial(iso_tp, width=64), [7, 8, 62, 63, 100, 4095]),
        ("can1_fast_s17", fast_packet, [1, 6, 7, 20, 223]),
        ("can1_big_s03", j1939, [9, 14, 100, 1785]),
        ("can1_sent_s03", partial(j1939, destination=0x21), [9, 100]),
    ],
)
def test_transfers_of_every_size_come_out_whole(folder, lake, table, cut, sizes):
    payloads = [random.Random(size).randbytes(size) for size in sizes]
    frames = timed([frame for payload in payloads for frame in cut(payload)])
    counts = decode(put(folder, {"a.MF4": log(frames)}), lake).counts
    assert rows(lake, table) == [expected_row(payload) for payload in payloads]
    assert (counts["transfers"], counts["broken_transfers"]) == (len(sizes), 0)
    assert sql(lake, f"select max(t) from can.{table}") == [(at(frames[-1][0]),)]


@pytest.mark.parametrize(("table", "cut"), PROTOCOLS.items())
def test_a_lost_or_late_segment_breaks_only_its_transfer_and_is_counted(folder, lake, table, cut):
    whole = cut(PAYLOAD)
    frames = timed(whole) + timed(whole[:2] + whole[3:], 10) + timed(whole[:-1], 20) + timed(whole, 21)
    frames += timed(whole[:2], 30) + timed(whole[2:], 33) + timed(whole, 40) + timed(whole[1:], 50)
    counts = decode(put(folder, {"a.MF4": log(frames)}), lake).counts
    assert (rows(lake, table), counts["broken_transfers"]) == ([expected_row(PAYLOAD)] * 3, 4)


def test_flow_control_repeats_and_other_senders_do_not_disturb_a_transfer(folder, lake):
    iso, sent, other = iso_tp(PAYLOAD), j1939(PAYLOAD, destination=0x21), j1939(PAYLOAD[::-1], source=4)
    clear_to_send = (EXTENDED | 0x18EC0321, bytes([0x11, 2, 2, 255, 255, 0, 0xDA, 0]))
    frames = [
        iso[0],
        (segments.ISO_ID, b"\x30\0\0"),
        *sent[:3],
        *other[:2],
        clear_to_send,
        *sent[2:],
        *iso[1:],
        *other[2:],
    ]
    frames += [(EXTENDED | 0x18FEE304, b"\x09")]
    assert decode(put(folder, {"a.MF4": log(timed(frames))}), lake).counts["broken_transfers"] == 0
    assert rows(lake, "can1_iso") == rows(lake, "can1_sent_s03") == [expected_row(PAYLOAD)]
    assert rows(lake, "can1_big_s04") == [expected_row(PAYLOAD[::-1]), expected_row(b"\x09")]


def test_no_protocol_is_guessed(folder, lake):
    put(
        folder, {"a.dbc": segments.DBC.split("BA_")[0], "a.MF4": log(timed(iso_tp(PAYLOAD) + j1939(PAYLOAD)))}
    )
    counts = decode(folder, lake).counts
    assert (counts["transfers"], counts["too_short"], counts["unknown"]) == (0, 5, 6)


@pytest.mark.parametrize(("table", "cut"), PROTOCOLS.items())
@pytest.mark.parametrize("order", ["12", "21"])
def test_a_transfer_across_two_splits_is_joined_whichever_arrives_first(folder, lake, table, cut, order):
    frames = timed(cut(PAYLOAD) * 2)
    logs = {"1": log(frames[:-2]), "2": log(frames[-2:], split=2)}
    assert decode(put(folder, {f"{order[0]}.MF4": logs[order[0]]}), lake).counts["broken_transfers"] == 1
    decode(put(folder, {f"{order[1]}.MF4": logs[order[1]]}), lake)
    assert rows(lake, table) == [expected_row(PAYLOAD)] * 2
    assert sql(lake, "select broken_transfers, joined_transfers from meta.sources order by split") == [
        (0, 0),
        (0, 1),
    ]
    decode(put(folder, {"a.dbc": segments.DBC.replace("(1,0)", "(2,0)")}), lake)
    assert rows(lake, table) == [(2, 16, 40, None)] * 2


def test_logs_that_are_not_neighbours_are_not_joined(folder, lake):
    frames = timed(iso_tp(PAYLOAD))
    late = [(seconds + 5, *rest) for seconds, *rest in frames[2:]]
    files = {"1.MF4": log(frames[:2]), "2.MF4": log(late, split=2), "3.MF4": log(frames[2:], split=3)}
    counts = decode(put(folder, files), lake).counts
    assert (
        counts["rows"],
        counts["broken_transfers"],
        sql(lake, "from meta.tables where name like 'can.%'"),
    ) == (0, 3, [])


def test_another_input_folder_or_an_absent_dbc_leaves_joined_transfers_alone(folder, lake, tmp_path):
    frames = timed([(9, b"\1"), *iso_tp(PAYLOAD), (9, b"\2")])
    other = 'BO_ 9 Other: 8 X\n SG_ V : 0|8@1+ (1,0) [0|0] "" X\n'
    decode(put(folder, {"1.MF4": log(frames[:3]), "2.MF4": log(frames[3:], split=2), "b.dbc": other}), lake)
    elsewhere = {"a.dbc": segments.DBC.replace("(1,0)", "(9,0)"), "1.MF4": log(frames[:1], device="11111111")}
    decode(put(tmp_path / "elsewhere", elsewhere), lake)
    assert rows(lake, "can1_iso") == [expected_row(PAYLOAD)]
    (folder / "a.dbc").unlink()
    assert decode(put(folder, {"b.dbc": other.replace("(1,0)", "(2,0)")}), lake).logs_decoded == 2
    assert rows(lake, "can1_iso") == [expected_row(PAYLOAD)]
    decode(put(folder, {"a.dbc": segments.DBC}), lake)
    assert rows(lake, "can1_iso") == [expected_row(PAYLOAD)]
