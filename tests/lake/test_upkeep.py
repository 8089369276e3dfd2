"""Compacting, verifying, reporting, plotting, and taking over the vendor's lake."""

import json
import os
import shutil
import time
from datetime import timedelta

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.image import imread

from buslake.demo import fleet_tour, neutron_tour
from buslake.demo.trial import write_trial
from buslake.jobs import backlog, capture, ingest, upkeep
from buslake.jobs.runner import Runner
from buslake.lake.lake import Lake
from buslake.lake.log import commits as log
from buslake.lake.log.records import LAST_COMMITS, LastCommit
from buslake.lake.upkeep import compaction
from buslake.mqtt.settings import IngestSettings
from buslake.settings import LakeSettings, PoolSettings
from tests.can.builders import DEVICE, SPEED_DBC, at, decode, put, speeds, tables_by_listing, tables_by_sql
from tests.can.rules import event
from tests.support import cli, sql

KPH = "select Kph from can.can1_speed order by t, Kph"


def compact(lake):
    return upkeep.compact(PoolSettings(lake=lake), Runner())


def everything(lake):
    names = [name for (name,) in sql(lake, "select name from meta.tables where name <> 'meta.tables'")]
    return dict(
        zip(
            names,
            sql(
                lake,
                " union all ".join(
                    f"select {n} as n, count(*), sum(hash(x::varchar)) from {name} x"
                    for n, name in enumerate(names)
                )
                + " order by n",
            ),
            strict=True,
        )
    )


def test_compaction_keeps_every_row_of_all_three_sources(tmp_path):
    lake = str(tmp_path / "lake")
    for n in range(3):
        decode(put(tmp_path / "logs", {"a.dbc": SPEED_DBC, f"{n}.MF4": speeds([n], split=n)}), lake)
        write_trial(tmp_path / "trials", messages=200, seed=n + 1)
        ingest.run(IngestSettings(paths=[tmp_path / "trials"], lake=lake), Runner())
    for _ in range(2):  # each mock cluster is a new stream
        time.sleep(1)  # so that the two runs start at different times
        neutron_tour.tour(tmp_path, lake, lambda _, settings: capture.run(settings, Runner()))
    before, files = everything(lake), upkeep.status(LakeSettings(lake=lake), Runner()).tables
    assert not compact(lake).failed
    after = upkeep.status(LakeSettings(lake=lake), Runner()).tables
    assert everything(lake) == before
    for table in (f"{DEVICE}/CAN1_Speed", "mqtt/messages", "neutron/events"):
        assert after[table]["files"] < files[table]["files"]
    assert compact(lake).files_merged == 0
    assert not upkeep.verify(LakeSettings(lake=lake), Runner()).failed


def test_a_log_can_still_be_replaced_after_compaction(place, tmp_path):
    for n in range(3):
        decode(put(tmp_path, {"a.dbc": SPEED_DBC, f"{n}.MF4": speeds([10 * n], split=n)}), place)
    assert compact(place).files_merged == 3
    decode(put(tmp_path, {"1.MF4": speeds([10, 11], split=1)}), place)
    assert cli("sql", place, KPH, "--format", "csv").stdout.split() == ["Kph", "0.0", "10.0", "11.0", "20.0"]
    assert tables_by_sql(place) == tables_by_listing(place)


def test_old_leftovers_and_commits_go_and_recent_ones_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "COMMITS_PER_FOLDER", 10)
    monkeypatch.setattr(compaction, "COMMITS_PER_FOLDER", 10)
    monkeypatch.setattr(log, "CHECKPOINT_EVERY_COMMITS", 12)
    decode(put(tmp_path / "logs", {"a.dbc": SPEED_DBC, "1.MF4": speeds([1])}), tmp_path / "lake")
    lake, asleep = Lake(str(tmp_path / "lake")), Lake(str(tmp_path / "lake"))
    asleep.snapshot()
    for n in range(40):
        with lake.transaction("test") as transaction:
            transaction.put(LAST_COMMITS, str(n), LastCommit(""))
            transaction.commit()
    for age in (60, 3 * 86400):
        lake.store.write(f"_staging/{int(time.time()) - age:08x}0123456789.staged", b"")
    assert (compaction.delete_leftovers(lake), len(list(lake.store.walk("_staging")))) == (1, 1)
    monkeypatch.setattr(compaction, "KEEP_LOG", timedelta(seconds=-5))
    assert compaction.delete_leftovers(lake) == 19
    assert asleep.snapshot().number == lake.snapshot().number
    assert sql(tmp_path / "lake", KPH) == [(1,)]


