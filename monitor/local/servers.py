"""Kafka and Redis servers on loopback. Standard library only.

Each is a context manager. Within it, `stop()` and `start()` keep the port and Kafka's data.
Without a `folder` of its own, a server's data is thrown away at the end.
"""

import base64
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from monitor.errors import UserError
from monitor.local.kafka_jars import kafka_jars
from monitor.local.programs import find_programs, install_command

HOST = "127.0.0.1"
START_TIMEOUT = 240.0
STOP_TIMEOUT = 30.0


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # Servers set this too, so that the last run's closed connections are not in the way.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def reserve_port(until: ExitStack) -> int:
    """Returns a port for a server that must be told its own, and holds it until `until` closes.

    It is held by a socket that is bound and does not listen. Linux then gives the port to nobody
    who asks for a free one, and still lets a server that sets SO_REUSEADDR listen there, as often
    as it restarts. While no server does, connections are refused.
    """
    holder = until.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    port: int = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()  # other systems would keep the server out too
    return port


class Server:
    name: str
    ready_line: bytes

    def __init__(self, port: int | None = None, folder: Path | None = None) -> None:
        self._reservations = ExitStack()
        self.port = port or reserve_port(self._reservations)
        self.keeps_data = folder is not None
        self.folder = folder or Path(tempfile.mkdtemp(prefix=f"rollwatch-{self.name}-"))
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.log = self.folder / "server.log"
        self.process: subprocess.Popen[bytes] | None = None
        self._sweeper: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def command(self) -> list[str]:
        raise NotImplementedError

    def environment(self) -> Mapping[str, str]:
        return os.environ

    def launch(self) -> None:
        """Starts the process, without waiting for it."""
        command = self.command()
        with open(self.log, "ab") as log:
            self._log_start = log.tell()
            # It gets a session of its own, so that Ctrl-C reaches the user's command first.
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=self.environment(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        # The sweeper's input ends only if this process dies without cleaning up, as by SIGKILL.
        sweep = 'kill "$0"' if self.keeps_data else 'kill -9 "$0"; rm -rf "$1"'
        self._sweeper = subprocess.Popen(
            ["/bin/sh", "-c", f"read nothing; {sweep}", str(self.process.pid), self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _output(self) -> bytes:
        """The log since the server was last started."""
        with open(self.log, "rb") as log:
            log.seek(self._log_start)
            return log.read()

    def is_ready(self) -> bool:
        return self.ready_line in self._output()

    def wait_until_ready(self) -> None:
        assert self.process is not None
        deadline = time.monotonic() + START_TIMEOUT
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                ending = " ".join(self._output().decode(errors="replace").split())[-600:]
                raise UserError(f"{self.name} did not start. {self.log} ends: {ending}")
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
        if self.keeps_data and self.process is not None:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_TIMEOUT)
        self.stop()
        self._reservations.close()
        if not self.keeps_data:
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

    def __init__(
        self,
        *options: str,
        port: int | None = None,
        folder: Path | None = None,
        password: str | None = None,
    ) -> None:
        super().__init__(port, folder)
        self.options = options
        self.url = f"redis://{HOST}:{self.port}/0"
        self.config = self.folder / "redis.conf"
        # The password goes in a file, since other users can see a command's arguments.
        escaped = "".join(f"\\x{byte:02x}" for byte in (password or "").encode())
        self.config.write_text(f'requirepass "{escaped}"\n' if password else "")

    def command(self) -> list[str]:
        return [
            *find_programs("redis-server"),
            str(self.config),
            *("--bind", HOST, "--port", str(self.port), "--save", ""),
            *("--maxmemory-policy", "noeviction", *self.options),
        ]


class KafkaServer(Server):
    """One node that is both broker and controller.

    `listeners` maps the names of further listeners to their protocols, such as
    `{"TLS": "SSL"}`; `addresses[name]` is where each listens. `properties` add to the
    broker's, and `format_options` go to the storage tool (`--add-scram ...`). The broker finds
    plug-ins in `classes/` of its folder.
    """

    name = "kafka"
    ready_line = b"Kafka Server started"

    def __init__(
        self,
        properties: Mapping[str, str] | None = None,
        listeners: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        *,
        port: int | None = None,
        folder: Path | None = None,
    ) -> None:
        super().__init__(port, folder)
        self.bootstrap = f"{HOST}:{self.port}"
        self.format_options = format_options
        self.cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        protocols = {"PLAINTEXT": "PLAINTEXT", "CONTROLLER": "PLAINTEXT", **(listeners or {})}
        self.addresses = {
            name: self.bootstrap
            if name == "PLAINTEXT"
            else f"{HOST}:{reserve_port(self._reservations)}"
            for name in protocols
        }
        self.properties = {
            "process.roles": "broker,controller",
            "node.id": "1",
            "controller.quorum.voters": f"1@{self.addresses['CONTROLLER']}",
            "controller.listener.names": "CONTROLLER",
            "inter.broker.listener.name": "PLAINTEXT",
            "listeners": ",".join(f"{name}://{at}" for name, at in self.addresses.items()),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            "log.dirs": "data",  # in the folder, whose own name may hold a comma or a backslash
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
        tuning += ["-XX:+UseSerialGC", f"-Djava.io.tmpdir={self.folder}"]
        return [*find_programs("java"), *tuning, "-cp", f"{kafka_jars()}/*:classes", *arguments]

    def command(self) -> list[str]:
        file = self.folder / "server.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in self.properties.items()))
        if not (self.folder / "data" / "meta.properties").exists():
            self._format_storage(file)
        return self._java("kafka.Kafka", str(file))

    def _format_storage(self, file: Path) -> None:
        options = [f"--cluster-id={self.cluster_id}", "-c", str(file), *self.format_options]
        result = subprocess.run(
            self._java("kafka.tools.StorageTool", "format", *options),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            ending = " ".join(result.stdout.split())[-600:]
            java = install_command(["java"])
            raise UserError(f"Kafka, which needs Java 17 or later ({java}), said: {ending}")
