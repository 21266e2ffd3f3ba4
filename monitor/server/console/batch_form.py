"""The form that acknowledges or resolves all the incidents that match a search."""

from collections.abc import Mapping
from urllib.parse import urlencode

from monitor.incidents.plan import gravity_of
from monitor.present.html.card import retry_chip
from monitor.present.html.markup import Content, name, tag
from monitor.present.plan import batch_summary
from monitor.present.terminal import counted
from monitor.server.console.change_form import TITLES, refusal_banner, render_form
from monitor.server.console.desk import Batch
from monitor.server.console.incident import incident_title
from monitor.server.console.listing import ListQuery, as_of, incident_path

_LISTED = 10


def render_batch_form(
    batch: Batch, query: ListQuery, verb: str, given: Mapping[str, str], error: Exception | None
) -> Content:
    back = "/?" + urlencode(query.fields)
    if not batch.incidents:
        heading = tag("h1", f"No incident is left to {TITLES[verb].lower()}")
        return tag("div.panel.empty", heading, tag("p", tag("a", "Back to the list", href=back)))
    ranked = sorted(batch.incidents, key=lambda each: gravity_of(each.plan), reverse=True)
    action = f"{TITLES[verb]} {counted(len(ranked), 'incident')}"
    terms = [name(term) for term in query.wanted if term]
    rows = (
        tag(
            "li", retry_chip(each.plan), tag("a", incident_title(each), href=incident_path(each.id))
        )
        for each in ranked[:_LISTED]
    )
    pinned = query.fields | {"as_of": as_of(batch.snapshot)}
    return [
        tag("div", tag("h1", action), tag("p.kicker", "All that match", terms) if terms else None),
        refusal_banner(error),
        tag(
            "section.panel",
            tag("p.kicker", "The worst advice", retry_chip(ranked[0].plan)),
            tag("p", batch_summary([each.plan for each in ranked])),
            id="batch",
        ),
        render_form(verb, action, given, back, action="?" + urlencode(pinned)),
        tag("h2", "The gravest of them") if len(ranked) > _LISTED else None,
        tag("ul.rows.contents", rows),
    ]