def test_verify_names_missing_altered_and_stray_files_and_status_counts(tmp_path):
    lake = tmp_path / "lake"
    for n in range(3):
        decode(
            put(tmp_path / "logs", {"a.dbc": SPEED_DBC, f"{n}.MF4": speeds([n], split=n), "bad.MF4": b""}),
            lake,
        )
    status = json.loads(cli("status", lake, "--json").stdout)
    assert (status["sources"], status["rejects"]) == ({"can": {"loaded": 3, "rejected": 1}}, 1)
    assert status["tables"][f"{DEVICE}/CAN1_Speed"]["rows"] == 3
    assert "backlog: 20" in cli("status", lake).stdout
    cli("verify", lake)
    gone, changed, kept = sorted(lake.glob("*/CAN1_Speed/**/*.parquet"))
    gone.unlink()
    changed.write_bytes(changed.read_bytes().replace(b"Kph", b"Mph"))
    stray = shutil.copy(kept, kept.with_name("copy.parquet"))
    cli("map", lake)
    found = json.loads(cli("verify", lake, "--json", status=1).stdout)
    assert [found[kind] for kind in ("missing", "altered", "stray")] == [
        [os.path.relpath(p, lake)] for p in (gone, changed, stray)
    ]
    assert "run buslake verify" in compact(lake).failures[0]


def test_map_rebuilds_the_mapping_of_a_moved_lake(tmp_path):
    decode(put(tmp_path / "logs", {"a.dbc": SPEED_DBC, "1.MF4": speeds([1])}), tmp_path / "old")
    cli("map", (tmp_path / "old").rename(tmp_path / "new"))
    with duckdb.connect(tmp_path / "new/buslake.duckdb", read_only=True) as connection:
        assert connection.sql(KPH).fetchall() == [(1,)]
    assert "is not a lake" in cli("map", tmp_path / "logs", status=2).stderr


def vendor_file(lake, key, **columns):
    (lake / key).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), lake / key, version="1.0", store_schema=False)
    return (lake / key).read_bytes()


