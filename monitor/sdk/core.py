"""The state behind one `Watch`: who is acting, what each has sent, and how each has ended."""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from monitor.codec.validate import validate
from monitor.engine.verdicts.catalog import RULES
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event, Op
from monitor.sdk.errors import error_for
from monitor.sdk.guard.hold import Holds
from monitor.sdk.guard.local_engine import LocalEngine
from monitor.sdk.guard.partial_view import PartialView, is_guess
from monitor.sdk.report.digests import Digests
from monitor.sdk.report.reporter import Reporter, call_back
from monitor.sdk.tree import EFFECTS as EFFECTS
from monitor.sdk.tree import BranchState, Channel, Participant, RunState, State, subtrees
from monitor.settings import Settings

log = logging.getLogger("rollwatch")

KEPT_ALERTS = 1000
_REMIND_AFTER = 60.0  # seconds; far below any sensible `retention` at the worker
# How each status changes the number of a branch's effects. Any other write is one more.
_EFFECTS_ADDED = {"done": 0, "kept": 0, "failed": -1}
_ACTS = ("read", "write")
_callers: ContextVar[tuple[tuple["Core", BranchState], ...]] = ContextVar("rollwatch", default=())


def merge_labels(
    inherited: dict[str, str] | None, labels: Mapping[str, object] | None
) -> dict[str, str] | None:
    if not labels:
        return inherited
    merged = (inherited or {}) | {str(name): str(value) for name, value in labels.items()}
    return validate(Event("-", "fork", "-", "-", labels=merged)).labels


