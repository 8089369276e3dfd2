"""Fetch Apache Kafka through Maven and run one broker on loopback, until Ctrl-C.

    python scripts/kafka.py FOLDER [--port 9092] [--set KEY=VALUE ...]
    python scripts/kafka.py --fetch

It needs Java 17 and Maven. FOLDER holds the broker's data, so starting it there again keeps the topics.
"""

import argparse
import base64
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

VERSION = "4.4.0"
JARS = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "buslake" / f"kafka-{VERSION}"

_PROTOCOLS = ("PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL")
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>buslake</groupId><artifactId>kafka</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>"""


def fetch() -> None:
    """Copy Kafka's jars into the cache, unless they are there."""
    if JARS.is_dir():
        return
    JARS.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=JARS.parent) as folder:
        Path(folder, "pom.xml").write_text(_POM)
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
        subprocess.run(["mvn", "--batch-mode", "--quiet", goal], cwd=folder, check=True)
        if not JARS.is_dir():
            Path(folder, "target", "dependency").rename(JARS)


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
    java = ["java", "-Xmx1g", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{JARS}/*"]
    java.append("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn")
    if not (folder / "data" / "meta.properties").exists():
        cluster = "A" + base64.urlsafe_b64encode(uuid.uuid4().bytes).decode()[1:22]
        arguments = ["format", "--cluster-id", cluster, "--config", str(config)]
        subprocess.run([*java, "kafka.tools.StorageTool", *arguments], check=True, stdout=subprocess.DEVNULL)
    print(f"Kafka {VERSION} is starting on {listeners}", flush=True)
    os.execvp("java", [*java, "kafka.Kafka", str(config)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a broker setting")
    parser.add_argument("--fetch", action="store_true", help="only fetch the jars")
    options = parser.parse_args()
    if not options.fetch and not options.folder:
        parser.error("give FOLDER or --fetch")
    for program in ["java"] if JARS.is_dir() else ["java", "mvn"]:
        if not shutil.which(program):
            sys.exit(f"{program} is not installed; on Debian: apt-get install default-jre-headless maven")
    fetch()
    if options.folder:
        overrides = {key: value for key, _, value in (pair.partition("=") for pair in options.set)}
        start(options.folder.resolve(), options.port, overrides)


if __name__ == "__main__":
    main()
