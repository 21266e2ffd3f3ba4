"""The form that acknowledges, resolves or reopens an incident."""

from collections.abc import Iterable, Mapping
from hashlib import blake2b
from operator import attrgetter

from msgspec import msgpack

from monitor.incidents.state import MAX_NAME, MAX_NOTE
from monitor.present.html.card import retry_chip
from monitor.present.html.markup import Content, Html, as_typed, tag
from monitor.present.html.page import Status, banner, live
from monitor.present.plan import what_is_left
from monitor.present.words import UserText
from monitor.server.console.desk import IncidentView
from monitor.server.console.incident import incident_title, loss_warning, render_spread
from monitor.server.console.listing import incident_path, state_chip
from monitor.trace.result import HarmedKey

TITLES = {"ack": "Acknowledge", "resolve": "Resolve", "reopen": "Reopen"}
_MAX_OFFERED = 1000
_PURPOSES = {
    "ack": "Tells the others that you are on it. Worse news opens it again.",
    "resolve": "Closes its pages, and tells the SIEM. A new alert opens it again.",
    "reopen": "Puts it back among the open incidents.",
}


def render_change_form(
    incident: IncidentView,
    verb: str,
    given: Mapping[str, str],
    ticked: Iterable[str] = (),
    error: Exception | None = None,
) -> Content:
    """`given` and `ticked` are what an earlier submission sent, and `error` is why it failed."""
    path, plan, resolves = incident_path(incident.id), incident.plan, verb == "resolve"
    seen = {
        "last_seen": max(incident.alerts, key=attrgetter("arrival")).id,
        "last_change": incident.last_change,
    }
    left = tag("span", f"{what_is_left(plan)}.") if what_is_left(plan) else None
    return [
        tag(
            "div", tag("h1", TITLES[verb]), tag("p", tag("a", incident_title(incident), href=path))
        ),
        refusal_banner(error),
        live("p.kicker", "standing", state_chip(incident.standing), retry_chip(plan), left),
        loss_warning(incident),
        render_form(
            verb,
            TITLES[verb],
            given,
            path,
            [tag("input", type="hidden", name=field, value=text) for field, text in seen.items()],
            live("div", "leftovers", _offer(incident, set(ticked))) if resolves else None,
        ),
        live("section.panel", "spread", render_spread(incident)) if resolves else None,
    ]


def refusal_banner(error: Exception | None) -> Html | None:
    return banner(Status("bad", "That did not work:", f"{error}.")) if error else None


def render_form(
    verb: str,
    button: str,
    given: Mapping[str, str],
    back: str,
    *fields: Content,
    action: str | None = None,
) -> Html:
    by = tag(
        "input",
        name="by",
        value=as_typed(given.get("by", "")),
        required=True,
        maxlength=str(MAX_NAME),
        autocomplete="name",
    )
    # A browser drops the first line break of a text area.
    text = as_typed("\n" + given.get("note", ""))
    return tag(
        "form.panel",
        tag("label", "Your name", by),
        tag("label", "Note", tag("textarea", text, name="note", rows="3", maxlength=str(MAX_NOTE))),
        fields,
        tag("p.muted", _PURPOSES[verb]),
        tag(
            "div.tools.submit", tag("button.primary", button), tag("a.button", "Cancel", href=back)
        ),
        method="post",
        action=action,
    )


def ticked_leftovers(incident: IncidentView, ticked: Iterable[str]) -> list[tuple[str, str]]:
    """Raises ValueError if one is not on offer."""
    offered = _offered(incident)
    if not offered.keys() >= set(ticked):
        raise ValueError("the leftovers are no longer those that you saw; look again")
    return [(offered[each].namespace, offered[each].key) for each in ticked]


def _offered(incident: IncidentView) -> dict[str, HarmedKey]:
    """Names each leftover by a hash, because a form cannot carry every key as it is."""
    plan = incident.plan
    keys = [key for key in (*plan.compensate.left, *plan.repair.left) if key.acceptable]
    return {
        blake2b(
            msgpack.encode((key.namespace, key.key, key.digest)), digest_size=8
        ).hexdigest(): key
        for key in keys[:_MAX_OFFERED]
    }


def _offer(incident: IncidentView, ticked: set[str]) -> Html | None:
    """Names are not shortened here, since the user must know exactly which key is accepted."""

    def whole(text: str) -> UserText:
        return UserText(text, text or '""')

    boxes = [
        tag(
            "label.choice",
            tag("input", type="checkbox", name="accept", value=code, checked=code in ticked),
            tag("span", whole(key.key), " ", tag("span.where", "in ", whole(key.namespace))),
            id=f"accept-{code}",
        )
        for code, key in _offered(incident).items()
    ]
    if not boxes:
        return None
    purpose = tag(
        "p.muted", "An accepted value counts as right, so its next readers raise no alert."
    )
    return tag("fieldset", tag("legend", "Accept leftovers"), purpose, tag("div.long", boxes))
