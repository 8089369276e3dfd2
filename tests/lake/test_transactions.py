"""The lake's promises, shown with a job that is as small as can be."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import buslake
from buslake import query
from buslake.errors import BuslakeError, ConflictError, SettingsError
from buslake.jobs.mapping import refresh_mapping
from buslake.lake.lake import Lake
from buslake.lake.log import commits as log
from buslake.lake.log.records import REJECTS, Source, files_of, sources_of
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.rejects import Reject, write_rejects
from tests.support import cli, sql

TABLE = "AABBCCDD/CAN1_Demo"
VALUES = "select v from tbl_aabbccdd_can1_demo order by v"
INPUTS = sources_of("can")


def stage(transaction, table=TABLE, column="v", **owners):
    values = [value for part in owners.values() for value in part]
    rows = pa.table({"t": [datetime(2024, 5, 1)] * len(values), column: values})
    parts = [(owner, len(part)) for owner, part in owners.items()]
    transaction.write(table, "2024/05/01/part", rows, parts, Encoding(time_column="t"))
    for owner in owners:
        transaction.put(INPUTS, owner, Source(1, transaction.id, "loaded", owner))


def load(lake, **options):
    with lake.transaction("test") as transaction:
        stage(transaction, **options)
        transaction.commit()


def listed(folder):
    return sorted((v,) for path in folder.rglob("*.parquet") for v in pq.read_table(path)["v"].to_pylist())


@pytest.fixture
def lake(tmp_path):
    return Lake(str(tmp_path))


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
    monkeypatch.setattr(log, "CHECKPOINT_EVERY_COMMITS", 7)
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
    with pytest.raises(PermissionError):
        load(lake, b=[2])
    assert sql(tmp_path, "select v, device, date_created from can.can1_demo order by v") == [
        (1, "AABBCCDD", "2024/05/01"),
        (2, "AABBCCDD", "2024/05/01"),
    ]


def test_a_query_overtaken_by_a_replacement_is_run_again(lake, tmp_path):
    load(lake, a=[1], b=[2])
    calls = []

    def consume(connection):
        if not calls:
            with lake.transaction("test") as transaction:
                transaction.drop(["a"], [TABLE])
                transaction.commit()
        calls.append(1)
        return connection.sql(VALUES).fetchall()

    assert query.run(str(tmp_path), VALUES, consume) == [(2,)]
    assert len(calls) == 2


def test_a_table_whose_columns_changed_reads_whole(lake, tmp_path):
    load(lake, a=[1])
    load(lake, column="w", b=[2.5])
    assert sql(tmp_path, "select v, w from can.can1_demo order by v") == [(1, None), (None, 2.5)]


def test_the_mapping_serves_plain_duckdb_and_an_open_reader_blocks_nothing(lake, tmp_path):
    load(lake, a=[1])
    refresh_mapping(lake)
    with duckdb.connect(tmp_path / "buslake.duckdb", read_only=True) as reader:
        load(lake, b=[2])
        refresh_mapping(lake)
        assert reader.sql(VALUES).fetchall() == [(1,)]
    with duckdb.connect(tmp_path / "buslake.duckdb", read_only=True) as reader:
        assert reader.sql(VALUES).fetchall() == [(1,), (2,)]
        assert reader.sql("select files, rows from meta.tables where name like 'tbl%'").fetchall() == [(2, 2)]


@pytest.mark.parametrize("name", ["moved", "it's [a] lake?", "région é=1"])
def test_a_moved_lake_answers_under_any_folder_name(tmp_path, name):
    load(Lake(str(tmp_path / "old")), a=[1])
    refresh_mapping(Lake(str(tmp_path / "old")))
    shutil.move(tmp_path / "old", tmp_path / name)
    assert sql(tmp_path / name, "from can.can1_demo")[0][1:] == (1, "AABBCCDD", "2024/05/01")


def test_a_damaged_mapping_is_disposable(lake, tmp_path):
    load(lake, a=[1])
    (tmp_path / "buslake.duckdb").write_bytes(b"not a database" * 1000)
    assert sql(tmp_path, VALUES) == [(1,)]


def test_a_lost_file_costs_only_its_table(lake, tmp_path):
    load(lake, a=[1])
    load(lake, table="AABBCCDD/CAN1_Lost", b=[2])
    (key,) = lake.snapshot().items(files_of("AABBCCDD/CAN1_Lost"))
    lake.store.delete(key)
    assert sql(tmp_path, VALUES) == [(1,)]
    with pytest.raises(duckdb.Error, match="run buslake verify"):
        sql(tmp_path, "select count(*) from can.can1_lost")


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


def test_a_newer_format_is_refused_by_name(lake, tmp_path):
    load(lake, a=[1])
    lake.store.write(log.commit_key(2), json.dumps({"format": 99, "shape": "unknown"}).encode())
    with pytest.raises(SettingsError, match=r"format 99.*upgrade buslake"):
        buslake.connect(tmp_path)


def test_a_damaged_commit_is_named(lake, tmp_path):
    load(lake, a=[1])
    lake.store.write(log.commit_key(1), b'{"format": 1, "id"')
    with pytest.raises(BuslakeError, match=r"0000000001\.json is damaged"):
        buslake.connect(tmp_path)


def test_sql_gives_each_format(lake, tmp_path):
    load(lake, a=[1, 2])
    assert cli("sql", tmp_path, VALUES, "--format", "csv").stdout == "v\n1\n2\n"
    assert json.loads(cli("sql", tmp_path, VALUES + ";", "--format", "json").stdout) == [{"v": 1}, {"v": 2}]
    assert json.loads(cli("sql", tmp_path, "select 1 where false", "--format", "json").stdout) == []
    assert "tbl_aabbccdd_can1_demo" in cli("sql", tmp_path, input="show tables").stdout
    cli("sql", tmp_path, VALUES, "-o", tmp_path / "_out.parquet")
    assert pq.read_table(tmp_path / "_out.parquet").to_pydict() == {"v": [1, 2]}


def test_sql_names_the_cause_of_bad_usage(lake, tmp_path):
    assert "is not a lake" in cli("sql", tmp_path, "select 1", status=2).stderr
    load(lake, a=[1])
    assert "can1_demo" in cli("sql", tmp_path, "from can.can1_dem", status=2).stderr


def test_any_statement_with_a_result_can_be_saved(lake, tmp_path):
    load(lake, a=[1, 2])

    def objects(statement):
        return json.loads(cli("sql", tmp_path, "--format", "json", statement).stdout)

    assert objects("pivot (select v from can.can1_demo) on v using count(*)") == [{"1": 1, "2": 1}]
    assert objects("show tables") == [{"name": "tbl_aabbccdd_can1_demo"}]
    assert objects("""select 'nan'::double as "a'b", '{"k": 1}'::json as j""") == [
        {"a'b": None, "j": {"k": 1}}
    ]
    assert (
        cli(
            "sql", tmp_path, "pivot (select v from can.can1_demo) on v using count(*)", "--format", "csv"
        ).stdout
        == "1,2\n1,1\n"
    )
