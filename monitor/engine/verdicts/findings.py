"""Findings wait for the outcomes that they rest on, and are judged again as each is known."""

from collections.abc import Callable
from itertools import islice

from monitor.engine.state.namespace import Key, Space
from monitor.engine.state.rows import COMMITTED, LOST, OPEN, SURVIVED, Branch, Finding
from monitor.engine.state.versions import LOOK_BACK, candidates, with_digest
from monitor.engine.verdicts.evidence import Verdict


class Inquiry:
    """One judging of a finding. It notes each outcome that was asked for and is not known yet."""

    __slots__ = ("could_presume", "has_rivals", "presume", "space", "until", "waits")

    def __init__(self, space: Space, presume: bool) -> None:
        self.space = space
        self.presume = presume
        self.could_presume = False
        self.has_rivals = False
        self.waits: list[int] = []
        self.until = 0.0

    def waits_until(self, due: float) -> bool:
        """Whether that time has yet to come. If so, the finding is paused until then."""
        if self.space.now < due and not self.space.impatient:
            self.until = due
        return bool(self.until)

    def survives(self, branch_id: int) -> bool | None:
        branch = self.space.branches.get(branch_id)
        state = SURVIVED if branch is None else branch.state
        if state >= SURVIVED:
            return state != LOST
        if state == COMMITTED:
            if self.presume:
                return True
            self.could_presume = True
        self.waits.append(branch_id)
        return None

    def has_ended(self, branch_id: int) -> bool:
        if self.space.branch(branch_id).state != OPEN:
            return True
        self.waits.append(branch_id)
        return False

    def is_rightful(self, key: Key, digest: str | None, moment: int) -> bool | None:
        """Whether the key's rightful value at that moment has this digest."""
        space = self.space
        if digest is None or all(
            space.branch(twin.branch).state == LOST for twin in with_digest(space, key, digest)
        ):
            return False
        known = len(self.waits)
        answers = set()
        for value in islice(candidates(space, key, moment), LOOK_BACK):
            answers.add(value.digest == digest)
            if self.survives(value.branch):
                if len(answers) == 1:
                    del self.waits[known:]  # it is the same whichever of them survives
                    return answers.pop()
                break
        return None

    def waits_for_rivals(self, branch: Branch, winner: Branch | None) -> bool:
        """Whether the rest of the branch's run may yet change the verdict."""
        space = self.space
        run, above = space.runs[branch.first.run], {*branch.ancestors}
        above.update(winner.ancestors if winner else ())
        if space.final:
            return False
        if any(each not in above and not space.branches[each].silent for each in run.open):
            # It waits for the run as a whole, or each rival's end would judge every finding again.
            self.has_rivals = True
            run.rivalled = _with(run.rivalled, branch.id)
        elif (run.open or not winner) and not self.presume:
            self.waits.extend(each for each in above if each in run.open)
            self.could_presume = True
            run.undecided = _with(run.undecided, branch.id)
        else:
            return False
        self.waits.append(branch.id)
        return True

    def dismiss(self) -> Verdict | None:
        """Nothing that is still unknown could make this finding hold."""
        self.waits.clear()
        self.could_presume = False
        return None


Judge = Callable[[Inquiry, Finding], Verdict | None]
"""A judge changes no row. With no verdict, the finding stays if the inquiry has to wait."""

_JUDGES: dict[str, Judge] = {}


def judges(kind: str) -> Callable[[Judge], Judge]:
    def register(judge: Judge) -> Judge:
        _JUDGES[kind] = judge
        return judge

    return register


def identity(finding: Finding) -> tuple[object, ...]:
    """Findings that agree in this would come to the same verdict."""
    event = finding.event
    shown = event and (event.key, event.prefix, event.digest, finding.after_abort)
    return finding.kind, finding.branch, finding.step, finding.moment, finding.call, shown


def file(space: Space, finding: Finding) -> None:
    name = identity(finding)
    if name not in space.filed:
        space.filed[name] = finding.id
        space.findings[finding.id] = finding
        review(space, finding)


def file_paused(space: Space, finding: Finding, seconds: float) -> None:
    """Events that are stamped a little later may yet turn out to have come first."""
    if not space.impatient and identity(finding) not in space.filed:
        finding.paused, finding.due = True, space.now + seconds
        space.dirty.add(finding.id)
        space.remind(finding.due, finding.id)
    file(space, finding)


