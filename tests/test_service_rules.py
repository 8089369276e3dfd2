"""What `serve` decides about runs, on a real server. The runs' states are set by hand, so no flow is executed."""

import secrets
from datetime import UTC, datetime

import psutil
import pytest
from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Cancelled, Cancelling, Completed, Crashed, Failed, Pending, Running, Scheduled

from buslake.deployments import ownership
from buslake.deployments.catalog import DeploymentPlan
from buslake.deployments.history import delete_some_history
from buslake.deployments.live_capture import LiveCapture
from buslake.deployments.ownership import claim, service_name
from buslake.deployments.registration import catch_up, register
from buslake.deployments.runner import SERVE_STOPPED, Runner
from buslake.deployments.runs import active_runs, due_runs, find_runs, state_of
from buslake.tasks import markdown
from buslake.tasks.endings import WRONG_SETTINGS

STREAM = {"lake": "lake", "instrument": "A", "address": "127.0.0.1:1"}


@pytest.fixture
def client(prefect_api):
    with get_client(sync_client=True) as client:
        yield client


@pytest.fixture
def deploy(client):
    """Gives a deployment's id and plan. It is deleted afterwards, as other tests share the server."""
    made = []

    def deploy(flow="rebuild_mapping", parameters=None, **options):
        plan = DeploymentPlan(flow, secrets.token_hex(4), parameters or {"lake": "lake"}, **options)
        made.append(register(client, plan))
        return made[-1], plan

    yield deploy
    for key in made:
        client.delete_deployment(key)


def new_run(client, deployment, *states, **options):
    run = client.create_flow_run_from_deployment(deployment, **options)
    for state in states:
        client.set_flow_run_state(run.id, state)
    return client.read_flow_run(run.id)


def test_a_name_is_not_shared_and_comes_back_at_the_next_start(tmp_path):
    with service_name(tmp_path) as first, service_name(tmp_path) as second:
        assert first != second
    with service_name(tmp_path) as again, service_name(tmp_path / "other") as elsewhere:
        assert first == again != elsewhere


def test_only_our_own_runs_are_closed_at_once(client, deploy):
    key, _ = deploy()
    expected = {
        "CRASHED": [[claim("me")], [claim("me"), Running()]],
        "CANCELLED": [[claim("me"), Running(), Cancelling()]],
        "RUNNING": [
            [claim("another"), Running()],
            [Pending(), Running()],  # as a worker takes it
            [claim("me"), Crashed(), Scheduled(), claim("another"), Running()],
        ],
    }
    runs = [(end, new_run(client, key, *states)) for end, cases in expected.items() for states in cases]
    Runner(client, [key], "me").look_after_runs()
    assert [state_of(client, run.id).type.value for _, run in runs] == [end for end, _ in runs]


def test_the_run_of_another_serve_is_closed_only_when_it_falls_silent(client, deploy, monkeypatch):
    key, _ = deploy()
    alive, silent, workers = (
        new_run(client, key, taken, Running()) for taken in (claim("alive"), claim("silent"), Pending())
    )
    runner = Runner(client, [key], "me")
    assert len(runner.look_after_runs()) == 3
    client.update_flow_run(alive.id, infrastructure_pid="alive:1")
    runner.look_after_runs()
    monkeypatch.setattr(ownership, "SILENCE_S", 0)
    client.update_flow_run(alive.id, infrastructure_pid="alive:1")
    assert {run.id for run in runner.look_after_runs()} == {alive.id, workers.id}
    assert state_of(client, silent.id).is_crashed()


@pytest.mark.parametrize(
    ("state", "outcome"),
    [
        (Cancelling(), "Cancelled. Its process was killed by signal 15."),
        (Crashed(message="Its lease was lost."), "Crashed. Its lease was lost."),
    ],
)
def test_a_run_that_ends_outside_its_flow_gets_a_summary(
    client, deploy, prefect_server, monkeypatch, tmp_path, state, outcome
):
    monkeypatch.setenv("PREFECT_API_URL", prefect_server)
    key, _ = deploy(parameters={"lake": str(tmp_path)})
    runner, run = Runner(client, [key], "me"), new_run(client, key)
    assert runner.start(run)
    (process,) = (child for child in psutil.Process().children() if str(run.id) in child.cmdline())
    process.suspend()  # while it still imports
    client.set_flow_run_state(run.id, state)
    runner.look_after_runs()
    process.resume()
    runner.end_processes()
    assert not runner.look_after_runs()
    (summary,) = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [run.id]}))
    assert summary.description == markdown.escape(outcome)
    assert markdown.escape(f"The lake is {str(tmp_path)!r}.") in summary.data


def test_missed_turns_become_one_run(client, deploy):
    key, plan = deploy(cron="0 0 29 2 *")
    catch_up(client, {key: plan})
    assert not due_runs(client, [key])
    missed = {new_run(client, key, tags=["auto-scheduled"]).id for _ in range(3)}
    by_hand = new_run(client, key)
    retried = new_run(client, key, Running(), Failed(), Scheduled(), tags=["auto-scheduled"])
    catch_up(client, {key: plan})
    due = {run.id for run in due_runs(client, [key])}
    assert (len(due), due > {by_hand.id, retried.id}, due & missed) == (3, True, set())


