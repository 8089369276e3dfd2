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
    payloads = [bytes(random.Random(size).choices(range(254), k=size)) for size in sizes]  # no markers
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


def addressed(address, payload, identifier=segments.ISO_ID):
    """ISO-TP whose frames begin with an address byte."""
    if len(payload) < 7:
        return [(identifier, bytes([address, len(payload)]) + payload.ljust(6, b"\0"))]
    pieces = [bytes([0x10, len(payload)]) + payload[:5]]
    pieces += [bytes([0x21 + n]) + payload[at : at + 6] for n, at in enumerate(range(5, len(payload), 6))]
    return [(identifier, bytes([address]) + piece.ljust(7, b"\0")) for piece in pieces]


def test_a_declared_address_byte_is_passed_over_and_keeps_interleaved_transfers_apart(folder, lake):
    pairs = zip(addressed(7, PAYLOAD), addressed(0xF1, PAYLOAD[::-1]), strict=True)
    frames = [frame for pair in pairs for frame in pair] + addressed(7, b"\x22")
    put(folder, {"a.dbc": segments.DBC.replace('"ISOTP"', '"ISOTP_EXTENDED"'), "a.MF4": log(timed(frames))})
    assert decode(folder, lake).counts["broken_transfers"] == 0
    assert rows(lake, "can1_iso") == list(map(expected_row, [PAYLOAD, PAYLOAD[::-1], b"\x22"]))


@pytest.mark.parametrize(
    "frames",
    [
        addressed(3, PAYLOAD),
        addressed(3, PAYLOAD) + addressed(3, PAYLOAD)[1:],
        addressed(0x12, b"\x22"),
        addressed(7, b"\x22", 0x6F1) + addressed(0xF1, b"\x62"),
    ],
)
def test_an_undeclared_address_byte_gives_no_value_and_is_named(folder, lake, frames):
    tester = 'BO_ 1777 Ask: 8 X\n SG_ B0 : 0|8@1+ (1,0) [0|0] "" X\nBA_ "TransportProtocolType" BO_ 1777 "ISOTP";\n'
    summary = decode(put(folder, {"b.dbc": tester, "a.MF4": log(timed(frames))}), lake)
    assert (summary.counts["rows"], summary.counts["other_segments"]) == (0, len(frames))
    assert any("7E8 begin with an address byte" in notice for notice in summary.notices)


def test_short_requests_that_would_also_fit_an_address_byte_are_decoded(folder, lake):
    decode(put(folder, {"a.MF4": log(timed(iso_tp(b"\x01\x0c") * 3))}), lake)
    assert rows(lake, "can1_iso") == [expected_row(b"\x01\x0c")] * 3


HOLD = (EXTENDED | 0x1CEC0321, bytes([0x11, 0, 255, 255, 255, 0, 0xDA, 0]))


@pytest.mark.parametrize(
    ("table", "cut", "hold", "is_whole"),
    [
        ("can1_iso", iso_tp, (0x7E0, b"\x31\0\0"), True),
        ("can1_iso", iso_tp, (0x7E0, b"\x31\0\0", 2), False),
        ("can1_sent_s03", partial(j1939, destination=0x21), HOLD, True),
        ("can1_sent_s03", partial(j1939, destination=0x22), HOLD, False),
    ],
)
def test_a_transfer_waits_as_long_as_its_own_receiver_asks(folder, lake, table, cut, hold, is_whole):
    whole = cut(PAYLOAD)
    frames = timed(whole[:1]) + [(n / 2, *hold) for n in range(1, 12)] + timed(whole[1:] + whole, 6)
    decode(put(folder, {"a.MF4": log(frames)}), lake)
    assert rows(lake, table) == [expected_row(PAYLOAD)] * (1 + is_whole)


@pytest.mark.parametrize(("group", "transfers"), [(0xDA, 0), (0xEF, 1)])
def test_an_abort_ends_only_the_transfer_whose_group_it_names(folder, lake, group, transfers):
    whole = j1939(PAYLOAD, destination=0x21)
    abort = (whole[0][0], bytes([0xFF, 1, 255, 255, 255, 0, group, 0]))
    counts = decode(put(folder, {"a.MF4": log(timed([*whole[:2], abort, *whole[2:]]))}), lake).counts
    assert (counts["transfers"], counts["broken_transfers"]) == (transfers, 1 - transfers)


def test_the_receiver_of_an_addressed_message_is_a_column_whether_or_not_it_spans_frames(folder, lake):
    frames = [
        (EXTENDED | 0x18DA0003, b"\1"),
        (EXTENDED | 0x18DA0F03, b"\2"),
        *j1939(PAYLOAD, destination=0x21),
    ]
    decode(put(folder, {"a.MF4": log(timed(frames + j1939(PAYLOAD)))}), lake)
    assert sql(lake, "select destination, B0 from can.can1_sent_s03 order by t") == [
        (0, 1),
        (15, 2),
        (0x21, 1),
    ]
    assert ("destination",) not in sql(lake, "select column_name from (describe can.can1_big_s03)")


@pytest.mark.parametrize("seed", range(3))
def test_every_frame_is_in_exactly_one_count(folder, lake, seed):
    dice = random.Random(seed)
    kinds = [
        *PROTOCOLS.values(),
        lambda payload: [(0x123, payload[:8])],
        lambda payload: [(0x124, payload[:8])],
    ]
    kinds.append(
        lambda payload: [
            (identifier, data.replace(b"\xe3\xfe", b"\xe4\xfe")) for identifier, data in j1939(payload)
        ]
    )
    frames = [frame for _ in range(100) for frame in dice.choice(kinds)(PAYLOAD) if dice.random() > 0.05]
    ignored = 'BO_ 292 Off: 8 X\n SG_ A : 0|8@1+ (1,0) [0|0] "" X\nBA_ "MessageIgnore" BO_ 292 1;\n'
    counts = decode(put(folder, {"b.dbc": ignored, "a.MF4": log(timed(frames))}), lake).counts
    parts = [counts[name] for name in ("decoded", "unknown", "ignored", "other_segments")]
    assert counts["frames"] == len(frames) == sum(parts)
    assert min(parts) > 0
    assert counts["decoded"] == sum(
        len(cut(PAYLOAD)) * len(rows(lake, table)) for table, cut in PROTOCOLS.items()
    )
