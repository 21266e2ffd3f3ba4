"""Throwaway Kafka and Redis servers on loopback. Standard library only.

Each is a context manager. Within it, `stop()` and `start()` keep the port and Kafka's data.
"""

import base64
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from deploy.local.kafka_jars import ServiceError, find_program, kafka_jars

HOST = "127.0.0.1"
START_TIMEOUT = 240.0


def free_port() -> int:
    """Below the range that clients draw from, so that it stays free while a server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        return port


class Server:
    name: str
    ready_line: bytes

    def __init__(self) -> None:
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"rollwatch-{self.name}-"))
        self.log = self.folder / "server.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._sweeper: subprocess.Popen[bytes] | None = None

    def command(self) -> list[str]:
        raise NotImplementedError

    def launch(self) -> None:
        """Starts the process, without waiting for it."""
        command = self.command()
        with open(self.log, "wb") as log:
            # A session of its own: Ctrl-C should reach the user's command first.
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        # Its input ends only if this process dies without cleaning up, as by SIGKILL.
        sweep = 'read nothing; kill -9 "$0"; rm -rf "$1"'
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", sweep, str(self.process.pid), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def wait_until_ready(self) -> None:
        assert self.process is not None
        deadline = time.monotonic() + START_TIMEOUT
        while self.ready_line not in self.log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                ending = self.log.read_text(errors="replace")[-2000:]
                raise ServiceError(f"{self.name} did not start. Its log ends:\n{ending}")
            time.sleep(0.05)

    def start(self) -> None:
        self.launch()
        self.wait_until_ready()

    def stop(self) -> None:
        """Kills the server, as a crash would."""
        for process in (self._sweeper, self.process):
            if process is not None:
                process.kill()
                process.communicate()
        self._sweeper = self.process = None

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class RedisServer(Server):
    """`options` are further arguments of redis-server, and override the ones here."""

    name = "redis"
    ready_line = b"Ready to accept connections"

    def __init__(self, *options: str) -> None:
        super().__init__()
        self.options = options
        self.url = f"redis://{HOST}:{self.port}/0"

    def command(self) -> list[str]:
        return [
            find_program("redis-server"),
            *("--bind", HOST, "--port", str(self.port), "--save", ""),
            *("--maxmemory-policy", "noeviction", *self.options),
        ]


class KafkaServer(Server):
    """One node that is both broker and controller.

    `listeners` maps the names of further listeners to their protocols, such as
    `{"TLS": "SSL"}`; `addresses[name]` is where each listens. `properties` add to the
    broker's, and `format_options` go to the storage tool (`--add-scram ...`).
    """

    name = "kafka"
    ready_line = b"Kafka Server started"

    def __init__(
        self,
        properties: Mapping[str, str] | None = None,
        listeners: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.bootstrap = f"{HOST}:{self.port}"
        self.format_options = format_options
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {name: f"{HOST}:{free_port()}" for name in protocols}
        self.addresses["PLAINTEXT"] = self.bootstrap
        self.properties = {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listeners": ",".join(f"{name}://{at}" for name, at in self.addresses.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "log.dirs": str(self.folder / "data"),
            "auto.create.topics.enable": "false",
            "group.initial.rebalance.delay.ms": "0",
            "group.min.session.timeout.ms": "1000",
            "offsets.topic.replication.factor": "1",
            "offsets.topic.num.partitions": "1",
            "transaction.state.log.replication.factor": "1",
            "transaction.state.log.min.isr": "1",
            "transaction.state.log.num.partitions": "1",
            "share.coordinator.state.topic.replication.factor": "1",
            "share.coordinator.state.topic.min.isr": "1",
            "transaction.abort.timed.out.transaction.cleanup.interval.ms": "1000",
            "log.cleaner.dedupe.buffer.size": "2097152",
            "log.index.size.max.bytes": "1048576",
            **(properties or {}),
        }

    def _java(self, *arguments: str) -> list[str]:
        # The quick compiler alone starts sooner; a benchmark may want the other one too.
        tuning = os.environ.get("KAFKA_JVM_OPTIONS", "-Xmx512m -XX:TieredStopAtLevel=1").split()
        java = find_program("java")
        tuning += ["-XX:+UseSerialGC", f"-Djava.io.tmpdir={self.folder}"]
        return [java, *tuning, "-cp", f"{kafka_jars()}/*", *arguments]

    def command(self) -> list[str]:
        file = self.folder / "server.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in self.properties.items()))
        if not (self.folder / "data").exists():
            self._format_storage(file)
        return self._java("kafka.Kafka", str(file))

    def _format_storage(self, file: Path) -> None:
        options = [f"--cluster-id={self.cluster_id}", "-c", str(file), *self.format_options]
        result = subprocess.run(
            self._java("kafka.tools.StorageTool", "format", *options),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            ending = result.stdout[-2000:]
            raise ServiceError(f"Kafka (which needs Java 17 or later) did not start:\n{ending}")
