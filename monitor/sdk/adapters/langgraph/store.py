"""Wraps a Store from outside, where the caller is still known and no two puts are merged."""

import asyncio
from collections.abc import Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from contextlib import closing
from secrets import token_hex
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import msgspec
from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchOp
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore

from monitor.sdk.adapters.langgraph.reports import Place, Reports
from monitor.sdk.adapters.loans import Kept
from monitor.sdk.attempts import PATIENCE, declared_caller
from monitor.sdk.report.digests import ABSENT
from monitor.sdk.tree import BranchState

# The work is written once, for `batch` and `abatch` to drive. It yields ops to run on the real
# Store, or futures to wait for.
Work = Generator[Sequence[Op] | set[Future[None]], Any, list[Result]]

NAMESPACE = "langgraph-store"
_private_names: WeakKeyDictionary[BaseStore, str] = WeakKeyDictionary()
_wrapped: WeakSet[BaseStore] = WeakSet()


def _escaped(label: str) -> str:
    return label.replace("%", "%25").replace("/", "%2F")


def _folder(namespace: Iterable[str]) -> str:
    return "".join(f"{_escaped(label)}/" for label in namespace)


def key_name(namespace: Iterable[str], key: object) -> str:
    return _folder(namespace) + _escaped(str(key))


def namespace_of(store: BaseStore | None) -> str:
    """An InMemoryStore is not the same state as any other, here or in another process."""
    inner = store.inner if isinstance(store, WatchedStore) else store
    if not isinstance(inner, InMemoryStore):
        return NAMESPACE
    if inner not in _private_names:
        _private_names.setdefault(inner, f"{NAMESPACE}-{token_hex(6)}")
    return _private_names[inner]


def is_watched(store: BaseStore) -> bool:
    return isinstance(store, WatchedStore) or (isinstance(store, Hashable) and store in _wrapped)


def _survives_json(value: object) -> bool:
    try:
        return bool(msgspec.json.decode(msgspec.json.encode(value)) == value)
    except (TypeError, ValueError, RecursionError):
        return False


def _as_call(store: BaseStore, ops: Sequence[Op]) -> tuple[str, tuple[Any, ...], Any] | None:
    """A batching Store gathers the ops that come through its named methods, and no others."""
    match ops if isinstance(store, AsyncBatchedBaseStore) else None:
        case [GetOp() as op]:
            return "get", (op.namespace, op.key), {"refresh_ttl": op.refresh_ttl}
        case [PutOp(value=None) as op]:
            return "delete", (op.namespace, op.key), {}
        case [PutOp() as op]:
            return "put", (op.namespace, op.key, op.value, op.index), {"ttl": op.ttl}
        case [SearchOp() as op]:
            options = op._asdict()
            return "search", (options.pop("namespace_prefix"),), options
    return None


