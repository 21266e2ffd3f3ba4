"""One namespace: its rows, and the indexes that are derived from them."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from heapq import heappush
from typing import NamedTuple, final

from mypy_extensions import mypyc_attr

from monitor.engine.state.overlay import Table, look_up
from monitor.engine.state.prefixes import PrefixIndex
from monitor.engine.state.rows import (
    LOST,
    OUTSIDER,
    ROW_TYPES,
    WRITE,
    Attempt,
    Branch,
    Call,
    Finding,
    Head,
    LogPosition,
    Row,
    SentAlert,
    Step,
)
from monitor.engine.state.tuning import Tuning
from monitor.engine.verdicts.evidence import Verdict
from monitor.model.event import Event
from monitor.model.policy import Policy
from monitor.model.timing import Timing

Timer = tuple[float, str, int]
"""When, in which namespace, and for which row; row 0 is the namespace's sweep."""


@dataclass(slots=True)
class Stats:
    events: int = 0
    branches: int = 0
    open_branches: int = 0
    late: int = 0
    repeats: int = 0
    evictions: int = 0
    forced_evictions: int = 0
    faults: int = 0
    overruns: int = 0
    muted: Counter[str] = field(default_factory=Counter)


@final
@mypyc_attr(acyclic=True)
class Key:
    """The steps of one key. All lists hold step ids, oldest first."""

    def __init__(self, name: str, held: int, steps: list[int], intact: list[int]) -> None:
        self.name = name
        self.held = held
        self.steps = steps
        self.intact = intact  # writes that no rollback has gone below; it may keep retracted ones
        self.has_erasure = False  # some write was erased from outside its branch
        # Only suspicious histories need these, so they are built on first use.
        self.live: list[int] | None = None
        self.by_digest: dict[str, list[int]] | None = None
        self.owned: list[int] | None = None  # branches' writes that may not have been undone

    def __copy__(self) -> "Key":
        twin = Key(self.name, self.held, self.steps.copy(), self.intact.copy())
        twin.has_erasure = self.has_erasure
        return twin


@final
@mypyc_attr(acyclic=True)
class Run:
    def __init__(self, names: dict[str, int], open: set[int], commits: list[int]) -> None:
        self.names = names
        self.open = open
        self.commits = commits  # branch ids, in commit order
        self.replayer = 0
        self.size = 0  # its branches, those whose names were taken included
        # Branches whose findings wait for the rest of the run:
        self.rivalled: set[int] | None = None  # until only ancestors are open
        self.undecided: set[int] | None = None  # until it has a winner, and nothing is open
        self.invalidated = 0  # its branches up to this one have been condemned with the whole run

    def __copy__(self) -> "Run":
        twin = Run(self.names.copy(), self.open.copy(), self.commits.copy())
        twin.replayer, twin.size, twin.invalidated = self.replayer, self.size, self.invalidated
        twin.rivalled, twin.undecided = copy(self.rivalled), copy(self.undecided)
        return twin


class Group(NamedTuple):
    """Keys that a scan may have to look at. It may list some that it no longer has to."""

    names: PrefixIndex
    changed: int


class Visit(NamedTuple):
    """A restore, an undo or a scan of a prefix."""

    branch: int
    checkpoint: int
    ended: int
    unsettled: Sequence[str]