@pytest.mark.parametrize("order", ["map first", "backlog alone", "vendor last", "compacted"])
def test_a_backlog_over_a_vendor_lake_leaves_no_duplicates(tmp_path, order):
    rule = event(
        messages_filtered_list=[["CAN1_Speed"]], trigger_signals=["Kph"], lower_threshold=1, upper_threshold=4
    )
    folder = put(
        tmp_path / "logs",
        {"a.dbc": SPEED_DBC, "2.MF4": speeds([3, 4], split=2), "events.json": {"events": [rule]}},
    )
    lake, shared = tmp_path / "lake", f"{DEVICE}/CAN1_Speed/2024/05/01/00000001_00000001.parquet"
    if order == "vendor last":  # an earlier log gives our own event its starting state
        decode(put(folder, {"1.MF4": speeds([1])}), lake)
    original = vendor_file(lake, shared, t=[at(n) for n in range(1, 7)], Kph=[float(n) for n in range(1, 7)])
    vendor_file(lake, shared.replace("01.parquet", "09.parquet"), t=[at(9)], Kph=[9.0])
    vendor_file(lake, f"{DEVICE}/CAN2_Other/2024/05/01/00000001_00000001.parquet", t=[at(3)], V=[7.0])
    vendor_file(lake, f"{DEVICE}/messages/2024/01/01/messages.parquet", MessageName=["CAN1_Speed"])
    vendor_file(
        lake,
        "aggregations/devicemeta/2024/01/01/devicemeta.parquet",
        MetaName=[f"Van ({DEVICE})"],
        DeviceId=[DEVICE],
    )
    for device in (DEVICE, "11111111"):
        vendor_file(
            lake,
            f"aggregations/events/2024/05/01/{device}_x_00000001_00000001.parquet",
            t=[at(4)],
            DeviceID=[device],
            EventName=["Hot"],
        )
    crash = f"aggregations/events/2024/05/01/{DEVICE}_y_00000001_00000001.parquet"
    vendor_file(lake, crash, t=[at(5)], DeviceID=[DEVICE], EventName=["Crash"])
    if order != "backlog alone":
        cli("map", lake)
        assert sql(lake, KPH) == [(n,) for n in (1, 2, 3, 4, 5, 6, 9)]
    if order == "compacted":
        compact(lake)
    decode(folder, lake)
    assert sql(lake, KPH) == [(n,) for n in (1, 2, 3, 4, 5, 6, 9)]
    assert sql(lake, "select V from can.can2_other") == [(7,)]
    assert sql(lake, "select DeviceID, EventName from tbl_aggregations_events order by 1, 2") == [
        ("11111111", "Hot"),
        (DEVICE, "Crash"),
        (DEVICE, "Hot"),
    ]
    assert sql(lake, "select MetaName from tbl_aggregations_devicemeta") == [(f"Van ({DEVICE})",)]
    assert (lake / "_replaced" / shared).read_bytes() == original
    assert tables_by_sql(lake) == tables_by_listing(lake)
    cli("verify", lake)


def test_a_corrupt_vendor_file_is_set_aside_once(tmp_path):
    vendor_file(tmp_path, f"{DEVICE}/CAN1_Speed/2024/05/01/00000001_00000001.parquet", t=[at(1)], Kph=[1.0])
    put(tmp_path, {f"{DEVICE}/CAN1_Speed/2024/05/01/00000001_00000002.parquet": b"PAR1 broken"})
    assert "00000001_00000002.parquet" in cli("map", tmp_path, status=1).stdout
    cli("map", tmp_path)
    assert (sql(tmp_path, KPH), sql(tmp_path, "select count(*) from meta.rejects")) == ([(1,)], [(1,)])


def test_plot_draws_lines_tracks_and_counts(tmp_path):
    lake = tmp_path / "lake"
    fleet_tour.tour(tmp_path, str(lake), lambda _, settings: backlog.run(settings, Runner()))
    for query in (
        "select t, EngineSpeed, device from can.can1_eec1_s00",
        "select Latitude, Longitude, device from can.can2_gnsspos order by t",
        "select EngineSpeed as x, EngineTorque as y from can.can1_eec1_s00",
    ):
        cli("plot", lake, query, "-o", tmp_path / "a.png", "--title", "$a_$")
        pixels = imread(tmp_path / "a.png")[..., :3]
        assert (pixels.max(axis=2) - pixels.min(axis=2) > 0.2).mean() > 0.005, "nothing was drawn in colour"
    assert (
        "needs rows"
        in cli("plot", lake, "select 1, 2 where false", "-o", tmp_path / "a.png", status=2).stderr
    )


def test_a_file_that_the_vendors_tool_wrote_again_is_taken_over_again(tmp_path):
    for count in (2, 4):
        times = pa.array([at(n) for n in range(count)], pa.timestamp("us"))
        vendor_file(
            tmp_path,
            f"{DEVICE}/CAN1_Speed/2024/05/01/00000001_00000001.parquet",
            t=times,
            Kph=[*map(float, range(count))],
        )
        cli("map", tmp_path)
    decode(put(tmp_path / "_logs", {"a.dbc": SPEED_DBC, "a.MF4": speeds([1])}), tmp_path)
    assert sql(tmp_path, KPH) == [(0,), (1,), (2,), (3,)]
