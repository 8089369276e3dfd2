"""Exactly once through kills, rivals and failing storage, on disk, MinIO and Azurite."""

import itertools
import json
import multiprocessing
import os
import random
import signal

import pytest

from buslake import query
from buslake.lake.lake import Lake
from buslake.lake.upkeep.verification import verify
from buslake.storage import open_store
from tests import servers
from tests.can.builders import DEVICE, decode, put, tables_by_listing, tables_by_sql
from tests.lake.twins import DBC, EVENTS, twins
from tests.lake.upkeep.jobs import copy
from tests.support import cli

COUNTS = "select (select count(*) from can.can1_speed), (select count(*) from can.can1_twin)"

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.lake.writer"])


def start(job, folder, lake, die_at=None):
    from tests.lake import writer

    process = processes.Process(target=writer.work, args=(job, str(folder), lake, dict(os.environ), die_at))
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def counts(lake):
    return query.run(lake, COUNTS, lambda connection: connection.sql(COUNTS).fetchall()[0])


@pytest.mark.parametrize("job", ["backlog", "compact"])
def test_a_kill_at_each_step_loses_and_doubles_nothing(place, tmp_path, job):
    """The backlog adds a log and replaces one in a shared file, so it adds, rewrites and removes files."""
    folder = put(
        tmp_path / "input",
        {"a.dbc": DBC, "events.json": EVENTS, "1.MF4": twins([0], 1), "2.MF4": twins([1], 2)},
    )
    decode(folder, f"{place}/before")
    put(
        folder,
        {"2.MF4": twins([1, 2], 2), "3.MF4": twins([3], 3)}
        if job == "backlog"
        else {"3.MF4": twins([2, 3], 3)},
    )
    if job == "compact":
        decode(folder, f"{place}/before")
    decode(folder, tmp_path / "clean")
    expected = tables_by_sql(tmp_path / "clean")
    for step in itertools.count(step=3 if place.startswith("az:") else 1):  # its steps are those of S3
        lake = f"{place}/{step}"
        copy(f"{place}/before", lake)
        status = finish(start(job, folder, lake, die_at=step))
        tables_by_listing(lake)  # raises if a file is partial
        if step % 2:  # a reader finishes what it finds unpublished, so leave every other one to the writer
            assert counts(lake) in ([(2, 2), (4, 4)] if job == "backlog" else [(4, 4)])
        assert finish(start(job, folder, lake)) == 0
        assert tables_by_sql(lake) == tables_by_listing(lake) == expected, step
        if status != -signal.SIGKILL:
            break
    assert (status, step >= 10) == (0, True)


def test_two_writers_a_compaction_and_a_reader_can_run_at_once(place, tmp_path):
    logs = {f"{DEVICE}/00000001/{n:08d}.MF4": twins([n], n) for n in range(12)}
    selection = {"config": {"batch_size": {"min": 1, "max": 1}}, "files": [DEVICE]}
    folder = put(
        f"{place}/input",
        {"a.dbc": DBC, "events.json": EVENTS, "backlog.json": selection, **dict([*logs.items()][:2])},
    )
    lake = f"{place}/lake"
    decode(folder, lake)
    put(folder, logs | {f"{DEVICE}/00000002/copy-{n}.MF4": twins([n], n) for n in (11, 3)})
    rivals = [start(job, folder, lake) for job in ("backlog", "compact", "backlog")]
    seen = []
    while any(process.is_alive() for process in rivals):
        seen.append(counts(lake))
    assert [finish(process) for process in rivals] == [0, 0, 0]
    assert all(speed == twin for speed, twin in seen)
    assert seen == sorted(seen)
    decode(folder, tmp_path / "clean")
    assert tables_by_sql(lake) == tables_by_listing(lake) == tables_by_sql(tmp_path / "clean")
    assert verify(Lake(lake))[1:] == ([], [], [])


