"""What a trace finds: a forest, whose roots are what the rollback itself damaged."""

from typing import Literal

from msgspec import Struct

from monitor.model.alert import BranchName

ACCEPTED_BY = "accepted_by"  # the label of an outsider's write that accepts a leftover
# The labels of an outsider's look that says who has thrown away which branch's result.
DISCARDED_BY, DISCARDED_RUN, DISCARDED_BRANCH = "discarded_by", "discarded_run", "discarded_branch"

KeyHarm = Literal[
    "leftover", "erased", "derived", "earlier", "repeated", "maybe_repeated", "maybe_left"
]
"""An `earlier` write came before its branch was harmed. It is right, but running the branch again
would apply it twice. A `repeated` one is an effect that another attempt had already made. The last
two are effects of unverified alerts, which only the receiver can confirm."""

BranchHarm = Literal["read", "forked", "returned", "invalidated"]
"""`returned` is a parent that went on after a harmed child had committed into it."""


class HarmedKey(Struct, kw_only=True):
    """One bad value of a key, which can have had several; or one irreversible effect."""

    namespace: str
    key: str
    hops: int  # 0 if the rollback damaged it; else those of the branch that wrote it
    how: KeyHarm
    run: str  # of the branch that wrote or erased it
    branch: str
    via: int | None = None  # the place in `Trace.branches` of the branch that harmed it
    digest: str | None = None
    is_effect: bool = False  # only a compensation takes it back
    unconfirmed: bool = False  # the effect was sent, and no event says what came of it
    held: bool = False  # it is what a reader of the key gets now
    put_back: str | None = None  # the digest of the key's last good value, if that is known
    take_out: tuple[BranchName, ...] = ()  # whose `earlier` changes are part of that value
    done_twice: bool = False  # an `earlier` write, whose branch was retried before the repair
    changed_outside: bool = False  # an outsider has added to it since, perhaps as the repair
    repaired: bool = False
    repaired_by: str = ""
    read_outside: bool = False  # by an outsider, whom nobody can follow

    @property
    def is_in_doubt(self) -> bool:
        return self.how in ("maybe_repeated", "maybe_left")

    @property
    def acceptable(self) -> bool:
        return self.how == "leftover" and self.held and not self.repaired


class HarmedBranch(Struct, kw_only=True):
    run: str
    branch: str
    namespace: str  # where the harm reached it
    hops: int  # 1 if it read what the rollback damaged
    how: BranchHarm
    via: int | None = None  # in `Trace.keys` if it read; otherwise in `Trace.branches`
    within: int | None = None  # an ancestor in `Trace.branches`, whose retry runs this one too
    turn: int = 0  # a branch is run again after those whose writes it read
    condemned: bool = False  # an alert has ordered it discarded, so a retry would raise another
    undecided: bool = False  # it has not ended
    irreversible: bool = False  # it did something, not compensated since, that a retry would repeat
    repaired: bool = False
    repaired_by: str = ""


Harmed = HarmedKey | HarmedBranch


class Trace(Struct, kw_only=True):
    """Both lists are in the order in which the search came to their items, the nearest first.

    They keep what has been repaired.
    """

    incident: str
    alert_ids: frozenset[str] = frozenset()  # the alerts that it started from
    branches: list[HarmedBranch] = []
    keys: list[HarmedKey] = []
    missing: list[str] = []  # each reason why there may be more, as a sentence
    is_cut: bool = False  # one of those reasons is a limit
    has_undeclared_effect: bool = False  # another is a call that may be irreversible
    events: int = 0
    looked_from: float | None = None  # log time; a recording has none
    looked_until: float | None = None

    @property
    def complete(self) -> bool:
        return not self.missing

    def cut(self, limit: str) -> None:
        self.is_cut = True
        self.missing.append(f"It stopped at its limit of {limit}.")

    def source(self, item: Harmed) -> Harmed | None:
        if item.via is None:
            return None
        return self.keys[item.via] if item.how == "read" else self.branches[item.via]

    def path(self, item: Harmed, limit: int | None = None) -> list[Harmed]:
        """From its root to the item itself; with `limit`, only so many of the last."""
        path = [item]
        while len(path) != limit and (source := self.source(path[-1])) is not None:
            path.append(source)
        return path[::-1]
