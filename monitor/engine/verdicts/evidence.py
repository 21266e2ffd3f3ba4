"""A rule's verdict, and its proof: the few events that raise the rule again on their own."""

from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from monitor.engine.state.overlay import Table
from monitor.engine.state.rows import LOST, OUTSIDER, WRITE, WRONG, Branch, Exhibit, Step
from monitor.engine.verdicts.catalog import Rule
from monitor.model.alert import MAX_EVIDENCE, Action
from monitor.model.event import Event

MAX_LABELS = 64
_ROOM_FOR_A_RETRY = 3


class Record(Protocol):
    """The history from which a proof takes its events."""

    name: str
    branches: Table[int, Branch]
    steps: Table[int, Step]

    def branch(self, branch_id: int) -> Branch: ...
    def original(self, key: str) -> Step: ...


class Proof:
    """A rule adds the events that matter; forks and outcomes follow from who sent them."""

    def __init__(self, space: Record) -> None:
        self._space = space
        self._exhibits: dict[int, Event] = {}
        self._sources: list[Event] = []
        self._cast: dict[int, Branch] = {}
        self._winners: set[int] = set()
        self.cause: int | None = None  # the moments of two of its events
        self.effect: int | None = None
        self.needs_stamps = False  # it shows a race, which only the stamps can
        self.verbatim = False  # keep every `before`
        self.needs_labels = False
        self.subject: str | None = None  # a first `before` with this digest is left out
        self.original: str | None = None  # if set, so is a first `before` with any other digest

    def add(self, moment: int, event: Event, branch: Branch, **changes: object) -> None:
        self._exhibits[moment] = replace(event, **changes)
        self._sources.append(event)
        self.cast(branch)

    def outlives(self, moment: int, branch: Branch) -> None:
        """The cause is this event of a loser, and the effect is the abort that missed it."""
        self.cause, self.effect = moment, self._space.branch(branch.lost_with).aborted_at or None

    def cast(self, branch: Branch) -> None:
        if branch.id:
            self._cast[branch.id] = branch

    def cast_winner(self, branch: Branch) -> None:
        """Includes the branch with its commit, even if it lost afterwards."""
        self.cast(branch)
        self._winners.add(branch.id)

    def quote(self, exhibits: Iterable[Exhibit]) -> None:
        """Adds events that were kept as evidence earlier."""
        self._exhibits.update(exhibits)

    def step(self, step: Step) -> None:
        digest = step.digest if step.kind == WRITE else step.event.digest  # it may have been learnt
        if step.event.op == "restore" and digest is not None:  # a later look showed it
            self._exhibits[step.id + 1] = self._look(step.key, digest, step.seq)
            digest, self.needs_stamps = None, True
        self.add(step.id, step.event, self._space.branch(step.branch), digest=digest)

    def value(self, value: Step) -> None:
        """Adds a loser's value, and the events which show that it is not the rightful one."""
        self.subject = value.digest
        self.step(value)
        if value.kind != WRONG:
            return
        covered = self._space.steps.get(value.covered)
        if covered and covered.kind == WRITE and covered.retracted_by == value.id:
            self.step(covered)
            if covered.event.before not in (None, value.digest, covered.digest):
                return
        self.held_before(value.key, self._space.original(value.key).digest or None)

    def held_before(self, key: str, digest: str | None) -> None:
        """States what the key held at the start, as a made-up `inspect` read."""
        self.original = digest = "an-earlier-value" if digest is None else digest
        self._exhibits[0] = self._look(key, digest, None)

    def _look(self, key: str, digest: str, seq: int | None) -> Event:
        return Event(self._space.name, "read", seq=seq, key=key, digest=digest, inspect=True)

    def labels(self, *branches: Branch) -> dict[str, str]:
        """Where two disagree, the label of the first branch's event wins."""
        ends = [e for b in branches for e in (b.first, b.commit, b.abort) if e is not None]
        first = branches[0].first
        events = sorted(
            ends + self._sources, key=lambda e: (e.run, e.branch) != (first.run, first.branch)
        )
        labels: dict[str, str] = {}
        for event in events:
            for name, text in (event.labels or {}).items():
                if len(labels) < MAX_LABELS:
                    labels.setdefault(name, text)
        return labels

    def in_judged_order(self) -> list[Event]:
        """The events that the rule added, with none of their fields trimmed."""
        return [event for moment, event in sorted(self._exhibits.items()) if moment]

    def first_moment(self) -> int:
        return min(filter(None, self._exhibits), default=0)

    def effect_event(self) -> Event | None:
        return None if self.effect is None else self._exhibits.get(self.effect)

    def exhibits(self) -> list[Exhibit]:
        space = self._space
        family = {
            each: space.branches[each]
            for branch in self._cast.values()
            for each in (branch.id, *branch.ancestors[:MAX_EVIDENCE])
        }
        exhibits = self._with_lives(family, whole=True)
        if len(exhibits) > MAX_EVIDENCE - _ROOM_FOR_A_RETRY:
            aborters = {b.lost_with: space.branch(b.lost_with) for b in self._cast.values()}
            aborters.pop(0, None)
            exhibits = self._with_lives(self._cast | aborters, whole=False)
        judged = sorted(exhibits.items())[-MAX_EVIDENCE:]
        as_judged = by_clocks(judged) and not self.needs_stamps
        return self._trimmed(judged if as_judged else _in_seq_order(judged))

    def _with_lives(self, cast: dict[int, Branch], whole: bool) -> dict[int, Event]:
        """Add forks and outcomes. Unless `whole`, the ancestors in between are left out."""
        exhibits = dict(self._exhibits)
        for branch in cast.values():
            first = branch.first
            parent = next((cast[each] for each in branch.ancestors if each in cast), None)
            name = parent.first.branch if parent else None
            if branch.second_fork:
                exhibits[branch.second_fork[0]] = replace(branch.second_fork[1], parent=name)
                name = None
            if first.op == "fork":
                exhibits[branch.id] = replace(first, parent=name)
            elif name or first not in (*self._sources, branch.commit, branch.abort):
                exhibits[branch.id] = Event(
                    first.namespace, "fork", first.run, first.branch, first.seq, parent=name
                )
            winner = branch.id in self._winners
            commit_fits = whole or winner or branch.state != LOST
            if branch.commit and commit_fits:
                exhibits[branch.committed_at] = branch.commit
            if branch.abort and (whole or not winner):
                exhibits[branch.aborted_at] = branch.abort
        return exhibits

    def _trimmed(self, exhibits: list[Exhibit]) -> list[Exhibit]:
        """Drop the fields that speak of events which were left out."""
        trimmed = []
        previous: Event | None = None
        for moment, event in exhibits:
            before = event.before
            if self.verbatim:
                fits = True
            elif previous is not None:
                fits = previous.op in ("write", "read") and before == previous.digest
            else:
                fits = before != self.subject and self.original in (None, before)
            if event.op in ("write", "undo", "restore") or moment == 0:
                previous = event
            before = before if fits else None
            labels = event.labels if self.needs_labels else None
            trimmed.append(
                (moment, replace(event, before=before, count=None, labels=labels, shift=0))
            )
        return trimmed


