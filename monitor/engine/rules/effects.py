"""Effects that are beyond the reach of a rollback."""

from monitor.engine import signals
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, Branch, Finding, Slot, Step
from monitor.engine.verdicts.catalog import Captions, Rule
from monitor.engine.verdicts.evidence import Verdict, showing
from monitor.engine.verdicts.findings import Inquiry, file, judges
from monitor.model.event import Event

ZOMBIE_WRITE = Rule(
    name="zombie_write",
    event_class="byzantine_rollback",
    action="repair",
    refusal="RollbackDivergenceError",
    title="A branch wrote after it had lost",
    sentence="{culprit} {detail} {keys} after it had been rolled back; stop it and repair what it "
    "changed.",
    captions=Captions("Nothing will undo this", "follows", "Meant to be the end"),
    meaning="A branch wrote, or advanced a log, after it had been rolled back. Usually a "
    "cancelled task kept running.",
    remedy="Stop the task, and repair the key. Wait for a cancelled task to finish before you "
    "roll it back.",
    blind_spot="A write more than `retention` after the abort, which looks like a new branch and "
    "ends as an `abandoned_branch`.",
)
IRREVERSIBLE_EFFECT = Rule(
    name="irreversible_effect",
    topic="leftover",
    event_class="byzantine_rollback",
    action="compensate",
    refusal="RollbackDivergenceError",
    title="A loser did what cannot be undone",
    sentence="{culprit} was rolled back, but its effect {keys} cannot be undone and was not "
    "compensated; compensate it, and do not retry.",
    captions=Captions("Cannot be undone", "outlives", "Nothing compensates it"),
    meaning="A loser did something marked `irreversible`, such as a payment or an email, and sent "
    "no `undo` to say that it was compensated.",
    remedy="Compensate it by hand. **Do not retry**, which would do it twice. Hold such effects "
    "back until the branch has won.",
    blind_spot="Effects that are not marked, and whether a compensation really worked. It is "
    "raised at the abort, so an `undo` that comes later is too late to stop it.",
)


@signals.WROTE.listen
def _on_write(space: Space, branch: Branch, write: Step) -> None:
    if write.event.irreversible and branch.id:
        file(space, Finding(space.next_moment(), "irreversible", branch.id, write.id, 0))
    elif branch.state == LOST:
        write.reported = True
        prove = showing(write.id, write.event, branch)
        space.verdicts.append(Verdict(ZOMBIE_WRITE, branch, write.key, prove, detail="wrote"))


@signals.ADVANCED.listen
def _on_advance(space: Space, branch: Branch, event: Event, moment: int, _: Slot | None) -> None:
    if branch.state == LOST:
        prove = showing(moment, event, branch)
        space.verdicts.append(Verdict(ZOMBIE_WRITE, branch, event.key, prove, detail="advanced"))


@judges("irreversible")
def _judge_irreversible(inquiry: Inquiry, finding: Finding) -> Verdict | None:
    space = inquiry.space
    branch, write = space.branch(finding.branch), space.steps[finding.step]
    if inquiry.survives(branch.id) is not False or write.undone or space.has_gap(branch):
        return None
    return Verdict(IRREVERSIBLE_EFFECT, branch, write.key, showing(write.id, write.event, branch))
