"""The guard's refusals, and what else the SDK raises into an application."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, get_args

from monitor.engine.verdicts.catalog import RULES, Refusal
from monitor.model.alert import Alert, BranchName
from monitor.model.text import printable


class RollbackError(Exception):
    """`alert` is what the monitor would say if the act went ahead, and `alerts` all of it."""

    is_pending = False  # it rests only on writers that are undecided, so waiting may mend it

    def __init__(self, message: str, alerts: Sequence[Alert]) -> None:
        super().__init__(message)
        self.alerts = list(alerts)
        self.alert = self.alerts[0]

    @property
    def invalidate(self) -> list[BranchName]:
        return list(dict.fromkeys(name for alert in self.alerts for name in alert.invalidate))

    @property
    def retry_safe(self) -> bool:
        return all(alert.retry_safe for alert in self.alerts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.alerts), self.__dict__


class RollbackContaminationError(RollbackError):
    """A commit rests on a write that was rolled back, or still may be. Run the branch again."""


class UnrepeatableContaminationError(RollbackContaminationError, RuntimeError):
    """The same, of a branch that did what cannot be undone. Do not run it again."""


# That one and the next four are RuntimeErrors, which LangGraph's retry policy leaves alone.
class ByzantineRollbackViolation(RollbackError, RuntimeError):
    """A rollback would erase a survivor's write, or has. Invalidate; do not retry."""


class RollbackDivergenceError(RollbackError, RuntimeError):
    """A rollback would leave a loser's write behind, or bring one back."""


class SpeculativeSiblingDivergence(RollbackError, RuntimeError):
    """A loser advanced a shared log, and no replay shows that this made no difference."""


class RepeatedEffectError(RollbackError, RuntimeError):
    """An earlier attempt did this deed, or may have. The call was not made."""


class RolledBackElsewhere(RuntimeError):
    """Another process has rolled the branch back. Roll it back here too, and run it again."""


class UnreportableCommand(TypeError):
    """The command was not run, because it could be neither reported nor rolled back."""

    def __init__(self, what: str) -> None:
        super().__init__(what)
        self.what = what

    def __str__(self) -> str:
        return (
            f"watch.redis cannot report {self.what} inside a branch. Run it outside the branch, or "
            "on the plain client if it should stay whatever the outcome."
        )


_BY_NAME = {error.__name__: error for error in RollbackError.__subclasses__()}


def error_for(alert: Alert) -> type[RollbackError] | None:
    """None if its rule is no ground to refuse."""
    name = RULES[alert.rule].refusal
    return _BY_NAME[name] if name else None


def grounds(alerts: Iterable[Alert]) -> list[Alert]:
    """Those that the guard refuses for."""
    return [alert for alert in alerts if error_for(alert)]


def refusal(what: str, alerts: Sequence[Alert], pending: bool = False) -> RollbackError:
    """The exception for the gravest of `alerts`. `what` is a sentence that says what stopped."""
    gravest_first = [*get_args(Refusal), None]
    ranked = sorted(alerts, key=lambda alert: gravest_first.index(RULES[alert.rule].refusal))
    first, error = ranked[0], error_for(ranked[0]) or RollbackDivergenceError
    if error is RollbackContaminationError and first.retry == "never":
        error = UnrepeatableContaminationError
    made = error(f"{printable(what)} [{first.rule}] {first.summary}", ranked)
    made.is_pending = pending
    return made


class Objection(NamedTuple):
    alerts: list[Alert]
    is_pending: bool = False  # they are raised only if a writer that is undecided loses

    @property
    def is_final(self) -> bool:
        return bool(self.alerts) and not self.is_pending

    def refuse(self, what: str) -> None:
        """Raises, if there are any alerts. `what` says what stopped, with no full stop."""
        if self.alerts and self.is_pending:
            source = self.alerts[0].culprit
            what += f", which rests on {source!r}, still undecided. If that loses:"
            raise refusal(what, self.alerts, pending=True)
        if self.alerts:
            raise refusal(f"{what}.", self.alerts)