@pytest.mark.parametrize("paused", ["deployment", "schedule"])
def test_what_the_user_paused_does_not_run_at_the_next_start(client, deploy, paused):
    key, plan = deploy(every_min=1e5)
    if paused == "deployment":
        client.pause_deployment(key)
    else:
        client.update_deployment_schedule(key, client.read_deployment(key).schedules[0].id, active=False)
    catch_up(client, {register(client, plan): plan})
    assert not due_runs(client, [key])


def test_a_schedule_that_left_the_settings_is_removed(client, deploy):
    _, plan = deploy(every_min=1e5)
    assert not client.read_deployment(register(client, plan._replace(every_min=0))).schedules


def test_what_the_first_release_paused_when_it_stopped_runs_again(client, deploy, prefect_api):
    key, plan = deploy(every_min=1e5)
    prefect_api.patch(f"/deployments/{key}", json={"version": "5f" * 16, "paused": True}).raise_for_status()
    catch_up(client, {register(client, plan): plan})
    assert len(due_runs(client, [key])) == 1


def turn(client, live, key):
    """Gives the live capture's runs that are due after one turn of the loop."""
    live.keep_running(active_runs(client, [key]) + due_runs(client, [key]), lambda _: False)
    return due_runs(client, [key])


@pytest.mark.parametrize(
    ("ending", "runs"),
    [
        (lambda: Crashed(), 5),
        (lambda: Failed(message="the broker does not answer"), 5),
        (lambda: Cancelled(message=SERVE_STOPPED), 5),
        (lambda: Failed(message=WRONG_SETTINGS + "no such topic"), 3),
        (lambda: Cancelled(), 1),
        (lambda: Completed(), 1),
    ],
)
def test_a_live_capture_is_started_again_only_where_that_can_help(client, deploy, ending, runs):
    key, _ = deploy("kafka_capture", STREAM, kept_running=True)
    live = LiveCapture(client, key, 0)
    for _ in range(5):
        for run in turn(client, live, key):
            client.set_flow_run_state(run.id, ending())
    assert len(find_runs(client, [key])) == runs


def test_a_paused_live_capture_starts_when_it_is_resumed(client, deploy):
    key, _ = deploy("kafka_capture", STREAM, kept_running=True)
    live = LiveCapture(client, key, 0)
    client.pause_deployment(key)
    assert not turn(client, live, key)
    client.resume_deployment(key)
    assert len(turn(client, live, key)) == len(turn(client, LiveCapture(client, key, 0), key)) == 1


def test_a_live_capture_waits_for_a_capture_of_its_own_stream_only(client, deploy):
    key, _ = deploy("kafka_capture", STREAM, kept_running=True)
    on_demand, _ = deploy("kafka_capture", STREAM)
    live, waiting = LiveCapture(client, key, 0), new_run(client, key)
    for change, admitted in [
        ({"lake": "./lake/"}, False),
        ({"lake": "b"}, True),
        ({"instrument": "B"}, True),
    ]:
        rival = new_run(client, on_demand, parameters={"settings": STREAM | change})
        assert live.admits(waiting, [rival]) == admitted
    assert state_of(client, waiting.id).is_scheduled()


def test_a_capture_waits_for_a_live_one_that_is_being_cancelled(client, deploy):
    key, _ = deploy("kafka_capture", STREAM, kept_running=True)
    on_demand, _ = deploy("kafka_capture", STREAM)
    ending = new_run(client, key, Pending(), Running(), Cancelling())
    for waiting in (new_run(client, key), new_run(client, on_demand)):
        assert not LiveCapture(client, key, 0).admits(waiting, [ending])
        assert state_of(client, waiting.id).is_scheduled()


def test_old_runs_of_our_deployments_are_deleted_and_no_others(client, deploy, prefect_api):
    (ours, _), (theirs, _) = deploy(), deploy()
    old, other = (new_run(client, key, Running(), Completed()) for key in (ours, theirs))
    lasting = new_run(client, ours, Running())
    artifact = client.create_artifact(ArtifactCreate(type="markdown", data="x", flow_run_id=old.id))

    def task_run(name):
        body = {"flow_run_id": str(lasting.id), "task_key": name, "dynamic_key": "0", "name": name}
        prefect_api.post("/task_runs/", json=body | {"state": {"type": "COMPLETED"}}).raise_for_status()

    task_run("old")
    before = datetime.now(UTC)
    task_run("new")
    new = new_run(client, ours, Running(), Completed())
    assert not delete_some_history(client, [ours], before)
    assert {run.id for run in find_runs(client, [ours, theirs])} == {other.id, lasting.id, new.id}
    assert prefect_api.get(f"/artifacts/{artifact.id}").status_code == 404
    left = prefect_api.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [str(lasting.id)]}}})
    assert [task["name"] for task in left.json()] == ["new"]
