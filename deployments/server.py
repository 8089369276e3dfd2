"""A Prefect server of our own, on loopback."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from buslake.deployments.processes import start_module
from buslake.errors import BuslakeError, SettingsError

HOST = "127.0.0.1"
_START_S, _STOP_S = 180, 20


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def local_server(port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Start the server with its UI, and point this process at it. Enter this before Prefect is imported.

    Port 0 stands for any free one.
    """
    if not port:
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
    origin = f"http://{HOST}:{port}"
    if _is_listening(port):
        raise SettingsError(
            f"port {port} is in use; give another --port, or set PREFECT_API_URL={origin}/api"
        )
    os.environ["PREFECT_API_URL"] = f"{origin}/api"
    # By default any web page that the user visits could call the API, and so start runs.
    guarded = {"PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"{origin},http://localhost:{port}"}
    guarded["PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT"] = "false"
    print("Starting a Prefect server.", file=sys.stderr)
    server = start_module("buslake.deployments.server_process", port, guarded | os.environ)
    try:
        deadline = time.monotonic() + _START_S
        while not _is_listening(port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise BuslakeError("the Prefect server did not start; its own messages are above")
            time.sleep(0.1)
        yield server
    finally:
        server.terminate()
        try:
            server.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            server.kill()
