"""What the handlers share: a page, a redirect, a refusal as JSON, and reading a form."""

import json
from collections.abc import Mapping

from aiohttp import web

from monitor.present.html.markup import Content, tag
from monitor.present.html.page import brand, document
from monitor.server.api_types import BadLineJson, RefusalJson


def page(title: str, *content: Content, corner: Content = None, status: int = 200) -> web.Response:
    masthead = tag("header.masthead", brand("/"), corner)
    text = document(title, masthead, tag("main", content))
    return web.Response(text=text, content_type="text/html", status=status)


def problem(
    status: int,
    error: str,
    headers: Mapping[str, str] | None = None,
    bad_lines: list[BadLineJson] | None = None,
) -> web.Response:
    body = RefusalJson(error=error)
    if bad_lines is not None:
        body["bad_lines"] = bad_lines
    return web.json_response(body, status=status, headers=headers)


def refusal(kind: type[web.HTTPError], error: str) -> web.HTTPError:
    """A `problem` that can be raised."""
    return kind(text=json.dumps(RefusalJson(error=error)), content_type="application/json")


def redirect(path: str) -> web.Response:
    return web.Response(status=303, headers={"Location": path})


async def read_form(request: web.Request) -> dict[str, list[str]]:
    if request.content_type != "application/x-www-form-urlencoded":
        raise refusal(web.HTTPUnsupportedMediaType, "use the console's form")
    try:
        form = await request.post()
    except (ValueError, LookupError, web.RequestPayloadError):
        raise refusal(web.HTTPBadRequest, "the form is not readable text") from None
    return {field: list(map(str, form.getall(field))) for field in set(form)}
