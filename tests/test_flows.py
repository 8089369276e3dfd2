"""The flows on a real Prefect server, and on a Dask cluster."""

import json
import os

import pytest
from prefect import tags

from buslake import flows
from buslake.can.settings import BacklogSettings
from buslake.errors import JobFailedError, SettingsError
from tests.can.builders import DEVICE, SPEED_DBC, decode, put, speeds, tables_by_listing, tables_by_sql
from tests.can.rules import DBC, event, heats, trip_rules
from tests.cluster import backlog_with_a_killed_worker
from tests.support import cli, sql, wait_until


def find(api, kind, run):
    which = {"flow_runs": {"id": {"any_": [run["id"]]}}}
    return api.post(f"/{kind}/filter", json=which).json()


def run_on(api, location):
    runs = api.post("/flow_runs/filter", json={"sort": "START_TIME_DESC"}).json()
    return next(run for run in runs if run["parameters"]["settings"].get("lake") == str(location))


def selection(size):
    return {"config": {"batch_size": {"min": 1, "max": size}}, "files": [DEVICE]}


def test_a_bad_log_fails_the_flow_with_the_rest_committed_and_reported(prefect_api, tmp_path):
    logs = {f"{DEVICE}/00000001/{n:08d}.MF4": speeds([n], split=n) if n else b"" for n in range(5)}
    folder = put(tmp_path / "input", logs | {"a.dbc": SPEED_DBC, "backlog.json": selection(2)})
    with pytest.raises(JobFailedError, match="1 set aside"):
        flows.backlog_to_parquet({"input": folder, "lake": tmp_path / "lake"})
    assert sql(tmp_path / "lake", "select sum(Kph) from can.can1_speed") == [(10,)]
    run = run_on(prefect_api, tmp_path / "lake")
    assert (run["state_type"], run["name"]) == ("FAILED", f"backlog of {folder}")
    artifacts = {artifact["type"]: artifact["data"] for artifact in find(prefect_api, "artifacts", run)}
    assert artifacts["progress"] == 100
    assert "00000000.MF4: the file is empty" in artifacts["markdown"]

    def batches():
        return [
            task["state_type"]
            for task in find(prefect_api, "task_runs", run)
            if task["name"].startswith("decode")
        ]

    wait_until(lambda: batches() == ["COMPLETED"] * 3)


def test_a_passing_fault_is_retried_and_a_bad_setting_is_not(prefect_api, tmp_path, monkeypatch):
    folder = put(tmp_path / "input", {"a.dbc": SPEED_DBC, "a.MF4": speeds([1])})
    replace, faults = os.replace, [OSError("the disk hiccuped")]

    def flaky(source, target):
        if str(target).endswith(".parquet") and faults:
            raise faults.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", flaky)
    summary = flows.backlog_to_parquet(BacklogSettings(input=folder, lake=tmp_path / "lake"))
    assert (faults, summary.counts["rows"], sql(tmp_path / "lake", "select Kph from can.can1_speed")) == (
        [],
        1,
        [(1,)],
    )
    with pytest.raises(SettingsError):
        flows.backlog_to_parquet(BacklogSettings(input=tmp_path / "none", lake=tmp_path / "other"))
    run = run_on(prefect_api, tmp_path / "other")
    (task,) = wait_until(
        lambda: [t for t in find(prefect_api, "task_runs", run) if t["state_type"] == "FAILED"]
    )
    assert task["run_count"] == 1


def test_commands_run_their_flows_when_an_api_is_configured(prefect_api, prefect_server, tmp_path):
    folder = put(tmp_path / "input", {"a.dbc": DBC, "a.MF4": heats([1, 2, 3])})
    lake = tmp_path / "lake"
    decode(folder, lake)
    put(folder, {"aggregations.json": trip_rules()})
    put(
        tmp_path / "home",
        {"profiles.toml": f'active = "p"\n[profiles.p]\nPREFECT_API_URL = "{prefect_server}"\n'},
    )
    assert (
        json.loads(cli("trips", folder, lake, "--json", env={"PREFECT_HOME": str(tmp_path / "home")}).stdout)[
            "trips"
        ]
        == 1
    )
    assert run_on(prefect_api, lake)["name"].startswith("trips of")
    for command, name in (("compact", "compaction"), ("map", "mapping"), ("repair", "repair")):
        cli(command, lake, env={"PREFECT_API_URL": prefect_server})
        run = run_on(prefect_api, lake)
        assert (run["name"], run["state_type"]) == (f"{name} of {lake}", "COMPLETED")
    assert not flows.forget_data({"lake": lake, "device": DEVICE}).removed
    cli("forget", lake, "--device", DEVICE, "--yes", env={"PREFECT_API_URL": prefect_server})
    assert run_on(prefect_api, lake)["name"] == f"forget device {DEVICE}"
    assert sql(lake, "select status from meta.sources") == [("forgotten",)]


def test_an_empty_inbox_fails_an_ingest_unless_it_is_scheduled(prefect_api, tmp_path):
    (tmp_path / "inbox").mkdir()
    settings = {"paths": [str(tmp_path / "inbox")], "lake": str(tmp_path / "lake")}
    with tags("auto-scheduled"):
        assert flows.metadata_ingest(settings).notices
    with pytest.raises(JobFailedError):
        flows.metadata_ingest(settings)


def test_events_of_new_uploads_reach_prefect(prefect_api, tmp_path):
    folder = put(
        tmp_path / "input", {"a.dbc": DBC, "events.json": {"events": [event()]}, "1.MF4": heats([11, 0])}
    )
    for files in ({}, {"2.MF4": heats([12], 100, split=2)}):
        flows.new_uploads({"input": put(folder, files), "lake": tmp_path / "lake"})
    which = {"filter": {"event": {"prefix": ["buslake.event"]}}}
    (sent,) = wait_until(lambda: prefect_api.post("/events/filter", json=which).json()["events"])
    assert (sent["event"], sent["resource"]["prefect.resource.id"]) == (
        "buslake.event.start",
        f"buslake.device.{DEVICE}",
    )
    assert (sent["payload"]["EventName"], sent["payload"]["SignalValue"]) == ("Hot", 12)


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_a_dask_worker_killed_mid_batch_changes_no_row(prefect_server, place, tmp_path):
    logs = {f"{DEVICE}/00000001/{n:08d}.MF4": speeds(range(50 * n, 50 * n + 50), split=n) for n in range(24)}
    folder = put(f"{place}/input", logs | {"a.dbc": SPEED_DBC, "backlog.json": selection(1)})
    lake = f"{place}/lake"
    summary = backlog_with_a_killed_worker(folder, lake, prefect_server, tmp_path, after_commits=5)
    assert summary["logs_decoded"] == 24
    decode(folder, tmp_path / "clean")
    assert tables_by_sql(lake) == tables_by_listing(lake) == tables_by_sql(tmp_path / "clean")
