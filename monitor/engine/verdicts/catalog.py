"""What a rule must declare, and every rule that has been declared."""

from dataclasses import dataclass
from string import Formatter
from typing import Literal, NamedTuple, get_args

from monitor.model.alert import Action, EventClass, Severity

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
    """Making one adds it to `RULES`. CONTRIBUTING.md explains each field."""

    name: str
    event_class: EventClass
    action: Action
    refusal: Refusal | None
    title: str
    sentence: str
    captions: Captions
    meaning: str
    remedy: str
    blind_spot: str
    has_victim: bool = False  # if so, an alert with no victim has harmed an outsider
    topic: Topic | None = None  # for the guard, which names no rule
    yields_to: "Rule | None" = None  # it is not said of a culprit that broke that rule too
    per_key: bool = False  # each key gets an alert of its own
    needs_order: bool = True  # false if its proof holds in whatever order the events came
    needs_everyone: bool = False  # another process's missing events could overturn it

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

    @property
    def severity(self) -> Severity:
        if self.event_class == "byzantine_rollback":
            return "error" if self.action == "repair" else "critical"
        return "info" if self.event_class == "hazard" else "warning"


RULES: dict[str, Rule] = {}
