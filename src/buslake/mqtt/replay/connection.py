"""One connection to a broker: a paho client that its caller's thread drives."""

import secrets
import select
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from buslake import defaults
from buslake.errors import SettingsError
from buslake.mqtt.settings import ReplaySettings

CONNECT_S = 5.0
_PROBE_S = 2.0
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_QUICKACK = getattr(socket, "TCP_QUICKACK", None)


class Broker:
    """Where the broker is and how to log in."""

    def __init__(self, settings: ReplaySettings, password: str | None) -> None:
        self.host = settings.host
        self.port = settings.port or (defaults.MQTT_TLS_PORT if settings.uses_tls else defaults.MQTT_PORT)
        self.username = settings.username
        self.password = password
        self.tls = _tls_context(settings) if settings.uses_tls else None

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def receive_maximum(self) -> int | None:
        """Ask how many messages the broker takes in flight. Returns None unless it says so over MQTT 5."""
        with suppress(OSError, SettingsError):
            connection = Connection(self, MQTTv5, _PROBE_S)
            connection.close()
            return getattr(connection.properties, "ReceiveMaximum", None)
        return None


class _BufferedSocket:
    """A socket for paho that reads and writes memory, until `fill` and `flush` move the bytes in bulk.

    On a real socket paho makes a system call for each packet that it writes, and three for each that it
    reads.
    """

    def __init__(self, raw: socket.socket) -> None:
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.fileno = raw.fileno
        self.setblocking = raw.setblocking
        self._raw = raw
        self._received = b""
        self._position = 0
        self.unsent = bytearray()
        self.active_at = time.monotonic()

    def recv(self, size: int) -> bytes:
        piece = self._received[self._position : self._position + size]
        if not piece:
            raise BlockingIOError
        self._position += len(piece)
        return piece

    def send(self, data: bytes) -> int:
        self.unsent += data
        return len(data)

    def pending(self) -> int:
        return len(self._received) - self._position

    def fill(self) -> None:
        with suppress(*_WOULD_BLOCK):
            self._received = self._raw.recv(1 << 16)
            self._position = 0
            if not self._received:
                raise ConnectionError("the broker closed the connection")
            self.active_at = time.monotonic()
            if _QUICKACK:  # Mosquitto holds back small packets until the last one is acknowledged
                self._raw.setsockopt(socket.IPPROTO_TCP, _QUICKACK, 1)

    def flush(self) -> None:
        with suppress(*_WOULD_BLOCK):
            while self.unsent:
                del self.unsent[: self._raw.send(self.unsent)]
                self.active_at = time.monotonic()

    def close(self) -> None:
        with suppress(OSError), self._raw:
            self.flush()


class _BufferedClient(Client):
    """A paho client that talks through a `_BufferedSocket`."""

    buffered_socket: _BufferedSocket

    def _create_socket(self) -> Any:
        raw: Any = super()._create_socket()
        self.buffered_socket = _BufferedSocket(raw)
        return self.buffered_socket


class Connection:
    """A clean MQTT session, which the constructor opens.

    When it is lost its methods raise OSError, and a new one has to be made.
    """

    def __init__(
        self, broker: Broker, protocol: MQTTProtocolVersion = MQTTv311, timeout_s: float = CONNECT_S
    ) -> None:
        client_id = f"buslake{secrets.token_hex(8)}"
        self.client = _BufferedClient(
            CallbackAPIVersion.VERSION2, client_id, protocol=protocol, reconnect_on_failure=False
        )
        self.client.max_inflight_messages = 0  # the caller keeps the window, so nothing queues in paho
        self.client.connect_timeout = timeout_s
        self.client.on_connect = self._on_connect
        self.client.on_unsubscribe = self._on_unsubscribe
        if broker.username:
            self.client.username_pw_set(broker.username, broker.password)
        if broker.tls:
            self.client.tls_set_context(broker.tls)
        self.properties: Properties | None = None
        self.confirmed = True
        """Whether the broker has answered the last `request_confirmation`."""
        self._connect_result: ReasonCode | None = None
        try:
            self.client.connect(broker.host, broker.port)
        except ssl.SSLCertVerificationError as error:
            raise SettingsError(
                f"{broker}: its certificate is not trusted ({error.verify_message}); check `host` and `ca_file`"
            ) from None
        except UnicodeError:
            raise SettingsError(f"host: {broker.host!r} is not a host name") from None
        self.socket = self.client.buffered_socket
        try:
            self.wait_for(lambda: self._connect_result is not None, timeout_s)
        except OSError:
            self.socket.close()
            if self._connect_result in ("Bad user name or password", "Not authorized"):
                raise SettingsError(
                    f"{broker} refused the login ({self._connect_result}); check `username` and the password"
                ) from None
            raise

    def request_confirmation(self) -> None:
        """Ask the broker to confirm that it has handled all packets so far. Its answer sets `confirmed`.

        The request unsubscribes from an unused topic. A broker handles packets in order, so its answer
        proves that it has handled the earlier ones.
        """
        self.confirmed = False
        self.client.unsubscribe("buslake/echo")

    def wait_for(self, condition: Callable[[], bool], timeout_s: float = CONNECT_S) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if (left_s := deadline - time.monotonic()) < 0:
                raise TimeoutError(f"the broker did not answer within {timeout_s:g} s")
            self.socket.flush()
            if wait_for_readable([self], left_s):
                self.read()

    def read(self) -> None:
        self.socket.fill()
        while self.socket.pending():
            if self.client.loop_read():
                raise ConnectionError(
                    f"the broker refused the connection ({self._connect_result})"
                    if self._connect_result is not None and self._connect_result.is_failure
                    else "the answer is not MQTT; check port and tls"
                )

    def keep_alive(self) -> None:
        if self.client.loop_misc():
            raise TimeoutError("the broker stopped answering")

    def close(self) -> None:
        self.client.disconnect()
        self.socket.close()

    def _on_connect(
        self, client: Client, data: Any, flags: Any, answer: ReasonCode, properties: Properties | None
    ) -> None:
        self._connect_result = answer
        self.properties = properties

    def _on_unsubscribe(self, *_: object) -> None:
        self.confirmed = True


def wait_for_readable(connections: Sequence[Connection], timeout_s: float) -> list[Connection]:
    """Return the connections that have something to read. The wait also ends when unsent bytes can go."""
    poller = select.poll()  # `select.select` refuses descriptors from 1024 on
    for connection in connections:
        poller.register(
            connection.socket, select.POLLIN | (select.POLLOUT if connection.socket.unsent else 0)
        )
    whole_ms, fraction_ms = divmod(timeout_s * 1000, 1)
    events = poller.poll(whole_ms)
    if not events and fraction_ms:  # rounded up to milliseconds, the wait would make a paced message late
        time.sleep(fraction_ms / 1000)
    ready = {descriptor for descriptor, event in events if event & ~select.POLLOUT}
    return [connection for connection in connections if connection.socket.fileno() in ready]


def _tls_context(settings: ReplaySettings) -> ssl.SSLContext:
    def no_passphrase() -> str:
        raise OSError("the key is encrypted; store it without a passphrase")

    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, no_passphrase)
    except OSError as error:
        names = ", ".join(filter(None, [settings.ca_file, settings.cert_file, settings.key_file]))
        raise SettingsError(f"{names}: expected certificates and a key in PEM form: {error}") from None
    return context
