"""An alert's evidence as a timeline, which the terminal and the browser both draw, and as a file.

Nothing is decided here. The alert names the cause and the effect, its rule has the captions, and
the engine is asked how each branch ended.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from monitor.codec.jsonl import event_to_json
from monitor.codec.validate import MAX_NAME_BYTES
from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.engine.rules.spread import SPREAD_RULES
from monitor.engine.state.rows import COMMITTED, LOST, OPEN, SURVIVED, Branch
from monitor.engine.verdicts.catalog import RULES, Captions
from monitor.model.alert import MAX_EVIDENCE, Alert
from monitor.model.event import Event
from monitor.present.words import Sentence, UserText, Wording

Fate = Literal["survived", "lost", "undecided", "outsider"]

_FATES: dict[int, Fate] = {
    OPEN: "undecided",
    COMMITTED: "survived",
    SURVIVED: "survived",
    LOST: "lost",
}
_UNKNOWN_RULE = Captions("The cause", "leads to", "The effect")


@dataclass(eq=False)
class Swimlane:
    """One branch, or all outsiders. A name that is used again after its end gets a new lane."""

    run: UserText | None
    branch: UserText | None
    role: Literal["culprit", "victim", None]
    fate: Fate = "outsider"
    parent: "Swimlane | None" = None
    downfall: "Happening | None" = None  # the abort that made it lose: its own, or an ancestor's
    rows: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Happening:
    row: int
    event: Event
    lane: Swimlane
    words: Sentence
    note: str = ""


class Timeline:
    """`cause` and `effect` are None where the alert names none, as in format version 1."""

    def __init__(self, alert: Alert) -> None:
        events = alert.evidence[:MAX_EVIDENCE]
        wording = Wording(events)
        branches = _branches(events)
        lanes: dict[int, Swimlane] = {}
        self.steps: list[Happening] = []
        for row, (event, branch) in enumerate(zip(events, branches, strict=True)):
            lane = lanes.setdefault(branch.id if branch else 0, _lane(alert, event, wording))
            lane.rows.append(row)
            self.steps.append(Happening(row, event, lane, wording.sentence(event)))
        aborts = {
            b.id: s for b, s in zip(branches, self.steps, strict=True) if b and b.abort is s.event
        }
        for branch in filter(None, branches):
            lane = lanes[branch.id]
            lane.fate, lane.downfall = _FATES[branch.state], aborts.get(branch.lost_with)
            lane.parent = lanes[branch.ancestors[0]] if branch.ancestors else None
        self.lanes = list(lanes.values())
        self.has_several_runs = len({lane.run for lane in self.lanes if lane.run}) > 1

        captions = RULES[alert.rule].captions if alert.rule in RULES else _UNKNOWN_RULE
        self.verb = captions.verb
        self.effect = self._caption(alert.effect, captions.effect)
        self.cause = self._caption(alert.cause, captions.cause)
        # Evidence can begin with what the key held, in the form of a read that nobody made.
        self.opening = None
        if len(events) > 1 and _states_a_value(events[0]) and 0 not in (alert.cause, alert.effect):
            self.opening = self.steps[0]
            self.opening.words = wording.opening(events[0])

    def _caption(self, row: int | None, note: str) -> Happening | None:
        if row is None or not 0 <= row < len(self.steps):
            return None
        self.steps[row].note = note
        return self.steps[row]


def harms_an_outsider(alert: Alert) -> bool:
    """A null victim is an outsider under the rules that have a victim, and otherwise nobody."""
    return alert.victim is None and alert.rule in RULES and RULES[alert.rule].has_victim


def _states_a_value(event: Event) -> bool:
    return event.branch is None and event.inspect and event.digest is not None


def _branches(events: list[Event]) -> list[Branch | None]:
    """The engine's record of each event's branch, as it stands after the last event."""
    engine = Engine()

    def ask(event: Event) -> Branch | None:
        if event.op not in ("fork", "commit", "abort"):  # all that matters is who sent it
            event = Event(event.namespace, "read", event.run, event.branch, key="", inspect=True)
        engine.feed(event, 0.0)
        return engine.spaces[event.namespace].named(event.run, event.branch)

    return [None if event.branch is None else ask(event) for event in events]


def _lane(alert: Alert, event: Event, wording: Wording) -> Swimlane:
    if event.branch is None:
        return Swimlane(None, None, "victim" if harms_an_outsider(alert) else None)
    roles: dict[object, Literal["culprit", "victim"]] = {
        (alert.victim_run, alert.victim): "victim",
        (alert.culprit_run, alert.culprit): "culprit",
    }
    role = roles.get((event.run, event.branch))
    return Swimlane(wording.name(event.run), wording.name(event.branch), role)


def stands_alone(alert: Alert) -> bool:
    """Whether `rollwatch check` finds the rule in the evidence. No excerpt can show a silence."""
    return any(found.rule == alert.rule for found in judge(alert.evidence, alert.detected_at))


def evidence_lines(alerts: Iterable[Alert]) -> Iterator[str]:
    """One piece of JSON Lines for each alert, for `rollwatch check`.

    Each alert's evidence is an excerpt that holds when it is judged alone. Mixed together, excerpts
    would be a history that never happened, so a namespace that is taken gets a number after it.
    """
    taken: set[str] = set()
    for number, alert in enumerate(alerts, 1):
        namespace, suffix = alert.namespace, f"#{number}"
        while namespace in taken:
            stem = alert.namespace.encode()[: MAX_NAME_BYTES - len(suffix)]
            namespace = stem.decode(errors="ignore") + suffix
            suffix += "#"
        taken.add(namespace)
        events = [replace(event, namespace=namespace) for event in alert.evidence]
        if alert.rule in SPREAD_RULES:
            continue  # it has no events of its own; the incident's trace is its proof
        if alert.event_class != "hazard" and not stands_alone(alert):
            events.append(_caution(alert))
        yield "".join(f"{event_to_json(event)}\n" for event in events)


def _caution(alert: Alert) -> Event:
    """A commit whose `count` is wrong, so that `check` calls the excerpt unverified, not clean."""
    run = f"CAUTION: these events alone do not show the {alert.rule}"
    branch = f"the excerpt of {alert.id}"
    return Event(run, "commit", run, branch, count=1, labels={"alert": alert.summary[:1000]})
