"""A filter on time spares files, and never changes a result."""

import os
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import pyarrow as pa
import pytest

import buslake
from buslake import query
from buslake.can.vendor.adoption import adopt_files
from buslake.cli.sql import answer
from buslake.errors import BuslakeError
from buslake.jobs.mapping import refresh_mapping
from buslake.lake.lake import Lake
from buslake.lake.parquet.arrow_writer import Encoding
from buslake.lake.sql.zoned_times import without_zones
from tests.can.vendor.files import vendor_file

START = datetime(2026, 3, 20)  # clocks in Berlin go forward nine days later
ONE, FLEET = "tbl_11111111_can1_demo", "can.can1_demo"


def write(transaction, device, times, time_column="t", **columns):
    rows = pa.table({"t": pa.array(times, pa.timestamp("us")), **columns})
    name = f"{times[0]:%Y/%m/%d}/part"
    transaction.write(f"{device}/CAN1_Demo", name, rows, "log", Encoding(time_column=time_column))


def run(root, sql):
    """As `buslake sql` does."""
    sql = without_zones(sql)
    return query.run(str(root), sql, lambda connection: fetch(connection, sql))


def fetch(connection, sql):
    return sorted(connection.sql(sql).fetchall(), key=repr)


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    """A file for each of the last 300 days, with a row per hour."""
    lake = Lake(str(tmp_path_factory.mktemp("year")))
    last = datetime.combine(datetime.now(UTC).date(), datetime.min.time())
    with lake.transaction("test") as transaction:
        for day in range(300):
            times = [last - timedelta(days=day, hours=-hour) for hour in range(24)]
            write(transaction, "11111111", times, v=[1.0] * 24)
        transaction.commit()
    refresh_mapping(lake)
    return lake.store.root, last - timedelta(days=100, hours=-10)


def files_opened(root, action):
    """How many files an action reads, by the times of access that the kernel keeps."""
    paths = list(Path(root).glob("*/CAN1_Demo/*/*/*/*"))
    for path in paths:
        os.utime(path, ns=(0, path.stat().st_mtime_ns))
    action()
    count = sum(path.stat().st_atime_ns != 0 for path in paths)
    if not count:
        pytest.skip("this file system keeps no times of access")
    return count


@pytest.mark.parametrize(
    "hour",
    [
        "t >= '{0}' and t < '{1}'",
        "t between timestamp '{0}' and timestamp '{0}' + interval 59 minutes",
        "t >= '{0:%Y-%m-%dT%H:%M:%SZ}' and t < '{1:%Y-%m-%dT%H:%M:%SZ}'",
        "date_trunc('hour', t) = make_timestamp({0:%Y, %m, %d, %H}, 0, 0)",
        "t >= current_date - interval 100 days and t < current_date - interval 100 days + interval 1 hour",
        "t >= now()::timestamp - interval 100 days and t < now()::timestamp - interval 100 days + interval 1 hour",
        "t = '{0}' or t < '2001-01-01'",
    ],
)
def test_one_hour_opens_few_of_300_files(year, hour):
    root, start = year
    sql = f"select count(v) from {FLEET} where {hour.format(start, start + timedelta(hours=1))}"

    def by_command():
        assert run(root, sql) == [(1,)]

    def by_connection():
        with buslake.connect(root) as connection:
            assert fetch(connection, sql) == [(1,)]

    assert files_opened(root, by_command) <= 5
    assert files_opened(root, by_connection) <= 20


@pytest.mark.parametrize(
    "hour",
    [
        "t between timestamptz '{0}+01' and timestamptz '{0:%Y-%m-%d %H}:59:00+01'",
        "t > now() - interval 100 days and now() - interval 2399 hours >= t",
    ],
)
def test_the_command_opens_few_files_for_an_hour_of_zoned_time(year, hour, tmp_path):
    root, start = year
    sql = f"select count(v) from {FLEET} where {hour.format(start)}"
    assert files_opened(root, lambda: answer(root, sql, "csv", str(tmp_path / "n.csv"))) <= 5
    assert (tmp_path / "n.csv").read_text().split() == ["count(v)", "1"]


@pytest.mark.parametrize(
    "form",
    [
        "select t > {z}, count(*) from a group by t > {z}",
        "select t > {z}, count(*) from a group by all having t > {z}",
        "select count(*) from (select '2026-01-01 07:00:00+05' as t) where t = {z}",
    ],
)
def test_casting_a_zoned_time_changes_no_result(form):
    sql = form.format(z="timestamptz '2026-01-01 02:00+00'")
    with duckdb.connect() as duck:
        duck.execute("set TimeZone = 'UTC'")
        duck.execute("create table a as select timestamp '2026-01-01' + to_hours(range) as t from range(5)")
        assert fetch(duck, without_zones(sql)) == fetch(duck, sql)


def test_a_vendors_file_that_was_written_again_is_not_skipped_by_its_old_span(tmp_path):
    key = "11111111/CAN1_Demo/2026/03/20/00000001_00000001.parquet"
    vendor_file(tmp_path, key, t=[START], v=[1.0])
    adopt_files(Lake(str(tmp_path)))
    vendor_file(tmp_path, key, t=[START, START + timedelta(hours=9)], v=[1.0, 2.0])
    assert run(tmp_path, f"select v from {ONE} where t > '2026-03-20 05:00'") == [(2,)]


