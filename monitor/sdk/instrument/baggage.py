"""Carries a branch to the user's own services, in the W3C `baggage` header."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from secrets import token_hex
from urllib.parse import quote, unquote

from monitor.sdk.branches import Branch, Run
from monitor.sdk.core import EFFECTS, Core
from monitor.sdk.guard import outcomes
from monitor.sdk.guard.commit import commit

NAME = "rollwatch.branch"
_MEMBER = re.compile(rf"(?:^|,)\s*{re.escape(NAME)}\s*=\s*([^,;\s]*)[^,]*")
# Two names in hex, which no proxy or propagator spells otherwise, and the run's id.
_VALUE = re.compile(r"((?:[0-9a-f]{2}){1,1024})\.((?:[0-9a-f]{2}){1,1024})\.([^.]{1,1024})")


def with_branch(header: str | None, branch: Branch) -> str:
    """Add the branch to a header. It joins the namespace of effects, to report its end there."""
    core = branch.run.core
    core.join(core.channel(EFFECTS), branch)
    value = f"{branch.run.name.encode().hex()}.{branch.name.encode().hex()}.{quote(branch.run_id)}"
    others = _MEMBER.sub("", header or "").strip(", ")
    return f"{others},{NAME}={value}" if others else f"{NAME}={value}"


def child_of_caller(core: Core) -> Branch | None:
    """A child of the request's branch, if OpenTelemetry read the header and it is trusted."""
    get_baggage = getattr(sys.modules.get("opentelemetry.baggage"), "get_baggage", None)
    return _child(core, get_baggage(NAME)) if get_baggage and core.settings.baggage_hosts else None


@contextmanager
def entering(core: Core, header: str | None) -> Iterator[Branch | None]:
    member = _MEMBER.search(header or "")
    if (branch := _child(core, member and unquote(member[1]))) is None:
        yield None
        return
    try:
        with branch:
            yield branch
    except BaseException:
        outcomes.abort(core, [branch])
        raise
    commit(core, [branch], force=True)


def _child(core: Core, value: object) -> Branch | None:
    """Anyone can send the header, so a value that cannot be parsed is ignored."""
    if not isinstance(value, str) or not (parts := _VALUE.fullmatch(value)):
        return None
    try:
        name, parent = bytes.fromhex(parts[1]).decode(), bytes.fromhex(parts[2]).decode()
        branch = Run.named(core, name).branch(f"request-{token_hex(4)}")
    except ValueError:
        return None
    branch.parent_name, branch.run_id, branch.is_discovered = parent, quote(parts[3])[:256], True
    return branch
