"""The rows that nearly every event touches, as plain classes, whose fields mypyc makes C fields.

Each is stored as the array that `fields` gives, and is read back by passing that to the class.
"""

from typing import Final, final

from mypy_extensions import mypyc_attr

from monitor.engine.state.lineage import Ancestors
from monitor.model.event import Event

NO_EVENT: Final = Event("", "read")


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
        state: int = 0,  # OPEN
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
        second_fork: tuple[int, Event]
        | None = None,  # one that named its parent after it had started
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

    def __copy__(self) -> "Branch":
        return Branch(*self.fields())  # type: ignore[arg-type]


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
        # The value that it covered. On a ROLLBACK, the retraction that it reversed. On an ORIGINAL,
        # minus the number of the segment that holds the key's past.
        under: int = 0,
        retracted_by: int = 0,  # the rollback of its own branch or an ancestor that took it out
        undone: bool = False,  # an undo has covered it; a restore alone compensates nothing
        erased: bool = False,
        erasers: tuple[int, ...] = (),
        revived_by: int = 0,
        reported: bool = False,
        missed: int = 0,  # on an ORIGINAL: before this moment, the key's history has a hole
        looked: int = 0,  # when a look last bore out that the key held this after a blind rollback
        merged: bool = False,  # the rest of its branch's write, after another's part was undone
        raced: bool = False,  # a restore in unproven order; its `missed` is the key's earlier one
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
        self.under = under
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
        return (
            self.id, self.key, self.branch, self.seq, self.time, self.kind, self.holds, self.age,
            self.digest, self.event, self.under, self.retracted_by, self.undone, self.erased,
            self.erasers, self.revived_by, self.reported, self.missed, self.looked, self.merged,
            self.raced,
        )  # fmt: skip

    def __copy__(self) -> "Step":
        return Step(*self.fields())  # type: ignore[arg-type]
