"""Follows one connection, whatever its driver: what it sent, was told, and has committed."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from monitor.sdk.instrument.family import say_once
from monitor.sdk.integrations.base import shielded
from monitor.sdk.integrations.postgres import servers
from monitor.sdk.integrations.postgres.catalog import Notice, decode_notice
from monitor.sdk.integrations.postgres.clock import now
from monitor.sdk.integrations.postgres.reads import Rows, reads_of, scan_of
from monitor.sdk.integrations.postgres.statements import WORK, Statement, Step
from monitor.sdk.integrations.postgres.transaction import Entry, Transaction
from monitor.sdk.integrations.postgres.values import Changes, changes_of

if TYPE_CHECKING:
    from monitor.sdk.report.digests import Digests
    from monitor.sdk.tree import BranchState

MOST_ROWS_READ = 1000

Outcome = Literal["done", "failed", "conflict", "unknown"]
"""A conflict is a failure that another row caused. Unknown is after a cancel or a lost line."""

_WITHHELD = {
    "54000": "a statement changed more of {} than one notice can tell",
    "42501": "its role may not select every row of {}",
    "RW002": "log_min_messages would have put rows of {} in the server's log",
}
_INTERRUPTED = "a statement was interrupted, and may have committed"
_FAULT = "rollwatch failed to follow a statement"
_TANGLED = "one call both changed rows and ended or cut back their transaction"


class Sent(Struct):
    statement: Statement
    parameters: object
    branch: "BranchState | None"
    time: int
    # The driver sets it if it has the whole result. It gives None for more rows than asked.
    rows: Callable[[int], Rows | None] | None = None


class Told(Struct):
    """A notice of the triggers, with its rows as digests or the reason why it has none."""

    notice: Notice
    changes: Changes
    doubt: str = _FAULT


class Session:
    """The driver's hooks call `send` for each statement, and `settle` once all are answered."""

    def __init__(self, route: Hashable, database: str) -> None:
        self._server = servers.server_at(route, database)
        self._watched: servers.Watched | None = None
        self._transaction = Transaction()
        self._sent: list[Sent] = []
        self._told: list[Told] = []
        self._is_open = False
        self._began = 0
        self._pins_snapshot = False
        self._replayed: int | None = None  # how far a replica had come when the transaction began
        self._asked = 0
        self._answer: servers.Watched | None = None

    @property
    def is_due(self) -> bool:
        """Whether to send DESCRIBE, between `describing` and `described`."""
        return now() >= self._server.due and not self._sent

    @property
    def is_busy(self) -> bool:
        return bool(self._sent or self._told)

    def describing(self) -> None:
        self._asked, self._answer = now(), None

    @shielded
    def described(self, is_answered: bool) -> None:
        self._server.postpone()
        if is_answered:
            self._server.update(self._answer)

    @shielded
    def comment_for(self, sql: str) -> str:
        """What to add to a statement that is prepared now, and sent later."""
        watched = self._server.watched
        return "" if watched is None else watched.analyser.analyse(sql, False).comment

    @shielded
    def send(self, sql: str, parameters: object = None, percents: bool = False) -> Sent | None:
        """The driver adds the statement's `comment` to its text. None says to leave it as it is."""
        watched = self._server.watched
        if watched is None:
            return None
        self._watched = watched
        if not (self._is_open or self._sent):
            self._replayed = self._server.replayed
        sent = Sent(
            watched.analyser.analyse(sql, percents), parameters, watched.database.caller(), now()
        )
        self._sent.append(sent)
        return sent

    def unsend(self) -> None:
        """The statement changed nothing, and did not fail on the server."""
        self._sent, self._told = [], []

    @shielded
    def doubt(self, sent: Sent, reason: str) -> None:
        self._transaction.add(Entry(sent.branch, {}, reason))

    @shielded
    def hear(self, text: str) -> None:
        received, server = now(), self._server
        notice = decode_notice(text)
        if notice.kind == "catalog":
            self._answer = servers.watch(server, notice, text)
        elif notice.kind == "refusal":
            say_once(f"a database is not watched: its catalog gave SQLSTATE {notice.sqlstate}.")
        elif notice.kind == "time":
            self._learn(self._asked, notice.time, received)
            server.replayed = notice.replayed
        elif self._sent and self._watched is not None:
            self._learn(self._sent[0].time, notice.time, received)
            self._told.append(told := Told(notice, {}))
            _digest(self._watched.database.digests, told)  # now, while the server commits

    def _learn(self, sent: int, stamp: int, received: int) -> None:
        if not self._server.clock.learn(sent, stamp, received) and self._watched is not None:
            self._watched.database.doubt_all("the database's clock was set during its life")

    @shielded
    def settle(self, outcome: Outcome, is_open: bool) -> None:
        """`is_open` says whether a transaction still is."""
        batch, told, watched = self._sent, self._told, self._watched
        self._sent, self._told = [], []
        if not batch or watched is None:
            return
        watched.database.clock = self._server.clock
        if not self._is_open:
            self._began, self._pins_snapshot = batch[0].time, watched.notice.pins_snapshot
        try:
            if outcome == "done" and len(batch) == 1 and batch[0].statement.is_plain:
                self._work(watched, batch, told, outcome)
            else:
                self._follow(watched, batch, told, outcome)
            if is_open:
                self._transaction.has_failed |= outcome in ("failed", "conflict")
            elif outcome == "done":
                self._commit(watched, 0)
            else:
                self._drop(watched, batch)
        except Exception:
            self._transaction = Transaction()
            for sent in batch:
                watched.database.doubt(sent.branch, _FAULT)
            raise
        finally:
            self._is_open = is_open

    def _follow(
        self, watched: servers.Watched, batch: list[Sent], told: list[Told], outcome: Outcome
    ) -> None:
        steps: list[Step] = []
        for sent in batch:
            if sent.statement.is_too_long and (told or sent.statement.may_write):
                self._transaction.add(Entry(sent.branch, {}, "a statement was too long to follow"))
                told = []
            self._pins_snapshot |= sent.statement.pins_snapshot
            for step in sent.statement.steps:
                if step is not WORK or steps[-1:] != [WORK]:
                    steps.append(step)
        if told and WORK not in steps:  # from deferred triggers
            steps.insert(0, WORK)
        if outcome == "unknown" or (told and steps.count(WORK) > 1):
            self._take(watched, batch, told)
            self._lose_track(watched, batch, steps, outcome)
        else:
            if outcome != "done":  # only the steps before the work have surely been taken
                steps = steps[: steps.index(WORK) + 1] if WORK in steps else []
            has_worked = False
            for step in steps:
                if step is not WORK:
                    self._control(watched, step, batch[-1].time)
                elif not has_worked:
                    self._work(watched, batch, told, outcome)
                    has_worked = True

    def _drop(self, watched: servers.Watched, batch: list[Sent]) -> None:
        """The transaction has ended in an error."""
        if self._transaction.has_kept and any(each.statement.may_commit for each in batch):
            self._transaction.give_up(watched.database, "a procedure failed after a commit")
        self._transaction = Transaction()

    def _control(self, watched: servers.Watched, step: Step, time: int) -> None:
        transaction = self._transaction
        if step.verb == "savepoint":
            transaction.savepoint(step.name)
        elif step.verb == "release":
            transaction.release(step.name)
        elif step.verb == "back to":
            transaction.roll_back_to(step.name)
        elif step.verb == "commit":
            self._commit(watched, self._server.clock.earliest(time))
        elif step.verb in ("commit prepared", "rollback prepared"):
            prepared = watched.database.take_prepared(step.name)
            if prepared is not None and step.verb == "commit prepared":
                prepared.report(watched.database, self._server.clock.earliest(time))
        elif step.verb != "begin":
            if step.verb == "prepare" and transaction.entries and not transaction.has_failed:
                watched.database.hold_prepared(step.name, transaction)
            self._transaction = Transaction()

    def _commit(self, watched: servers.Watched, not_before: int) -> None:
        transaction = self._transaction
        if transaction.entries or self._is_open:
            self._transaction = Transaction()
            if not transaction.has_failed:
                transaction.report(watched.database, not_before)

    def _lose_track(
        self, watched: servers.Watched, batch: list[Sent], steps: list[Step], outcome: Outcome
    ) -> None:
        verbs = {step.verb for step in steps}
        reason = _INTERRUPTED if outcome == "unknown" else _TANGLED
        for sent in batch:
            if sent.statement.may_write or (outcome != "unknown" and self._transaction.entries):
                self._transaction.add(Entry(sent.branch, {}, reason))
        is_contained = (self._is_open or "begin" in verbs) and "commit" not in verbs
        if steps == [Step("rollback")]:
            self._transaction = Transaction()
        elif not is_contained or not verbs <= {"begin", "work"}:
            self._transaction.give_up(watched.database, reason)
            self._transaction = Transaction()

    def _take(self, watched: servers.Watched, batch: list[Sent], told: list[Told]) -> None:
        transaction, branch = self._transaction, batch[-1].branch
        writers = (each.branch for each in batch if each.statement.may_write)
        if told and len(batch) > 1 and any(each is not branch for each in writers):
            for sent in batch:
                transaction.add(Entry(sent.branch, {}, "it shared a pipeline with another branch"))
            return
        for each in told:
            notice = each.notice
            if notice.kind == "kept":
                transaction.keep(notice.number)
            elif each.doubt:
                transaction.add(Entry(branch, {}, each.doubt))
            else:
                transaction.add(Entry(branch, each.changes, "", notice.number, notice.time))
                if notice.adopted:
                    self._report_adoptions(watched, batch[-1], notice)

    def _report_adoptions(self, watched: servers.Watched, sent: Sent, notice: Notice) -> None:
        """At once, like reads: the branch has relied on the rows whatever its transaction does."""
        database, since = watched.database, self._server.clock.earliest(sent.time)
        adopted = changes_of(database.digests, notice.table, (), notice.adopted)
        reads = [
            {"key": database.digests.key(key), "digest": row.digest, "expected": row.digest}
            for key, (_, row) in adopted.items()
            if key not in self._transaction.keys
        ]
        if reads:
            database.read(sent.branch, since, notice.time, reads)

    def _work(
        self, watched: servers.Watched, batch: list[Sent], told: list[Told], outcome: Outcome
    ) -> None:
        """Notes what the statements changed, and reports what they read."""
        if told:
            self._take(watched, batch, told)
        database, clock = watched.database, self._server.clock
        for sent in batch:
            statement = sent.statement
            if outcome == "conflict":
                reads = [scan_of(database.digests, table) for table in statement.targets]
            elif outcome == "done" and (statement.sources or statement.scanned):
                rows = sent.rows(MOST_ROWS_READ) if sent.rows and statement.width else None
                own = self._transaction.keys
                reads = reads_of(database.digests, statement, sent.parameters, rows, own)
            else:
                continue
            if reads:
                since = clock.earliest(self._began if self._pins_snapshot else sent.time)
                if self._replayed is not None:  # a replica may show the rows as they were then
                    since = min(since, self._replayed)
                database.read(sent.branch, since, clock.latest(now()), reads)


def _digest(digests: "Digests", told: Told) -> None:
    notice, table = told.notice, told.notice.table
    if notice.kind == "withheld":
        reason = _WITHHELD.get(notice.sqlstate, f"SQLSTATE {notice.sqlstate} hid rows of {{}}")
        told.doubt = reason.format(table.name)
        return
    try:
        told.changes, told.doubt = changes_of(digests, table, notice.old, notice.new), ""
    except KeyError:
        told.doubt = f"the key of {table.name} has changed since `rollwatch postgres install`"
    notice.old = notice.new = []  # a pipeline may hold many notices until it is synced
