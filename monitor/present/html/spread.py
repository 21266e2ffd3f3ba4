"""A picture of how far an incident's harm has spread."""

from collections import deque
from collections.abc import Sequence

from monitor.present.html.card import moment
from monitor.present.html.markup import Content, Html, icon, join, tag
from monitor.present.plan import PlanWording
from monitor.present.terminal import counted
from monitor.trace.result import Harmed, HarmedKey, Trace

MAX_DRAWN = 40
_HOW = {
    "leftover": "Loser's write",
    "erased": "Erased",
    "derived": "Wrote",
    "earlier": "Wrote earlier",
    "read": "Read by",
    "forked": "Forked",
    "returned": "Its parent",
    "invalidated": "Discard",
}
_HOW_OF_EFFECTS = {
    "leftover": "Loser's effect",
    "earlier": "Earlier effect",
    "repeated": "Repeated",
    "maybe_repeated": "Perhaps repeated",
    "maybe_left": "Unanswered call",
}


def label(item: Harmed, wording: PlanWording) -> Content:
    if isinstance(item, HarmedKey):
        return [wording.name(item.key), " ", tag("span.where", "in ", wording.name(item.namespace))]
    return [wording.name(item.branch), " ", tag("span.where", "of run ", wording.name(item.run))]


def forest(trace: Trace, wording: PlanWording) -> Html | None:
    """The nearest `MAX_DRAWN` items, each to the right of what harmed it."""
    below: dict[int, list[Harmed]] = {}
    roots: list[Harmed] = []
    items: list[Harmed] = [*trace.keys, *trace.branches]
    for item in items:
        if (source := trace.source(item)) is not None:
            below.setdefault(id(source), []).append(item)
        else:
            roots.append(item)
    roots = [root for root in roots if isinstance(root, HarmedKey) or id(root) in below]
    roots.sort(key=lambda root: id(root) not in below)
    drawn: set[int] = set()
    waiting = deque([deque(roots)])
    while waiting and len(drawn) < MAX_DRAWN:  # siblings take turns with all other families
        if siblings := waiting.popleft():
            item = siblings.popleft()
            drawn.add(id(item))
            waiting += (deque(below.get(id(item), ())), siblings)

    def family(siblings: Sequence[Harmed]) -> Html | None:
        shown = [item for item in siblings if id(item) in drawn]
        rows = [tag("li", _node(item, wording), family(below.get(id(item), ()))) for item in shown]
        if len(shown) < len(siblings):
            rows.append(tag("li", tag("div.node.more", f"{len(siblings) - len(shown):,} more")))
        return tag("ul", rows) if rows else None

    if not roots:
        return None
    picture = tag("div.forest", family(roots), role="group", aria_label="The spread", tabindex="0")
    return join(tag("h3", "The spread"), picture)


def _node(item: Harmed, wording: PlanWording) -> Html:
    kind = "key" if isinstance(item, HarmedKey) else "branch"
    is_effect = isinstance(item, HarmedKey) and item.is_effect
    words = _HOW_OF_EFFECTS.get(item.how, "Effect") if is_effect else _HOW[item.how]
    how = tag("span.how", tick(item) if item.repaired else None, words)
    return tag(f"div.node.{kind}.{'good' if item.repaired else 'bad'}", how, label(item, wording))


def tick(item: Harmed) -> Html:
    words = "Done" if item.repaired else "To do"
    return tag(
        "span.tick", icon("commit" if item.repaired else "dot"), role="img", aria_label=words
    )


def extent(trace: Trace) -> Content:
    events = f"Traced through {counted(trace.events, 'event')}"
    if trace.looked_from is None or trace.looked_until is None:
        return f"{events}."
    return [events, ", from ", moment(trace.looked_from), " to ", moment(trace.looked_until), "."]
