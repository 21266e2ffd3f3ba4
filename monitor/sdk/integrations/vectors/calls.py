"""Follows a vector store's calls, sync or async. Each library says only what a call is about."""

from collections.abc import Callable, Coroutine, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import wraps
from inspect import isawaitable, iscoroutinefunction, signature
from typing import TYPE_CHECKING, Any, NamedTuple

from monitor.sdk.instrument import process
from monitor.sdk.integrations.base import Observation, around, current_branch, settings, shielded
from monitor.sdk.integrations.vectors.points import Points, Write

if TYPE_CHECKING:
    from monitor.sdk.integrations.vectors.collection import Collection

MOST_POINTS = 10_000

_SEARCHES = ("query", "search", "recommend", "discover")  # how such methods' names begin

Arguments = dict[str, Any]


class Library(NamedTuple):
    namespace: Callable[[Arguments], str]
    key: Callable[[Any], str]  # of an id
    fetch: Callable[[Arguments, Sequence[Any] | None, Any], Any]  # by ids, or else by a filter
    points: Callable[[Any], Points]  # in what `fetch` has returned


def _is_declared(namespace: str) -> bool:
    return any(fnmatchcase(namespace, each.namespace) for each in settings().policy.atomic)


def _collection(namespace: str) -> "Collection | None":
    """A process with no runs and no declared store never pays for a `Watch`."""
    if process.watch is None and not _is_declared(namespace):
        return None
    from monitor.sdk.integrations.vectors.collection import collection_named

    return collection_named(namespace)


def follow_reads(
    library: Library, owner: Any, name: str, hits: Callable[[Arguments, Any], Points]
) -> None:
    bind = signature(getattr(owner, name)).bind

    @around(owner, name)
    def read(*args: Any, **kwargs: Any) -> Observation:
        result = yield
        arguments = bind(*args, **kwargs).arguments
        if (collection := _collection(library.namespace(arguments))) is not None:
            collection.read(hits(arguments, result), name if name.startswith(_SEARCHES) else None)


def follow_writes(
    library: Library, owner: Any, name: str, describe: Callable[[Arguments], Write]
) -> None:
    original = getattr(owner, name)
    bind, is_async = signature(original).bind, iscoroutinefunction(original)

    @shielded
    def begin(args: Any, kwargs: Any) -> "_Change | None":
        try:
            arguments = bind(*args, **kwargs).arguments
        except TypeError:  # the call itself will say so
            return None
        if (collection := _collection(library.namespace(arguments))) is None:
            return None
        return _Change(library, collection, arguments, describe(arguments), is_async)

    @wraps(original)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        change = begin(args, kwargs)
        if change is None:
            return await original(*args, **kwargs)
        return await change.make(lambda: original(*args, **kwargs))

    @wraps(original)
    def plain(*args: Any, **kwargs: Any) -> Any:
        change = begin(args, kwargs)
        if change is None:
            return original(*args, **kwargs)
        return _without_a_loop(change.make(lambda: original(*args, **kwargs)))

    setattr(owner, name, awaited if is_async else plain)


def _without_a_loop(work: Coroutine[Any, Any, Any]) -> Any:
    """With a sync client, nothing in it is ever suspended."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("a sync client's call was suspended")


class _Change:
    """Neither store tells what a write replaced. So where it could page, its points are fetched
    before and after it. Elsewhere the store gets no request that the application did not make."""

    def __init__(
        self,
        library: Library,
        collection: "Collection",
        arguments: Arguments,
        write: Write,
        is_async: bool,
    ) -> None:
        self._library, self._collection, self._arguments = library, collection, arguments
        self._write, self._is_async, self._branch = write, is_async, current_branch()
        is_explicit = self._branch is not None and not self._branch.is_discovered
        self._can_page = is_explicit or _is_declared(collection.name)

    async def make(self, call: Callable[[], Any]) -> Any:
        write = self._write
        before = await self._look(write.ids, write.filters) if self._can_page else None
        ids = None if before is None else list((self._ids(before) or {}).values())
        try:
            result = await call() if self._is_async else call()
        except BaseException as error:
            # The store may have applied it all the same, as after a timeout.
            after = await self._look(ids) if isinstance(error, Exception) else None
            self._report(before, after, has_failed=True)
            raise
        after = None
        try:
            after = await self._look(ids) if write.is_prompt else None
        finally:
            self._report(before, after, has_failed=False)
        return result

    async def _look(self, ids: Sequence[Any] | None, filters: Iterable[Any] = ()) -> Points | None:
        """None if the store will not tell, or the points are too many."""
        if ids is None or len(ids) > MOST_POINTS:
            return None
        found: Points = {}
        try:
            for request in [*([(ids, None)] if ids else ()), *((None, each) for each in filters)]:
                answer = self._library.fetch(self._arguments, *request)
                if isawaitable(answer) and not self._is_async:
                    answer.close()  # type: ignore[attr-defined]
                    return None
                found |= self._library.points(await answer if self._is_async else answer)
        except Exception:
            return None
        return found if len(found) <= MOST_POINTS else None

    @shielded
    def _ids(self, before: Points | None) -> dict[str, Any]:
        """By key, as the call spelt them. The points that a filter found have only their keys."""
        given = {self._library.key(each): each for each in self._write.ids or ()}
        return {key: key for key in before or ()} | given

    @shielded
    def _report(self, before: Points | None, after: Points | None, has_failed: bool) -> None:
        # If the store would not answer before the call either, the call was refused like that.
        is_unknown = before is not None and after is None if has_failed else before is None
        if self._can_page and is_unknown:
            self._collection.doubt(self._branch, "the points of one write could not be fetched")
        if not has_failed or after is not None:
            keys = list(self._ids(before) or ())[:MOST_POINTS]
            self._collection.write(self._branch, keys, self._write, before, after, has_failed)
