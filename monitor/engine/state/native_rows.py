"""The rows that nearly every event touches, as plain classes, whose fields mypyc makes C fields.

Each is stored as the array that `fields` gives, and is read back by `from_fields`. None is a
dataclass, which msgspec would store as a map and mypyc would construct slowly.
"""

from typing import Any, Final, NamedTuple, final

from mypy_extensions import mypyc_attr

from monitor.engine.state.lineage import Ancestors
from monitor.model.event import Event

# A branch is COMMITTED from its own commit until all its ancestors have committed too.
OPEN: Final = 0
COMMITTED: Final = 1
SURVIVED: Final = 2
LOST: Final = 3

# Kinds of step. All but ROLLBACK are values that a key can hold.
WRITE: Final = 0
ORIGINAL: Final = 1  # what the key held before the first write that is remembered
ADOPTED: Final = 2  # an unreported write, shown by a `before`
SEEN: Final = 3  # an unreported write, shown only by a read
WRONG: Final = 4  # left by an undo, though the key never held it
ROLLBACK: Final = 5

ORIGINAL_AGE: Final = 0
WRONG_AGE: Final = 1
UNPLACED: Final = -1
UNTIL_FURTHER_NOTICE: Final = 2**62  # in place of a moment
NO_EVENT: Final = Event("", "read")

Exhibit = tuple[int, Event]
"""An event and the moment at which it was judged."""


@final
@mypyc_attr(acyclic=True)
class Branch:
    """One line of work in a run, from its fork to its outcome."""

    def __init__(
        self,
        id: int,
        first: Event,  # its fork, or the event that implied one
        birth: int,  # tells apart branches of one name, the same way on every run
        heard: float,
        checkpoint: int,  # UNPLACED while a late fork's moment has not been looked up
        ancestors: Ancestors = (),
        sent: int = 0,
        state: int = OPEN,
        wrote: bool = False,
        top_write: int = 0,  # its write with the highest generation
        commit: Event | None = None,
        committed_at: int = 0,
        abort: Event | None = None,
        aborted_at: int = 0,
        lost_with: int = 0,  # the branch whose abort made it lose
        gap: bool = False,
        fork_missed: bool = False,  # its fork may be in a hole, so its ancestors are unknown
        silent: bool = False,
        renamed: bool = False,  # a later branch has taken its name
        drifted: bool = False,
        replayed_at: int = 0,
        condemned_by: int = 0,  # the alert that ordered it invalidated
        second_fork: Exhibit | None = None,  # one that named its parent after it had started
        eldest: int = 0,  # a descendant that started before it did
        relayed: int = 0,  # the second in which its ancestors last heard of it
        mixed: bool = False,  # a branch of another run with its name was open at the same time
        namesakes: int = 0,  # how many of those have yet to end
    ) -> None:
        self.id = id
        self.first = first
        self.birth = birth
        self.heard = heard
        self.checkpoint = checkpoint
        self.ancestors = ancestors
        self.sent = sent
        self.state = state
        self.wrote = wrote
        self.top_write = top_write
        self.commit = commit
        self.committed_at = committed_at
        self.abort = abort
        self.aborted_at = aborted_at
        self.lost_with = lost_with
        self.gap = gap
        self.fork_missed = fork_missed
        self.silent = silent
        self.renamed = renamed
        self.drifted = drifted
        self.replayed_at = replayed_at
        self.condemned_by = condemned_by
        self.second_fork = second_fork
        self.eldest = eldest
        self.relayed = relayed
        self.mixed = mixed
        self.namesakes = namesakes

    def fields(self) -> tuple[object, ...]:
        return (
            self.id, self.first, self.birth, self.heard, self.checkpoint, self.ancestors, self.sent,
            self.state, self.wrote, self.top_write, self.commit, self.committed_at, self.abort,
            self.aborted_at, self.lost_with, self.gap, self.fork_missed, self.silent, self.renamed,
            self.drifted, self.replayed_at, self.condemned_by, self.second_fork, self.eldest,
            self.relayed, self.mixed, self.namesakes,
        )  # fmt: skip

    @staticmethod
    def from_fields(values: tuple[Any, ...]) -> "Branch":
        return Branch(*values)

    def __copy__(self) -> "Branch":
        return Branch.from_fields(self.fields())


