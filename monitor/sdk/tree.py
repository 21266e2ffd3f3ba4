"""What a process knows of its runs, their branches, and the stores that those have touched."""

import os
import threading
import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from secrets import token_hex
from typing import Any, Literal, NamedTuple
from weakref import WeakSet

from msgspec import Struct

from monitor.model.alert import Alert, BranchName
from monitor.model.event import Op
from monitor.sdk.claims import Claims, UndoScope
from monitor.sdk.errors import Objection

State = Literal["open", "committed", "survived", "lost"]
Outcome = Literal["commit", "abort"]
# Rejected work was turned down, so its abort declares that nobody wants its effects. Interrupted
# work failed where it could have been resumed, so its effects are in doubt though it commits.
EffectsFate = Literal["rejected", "interrupted"]
Report = tuple["BranchState", Op, dict[str, Any]]  # an event that is not numbered yet

EFFECTS = "effects"  # the usual namespace of effects

next_number = count().__next__  # orders the branches of a process, and moments between them


@dataclass(eq=False)
class Channel:
    """What this process knows of one namespace."""

    name: str
    last_seq: int = 0
    sees_all: bool = False  # every act on it passes through this process, in its true order
    # The local engine judges an open branch's reads and writes with the next event of another kind.
    defers_acts: bool = False
    shared_store: "Participant | None" = None  # it makes all of the events itself
    # Adds to each event's fields, under the lock. With a `seq`, the store gives the order.
    stamp: "Callable[[BranchState | None, Op, dict[str, Any]], None] | None" = None
    open: "WeakSet[BranchState]" = field(default_factory=WeakSet)
    on_fork: "Callable[[BranchState], None] | None" = None  # takes the branch's checkpoint
    # It may keep an event from the local engine for now, and returns the events that are due.
    hold: "Callable[[Any, BranchState | None], Sequence[tuple[Any, Any]]] | None" = None


class Step(Struct, frozen=True):
    """One act of a rollback: the events that it should end in, and how to do and report it."""

    place: int  # of the write that it takes out; the highest goes first
    channel: Channel
    events: list[Report]
    apply: Callable[[], object]
    blunt: bool = False  # it may overwrite another branch's write

    @property
    def key(self) -> str | None:
        return self.events[0][2].get("key") if self.events else None


class Standing(NamedTuple):
    """What stands in the way of a commit."""

    objection: Objection
    awaited: "Sequence[BranchState]"  # the undecided writers whose loss would be grounds to refuse


class Participant:
    """What the core asks of a store that a branch is enlisted in: see CONTRIBUTING.md.

    `steps` and `release` run under the core's lock. The others may block.
    """

    channel: Channel
    can_be_held = False  # whether its callers wait at `Holds.admit`
    is_shared = False  # whether it has a say in outcomes, through the hooks at the end
    can_fail_to_commit = False  # these three follow from the hooks that a subclass has
    rolls_back_itself = False
    has_own_lock = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        inherited = Participant.prepare, Participant.commit
        cls.can_fail_to_commit = (cls.prepare, cls.commit) != inherited
        cls.rolls_back_itself = cls.rollback is not Participant.rollback
        cls.has_own_lock = cls.exclusive is not Participant.exclusive

    def prepare(self, branches: Sequence["BranchState"]) -> None:
        """The guard has passed their commit, and no store has committed. Raising stops it."""

    def commit(self, branches: Sequence["BranchState"]) -> None:
        """Make their writes last. Raising keeps them open, and no commit is reported."""

    def rollback(self, losers: Sequence["BranchState"]) -> None:
        """Take out all of their writes. Only a rollback calls it, and never an abort."""

    def exclusive(self) -> AbstractContextManager[object]:
        """Entered around a whole rollback."""
        return nullcontext()

    def leave(self, branch: "BranchState") -> None:
        """The end of a `with branch:`."""

    def catch_up(self, branch: "BranchState") -> None:
        """Report what the branch changed without telling, before its fate is decided."""

    def steps(self, losers: Collection["BranchState"]) -> Iterable[Step]:
        """Plan the undo of their writes, and change nothing."""
        return ()

    def release(self, branch: "BranchState") -> None:
        """The branch's fate is final, so the store can drop what it kept for an undo."""

    def against_commit(
        self, branches: Sequence["BranchState"], losers: Collection["BranchState"]
    ) -> list[Alert]:
        """Why they could not commit once `losers` were rolled back. Changes nothing."""
        return []

    def against_rollback(self, losers: Collection["BranchState"]) -> list[Alert]:
        return []

    def conclude(
        self, branches: Sequence["BranchState"], op: Outcome, checked: bool, waiting: bool = False
    ) -> None:
        """Record the outcome, before anyone hears of it. Raising keeps the branches open.

        `waiting` says that the core will call again if the refusal is pending.
        """

    def pack(self, branch: "BranchState") -> str:
        """What the store in the adopting process must be told, at a hand-over."""
        return ""

    def unpack(self, branch: "BranchState", text: str) -> None:
        """The branch has been adopted."""


