"""What a repair does about lost CAN rows."""

import shutil

import pytest

from buslake.can.vendor.adoption import adopt_files
from buslake.lake.lake import Lake
from tests.can.builders import DEVICE, SPEED_DBC, at, decode, put, speeds, tables_by_listing, tables_by_sql
from tests.can.rules import event
from tests.can.vendor.files import as_format_1, vendor_file
from tests.lake.upkeep.jobs import compact, forget, repair
from tests.support import cli, sql

KPH = "select Kph from can.can1_speed order by 1"


def lose(lake, pattern):
    for path in list(lake.glob(pattern)):
        path.unlink()


def test_an_input_that_is_gone_is_named_and_restored_once_it_is_back(folder, lake, tmp_path):
    decode(put(folder, {"a.dbc": SPEED_DBC, "1.MF4": speeds([1]), "2.MF4": speeds([2], split=2)}), lake)
    lose(lake, "*/CAN1_Speed/**/*.parquet")
    (folder / "2.MF4").rename(tmp_path / "archived.MF4")
    output = cli("repair", lake, status=1).stdout
    assert (
        f"next run of its job:\n  {folder}/1.MF4\nCannot be restored:\n  {folder}/2.MF4: the input is gone"
        in output
    )
    decode(folder, lake)
    assert sql(lake, "select status from meta.sources order by path") == [("loaded",), ("lost",)]
    (tmp_path / "archived.MF4").rename(folder / "back.MF4")
    decode(folder, lake)
    assert sql(lake, KPH) == [(1,), (2,)]


def test_a_repair_does_not_bring_forgotten_rows_back(folder, lake):
    decode(put(folder, {"a.dbc": SPEED_DBC, "1.MF4": speeds([1]), "2.MF4": speeds([2], split=2)}), lake)
    forget(lake, input=folder / "1.MF4")
    lose(lake, "*/CAN1_Speed/**/*.parquet")
    repair(lake)
    decode(folder, lake)
    assert sql(lake, KPH) == [(2,)]


def test_no_event_is_derived_from_an_altered_file(folder, lake):
    decode(put(folder, {"a.dbc": SPEED_DBC, "1.MF4": speeds([1, 2])}), lake)
    (path,) = lake.glob("*/CAN1_Speed/**/*.parquet")
    path.write_bytes(path.read_bytes().replace(b"\0\0\0\0\0\0\0\x40", b"\0\0\0\0\0\0\0\x41"))
    rule = event(messages_filtered_list=[["CAN1_Speed"]], trigger_signals=["Kph"])
    (failure,) = decode(put(folder, {"events.json": {"events": [rule]}}), lake).failures
    assert f"{path} is altered" in failure
    assert not (lake / "aggregations/events").exists()


@pytest.mark.parametrize("damage", ["our files", "the log"])
def test_the_vendors_rows_come_back_from_its_originals(folder, lake, damage):
    day = f"{DEVICE}/CAN1_Speed/2024/05/01"
    vendor_file(lake, f"{day}/00000001_00000001.parquet", t=[at(n) for n in (1, 2, 3)], Kph=[1.0, 2.0, 3.0])
    vendor_file(lake, f"{day}/00000001_00000009.parquet", t=[at(9)], Kph=[9.0])
    decode(put(folder, {"a.dbc": SPEED_DBC, "2.MF4": speeds([2], split=2)}), lake)
    compact(lake)
    shutil.rmtree(lake / "_lake") if damage == "the log" else lose(lake, f"{day}/*-*.parquet")
    assert not repair(lake).failed
    decode(folder, lake)
    assert sql(lake, KPH) == [(1,), (2,), (3,), (9,)]
    assert tables_by_sql(lake) == tables_by_listing(lake)


def test_the_vendors_rows_are_named_if_the_log_is_lost_and_their_original_forgotten(lake):
    key = "aggregations/tripsummary/2024/05/01/20240501.parquet"
    vendor_file(lake, key, TripStart=[at(1)] * 2, TripEnd=[at(2)] * 2, DeviceID=[DEVICE, "11112222"])
    cli("map", lake)
    forget(lake, device="11112222")
    shutil.rmtree(lake / "_lake")
    assert "20240501_adopted" in "".join(repair(lake).beyond_restoring)


def test_the_vendors_rows_are_named_if_only_other_files_have_an_original(lake):
    day = f"{DEVICE}/CAN1_Speed/2024/05/01"
    for n in (1, 2):
        vendor_file(lake, f"{day}/0000000{n}_00000001.parquet", t=[at(n)], Kph=[float(n)])
    adopt_files(Lake(str(lake)))
    compact(lake)
    (lake / "_replaced" / day / "00000002_00000001.parquet").unlink()
    lose(lake, f"{day}/*-*.parquet")
    assert "the vendor's tool wrote its rows" in "".join(repair(lake).beyond_restoring)
    assert sql(lake, KPH) == [(1,)]


def test_an_original_that_comes_back_spares_other_rows_that_format_1_took_over(lake):
    day = f"{DEVICE}/CAN1_Speed/2024/05/01"
    for n, more in [(1, {}), (2, {}), (3, {"Gear": [1.0, 1.0]}), (4, {"Gear": [1.0, 1.0]})]:
        vendor_file(lake, f"{day}/0000000{n}_00000001.parquet", t=[at(1), at(2)], Kph=[n, n + 0.5], **more)
    adopt_files(Lake(str(lake)))
    compact(lake)
    as_format_1(lake)
    (lake / "_replaced" / day / "00000002_00000001.parquet").unlink()
    lose(lake, f"{day}/00000004*-*.parquet")
    repair(lake)
    assert sorted(sql(lake, KPH)) == [(n / 2,) for n in range(2, 10)]
