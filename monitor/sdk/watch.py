"""The SDK's front door."""

import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

from monitor.codec.validate import validate
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.sdk import handover
from monitor.sdk.adapters.directory import IGNORED, WatchedDirectory
from monitor.sdk.adapters.manual import Namespace
from monitor.sdk.adapters.mapping import WatchedMapping, is_private
from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import Core, merge_labels
from monitor.sdk.report.digests import Digests
from monitor.sdk.report.reporter import Recording
from monitor.sdk.report.secret import digest_secret
from monitor.sdk.tree import Channel
from monitor.settings import Settings, load_settings

K = TypeVar("K")
V = TypeVar("V")
Graph = TypeVar("Graph")
Client = TypeVar("Client")
Wrapper = TypeVar("Wrapper")


class Watch:
    """Reports what branches do to shared state, and refuses acts that would damage it.

    The guard knows only what went through this object. Make one for a process, and share it.
    docs/sdk-reference.md describes each argument. Raises UserError for settings that cannot work.
    """

    def __init__(
        self,
        *,
        observe: bool = False,
        settings: Settings | None = None,
        stream: bool = True,
        record: str | PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
        on_alert: Callable[[Alert], object] | None = None,
        hazards: bool = False,
        labels: Mapping[str, object] | None = None,
        digest_key: str | None = None,
        hash_keys: bool = False,
        buffer: int = 100_000,
        memory: int = 64 * 2**20,
    ) -> None:
        settings = load_settings() if settings is None else settings
        brokers = settings.kafka if stream else None
        secret = digest_secret(settings.digest_key if digest_key is None else digest_key, brokers)
        core = self._core = Core(settings, Digests(secret, hash_keys), memory, not observe)
        core.labels = merge_labels(None, labels)
        core.hazards = hazards
        core.on_alert = on_alert or core.on_alert
        if record is not None:
            core.reporter.outlets.append(Recording(record))
        if on_event is not None:
            core.reporter.outlets.append(on_event)
        if brokers:
            core.reporter.stream_to_kafka(buffer, core.wind_up, core.digests.sample, core.labels)
        self._opening = threading.Lock()
        self._adapters: WeakValueDictionary[tuple[str, object], Any] = WeakValueDictionary()

    def run(self, name: object = None, *, labels: Mapping[str, object] | None = None) -> Run:
        """The run of that name that is still under way in this process, or a new one."""
        run = Run.named(self._core, f"run-{token_hex(6)}" if name is None else str(name), labels)
        run.may_have_namesakes = name is not None
        return run

    @property
    def current(self) -> Branch | None:
        return cast(Branch | None, self._core.caller())

    def mapping(
        self,
        name: str,
        data: MutableMapping[K, V] | None = None,
        *,
        private: bool = False,
    ) -> WatchedMapping[K, V]:
        """`name` stands for this one piece of state, in all of the fleet.

        Raises UserError for a mapping that others may write, unless you say that it is `private`.
        """
        if not (data is None or private or is_private(data)):
            raise UserError(
                f"cannot tell that this {type(data).__name__} is private to the process, and a "
                "rollback here would corrupt what others write. For Redis, use watch.redis(name, "
                "client), and for another shared store, watch.namespace(name). If only this "
                "process writes it, pass private=True."
            )
        make = partial(WatchedMapping, data={} if data is None else data)
        return self._adapter(name, None if data is None else id(data), make)

    def directory(
        self,
        name: str,
        path: str | PathLike[str],
        *,
        ignore: Iterable[str] = IGNORED,
    ) -> WatchedDirectory:
        root = Path(path).resolve()
        return self._adapter(name, root, partial(WatchedDirectory, path=root, ignore=ignore))

    def namespace(
        self,
        name: str,
        *,
        read_back: Callable[[Any], object] | None = None,
        private: bool = False,
    ) -> Namespace:
        """Plain calls. `read_back(key)` gives what the store holds, or ABSENT, around an undo.

        `private` says that every act is reported here, and under one lock with its report.
        """
        channel = self._channel(name)
        channel.sees_all |= private
        return Namespace(self._core, channel, read_back)

    def langgraph(
        self,
        graph: Graph,
        name: str | None = None,
        *,
        undo: bool = False,
        strict: bool = False,
        wait: float = 60.0,
        rewind_window: float = 900.0,
    ) -> Graph:
        """A copy of a compiled graph, with its Store and its nodes watched: docs/langgraph.md."""
        try:
            from monitor.sdk.adapters.langgraph import Setup
            from monitor.sdk.adapters.langgraph.turns import Options
        except ModuleNotFoundError as error:
            raise UserError(f"{error}: install rollwatch with its `langgraph` extra") from error
        options = Options(name, wait, rewind_window, strict, undo)
        setup = Setup(self._core, self._adapter, options)
        return cast(Graph, setup.watch(graph))

    def redis(
        self, name: str, client: Client, *, lease: float = 60.0, blocking: Any = None
    ) -> Client:
        """Stands in for a redis-py client, and guards its keys across processes: docs/redis.md."""
        from monitor.sdk.adapters.redis.client import stand_in
        from monitor.sdk.adapters.redis.journal import Journal

        make = partial(Journal, client=client, lease=lease, blocking=blocking)
        return cast(Client, stand_in(self._adapter(name, Journal, make), client))

    def adopt(self, token: str | bytes) -> Branch:
        """Go on with a branch that `hand_over` gave up, or take it back."""
        given = handover.unpack(self._core, token)
        with self._core.lock:
            run = self.run(given.run)
            if (branch := run.undecided.get(given.branch)) is None:
                branch = Branch(run, given.branch, None, given.retry_of, given.labels)
                self._core.add(branch)
            handover.take_over(self._core, branch, given)
        handover.tell_shared_stores(self._core, branch, given)
        return cast(Branch, branch)

    def digest(self, value: object) -> str | None:
        return self._core.digests.of(value)

    def key(self, key: object) -> str:
        """A key as events and alerts show it."""
        return self._core.digests.key(key)

    @property
    def alerts(self) -> list[Alert]:
        """The latest that the engine in this process raised. A refusal is not among them."""
        with self._core.lock:
            self._core.engine.upkeep()
            return list(self._core.alerts)

    @property
    def muted(self) -> dict[str, int]:
        """How many findings the policy has muted in this process, by rule."""
        with self._core.lock:
            return dict(self._core.engine.engine.stats.muted)

    @property
    def dropped(self) -> int:
        """How many events did not fit in the buffer for Kafka."""
        return self._core.reporter.stream.dropped if self._core.reporter.stream else 0

    def flush(self, timeout: float = 10.0) -> bool:
        """Whether Kafka acknowledged everything in the buffer within `timeout` seconds."""
        return self._core.reporter.stream is None or self._core.reporter.stream.flush(timeout)

    def close(self, timeout: float = 10.0) -> bool:
        """Judge what is still waiting, as at the end of a file, and flush."""
        self._core.wind_up()
        with self._core.lock:
            self._core.engine.finish()
        return self._core.reporter.stream is None or self._core.reporter.stream.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _channel(self, name: str) -> Channel:
        validate(Event(name, "read", key=""))
        channel = self._core.channel(name)
        self._core.reporter.attend(channel)
        return channel

    def _adapter(
        self,
        name: str,
        store: object,
        make: Callable[[Core, Channel], Wrapper],
    ) -> Wrapper:
        """One adapter for one store: two would each undo without knowing of the other's writes."""
        channel = self._channel(name)
        with self._opening:
            if (adapter := self._adapters.get((name, store))) is None:
                adapter = self._adapters[name, store] = make(self._core, channel)
        return cast(Wrapper, adapter)
