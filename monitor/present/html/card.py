"""One alert as a reader meets it: what happened, what to do, and the picture."""

from datetime import UTC, datetime

from monitor.engine.rules.spread import SPREAD_RULES
from monitor.engine.verdicts.catalog import CLASS_TITLES
from monitor.incidents.plan import Plan
from monitor.model.alert import Action, Alert, EventClass, Retry
from monitor.present.formats.common import rule_title
from monitor.present.html.markup import Content, Html, icon, name, tag
from monitor.present.html.timeline import render_timeline
from monitor.present.plan import is_overruled, short_advice, summary_under
from monitor.present.words import RETRY_WORDS, UserText, abbreviations

_ACTIONS: dict[Action, str] = {
    "reexecute": "Run the victim again",
    "invalidate_subtree": "Invalidate the subtree",
    "invalidate_tree": "Invalidate the whole run",
    "repair": "Repair the stored value",
    "compensate": "Compensate for the effect",
    "replay": "Replay the winner",
    "investigate": "Investigate",
    "none": "Nothing to do",
}
_CLASS_ICONS: dict[EventClass, str] = {
    "byzantine_rollback": "alarm",
    "unverified_rollback": "unknown",
    "hazard": "info",
}
_RETRY_MARKS: dict[Retry, tuple[str, str]] = {
    "safe": ("good", "commit"),
    "after_repair": ("warn", "wait"),
    "unknown": ("warn", "unknown"),
    "never": ("bad", "stop"),
}
_NAMES_SHOWN = 6


def class_badge(event_class: EventClass) -> Html:
    label = CLASS_TITLES[event_class]
    return tag(f"span.badge.{event_class}", icon(_CLASS_ICONS[event_class]), label)


def moment(seconds: float) -> Html:
    when = datetime.fromtimestamp(int(seconds), UTC)
    return tag("time", f"{when:%Y-%m-%d %H:%M:%S} UTC", datetime=when.isoformat())


def advice_style(plan: Plan) -> tuple[str, str]:
    """The tone and the icon of the plan's advice."""
    return _RETRY_MARKS["safe" if plan.repaired else plan.retry]


def retry_chip(plan: Plan) -> Html:
    tone, symbol = advice_style(plan)
    return tag(f"span.badge.retry.{tone}", icon(symbol), short_advice(plan))


def action_of(alert: Alert, plan: Plan) -> str:
    if plan.repaired:
        return "Nothing is left to do"
    return "Follow the plan" if is_overruled(plan, alert) else _ACTIONS[alert.action]


def subject(root: Alert) -> Content:
    """What an incident is about."""
    if root.culprit_run is None:
        return ["Namespace ", name(root.namespace)]
    return ["Run ", name(root.culprit_run)]


def render_card(alert: Alert, plan: Plan, footer: Content = None) -> Html:
    """The advice is that of its incident's plan, which no one alert may contradict."""
    return tag(
        f"article.card.{alert.event_class}",
        tag(
            "header",
            tag(
                "p.kicker",
                class_badge(alert.event_class),
                tag("span", name(alert.rule), " in ", name(alert.namespace)),
            ),
            tag("h2", rule_title(alert.rule)),
            tag("p.summary", summary_under(plan, alert)),
            _orders(alert, plan),
        ),
        None if alert.rule in SPREAD_RULES else render_timeline(alert),  # the plan draws those
        tag("footer", footer, _particulars(alert)),
        id=f"alert-{alert.id}",
    )


def _orders(alert: Alert, plan: Plan) -> Html:
    tone, symbol = _RETRY_MARKS[plan.retry]
    reason = tag("span.muted", "given the whole incident") if plan.retry != alert.retry else None
    runs = {each.run for each in alert.invalidate} | {
        event.run for event in alert.evidence if event.run
    }
    branches = [each.branch for each in alert.invalidate] if len(runs) == 1 else _invalidated(alert)
    invalidate = _names(branches[:_NAMES_SHOWN], alert.invalidate_count)
    if alert.action == "invalidate_tree" and alert.culprit_run is not None:
        # The alert lists only the branches that its namespace had seen by then.
        invalidate = tag("dd.names", tag("span", "Every branch of"), name(alert.culprit_run))
    return tag(
        "dl.orders",
        _fact("Action", tag("dd", action_of(alert, plan))),
        _fact("Retry", tag(f"dd.retry.{tone}", icon(symbol), RETRY_WORDS[plan.retry], reason)),
        _fact("Invalidate", None if plan.repaired else invalidate),
    )


def _invalidated(alert: Alert) -> list[str]:
    return [f"{entry.run}/{entry.branch}" for entry in alert.invalidate]


def _particulars(alert: Alert) -> Html:
    labels = [f"{key}={value}" for key, value in alert.labels.items()]
    facts = tag(
        "dl",
        _fact("Alert", tag("dd", name(alert.id))),
        _fact("Incident", tag("dd", name(alert.incident))),
        _fact("Severity", tag("dd", alert.severity)),
        _fact("Detected", tag("dd", moment(alert.detected_at))),
        _fact("Keys", _names(alert.keys, alert.key_count, whole=True)),
        _fact("Invalidate", _names(_invalidated(alert), alert.invalidate_count, whole=True)),
        _fact("Labels", _names(labels, len(labels), whole=True)),
    )
    return tag("details", tag("summary", "Details"), facts, id=f"details-{alert.id}")


def _fact(term: str, description: Html | None) -> Html | None:
    return description and tag("div", tag("dt", term), description)


def _names(names: list[str], total: int, whole: bool = False) -> Html | None:
    short = abbreviations(names)
    listed = [UserText(text, text if whole else short[text]) for text in names]
    more = tag("span", f"and {total - len(listed):,} more") if total > len(listed) else None
    return tag("dd.names", listed, more) if listed else None
