"""Against Mosquitto: success means that every message was acknowledged, and no loss goes unreported."""

import json
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from buslake import retries
from buslake.errors import SettingsError, TransientError
from buslake.mqtt.replay import publisher
from tests.mqtt.brokers import Subscriber
from tests.mqtt.samples import documents, message, numbered, numbers, replay, write
from tests.support import cli, free_port, need, wait_until


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_S", (0.01,))
    monkeypatch.setattr(publisher, "_REJOIN_S", 0.5)
    monkeypatch.setattr(publisher, "_QUIET_S", 0.5)


def assert_complete(messages, count, summary):
    """In order and under one id, but for repeats that the summary owns up to."""
    wait_until(lambda: messages and numbers(messages[-1:]) == [count - 1])
    assert list(dict.fromkeys(numbers(messages))) == list(range(count))
    assert len(messages) - count <= summary.resent
    assert {json.loads(x.payload)["msg"]["replay_id"] for x in messages} == {summary.replay_id}


@pytest.mark.parametrize("qos", [1, 2])
def test_200_000_messages_arrive_complete_and_in_order(tmp_path, mosquitto, qos):
    """Message ids wrap three times. The subscriber is slower than we are, so the broker must queue."""
    port = mosquitto(max_queued_messages=1_000_000).port
    file = write(tmp_path / "a", *(b'{"topic":"t","data":{"n":%d}}' % n for n in range(200_000)))
    with Subscriber(port, qos=0) as subscriber:
        assert "200,000 messages" in cli("replay", file, "-m", "127.0.0.1", "-p", port, "--qos", qos).stdout
        assert numbers(subscriber.wait_for(200_000)) == list(range(200_000))


def test_a_broker_that_takes_fewer_than_20_in_flight_loses_none(tmp_path, mosquitto):
    port = mosquitto(max_inflight_messages=3).port
    summary = replay(numbered(tmp_path / "a", 500), port, output=tmp_path / "out")
    assert (summary.failed, summary.recorded) == (False, 500)


@pytest.mark.parametrize("qos", [0, 1, 2])
def test_a_restart_loses_nothing_that_the_broker_had_not_taken(tmp_path, mosquitto, qos):
    broker = mosquitto()
    with Subscriber(broker.port, qos=0) as subscriber, ThreadPoolExecutor() as pool:
        job = pool.submit(replay, numbered(tmp_path / "a", 300), broker.port, qos=qos, rate=500)
        subscriber.wait_for(20)
        broker.process.send_signal(signal.SIGSTOP)  # so that it dies with messages unread
        time.sleep(0.2)
        broker.kill()
        broker.start()
        summary = job.result()
        assert (summary.failed, summary.published, summary.connections) == (False, 300, 2)
        assert summary.resent
        assert_complete(subscriber.messages, 300, summary)
    assert "Reconnected 1 time" in summary.lines()[1]


def test_a_retry_goes_on_under_the_same_id_and_keeps_the_recording(tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_S", (1.5, 2))
    broker, file, output = mosquitto(), numbered(tmp_path / "a", 200), tmp_path / "out"
    with Subscriber(broker.port, qos=0) as subscriber, ThreadPoolExecutor() as pool:
        job = pool.submit(replay, file, broker.port, rate=200, reconnect_for=0, output=output)
        subscriber.wait_for(50)
        broker.kill()
        broker.start()
        assert_complete(subscriber.messages, 200, job.result())
    assert len({line["data"]["n"] for line in documents(output)}) == 200 - job.result().missed


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP], ids=["gone", "frozen"])
def test_a_broker_that_stays_away_fails_the_replay_which_says_how_to_go_on(
    tmp_path, mosquitto, monkeypatch, stop
):
    monkeypatch.setattr(retries, "RETRY_DELAYS_S", ())
    monkeypatch.setattr(publisher, "_SILENCE_S", 0.5)
    broker, file = mosquitto(), numbered(tmp_path / "a", 300)
    with Subscriber(broker.port, qos=0) as subscriber, ThreadPoolExecutor() as pool:
        job = pool.submit(replay, file, broker.port, rate=200, reconnect_for=0.5 * (stop == signal.SIGKILL))
        subscriber.wait_for(20)
        broker.process.send_signal(stop)
        summary = job.result()
        assert summary.failed
        assert summary.lines()[0].startswith(f"Stopped after {summary.published} messages")
        broker.kill()
        broker.start()
        flags = summary.lines()[1].partition("with: ")[2].split()
        subscriber.wait_until_subscribed(times=2)
        cli("replay", file, "-m", "127.0.0.1", "-p", broker.port, *flags)
        assert_complete(subscriber.messages, 300, summary)