def test_a_lost_file_fails_only_the_queries_of_its_time(tmp_path):
    with Lake(str(tmp_path)).transaction("test") as transaction:
        for day in range(3):
            write(transaction, "11111111", [START + timedelta(days=day)], v=[float(day)])
        transaction.commit()
    min(tmp_path.rglob("part*")).unlink()
    assert run(tmp_path, f"select v from {ONE} where t > '2026-03-20 12:00'") == [(1,), (2,)]
    with pytest.raises(BuslakeError, match=r"is missing; run buslake repair$"):
        run(tmp_path, f"select v from {ONE} where t < '2026-03-21 12:00'")


FILTERS = [
    "t {op} '{a}'",
    "t between '{a}' and '{b}'",
    "t not between '{a}' and '{b}'",
    "t in ('{a}', '{b}')",
    "t {op} timestamptz '{a}+02'",
    "t >= timestamptz '{a}' and t <= timestamptz '{b}'",
    "t between timestamptz '{a}' and '{b}+05'",
    "t at time zone 'America/New_York' {op} '{a}'",
    "t::date {op} '{a:%Y-%m-%d}'",
    "t::timestamp_s {op} '{a}'",
    "t::varchar {op} '{a}'",
    "t - interval 1 day {op} '{a}'",
    "date_trunc('day', t) {op} '{a}'",
    "epoch_us(t) {op} epoch_us(timestamp '{a}')",
    "t {op} now() - (now() - timestamptz '{a}')",
    "t {op} (select max(t) from {table} where t < '{a}')",
    "date_created {op} '{a:%Y/%m/%d}'",
    "hour(t) = 0",
    "t is null",
    "w is null",
    "v > 50",
]
QUERIES = [
    "select t, v, w from {table} where {f}",
    "select count(*), min(t), max(t), sum(v) from {table} where {f} {joint} {g}",
    "select t from {table} where not ({f}) order by t desc limit 3",
    "select count(*), (select count(*) from {table}) from {table} where {f}",
    "select x.t, y.t from (from {table} where {f}) x {side} join (from {one} where {g}) y using (v)",
    "select x.v, y.v from {table} x {side} join {table} y on x.t = y.t + interval 1 day where x.t <= '{a}'",
    "select x.t, y.t from (from {table} where {f}) x asof join {one} y on x.t >= y.t",
    "select t from {table} where {f} and v not in (select v from {one} where {g})",
    "from (select t, lag(t) over (order by t) from {table}) where t >= '{a}'",
    "select t from {table} where {f} except select t from {one} where {g}",
    "with c as materialized (from {table}) select t from c where {f} union all select t from c where {g}",
    "create or replace temp macro m() as table from {table} where {f}; select t, v from m() where {g}",
    "create or replace temp view x as from {table} where {f}; create or replace temp view y as "
    "select * replace (t + interval 2 days as t) from x; select t, v from y where {g}",
]


def test_skipping_files_never_changes_a_result(tmp_path):
    """The reference holds the same rows in tables of its own. The files overlap, and some lack a span or a column."""
    chance = random.Random(12)
    reference = duckdb.connect()
    rows = []
    with Lake(str(tmp_path)).transaction("test") as transaction:
        for number in range(40):
            device, day = (
                chance.choice(["11111111", "22222222"]),
                START + timedelta(days=chance.randrange(14)),
            )
            hours = [0, 1, 2, 3, 12, 22, 23, 24 - 1 / 3.6e9]
            times = [day + timedelta(hours=hour) for hour in chance.sample(hours, 3)]
            columns = {name: [float(chance.randrange(99)) for _ in times] for name in "vw"[: 1 + number % 2]}
            write(transaction, device, times, "t" if number % 9 else None, **columns)
            rows += [
                {"t": t, "v": v, "w": w, "device": device, "date_created": f"{day:%Y/%m/%d}"}
                for t, v, w in zip(times, columns["v"], columns.get("w", [None] * 3), strict=True)
            ]
        transaction.commit()
    reference.register("given", pa.Table.from_pylist(rows))
    reference.execute(f"create schema can; create table {FLEET} as from given")
    reference.execute(f"create table {ONE} as from given where device = '11111111'")
    with buslake.connect(tmp_path) as connection:
        for _ in range(40 * int(os.environ.get("BUSLAKE_FUZZ", 1))):
            table = chance.choice([ONE, FLEET])

            def filled(form, table=table, **more):
                a, b = sorted(
                    chance.choice(rows)["t"] + timedelta(microseconds=n) for n in (0, chance.randint(-1, 1))
                )
                return form.format(
                    a=a, b=b, op=chance.choice(["<", "<=", "=", ">=", ">", "<>"]), table=table, **more
                )

            f, g = (f"({filled(chance.choice(FILTERS))})" for _ in "fg")
            words = {"joint": chance.choice(["and", "or"]), "side": chance.choice(["", "left", "full"])}
            zone = chance.choice(["UTC", "UTC", "Europe/Berlin", "Pacific/Kiritimati"])
            sql = f"set TimeZone = '{zone}'; {filled(chance.choice(QUERIES), f=f, g=g, one=ONE, **words)}"
            expected = fetch(reference, sql)
            assert run(tmp_path, sql.removeprefix("set TimeZone = 'UTC'; ")) == expected, sql
            assert fetch(connection, sql) == expected, sql
