"""The shapes of the JSON that the commands print and the API returns.

The OpenAPI document is made from these types. Their docstrings and descriptions are published in
it, and their names too, without the ending `Json`.
"""

from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta

from monitor.incidents.state import State
from monitor.model.alert import Retry

Time = Annotated[float, Meta(description="Epoch seconds.")]


class KeyNameJson(TypedDict):
    namespace: str
    key: str


class BranchNameJson(TypedDict):
    run: str
    branch: str


class AdviceJson(TypedDict):
    retry: Annotated[Retry, Meta(description="The advice of its plan.")]
    repaired: Annotated[bool, Meta(description="Nothing is left to do.")]
    traced: Annotated[
        bool, Meta(description="Until it is, `retry` is not `safe`, and may get worse.")
    ]


class KeyTaskJson(KeyNameJson):
    how: str
    run: str
    branch: str
    unconfirmed: NotRequired[Annotated[bool, Meta(description="Only of an effect.")]]
    put_back: NotRequired[str | None]
    take_out: NotRequired[list[BranchNameJson]]


class BranchTaskJson(BranchNameJson):
    how: str
    turn: int
    with_parent: bool
    irreversible: bool


class PlanJson(AdviceJson):
    """Take the four steps in this order."""

    compensate: list[KeyTaskJson]
    repair: list[KeyTaskJson]
    discard: list[BranchTaskJson]
    run_again: list[BranchTaskJson]


class TaskCountsJson(TypedDict):
    compensate: int
    repair: int
    discard: int
    run_again: int


class StandingJson(AdviceJson):
    incident: str
    state: State
    reopened: Annotated[bool, Meta(description="By an alert, since the last change.")]
    at: Time | None
    by: str | None
    note: str | None
    to_do: TaskCountsJson
    alerts: int
    first_detected_at: Time
    last_detected_at: Time


class BatchOutcomeJson(TypedDict):
    count: int
    retry: Annotated[Retry | None, Meta(description="The worst advice.")]
    repaired: int
    state: State
    changed: bool


class HarmJson(TypedDict):
    hops: int
    how: str
    path: Annotated[list[dict[str, str]], Meta(description="Names of keys and of branches.")]
    repaired_by: NotRequired[str]


class HarmedKeyJson(KeyNameJson, HarmJson):
    pass


class HarmedBranchJson(BranchNameJson, HarmJson):
    irreversible: bool


class TraceJson(TypedDict):
    """As `rollwatch trace --format json` prints it."""

    incident: str
    plan: PlanJson
    branches: list[HarmedBranchJson]
    keys: list[HarmedKeyJson]
    effects: list[HarmedKeyJson]
    complete: bool
    missing: list[str]
    undecided: list[HarmedBranchJson]
    invalidated: list[HarmedBranchJson]
    read_outside: list[KeyNameJson]
    repaired_branches: list[HarmedBranchJson]
    repaired_keys: list[HarmedKeyJson]
    events: int
    looked_from: Time | None
    looked_until: Time | None
