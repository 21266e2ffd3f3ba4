"""An incident's plan: the advice, and the four lists that tick themselves off."""

from collections.abc import Callable

from monitor.incidents.plan import Plan, Step
from monitor.model.alert import Alert
from monitor.present.formats.common import rule_title
from monitor.present.html.card import advice_style
from monitor.present.html.markup import Content, Html, icon, name, tag
from monitor.present.html.page import Status, banner
from monitor.present.html.spread import extent, forest, label, tick
from monitor.present.plan import PlanWording, caution, doubts, title, what_is_left
from monitor.trace.result import Harmed, HarmedBranch, HarmedKey

MAX_LISTED = 2000


def render_advice(
    plan: Plan, root: Alert | None, link: Callable[[Alert], str | None], note: str | None = None
) -> Html:
    """What an incident opens with. `root` is its root cause, where that needs pointing out."""
    tone, symbol = advice_style(plan)
    left = what_is_left(plan)
    cause = root and [
        tag("a", rule_title(root.rule), href=link(root)),
        ", in ",
        name(root.namespace),
    ]
    return tag(
        f"section.advice.{tone}",
        tag("h2", icon(symbol), plan.advice),
        tag("p", tag("strong", "The plan: "), f"{left}.") if left else None,
        tag("p", note) if note else None,
        tag("p", tag("strong", "Root cause: "), cause) if cause else None,
    )


def render_plan(plan: Plan, tools: Content, doubt: str | None = None) -> Content:
    """The plan must have a trace. `tools` offer the lists to take away, and `doubt` is a further
    reason not to trust them."""
    trace = plan.trace
    assert trace is not None
    wording = PlanWording(trace)
    steps = [(title(plan, name), step) for name, step in plan.steps.items() if any(step)]
    return [
        tag("div.heading", tag("h2", "The plan"), tag("div.tools", tools)),
        banner(_status(plan, doubt)),
        tag("div.checklists", (_checklist(wording, n, *each) for n, each in enumerate(steps, 1))),
        forest(trace, wording),
        tag("p.muted", extent(trace)),
    ]


def _status(plan: Plan, doubt: str | None) -> Status:
    """The status is good only if nothing is left to do, and nothing could have been missed."""
    reasons = [*doubts(plan), *filter(None, [doubt])]
    detail = " ".join(["There may be more.", *reasons]) if reasons else ""
    if left := what_is_left(plan):
        return Status("bad", left, detail)
    if plan.repaired:
        return Status("good", "The repair is complete", "")
    if any(step.done for step in plan.steps.values()):
        return Status("warn", "All that was found is repaired", detail)
    return Status("warn", "The events show nothing to repair or to run again", detail)


def _checklist(
    wording: PlanWording, number: int, heading: str, step: Step[HarmedKey] | Step[HarmedBranch]
) -> Html:
    items: list[Harmed] = [*step.left, *step.done]
    rows = (
        tag(
            f"li.{'done' if item.repaired else ''}",
            tick(item),
            tag(
                "span", label(item, wording), tag("span.why", wording.reason(item)), _caution(item)
            ),
        )
        for item in items[:MAX_LISTED]
    )
    done, rest = len(step.done), len(items) - MAX_LISTED
    count = tag("p.muted", f"{done:,} of {len(items):,} done")
    return tag(
        "div.checklist",
        tag("div.heading", tag("h3", f"{number}. {heading}"), count),
        tag("progress", value=str(done), max=str(len(items)), aria_label=heading),
        tag("ul.long", rows, tabindex="0"),
        tag("p.muted", f"The download has the other {rest:,}.") if rest > 0 else None,
    )


def _caution(item: Harmed) -> Html | None:
    words = caution(item)
    return tag("span.warning.bad", icon("stop"), words) if words else None
