import datetime
import ipaddress
from functools import partial
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.neutron.beamline import Beamline
from tests.neutron.broker import Broker
from tests.support import free_port, jars


def certificate(folder, name):
    """A self-signed certificate for 127.0.0.1, and a file that holds it with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    day, loopback = datetime.timedelta(days=1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(x509.SubjectAlternativeName([loopback]), False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (folder / f"{name}.crt").write_bytes(signed.public_bytes(pem))
    (folder / f"{name}.pem").write_bytes(private + signed.public_bytes(pem))
    return SimpleNamespace(public=str(folder / f"{name}.crt"), private=str(folder / f"{name}.pem"))


@pytest.fixture(scope="session")
def secure(tmp_path_factory):
    """The certificates, the password and the ports of the broker's protected listeners."""
    folder = tmp_path_factory.mktemp("certificates")
    certificates = {name: certificate(folder, name) for name in ("broker", "client", "stranger")}
    return SimpleNamespace(
        **certificates, password="a-test-password", sasl_port=free_port(), tls_port=free_port()
    )


@pytest.fixture(scope="session")
def kafka(tmp_path_factory, secure):
    jars("kafka")
    port = free_port()
    ports = {"PLAINTEXT": port, "SASL_SSL": secure.sasl_port, "SSL": secure.tls_port}
    modules = "org.apache.kafka.common.security"
    properties = {
        "listeners": ",".join(f"{name}://127.0.0.1:{number}" for name, number in ports.items()),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": secure.broker.private,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": secure.client.public,
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f'{modules}.plain.PlainLoginModule required user_reader="{secure.password}";'
        ),
        "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": f"{modules}.scram.ScramLoginModule required;",
        "broker.session.timeout.ms": 2000,  # a killed broker must time out before it may register again
        "broker.heartbeat.interval.ms": 300,
    }
    with Broker(tmp_path_factory.mktemp("kafka") / "broker", port, **properties) as broker:
        yield broker


@pytest.fixture
def new_beamline(kafka, tmp_path):
    return partial(Beamline, kafka, tmp_path / "lake")


@pytest.fixture
def beamline(new_beamline):
    return new_beamline()
