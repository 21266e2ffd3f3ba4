"""Finds the steps of an alert's evidence that matter, and says what each one means.

The engine has given the verdict already. This only points at it, so when a step is not in the
evidence, its note and arrow are left out.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from monitor.engine.alert import Alert
from monitor.web.lanes import Step

_ROLLBACKS = ("undo", "restore")
_OUTCOMES = ("commit", "abort")


class Plot(NamedTuple):
    """An arrow runs from `cause` to `effect`, and reads as: cause, `verb`, effect."""

    cause: Step | None
    cause_note: str
    verb: str = ""
    effect: Step | None = None
    effect_note: str = ""


class _Scene:
    def __init__(self, alert: Alert, steps: list[Step]) -> None:
        self.steps = steps
        self.key = alert.keys[0] if alert.keys else None
        self.culprit = self._of(alert.culprit_run, alert.culprit)
        self.victim = self._of(alert.victim_run, alert.victim)

    def _of(self, run: str | None, branch: str | None) -> list[Step]:
        return [s for s in self.steps if (s.event.run, s.event.branch) == (run, branch)]

    def touching(self, steps: Iterable[Step], *ops: str) -> list[Step]:
        """Those with one of `ops` whose scope has the alert's key in it."""
        return [step for step in _doing(steps, *ops) if self._covers(step)]

    def _covers(self, step: Step) -> bool:
        if self.key is None:
            return True
        if step.event.key is not None:
            return step.event.key == self.key
        return self.key.startswith(step.event.prefix or "")

    def lost_write(self) -> Step | None:
        writes = self.touching(self.culprit, "write", "advance")
        return _last([step for step in writes if step.lane.fate == "lost"] or writes)


def harms_an_outsider(alert: Alert) -> bool:
    """A null victim is an outsider under the rules that have a victim, and otherwise nobody."""
    has_victim = alert.action == "reexecute" or alert.rule == "orphaned_effect"
    return has_victim and alert.victim is None


def find_plot(alert: Alert, steps: list[Step]) -> Plot:
    finder = _FINDERS.get(alert.rule)
    return finder(_Scene(alert, steps)) if finder else Plot(None, "")


def _doing(steps: Iterable[Step], *ops: str) -> list[Step]:
    return [step for step in steps if step.event.op in ops]


def _before(steps: Iterable[Step], limit: Step | None) -> list[Step]:
    return [step for step in steps if limit is None or step.index < limit.index]


def _after(steps: Iterable[Step], limit: Step | None) -> list[Step]:
    return [step for step in steps if limit is None or step.index > limit.index]


def _first(steps: list[Step]) -> Step | None:
    return steps[0] if steps else None


def _last(steps: list[Step]) -> Step | None:
    return steps[-1] if steps else None


def _downfall(step: Step | None) -> Step | None:
    return step.lane.downfall if step else None


def _bad_read(cause_note: str, verb: str, effect_note: str) -> Callable[[_Scene], Plot]:
    def find(scene: _Scene) -> Plot:
        changes = scene.touching(scene.culprit, "write", "undo")
        reads = [step for step in scene.touching(scene.victim, "read") if not step.event.inspect]
        pairs = [(change, read) for read in reads for change in _before(changes, read)]
        if not pairs:
            return Plot(_last(changes), cause_note, verb, _last(reads), effect_note)
        change, read = max(pairs, key=lambda pair: _likelihood(*pair))
        return Plot(change, cause_note, verb, read, effect_note)

    return find


def _likelihood(change: Step, read: Step) -> tuple[bool, bool, bool, int, int]:
    """A digest is proof of what a read saw. Without one, it saw the latest write."""
    seen, left = read.event.digest, change.event.digest
    return (
        seen is not None and seen == left,
        seen is None or left is None,
        change.event.op == "write",
        change.index,
        read.index,
    )


def _orphaned(scene: _Scene) -> Plot:
    writes = scene.touching(scene.victim, "write")
    erasers = scene.touching(scene.culprit, *_ROLLBACKS)
    write = _last(_before(writes, _last(erasers)))
    eraser = _first(_after(erasers, write))
    return Plot(eraser, "Goes back too far", "erases", write, "This write is gone")


def _regression(scene: _Scene) -> Plot:
    tagged = [s for s in _doing(scene.steps, "write", "commit") if s.event.generation is not None]
    kept = [step for step in _doing(tagged, "write") if step.lane.fate != "lost"]
    for step in tagged:
        mark = max(_before(kept, step), key=lambda s: s.event.generation or 0, default=None)
        fell = mark and (step.event.generation or 0) < (mark.event.generation or 0)
        if fell and step in scene.culprit:
            return Plot(step, "The counter went back", "is below", mark, "The high-water mark")
    return Plot(None, "")


def _retry(scene: _Scene) -> Plot:
    fork = _last([step for step in scene.culprit if step.event.retry_of])
    retried = [s for s in scene.steps if fork and s.event.branch == fork.event.retry_of]
    violation = _last(_doing(retried, *_ROLLBACKS) or _doing(retried, "write") or retried)
    return Plot(fork, "Runs on corrupt state", "retries", violation, "Had to be invalidated")


