"""rollwatch: catches rollbacks that only look clean."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monitor.sdk.branches import Branch, Run
    from monitor.sdk.errors import (
        ByzantineRollbackViolation,
        RollbackContaminationError,
        RollbackDivergenceError,
        RollbackError,
        RolledBackElsewhere,
        SpeculativeSiblingDivergence,
        UnreportableCommand,
    )
    from monitor.sdk.instrument.process import instrument
    from monitor.sdk.report.digests import ABSENT
    from monitor.sdk.watch import Watch

__all__ = [
    "ABSENT",
    "Branch",
    "ByzantineRollbackViolation",
    "RollbackContaminationError",
    "RollbackDivergenceError",
    "RollbackError",
    "RolledBackElsewhere",
    "Run",
    "SpeculativeSiblingDivergence",
    "UnreportableCommand",
    "Watch",
    "instrument",
]

_MODULES = {"ABSENT": "report.digests", "Branch": "branches", "Run": "branches", "Watch": "watch"}
_MODULES["instrument"] = "instrument.process"

if not TYPE_CHECKING:
    # Every command imports this package, and most have no use for the SDK.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"monitor.sdk.{_MODULES.get(name, 'errors')}"), name)

    def __dir__():
        return [*globals(), *__all__]
