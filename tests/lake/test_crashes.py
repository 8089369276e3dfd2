"""Exactly once through kills, rivals and failing storage, on disk, MinIO and Azurite."""

import itertools
import json
import multiprocessing
import os
import random
import signal
import subprocess

import pytest

from buslake import query
from buslake.jobs import runner
from buslake.lake.lake import Lake
from buslake.lake.upkeep.verification import verify
from buslake.storage import open_store
from tests import servers
from tests.can.builders import DEVICE, SPEED_DBC, decode, log, put, tables_by_listing, tables_by_sql
from tests.can.rules import event
from tests.support import cli, need, sql

DBC = SPEED_DBC + SPEED_DBC.replace("256 Speed", "257 Twin")
EVENTS = {
    "events": [
        event(
            messages_filtered_list=[["CAN1_Speed"]],
            trigger_signals=["Kph"],
            lower_threshold=1,
            upper_threshold=3,
        )
    ]
}
COUNTS = "select (select count(*) from can.can1_speed), (select count(*) from can.can1_twin)"

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["tests.lake.writer"])


def twins(values, split):
    return log(
        [(value, identifier, [value, 0]) for value in values for identifier in (256, 257)], split=split
    )


def start(job, folder, lake, die_at=None):
    from tests.lake import writer

    process = processes.Process(target=writer.work, args=(job, str(folder), lake, dict(os.environ), die_at))
    process.start()
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def copy(source, target):
    source, target = open_store(source), open_store(target)
    source.each(lambda entry: target.write(entry.key, source.read(entry.key)), list(source.walk()))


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
    for step in itertools.count():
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


def test_a_full_disk_fails_the_run_and_the_next_one_completes_it(tmp_path, monkeypatch):
    disk = tmp_path / "disk"
    disk.mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], capture_output=True)
    need(not mounted.returncode, "needs the right to mount a small tmpfs")
    monkeypatch.setattr(runner, "RETRY_DELAYS_S", ())
    try:
        folder = put(
            tmp_path / "input",
            {"a.dbc": DBC, "events.json": EVENTS} | {f"{n}.MF4": twins([n], n) for n in range(4)},
        )
        failures = []
        for kilobytes in (*range(4, 60, 4), 200, 400, 8000):
            subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
            try:
                failures += decode(folder, disk).failures
            except OSError as error:
                failures.append(str(error))
        assert len(failures) > 8
        assert all("No space left" in failure for failure in failures)
        decode(folder, tmp_path / "clean")
        assert tables_by_sql(disk) == tables_by_listing(disk) == tables_by_sql(tmp_path / "clean")
        assert sql(disk, "from meta.rejects") == []
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
