"""What only a trace can find, since it spans namespaces. `rollwatch serve` raises these."""

from monitor.engine.verdicts.catalog import Captions, Damage

_BLIND_SPOT = (
    "Incidents that no `rollwatch serve` is following, or that are past its limits. Events show "
    "what a branch read, and not what it did with it."
)

SPREAD_TO_EFFECT = Damage(
    name="spread_to_effect",
    action="compensate",
    refusal="RollbackContaminationError",
    has_victim=True,
    title="The damage reached what cannot be undone",
    sentence="the damage has spread to {victim}, which then made the effect {keys}; compensate "
    "it and follow the incident's plan before any retry.",
    captions=Captions("Cannot be undone"),
    meaning="A branch that an incident has harmed, at any distance, went on to do something "
    "marked `irreversible`, such as a payment or an email.",
    remedy="**Do not retry.** Follow the incident's plan: compensate the effect, repair the keys "
    "so that no more branches are misled, and only then run the branches again.",
    blind_spot=_BLIND_SPOT,
)
SPREAD_FORBIDS_RETRY = Damage(
    name="spread_forbids_retry",
    action="repair",
    refusal="RollbackContaminationError",
    title="The damage spread, so a retry is not safe",
    sentence="the damage has spread further than its alerts show; {detail}.",
    captions=Captions("Holds a bad value"),
    meaning="An incident's alerts gave better advice than its trace does. Usually a harmed branch "
    "stored a result, which a retry would build on.",
    remedy="Follow the incident's plan, and not the advice of its earlier alerts.",
    blind_spot=_BLIND_SPOT,
)
SPREAD_RULES = frozenset({SPREAD_TO_EFFECT.name, SPREAD_FORBIDS_RETRY.name})
