"""SASL and TLS against Apache Kafka, and where secrets may and may not go."""

import pytest
from confluent_kafka.admin import ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from buslake.errors import BuslakeError, SettingsError
from tests.support import cli


def sasl_config(folder, secure, mechanism):
    (folder / "capture.toml").write_text(
        f"""[capture.kafka]
        security.protocol = "SASL_SSL"
        ssl.ca.location = "{secure.broker.public}"
        sasl.mechanism = "{mechanism}"
        "sasl.username" = "reader"
        [capture.kafka_secrets]
        sasl.password = "env:BEAMLINE_PASSWORD"
        """
    )
    flags = ["--config", folder / "capture.toml", "--address", f"127.0.0.1:{secure.sasl_port}"]
    return [*flags, "--from", "earliest", "--until-caught-up"]


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_sasl_over_tls_works_and_the_password_is_stored_nowhere(beamline, secure, tmp_path, mechanism):
    scram = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096)
    user = UserScramCredentialUpsertion("reader", scram, secure.password.encode())
    beamline.broker.admin.alter_user_scram_credentials([user])["reader"].result()
    beamline.pulse(1, 1)
    arguments = beamline.arguments(*sasl_config(tmp_path, secure, mechanism))
    result = cli(*arguments, env={"BEAMLINE_PASSWORD": secure.password})
    assert beamline.pixels() == [1]
    stored = b"".join(path.read_bytes() for path in beamline.lake.rglob("*") if path.is_file())
    assert secure.password.encode() not in stored + (result.stdout + result.stderr).encode()


def test_a_wrong_or_missing_password_is_a_settings_error_that_does_not_show_it(beamline, secure, tmp_path):
    arguments = beamline.arguments(*sasl_config(tmp_path, secure, "PLAIN"))
    refusal = cli(*arguments, env={"BEAMLINE_PASSWORD": "not-this-one"}, status=2).stderr
    assert "Invalid username or password" in refusal
    assert "not-this-one" not in refusal
    assert "BEAMLINE_PASSWORD, which is not set" in cli(*arguments, status=2).stderr


def test_tls_checks_the_broker_and_can_identify_the_client(beamline, secure):
    def capture(trusted, client=None):
        kafka = {"security.protocol": "SSL", "ssl.ca.location": trusted.public}
        if client:
            kafka |= {"ssl.certificate.location": client.public, "ssl.key.location": client.private}
        return beamline.capture(address=f"127.0.0.1:{secure.tls_port}", kafka=kafka, broker_timeout=3)

    beamline.pulse(1, 1)
    with pytest.raises(SettingsError, match="certificate verify failed"):
        capture(secure.stranger, secure.client)
    with pytest.raises(BuslakeError, match=r"certificate|SSL"):
        capture(secure.broker)
    assert capture(secure.broker, secure.client).events == 1


def test_a_property_that_the_client_refuses_is_a_settings_error(beamline):
    with pytest.raises(SettingsError, match=r"security\.protocol"):
        beamline.capture(kafka={"security.protocol": "carrier pigeon"})
    with pytest.raises(SettingsError, match="needs Prefect"):
        beamline.capture(kafka_secrets={"sasl.password": "block:beamline"})
