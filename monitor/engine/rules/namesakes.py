"""Two runs of one name, each with a branch of one name, open at once in one namespace.

Only forks carry `run_id`, so the events of the two cannot be told apart, and prove no damage.
"""

from monitor.engine import signals
from monitor.engine.rules.gaps import ABANDONED_BRANCH, EVIDENCE_GAP, gap_verdict
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import OPEN, Branch
from monitor.engine.verdicts.evidence import Verdict
from monitor.model.event import Event

_REASON = (
    "two runs with this name had a branch of one name open at once, so their events are mixed up "
    "(give each run a name of its own)"
)


@signals.EVENT["fork"].listen
def _notice_namesake(space: Space, branch: Branch, fork: Event) -> None:
    own = branch.first.run_id
    if own != fork.run_id and None not in (own, fork.run_id):
        branch.mixed = branch.gap = True
        branch.namesakes += 1
        space.verdicts.append(gap_verdict(branch, _REASON, (space.next_moment(), fork)))


@signals.EVENT["commit"].listen
@signals.EVENT["abort"].listen
def _count_outcome(space: Space, branch: Branch, outcome: Event) -> None:
    if branch.namesakes and branch.state != OPEN:
        branch.namesakes -= 1


@signals.CONCLUDED.listen
def _doubt_whose_events(space: Space, verdict: Verdict) -> None:
    if verdict.rule.event_class == "hazard" or verdict.rule is EVIDENCE_GAP:
        return
    if verdict.rule is ABANDONED_BRANCH and verdict.culprit.fork_missed:
        return  # what an evicted branch wrote when it came back has had no outcome either way
    for party in (verdict.culprit, verdict.victim):
        for branch in (party, *map(space.branch, party.ancestors)):
            if branch.mixed:
                verdict.downgrade(EVIDENCE_GAP, _REASON)
                verdict.culprit, verdict.victim = branch, space.branch(0)
                return
