"""Files from real loggers and real databases, against values that other tools gave."""

import hashlib
import json
import re
import shutil
from datetime import UTC

import cantools
import mdf_iter
import numpy as np
import pytest

import buslake
from buslake.can.databases.dbc import read_dbc
from buslake.can.logs.containers import unwrap
from buslake.can.logs.formats import read_log
from buslake.can.logs.mdf import layout
from buslake.errors import SettingsError
from tests.can.builders import J1939, decode, put
from tests.support import cli, sql


def test_the_fleet_gives_the_expected_counts_and_sums(shared, lake):
    cli("backlog", shared / "can/fleet", lake)
    found = {}
    with buslake.connect(lake) as connection:
        tables = connection.sql(
            "select name from meta.tables where name similar to 'tbl_.{8}_can.*'"
        ).fetchall()
        for (table,) in tables:
            values = f"unpivot {table} on columns(* exclude (t, date_created))"
            query = f"select name, count(*), sum(value) from ({values}) group by 1"
            for signal, count, total in connection.sql(query).fetchall():
                key = f"{table[4:12].upper()}/{signal}"
                found[key] = np.add(found.get(key, 0), (count, total))
    beside_multiplexors = ("length", "response", "service", "ParameterID_Service01")
    found = {key: list(value) for key, value in found.items() if not key.endswith(beside_multiplexors)}
    expected = json.loads((shared / "can/fleet-expected.json").read_text())
    assert found == {key: pytest.approx(value, rel=1e-9, abs=1e-6) for key, value in expected.items()}