@pytest.mark.parametrize("place", ["s3", "az"], indirect=True)
def test_refused_requests_and_lost_replies_change_no_row(place, tmp_path, request, monkeypatch):
    folder = put(
        f"{place}/input",
        {"a.dbc": DBC, "events.json": EVENTS} | {f"{n}.MF4": twins([n], n) for n in range(6)},
    )
    rng, faults, dropped = random.Random(1), [], set()

    def fault(line):
        is_commit = line.startswith("PUT") and "/log/" in line.replace("%2F", "/")
        faults.append(
            "drop" if is_commit and line not in dropped else rng.choice(["refuse", "drop", *[None] * 14])
        )
        dropped.add(line)
        return faults[-1]

    with servers.proxy(request.getfixturevalue(place[:2]), fault=fault) as port:
        summary = json.loads(
            cli("backlog", folder, f"{place}/lake", "--json", env=servers.credentials(port)).stdout
        )
    assert (summary["logs_decoded"], faults.count("drop") > 4, faults.count("refuse") > 1) == (6, True, True)
    decode(folder, tmp_path / "clean")
    assert (
        tables_by_sql(f"{place}/lake")
        == tables_by_listing(f"{place}/lake")
        == tables_by_sql(tmp_path / "clean")
    )


def three_logs_in_shared_files(tmp_path, lake):
    logs = {f"{n}.MF4": twins([2 * n, 2 * n + 1], n) for n in range(3)}
    folder = put(tmp_path / "input", {"a.dbc": DBC, "events.json": EVENTS} | logs)
    decode(folder, lake)
    return folder


@pytest.mark.parametrize("place", ["disk", "s3"], indirect=True)
def test_a_kill_at_each_step_of_a_forget_removes_all_or_nothing(place, tmp_path):
    folder = three_logs_in_shared_files(tmp_path, f"{place}/before")
    for step in itertools.count():
        lake = f"{place}/{step}"
        copy(f"{place}/before", lake)
        status = finish(start("forget", folder / "1.MF4", lake, die_at=step))
        if step % 2:
            assert counts(lake) in [(6, 6), (4, 4)]
        assert finish(start("forget", folder / "1.MF4", lake)) == 0
        assert (counts(lake), verify(Lake(lake))[1:]) == ((4, 4), ([], [], [])), step
        assert not [entry for entry in open_store(lake).walk("_staging") if not entry.key.endswith(".lease")]
        if status != -signal.SIGKILL:
            break
    assert (status, step >= 10) == (0, True)


@pytest.mark.parametrize("damage", ["file", "log"])
def test_a_kill_at_each_step_of_a_repair_is_made_good_by_the_next(tmp_path, damage):
    folder = three_logs_in_shared_files(tmp_path, tmp_path / "before")
    expected = tables_by_sql(tmp_path / "before")
    if damage == "file":
        next(tmp_path.glob("before/*/CAN1_Twin/**/*.parquet")).write_bytes(b"PAR1")
    else:
        for path in tmp_path.glob("before/_lake/*/*/0000000002.json"):
            path.unlink()
    for step in itertools.count():
        lake = str(tmp_path / str(step))
        copy(str(tmp_path / "before"), lake)
        status = finish(start("repair", folder, lake, die_at=step))
        assert finish(start("repair", folder, lake)) == 0
        assert finish(start("backlog", folder, lake)) == 0
        assert tables_by_sql(lake) == tables_by_listing(lake) == expected, step
        if status != -signal.SIGKILL:
            break
    assert (status, step >= 8) == (0, True)


@pytest.mark.parametrize("place", ["disk", "s3"], indirect=True)
def test_a_forget_and_a_repair_can_run_beside_a_backlog_and_a_compaction(place, tmp_path):
    folder = three_logs_in_shared_files(tmp_path, place)
    selection = {"config": {"batch_size": {"min": 1, "max": 1}}, "files": [f"{n}.MF4" for n in range(15)]}
    put(
        folder, {"backlog.json": selection} | {f"{n}.MF4": twins([2 * n, 2 * n + 1], n) for n in range(3, 15)}
    )
    open_store(place).write("11111111/CAN1_Twin/2024/05/01/copy.parquet", b"PAR1")
    rivals = [start(job, folder, place) for job in ("backlog", "compact", "repair")]
    rivals.append(start("forget", folder / "1.MF4", place))
    assert [finish(process) for process in rivals] == [0, 0, 0, 0]
    decode(folder, place)
    (folder / "1.MF4").unlink()
    decode(folder, tmp_path / "clean", all=True)
    assert tables_by_sql(place) == tables_by_listing(place) == tables_by_sql(tmp_path / "clean")
    assert verify(Lake(place))[1:] == ([], [], [])
