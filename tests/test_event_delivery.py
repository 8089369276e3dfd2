"""The events of new uploads, behind a proxy that passes no websockets."""

import os
import subprocess
import sys
from urllib.parse import urlsplit

from buslake.can.settings import DecodeSettings
from buslake.jobs import uploads
from buslake.jobs.runner import Runner
from tests import servers
from tests.can.builders import put
from tests.can.rules import DBC, event, heats
from tests.support import wait_until


def test_events_are_marked_as_sent_only_once_the_server_has_them(prefect_server, prefect_api, tmp_path):
    logs, lake = tmp_path / "logs", tmp_path / "lake"
    put(logs, {"a.dbc": DBC, "events.json": {"events": [event()]}, "1.MF4": heats([0], device="0E0E0E0E")})
    uploads.run(DecodeSettings(input=logs, lake=lake), Runner())
    put(logs, {"2.MF4": heats([0, 12, 1], 100, split=2, device="0E0E0E0E")})
    refused = {"GET /api/events/", "GET /api/logs/out", "POST /api/events "}

    def run_flow(port):
        code = "import sys, buslake.flows as f; f.new_uploads({'input': sys.argv[1], 'lake': sys.argv[2]})"
        env = os.environ | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        return subprocess.run(
            [sys.executable, "-c", code, logs, lake], env=env, capture_output=True, text=True
        )

    def arrived():
        which = {"filter": {"resource": {"id": ["buslake.device.0E0E0E0E"]}, "order": "ASC"}}
        return prefect_api.post("/events/filter", json=which).json()["events"]

    def fault(request):
        return servers.reply(403) if request.startswith(tuple(refused)) else None

    with servers.proxy(urlsplit(prefect_server).port, fault=fault) as port:
        first = run_flow(port)
        assert (first.returncode, "events are left for the next run" in first.stderr) == (1, True), (
            first.stderr
        )
        refused.remove("POST /api/events ")
        second = run_flow(port)
        assert second.returncode == 0, second.stderr
    events = wait_until(arrived)
    assert [(found["event"], found["payload"]["SignalValue"]) for found in events] == [
        ("buslake.event.start", 12),
        ("buslake.event.stop", 1),
    ]
    assert "flow-run" in {related["prefect.resource.role"] for related in events[0]["related"]}
    assert "emitted" not in "".join(uploads.run(DecodeSettings(input=logs, lake=lake), Runner()).lines())
