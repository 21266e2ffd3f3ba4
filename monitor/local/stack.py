"""A whole monitor whose settings, data and logs are kept in one folder."""

import fcntl
import os
import secrets
import shutil
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from monitor.config import values
from monitor.errors import UserError
from monitor.local.kafka_jars import needed_programs
from monitor.local.programs import find_programs
from monitor.local.servers import HOST, KafkaServer, RedisServer, Server, is_free
from monitor.server.access import check_exposure
from monitor.settings import (
    KAFKA_OPTION_PREFIX,
    VARIABLES,
    Address,
    Settings,
    load_settings,
    variable,
)

FIRST_SETTINGS = """\
# The settings of `rollwatch up`, read at each start. Add your destinations and policy here.
# Other commands use this monitor when ROLLWATCH_CONFIG names this file.
serve_listen = "127.0.0.1:8470"
console_url = "http://127.0.0.1:8470"
kafka = "127.0.0.1:8471"
redis = "redis://127.0.0.1:8472/0"
worker_listen = "127.0.0.1:8473"
relay_listen = "127.0.0.1:8474"
redis_password_file = "redis-password"
partitions = 2

[destinations.file]
type = "file"
path = "alerts.jsonl"
"""
_TOKENS = ("token", "send_token")
_RESTART_PAUSE = 5.0
_LOG_BYTES = 2**23


class _Command(Server):
    """A server that is one of rollwatch's own commands."""

    def __init__(self, name: str, address: Address, config: Path, tokens: dict[str, str]) -> None:
        self.name = name
        super().__init__(address.port, config.parent / name)
        self._address, self._config, self._tokens = address, config, tokens

    def command(self) -> list[str]:
        return [sys.executable, "-m", "monitor", self.name, "--config", str(self._config)]

    def environment(self) -> dict[str, str]:
        # The shell's settings may be those of another monitor, such as the one in production.
        return {
            name: value
            for name, value in os.environ.items()
            if name not in VARIABLES and not name.startswith(KAFKA_OPTION_PREFIX)
        } | self._tokens

    def is_ready(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self._address}/readyz", timeout=5):
                return True
        except OSError:
            return False


class Stack:
    def __init__(self, folder: Path) -> None:
        """Makes the folder and its settings, the first time. Raises UserError."""
        self.folder = folder.expanduser().resolve()
        self.config = self.folder / "rollwatch.toml"
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _create(self.config, FIRST_SETTINGS)
        _create(self.folder / "redis-password", secrets.token_hex(24))
        # Only the tokens are taken from the shell, since whoever sets one wants the console
        # protected.
        names = [variable(name + form) for name in _TOKENS for form in ("", "_file")]
        environ = {name: os.environ[name] for name in names if name in os.environ}
        self.settings = settings = load_settings(
            environ=environ | {"ROLLWATCH_CONFIG": str(self.config)}
        )
        check_exposure(settings.serve_listen, settings.token, settings.send_token)
        self._servers: list[Server] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        """Enters once everything is ready. Leaving stops it all, the last started first."""
        find_programs(*needed_programs(), "redis-server")
        with open(self.folder / "lock", "w") as lock, ExitStack() as started:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"it is already running, from {self.folder}") from None
            stages = self._stages(self.settings)
            self._servers = [server for stage in stages for server in stage]
            for server in self._servers:
                if not is_free(server.port):
                    raise UserError(
                        f"port {server.port}, for {server.name}, is in use: "
                        f"stop what holds it, or choose another in {self.config}"
                    )
            for stage in stages:
                for server in stage:
                    started.callback(server.close)
                    server.launch()
                for server in stage:
                    server.wait_until_ready()
            yield

    def _stages(self, settings: Settings) -> list[list[Server]]:
        try:
            kafka, url = values.address(settings.kafka), urlsplit(settings.redis or "")
        except ValueError:
            kafka, url = Address(""), urlsplit("")
        if {kafka.host, url.hostname} != {HOST} or url.scheme != "redis" or not url.port:
            raise UserError(f"{self.config}: kafka and redis must each be one port of {HOST}")
        if settings.worker_listen is None or not settings.redis_password:
            raise UserError(f"{self.config}: needs worker_listen and redis_password_file")
        commands = {"worker": settings.worker_listen, "serve": settings.serve_listen}
        if settings.destinations:
            commands["relay"] = settings.relay_listen
        tokens = {variable(name): text for name in _TOKENS if (text := getattr(settings, name))}
        redis = RedisServer(
            *("--appendonly", "yes"),
            port=url.port,
            folder=self.folder / "redis",
            password=settings.redis_password,
        )
        return [
            [redis, KafkaServer(port=kafka.port, folder=self.folder / "kafka")],
            [
                _Command(name, address, self.config, tokens if name == "serve" else {})
                for name, address in commands.items()
            ],
        ]

    def keep_running(self, say: Callable[[str], None]) -> None:
        """Starts again whatever ends, and keeps the logs short. Never returns."""
        while True:
            time.sleep(0.5)
            for server in self._servers:
                if server.log.exists() and server.log.stat().st_size > _LOG_BYTES:
                    shutil.copy(server.log, server.log.with_suffix(".old.log"))
                    os.truncate(server.log, 0)
                if server.process is not None and server.process.poll() is not None:
                    say(f"{server.name} has stopped, and will be started again; see {server.log}")
                    server.stop()
                    time.sleep(_RESTART_PAUSE)
                    server.launch()


def _create(path: Path, text: str) -> None:
    if not path.exists():
        path.touch(mode=0o600)
        path.write_text(text, encoding="utf-8")