@mypyc_attr(serializable=True)  # so that a preview can copy it
class Space:
    """Whoever changes a row that already exists adds its id to `dirty`."""

    # With more than 30 attributes and no slots, Python looks each one up by name.
    __slots__ = (
        *("name", "head", "timing", "policy", "timers", "stats", "now", "late", "impatient"),
        *("cautious", "final", "verdicts", "witness", *ROW_TYPES, "saved", "dirty", "gone"),
        *("weight", "_restored", "keys", "runs", "children", "parentless", "committed", "windows"),
        *("waiters", "filed", "logs", "log_names", "alerted", "key_names", "unsettled", "_dropped"),
        *("tagged", "step_ids", "visits", "retracted", "deed_index", "tuning"),
    )

    def __init__(
        self,
        name: str,
        head: Head,
        timing: Timing,
        timers: list[Timer],
        stats: Stats,
        policy: Policy,
        tuning: Tuning,
    ) -> None:
        self.name = name
        self.head = head
        self.timing = timing
        self.policy = policy
        self.tuning = tuning
        self.timers = timers
        self.stats = stats
        self.now = head.heard
        self.late = False  # the event being judged came out of order
        self.impatient = False  # do not wait for the ancestors of committed branches
        self.cautious = False  # a read that may prove harmless counts as damage
        self.final = False  # no event will follow
        self.verdicts: list[Verdict] = []
        # Told of each read of one key, the value that it saw, and the moment of that state.
        self.witness: Callable[[Branch, Event, Step, int], None] | None = None

        self.branches: Table[int, Branch] = {}
        self.steps: Table[int, Step] = {}
        self.findings: Table[int, Finding] = {}
        self.scans: Table[int, Finding] = {}
        self.slots: Table[int, LogPosition] = {}
        self.sent: Table[int, SentAlert] = {}
        self.calls: Table[int, Call] = {}
        self.attempts: Table[int, Attempt] = {}
        self.deed_index: Table[tuple[str | None, ...], list[int]] = {}  # `reindex` leaves it be

        self.saved = 0  # rows up to this id are in storage
        self.dirty: set[int] = set()
        self.gone: dict[str, list[int]] = {}  # by table
        self.weight = 0
        self._restored: tuple[object, set[str], tuple[str, ...]] = ((), set(), ())
        self.clear_indexes()

    def clear_indexes(self) -> None:
        self.keys: Table[str, Key] = {}
        self.runs: Table[str | None, Run] = {}
        self.children: Table[int, list[int]] = {}
        self.parentless: Table[tuple[str | None, str], list[int]] = {}
        self.committed = 0  # branches that wait for their ancestors
        # For a branch, each key that it changed, with the writes not yet undone.
        self.windows: Table[int, Table[str, list[int]]] = {}
        self.waiters: Table[int, set[int]] = {}
        self.filed: Table[tuple[object, ...], int] = {}
        self.logs: Table[str, int] = {}
        self.log_names: PrefixIndex | None = None
        self.alerted: Table[tuple[str, int, int, bool, str | None], int] = {}
        self._drop_lazy_indexes()

    def _drop_lazy_indexes(self) -> None:
        """The first scan or restore that needs one builds it. They may name what is forgotten."""
        self.key_names: PrefixIndex | None = None
        # By `groups_of`, in the order in which they last changed.
        self.unsettled: Table[int, Group] | None = None
        self._dropped = 0
        self.tagged: list[tuple[int, int]] | None = None
        self.step_ids: list[int] = []
        # The last, by op, prefix and branch; under branch 0, the last of any branch.
        self.visits: dict[tuple[str, str, int], Visit] = {}
        # By branch and key, the span of its window in which restores have retracted every write.
        self.retracted: dict[tuple[int, str], tuple[int, int]] = {}

    def compact(self) -> None:
        """After a sweep. A dict keeps the room of what was deleted from it, and a copy does not."""
        self.branches, self.steps = self.branches.copy(), self.steps.copy()
        self.keys, self.runs = self.keys.copy(), self.runs.copy()
        self.windows = self.windows.copy()
        self._drop_lazy_indexes()

    def next_moment(self) -> int:
        head = self.head
        head.moment = moment = head.moment + 1
        return moment

    def note_change(self, row_id: int) -> None:
        """For the hottest paths: a row that has never been saved will be, dirty or not."""
        if row_id <= self.saved:
            self.dirty.add(row_id)

    def remind(self, due: float, row_id: int) -> None:
        heappush(self.timers, (due, self.name, row_id))

    def delete(self, table: str, row: Row | Branch | Step) -> None:
        self.delete_all(table, [row.id])

    def delete_all(self, table: str, ids: list[int]) -> None:
        rows = getattr(self, table)
        for row_id in ids:
            del rows[row_id]
        self.dirty.difference_update(ids)
        if self.saved:
            self.gone.setdefault(table, []).extend(filter(self.saved.__ge__, ids))

    def branch(self, branch_id: int) -> Branch:
        return look_up(self.branches, branch_id) or OUTSIDER

    def original(self, key: str) -> Step:
        return self.steps[self.keys[key].steps[0]]

    def was_restored(self, name: str) -> bool:
        """Whether one of the restores in the head covers the key."""
        restores, keys, prefixes = self._restored
        if restores is not self.head.restores:
            restores = self.head.restores
            keys = {each.key for _, each in restores if each.key is not None}
            prefixes = tuple(each.prefix or "" for _, each in restores if each.key is None)
            self._restored = (restores, keys, prefixes)
        return name in keys or (bool(prefixes) and name.startswith(prefixes))

    def digest_of(self, name: str) -> str | None:
        key = look_up(self.keys, name)
        return self.steps[key.held].digest if key else None

    def has_archived(self, prefix: str) -> bool:
        return False

    def archived_by(self, seq: int) -> int:
        """A moment by which that `seq` had not been passed, among steps that are not in memory."""
        return 0

    def named(self, run: str | None, name: str | None) -> Branch | None:
        members = look_up(self.runs, run)
        branch_id = members.names.get(name) if members and name is not None else None
        return self.branches[branch_id] if branch_id else None

    def subtree(self, root: Branch, skip: int = 0) -> Iterator[Branch]:
        """The branch and its descendants, parents first. An outsider has none."""
        stack = [iter([root.id])] if root.id else []
        while stack:
            branch_id = next(stack[-1], 0)
            if not branch_id:
                stack.pop()
            elif branch_id != skip:
                yield self.branches[branch_id]
                if branch_id in self.children:
                    stack.append(iter(self.children[branch_id]))

    def has_gap(self, branch: Branch) -> bool:
        return branch.gap or any(self.branches[each].gap for each in branch.ancestors)

    def window_of(self, branch_id: int, key: str) -> list[int]:
        """The list to which the branch's writes on the key are added."""
        window = look_up(self.windows, branch_id)
        if window is None:
            window = self.windows[branch_id] = {}
        writes = look_up(window, key)
        if writes is None:
            writes = window[key] = []
        return writes

    def key_index(self) -> PrefixIndex:
        if self.key_names is None:
            self.key_names = PrefixIndex(self.keys)
        return self.key_names

    def keys_under(self, prefix: str) -> list[str]:
        return list(filter(self.keys.__contains__, self.key_index().under(prefix)))

    def groups_of(self, key: Key, value: Step) -> Iterator[int]:
        """A key goes by the writer that it holds and, after an erasure, by minus the one erased."""
        if value.branch:
            yield value.branch
        if key.has_erasure:
            recent = map(self.steps.__getitem__, reversed(key.steps[-64:]))
            yield -1 - next((step.branch for step in recent if step.erasers), 0)

    def note_unsettled(self, key: Key, value: Step) -> None:
        if self.unsettled is None:
            return
        for group in self.groups_of(key, value):
            names = self.unsettled[group].names if group in self.unsettled else PrefixIndex()
            self.drop_unsettled(group)
            self.unsettled[group] = Group(names, self.head.moment)
            names.add(key.name)

    def drop_unsettled(self, group: int) -> None:
        if self.unsettled is not None and group in self.unsettled:
            del self.unsettled[group]
            self._dropped += 1
            if self._dropped > len(self.unsettled) + 64:  # an emptied dict stays slow to walk
                self.unsettled, self._dropped = dict(self.unsettled.items()), 0

    def note_held(self, key: Key, value: Step) -> None:
        self.note_unsettled(key, value)
        if self.tagged is not None and (generation := generation_of(value)) is not None:
            insort(self.tagged, (generation, value.id))


def within(branch: Branch, root_id: int) -> bool:
    return branch.id == root_id or root_id in branch.ancestors


def is_judging(reader: Branch, writer: Branch) -> bool:
    """An ancestor may look at its candidates until they lose."""
    return writer.state != LOST and reader.id in writer.ancestors


def generation_of(value: Step) -> int | None:
    return value.event.generation if value.kind == WRITE else None


def insert(ordered: list[int], new: int) -> None:
    place = bisect_left(ordered, new)
    if ordered[place : place + 1] != [new]:
        ordered.insert(place, new)
