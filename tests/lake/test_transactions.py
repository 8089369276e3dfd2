"""The lake's promises, shown with a job that is as small as can be."""

import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from buslake.errors import ConflictError, DamagedLakeError, SettingsError, UnknownOutcomeError
from buslake.lake import staging
from buslake.lake.lake import Lake
from buslake.lake.log.records import REJECTS
from buslake.lake.rejects import Reject, write_rejects
from tests.can.builders import SPEED_DBC, put, speeds
from tests.lake.tables import INPUTS, TABLE, VALUES, listed, load, stage
from tests.lake.upkeep.site import site_in
from tests.support import cli, sql


def test_uncommitted_rows_are_seen_by_no_reader_and_leave_nothing(lake, tmp_path):
    load(lake, a=[1])
    with lake.transaction("test") as transaction:
        stage(transaction, b=[2])
        assert sql(tmp_path, VALUES) == listed(tmp_path) == [(1,)]
    assert not list(lake.store.walk("_staging"))


def test_only_one_of_two_writers_can_consume_an_input(lake, tmp_path):
    with lake.transaction("test") as slow:
        stage(slow, a=[1, 2])
        load(Lake(str(tmp_path)), a=[1, 2])
        with pytest.raises(ConflictError):
            slow.commit()
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(1,), (2,)]


def test_neighbours_in_one_file_can_be_replaced_at_the_same_time(lake, tmp_path):
    load(lake, a=[1, 2], b=[3], c=[4, 5])
    with lake.transaction("test") as first, Lake(str(tmp_path)).transaction("test") as second:
        first.drop(["a"], [TABLE])
        stage(first, a=[10])
        second.drop(["c"], [TABLE])
        stage(second, c=[40])
        first.commit()
        second.commit()
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(3,), (10,), (40,)]


def test_many_writers_lose_nothing_across_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr("buslake.lake.log.checkpoints.CHECKPOINT_EVERY_COMMITS", 7)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: load(Lake(str(tmp_path)), **{f"input{n}": [n]}), range(60)))
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(n,) for n in range(60)]
    assert Lake(str(tmp_path)).snapshot().base.number > 40


def test_a_commit_whose_reply_is_lost_is_found_and_not_repeated(lake, tmp_path, monkeypatch):
    link = os.link

    def link_then_fail(*paths):
        link(*paths)
        raise TimeoutError

    monkeypatch.setattr(os, "link", link_then_fail)
    load(lake, a=[1])
    assert lake.snapshot().number == 1
    assert listed(tmp_path) == [(1,)]


def test_a_reader_that_may_not_write_sees_an_unpublished_commit(lake, tmp_path, monkeypatch):
    replace = os.replace

    def refuse(source, target):
        if str(target).endswith(".parquet"):
            raise PermissionError(13, "read-only")
        replace(source, target)

    load(lake, a=[1])
    monkeypatch.setattr(os, "replace", refuse)
    load(lake, b=[2])
    assert listed(tmp_path) == [(1,)]
    assert sql(tmp_path, "select v, device, date_created from can.can1_demo order by v") == [
        (1, "AABBCCDD", "2024/05/01"),
        (2, "AABBCCDD", "2024/05/01"),
    ]


def test_rejects_come_and_go_with_their_owner(lake, tmp_path):
    with lake.transaction("test") as transaction:
        write_rejects(transaction, "can", [("a", Reject("a.MF4", "cut")), ("b", Reject("b.MF4", "empty"))])
        transaction.commit()
    with lake.transaction("test") as transaction:
        transaction.drop(["a"], [REJECTS])
        transaction.commit()
    assert sql(tmp_path, "select path, reason from meta.rejects") == [("b.MF4", "empty")]


@pytest.mark.parametrize("table", ["../outside", "/etc", "a/../../b", "a'b"])
def test_no_table_name_leads_out_of_the_lake(lake, table):
    with pytest.raises(ValueError, match="not a safe path"):
        load(lake, table=table, a=[1])


