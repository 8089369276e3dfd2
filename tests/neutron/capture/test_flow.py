"""The flow, on a real Prefect server and Apache Kafka."""

import base64
import os
import re
import subprocess
import sys

import pytest

from buslake.demo import neutron_wire as wire
from buslake.demo.neutron_run import run_messages
from buslake.errors import JobFailedError
from tests.neutron.beamline import histogram, ms
from tests.support import ROOT, wait_until

SERVE = """
from buslake.flows import kafka_capture
from prefect.types.entrypoint import EntrypointType
kafka_capture.serve("cancel-me", entrypoint_type=EntrypointType.MODULE_PATH)
"""


def artifacts(api, run_name):
    (run,) = api.post("/flow_runs/filter", json={"flow_runs": {"name": {"any_": [run_name]}}}).json()
    return run, api.post(
        "/artifacts/filter", json={"artifacts": {"flow_run_id": {"any_": [run["id"]]}}}
    ).json()


def test_the_two_examples_of_mantids_manual_work_as_documented(new_beamline, prefect_api, monkeypatch):
    page = (ROOT / "docs" / "from-mantid.md").read_text()
    beamline, names = new_beamline(name="SANS2D"), {}
    events, histograms = re.findall(
        r"```python\n(.*?)```", page.replace("127.0.0.1:9092", beamline.broker.address), re.S
    )
    (query,) = re.findall(r"```sql\n(.*?)```", page, re.S)
    monkeypatch.chdir(beamline.lake.parent)
    beamline.pulse(-100, 9)
    beamline.start("1", 0)
    beamline.pulse(1, 5, 5, 6)
    exec(events, names)
    assert beamline.sql(query) == [(5, 0, 100, 2), (6, 0, 100, 1)]
    beamline.send("eventSum", histogram(1, [[1, 2]]), histogram(2, [[3, 4]]))
    beamline.stop("1", 3)
    exec(histograms, names)
    assert beamline.sql(query) == [(0, 0, 10, 3), (1, 0, 10, 4)]
    assert beamline.pixels() == [5, 5, 6]


def test_a_flow_run_shows_its_status_and_pictures_and_keeps_a_secret_block_secret(
    new_beamline, secure, prefect_api
):
    from prefect.blocks.system import Secret

    from buslake.flows import kafka_capture

    beamline = new_beamline(monitors=1, choppers=1)
    for topic, payload in run_messages(beamline.name, "7", ms(0), pulses=10):
        beamline.send(topic.rpartition("_")[2], payload)
    Secret(value=secure.password).save("beamline")
    kafka = {"security.protocol": "SASL_SSL", "ssl.ca.location": secure.broker.public}
    kafka |= {"sasl.mechanism": "PLAIN", "sasl.username": "reader"}
    address, secrets = f"127.0.0.1:{secure.sasl_port}", {"sasl.password": "block:beamline"}
    assert (
        kafka_capture(beamline.settings(address=address, kafka=kafka, kafka_secrets=secrets)).events == 10_200
    )
    run, shown = artifacts(prefect_api, f"capture {beamline.name}")
    assert run["state_type"] == "COMPLETED"
    assert secure.password not in repr([run, shown])
    (status,) = (artifact["description"] for artifact in shown if artifact["type"] == "progress")
    assert re.fullmatch(r"[\d,]+ events/s, lag 0 messages, run 7 has ended", status)
    pictures = {artifact["key"]: artifact for artifact in shown if str(artifact["data"]).startswith("![")}
    assert pictures.keys() == {"detector-image", "tof-spectrum"}
    assert len(shown) == 4  # pictures are redrawn, not added
    for picture in pictures.values():
        assert base64.b64decode(re.search(r"base64,(.*)\)", picture["data"])[1]).startswith(b"\x89PNG")
        assert re.fullmatch(r"[\d-]{10} [\d:]{8} UTC, .*, run 7", picture["description"])
    of_run = {"logs": {"flow_run_id": {"any_": [run["id"]]}}}
    wait_until(
        lambda: "events/s, lag 0 messages, run 7" in prefect_api.post("/logs/filter", json=of_run).text
    )


def test_a_reject_fails_the_flow_run_after_the_rest_is_committed(beamline, prefect_api):
    from buslake.flows import kafka_capture

    beamline.send("events", b"junk", wire.ev44("bank", 0, [1], [0], [1], [4]))
    with pytest.raises(JobFailedError, match="1 rejected"):
        kafka_capture(beamline.settings())
    assert artifacts(prefect_api, f"capture {beamline.name}")[0]["state_type"] == "FAILED"
    assert beamline.pixels() == [4]


def test_cancelling_a_served_run_commits_what_was_read(beamline, prefect_server, prefect_api, tmp_path):
    beamline.pulse(1, 1, 2)
    environment = os.environ | {"PREFECT_API_URL": prefect_server, "PREFECT_RUNNER_POLL_FREQUENCY": "1"}
    with subprocess.Popen([sys.executable, "-c", SERVE], env=environment, cwd=tmp_path) as server:
        try:
            deployment = wait_until(
                lambda: prefect_api.get("/deployments/name/kafka-capture/cancel-me").json().get("id")
            )
            settings = beamline.settings(until_caught_up=False, update_every=3600, duration=600)
            request = {"parameters": {"settings": settings.model_dump(mode="json")}}
            run = prefect_api.post(f"/deployments/{deployment}/create_flow_run", json=request).json()["id"]
            of_run = {"artifacts": {"flow_run_id": {"any_": [run]}}}
            # The picture comes with the first events, an hour before the first update is due.
            wait_until(lambda: "tof-spectrum" in prefect_api.post("/artifacts/filter", json=of_run).text, 180)
            beamline.pulse(2, 3)
            beamline.start("last", 3)
            log = {"logs": {"flow_run_id": {"any_": [run]}}}
            wait_until(lambda: "lag 0 messages, run last" in prefect_api.post("/logs/filter", json=log).text)
            assert beamline.pixels() == [1, 2]
            prefect_api.post(
                f"/flow_runs/{run}/set_state", json={"state": {"type": "CANCELLING"}}
            ).raise_for_status()
            wait_until(lambda: prefect_api.get(f"/flow_runs/{run}").json()["state_type"] == "CANCELLED")
            assert beamline.pixels() == [1, 2, 3]
            shown = prefect_api.post("/artifacts/filter", json=of_run).json()
            (summary,) = (artifact for artifact in shown if artifact["key"] == "kafka-capture")
            assert summary["description"].startswith("Cancelled")
            assert "3 events" in summary["data"]
        finally:
            server.terminate()
