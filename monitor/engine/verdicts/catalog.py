"""What a rule must declare, and every rule that has been declared."""

from collections.abc import Callable
from dataclasses import dataclass
from string import Formatter
from typing import Final, Literal, NamedTuple, get_args

from monitor.model.alert import Action, EventClass, Severity
from monitor.model.event import Event

Refusal = Literal[
    "RepeatedEffectError",
    "ByzantineRollbackViolation",
    "RollbackDivergenceError",
    "RollbackContaminationError",
    "SpeculativeSiblingDivergence",
]

Topic = Literal["leftover", "erasure", "missing_events", "unseen_write"]

CLASS_TITLES: dict[EventClass, str] = {
    "byzantine_rollback": "Byzantine rollback",
    "unverified_rollback": "Unverified rollback",
    "hazard": "Hazard",
}
NO_RETRY: frozenset[Action] = frozenset({"invalidate_subtree", "invalidate_tree", "compensate"})
_BLANKS = {None, "culprit", "victim", "subject", "keys", "detail", "redo", "invalidate"}


class Captions(NamedTuple):
    """A timeline notes the cause and the effect, with the verb on the arrow between them."""

    cause: str
    verb: str = ""
    effect: str = ""


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """Declare a `Damage`, an `Unverified` or a `Hazard`, which adds it to `RULES`."""

    name: str
    event_class: EventClass
    action: Action
    refusal: Refusal | None = None
    title: str
    sentence: str
    captions: Captions
    meaning: str
    remedy: str
    blind_spot: str
    has_victim: bool = False  # if so, an alert with no victim has harmed an outsider
    topic: Topic | None = None  # the guard picks alerts by this, and not by a rule's name
    yields_to: "Rule | None" = None  # this rule is not raised if the culprit broke that one too
    per_key: bool = False  # each key gets an alert of its own
    needs_order: bool = True  # false if its proof holds in whatever order the events came
    needs_everyone: bool = False  # another process's missing events could overturn it
    # Settled history is archived, so a rule that reads behind a key's last value must say so.
    # For an event, this gives the earliest `seq` of its key's steps that the rule may read.
    looks_back: Callable[[Event], int | None] | None = None

    def __post_init__(self) -> None:
        runbook = (self.meaning, self.remedy, self.blind_spot)
        checks = {
            "a name of its own": self.name.isidentifier() and self.name not in RULES,
            "a known event_class": self.event_class in CLASS_TITLES,
            "a known action": self.action in get_args(Action),
            "a known refusal, as all damage does": self.refusal in get_args(Refusal)
            or (self.refusal is None and self.event_class != "byzantine_rollback"),
            "all of its texts": all((self.title, self.sentence, self.captions.cause, *runbook)),
            "a sentence with known blanks": all(
                blank in _BLANKS for _, blank, _, _ in Formatter().parse(self.sentence)
            ),
        }
        if lacking := [what for what, holds in checks.items() if not holds]:
            raise TypeError(f"the rule {self.name} needs {', and '.join(lacking)}")
        RULES[self.name] = self
        if self.looks_back is not None:
            _LOOKS_BACK.append(self.looks_back)

    @property
    def severity(self) -> Severity:
        if self.event_class == "byzantine_rollback":
            return "error" if self.action == "repair" else "critical"
        return "info" if self.event_class == "hazard" else "warning"


@dataclass(frozen=True, kw_only=True, eq=False)
class Damage(Rule):
    """The events prove harm. It pages."""

    event_class: EventClass = "byzantine_rollback"


@dataclass(frozen=True, kw_only=True, eq=False)
class Unverified(Rule):
    """The events fit both harm and health. It warns."""

    event_class: EventClass = "unverified_rollback"
    action: Action = "investigate"


@dataclass(frozen=True, kw_only=True, eq=False)
class Hazard(Rule):
    """No harm came of it this time."""

    event_class: EventClass = "hazard"
    action: Action = "none"


RULES: Final[dict[str, Rule]] = {}
_LOOKS_BACK: Final[list[Callable[[Event], int | None]]] = []


def earliest_seq_needed(event: Event) -> int | None:
    """How far any rule looks back in judging the event. None if the last value is enough."""
    earliest = None
    for looks_back in _LOOKS_BACK:
        if (seq := looks_back(event)) is not None and (earliest is None or seq < earliest):
            earliest = seq
    return earliest
