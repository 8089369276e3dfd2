"""Fetch the Java programs that tests run, through Maven, into the user's cache.

    python scripts/jars.py NAME

It prints the folder of jars.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

KAFKA_VERSION = "4.4.0"
PROGRAMS = {
    "kafka": [f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}", "org.slf4j:slf4j-simple:1.7.36"],
    "parquet": [
        "org.apache.parquet:parquet-cli:1.15.2",
        "org.apache.hadoop:hadoop-client-runtime:3.4.1",
        "com.google.guava:guava:33.3.1-jre",
        "org.slf4j:slf4j-reload4j:1.7.36",
    ],
}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "buslake"
_DEPENDENCY = "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
_POM = """<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>buslake</groupId><artifactId>jars</artifactId><version>1</version>
  <dependencies>{}</dependencies>
</project>"""


def fetch(name: str) -> Path:
    """The folder of a program's jars. They are fetched unless they are there."""
    artifacts = [artifact.split(":") for artifact in PROGRAMS[name]]
    jars = _CACHE / f"{name}-{artifacts[0][2]}"
    for program in ["java"] if jars.is_dir() else ["java", "mvn"]:
        if not shutil.which(program):
            sys.exit(f"{program} is not installed; on Debian: apt-get install default-jre-headless maven")
    if not jars.is_dir():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            dependencies = "".join(_DEPENDENCY.format(*artifact) for artifact in artifacts)
            Path(folder, "pom.xml").write_text(_POM.format(dependencies))
            goal = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"
            subprocess.run(
                ["mvn", "--batch-mode", "--quiet", goal], cwd=folder, stdout=sys.stderr, check=True
            )
            if not jars.is_dir():
                Path(folder, "target", "dependency").rename(jars)
    return jars


if __name__ == "__main__":
    print(fetch(sys.argv[1]))
