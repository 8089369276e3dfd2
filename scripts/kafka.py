"""Fetch Apache Kafka through Maven and run one broker on loopback, until Ctrl-C.

    python scripts/kafka.py FOLDER [--port 9092] [--join OTHER_FOLDER] [--set KEY=VALUE ...]

It needs Java 17 and Maven. FOLDER holds the broker's data, so starting it there again keeps the topics.
With --join it becomes one more broker in the cluster of the one that runs in OTHER_FOLDER.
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


def read_properties(path: Path) -> dict[str, str]:
    return {key: value for key, _, value in (line.partition("=") for line in path.read_text().splitlines())}


def start(folder: Path, port: int, first: Path | None, overrides: dict[str, str]) -> None:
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
    }
    cluster = "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]
    if first:
        cluster = read_properties(first / "data" / "meta.properties")["cluster.id"]
        voters = read_properties(first / "server.properties")["controller.quorum.voters"]
        properties |= {"process.roles": "broker", "node.id": str(port), "listeners": listeners}
        properties["controller.quorum.voters"] = voters
    properties |= overrides
    folder.mkdir(parents=True, exist_ok=True)
    config = folder / "server.properties"
    config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    java = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{fetch('kafka')}/*"]
    java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
    if not (folder / "data" / "meta.properties").exists():
        arguments = ["format", "--cluster-id", cluster, "--config", str(config)]
        subprocess.run([*java, "kafka.tools.StorageTool", *arguments], check=True, stdout=subprocess.DEVNULL)
    print(f"Kafka {KAFKA_VERSION} is starting on {listeners}", flush=True)
    os.execvp("java", [*java, "kafka.Kafka", str(config)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--join", type=Path, metavar="OTHER_FOLDER")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a broker setting")
    options = parser.parse_args()
    overrides = {key: value for key, _, value in (pair.partition("=") for pair in options.set)}
    start(options.folder.resolve(), options.port, options.join, overrides)


if __name__ == "__main__":
    main()
