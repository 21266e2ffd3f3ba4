"""What a trace has found that no alert has said, as alerts of the incident.

Being alerts, they reopen it, page, and reach the SIEM as any other does. Their ids follow from what
they are about, so every server raises the same ones. Whoever has shown a person the plan can also
tell which of them that person has in effect seen.
"""

from collections.abc import Sequence
from hashlib import blake2b

from msgspec import msgpack
from msgspec.structs import replace

from monitor.engine.rules.spread import SPREAD_FORBIDS_RETRY, SPREAD_TO_EFFECT
from monitor.engine.verdicts.catalog import Rule
from monitor.incidents.plan import Plan
from monitor.incidents.state import RETRY_RANK, is_proven, worst_retry
from monitor.model.alert import MAX_KEYS, Alert, Retry
from monitor.model.text import quoted
from monitor.trace.result import HarmedKey

MAX_EFFECT_ALERTS = 1000  # for one incident, whose plan has all the effects


def worse_news(plan: Plan, alerts: Sequence[Alert], now: float) -> list[Alert]:
    """`alerts` are the incident's. It leaves out those that are among them already."""
    root = next(filter(is_proven, alerts), None)
    if root is None:
        return []
    known = {alert.id for alert in alerts}
    said = {(each.victim_run, each.victim) for each in alerts if each.retry == "never"}
    by_branch: dict[tuple[str, str, str], list[HarmedKey]] = {}
    for effect in plan.compensate.left:
        if effect.how == "derived" and (effect.run, effect.branch) not in said:
            by_branch.setdefault((effect.run, effect.branch, effect.namespace), []).append(effect)
    room = MAX_EFFECT_ALERTS - sum(alert.rule == SPREAD_TO_EFFECT.name for alert in alerts)
    news = [_effect_alert(root, effects, now) for effects in list(by_branch.values())[:room]]
    is_worse = RETRY_RANK[plan.retry] > RETRY_RANK[worst_retry([*alerts, *news])]
    if is_worse and plan.retry in ("after_repair", "never"):
        news.append(_advice_alert(root, plan, now))
    return [alert for alert in news if alert.id not in known]


def _effect_alert(root: Alert, effects: list[HarmedKey], now: float) -> Alert:
    run, branch, namespace = effects[0].run, effects[0].branch, effects[0].namespace
    more = f" and {len(effects) - 1:,} more" if len(effects) > 1 else ""
    words = {
        "victim": f"branch {quoted(branch)} of run {quoted(run)}",
        "keys": f"{quoted(effects[0].key)}{more} in {quoted(namespace)}",
    }
    alert = _alert(SPREAD_TO_EFFECT, root, (run, branch, namespace), "never", effects, words, now)
    return replace(alert, victim=branch, victim_run=run)


def _advice_alert(root: Alert, plan: Plan, now: float) -> Alert:
    keys = plan.repair.left
    detail = "do not retry, but follow the incident's plan"
    if plan.retry == "after_repair" and keys:
        detail = f"repair {quoted(keys[0].key)} and the plan's other keys before any retry"
    words = {"detail": detail}
    return _alert(SPREAD_FORBIDS_RETRY, root, (plan.retry,), plan.retry, keys, words, now)


def _alert(
    rule: Rule,
    root: Alert,
    about: tuple[str, ...],
    retry: Retry,
    harmed: list[HarmedKey],
    words: dict[str, str],
    now: float,
) -> Alert:
    """It has the namespace, the culprit and the labels of `root`, so that it is routed alike."""
    identity = msgpack.encode((root.incident, rule.name, *about))
    keys = list(dict.fromkeys(each.key for each in harmed))
    sentence = rule.sentence.format(**words)
    return replace(
        root,
        id=f"rw-{blake2b(identity, digest_size=12).hexdigest()}",
        rule=rule.name,
        severity=rule.severity,
        action=rule.action,
        victim=None,
        victim_run=None,
        keys=keys[:MAX_KEYS],
        key_count=len(keys),
        invalidate=[],
        invalidate_count=0,
        retry=retry,
        retry_safe=False,
        summary=sentence[0].upper() + sentence[1:],
        evidence=[],
        cause=None,
        effect=None,
        detected_at=now,
    )
