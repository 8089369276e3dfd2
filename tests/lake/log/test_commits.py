"""The commit log never passes damage off as its end."""

import json
import shutil

import pytest

import buslake
from buslake.errors import BuslakeError, DamagedLakeError, SettingsError
from buslake.lake.lake import Lake
from buslake.lake.log.keys import COMMITS, COPIES, commit_key
from tests.lake.tables import VALUES, listed, load
from tests.support import cli, sql


def test_a_newer_format_is_refused_by_name(lake, tmp_path):
    load(lake, a=[1])
    lake.store.write(commit_key(2), json.dumps({"format": 99, "shape": "unknown"}).encode())
    with pytest.raises(SettingsError, match=r"format 99.*upgrade buslake"):
        buslake.connect(tmp_path)


def test_a_damaged_commit_is_named(lake, tmp_path):
    load(lake, a=[1])
    lake.store.write(commit_key(1), b'{"format": 1, "id"')
    lake.store.delete(commit_key(1, COPIES))
    with pytest.raises(BuslakeError, match=r"0000000001\.json is damaged"):
        buslake.connect(tmp_path)


def load_six(lake):
    for value in range(6):
        load(lake, **{f"n{value}": [value]})
    return [(value,) for value in range(6)]


@pytest.mark.parametrize("number", [1, 3, 6])
@pytest.mark.parametrize("damage", [None, lambda data: data.replace(b'"size":', b'"size":1')])
def test_the_copy_of_a_record_stands_in_for_it_and_no_writer_fills_the_gap(lake, tmp_path, number, damage):
    expected, path = load_six(lake), tmp_path / commit_key(number)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    load(Lake(str(tmp_path)), last=[6])
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [*expected, (6,)]
    assert commit_key(number) in cli("verify", tmp_path, status=1).stdout
    cli("repair", tmp_path)
    cli("verify", tmp_path)


def test_a_record_that_is_lost_with_its_copy_stops_readers_and_writers(lake, tmp_path):
    load_six(lake)
    for folder in (COMMITS, COPIES):
        lake.store.delete(commit_key(2, folder))
    for attempt in (lambda: sql(tmp_path, VALUES), lambda: load(Lake(str(tmp_path)), last=[6])):
        with pytest.raises(DamagedLakeError, match=r"0000000002\.json is missing; run buslake repair"):
            attempt()


def test_a_process_that_was_ahead_of_the_damage_follows_the_repair(lake, tmp_path):
    load_six(lake)
    for folder in (COMMITS, COPIES):
        lake.store.delete(commit_key(3, folder))
    cli("repair", tmp_path)
    load(lake, last=[6])
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(0,), (1,), (6,)]
    assert listed(tmp_path / "_aside") == [(2,), (3,), (4,), (5,)]


def test_damaged_checkpoints_need_no_repair(lake, tmp_path, monkeypatch):
    monkeypatch.setattr("buslake.lake.log.checkpoints.CHECKPOINT_EVERY_COMMITS", 2)
    expected = load_six(lake)
    for path in sorted(tmp_path.glob("_lake/checkpoints/*"), reverse=True):
        path.write_bytes(path.read_bytes().replace(b"CAN1_Demo", b"CAN1_Memo"))
        assert sql(tmp_path, VALUES) == expected
    load(Lake(str(tmp_path)), last=[6])
    assert Lake(str(tmp_path)).snapshot().base.number == 7


def test_no_new_log_is_begun_beside_the_files_of_a_lost_one(lake, tmp_path):
    load_six(lake)
    shutil.rmtree(tmp_path / "_lake")
    for attempt in (lambda: sql(tmp_path, VALUES), lambda: load(lake, last=[6])):
        with pytest.raises(DamagedLakeError, match="commit log _lake is gone"):
            attempt()
