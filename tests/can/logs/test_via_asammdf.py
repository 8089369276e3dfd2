"""MDF files that other tools wrote."""

from datetime import UTC, datetime

import can
import numpy as np
import pytest
from asammdf import MDF, Signal

from tests.can.builders import EXTENDED, SPEED_DBC, START, at, decode, log, put, speeds, tables_by_sql
from tests.support import cli, sql


def save(mdf, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    mdf.save(path, **options).rename(path)
    return path


@pytest.mark.parametrize("compression", [0, 1, 2])
@pytest.mark.parametrize("generation", "BC")
def test_a_sorted_and_compressed_file_gives_the_rows_of_its_original(
    folder, lake, tmp_path, generation, compression
):
    dbc = (
        SPEED_DBC
        + f' SG_ Far : 120|8@1+ (1,0) [0|0] "" X\nBO_ {EXTENDED | 256} Long: 8 X\n SG_ V : 8|8@1+ (1,0) [0|0] "" X\n'
    )
    frames = [(1, 256, [1, 0]), (2.00005, 256, range(16)), (3, EXTENDED | 256, [1, 2], 2), (4, 256, [9])]
    decode(put(folder, {"a.dbc": dbc, "a.MF4": log(frames, generation=generation)}), lake)
    with MDF(folder / "a.MF4") as mdf:
        save(mdf, put(tmp_path / "other", {"a.dbc": dbc}) / "a.mf4", compression=compression)
    assert not decode(tmp_path / "other", tmp_path / "second").failed
    assert decode(tmp_path / "other", lake).duplicates == 1
    assert tables_by_sql(tmp_path / "second") == tables_by_sql(lake)


def test_a_local_start_time_follows_the_setting_and_never_the_host(folder, lake):
    path = put(folder, {"a.dbc": SPEED_DBC}) / "van 7" / "week 1" / "drive.mf4"
    path.parent.mkdir(parents=True)
    with can.MF4Writer(path) as writer:
        writer._mdf.header.start_time = START
        writer(can.Message(writer._start_time + 2, 256, False, data=[7, 0], channel=1))
        writer(can.Message(writer._start_time + 3, 256, False, is_remote_frame=True, channel=1))
    cli("backlog", folder, lake, env={"TZ": "Asia/Tokyo"})
    assert sql(lake, "select device, t, Kph from can.can1_speed") == [("van_7", at(2), 7)]
    put(folder, {"elsewhere/copy.mf4": path.read_bytes()})
    decode(folder, lake, timezone="Europe/Berlin")
    assert sql(lake, "select device, t, Kph from can.can1_speed") == [("van_7", at(2 - 7200), 7)]


def test_an_extended_flag_in_bit_31_and_a_missing_bus_are_understood(folder, lake):
    fields = [
        ("CAN_DataFrame.ID", "<u4"),
        ("CAN_DataFrame.DLC", "u1"),
        ("CAN_DataFrame.DataBytes", "u1", (12,)),
    ]
    records = np.array([(256, 2, [5] + [0] * 11), (EXTENDED | 256, 9, [6] + [0] * 11)], fields)
    with MDF() as mdf:
        mdf.header.start_time = START.replace(tzinfo=UTC)
        mdf.append([Signal(records, [0.5, 1.5], name="CAN_DataFrame")])
        save(mdf, folder / "a.mf4", compression=2)
    summary = decode(put(folder, {"can1-a.dbc": SPEED_DBC}), lake)
    assert sql(lake, "select t, Kph from can.can1_speed") == [(at(0.5), 5)]
    assert summary.unknown_identifiers == {"CAN1": {"00000100": 1}}
    assert "read as channel 1" in summary.notices[0]


@pytest.mark.parametrize("version", ["3.30", "4.10"])
def test_decoded_signals_become_a_table_per_channel_group(folder, lake, version):
    times = np.array([0, 43_200.5])
    with MDF(version=version) as mdf:
        mdf.header.start_time = datetime(2024, 5, 1, 12, tzinfo=UTC)
        speed = Signal(
            np.array([10, 20], np.uint8), times, name="Engine.Speed", conversion={"a": 0.5, "b": 1}
        )
        mdf.append([speed, Signal(np.array([b"on", b"off"]), times, name="t", encoding="latin-1")])
        mdf.append([Signal(np.array([2**63 + 1], np.uint64), times[:1], name="Count")])
        save(mdf, folder / "rig" / "run.mdf")
    assert not decode(folder, lake).failed
    assert sql(
        lake, "select t, Engine_Speed, t_2, date_created from can.group_engine_speed_t order by t"
    ) == [
        (at(0), 6, "on", "2024/05/01"),
        (at(43_200.5), 11, "off", "2024/05/02"),
    ]
    assert sql(lake, 'select "Count" from can.group_count') == [(2**63 + 1,)]
    assert decode(folder, lake).logs_unchanged == 1


def test_a_cut_or_empty_file_of_another_writer_is_set_aside(folder, lake):
    with MDF() as mdf:
        save(mdf, folder / "empty.mf4")
        mdf.append([Signal(np.arange(999.0), np.arange(999.0), name="V")])
        whole = save(mdf, folder / "cut.mf4").read_bytes()
    result = cli("backlog", put(folder, {"cut.mf4": whole[:-100]}), lake, status=1)
    assert ("neither CAN or LIN frames nor signals" in result.stdout, "cut" in result.stdout) == (True, True)
    assert sql(lake, "select count(*) from meta.rejects") == [(2,)]


def test_an_old_header_with_only_a_wall_clock_follows_the_setting(folder, lake):
    with MDF(version="3.00") as mdf:
        mdf.header.date, mdf.header.time = b"01:05:2024", b"12:00:00"
        mdf.append([Signal(np.array([1.0]), [2.0], name="V")])
        save(mdf, folder / "a.mdf")
    cli("backlog", folder, lake, "--timezone", "Europe/Berlin", env={"TZ": "Asia/Tokyo"})
    assert sql(lake, "select t from can.group_v") == [(at(2 - 7200),)]


def test_labelled_values_are_scaled_and_a_file_exported_again_replaces_its_rows(folder, lake):
    labelled = {"val_0": 4, "text_0": "SNA", "default_addr": {"a": 0.5, "b": -40}}
    for groups in (1, 2):
        with MDF() as mdf:
            mdf.header.start_time = START.replace(tzinfo=UTC)
            for name in ["Other", "CAN_Engine.Heat"][-groups:]:
                mdf.append([Signal(np.array([3, 4], np.uint8), [0, 1], name=name, conversion=labelled)])
            save(mdf, folder / "a.mf4", overwrite=True)
        decode(folder, lake)
    rows = sql(
        lake, "select CAN_Engine_Heat, CAN_Engine_Heat_label from can.group_can_engine_heat order by t"
    )
    assert rows == [(-38.5, None), (None, "SNA")]


def test_a_finalized_copy_that_came_first_does_not_hide_a_cut_upload(folder, lake, tmp_path):
    whole = speeds(range(1000))
    with MDF(put(tmp_path, {"a.MF4": whole}) / "a.MF4") as mdf:
        save(mdf, folder / "finalized.mf4")
    for files in ({"a.dbc": SPEED_DBC}, {"whole.MF4": whole}, {"cut.MF4": whole[:-1700]}):
        decode(put(folder, files), lake)
    assert sql(lake, "select count(*) from can.can1_speed") == [(1000,)]