def test_every_frame_equals_the_vendors_reading(shared):
    paths = [path for path in (shared / "can").rglob("*.MF4") if path.parent.name != "fd-lin"]
    assert len(paths) >= 14
    for path in paths:
        with path.open("rb") as file:
            theirs = mdf_iter.MdfFile(file).get_data_frame()
        expected = sorted(
            ((time + 500) // 1000, bus << 32 | int(ide) << 31 | identifier, bytes(data))
            for time, bus, ide, identifier, data in zip(
                theirs.index.as_unit("ns").asi8.tolist(),
                *(theirs[name].tolist() for name in ("BusChannel", "IDE", "ID", "DataBytes")),
                strict=True,
            )
        )
        rows = read_log(path.read_bytes(), "UTC").frames.rows.tolist()
        ours = sorted(
            (t, head >> 16, word.to_bytes(8, "little", signed=True)[: head & 0xFFFF])
            for t, head, word in rows
        )
        assert ours == expected, path.name


@pytest.mark.parametrize("name", ["new-layout.MF4", "old-layout.MF4", "python-can.mf4"])
def test_fd_lin_and_short_frames_give_the_listed_values(shared, folder, lake, name):
    for source in (name, "can.dbc", "lin.dbc"):
        shutil.copy(shared / "can/fd-lin" / source, folder)
    assert not decode(folder, lake).failed
    bus = "can0" if name == "python-can.mf4" else "can1"

    def column(table, signal):
        return [value for (value,) in sql(lake, f'select "{signal}" from can.{table} order by t')]

    assert column(f"{bus}_fd", "First") == column(f"{bus}_classic", "Head") == [1, 2, 3, 4, 5, 6, 7]
    assert column(f"{bus}_fd", "Byte11") == [12, 13, None, 15, None, 17, 18]
    assert column(f"{bus}_fd", "Last") == [64, None, None, 67, None, None, 70]
    assert column(f"{bus}_classic", "Tail") == [None, 9, None, 11, None, 13, None]
    if bus == "can1":
        assert column("lin1_lin", "LinVal") == [100, 102, 104, 106]
        assert column("lin2_lin", "LinVal") == [201, 203, 205]


def test_awkward_dbcs_load_with_every_signal(shared):
    compared = 0
    for path in (shared / "can/dbc").glob("*.dbc"):
        data = path.read_bytes()
        if not re.search(rb"(?m)^ *BO_ \d", data):
            with pytest.raises(SettingsError, match=f"{path.name}: defines no message"):
                read_dbc(path.name, data)
            continue
        ours = read_dbc(path.name, data)
        for message in ours.messages:
            message.signals = [signal for signal in message.signals if not signal.is_in_identifier]
        blocks = [
            block for block in re.split(rb"(?m)^ *BO_ ", data) if b"VECTOR__INDEPENDENT_SIG_MSG:" not in block
        ]
        written = sum(len(re.findall(rb"(?m)^[ \t]*SG_ \w", block)) for block in blocks)
        assert sum(len(message.signals) for message in ours.messages) == written, path.name
        try:
            theirs = cantools.database.load_file(path, strict=False, sort_signals=None)
        except cantools.database.UnsupportedDatabaseFormatError:
            continue
        expected = [
            (s.name, s.start, s.length, s.is_signed, s.scale, s.offset, s.is_float)
            for m in theirs.messages
            for s in m.signals
        ]
        signals = [signal for message in ours.messages for signal in message.signals]
        assert [
            (s.full_name, s.start, s.bits, s.signed, s.factor, s.offset, s.is_float) for s in signals
        ] == expected
        compared += 1
    assert compared >= 14


def test_containers_give_the_vendors_frames(shared):
    source = shared / "can/containers"
    (password,) = json.loads((source / "passwords.json").read_text()).values()
    paths = sorted(source.glob("single*"))
    assert len(paths) == 14
    for path in paths:
        bus = "LIN" if "lin" in path.stem else "CAN"
        ending = "_encrypted" if path.suffix != ".MFC" else "" if "window" in path.stem else "_compressed"
        line = (source / "expected" / f"{path.stem}_{bus}{ending}.log").read_text()
        seconds, micros, channel, identifier, payload = re.match(
            r"\((\d+)\.(\d+)\) \D+(\d) (\w+)#(\w+)", line
        ).groups()
        ((time, head, word),) = read_log(
            unwrap(path.read_bytes(), lambda _: password), "UTC"
        ).frames.rows.tolist()
        assert (time, head >> 48 & 0xFF, head >> 16 & 0xFFFF) == (
            int(seconds + micros),
            int(channel) + 1,
            int(identifier, 16),
        )
        assert word.to_bytes(head & 0xFF, "little") == bytes.fromhex(payload)
    large = unwrap((source / "00000005-643E503A.MFC").read_bytes(), None)
    assert (len(large), hashlib.sha256(large).hexdigest()[:16]) == (2_147_055, "9772f4d5aa66bf50")
    assert len(read_log(large, "UTC").frames.rows) == 120_015


def test_a_real_fast_packet_gives_its_position(shared, folder, lake):
    dbc = (
        shared / "can/transport/tp_nmea.dbc"
    ).read_bytes() + b'\nBA_ "TransportProtocolType" BO_ 2583168510 "NMEATP";'
    put(folder, {"nmea.dbc": dbc, "a.MF4": (shared / "can/transport/nmea.MF4").read_bytes()})
    decode(folder, lake)
    ((table,),) = sql(lake, "select name from meta.tables where name like 'can.%'")
    latitudes = [value for (value,) in sql(lake, f"select latitude from {table} order by t")]
    assert latitudes[0] == pytest.approx(42.66101, abs=1e-5)
    assert max(latitudes) - min(latitudes) < 0.1


def test_a_real_j1939_broadcast_gives_a_plausible_engine_speed(shared, folder, lake):
    dbc = (shared / "can/transport/tp_j1939.dbc").read_bytes() + J1939.encode()
    put(folder, {"can1-ec1.dbc": dbc, "a.MF4": (shared / "can/transport/j1939.MF4").read_bytes()})
    decode(folder, lake)
    frames = _frames(shared / "can/transport/j1939.MF4")
    starts = [n for n, (_, i, data) in enumerate(frames) if i == 0xECFF00 and data[5:8] == b"\xe3\xfe\0"]
    seconds = [next(d for _, i, d in frames[n:] if i == 0xEBFF00 and d[0] == 2) for n in starts]
    expected = [(int.from_bytes(data[6:8], "little") / 8,) for data in seconds]
    assert sql(lake, "select EngineSpeedAtPoint5 from can.can1_ec1_s00 order by t") == expected != []


@pytest.mark.parametrize(
    ("name", "identifier"),
    [
        ("transport/uds.MF4", 0x7EC),
        ("transport/uds-nissan.MF4", 0x7BB),
        ("obd2-29bit/29-bit-obd2.MF4", 0x98DAF1FE),
        ("obd2-29bit/29-bit-wwh-obd.MF4", 0x98DAF1FE),
    ],
)
def test_real_iso_tp_replies_are_reassembled(shared, folder, lake, name, identifier):
    signals = "".join(f' SG_ B{n} : {8 * n}|8@1+ (1,0) [0|0] "" X\n' for n in range(64))
    dbc = (
        f'BO_ {identifier} Reply: 64 X\n{signals}{J1939}BA_ "TransportProtocolType" BO_ {identifier} "ISOTP";'
    )
    put(folder, {"uds.dbc": dbc, "a.MF4": (shared / "can" / name).read_bytes()})
    decode(folder, lake)
    expected, open_ = [], {}
    for time, sender, data in _frames(shared / "can" / name):
        if sender >> 16 == 0xDA if identifier >> 31 else sender == identifier:
            if data[0] >> 4 < 2:
                open_[sender] = (
                    (data[0], data[1:]) if data[0] < 16 else ((data[0] & 15) << 8 | data[1], data[2:])
                )
            elif data[0] >> 4 == 2 and sender in open_:
                open_[sender] = (open_[sender][0], open_[sender][1] + data[1:])
            if sender in open_ and len(open_[sender][1]) >= open_[sender][0]:
                size, payload = open_.pop(sender)
                expected.append((time, payload[:size][:64]))
    tables = sql(lake, "select name from meta.tables where name like 'can.%'")
    rows = [row for (table,) in tables for row in sql(lake, f"select t, columns('^B[0-9]+$') from {table}")]
    assert (
        sorted((t, bytes(int(v) for v in values if v is not None)) for t, *values in rows)
        == sorted(expected)
        != []
    )


def _frames(path):
    with path.open("rb") as file:
        frames = mdf_iter.MdfFile(file).get_data_frame()
    times = [time.round("us").to_pydatetime().astimezone(UTC).replace(tzinfo=None) for time in frames.index]
    return list(zip(times, (frames["ID"] & 0xFFFFFF).tolist(), map(bytes, frames["DataBytes"]), strict=True))


def test_the_channel_blocks_of_a_loggers_next_file_are_not_parsed_again(shared, monkeypatch):
    """Its counters lie between those blocks, and differ."""
    first, second = sorted(shared.glob("can/fleet/2F6913DB/*/*.MF4"))
    expected = read_log(second.read_bytes(), "UTC").frames.rows.copy()
    monkeypatch.setattr(layout, "_known", {})
    read_log(first.read_bytes(), "UTC")
    monkeypatch.delattr(layout, "_parse")
    assert (read_log(second.read_bytes(), "UTC").frames.rows == expected).all()