def test_a_sweep_with_a_wrong_clock_fails_the_live_writer_instead_of_losing_its_rows(
    lake, tmp_path, monkeypatch
):
    load(lake, a=[1])
    with lake.transaction("test") as transaction:
        stage(transaction, b=[2])
        write = lake.store.write

        def sweep_just_before_the_marker(key, data):
            if key.startswith("_lake/pending"):
                assert staging.sweep(Lake(str(tmp_path)).store, math.inf) == 1
            write(key, data)

        monkeypatch.setattr(lake.store, "write", sweep_just_before_the_marker)
        with pytest.raises(ConflictError):
            transaction.commit()
    assert sql(tmp_path, "select path from meta.sources") == [("a",)]


def test_a_sweep_spares_the_files_of_a_commit_that_is_under_way(lake, tmp_path, monkeypatch):
    create = lake.store.create

    def sweep_just_before_the_record(key, data):
        staging.sweep(Lake(str(tmp_path)).store, math.inf)
        return create(key, data)

    monkeypatch.setattr(lake.store, "create", sweep_just_before_the_record)
    load(lake, a=[1])
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(1,)]


def test_a_staged_file_that_vanishes_fails_its_writer_and_spares_the_file_that_it_replaced(
    lake, tmp_path, monkeypatch
):
    load(lake, a=[1])
    create = lake.store.create

    def lose_staged_files(key, data):
        for path in tmp_path.glob("_staging/*.staged"):
            path.unlink()
        return create(key, data)

    monkeypatch.setattr(lake.store, "create", lose_staged_files)
    with lake.transaction("test") as transaction:
        transaction.drop(["a"], [TABLE])
        stage(transaction, a=[2])
        with pytest.raises(DamagedLakeError, match="is missing"):
            transaction.commit()
    assert listed(tmp_path / "_aside") == [(1,)]


def test_a_fault_past_the_commit_point_leaves_the_summaries_of_ingest_and_capture_true(tmp_path, monkeypatch):
    replace, failed = os.replace, set()

    def fail_once_per_table(source, target):
        table = os.path.dirname(target)
        if (
            str(target).endswith(".parquet")
            and table.endswith(("messages", "rejects"))
            and table not in failed
        ):
            failed.add(table)
            raise OSError(5, "Input/output error")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_once_per_table)
    with site_in(tmp_path) as site:
        site.arrive()
        summary = site.ingest(tmp_path / "trials")
        assert (summary.loaded, summary.rejected_lines, summary.failed) == (1, 1, True)
        summary = site.capture(tmp_path / "streams")
        assert (summary.events, summary.rejected, summary.failed) == (120, 1, True)
    assert len(failed) == 3
    assert sql(tmp_path / "streams", "select count(*) from neutron.events") == [(120,)]


def test_a_lake_that_was_deleted_and_made_again_is_not_served_from_memory(tmp_path):
    held = Lake.shared(str(tmp_path / "lake"))
    for values in ([1], [2, 3], [4, 5, 6], [7]):
        shutil.rmtree(tmp_path / "lake", ignore_errors=True)
        for value in values:
            load(Lake(str(tmp_path / "lake")), **{f"n{value}": [value]})
        assert Lake.shared(str(tmp_path / "lake")) is held
        assert list(held.snapshot().items(INPUTS)) == [f"n{value}" for value in values]


@pytest.mark.parametrize("name", ["what?", "back\\slash"])
def test_a_path_that_duckdb_cannot_use_is_refused_before_any_write(tmp_path, name):
    folder = put(tmp_path / "logs", {"a.dbc": SPEED_DBC, "a.MF4": speeds([1])})
    assert "choose another folder" in cli("backlog", folder, tmp_path / name, status=2).stderr
    assert os.listdir(tmp_path) == ["logs"]


@pytest.mark.parametrize("refusal", [PermissionError(13, "denied"), SettingsError("the token has expired")])
def test_a_commit_whose_reply_is_lost_keeps_its_files_if_the_store_then_refuses(
    lake, tmp_path, monkeypatch, refusal
):
    load(lake, a=[1])
    create = lake.store.create

    def refuse(key):
        raise refusal

    def create_then_fail(key, data):
        create(key, data)
        monkeypatch.setattr(lake.store, "read", refuse)
        raise TimeoutError

    monkeypatch.setattr(lake.store, "create", create_then_fail)
    with lake.transaction("test") as transaction:
        transaction.drop(["a"], [TABLE])
        stage(transaction, a=[2])
        with pytest.raises(UnknownOutcomeError):
            transaction.commit()
    assert sql(tmp_path, VALUES) == listed(tmp_path) == [(2,)]