class Core:
    """An adapter's act comes to `emit`, which sends it to the outlets and the local engine.

    `lock` covers all of the SDK's state. A private store acts and reports under it, so `seq` is
    the true order of its acts.
    """

    def __init__(self, settings: Settings, digests: Digests, memory: int, guarded: bool) -> None:
        self.lock = threading.RLock()
        self.settings = settings
        self.digests = digests
        self.guarded = guarded
        self.reporter = Reporter(settings)
        self.engine = LocalEngine(settings, memory, self.announce, self.lock)
        self.view = PartialView(settings.timing.reorder_wait)
        self.holds = Holds(self.lock)
        self.labels: dict[str, str] | None = None
        self.hazards = False
        # Under `rollwatch run`, a new thread acts for the branch that started it.
        self.inherited_caller: Callable[[], BranchState | None] = lambda: None
        self._on_alert: Callable[[Alert], object] = _log_alert
        self.alerts: deque[Alert] = deque(maxlen=KEPT_ALERTS)
        self.runs: WeakValueDictionary[str, RunState] = WeakValueDictionary()
        # The branches that have been handed over, and whether each is in another process now.
        self.travelled: dict[BranchName, bool] = {}
        self.companions: dict[object, Any] = {}  # what adapters share; `wind_up` closes each
        self.effect_channels: dict[str, Channel] = {}  # held, so heartbeats go on between calls
        self._channels: WeakValueDictionary[str, Channel] = WeakValueDictionary()
        _cores.add(self)

    @property
    def on_alert(self) -> Callable[[Alert], object]:
        return self._on_alert

    @on_alert.setter
    def on_alert(self, callback: Callable[[Alert], object]) -> None:
        """It hears of each alert during the call that causes it, so nothing waits in a batch."""
        with self.lock:
            self.engine.judge_batch()
            self._on_alert, self.engine.is_batching = callback, False

    def caller(self) -> BranchState | None:
        """The innermost `with branch:` of this thread or task. None is an outsider."""
        for core, branch in reversed(_callers.get()):
            if core is self:
                return branch
        return self.inherited_caller()

    def enter(self, branch: BranchState) -> None:
        _callers.set((*_callers.get(), (self, branch)))

    def leave(self, branch: BranchState) -> None:
        # A reset token would not do, since several threads can be inside one branch.
        entered = _callers.get()
        last = len(entered) - 1
        while last >= 0 and entered[last][1] is not branch:
            last -= 1
        if last >= 0:
            _callers.set(entered[:last] + entered[last + 1 :])
        for store in tuple(branch.notes):
            store.leave(branch)

    def channel(self, name: str) -> Channel:
        with self.lock:
            if (channel := self._channels.get(name)) is None:
                channel = self._channels[name] = Channel(name)
            return channel

    def add(self, branch: BranchState) -> None:
        run = branch.run
        if not (branch.name.isascii() and 0 < len(branch.name) < 256):
            validate(Event("-", "fork", run.name, branch.name))
        with self.lock:
            if branch.name in run.undecided:
                raise ValueError(f"run {run.name!r} already has a branch {branch.name!r}")
            if self.runs.get(run.name) is not run:
                self.runs[run.name] = run
            branch.dropped_at_birth = self.reporter.dropped
            if branch.state != "lost":
                run.undecided[branch.name] = branch
                if branch.parent is not None:
                    branch.parent.children[branch] = None

    def find(self, name: BranchName) -> BranchState | None:
        """The undecided branch of that name."""
        run = self.runs.get(name.run)
        return run.undecided.get(name.branch) if run else None

    def stores_of(self, branches: Iterable[BranchState]) -> list[Participant]:
        """The stores of the branches and their descendants, in the order in which to lock them."""
        stores: dict[Participant, object] = {}
        with self.lock:
            for branch in subtrees(branches):
                stores.update(branch.notes)
        return sorted(stores, key=_locking_order) if len(stores) > 1 else list(stores)

    def join(self, channel: Channel, branch: BranchState, **fork_fields: Any) -> None:
        """Introduce the branch to a namespace, unless that has heard of it."""
        with self.lock:
            for who, op, fields in branch.introduction(channel):
                if op != "fork":
                    self._send_outcome(channel, who, op, fields)
                    continue
                who.counts[channel] = 1
                if who.state == "open":
                    channel.open.add(who)
                if who is branch:
                    fields.update(fork_fields)
                self._send(channel, who, op, fields)
                if channel.on_fork is not None and not who.decided:
                    channel.on_fork(who)

    def emit(self, channel: Channel, branch: BranchState | None, op: Op, **fields: Any) -> int:
        """Returns the event's place in this process's order. Raises nothing."""
        with self.lock:
            if branch is None:
                fields["labels"] = self.labels
                return self._send(channel, None, op, fields)
            if channel not in branch.counts:
                self.join(channel, branch)
            elif branch.state == "lost" and op in ("write", "advance"):
                self._remind_of_loss(channel, branch)
            if op in ("commit", "abort"):
                return self._send_outcome(channel, branch, op, fields)
            if op == "advance":
                branch.run.advanced[channel] = None
            elif fields.get("irreversible"):
                branch.count_effect(_EFFECTS_ADDED.get(fields.get("status", ""), 1))
            if branch.claims is not None:
                branch.claims.note(channel.name, branch.name, op, fields)
            branch.counts[channel] += 1
            return self._send(channel, branch, op, fields)

    def _send_outcome(
        self, channel: Channel, branch: BranchState, op: Op, fields: dict[str, Any]
    ) -> int:
        op, fields = branch.outcome(channel, op, branch.counts[channel], fields)
        if op == "abort":
            branch.aborted_at[channel] = time.time()
        branch.counts[channel] += 1
        return self._send(channel, branch, op, fields)

    def _send(
        self, channel: Channel, branch: BranchState | None, op: Op, fields: dict[str, Any]
    ) -> int:
        """Every event goes this way: to the outlets, and then to the engine in this process."""
        event = self.reporter.report(channel, branch, op, fields)
        place = self.reporter.clock
        if channel.hold is None:
            self.judge(channel, event, branch)
        else:
            for due in channel.hold(event, branch):
                self.judge(channel, *due)
        return place

    def judge(self, channel: Channel, event: Event, branch: BranchState | None) -> None:
        if channel.sees_all:
            self.engine.feed(event)
        else:
            can_wait = channel.defers_acts and branch and branch.is_open and event.op in _ACTS
            feed = self.engine.defer if can_wait else self.engine.feed
            for each in self.view.translate(event, branch, True):
                feed(each)

    def _remind_of_loss(self, channel: Channel, branch: BranchState) -> None:
        """Report the abort again, or an engine that has forgotten it would see a new branch."""
        since = time.time() - branch.aborted_at.get(channel, 0.0)
        is_recent = since < min(_REMIND_AFTER, self.settings.timing.retention / 2)
        is_known = is_recent and self.engine.knows_loser(channel.name, branch.id)
        if not is_known and self.find(branch.id) is None:  # or it would abort a namesake
            branch.counts[channel] = 0
            self.emit(channel, branch, "fork", labels=branch.labels, run_id=branch.run_id)
            self.emit(channel, branch, "abort")

    def end(self, branch: BranchState, op: Op, **fields: Any) -> None:
        """Send its outcome to every namespace that it touched."""
        with self.lock:
            for channel in tuple(branch.counts):
                self._send_outcome(channel, branch, op, fields)

    def record_commit(self, branch: BranchState) -> None:
        if branch.state != "open":
            return
        self._close(branch, "committed")
        branch.run.note_winner(branch)
        if branch.parent is None or branch.parent.state == "survived":
            survivors = [branch]
            for each in survivors:
                each.state = "survived"
                self.view.survived(each)
                for child in each.children:
                    if not child.is_open:
                        survivors.append(child)
            _release(survivors)

    def record_loss(self, losers: Sequence[BranchState]) -> None:
        for branch in losers:
            self._close(branch, "lost")
        _release(losers)

    def _close(self, branch: BranchState, state: State) -> None:
        if self.guarded:  # the guard must never know of a fate that its engine does not
            self.engine.judge_batch()
        branch.state = state
        for channel in branch.counts:
            channel.open.discard(branch)
        if self.travelled and branch.id in self.travelled:
            self.travelled[branch.id] = False

    def proven(self, alerts: Iterable[Alert]) -> list[Alert]:
        """Leave out the alerts that an unseen write of another process could explain."""
        return [
            alert
            for alert in alerts
            if not is_guess(alert) or ((c := self._channels.get(alert.namespace)) and c.sees_all)
        ]

    def announce(self, alerts: Iterable[Alert]) -> None:
        with self.lock:
            for alert in self.proven(alerts):
                if alert.event_class == "hazard" and not self.hazards:
                    continue
                culprit = BranchName(alert.culprit_run or "", alert.culprit or "")
                if RULES[alert.rule].topic == "missing_events" and culprit in self.travelled:
                    continue  # the rest of its events are another process's
                if self.reporter.stream is not None and _awaits_a_retry(alert):
                    continue  # another process may make it, which only the worker would see
                if error_for(alert):
                    self._condemn(alert)
                self.alerts.append(alert)
                call_back(self.on_alert, alert)

    def _condemn(self, alert: Alert) -> None:
        """The engine raises an alert only once, so the branches that it invalidates keep it."""
        if alert.action == "invalidate_tree" and (run := self.runs.get(alert.culprit_run or "")):
            run.condemned = alert
        for name in alert.invalidate:
            if branch := self.find(name):
                branch.condemned = alert

    def wind_up(self) -> None:
        for companion in list(self.companions.values()):
            companion.close()
        with self.lock:
            self.engine.judge_batch()