def resume(space: Space, like: Finding) -> None:
    finding = space.findings.get(space.filed.get(identity(like), 0))
    if finding is not None and finding.paused:
        finding.due = space.now
        review(space, finding)


def wake(space: Space, branch_ids: list[int]) -> None:
    woken: set[int] = set()
    for branch_id in branch_ids:
        woken.update(space.waiters.get(branch_id, ()))
    for finding_id in sorted(woken):
        review(space, space.findings[finding_id])


def waiting_for_run(space: Space, branch: Branch, has_ended: bool) -> list[int]:
    """The branches whose findings wait for the whole run, and are due now that this one stops."""
    run, woken = space.runs[branch.first.run], []
    # An open branch with no children is nobody's ancestor, so it is a rival to all.
    leaves = (each for each in run.open if each not in space.children)
    if run.rivalled and all(space.branches[each].silent for each in leaves):
        woken, run.rivalled = list(run.rivalled), None
    if run.undecided and has_ended and run.commits and (space.impatient or not run.open):
        woken, run.undecided = [*woken, *run.undecided], None
    return woken


def _upgrade(finding: Finding) -> None:
    """A finding that was stored before `call`, `other` and `namesake` has them in other fields."""
    if finding.kind == "retry" and finding.moment:
        finding.other, finding.namesake = finding.moment, finding.at
        finding.moment = finding.at = 0
    elif finding.kind == "new value" and finding.at:
        finding.other, finding.at = finding.at, 0
    elif finding.kind in ("loser's call", "repeat", "possible repeat") and finding.moment:
        finding.call, finding.moment = finding.moment, 0


def index_finding(space: Space, finding: Finding) -> None:
    _upgrade(finding)
    space.filed[identity(finding)] = finding.id
    for branch_id in finding.waits:
        space.waiters.setdefault(branch_id, set()).add(finding.id)
    if finding.branch in finding.waits:
        run = space.runs[space.branches[finding.branch].first.run]
        if finding.has_rivals:
            run.rivalled = _with(run.rivalled, finding.branch)
        if finding.due and finding.kind == "barrier":
            run.undecided = _with(run.undecided, finding.branch)


def _with(members: set[int] | None, member: int) -> set[int]:
    members = members or set()
    members.add(member)
    return members


def review(space: Space, finding: Finding) -> None:
    if finding.paused:
        if space.now < finding.due and not space.impatient:
            return
        finding.paused, finding.due = False, 0.0
    judge = _JUDGES[finding.kind]
    inquiry = Inquiry(space, False)
    verdict = judge(inquiry, finding)
    if verdict is None and inquiry.could_presume:
        verdict = _once_due(space, finding, judge(Inquiry(space, True), finding))
        if verdict is not None and verdict.interim:
            # The branch that was presumed to survive can still be rewound.
            space.verdicts.append(verdict)
            finding.uncommitted, finding.due, verdict = False, 0.0, None
    if verdict is not None:
        if verdict.about is not None:
            verdict.about.reported = True
            space.dirty.add(verdict.about.id)
        space.verdicts.append(verdict)
        drop(space, finding)
    elif inquiry.waits or inquiry.could_presume or inquiry.until:
        if inquiry.until:
            finding.paused, finding.due = True, inquiry.until
            space.remind(finding.due, finding.id)
        _wait(space, finding, tuple(inquiry.waits))
        finding.has_rivals = inquiry.has_rivals
        space.dirty.add(finding.id)
    else:
        drop(space, finding)


def _once_due(space: Space, finding: Finding, verdict: Verdict | None) -> Verdict | None:
    if verdict is None or space.impatient:
        return verdict
    if not finding.due:
        finding.due = space.now + space.timing.ancestor_wait
        space.remind(finding.due, finding.id)
    return verdict if finding.due <= space.now else None


def drop(space: Space, finding: Finding) -> None:
    _wait(space, finding, ())
    space.filed.pop(identity(finding), None)
    space.delete("findings", finding)


def _wait(space: Space, finding: Finding, waits: tuple[int, ...]) -> None:
    waiters = space.waiters
    for branch_id in finding.waits:
        waiting = waiters.get(branch_id)
        if waiting is not None and branch_id not in waits:
            waiting.discard(finding.id)
            if not waiting:
                del waiters[branch_id]
    for branch_id in waits:
        waiters.setdefault(branch_id, set()).add(finding.id)
    finding.waits = waits
