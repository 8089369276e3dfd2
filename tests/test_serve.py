"""`buslake serve` with its own server and UI, and the same deployments on a work pool."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from buslake.demo.neutron_tour import demo_stream
from buslake.deployments.catalog import ServeSettings, plan_deployments
from buslake.errors import SettingsError
from tests import servers
from tests.can.builders import SPEED_DBC, put, speeds
from tests.support import ROOT, cli, free_port, listening, need, sql, wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def runs(api, deployment, *states):
    which = {
        "deployments": {"name": {"any_": [deployment]}},
        "flow_runs": {"state": {"type": {"any_": list(states)}}},
    }
    return api.post("/flow_runs/filter", json=which).json()


def deployments(api):
    return {found["name"]: found for found in api.post("/deployments/filter").json()}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("served"), free_port()
    put(folder / "logs", {"a.dbc": SPEED_DBC, "1.MF4": speeds([1])})
    with (
        demo_stream() as (address, instrument),
        httpx.Client(base_url=f"http://127.0.0.1:{port}/api", timeout=60) as api,
    ):
        config = (
            f'lake = "lake"\n[serve]\nport = {port}\nuploads_every_min = 0.25\nrestart_capture_after_s = 0\n'
        )
        config += (
            f'[backlog]\ninput = "logs"\n[capture]\ninstrument = "{instrument}"\naddress = "{address}"\n'
        )
        put(folder, {"a.toml": config + 'start_from = "earliest"\nupdate_every = 1\n'})
        command = (sys.executable, "-m", "buslake", "serve", "a.toml")
        with servers.running(
            *command, port=port, cwd=folder, env={"PREFECT_HOME": str(folder / "home")}
        ) as process:
            wait_until(lambda: len(deployments(api)) == 9, 120)
            yield folder, api, process
    assert process.returncode == 0
    assert not listening(port), "the server must stop with the command"


def test_a_schedule_picks_up_a_newly_dropped_log(served):
    folder, api, _ = served
    wait_until(lambda: runs(api, "uploads", "COMPLETED"), 180)
    put(folder / "logs", {"2.MF4": speeds([2], split=2)})
    wait_until(lambda: sql(folder / "lake", "select Kph from can.can1_speed order by t") == [(1,), (2,)], 120)
    assert deployments(api)["uploads"]["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
    api.post(f"/deployments/{deployments(api)['uploads']['id']}/pause_deployment").raise_for_status()


def test_a_capture_that_dies_is_started_again(served):
    _, api, process = served
    (first,) = wait_until(lambda: runs(api, "live-capture", "RUNNING"), 120)
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            if child.environ().get("PREFECT__FLOW_RUN_ID", "").replace("-", "") == first["id"].replace(
                "-", ""
            ):
                child.send_signal(signal.SIGKILL)
    wait_until(lambda: [run for run in runs(api, "live-capture", "RUNNING") if run["id"] != first["id"]], 120)


def test_a_run_started_from_the_form_completes_and_answers_sql(served):
    need(CHROMIUM, "needs Chromium")
    folder, api, _ = served
    put(folder / "other", {"a.dbc": SPEED_DBC, "1.MF4": speeds([77], device="11111111")})
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(
            viewport={"width": 1280, "height": 900}
        )
        page.set_default_timeout(90_000)
        page.goto(
            str(api.base_url).replace(
                "/api/", f"/deployments/deployment/{deployments(api)['backlog']['id']}/run"
            )
        )
        expect(page.get_by_text("holds the logs, DBCs and control files")).to_be_visible(timeout=90_000)
        page.get_by_role("textbox", name="Input", exact=True).fill(str(folder / "other"))
        page.get_by_role("button", name="Submit").click()
        (run,) = wait_until(lambda: runs(api, "backlog", "COMPLETED", "FAILED", "CRASHED"), 180)
        assert run["state_type"] == "COMPLETED"
        page.goto(str(api.base_url).replace("/api/", f"/runs/flow-run/{run['id']}"))
        expect(page.get_by_text("Decoded 1 of 1 log into 1 row").first).to_be_visible(timeout=90_000)
    assert sql(folder / "lake", "select Kph from tbl_11111111_can1_speed") == [(77,)]


def test_another_web_page_cannot_call_the_api(served):
    reply = served[1].options(
        "/flow_runs/", headers={"Origin": "https://example.com", "Access-Control-Request-Method": "POST"}
    )
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lake is missing"),
        ('lake = "x"\n[backlog]\ninptu = "y"', "[backlog]: input: Field required"),
        ('lake = "x"\n[serve]\ntrips_cron = "nightly"', "trips_cron: expected a cron expression"),
        ('lake = "x"\n[captrue]', "unknown key 'captrue'"),
    ],
)
def test_a_bad_settings_file_is_refused_before_a_server_starts(tmp_path, text, message):
    assert message in cli("serve", put(tmp_path, {"a.toml": text}) / "a.toml", status=2).stderr


def test_a_secret_is_refused_as_a_parameter(tmp_path):
    text = 'lake = "x"\n[capture]\ninstrument = "A"\nkafka = { "sasl.password" = "hunter2" }'
    with pytest.raises(SettingsError) as caught:
        plan_deployments(str(put(tmp_path, {"a.toml": text}) / "a.toml"), ServeSettings())
    assert "hunter2" not in str(caught.value)


def test_a_work_pool_gets_the_deployments_of_the_example_settings(prefect_api, prefect_server, tmp_path):
    text = (ROOT / "deployments/prefect.yaml").read_text()
    text = text.replace("s3://my-fleet-parquet", str(tmp_path / "lake")).replace(
        "s3://my-fleet", str(tmp_path / "logs")
    )
    put(
        tmp_path,
        {
            "prefect.yaml": text.replace("s3://my-trials", str(tmp_path)),
            "logs/a.dbc": SPEED_DBC,
            "logs/1.MF4": speeds([5]),
        },
    )
    prefect_api.post("/work_pools/", json={"name": "buslake", "type": "process"}).raise_for_status()
    env, prefect = os.environ | {"PREFECT_API_URL": prefect_server}, (sys.executable, "-m", "prefect")
    subprocess.run(
        [*prefect, "--no-prompt", "deploy", "--all"], cwd=tmp_path, env=env, check=True, capture_output=True
    )
    made = deployments(prefect_api)
    for offer in plan_deployments(str(ROOT / "configs/buslake.toml"), ServeSettings()):
        schedules = [
            found["schedule"].get("cron") or found["schedule"]["interval"]
            for found in made[offer.name]["schedules"]
        ]
        assert made[offer.name]["entrypoint"].endswith(offer.flow)
        assert schedules == [when for when in (offer.cron, offer.every_min * 60) if when]
        prefect_api.post(f"/deployments/{made[offer.name]['id']}/pause_deployment")
    assert len(yaml.safe_load(text)["deployments"]) == 11
    assert [found["name"] for found in prefect_api.post("/automations/filter").json()] == [
        "restart-live-capture"
    ]
    prefect_api.post(f"/deployments/{made['backlog']['id']}/create_flow_run", json={}).raise_for_status()
    worker = "import asyncio; from prefect.workers.process import ProcessWorker; "
    worker += "asyncio.run(ProcessWorker('buslake').start(run_once=True))"
    subprocess.run(
        [sys.executable, "-c", worker], cwd=tmp_path, env=env, check=True, capture_output=True, timeout=200
    )
    assert sql(tmp_path / "lake", "select Kph from can.can1_speed") == [(5,)]
