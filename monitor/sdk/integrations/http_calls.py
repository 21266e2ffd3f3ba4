"""What every HTTP client's integration shares. It is told of each request that goes on the wire."""

import re
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qsl, unquote

from msgspec import json

from monitor.sdk.instrument.calls import UNREADABLE
from monitor.sdk.integrations.base import Call, Observation, current_branch, settings, start_call

Headers = MutableMapping[str, Any]

_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_MODELS = re.compile(
    r"(?:/completions|/responses|/embeddings|^/v1/messages|[gG]enerateContent|/converse)$"
)
_BOUNDARY = re.compile(r'boundary="?([^";]+)')
_IDEMPOTENCY_HEADERS = ("idempotency-key", "x-idempotency-key", "paypal-request-id")
_TURNED_AWAY = (301, 307, 308, 501)


def start_request(
    method: str, host: str, port: int | None, target: str, headers: Headers, body: Callable[[], Any]
) -> Call:
    """`target` is the path with its query. `body` gives bytes or text, if it can be read."""
    path, _, query = target.partition("?")
    call, is_harmless = _describe(method, host, port, path)
    return start_call(
        call,
        lambda: _arguments(query, _header(headers, "content-type") or "", body()),
        idempotency_key=lambda: _header(headers, *_IDEMPOTENCY_HEADERS),
        is_harmless=is_harmless,
    )


def await_reply(
    call: Call, carrier: Headers | None, never_sent: tuple[type[Exception], ...], status: str
) -> Observation:
    """`carrier` is the headers, if they are to carry the branch. `status` names the attribute."""
    try:
        if carrier is None:
            response = yield
        else:
            with carrying_branch(carrier):
                response = yield
    except never_sent:
        call.failed()
    except BaseException:
        call.unanswered()
    else:
        end_request(call, getattr(response, status))


def end_request(call: Call, status: int) -> None:
    """After a 5xx, or a 302, the server may or may not have acted."""
    if 200 <= status < 300 or status == 303:
        call.done()
    elif 400 <= status < 500 or status in _TURNED_AWAY:
        call.failed()
    else:
        call.unanswered()


def wants_baggage(host: str, port: int | None) -> bool:
    return _is_own_service(host, port) and current_branch() is not None


@contextmanager
def carrying_branch(headers: Headers) -> Iterator[None]:
    """The application may use the same headers again, so they are put back."""
    from monitor.sdk.instrument.baggage import with_branch

    name = next((name for name in headers if str(name).lower() == "baggage"), "baggage")
    before, branch = headers.get(name), current_branch()
    assert branch is not None
    headers[name] = with_branch(_header(headers, "baggage"), branch)
    try:
        yield
    finally:
        if before is None:
            del headers[name]
        else:
            headers[name] = before


@lru_cache(256)
def _is_own_service(host: str, port: int | None) -> bool:
    names = (host.lower(), _address(host, port))
    return any(fnmatchcase(name, own) for own in settings().baggage_hosts for name in names)


@lru_cache(1024)
def _describe(method: str, host: str, port: int | None, path: str) -> tuple[str, bool]:
    method, path = method.upper(), unquote(path).rstrip("/") or "/"
    is_harmless = method in _SAFE_METHODS or bool(_MODELS.search(path))
    return f"{method} {_address(host, port)}{path}", is_harmless


def _address(host: str, port: int | None) -> str:
    host = host.lower().strip("[]")
    host = f"[{host}]" if ":" in host else host
    return host if port in (None, 80, 443) else f"{host}:{port}"


def _header(headers: Headers, *names: str) -> str | None:
    """One pass is quicker than to ask for each name, and urllib3's plain dict needs it anyway."""
    for name in headers:
        if (name if type(name) is str else _text(name)).lower() in names:
            return None if (value := headers[name]) is None else _text(value)
    return None


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _arguments(query: str, content_type: str, body: object) -> object:
    """The fields of the query and the body by name, whatever their order or spacing."""
    if isinstance(body, str):
        data = body.encode(errors="surrogatepass")
    elif body is None or isinstance(body, (bytes, bytearray)):
        data = bytes(body or b"")
    else:
        return UNREADABLE
    parsed = _parse(content_type, data)
    fields = parsed if isinstance(parsed, dict) else {"": parsed}
    return {**(asked := _form(query)), **fields, "?": asked} if query else fields


def _parse(content_type: str, data: bytes) -> object:
    if "x-www-form-urlencoded" in content_type.lower():
        return _form(data.decode("latin-1"))
    if boundary := _BOUNDARY.search(content_type):  # it is random, for each request
        return data.replace(boundary[1].encode(), b"")
    try:
        return json.decode(data)
    except (ValueError, RecursionError):
        return data


def _form(text: str) -> dict[str, object]:
    fields: dict[str, list[str]] = {}
    for name, value in parse_qsl(text, keep_blank_values=True, encoding="latin-1"):
        fields.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in fields.items()}
