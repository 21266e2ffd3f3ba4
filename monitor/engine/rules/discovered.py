"""What was declared can page. What an integration only discovered can at most warn.

Most failed requests leave logs and history behind on purpose, and promise no rollback.
"""

from monitor.engine import signals
from monitor.engine.rules.effects import IRREVERSIBLE_EFFECT
from monitor.engine.rules.erasures import ORPHANED_EFFECT
from monitor.engine.rules.gaps import EVIDENCE_GAP
from monitor.engine.rules.reads import CONTAMINATED_READ
from monitor.engine.state.namespace import Space
from monitor.engine.state.rows import LOST, Branch
from monitor.engine.verdicts.catalog import Captions, Hazard, Unverified
from monitor.engine.verdicts.evidence import Proof, Verdict

_UNFOLLOWED = "nothing shows what one of its commands did to the store"

UNDECLARED_LEFTOVER = Hazard(
    name="undeclared_leftover",
    title="An attempt left a write in an undeclared store",
    sentence="{keys} would be a case of {detail} by {subject}, but nothing declares it atomic; "
    "nothing to do, if it is a log or a history.",
    captions=Captions("Not declared atomic", "outlives", "Promises no rollback"),
    meaning="An attempt that failed or was cancelled had written to a store that `rollwatch run` "
    "discovered. That is normal for logs, histories, counters and caches. The summary names the "
    "rule that would apply if the key were declared.",
    remedy="If a lost attempt must leave nothing in that key, add an `[[atomic]]` table for it to "
    "the policy. It then pages.",
    blind_spot="Whether the leftover does harm: only a declaration can say so.",
)
UNDECLARED_READ = Unverified(
    name="undeclared_read",
    has_victim=True,
    title="A winner read a lost attempt's write",
    sentence="{victim} {detail} {keys} as written by {culprit}, which then lost; declare the key "
    "atomic if that matters, or else mute it.",
    captions=Captions("Written by an attempt that lost", "reaches", "May rest on it"),
    meaning="An attempt that survived read what another attempt of the same run had written, and "
    "that one then failed or was cancelled. The store was only discovered, so the two may be "
    "meant to share it.",
    remedy="If they are not, add an `[[atomic]]` table for the key, which makes this a "
    "`contaminated_read`, and run the reader again. If they are, mute this rule for the key.",
    blind_spot="Readers in other runs, and reads after the attempt had lost. Those are an "
    "`undeclared_leftover`.",
)
INTERRUPTED_EFFECT = Unverified(
    name="interrupted_effect",
    title="An attempt made an effect, and then failed",
    sentence="{culprit} made the effect {keys} and then failed or was cancelled; find out whether "
    "it should stand, before anything does it again.",
    captions=Captions("Cannot be undone", "outlives", "Failed or was cancelled"),
    meaning="An attempt that `rollwatch run` discovered made a declared effect, such as a payment, "
    "and then failed or was cancelled. Nobody rejected its work, so the effect may well be wanted, "
    "but its caller may not know of it.",
    remedy="If the effect is wanted, see that the caller knows. If not, compensate it. Do not run "
    "the work again without an idempotency key.",
    blind_spot="Calls that no `[[effect]]` declares. The summary of `rollwatch run` lists them.",
)


@signals.CONCLUDED.listen
def _weigh_declarations(space: Space, verdict: Verdict) -> None:
    rule, culprit = verdict.rule, verdict.culprit
    if rule.event_class == "hazard" or rule is EVIDENCE_GAP:
        return
    is_declared = _fate_is_declared(space, culprit)
    if rule is IRREVERSIBLE_EFFECT:
        if not is_declared:
            verdict.downgrade(INTERRUPTED_EFFECT, verdict.detail)
        return
    verdict.prove(proof := Proof(space))
    writes = [event for event in proof.in_judged_order() if event.op == "write"]
    if not writes or not all(each.discovered and not each.irreversible for each in writes):
        return
    if is_declared or space.policy.is_atomic(space.name, verdict.key):
        cause = space.steps.get(proof.cause or 0)
        is_unsure = cause is not None and cause.event.discovered and cause.event.digest is None
        # An attempt that deletes its own key looks like an undo, though it may go on and succeed.
        is_unsure |= rule is ORPHANED_EFFECT and not is_declared and culprit.state != LOST
        if is_unsure and rule.event_class == "byzantine_rollback":
            verdict.downgrade(EVIDENCE_GAP, _UNFOLLOWED)
    elif rule is CONTAMINATED_READ and verdict.victim.first.run == culprit.first.run:
        verdict.downgrade(UNDECLARED_READ, verdict.detail)
    else:
        verdict.downgrade(UNDECLARED_LEFTOVER, rule.name)


def _fate_is_declared(space: Space, culprit: Branch) -> bool:
    """Whether the application itself decided the culprit's outcome. An outsider has none."""
    if culprit.state != LOST:
        return bool(culprit.id) and not culprit.first.discovered
    aborts = (space.branch(each).abort for each in (culprit.id, *culprit.ancestors))
    return any(abort is not None and not abort.discovered for abort in aborts)
