"""`buslake serve` is stopped in the middle of an upload and a capture, and comes back by itself."""

import signal
from contextlib import ExitStack, suppress

import psutil
import pytest

from buslake.demo.live import counting_instrument
from tests.can.builders import SPEED_DBC, put, speeds
from tests.service import ACTIVE, Api, process_of, serving, soon, wait_for_new_events
from tests.support import free_port, listening, sql, wait_until

pytestmark = pytest.mark.timeout(600)

SETTINGS = """
lake = "lake"
[serve]
port = {port}
uploads_every_min = 100000
restart_capture_after_s = 0
[backlog]
input = "logs"
[capture]
instrument = "{instrument}"
address = "{address}"
start_from = "earliest"
update_every = 1
"""


class Site:
    """One folder, served again and again. Each test goes on from where the one before left it."""

    def __init__(self, folder, port, api, stack):
        self.folder, self.port, self.api, self._stack = folder, port, api, stack
        self.uploaded = []

    def upload(self):
        self.uploaded.append(value := len(self.uploaded) + 1)
        put(self.folder / "logs", {f"{value}.MF4": speeds([value], split=value)})

    def start(self):
        self._stack.close()
        self.process = self._stack.enter_context(serving(self.folder, "a.toml"))

    def running(self, deployment):
        (run,) = soon(lambda: self.api.runs(deployment, "RUNNING"))
        return run

    def start_an_upload_and_hold_it(self):
        """The run is stopped while it is Running, so that it cannot end before the signal comes."""
        while True:
            soon(lambda: not self.api.runs("uploads", *ACTIVE))
            self.upload()
            run = self.api.start("uploads")
            wait_until(lambda run=run: self.api.run(run)["start_time"], 120)
            with suppress(ValueError, psutil.NoSuchProcess):  # it was quicker than this test
                (held := process_of(self.process, run)).suspend()
                if self.api.run(run)["state_type"] == "RUNNING":
                    return run, held
                held.resume()

    def check_that_it_works_again(self, dead):
        assert {self.api.run(run)["state_type"] for run in dead}.isdisjoint(ACTIVE)
        self.running("live-capture")
        wait_for_new_events(self.folder / "lake")
        soon(lambda: not self.api.runs("uploads", *ACTIVE))
        rows = sql(self.folder / "lake", "select Kph from can.can1_speed order by t")
        assert rows == [(value,) for value in self.uploaded]
        assert len(self.api.runs("live-capture", "SCHEDULED", *ACTIVE)) == 1


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("site"), free_port()
    with (
        counting_instrument() as (address, instrument),
        Api(f"http://127.0.0.1:{port}/api") as api,
        ExitStack() as stack,
    ):
        text = SETTINGS.format(port=port, instrument=instrument, address=address)
        put(folder, {"a.toml": text, "logs/a.dbc": SPEED_DBC})
        site = Site(folder, port, api, stack)
        site.upload()
        site.start()
        site.check_that_it_works_again([])
        yield site


def test_it_comes_back_after_all_its_processes_are_killed(site):
    capture, (upload, _) = site.running("live-capture"), site.start_an_upload_and_hold_it()
    processes = [site.process, *site.process.children(recursive=True)]
    for send in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another die
        for process in processes:
            send(process)
    site.start()
    site.check_that_it_works_again([capture, upload])
    assert [site.api.run(run)["state_type"] for run in (capture, upload)] == ["CRASHED"] * 2
    assert any("serve that ran it was killed" in outcome for outcome in site.api.outcomes(upload))
    tasks = site.api.post("/task_runs/filter", json={"flow_runs": {"id": {"any_": [capture["id"]]}}}).json()
    assert {task["state_type"] for task in tasks} - {"COMPLETED"} <= {"CRASHED"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_to_serve_alone_cancels_its_runs_and_it_comes_back(site, number):
    capture, (upload, held) = site.running("live-capture"), site.start_an_upload_and_hold_it()
    children = site.process.children(recursive=True)
    if number == signal.SIGINT:  # Ctrl-C also ends a `tee` that reads the log
        site.process.reader.kill()
    site.process.send_signal(number)
    soon(lambda: site.api.run(upload)["state_type"] == "CANCELLING")
    held.resume()
    assert site.process.wait(90) == 0
    assert not any(child.is_running() for child in children)
    site.start()
    site.check_that_it_works_again([capture, upload])
    assert site.api.states(capture)[-3:] == ["RUNNING", "CANCELLING", "CANCELLED"]
    assert site.api.run(upload)["state_type"] == "CANCELLED"


def test_a_capture_whose_process_dies_is_started_again(site):
    first = site.running("live-capture")
    process_of(site.process, first).kill()
    soon(lambda: site.api.run(first)["state_type"] == "CRASHED")
    site.running("live-capture")
    wait_for_new_events(site.folder / "lake")
    assert any("Its process was killed by signal 9" in outcome for outcome in site.api.outcomes(first))


def test_a_second_capture_of_the_stream_leaves_the_live_one_alone(site):
    live = site.running("live-capture")
    rivals = [site.api.start("capture"), site.api.start("live-capture")]
    soon(lambda: all(site.api.run(run)["state_type"] == "CANCELLED" for run in rivals))
    assert "live-capture is already capturing" in site.api.run(rivals[0])["state"]["message"]
    assert site.running("live-capture")["id"] == live["id"]


def test_nothing_outlives_a_serve_that_is_killed_alone(site):
    site.running("live-capture")
    children = site.process.children(recursive=True)
    site.process.kill()
    soon(lambda: all(map(has_ended, children)))
    assert not listening(site.port)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
