"""Fetches Apache Kafka with Maven, once, into the user's cache. Standard library only."""

import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from monitor.errors import UserError
from monitor.local.programs import find_programs

# Kafka 4.3 and 4.4 are avoided, since they can lose the end of a transaction in a crash:
# KAFKA-20734.
KAFKA_VERSION = "4.2.2"

_POM = """<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>rollwatch</groupId><artifactId>local-kafka</artifactId><version>0</version>
  <dependencies>{}</dependencies>
</project>
"""
_DEPENDENCY = (
    "<dependency><groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version></dependency>"
)
_LOGGER = "org.slf4j:slf4j-simple:1.7.36"
_KAFKA = f"kafka-{KAFKA_VERSION}"
_COPY_JARS = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies"


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rollwatch"


def needed_programs() -> list[str]:
    return ["java"] if (cache_folder() / _KAFKA).is_dir() else ["java", "mvn"]


def kafka_jars() -> Path:
    return maven_jars(_KAFKA, f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}")


def maven_jars(name: str, *artifacts: str) -> Path:
    """The folder of their jars. Of several first callers, one fetches and the others wait."""
    jars = cache_folder() / name
    if jars.is_dir():
        return jars
    (maven,) = find_programs("mvn")
    jars.parent.mkdir(parents=True, exist_ok=True)
    with open(jars.parent / "fetch.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not jars.is_dir():
            _fetch(maven, jars, (*artifacts, _LOGGER))
    return jars


def _fetch(maven: str, jars: Path, artifacts: tuple[str, ...]) -> None:
    print(f"Fetching {artifacts[0]} into {jars} (once)", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(dir=jars.parent) as folder:
        wanted = "".join(_DEPENDENCY.format(*each.split(":")) for each in artifacts)
        Path(folder, "pom.xml").write_text(_POM.format(wanted))
        result = subprocess.run(
            [maven, "-B", "-q", _COPY_JARS, "-DincludeScope=runtime", "-DoutputDirectory=jars"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            raise UserError(f"Maven could not fetch Kafka: {result.stdout.strip()[:600]}")
        # One rename makes the folder, so an interrupted fetch never passes for a finished one.
        Path(folder, "jars").rename(jars)
