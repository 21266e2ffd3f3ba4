"""What the `watch` fixture of pytest_rollwatch.py makes of a test's events."""

import time
import warnings
from collections.abc import Iterable, Iterator
from secrets import token_hex
from typing import Any

from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.present.terminal import format_alert
from monitor.sdk.errors import RollbackError
from monitor.sdk.watch import Watch
from monitor.settings import load_settings

_MOST_SHOWN = 10


class UnverifiedRollbackWarning(UserWarning):
    """The test's events prove neither damage nor a clean rollback."""


class Trial:
    """One test's watch, and the verdict that `rollwatch check` would give on its events."""

    def __init__(self, expect: str | Iterable[str] = (), **options: Any) -> None:
        self._expected = {expect} if isinstance(expect, str) else set(expect)
        self._missing = self._expected.copy()
        self._settings = options.pop("settings", None) or load_settings()
        self._events: list[Event] = []
        self._judged = 0
        self._said: set[str] = set()
        options.setdefault("stream", False)
        options.setdefault("on_alert", lambda alert: None)  # the report has them
        options.setdefault("digest_key", self._settings.digest_key or token_hex(16))
        self.watch = Watch(settings=self._settings, **options)
        self.watch._core.reporter.outlets.append(self._events.append)

    def _news(self) -> list[Alert]:
        self.watch.close()
        if self._judged == len(self._events):
            return []
        events, self._judged = self._events.copy(), len(self._events)
        engine = Engine(timing=self._settings.timing, policy=self._settings.policy)
        news = [each for each in judge(events, time.time(), engine) if each.id not in self._said]
        self._said.update(each.id for each in news)
        return news

    def complaint(self) -> str:
        """About the events since it was last asked. Empty if there is no damage."""
        damage = []
        for alert in self._news():
            if alert.rule in self._expected:
                self._missing.discard(alert.rule)
            elif alert.event_class == "byzantine_rollback":
                damage.append(alert)
            elif alert.event_class == "unverified_rollback":
                warnings.warn(UnverifiedRollbackWarning(_drawn([alert])), stacklevel=1)
        missing, self._missing = sorted(self._missing), set()
        absent = [f"rollwatch expected {rule}, and did not find it." for rule in missing]
        return "\n\n".join([_drawn(damage), *absent] if damage else absent)

    def explain(self, error: BaseException) -> Iterator[tuple[str, str]]:
        """The sections to add to the report of a test that raised."""
        if isinstance(error, RollbackError):
            yield "rollwatch refusal", _drawn(error.alerts)
        self.cut_short()
        if complaint := self.complaint():
            yield "rollwatch", complaint

    def cut_short(self) -> None:
        """A test that did not reach its end owes no alert."""
        self._missing.clear()


def _drawn(alerts: list[Alert]) -> str:
    more = [f"and {len(alerts) - _MOST_SHOWN:,} more"] if len(alerts) > _MOST_SHOWN else []
    return "\n\n".join([*map(format_alert, alerts[:_MOST_SHOWN]), *more])