@final
@mypyc_attr(acyclic=True)
class Step:
    """One change to what a key holds."""

    def __init__(
        self,
        id: int,
        key: str,
        branch: int,
        seq: int | None,
        time: float,
        kind: int,
        holds: int,  # the value that the key holds afterwards: its own id, unless it is a ROLLBACK
        age: int,  # orders values; the id, but for ORIGINAL and WRONG
        digest: str | None = None,
        event: Event = NO_EVENT,
        covered: int = 0,  # the value that the key held before this one
        retracted_by: int = 0,  # the rollback of its own branch or an ancestor that took it out
        undone: bool = False,  # an undo has covered it; a restore alone compensates nothing
        erased: bool = False,
        erasers: tuple[int, ...] = (),
        revived_by: int = 0,
        reported: bool = False,
        missed: int = 0,  # as of this step, the key's history has a hole before this moment
        looked: int = 0,  # when a look last bore out that the key held this after a blind rollback
        merged: bool = False,  # the rest of its branch's write, after another's part was undone
        raced: bool = False,  # a restore whose order is unproven
    ) -> None:
        self.id = id
        self.key = key
        self.branch = branch
        self.seq = seq
        self.time = time
        self.kind = kind
        self.holds = holds
        self.age = age
        self.digest = digest
        self.event = event
        self.covered = covered
        self.reverses = 0  # on a ROLLBACK: the earlier one whose write it has put back
        self.segment = 0  # on an ORIGINAL: the segment that holds the key's past
        self.retracted_by = retracted_by
        self.undone = undone
        self.erased = erased
        self.erasers = erasers
        self.revived_by = revived_by
        self.reported = reported
        self.missed = missed
        self.looked = looked
        self.merged = merged
        self.raced = raced

    def fields(self) -> tuple[object, ...]:
        """Most steps end in a long run of defaults, which is left out."""
        link = self.covered + self.reverses - self.segment  # no step has more than one of them
        if (
            self.erased or self.erasers or self.revived_by or self.reported or self.missed
            or self.looked or self.merged or self.raced
        ):  # fmt: skip
            return (
                self.id, self.key, self.branch, self.seq, self.time, self.kind, self.holds,
                self.age, self.digest, self.event, link, self.retracted_by, self.undone,
                self.erased, self.erasers, self.revived_by, self.reported, self.missed,
                self.looked, self.merged, self.raced,
            )  # fmt: skip
        if self.event is not NO_EVENT or link or self.retracted_by or self.undone:
            return (
                self.id, self.key, self.branch, self.seq, self.time, self.kind, self.holds,
                self.age, self.digest, self.event, link, self.retracted_by, self.undone,
            )  # fmt: skip
        return (
            self.id, self.key, self.branch, self.seq, self.time, self.kind, self.holds, self.age,
            self.digest,
        )  # fmt: skip

    @staticmethod
    def from_fields(values: tuple[Any, ...]) -> "Step":
        step = Step(*values)
        if step.kind == ORIGINAL:
            step.segment, step.covered = -step.covered, 0
        elif step.kind == ROLLBACK:
            step.reverses, step.covered = step.covered, 0
        return step

    def __copy__(self) -> "Step":
        return Step.from_fields(self.fields())


OUTSIDER: Final = Branch(0, NO_EVENT, 0, 0.0, 0, state=SURVIVED)


class Hole(NamedTuple):
    """A part of a namespace's history that the engine lacks. `holes.py` has the causes."""

    moment: int = 0  # it lies before this moment
    until: float = 0.0  # it matters until this time
    seq: int | None = None  # the highest in it, where that is known
    generation: int | None = None  # the same


NO_HOLE: Final = Hole()


@final
class Head:
    """What belongs to the namespace as a whole."""

    def __init__(
        self,
        heard: float,
        moment: int = WRONG_AGE,
        events: int = 0,
        sweep_due: float = 0.0,
        text_size: int = 0,  # a running estimate for one event, for the memory budget
        blind_seq: int | None = None,  # the latest event that a late write could have changed
        dropped: Hole = NO_HOLE,
        missed: Hole = NO_HOLE,
        evicted: tuple[Hole, ...] = (),  # one for each time at which tombstones expire
        high_water: int | None = None,  # the generation high-water mark
        high_water_proof: tuple[Exhibit, ...] = (),  # outlives the rows that it was cut from
        high_water_branch: int = 0,
        regressed: bool = False,
        miscounted_at: int = 0,  # when a branch last turned out to have lost events
        restores: tuple[Exhibit, ...] = (),  # the latest of each scope, oldest first
        unheard: int = 0,  # up to this moment, events were judged without those of a live source
        unheard_source: str | None = None,  # that source, if it has vanished
        unvouched_until: float = 0.0,  # till then, a source with no heartbeats may be behind
        foretold: tuple[str, ...] = (),  # the ids of alerts that went out before their events' turn
        unwritten: tuple[Exhibit, ...] = (),  # the latest reads of values that nobody wrote
        strained_until: float = 0.0,  # till then, values that fit badly are no sign of a stranger
    ) -> None:
        self.heard = heard
        self.moment = moment
        self.events = events
        self.sweep_due = sweep_due
        self.text_size = text_size
        self.blind_seq = blind_seq
        self.dropped = dropped
        self.missed = missed
        self.evicted = evicted
        self.high_water = high_water
        self.high_water_proof = high_water_proof
        self.high_water_branch = high_water_branch
        self.regressed = regressed
        self.miscounted_at = miscounted_at
        self.restores = restores
        self.unheard = unheard
        self.unheard_source = unheard_source
        self.unvouched_until = unvouched_until
        self.foretold = foretold
        self.unwritten = unwritten
        self.strained_until = strained_until

    def fields(self) -> tuple[object, ...]:
        return (
            self.heard, self.moment, self.events, self.sweep_due, self.text_size, self.blind_seq,
            self.dropped, self.missed, self.evicted, self.high_water, self.high_water_proof,
            self.high_water_branch, self.regressed, self.miscounted_at, self.restores, self.unheard,
            self.unheard_source, self.unvouched_until, self.foretold, self.unwritten,
            self.strained_until,
        )  # fmt: skip

    @staticmethod
    def from_fields(values: tuple[Any, ...]) -> "Head":
        head = Head(*values)
        head.dropped, head.missed = Hole(*head.dropped), Hole(*head.missed)
        head.evicted = tuple([Hole(*each) for each in head.evicted])
        return head

    def __copy__(self) -> "Head":
        return Head(*self.fields())  # type: ignore[arg-type]
