"""The bodies of the API's requests and replies, from which its OpenAPI document is made.

Docstrings and descriptions are published there, and the names too, without the ending `Json`.
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from monitor.incidents.json_types import BatchOutcomeJson, KeyNameJson, PlanJson, StandingJson, Time
from monitor.incidents.state import MAX_NAME, MAX_NOTE, State
from monitor.server.body import MAX_REPORTED

# These limits are only published here. `check_words` enforces them, once it has stripped the text.
_Name = Annotated[str, Meta(extra_json_schema={"minLength": 1, "maxLength": MAX_NAME})]
_Note = Annotated[str, Meta(extra_json_schema={"maxLength": MAX_NOTE})]
_NextPage = Annotated[str | None, Meta(description="The path of the next page.")]


class Leftover(Struct, forbid_unknown_fields=True):
    namespace: str
    key: str


class IncidentChange(Struct, forbid_unknown_fields=True):
    by: _Name
    note: _Note = ""
    accept: Annotated[
        list[Leftover], Meta(description="Only to resolve: leftovers that may stay.")
    ] = []


class BatchChange(Struct, forbid_unknown_fields=True):
    matching: Annotated[str, Meta(description="As `q`. It must have a word.")]
    by: _Name
    note: _Note = ""
    yes: Annotated[bool, Meta(description="Without it, nothing is changed.")] = False
    as_of: Annotated[
        str, Meta(description="Of an earlier answer, to change only what that counted.")
    ] = ""


class ListedAlertJson(TypedDict):
    id: str
    rule: str
    summary: str


class RootCauseJson(ListedAlertJson):
    namespace: str
    culprit_run: str | None


class IncidentJson(StandingJson):
    lost_alerts: Annotated[
        bool, Meta(description="Older ones went, to stay within `console_memory`.")
    ]
    root_cause: RootCauseJson


class PastChangeJson(TypedDict):
    state: State
    at: Time
    by: str
    note: str
    accepted: list[KeyNameJson]


class IncidentDetailJson(IncidentJson):
    plan: PlanJson
    history: list[PastChangeJson]
    alert_list: Annotated[
        list[ListedAlertJson],
        Meta(description="As `--format json` prints them, the root cause first."),
    ]
    next: _NextPage


class HealthJson(TypedDict):
    """An empty list is an all-clear only if `level` is `good`."""

    level: Literal["good", "warn", "bad"]
    headline: str
    detail: str


class IncidentListJson(TypedDict):
    incidents: list[IncidentJson]
    total: int
    next: _NextPage
    health: HealthJson


class BatchJson(BatchOutcomeJson):
    as_of: str


class TraceProgressJson(TypedDict):
    read: int
    total: int


class AcceptedJson(TypedDict):
    accepted: int
    ignored_fields: Annotated[list[str], Meta(max_length=MAX_REPORTED)]


class BadLineJson(TypedDict):
    line: int
    cause: str


class RefusalJson(TypedDict):
    error: str
    bad_lines: NotRequired[Annotated[list[BadLineJson], Meta(max_length=MAX_REPORTED)]]