def _locking_order(store: Participant) -> tuple[str, int]:
    return store.channel.name, id(store)


def _awaits_a_retry(alert: Alert) -> bool:
    """Whether the alert is about a single effect of a loser, which has an idempotency key."""
    is_a_losers = RULES[alert.rule].topic == "leftover"
    return is_a_losers and alert.key_count == 1 and any(e.idempotency_key for e in alert.evidence)


def _release(branches: Sequence[BranchState]) -> None:
    for branch in branches:
        for store in branch.notes:
            store.release(branch)
        branch.notes.clear()
        branch.run.undecided.pop(branch.name, None)
        if branch.parent is not None:
            branch.parent.children.pop(branch, None)


def _log_alert(alert: Alert) -> None:
    levels = {"byzantine_rollback": logging.ERROR, "unverified_rollback": logging.WARNING}
    log.log(levels.get(alert.event_class, logging.INFO), "%s: %s", alert.rule, alert.summary)


_cores: WeakSet[Core] = WeakSet()
_forking = threading.local()


@atexit.register
def _stop_waiting() -> None:
    """At exit, raise the alerts that were waiting for a compensation, since none can follow."""
    for core in list(_cores):
        if core.lock.acquire(timeout=1.0):  # a daemon thread may hold it
            try:
                core.engine.end_the_wait_for_effects()
            finally:
                core.lock.release()


def _before_fork() -> None:
    """Take every lock, so that the child never inherits an event that is half reported."""
    _forking.held = sorted(_cores, key=id)
    for core in _forking.held:
        core.lock.acquire()
        core.engine.judge_batch()  # or both processes would announce its alerts


def _after_fork() -> None:
    while _forking.held:
        _forking.held.pop().lock.release()


def _in_child() -> None:
    for core in _forking.held:
        core.reporter.start_afresh()
        core.engine.has_timer = False
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
