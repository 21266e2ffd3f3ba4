"""One byte string for each value, the same in every process and for every equal value."""

import marshal
from collections.abc import Mapping, Set
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType
from typing import Any

_AS_THEY_ARE = frozenset({str, int, bool, bytes, type(None)})
_TEXT, _FLOAT = frozenset({str}), frozenset({float})
_EXACT_INTEGERS = 2.0**53


def canonical(value: Any) -> bytes:
    """Raises whatever reading the value raises: TypeError for a lock, RecursionError for a cycle.

    Version 2 of marshal is the last that ignores which objects are shared or interned. For JSON
    values, the bytes are a public format: docs/events.md.
    """
    return marshal.dumps(value if type(value) in _AS_THEY_ARE else _plain(value), 2)


def _plain(value: Any) -> Any:
    """Lists and scalars stand for themselves. A tuple is something else, and starts with a tag."""
    kind = type(value)
    if kind in _AS_THEY_ARE:
        return value
    if kind is float:
        return _whole(value) if value.is_integer() else value if value == value else ("nan",)
    if kind is dict:
        return _mapping(value)
    if kind is list or kind is tuple:
        if _AS_THEY_ARE.issuperset(map(type, value)):
            return list(value)
        if _FLOAT.issuperset(map(type, value)) and _all_fractional(value):
            return list(value)  # an embedding, without a call for each number
        return list(map(_plain, value))
    return _rare(value)


def _whole(number: float) -> int:
    """The integer that its JSON text says. Postgres gives 1e23 back as 10**23, not int(1e23)."""
    return int(number) if abs(number) <= _EXACT_INTEGERS else int(Decimal(repr(number)))


def _all_fractional(numbers: list[float]) -> bool:
    total = sum(numbers)
    return total == total and not any(map(float.is_integer, numbers))


def _mapping(value: Mapping[Any, Any]) -> Any:
    if _TEXT.issuperset(map(type, value)):
        keys, values = sorted(value), []
        for key in keys:
            each = value[key]
            values.append(each if type(each) in _AS_THEY_ARE else _plain(each))
        return "map", keys, values
    pairs = [(_plain(key), _plain(each)) for key, each in value.items()]
    if all(type(key) is str for key, _ in pairs):
        pairs.sort(key=lambda pair: pair[0])
    else:
        pairs.sort(key=lambda pair: marshal.dumps(pair[0], 2))
    return "map", [key for key, _ in pairs], [each for _, each in pairs]


def _rare(value: Any) -> Any:
    match value:
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return _plain(float(value))
        case bytes() | bytearray() | memoryview():
            return bytes(value)
        case list() | tuple():
            return _plain(list(value))
        case Mapping():
            return _mapping(value)
        case Set():
            return "set", sorted(map(canonical, value))
        case Decimal() | Fraction():
            if float(value) == value and not float(value).is_integer():
                return float(value)
            top, bottom = value.as_integer_ratio()
            return top if bottom == 1 else ("ratio", top, bottom)
        case datetime():
            aware = value.utcoffset() is not None
            return "time", (value.astimezone(UTC) if aware else value).isoformat()
        case Enum():
            return "member", type(value).__qualname__, _plain(value.value)
        case PurePath():
            return "path", str(value)
        case type() | FunctionType() | BuiltinFunctionType():
            if "<lambda>" in value.__qualname__ or getattr(value, "__closure__", None):
                raise TypeError("its name does not tell it from others")
            return "name", value.__qualname__
    # Anything else is what pickle would rebuild it from.
    recipe = value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return "name", recipe
    make, arguments, state, items, pairs = (*recipe, None, None, None)[:5]
    return "object", _plain([make, arguments, state, list(items or ()), dict(pairs or ())])