class Verdict(Struct):
    """What a rule has found, before it is grouped into an alert."""

    rule: Rule
    culprit: Branch
    key: str | None
    prove: Callable[[Proof], None]  # called only for the verdict that an alert shows
    victim: Branch = field(default_factory=lambda: OUTSIDER)
    detail: str = ""  # a clause for the summary
    action: Action | None = None  # where it is not the rule's usual one
    absent: bool = False  # the only harm is a missing value, which an evictable cache allows
    needs_repair: bool = False  # a retry would meet the same bad value
    about: Step | None = None  # a write that is reported only once
    interim: bool = False  # the finding stays, in case a presumed survivor loses after all
    sight: tuple[Step, int, Event] | None = None  # a value, and when and by what it was read
    source: str | None = None  # a vanished process, whose incident it belongs to

    def downgrade(self, rule: Rule, detail: str) -> None:
        """What was found is less than it seemed, so it is reported under a milder rule."""
        self.rule, self.detail, self.action, self.needs_repair = rule, detail, None, False


def showing(moment: int, event: Event, branch: Branch) -> Callable[[Proof], None]:
    """The proof of a verdict that one event shows."""

    def prove(proof: Proof) -> None:
        proof.add(moment, event, branch)
        proof.outlives(moment, branch)

    return prove


def by_clocks(exhibits: list[Exhibit]) -> bool:
    return any(event.clock is not None for _, event in exhibits)


def _in_seq_order(exhibits: list[Exhibit]) -> list[Exhibit]:
    """A file has `seq` on all of a namespace's events, or on none."""
    seqs = [event.seq for moment, event in exhibits if moment]
    if None in seqs or not seqs:
        return [(moment, replace(event, seq=None)) for moment, event in exhibits]
    lowest = min(seq or 0 for seq in seqs)
    placed = [(m, event if m else replace(event, seq=lowest)) for m, event in exhibits]
    return sorted(placed, key=lambda exhibit: exhibit[1].seq or 0)
