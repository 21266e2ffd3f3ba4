"""The policy's tables in the TOML file."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from monitor.config import values
from monitor.config.table import Table, read_table
from monitor.model.policy import DeclaredCall, Mute, Policy, Scope

_T = TypeVar("_T")
_CALL = re.compile(r"(?P<kind>\S+)\s+(?P<target>\S.*)")
_KINDS = ("tool", "mcp", "smtp")
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_CALL_FORMS = 'must be like "POST api.example.com/v1/charges", "mcp SERVER/TOOL" or "tool NAME"'


def read_policy(document: Table, path: Path) -> Policy:
    def each(name: str, read: Callable[[Table], _T]) -> Iterator[_T]:
        tables: object = document.get(name, lambda written: written, [])
        if not isinstance(tables, list):
            raise ValueError(f"write each {name} as a [[{name}]] table, with two brackets")
        for number, written in enumerate(tables, 1):
            with read_table(path, f"[[{name}]] number {number}:", written) as table:
                yield read(table)

    return Policy(
        mutes=tuple(each("mute", _mute)),
        evictable=tuple(each("evictable", _scope)),
        atomic=tuple(each("atomic", _scope)),
        effects=tuple(each("effect", _effect)),
    )


def _effect(table: Table) -> DeclaredCall:
    call, fields = table.get("call", _call), table.get("fields", values.list_of(values.text), ())
    compensates = table.get("compensates", values.list_of(_call), ())
    table.get("reason", values.text)
    table.refuse_unknown_keys()
    if call is None:
        raise ValueError(f"needs a call, which {_CALL_FORMS}")
    return DeclaredCall(call, fields, compensates)


def _call(value: object) -> str:
    """Converts it to the form in which calls are matched, so that a URL can be pasted as it is."""
    if not (parts := _CALL.fullmatch(values.text(value))):
        raise ValueError(_CALL_FORMS)
    kind, target = parts.groups()
    if kind.lower() in _KINDS:
        return f"{kind.lower()} {target}"
    if not any(fnmatchcase(method, kind.upper()) for method in _METHODS):
        raise ValueError(_CALL_FORMS)
    if re.search(r"\?[^/]*=", target):
        raise ValueError("must have no query, since a call is matched without its own")
    host, _, path = re.sub(r"(?i)^https?://", "", target).partition("/")
    if not host or "@" in host:
        raise ValueError("must start with a host, with no user or password, or with *")
    host = re.sub(r":(80|443)$", "", host.lower())
    if not path and not host.endswith("*"):
        return f"{kind.upper()} {host}/"
    return f"{kind.upper()} {host}/{path}".removesuffix("/")


def _scope(table: Table) -> Scope:
    namespace, key, _ = (table.get(name, _pattern) for name in ("namespace", "key", "reason"))
    table.refuse_unknown_keys()  # first, since a misspelt key would be reported as a missing one
    # An omitted scope would silence the whole fleet, so that takes an explicit "*".
    if namespace is None and key is None:
        raise ValueError('needs a namespace or key pattern; namespace = "*" covers everything')
    return Scope(namespace=namespace or "*", key=key)


def _mute(table: Table) -> Mute:
    from monitor.engine.verdicts.catalog import RULES  # loads the engine, which is slow

    rules = table.get("rules", values.list_of(values.one_of(RULES)))
    until, reason = table.get("until", _moment), table.get("reason", values.text)
    scope = _scope(table)
    if rules is None:
        raise ValueError('needs the rules to mute, such as rules = ["RULE"]')
    if reason is None:
        raise ValueError("needs a reason, for whoever later wonders why no alert came")
    return Mute(
        namespace=scope.namespace, key=scope.key, rules=frozenset(rules), reason=reason, until=until
    )


def _pattern(value: str) -> str:
    return values.text(value) and value  # spaces at either end are part of it


def _moment(value: object) -> float:
    """A date alone is the start of that day, and no zone is UTC, so that all hosts agree."""
    try:
        moment = datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError("must be a date or time, such as 2027-01-31T18:00:00Z") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