class RunState:
    def __init__(self, name: str, labels: dict[str, str] | None) -> None:
        self.name = name
        self.run_id = os.urandom(6).hex()  # tells it from other runs of its name
        self.may_have_namesakes = True
        self.labels = labels
        self.undecided: dict[str, BranchState] = {}
        self.advanced: dict[Channel, None] = {}  # where a branch took a slot in a shared log
        self._winner: BranchState | tuple[str, dict[Channel, int]] | None = None
        self.condemned: Alert | None = None
        self._numbers = count(1)

    @property
    def winner(self) -> "BranchState | None":
        """The last to commit, or a substitute for it that has been to the same namespaces."""
        if not isinstance(self._winner, tuple):
            return self._winner
        substitute = BranchState(self, self._winner[0])
        substitute.state, substitute.counts = "survived", self._winner[1]
        return substitute

    def note_winner(self, branch: "BranchState") -> None:
        # A cycle between the two would leave every finished run to the garbage collector.
        self._winner = branch if branch.parent else (branch.name, branch.counts)

    def free_name(self, stem: str) -> str:
        # Events know a branch only by name, so two runs of one name must not make up the same.
        tail = f"-{token_hex(3)}" if self.may_have_namesakes else ""
        while (name := f"{stem}-{next(self._numbers)}{tail}") in self.undecided:
            pass
        return name


