"""Real servers on loopback, for tests and benchmarks. `.ci/setup-servers.sh` installs them."""

import asyncio
import base64
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import free_port, listening, wait_until

BUCKET = "bucket"
_TOOLS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "buslake"
MINIO = shutil.which("minio", path=_TOOLS / "minio/bin") or shutil.which("minio")
AZURITE = shutil.which("azurite-blob", path=_TOOLS / "azurite/node_modules/.bin") or shutil.which(
    "azurite-blob"
)
_USER, _SECRET = "tester", "not-a-real-secret"
_AZURE_KEY = base64.b64encode(_SECRET.encode()).decode()


@contextmanager
def running(*command, port=None, env=None, **options):
    """A process that lives as long as the block, which is entered once its port answers."""
    options = {"stdout": subprocess.DEVNULL} | options
    process = subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **options)
    try:
        wait_until(lambda: port is None or listening(port) or process.poll() is not None, 180)
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(60)
        process.kill()


@contextmanager
def prefect(home):
    """Gives the API's address."""
    port = free_port()
    url = f"http://127.0.0.1:{port}/api"
    command = (sys.executable, "-m", "prefect", "server", "start", "--host", "127.0.0.1", "--port", port)
    with running(*command, port=port, env={"PREFECT_API_URL": url, "PREFECT_HOME": str(home)}):
        yield url


@contextmanager
def minio(folder):
    """Gives the port."""
    port = free_port()
    (folder / BUCKET).mkdir(parents=True)
    env = {
        "MINIO_ROOT_USER": _USER,
        "MINIO_ROOT_PASSWORD": _SECRET,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = (
        MINIO,
        "server",
        folder,
        "--quiet",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        folder / ".certs",
    )
    with running(*command, port=port, env=env | {"MINIO_CI_CD": "on"}):

        def ready():
            with suppress(OSError):
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster").status == 200

        wait_until(ready)
        yield port


@contextmanager
def azurite():
    """Gives the port."""
    from azure.storage.blob import BlobServiceClient

    port = free_port()
    flags = (
        "--blobHost",
        "127.0.0.1",
        "--blobPort",
        port,
        "--silent",
        "--disableTelemetry",
        "--skipApiVersionCheck",
    )
    with running(
        AZURITE, *flags, "--inMemoryPersistence", port=port, env={"AZURITE_ACCOUNTS": f"{_USER}:{_AZURE_KEY}"}
    ):
        credential = {"account_name": _USER, "account_key": _AZURE_KEY}
        BlobServiceClient(f"http://127.0.0.1:{port}/{_USER}", credential).create_container(BUCKET)
        yield port


def credentials(port):
    """An explicit endpoint and dummy keys for both clouds, so that no client looks anywhere else."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_REGION": "us-east-1",
        "AZURE_STORAGE_ENDPOINT": f"http://127.0.0.1:{port}/{_USER}",
        "AZURE_STORAGE_ACCOUNT_NAME": _USER,
        "AZURE_STORAGE_ACCOUNT_KEY": _AZURE_KEY,
    }


def reply(status, code=None):
    """An HTTP reply for `proxy` to give, with an object store's error code if there is one."""
    body = f"<Error><Code>{code}</Code></Error>" if code else ""
    return f"HTTP/1.1 {status} Made Up\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@contextmanager
def proxy(target, delay=0.0, fault=lambda request: None):
    """Gives a port that forwards HTTP to another one, late or badly.

    `fault` gets each request's first line, and may answer "refuse" for an error reply, "drop"
    to let the request through and lose its reply, or a `reply` to give in the server's place.
    """

    async def handle(client_in, client_out):
        server_in, server_out = await asyncio.open_connection("127.0.0.1", target)
        dropping = False

        async def replies():
            with suppress(OSError):
                while (data := await server_in.read(1 << 20)) and not dropping:
                    client_out.write(data)
                    await client_out.drain()
            client_out.close()

        replying = asyncio.create_task(replies())
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while head := await client_in.readuntil(b"\r\n\r\n"):
                length = re.search(rb"(?im)^content-length: (\d+)", head)
                body = await client_in.readexactly(int(length[1]) if length else 0)
                await asyncio.sleep(delay)
                verdict = fault(head.partition(b"\r\n")[0].decode())
                dropping = verdict == "drop"
                if verdict == "refuse":
                    client_out.write(reply(503))
                elif isinstance(verdict, bytes):
                    client_out.write(verdict)
                else:
                    server_out.write(head + body)
        replying.cancel()
        server_out.close()

    async def serve():
        async with await asyncio.start_server(
            handle, "127.0.0.1", port, limit=1 << 20, backlog=512
        ) as server:
            await asyncio.to_thread(done.wait)
            server.close()

    port, done = free_port(), threading.Event()
    threading.Thread(target=asyncio.run, args=(serve(),), daemon=True).start()
    wait_until(lambda: listening(port))
    try:
        yield port
    finally:
        done.set()
