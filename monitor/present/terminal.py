"""An alert for a terminal: what happened, what to do, then the proof as a timeline."""

from collections.abc import Iterator
from datetime import UTC, datetime
from textwrap import wrap
from unicodedata import combining, east_asian_width

from monitor.engine.verdicts.catalog import CLASS_TITLES, RULES
from monitor.model.alert import Action, Alert
from monitor.model.event import Event
from monitor.model.text import printable
from monitor.present.evidence import Happening, Swimlane, Timeline
from monitor.present.words import RETRY_WORDS, Phrase, abbreviations

_WIDTH = 100
_LISTED = 8
_COLOURS = {"byzantine_rollback": "1;31", "unverified_rollback": "1;33", "hazard": "1;36"}
_MARKS = {"fork": "┬", "commit": "✓", "abort": "✗", "undo": "↩", "restore": "↩", "read": "○"}
_ADVICE: dict[Action, str] = {
    "reexecute": "discard the victim's result and run it again",
    "invalidate_subtree": "discard the branches below, and all that they produced",
    "invalidate_tree": "discard the whole run",
    "repair": "put the right value back before anything else reads it",
    "compensate": "make up for the effect; no rollback can",
    "replay": "replay the winner's effects, and compare the result",
    "investigate": "there is no proof either way",
    "none": "no harm was done this time",
}


def format_alert(alert: Alert, colour: bool = False) -> str:
    """Several lines, with no newline at the end. Users' text is cut short and made printable."""
    rule = RULES.get(alert.rule)  # a newer worker may know more rules
    heading = f"{CLASS_TITLES[alert.event_class].upper()} ({alert.severity})"
    if colour:
        heading = f"\x1b[{_COLOURS[alert.event_class]}m{heading}\x1b[0m"
    summary = wrap(
        printable(alert.summary), _WIDTH - 2, break_long_words=False, break_on_hyphens=False
    )
    lines = [*summary, "", *(f"{name:<11}{value}" for name, value in _facts(alert) if value)]
    if alert.evidence:
        lines += ["", *_draw(Timeline(alert))]
    title = printable(alert.rule, 60) + (f": {rule.title}" if rule else "")
    return "\n".join([f"{heading}  {title}", *(f"  {line}".rstrip() for line in lines)])


def counted(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"


def _facts(alert: Alert) -> Iterator[tuple[str, str]]:
    yield "action", f"{alert.action}: {_ADVICE[alert.action]}"
    if alert.event_class != "hazard":
        advice = RETRY_WORDS[alert.retry]
        if alert.retry == "safe":  # only the incident's spread can show that
            advice = "not known until it is traced: rollwatch trace gives the plan"
        yield "retry", advice.upper() if alert.retry == "never" else advice.lower()
    branches = [f"{name.run}/{name.branch}" for name in alert.invalidate]
    yield "invalidate", _some(branches, alert.invalidate_count)
    yield "namespace", printable(alert.namespace, 200)
    yield "keys", _some([key or '""' for key in alert.keys], alert.key_count)
    labels = [f"{name}={text}" for name, text in alert.labels.items()]
    yield "labels", _some(labels, len(labels))
    yield "detected", _clock(alert.detected_at, "%Y-%m-%d %H:%M:%S UTC")
    yield "id", printable(f"{alert.id} (incident {alert.incident})", 200)


def _draw(timeline: Timeline) -> Iterator[str]:
    """A row for each event and a lane for each branch, from its first event to its last."""
    names = {lane: _lane_name(lane, timeline.has_several_runs) for lane in timeline.lanes}
    name_width = max(map(_columns, names.values()))
    moments = _moments([step.event for step in timeline.steps])
    moment_width = max(map(len, moments))
    for step, moment in zip(timeline.steps, moments, strict=True):
        lanes = " ".join(
            _MARKS.get(step.event.op, "●")
            if lane is step.lane
            else ("│" if lane.rows[0] < step.row < lane.rows[-1] else " ")
            for lane in timeline.lanes
        )
        name = names[step.lane] + " " * (name_width - _columns(names[step.lane]))
        yield f"{moment:>{moment_width}}  {lanes}  {name}  {_describe(step)}"


def _lane_name(lane: Swimlane, with_run: bool) -> str:
    name: Phrase = [lane.branch or "an outsider", f" ({lane.role})" if lane.role else ""]
    return _text([lane.run, "/", *name] if lane.run and with_run else name)


def _moments(events: list[Event]) -> list[str]:
    """Each event's `seq`, to find it by, or else its place; then its time, if it has one."""
    places = [str(row if e.seq is None else e.seq) for row, e in enumerate(events, 1)]
    if all(event.ts is None for event in events):
        return places
    times = ("" if e.ts is None else _clock(e.ts, "%H:%M:%S.%f")[:12] for e in events)
    return [f"{place}  {time:<12}" for place, time in zip(places, times, strict=True)]


def _describe(step: Happening) -> str:
    deed, result, remarks = step.words
    if step.event.op == "fork" and step.lane.parent and step.lane.parent.branch:
        remarks = [["child of ", step.lane.parent.branch], *remarks]
    text = f"{_text(deed)} {_text(result)}".rstrip()
    text += f" ({'; '.join(map(_text, remarks))})" if remarks else ""
    return text + (f"  ← {step.note}" if step.note else "")


def _text(phrase: Phrase) -> str:
    parts = (p if isinstance(p, str) else f'"{p.short}"' if p.is_value else p.short for p in phrase)
    return printable("".join(parts))


def _some(names: list[str], count: int) -> str:
    shown = abbreviations(names[:_LISTED]).values()
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return printable(", ".join(shown)) + more


def _clock(seconds: float, layout: str) -> str:
    try:
        return datetime.fromtimestamp(seconds, UTC).strftime(layout)
    except (ValueError, OverflowError, OSError):
        return "(bad time)"


def _columns(text: str) -> int:
    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)
