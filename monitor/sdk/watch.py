"""The SDK's front door."""

import threading
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextlib import AbstractContextManager
from functools import partial
from os import PathLike
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

from monitor.codec.validate import validate
from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.sdk import handover
from monitor.sdk.adapters.base import Adapter
from monitor.sdk.adapters.manual import Namespace
from monitor.sdk.adapters.mapping import WatchedMapping, is_private
from monitor.sdk.attempts import Options
from monitor.sdk.branches import Branch, Run
from monitor.sdk.claims import UndoScope
from monitor.sdk.core import Core, merge_labels
from monitor.sdk.effects import NAMESPACE, Effect
from monitor.sdk.guard.checks import remember_grounds
from monitor.sdk.instrument import baggage
from monitor.sdk.instrument.hedging import Hedging
from monitor.sdk.report.digests import UNKNOWN, Digests
from monitor.sdk.report.reporter import Recording
from monitor.sdk.report.secret import digest_secret
from monitor.sdk.report.waits import USUAL_WAITS, Waits
from monitor.settings import Settings, load_settings
from monitor.workspace.ignoring import IGNORED

if TYPE_CHECKING:
    from monitor.sdk.adapters.directory import WatchedDirectory

K = TypeVar("K")
V = TypeVar("V")
Graph = TypeVar("Graph")
Client = TypeVar("Client")
AnyAdapter = TypeVar("AnyAdapter", bound=Adapter)


class Watch(Hedging):
    """Reports what branches do to shared state, and refuses acts that would damage it.

    The guard knows only what went through this object. Make one for a process, and share it.
    docs/sdk.md describes each argument. Raises UserError for settings that cannot work.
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
        waits: Waits = USUAL_WAITS,
        memory: int = 64 * 2**20,
    ) -> None:
        settings = load_settings() if settings is None else settings
        brokers = settings.kafka if stream else None
        secret = digest_secret(settings.digest_key if digest_key is None else digest_key, brokers)
        core = self._core = Core(settings, Digests(secret, hash_keys), memory, not observe)
        core.labels = merge_labels(None, labels)
        core.hazards = hazards
        # The log can be a moment late where a worker has the events in any case.
        core.engine.is_batching = bool(brokers)
        if on_alert is not None:
            core.on_alert = on_alert
        if record is not None:
            core.reporter.outlets.append(Recording(record))
        if on_event is not None:
            core.reporter.outlets.append(on_event)
        if brokers:
            core.reporter.stream_to_kafka(
                buffer, waits, core.wind_up, core.digests.sample, core.labels
            )
        core.engine.before_forgetting = partial(remember_grounds, core)
        self._opening = threading.RLock()
        self._adapters: WeakValueDictionary[tuple[str, type, object], Any] = WeakValueDictionary()
        self._own_data: dict[str, dict[Any, Any]] = {}  # of the mappings that were given none
        self._own_data_limit = 1024

    def run(self, name: object = None, *, labels: Mapping[str, object] | None = None) -> Run:
        """The run of that name that is still under way in this process, or a new one."""
        run = Run.named(self._core, f"run-{token_hex(6)}" if name is None else str(name), labels)
        run.may_have_namesakes = name is not None
        return run

    @property
    def current(self) -> Branch | None:
        return cast(Branch | None, self._core.caller())

    def use(self, adapter: AnyAdapter) -> AnyAdapter:
        """Attach an adapter, and return it: CONTRIBUTING.md.

        If its store has one already, that one is returned, since two would each undo without
        knowing of the other's writes.
        """
        validate(Event(adapter.name, "read", key=""))
        channel = self._core.channel(adapter.name)
        self._core.reporter.attend(channel)
        store = adapter.name, type(adapter), adapter.identity
        with self._opening:
            if (known := self._adapters.get(store)) is not None:
                return cast(AnyAdapter, known)
            adapter.attach(self._core, channel)
            self._adapters[store] = adapter
        return adapter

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
        if data is not None:
            return self.use(WatchedMapping(name, data))
        with self._opening:
            if len(self._own_data) >= self._own_data_limit:
                self._drop_empty_data()
            return self.use(WatchedMapping(name, self._own_data.setdefault(name, {})))

    def directory(
        self,
        name: str,
        path: str | PathLike[str],
        *,
        ignore: Iterable[str] = IGNORED,
    ) -> "WatchedDirectory":
        from monitor.sdk.adapters.directory import WatchedDirectory  # slow to import

        return self.use(WatchedDirectory(name, Path(path).resolve(), ignore))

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
        return self.use(Namespace(name, read_back, private))

    def effect(
        self,
        key: object,
        arguments: object = UNKNOWN,
        idempotency_key: object = None,
        *,
        namespace: str = NAMESPACE,
        discovered: bool = False,
    ) -> Effect:
        """A call that cannot be undone, for `with`, `async with` or `@`: docs/sdk.md."""
        if (channel := self._core.effect_channels.get(namespace)) is None:
            channel = self.namespace(namespace).channel
            with self._core.lock:
                self._core.effect_channels[namespace] = channel
        return Effect(self._core, channel, key, arguments, idempotency_key, discovered)

    def langgraph(
        self,
        graph: Graph,
        name: str | None = None,
        *,
        undo: bool | str | Iterable[str] = False,
        strict: bool = False,
        wait: float = 60.0,
        rewind_window: float = 900.0,
    ) -> Graph:
        """A copy of a compiled graph, with its Store and its nodes watched: docs/sdk.md."""
        try:
            from monitor.sdk.adapters.langgraph import Setup
        except ModuleNotFoundError as error:
            raise UserError(f"{error}: install rollwatch with its `langgraph` extra") from error
        scope = UndoScope.of(undo, self._core.settings.policy)
        options = Options(wait, rewind_window, strict, scope)
        return cast(Graph, Setup(self._core, self.use, name, options).watch(graph))

    def redis(
        self,
        name: str,
        client: Client,
        *,
        counters: str | Iterable[str] = (),
        lease: float = 60.0,
        blocking: Any = None,
    ) -> Client:
        """Stands in for a redis-py client, and guards its keys across processes: docs/sdk.md."""
        from monitor.sdk.adapters.redis.adapter import RedisAdapter
        from monitor.sdk.adapters.redis.client import stand_in

        adapter = self.use(RedisAdapter(name, client, lease, blocking))
        return cast(Client, stand_in(adapter, client, counters))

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

    def from_baggage(self, header: str | None) -> AbstractContextManager[Branch | None]:
        """Runs a block as a child of the branch that a request's `baggage` header names."""
        return baggage.entering(self._core, header)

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
            self._core.engine.upkeep()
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

    def _drop_empty_data(self) -> None:
        """A name that holds nothing, and that nobody has open, is as good as a new one."""
        for name, data in list(self._own_data.items()):
            if not data and (name, WatchedMapping, id(data)) not in self._adapters:
                del self._own_data[name]
        self._own_data_limit = 1024 + 2 * len(self._own_data)