class BranchState:
    is_discovered = False  # an integration inferred it, and the application did not declare it
    effects_fate: EffectsFate | None = None  # set if its effects do not share its own fate
    undo_scope: UndoScope | None = None  # set for the time of an automatic undo
    undo_answers: dict[tuple[str, str], bool] | None = None  # what `may_undo` has said
    standing: Callable[[], Standing] | None = None  # set while it waits to commit
    checkpoints: frozenset[Channel] = frozenset()  # where its fork took a real checkpoint
    named_work_in: tuple[Channel, ...] = ()  # the namespaces that have heard of its `work`
    is_cleared = False  # it has passed the guard in a group, whose members rely on its commit
    # Reasons to refuse its commit that the engine has evicted. Each holds if its writer loses.
    remembered: "tuple[tuple[Alert, BranchState | None], ...]" = ()

    def __init__(
        self,
        run: RunState,
        name: str,
        parent: "BranchState | None" = None,
        retry_of: str | None = None,
        labels: dict[str, str] | None = None,
    ) -> None:
        self.run = run
        self.name = name
        self.parent = parent
        self.labels = labels
        self.retry_of = retry_of
        self.state: State = "lost" if parent and parent.state == "lost" else "open"
        self.id = BranchName(run.name, name)
        self.run_id: str = parent.run_id if parent else run.run_id
        self.born = time.time()
        self.number = next_number()
        self.thread = threading.get_ident()
        self.claims: Claims | None = parent.claims if parent else None  # where undo is automatic
        self.parent_name = parent.name if parent else None  # the parent may be another process's
        self.children: dict[BranchState, None] = {}  # the undecided ones
        self.counts: dict[Channel, int] = {}  # how many events it has sent to each
        self.aborted_at: dict[Channel, float] = {}  # when each last heard that it lost
        self.notes: dict[Participant, dict[Any, Any]] = {}  # each enlisted store keeps its own
        self.suspect_writes: list[tuple[Any, str]] = []  # kept for `PartialView`
        self.is_irreversible = False  # it or a descendant did what cannot be undone, anywhere
        self._effects = 0
        self.is_resting = False  # finished, and open only so that it can be rewound
        self.condemned: Alert | None = None
        self.dropped_at_birth = 0

    @property
    def is_open(self) -> bool:
        return self.state == "open"

    @property
    def lost(self) -> bool:
        return self.state == "lost"

    @property
    def decided(self) -> bool:
        return self.state == "lost" or self.state == "survived"

    def lineage(self) -> Iterator["BranchState"]:
        """Itself, then its ancestors."""
        branch: BranchState | None = self
        while branch is not None:
            yield branch
            branch = branch.parent

    def work(self) -> str | None:
        """A name for its piece of work that is the same in every process, if it has one."""
        return None

    def count_effect(self, change: int) -> None:
        """A call that failed, or was compensated, no longer stands in the way of a retry."""
        for member in self.lineage():
            member._effects += change
            member.is_irreversible = member._effects > 0

    def may_undo(
        self, namespace: str, key: str, is_claim: bool = False, was_read: bool = False
    ) -> bool:
        """An automatic undo keeps claims and muted keys. A rollback that was asked for keeps none.

        The arguments say what the store knows, which adds to what the branch's events have shown.
        """
        if self.undo_scope is None:
            return True
        place = namespace, key
        if self.claims is not None:
            is_claim = is_claim or place in self.claims.made
            was_read = was_read or place in self.claims.relied_on
        if self.undo_answers is None:
            self.undo_answers = {}
        self.undo_answers[place] = self.undo_scope.covers(namespace, key, is_claim, was_read)
        return self.undo_answers[place]

    def has_kept_a_merge(self) -> bool:
        """Whether its automatic undo has kept a claim inside a value, which a retry may redo."""
        return any(
            not goes and each.claims is not None and each.claims.is_inside_a_value(place)
            for each in self.subtree()
            for place, goes in (each.undo_answers or {}).items()
        )

    def subtree(self) -> list["BranchState"]:
        """Its undecided descendants and itself, each before its parent."""
        found = [self]
        for branch in found:
            found.extend(branch.children)
        return found[::-1]

    def fork_fields(self) -> dict[str, Any]:
        return {
            "parent": self.parent_name,
            "retry_of": self.retry_of,
            "labels": self.labels,
            "run_id": self.run_id,
            "discovered": self.is_discovered,
        }

    def outcome(
        self, channel: Channel, op: Op, count: int, fields: dict[str, Any]
    ) -> tuple[Op, dict[str, Any]]:
        """The event that tells a namespace of its commit or abort, after `count` other events."""
        fate = self.effects_fate if channel.name == EFFECTS else None
        if op == "commit" and fate == "interrupted":
            return "abort", {"count": count, "discovered": True}
        fields = {**fields, "count": count, "discovered": self.is_discovered and fate != "rejected"}
        if op == "commit":
            # Every namespace is told, or one of them would call it safe to run the branch again.
            fields["irreversible"] = self.is_irreversible
        return op, fields

    def introduction(self, channel: Channel, drafted: Container[object] = ()) -> list[Report]:
        """What a namespace must hear before its first event: its ancestry, and their outcomes.

        `drafted` holds the pairs of a channel and a branch that count as introduced already.
        """
        events: list[Report] = []
        each: BranchState | None = self
        while each is not None:
            if channel not in each.counts and (channel, each) not in drafted:
                events.append((each, "fork", each.fork_fields()))
            each = each.parent
        events.reverse()  # a parent forks before its child, and ends after it
        for each, _, _ in events[::-1]:
            if each.state != "open":
                events.append((each, "abort" if each.lost else "commit", {}))
        return events


def subtrees(branches: Iterable[BranchState]) -> list[BranchState]:
    """Each branch once, and after its descendants."""
    found: dict[BranchState, None] = {}
    for branch in branches:
        if branch.children:
            found.update(dict.fromkeys(branch.subtree()))
        found[branch] = None
    return list(found)


def named(branches: Iterable[BranchState]) -> str:
    return ", ".join(repr(branch.name) for branch in branches)
