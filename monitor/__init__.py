"""rollwatch: catches rollbacks that only look clean."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from monitor.sdk.adapters.base import Adapter, SharedAdapter
    from monitor.sdk.adapters.loans import Kept
    from monitor.sdk.adapters.versions import VersionedAdapter
    from monitor.sdk.branches import Branch, Run
    from monitor.sdk.errors import (
        ByzantineRollbackViolation,
        RepeatedEffectError,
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
    "Adapter",
    "Branch",
    "ByzantineRollbackViolation",
    "Kept",
    "RepeatedEffectError",
    "RollbackContaminationError",
    "RollbackDivergenceError",
    "RollbackError",
    "RolledBackElsewhere",
    "Run",
    "SharedAdapter",
    "SpeculativeSiblingDivergence",
    "UnreportableCommand",
    "VersionedAdapter",
    "Watch",
    "instrument",
]

_MODULES = {
    "ABSENT": "report.digests",
    "Adapter": "adapters.base",
    "Branch": "branches",
    "Kept": "adapters.loans",
    "Run": "branches",
    "SharedAdapter": "adapters.base",
    "VersionedAdapter": "adapters.versions",
    "Watch": "watch",
    "instrument": "instrument.process",
}

if not TYPE_CHECKING:
    # Every command imports this package, and most have no use for the SDK.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"monitor.sdk.{_MODULES.get(name, 'errors')}"), name)

    def __dir__():
        return [*globals(), *__all__]
