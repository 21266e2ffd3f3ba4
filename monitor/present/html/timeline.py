"""Draws an alert's evidence: a column for each branch, with time running down the page.

It is a CSS grid, so text wraps on a phone. Each step spans two rows, which puts a grid line through
its middle for the lane lines and the arrow to end on. The policy of the pages forbids `style`
attributes, so places are given by the classes of `placement_css`.
"""

from collections.abc import Iterator

from monitor.model.alert import MAX_EVIDENCE, Alert, BranchName
from monitor.present.evidence import Fate, Happening, Swimlane, Timeline
from monitor.present.html.markup import Content, Html, icon, tag

_FATES: dict[Fate, tuple[str, str]] = {
    "survived": ("commit", "Kept"),
    "lost": ("abort", "Rolled back"),
    "undecided": ("unknown", "Undecided"),
    "outsider": ("outsider", "In no branch"),
}
_GUTTER = 3  # column 1 numbers the steps; the arrow runs between the first two lanes


def placement_css() -> str:
    rows = range(1, 2 * MAX_EVIDENCE + 4)
    rules = [f".r{n}{{grid-row-start:{n}}}.e{n}{{grid-row-end:{n}}}" for n in rows]
    rules += [f".c{n}{{grid-column:{n}}}" for n in range(1, MAX_EVIDENCE + _GUTTER)]
    return "".join(rules)


def render_timeline(alert: Alert) -> Html:
    timeline = Timeline(alert)
    opening = timeline.opening
    steps = [step for step in timeline.steps if step is not opening]
    if not steps:
        return tag("p.no-evidence", "There are no events to draw for this alert.")
    lanes = list(dict.fromkeys(step.lane for step in steps))
    leads = _leads(timeline, lanes)
    order = leads + [lane for lane in lanes if lane not in leads]
    columns = {lane: 2 if n == 0 else _GUTTER + n for n, lane in enumerate(order)}
    places = {ln: f"c{columns[ln]}.{ln.fate}.{'' if ln in leads else 'minor'}" for ln in order}
    grid = tag(
        f"div.timeline.leads-{len(leads)}",
        tag("div.axis.c1.r1", "time", tag("span", "↓"), aria_hidden="true"),
        (_lane(alert, timeline, lane, places[lane]) for lane in order),
        tag("ol", (_step(timeline, step, places[step.lane]) for step in steps)),
        _arrow(timeline, columns),
    )
    words = opening.words if opening else None
    caption = tag("p.prologue", words.deed, " ", words.result, ".") if words else None
    return tag("div.scroller", caption, grid, role="group", aria_label="Timeline", tabindex="0")


def _leads(timeline: Timeline, lanes: list[Swimlane]) -> list[Swimlane]:
    """The one or two lanes that the story is about, the culprit's first."""
    captioned = [step.lane for step in (timeline.cause, timeline.effect) if step]
    leads = list(dict.fromkeys(captioned + [lane for lane in lanes if lane.role]))[:2]
    return sorted(leads, key=lambda lane: lane.role != "culprit") or lanes[:1]


def _middle(row: int) -> int:
    return 2 * row + 3


def _rows(step: Happening) -> str:
    return f"r{_middle(step.row) - 1}.e{_middle(step.row) + 1}"


def _lane(alert: Alert, timeline: Timeline, lane: Swimlane, place: str) -> Iterator[Html]:
    bottom = _middle(len(timeline.steps))
    start, end = _middle(lane.rows[0]), _middle(lane.rows[-1])
    if lane.downfall:
        end = max(end, _middle(lane.downfall.row))
    elif lane.fate != "survived":
        end = bottom
    yield tag(f"div.band.{place}.r1.e{bottom}")
    if end > start:
        yield tag(f"div.life.{place}.r{start}.e{end}")
    yield tag(f"div.lane.{place}.r1", _lane_heading(alert, timeline, lane))
    if lane.downfall and lane.downfall.lane is not lane:
        words = tag("span.what", "Falls with ", lane.downfall.lane.branch)
        yield tag(f"div.step.abort.{place}.{_rows(lane.downfall)}", words)


def _lane_heading(alert: Alert, timeline: Timeline, lane: Swimlane) -> Iterator[Content]:
    symbol, fate = _FATES[lane.fate]
    yield tag("span.role", lane.role if alert.event_class == "byzantine_rollback" else None)
    has_namesake = any(
        each.branch == lane.branch and each.run != lane.run for each in timeline.lanes
    )
    yield tag(
        "strong", [lane.run, "/", tag("wbr")] if has_namesake else None, lane.branch or "Outsider"
    )
    yield tag("span.where", "child of ", lane.parent.branch) if lane.parent else None
    yield tag("span.where", "run ", lane.run) if lane.run and not has_namesake else None
    chips = [tag("span.chip.fate", icon(symbol), fate)]
    if (
        lane.run
        and lane.branch
        and BranchName(lane.run.whole, lane.branch.whole) in alert.invalidate
    ):
        chips.append(tag("span.chip.invalidate", icon("alarm"), "Invalidate"))
    yield tag("span.chips", chips)


def _step(timeline: Timeline, step: Happening, place: str) -> Html:
    part = "cause" if step is timeline.cause else "effect" if step is timeline.effect else ""
    (verb, *subject), result, remarks = step.words
    facts = [tag("span", fact) for fact in (result, *remarks) if fact]
    card = tag(
        f"div.step.{_rows(step)}.{place}.{step.event.op}.{part}",
        tag("span.unseen", step.lane.branch or "An outsider", ": "),
        tag("span.what", icon(step.event.op), tag("span", str(verb).capitalize(), subject)),
        tag("span.facts", facts) if facts else None,
        tag("span.note", step.note) if step.note else None,
    )
    number = tag(f"span.number.c1.{_rows(step)}", str(step.row + 1), aria_hidden="true")
    return tag("li", number, card)


def _arrow(timeline: Timeline, columns: dict[Swimlane, int]) -> Html | None:
    cause, effect = timeline.cause, timeline.effect
    if cause is None or effect is None or cause is effect:
        return None
    top, bottom = (cause, effect) if cause.row < effect.row else (effect, cause)

    def side(step: Happening) -> str:
        return "left" if columns[step.lane] < _GUTTER else "right"

    return tag(
        f"div.arrow.c{_GUTTER}.r{_middle(top.row)}.e{_middle(bottom.row)}",
        tag(f"span.bend.top.{side(top)}"),
        tag(f"span.bend.bottom.{side(bottom)}"),
        tag(f"span.tip.{'top' if effect is top else 'bottom'}.{side(effect)}"),
        tag("span.verb", timeline.verb),
        role="img",
        aria_label=f"Step {cause.row + 1} {timeline.verb} step {effect.row + 1}",
    )