def _key_drift(scene: _Scene) -> Plot:
    write = scene.lost_write()
    filed_under = write and write.event.journal_key
    undos = _doing(_after(scene.steps, write), "undo")
    undo = _first([step for step in undos if filed_under and step.event.key == filed_under])
    if undo:
        return Plot(undo, "Undoes the wrong key", "misses", write, "Still in the store")
    note = "Filed under the wrong key, so it is still in the store"
    return Plot(write, note, "outlives", _downfall(write), "The rollback misses it")


def _brought_back(op: str, cause_note: str) -> Callable[[_Scene], Plot]:
    def find(scene: _Scene) -> Plot:
        write = scene.lost_write()
        later = scene.touching(_after(scene.steps, write), op)
        others = [step for step in later if step not in scene.culprit]
        same = [step for step in others if write and step.event.digest == write.event.digest]
        note = "Rolled back, yet in the store again"
        return Plot(_last(same or others), cause_note, "revives", write, note)

    return find


def _incomplete(scene: _Scene) -> Plot:
    write = scene.lost_write()
    undo = _last(scene.touching(_after(scene.culprit, write), "undo"))
    if undo and (write is None or undo.event.digest not in (None, write.event.digest)):
        return Plot(undo, "Leaves a wrong value", "botches", write, "Not properly undone")
    return Plot(write, "Still in the store", "outlives", _downfall(write), "Only looks clean")


def _zombie(scene: _Scene) -> Plot:
    write = scene.lost_write()
    return Plot(write, "Nothing will undo this", "follows", _downfall(write), "Meant to be the end")


def _irreversible(scene: _Scene) -> Plot:
    write = _last([s for s in scene.touching(scene.culprit, "write") if s.event.irreversible])
    return Plot(write, "Cannot be undone", "outlives", _downfall(write), "Nothing compensates it")


def _truncation(scene: _Scene) -> Plot:
    advances = scene.touching(scene.steps, "advance")
    for step in scene.touching(scene.culprit, "advance", "undo"):
        taken = _last(_before(advances, step))
        if taken is None:
            continue
        position, held = step.event.position, taken.event.position or 0
        if position is None or position < held or (position == held and step.lane != taken.lane):
            return Plot(step, "Cuts the log back", "rewinds", taken, "This slot was taken")
    return Plot(_last(scene.touching(scene.culprit, "advance", "undo")), "Cuts the log back")


def _divergence(scene: _Scene) -> Plot:
    replays = _doing(scene.culprit, "replay")
    replay = _last([step for step in replays if step.event.digest != step.event.expected])
    failed = replay is not None and replay.event.digest is None
    return Plot(replay, "The replay failed" if failed else "Ends in another state")


def _barrier(scene: _Scene) -> Plot:
    advance = _first(scene.touching(scene.culprit, "advance"))
    return Plot(
        advance, "The slot stays taken", "outlives", _downfall(advance), "No replay follows"
    )


def _unreported(scene: _Scene) -> Plot:
    looks = scene.touching(scene.victim, "read", "write")
    noticed = _last([s for s in looks if s.event.op == "read" or s.event.before is not None])
    known = _last(_before(scene.touching(scene.steps, "write", "undo"), noticed))
    note = "Finds a value that nobody reported"
    return Plot(noticed, note, "is not", known, "The last reported value")


def _gap(scene: _Scene) -> Plot:
    return Plot(_last(scene.culprit), "The record up to here is incomplete")


def _conflict(scene: _Scene) -> Plot:
    second = _last([s for s in _doing(scene.culprit, *_OUTCOMES) if s is not s.lane.outcome])
    first = second and (second.lane.downfall or second.lane.outcome)
    return Plot(second, "A second outcome", "defies", first, "This one stands")


def _abandoned(scene: _Scene) -> Plot:
    return Plot(scene.lost_write() or _last(scene.culprit), "No commit or rollback follows")


def _unstable_key(scene: _Scene) -> Plot:
    return Plot(scene.lost_write(), "Its undo record is under another key")


_FINDERS: dict[str, Callable[[_Scene], Plot]] = {
    "contaminated_read": _bad_read("Should never have counted", "poisons", "Uses a loser's value"),
    "torn_reconciliation": _bad_read("Not yet undone", "poisons", "Sees a half-finished rollback"),
    "residue_read": _bad_read("Left behind in the store", "poisons", "Uses the leftover"),
    "orphaned_effect": _orphaned,
    "generation_regression": _regression,
    "retry_after_violation": _retry,
    "journal_key_drift": _key_drift,
    "contaminated_checkpoint": _brought_back("restore", "The checkpoint holds a loser's write"),
    "undo_order": _brought_back("undo", "Undone in the wrong order"),
    "incomplete_undo": _incomplete,
    "zombie_write": _zombie,
    "irreversible_effect": _irreversible,
    "log_truncation": _truncation,
    "replay_divergence": _divergence,
    "barrier_breach": _barrier,
    "unreported_write": _unreported,
    "evidence_gap": _gap,
    "conflicting_outcome": _conflict,
    "abandoned_branch": _abandoned,
    "isolation_breach": _bad_read("Not yet committed", "reaches", "Harmless this time"),
    "unstable_journal_key": _unstable_key,
}
