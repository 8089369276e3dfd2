"""What a repair keeps, puts back and leaves alone."""

import os
import shutil

import duckdb
import pytest

from buslake.errors import ConflictError, DamagedLakeError
from buslake.jobs.mapping import refresh_mapping
from buslake.lake.lake import Lake
from tests.lake.tables import TABLE, VALUES, listed, load, stage
from tests.lake.upkeep.jobs import repair
from tests.lake.upkeep.site import site_in
from tests.support import cli, sql


def only_file(folder):
    (path,) = folder.glob(f"{TABLE}/**/*.parquet")
    return path


def test_files_that_a_link_leads_to_are_left_where_they_are(tmp_path):
    load(Lake(str(tmp_path / "lake")), a=[1])
    (tmp_path / "outside").mkdir()
    shutil.copy(only_file(tmp_path / "lake"), tmp_path / "outside/mine.parquet")
    for name in "0aAz":
        (tmp_path / "lake" / name).symlink_to("AABBCCDD")
    (tmp_path / "lake/exports").symlink_to(tmp_path / "outside")
    assert repair(tmp_path / "lake").lines() == ["Found nothing to repair."]
    assert (sql(tmp_path / "lake", VALUES), os.listdir(tmp_path / "outside")) == ([(1,)], ["mine.parquet"])


@pytest.mark.parametrize("fault", ["missing", "altered"])
def test_a_file_whose_bytes_lie_elsewhere_in_the_lake_is_put_back(lake, tmp_path, fault):
    load(lake, a=[1])
    path = only_file(tmp_path)
    path.rename(tmp_path / "AABBCCDD/moved.parquet")
    if fault == "altered":
        path.write_bytes(b"PAR1")
    summary = repair(tmp_path)
    assert (len(summary.put_back), summary.rows_lost, summary.stray) == (1, 0, [])
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(1,)]


def test_a_file_that_cannot_be_read_costs_only_itself(lake, tmp_path):
    load(lake, a=[1])
    load(lake, table="11111111/CAN1_Demo", b=[2])
    path = only_file(tmp_path)
    path.unlink()
    path.symlink_to(path.name)
    assert sql(tmp_path, "select v from can.can1_demo where device = '11111111'") == [(2,)]
    assert path.name in cli("verify", tmp_path, status=1).stdout
    assert repair(tmp_path).rows_lost == 1


def test_the_loss_of_the_last_record_with_its_copy_is_noticed(lake, tmp_path):
    for value in (1, 2):
        load(lake, **{f"n{value}": [value]})
    refresh_mapping(lake)
    for path in tmp_path.glob("_lake/*/*/0000000002.json"):
        path.unlink()
    with pytest.raises(DamagedLakeError, match="is missing"):
        sql(tmp_path, VALUES)
    repair(tmp_path)
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(1,)]


def test_a_writer_at_work_begins_no_new_log_when_the_old_one_vanishes(lake, tmp_path):
    load(lake, a=[1])
    with lake.transaction("test") as transaction:
        stage(transaction, b=[2])
        shutil.rmtree(tmp_path / "_lake")
        with pytest.raises(ConflictError):
            transaction.commit()


def test_a_damaged_mapping_is_built_anew(lake, tmp_path):
    load(lake, a=[1])
    repair(tmp_path)
    mapping = tmp_path / "buslake.duckdb"
    before = mapping.stat().st_ino
    repair(tmp_path)
    assert mapping.stat().st_ino != before
    with duckdb.connect(mapping, read_only=True) as connection:
        assert connection.sql(VALUES).fetchall() == [(1,)]


def test_a_stream_that_the_log_lost_is_captured_from_the_beginning_whatever_its_settings_say(tmp_path):
    with site_in(tmp_path) as site:
        site.arrive()
        site.capture(tmp_path / "lake")
        shutil.rmtree(tmp_path / "lake/_lake")
        repair(tmp_path / "lake")
        assert site.capture(tmp_path / "lake", start_from="now").events == 120
