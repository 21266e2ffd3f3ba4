"""One branch across namespaces, each of which judges its own part of it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from monitor.engine.state.rows import LOST, Branch, Step
from monitor.model.event import Event
from monitor.trace.flows import Flow

_Name = tuple[str | None, str | None]  # run and branch
PartId = tuple[str, int]  # namespace and branch id


class Part(Struct, frozen=True, gc=False):
    flow: Flow
    branch: Branch

    @property
    def id(self) -> PartId:
        return self.flow.space.name, self.branch.id

    @property
    def name(self) -> tuple[str, str]:
        return self.branch.first.run or "", self.branch.first.branch or ""

    @property
    def writes(self) -> list[Step]:
        """Oldest first. A loser's count for nothing."""
        return [] if self.branch.state == LOST else self.flow.writes.get(self.branch.id, [])


def is_earlier(one: Event | None, other: Event | None) -> bool:
    """Across namespaces, only one source's own clock shows an order."""
    if one is None or other is None or one.clock != other.clock:
        return False
    if one.clock is not None and one.seq is not None and other.seq is not None:
        return one.seq < other.seq
    return one.ts is not None and other.ts is not None and one.ts < other.ts


class _Index:
    """Parts by their run's name and one more name. One whose run has no id may be of any run.

    A run is indexed when it is first asked about, since damage reaches few of them.
    """

    def __init__(
        self, parts_of: Callable[[str | None], list[Part]], name_of: Callable[[Branch], str | None]
    ) -> None:
        self._parts_of, self._name_of = parts_of, name_of
        self._indexed: set[str | None] = set()
        self._parts: dict[_Name, dict[str | None, list[Part]]] = {}

    def get(self, name: _Name, run_id: str | None) -> list[Part]:
        if name[0] not in self._indexed:
            self._add(name[0])
        if (runs := self._parts.get(name)) is None:
            return []
        ids = runs if run_id is None else (run_id, None)
        return [part for each in ids for part in runs.get(each, ())]

    def _add(self, run: str | None) -> None:
        self._indexed.add(run)
        for part in self._parts_of(run):
            if (name := self._name_of(part.branch)) is not None:
                runs = self._parts.setdefault((run, name), {})
                runs.setdefault(part.branch.first.run_id, []).append(part)


class Fleet:
    def __init__(self, flows: Iterable[Flow]) -> None:
        every = list(flows)
        self._is_one_namespace = is_one = len(every) == 1
        by_run: defaultdict[str | None, list[Flow]] = defaultdict(list)
        for flow in () if is_one else every:
            for run in flow.space.runs:
                by_run[run].append(flow)

        def parts_of(run: str | None) -> list[Part]:
            touched = every if is_one else by_run[run]
            return [Part(flow, branch) for flow in touched for branch in flow.branches_of(run)]

        self._named = _Index(parts_of, lambda branch: branch.first.branch)
        self._children = _Index(parts_of, _parent_name)
        self._retries = _Index(parts_of, lambda branch: branch.first.retry_of)
        self._runs = _Index(parts_of, lambda branch: branch.first.run)

    def named(self, flow: Flow, run: str | None, branch: str | None) -> list[Part]:
        return [part for part in self._named.get((run, branch), None) if part.flow is flow]

    def elsewhere(self, part: Part) -> Iterator[Part]:
        """What may be the same branch in other namespaces. A name can be used again."""
        if self._is_one_namespace:
            return
        first = part.branch.first
        for other in self._named.get(part.name, first.run_id):
            start = other.branch.first
            both_forked = first.op == start.op == "fork"
            if other.flow is part.flow or (both_forked and first.retry_of != start.retry_of):
                continue
            if not _follows(other, part) and not _follows(part, other):
                yield other

    def children(self, part: Part) -> Iterator[Part]:
        for child in self._children.get(part.name, part.branch.first.run_id):
            if child.flow is not part.flow or child.branch.ancestors[:1] == (part.branch.id,):
                yield child

    def parent(self, part: Part) -> Part | None:
        """A parent that did nothing in the child's namespace is known only elsewhere."""
        branch = part.branch
        if branch.ancestors:
            return Part(part.flow, part.flow.space.branch(branch.ancestors[0]))
        if (name := _parent_name(branch)) is None:
            return None
        named = self._named.get((branch.first.run, name), branch.first.run_id)
        others = (each for each in named if each.flow is not part.flow)
        return next((each for each in others if not _follows(part, each)), None)

    def replaces_a_survivor(self, part: Part) -> bool:
        """Whether it retries a branch that did not lose, perhaps after attempts that did."""
        first, tried = part.branch.first, set()
        names = [first.retry_of]
        while names:
            if (name := names.pop()) is not None and name not in tried:
                tried.add(name)
                for each in self._named.get((first.run, name), first.run_id):
                    if each.branch.state != LOST and each.branch is not part.branch:
                        return True
                    names.append(each.branch.first.retry_of)
        return False

    def retries(self, part: Part) -> Iterator[Part]:
        """A later run of the same name can hold one, unless it has such a branch of its own."""
        for retry in self._retries.get(part.name, None):
            run_id = retry.branch.first.run_id
            if run_id not in (None, part.branch.first.run_id) and self._retries_its_own(retry):
                continue
            if retry.flow is part.flow:
                if retry.branch.id > part.branch.id:
                    yield retry
            elif not is_earlier(retry.branch.first, part.branch.first):
                yield retry

    def _retries_its_own(self, retry: Part) -> bool:
        first = retry.branch.first
        return any(
            each.branch.first.run_id == first.run_id
            and each.branch.first.retry_of != first.retry_of
            for each in self._named.get((first.run, first.retry_of), first.run_id)
        )

    def run_of(self, part: Part) -> list[Part]:
        first = part.branch.first
        return self._runs.get((first.run, first.run), first.run_id)


def _parent_name(branch: Branch) -> str | None:
    return (branch.second_fork[1] if branch.second_fork else branch.first).parent


def _follows(later: Part, earlier: Part) -> bool:
    """Whether one was forked after the other had ended."""
    fork = later.branch.first
    return fork.op == "fork" and is_earlier(earlier.branch.commit or earlier.branch.abort, fork)