def test_a_message_too_large_for_the_broker_is_named(tmp_path, mosquitto):
    file = write(tmp_path / "a", message(), message({"text": "x" * 5000}))
    summary = replay(file, mosquitto(max_packet_size=2000).port, reconnect_for=0, rate=20)
    assert summary.published == 1
    assert "at line 2 (5," in summary.error


def test_no_broker_is_a_failure_that_leaves_an_earlier_recording(tmp_path):
    output = write(tmp_path / "out", b"earlier")
    with pytest.raises(TransientError, match="cannot connect to 127"):
        replay(numbered(tmp_path / "a", 1), free_port(), output=output)
    assert output.read_bytes() == b"earlier\n"


def test_drops_for_a_slow_subscriber_fail_the_replay_with_the_remedy(tmp_path, mosquitto):
    port, file = mosquitto(sys_interval=1).port, numbered(tmp_path / "a", 3000)
    with Subscriber(port) as slow:
        slow.pause()
        summary = replay(file, port, verify=True)
    assert (summary.failed, summary.published, summary.missed) == (True, 3000, 0)
    assert summary.dropped == 3000 - 1020
    assert "max_queued_messages" in summary.lines()[1]
    later = replay(file, port, verify=True, qos=0)
    assert (later.failed, later.drops_are_final) == (False, True)


def test_drops_are_noticed_without_verify_too(tmp_path, mosquitto):
    port = mosquitto(sys_interval=1, max_queued_messages=10).port
    with Subscriber(port) as slow:
        slow.pause()
        assert replay(numbered(tmp_path / "a", 500), port, rate=200).dropped


def test_verify_finds_messages_that_were_acknowledged_and_discarded(tmp_path, mosquitto):
    acl = write(tmp_path / "acl", b"topic read #", b"topic write allowed")
    file = write(tmp_path / "a", *[message(topic="allowed"), message(topic="forbidden")] * 500)
    summary = replay(file, mosquitto(acl_file=acl).port, verify=True)
    assert (summary.failed, summary.published, summary.missed) == (True, 1000, 500)


def test_login_works_and_a_wrong_password_is_a_settings_error(tmp_path, mosquitto):
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "users", "agent", "sésame"], check=True)
    port = mosquitto(allow_anonymous="false", password_file=tmp_path / "users").port
    command = ["replay", numbered(tmp_path / "a", 5), "-m", "127.0.0.1", "-p", port, "--username", "agent"]
    assert "Published 5" in cli(*command, env={"MQTT_PASSWORD": "sésame"}).stdout
    refusal = cli(*command, "--password-env", "OTHER", env={"OTHER": "hunter2"}, status=2).stderr
    assert "refused the login" in refusal
    assert "hunter2" not in refusal


def test_tls_checks_the_broker_and_can_show_a_client_certificate(tmp_path, mosquitto):
    need(shutil.which("openssl"), "needs openssl")
    key, cert = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    subprocess.run(
        [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", cert], check=True
    )
    port = mosquitto(cafile=cert, certfile=cert, keyfile=key, require_certificate="true").port
    file = write(tmp_path / "a", *[message()] * 500, message({"text": "x" * 5_000_000}))
    identity = {"cert_file": cert, "key_file": key}
    summary = replay(file, port, ca_file=cert, output=tmp_path / "out", **identity)
    assert (summary.failed, summary.recorded) == (False, 501)
    for wrong in ({"tls": True}, {"ca_file": cert, "host": "localhost"}):
        with pytest.raises(SettingsError, match="certificate is not trusted"):
            replay(file, port, **wrong, **identity)
    for lacking in ({}, {"ca_file": cert}):
        with pytest.raises(TransientError, match="cannot connect"):
            replay(file, port, **lacking)
