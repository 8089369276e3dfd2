"""SQL over a lake: the views, the mapping and the command."""

import json
import os
import random
import shutil

import duckdb
import pyarrow.parquet as pq
import pytest

from buslake import query
from buslake.errors import BuslakeError
from buslake.jobs.mapping import refresh_mapping
from buslake.lake.lake import Lake
from buslake.lake.log import checkpoints
from buslake.lake.log.records import InputRecord, files_of
from tests.lake.tables import INPUTS, TABLE, VALUES, load
from tests.support import cli, sql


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
    with pytest.raises(duckdb.Error, match="is missing; run buslake repair"):
        sql(tmp_path, "select count(*) from can.can1_lost")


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


@pytest.mark.parametrize("fault", ["missing", "altered"])
@pytest.mark.parametrize("device", ["11111111", "33333333"])
def test_a_damaged_file_fails_only_the_queries_that_need_it_and_by_its_name(place, fault, device):
    lake = Lake(place)
    for name in ("11111111", "22222222", "33333333"):
        load(lake, table=f"{name}/CAN1_Demo", **{name: [0x0102030405060708]})
    refresh_mapping(lake)
    (key,) = lake.snapshot().items(files_of(f"{device}/CAN1_Demo"))
    sound = lake.store.read(key)
    lake.store.delete(key)
    if fault == "altered":
        lake.store.write(key, sound.replace(bytes([8, 7, 6, 5]), bytes([9, 7, 6, 5])))
    others = f"select count(v) from can.can1_demo where device <> '{device}'"
    assert cli("sql", place, others, "--format", "csv").stdout.split()[1] == "2"
    for needing in ("select max(v) from can.can1_demo where v > 0", f"select v from tbl_{device}_can1_demo"):
        error = cli("sql", place, needing, status=1).stderr
        assert error == f"buslake: the lake's file {lake.store.url(key)} is {fault}; run buslake repair\n"
        with pytest.raises(duckdb.Error, match=f"{key} is {fault}"):
            sql(place, needing)
    if lake.store.is_local:
        assert sql(place, others) == [(2,)]
    lake.store.write(key, sound)
    assert sql(place, "select count(v) from can.can1_demo") == [(3,)]


def test_a_file_that_rots_under_its_seal_is_never_merged_and_then_fails_queries(lake, tmp_path):
    load(lake, a=[0x0102030405060708])
    load(lake, b=[2])
    (path,) = [path for path in tmp_path.rglob("*.parquet") if bytes([8, 7, 6, 5]) in path.read_bytes()]
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(bytes([8, 7, 6, 5]), bytes([9, 7, 6, 5])))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert f"{path} is altered" in cli("compact", tmp_path, status=1).stdout
    assert f"{path} is altered" in cli("sql", tmp_path, VALUES, status=1).stderr
    assert "1 altered" in cli("verify", tmp_path, status=1).stdout


def test_a_query_beside_a_busy_writer_shows_its_own_error(lake, tmp_path):
    load(lake, a=[1])
    calls = []

    def consume(connection):
        load(lake, **{f"n{len(calls)}": [1]})
        calls.append(1)
        return connection.sql("select 'abc'::int").fetchall()

    with pytest.raises(BuslakeError, match="Could not convert string 'abc'"):
        query.run(str(tmp_path), VALUES, consume)
    assert len(calls) == 1


def test_a_query_that_fails_keeps_the_old_output_file(lake, tmp_path):
    load(lake, a=[1])
    target = tmp_path / "_out" / "old.csv"
    target.parent.mkdir()
    target.write_text("old")
    cli(
        "sql",
        tmp_path,
        "select if(i < 500000, i, error('late')) from range(600000) t(i)",
        "-o",
        target,
        status=1,
    )
    assert [path.read_text() for path in target.parent.iterdir()] == ["old"]


@pytest.mark.parametrize("sound_with_w", [0, 1])
def test_no_filter_on_a_newer_column_hides_a_lost_file(lake, tmp_path, sound_with_w):
    for n, (device, column) in enumerate(
        [("11111111", "w")] * (1 + sound_with_w) + [("22222222", "x"), ("33333333", "v")]
    ):
        load(lake, table=f"{device}/CAN1_Demo", column=column, **{f"n{n}": [1]})
    lake.store.delete(min(lake.snapshot().items(files_of("11111111/CAN1_Demo"))))
    for column in "vwx":
        with pytest.raises(duckdb.Error, match="is missing"):
            sql(tmp_path, f"select count(*) from can.can1_demo where {column} > 0 or w > 0")
    with pytest.raises(duckdb.Error, match="is missing"):
        sql(tmp_path, "select count(*) from can.can1_demo where w > 0")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(checkpoints, "RECENT_BYTES", 1)
    monkeypatch.setattr(checkpoints, "SHARD_BYTES", 500)


def test_the_mapping_follows_inputs_that_come_change_and_go_among_many(lake, tmp_path, small_shards):
    chance = random.Random(1)
    for turn in range(8):
        with lake.transaction("test") as transaction:
            for number in chance.sample(range(60), 3 if turn else 50):
                record = InputRecord(turn, "", "loaded") if chance.random() < 0.7 else None
                path = f"it's é{number}"
                transaction.put(INPUTS, path, record) if record else transaction.delete(INPUTS, path)
            transaction.commit()
        if turn % 3 == 0:
            lake.log.write_checkpoint(lake.log.head())
        refresh_mapping(lake)
        with duckdb.connect(tmp_path / "buslake.duckdb", read_only=True) as reader:
            listed = reader.sql("select path, size_bytes from meta.sources order by 1").fetchall()
        assert listed == sorted((path, record.size) for path, record in lake.snapshot().items(INPUTS).items())
    assert len(list(lake.snapshot().slices(INPUTS))) > 2


def test_a_connection_outlives_the_records_of_its_commit(lake, tmp_path, small_shards):
    for table in (TABLE, "AABBCCDD/CAN1_Lost"):
        load(lake, table=table, a=[1])
    lake.log.write_checkpoint(lake.log.head())
    refresh_mapping(lake)
    with query.connect(str(tmp_path)) as connection:
        for table in (TABLE, "AABBCCDD/CAN1_Lost"):
            load(lake, table=table, b=[2])
        lake.renew_checkpoints("test")
        min(tmp_path.glob("*/CAN1_Lost/*/*/*/*")).write_bytes(b"")
        assert connection.sql(VALUES).fetchall() == [(1,)]
        with pytest.raises(duckdb.Error, match="is altered"):
            connection.sql("from can.can1_lost").fetchall()


def test_mapping_more_rows_opens_no_file_and_gives_old_clients_the_columns(lake, tmp_path):
    """DuckDB before 1.5 refuses a view whose stored columns are not those of its query."""
    load(lake, a=[1])
    refresh_mapping(lake)
    load(lake, b=[2])
    (tmp_path / "AABBCCDD").rename(tmp_path / "away")
    refresh_mapping(lake)
    (tmp_path / "away").rename(tmp_path / "AABBCCDD")
    with duckdb.connect(tmp_path / "buslake.duckdb", read_only=True) as reader:
        stored = "select column_name, data_type from duckdb_columns() where table_name = 'can1_demo'"
        columns = reader.sql(stored).fetchall()
        assert columns == [row[:2] for row in reader.sql("describe from can.can1_demo").fetchall()]
        assert reader.sql(VALUES).fetchall() == [(1,), (2,)]
