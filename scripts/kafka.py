"""Fetch Apache Kafka through Maven and run one broker on loopback, until Ctrl-C.

    python scripts/kafka.py FOLDER [--port 9092] [--set KEY=VALUE ...]

It needs Java 17 and Maven. FOLDER holds the broker's data, so starting it there again keeps the topics.
"""

import argparse
import base64
import os
import socket
import subprocess
import uuid
from pathlib import Path

from jars import KAFKA_VERSION, fetch

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def start(folder: Path, port: int, overrides: dict[str, str]) -> None:
    """Become the broker, so that a signal to this process reaches Kafka itself."""
    controller = f"127.0.0.1:{free_port()}"
    listeners = overrides.pop("listeners", f"PLAINTEXT://127.0.0.1:{port}")
    properties = {
        "process.roles": "broker,controller",
        "node.id": "1",
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"{listeners},CONTROLLER://{controller}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": ",".join(
            ["CONTROLLER:PLAINTEXT", *(f"{p}:{p}" for p in _PROTOCOLS)]
        ),
        "log.dirs": (folder / "data").as_posix(),
        "offsets.topic.replication.factor": "1",
        "offsets.topic.num.partitions": "1",
        "transaction.state.log.replication.factor": "1",
        "transaction.state.log.min.isr": "1",
        "transaction.state.log.num.partitions": "1",
        "message.max.bytes": str(100 << 20),
    } | overrides
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "server.properties"
    config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    java = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{fetch('kafka')}/*"]
    java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
    if not (folder / "data" / "meta.properties").exists():
        cluster = "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]
        arguments = ["format", "--cluster-id", cluster, "--config", str(config)]
        subprocess.run([*java, "kafka.tools.StorageTool", *arguments], check=True, stdout=subprocess.DEVNULL)
    print(f"Kafka {KAFKA_VERSION} is starting on {listeners}", flush=True)
    os.execvp("java", [*java, "kafka.Kafka", str(config)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a broker setting")
    options = parser.parse_args()
    overrides = {key: value for key, _, value in (pair.partition("=") for pair in options.set)}
    start(options.folder.resolve(), options.port, overrides)


if __name__ == "__main__":
    main()