class WatchedStore(BaseStore):
    """A key in events is the namespace and the key, joined by "/"."""

    def __init__(self, inner: BaseStore, reports: Reports, undoes: bool) -> None:
        self.inner = inner
        if isinstance(inner, Hashable):
            _wrapped.add(inner)
        self.supports_ttl, self.ttl_config = inner.supports_ttl, inner.ttl_config
        self._reports = reports
        self._undoes = undoes
        self._puts: set[asyncio.Task[list[Result]]] = set()  # a loop holds its tasks weakly

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        answer = None
        with closing(self._work(list(ops))) as work:
            try:
                while True:
                    if isinstance(wanted := work.send(answer), set):
                        wait(wanted, PATIENCE)
                    elif call := _as_call(self.inner, wanted):
                        answer = [getattr(self.inner, call[0])(*call[1], **call[2])]
                    else:
                        answer = self.inner.batch(wanted)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        ops, sent = list(ops), asyncio.Event()
        if not any(isinstance(op, PutOp) for op in ops):
            return await self._drive(ops, sent)
        self._puts.add(task := asyncio.create_task(self._drive(ops, sent)))
        task.add_done_callback(self._puts.discard)
        try:
            return await asyncio.shield(task)
        finally:
            # A put that the Store has may land though its caller is cancelled, so see it through.
            if not sent.is_set():
                task.cancel()

    async def _drive(self, ops: list[Op], sent: asyncio.Event) -> list[Result]:
        answer = None
        with closing(self._work(ops)) as work:
            try:
                while True:
                    if (wanted := work.send(answer)) is ops:
                        sent.set()
                    if isinstance(wanted, set):
                        await asyncio.wait(list(map(asyncio.wrap_future, wanted)), timeout=PATIENCE)
                    elif call := _as_call(self.inner, wanted):
                        answer = [await getattr(self.inner, f"a{call[0]}")(*call[1], **call[2])]
                    else:
                        answer = await self.inner.abatch(wanted)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]

    def _name(self, target: GetOp | PutOp | Item) -> str:
        return self._reports.digests.key(key_name(target.namespace, target.key))

    def _kept(self, where: GetOp | PutOp | Item, item: object) -> Kept:
        return self._reports.kept(Place(self.inner, where.namespace, where.key, self._undoes), item)

    def _work(self, ops: list[Op]) -> Work:
        reports = self._reports
        if (branch := declared_caller(reports.core)) is not None and branch.state == "survived":
            branch = None  # a task that a node left running
        puts = {self._name(op): op for op in ops if isinstance(op, PutOp)}  # the last one counts
        names = {self._name(op) for op in ops if isinstance(op, GetOp | PutOp)}
        settled_puts = reports.puts_ended
        with reports.queued(names, bool(puts), branch) as ahead:
            if ahead:
                yield ahead
            changes = {}
            for name, item in (yield from self._peek(puts)).items():
                old = self._kept(puts[name], item)
                value = ABSENT if puts[name].value is None else puts[name].value
                new = Kept(old.key, value, reports.digests.of(value))
                changes[name] = reports.before_write(branch, name, old, new), new
            results: list[Result] = yield ops
            for op, result in zip(ops, results, strict=True):
                if isinstance(op, GetOp):
                    reports.read(branch, self._name(op), self._kept(op, result))
            yield from self._report_puts(branch, puts, changes)
        for op, result in zip(ops, results, strict=True):
            if isinstance(op, SearchOp) and isinstance(result, list):
                found = [each for each in result if isinstance(each, Item)]
                yield from self._searched(branch, op, found, settled_puts)
        return results

    def _peek(self, puts: dict[str, PutOp]) -> Generator[Sequence[Op], Any, dict[str, Result]]:
        gets = [GetOp(op.namespace, op.key, refresh_ttl=False) for op in puts.values()]
        return dict(zip(puts, (yield gets), strict=True)) if gets else {}

    def _report_puts(
        self,
        branch: BranchState | None,
        puts: dict[str, PutOp],
        changes: dict[str, tuple[Kept, Kept]],
    ) -> Generator[Sequence[Op], Any, None]:
        reports = self._reports
        # A database gives such a value back changed, and reads must match the write.
        altered = {name: op for name, op in puts.items() if not _survives_json(op.value)}
        stored = yield from self._peek(puts if self._undoes and not reports.is_atomic else altered)
        with reports.core.lock:
            for name, (old, new) in changes.items():
                if name in altered:
                    new = self._kept(puts[name], stored[name])
                reports.loans.cancel(name)
                reports.write(branch, name, old, new)
                reports.stamp(name, None if reports.is_atomic else stored.get(name))

    def _searched(
        self, branch: BranchState | None, op: SearchOp, found: list[Item], settled_puts: int
    ) -> Generator[set[Future[None]], Any, None]:
        """It depends on what it found. Only one that lists everything depends on deletions too."""
        reports, names = self._reports, list(map(self._name, found))
        lists_all = not (op.filter or op.query or op.offset) and len(found) < op.limit
        with reports.core.lock:
            unreported = {reports.last_op[name] for name in names if name in reports.last_op}
        if unreported:
            yield unreported
        with reports.core.lock:
            for name, item in zip(names, found, strict=True):
                reports.read(branch, name, self._kept(item, item))
            is_scan = lists_all and reports.puts_begun == settled_puts  # no put ran beside it
            # Any search shows a key to be absent, so that creating it may be a claim.
            if is_scan or (branch is not None and branch.claims is not None):
                prefix = reports.digests.prefix(_folder(op.namespace_prefix))
                reports.report(branch, "read", prefix=prefix, inspect=not is_scan)
