"""An MQTT broker inside this process, for the demo and for tests where Mosquitto is absent."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from amqtt.broker import Broker

HOST = "127.0.0.1"


@contextmanager
def embedded_broker() -> Iterator[int]:
    """Run amqtt on a free loopback port, and give the port."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port: int = probe.getsockname()[1]
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"{HOST}:{port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }
    for name in ("amqtt", "transitions"):  # they report every client that comes or goes
        logging.getLogger(name).setLevel(logging.CRITICAL)

    async def start() -> Broker:
        broker = Broker(config)
        await broker.start()
        return broker

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        loop = runner.get_loop()
        thread = threading.Thread(target=loop.run_forever, name="buslake-broker", daemon=True)
        thread.start()
        try:
            broker = asyncio.run_coroutine_threadsafe(start(), loop).result()
            try:
                yield port
            finally:
                asyncio.run_coroutine_threadsafe(broker.shutdown(), loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
