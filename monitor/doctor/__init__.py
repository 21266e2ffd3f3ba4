"""Looks at the services as the worker would, changes nothing, and says what to change."""

from typing import Literal, NamedTuple


class Diagnosis(NamedTuple):
    level: Literal["ok", "info", "warn", "fail"]  # a failure breaks a guarantee; a warning, might
    text: str
    remedy: str = ""
