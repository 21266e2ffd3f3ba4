"""This process's side of the bookkeeping that the script keeps in Redis.

Redis numbers and counts every event of the namespace, since any process may roll a branch back.
This side only gives the events their digests and labels, and sends them on.
"""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from secrets import token_hex
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary, ref

from redis import Redis, RedisError, ResponseError

from monitor.errors import UserError
from monitor.model.alert import Alert
from monitor.model.event import Event, Op
from monitor.model.text import printable
from monitor.sdk.adapters.base import SharedAdapter
from monitor.sdk.adapters.redis.requests import Member, Request, Slots
from monitor.sdk.adapters.redis.rows import Rows
from monitor.sdk.adapters.redis.script import address_of, blocking_client, evaluate
from monitor.sdk.errors import Objection, RolledBackElsewhere
from monitor.sdk.tree import BranchState, named

log = logging.getLogger("rollwatch")

BOOKKEEPING = "rollwatch:journal:"  # the start of every key that the script keeps
_RENEWALS_PER_LEASE = 6
_UNWATCHED = "some of its commands ran unwatched, because Redis did not run the script"
_UNRECORDED = "Redis could not record its outcome"


class RedisAdapter(SharedAdapter):
    def __init__(self, name: str, client: object, lease: float, blocking: Redis | None) -> None:
        if not 0 < lease <= 86400:
            raise UserError("lease must be a number of seconds, up to a day")
        self._address = address_of(client)
        self._blocking = blocking_client(client, blocking)
        super().__init__(name)
        self._lease = lease
        self._prefix = f"{BOOKKEEPING}{quote(self.name, safe='')}:"
        self._slots = Slots()
        self._held: WeakKeyDictionary[BranchState, str] = WeakKeyDictionary()
        self._renewing_in: int | None = None  # the process in which a thread renews the leases
        self._last_seq = 0
        self._last_warning = ""
        self.counters: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        return self.name

    def open(self) -> None:
        self.rows = Rows(self)
        self._common = {
            "bookkeeping": BOOKKEEPING,
            "prefix": self._prefix,
            "lease": self._lease * 1000,
            "away": self.core.settings.timing.branch_timeout * 1000,
        }

    def admit(self, client: object, counters: str | Iterable[str]) -> None:
        """Another client for the same name shares this adapter."""
        if address_of(client) != self._address:
            raise UserError(
                f"{printable(self.name)!r} is already open on another Redis address or database: "
                "give each a name of its own"
            )
        patterns = (counters,) if isinstance(counters, str) else tuple(counters)
        if not all(isinstance(each, str) for each in patterns):
            raise UserError('counters takes patterns of keys as text, such as ["tokens:*"]')
        self.counters = tuple(dict.fromkeys(self.counters + patterns))

    def request(self, action: str, branches: Sequence[BranchState], **header: Any) -> Request:
        """Hand it to `take`, `refused` or `unanswered` once it has been sent."""
        header.update(self._common, action=action, observe=not self.core.guarded)
        request = Request(header, [f"{self._prefix}clock"], branches)
        with self.lock:
            lineages = [each for branch in branches if (each := self._lineage(branch, request))]
        header["lineages"] = lineages
        if branches and branches[0].claims is not None:
            header["undoes_itself"] = True
        self._slots.assign(request)
        return request

    def take(self, request: Request, reply: Any) -> list[Any]:
        """Sends on the events in the script's reply, and returns its result."""
        rows, status, result, warnings, _ = reply
        self._slots.answered(request)
        for kind, *details in warnings:
            first, second = (each.decode(errors="replace") for each in details)
            if kind == b"abandoned":
                what = "rolled back branch %r of run %r in %r, whose lease had run out"
                log.warning(what, second, first, self.name)
            else:
                log.error("the bookkeeping of %r failed at %s: %s", self.name, first, second)
        with self.lock:
            for row in rows:
                event = self.rows.event(row, request.forks)
                self._publish(event, (row[6] or ()) if event.op == "abort" else ())
        if status == b"lost":
            raise RolledBackElsewhere(
                f"{named(request.branches)} is no longer open in {printable(self.name)!r}: another "
                "process has rolled it back, with an ancestor or because its lease ran out"
            )
        if status == b"forgotten":
            raise RolledBackElsewhere(
                f"Redis has lost what {named(request.branches)} read in {printable(self.name)!r}, "
                "so it cannot commit. Is maxmemory-policy an allkeys- one?"
            )
        if status == b"survived":
            raise RuntimeError(f"cannot roll back {named(request.branches)}: the commit is final")
        for member in request.newcomers:
            member.has_joined = True
        return list(result)

    def refused(self, request: Request) -> None:
        self._slots.refused(request)

    def unanswered(self, request: Request) -> None:
        self._slots.unanswered(request)
        # A task is often cancelled just as its branch ends, and no other request may follow.
        if any(each.decided for each in request.branches):
            with suppress(RedisError, OSError):
                self._ask("renew", [], ids=())

    def ran_unwatched(self, branch: BranchState | None, cause: object) -> None:
        """Warn of commands that the script did not see, and give the branch's outcome a gap."""
        self._warn(f"commands run unwatched in {self.name!r}: {cause}")
        if branch is not None and not branch.decided:
            with self.lock:
                self._lineage(branch, Request({}, [], [branch]))[-1].gap = _UNWATCHED

    def roll_back_abandoned(self) -> None:
        self._ask("renew", [], ids=())

    def rollback(self, losers: Sequence[BranchState]) -> None:
        """It records their abort in the same step, so that nobody sees one without the other."""
        members = {member.id: each for each in losers if (member := self._member(each))}
        staying: list[object] = []
        if any(each.undo_scope is not None for each in losers):
            for writer, key, cell, is_claim, was_read in self._ask("list_writes", losers):
                name = self.rows.key_of(key, b"s" if cell == b"e" else cell)
                branch = members.get(writer.decode(), losers[-1])  # or it is another process's
                if not branch.may_undo(self.name, name, bool(is_claim), bool(was_read)):
                    staying += key, cell
        self._ask("roll_back", losers, staying)
        self._forget(losers)

    def against_commit(
        self, branches: Sequence[BranchState], losers: Collection[BranchState]
    ) -> list[Alert]:
        losing = [member.id for each in losers if (member := self._member(each))]
        return self.rows.against_commit(self._ask("check", branches, ids=losing))

    def check_commit(self, branches: Sequence[BranchState], waiting: bool) -> None:
        self._refuse(branches, is_waiting=waiting, has_other_stores=True)

    def conclude(
        self, branches: Sequence[BranchState], op: Op, checked: bool, waiting: bool = False
    ) -> None:
        branches = [each for each in branches if self._member(each)]
        if not branches:
            return
        try:
            if op == "abort":
                self._ask("abort", branches)
            elif checked:
                self._commit(branches, waiting)
            else:
                self._force_commit(branches)
        except (RedisError, OSError) as error:
            if self.core.guarded:
                raise
            self._warn(f"cannot record an outcome in {self.name!r}: {error}")
            self._end_unrecorded(branches, op)

    def _commit(self, branches: Sequence[BranchState], waiting: bool) -> None:
        if self._refuse(branches, is_waiting=waiting):
            self._ask("force_commit", branches, ids=())

    def _refuse(self, branches: Sequence[BranchState], **header: bool) -> bool:
        """Asks for the commit. Returns whether Redis has objections, all muted by the policy."""
        if not (objections := self._ask("commit", branches, (), ids=(), **header)):
            return False
        lost = self.rows.against_commit([each for each in objections if each[0] == b"lost"])
        undecided = self.rows.against_commit([each for each in objections if each[0] != b"lost"])
        Objection(lost + undecided, not lost).refuse(f"Refused to commit {named(branches)}")
        return True

    def _force_commit(self, branches: Sequence[BranchState]) -> None:
        objections = self._ask("force_commit", branches, ids=())
        if any(each.parent is None or each.parent.decided for each in branches):  # it is final
            proven = [each for each in objections if each[0] == b"lost" and not each[-1]]
            self.core.announce(self.rows.against_commit(proven))

    def _end_unrecorded(self, branches: Sequence[BranchState], op: Op) -> None:
        with self.lock:
            for branch in branches:
                seq = max(self._last_seq + 1, time.time_ns() // 1000)
                who = branch.run.name, branch.name
                self._publish(Event(self.name, op, *who, seq, ts=seq / 1e6, gap=_UNRECORDED), ())

    def _publish(self, event: Event, left: Iterable[list[Any]]) -> None:
        self._last_seq = event.seq or 0
        self.publish(event)
        if left or event.gap:
            self.core.announce(self.rows.at_the_end(event, left))

    def _warn(self, text: str) -> None:
        if text != self._last_warning:
            self._last_warning = text
            log.warning("%s", text)

    def pack(self, branch: BranchState) -> str:
        if branch.decided:
            return ""
        self._ask("hand_over", [branch])
        with self.lock:
            self._held.pop(branch, None)
            return member.id if (member := self._member(branch)) else ""

    def unpack(self, branch: BranchState, text: str) -> None:
        if text and not branch.decided:
            with self.lock:
                member = Member(text, branch.run.name, branch.name, has_joined=True)
                self.enlist(branch)["member"] = member
                self._hold(branch, text)

    def release(self, branch: BranchState) -> None:
        self._held.pop(branch, None)

    def _ask(
        self,
        action: str,
        branches: Sequence[BranchState],
        body: Sequence[object] = (),
        **header: Any,
    ) -> Any:
        if action != "hand_over":
            branches = [each for each in branches if self._member(each)]
        request = self.request(action, branches, **header)
        request.body += body
        try:
            reply = evaluate(self._blocking, request.arguments())
        except ResponseError:
            self.refused(request)
            raise
        except BaseException:
            self._slots.unanswered(request)
            raise
        return self.take(request, reply)

    def _member(self, branch: BranchState) -> Member | None:
        """None if Redis has not heard of it, or has already recorded its loss."""
        notes = branch.notes.get(self, {})
        return None if "has_lost" in notes else notes.get("member")

    def _forget(self, losers: Sequence[BranchState]) -> None:
        with self.lock:
            for branch in losers:
                branch.notes.get(self, {})["has_lost"] = True

    def _lineage(self, branch: BranchState, request: Request) -> list[Member]:
        """The branch, after those of its ancestors that Redis may not know yet."""
        if branch.lost:  # it has no notes any more, so it is introduced anew
            member = Member(token_hex(8), branch.run.name, branch.name, "lost")
            request.forks[member.id] = branch
            return [member]
        lineage = []
        for each in branch.lineage():
            if each.decided:  # it has survived, and is as good as an outsider
                break
            if (known := each.notes.get(self, {}).get("member")) is None:
                known = Member(token_hex(8), each.run.name, each.name)
                self.enlist(each)["member"] = known
            known.state = each.state
            self._hold(each, known.id)
            lineage.append(known)
            if known.has_joined:
                break
            request.newcomers.append(known)
            request.forks[known.id] = each
        return lineage[::-1]

    def _hold(self, branch: BranchState, member_id: str) -> None:
        if self._renewing_in != os.getpid():
            self._held.clear()  # after a fork, those are the parent's to keep alive
            arguments = ref(self), self._lease / _RENEWALS_PER_LEASE
            threading.Thread(target=_renew, args=arguments, name="rollwatch", daemon=True).start()
            self._renewing_in = os.getpid()
        self._held[branch] = member_id

    def renew(self) -> bool:
        """Returns whether there was a lease to renew."""
        with self.lock:
            if not (ids := list(self._held.values())):
                self._renewing_in = None
                return False
        try:
            self._ask("renew", [], ids=ids)
        except (RedisError, OSError) as error:
            self._warn(f"cannot renew the leases in {self.name!r}: {error}")
        return True


def _renew(adapter: "ref[RedisAdapter]", pause: float) -> None:
    while True:
        time.sleep(pause)
        if (alive := adapter()) is None or not alive.renew():
            return
        del alive
