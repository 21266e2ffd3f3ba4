"""This process's side of the journal that the script keeps in Redis.

Redis numbers and counts every event of the namespace, since any process may roll a branch back.
This side only gives the events their digests and labels, and sends them on.
"""

import logging
import os
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any
from urllib.parse import quote
from weakref import WeakKeyDictionary, ref

from msgspec import json
from redis import Redis, RedisError

from monitor.errors import UserError
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event, Op
from monitor.model.text import printable
from monitor.sdk.adapters.base import SharedAdapter
from monitor.sdk.adapters.redis.script import address_of, blocking_client, evaluate
from monitor.sdk.errors import RolledBackElsewhere, error_for, refusal
from monitor.sdk.tree import BranchState, named

log = logging.getLogger("rollwatch")

JOURNALS = "rollwatch:journal:"
_RENEWALS_PER_LEASE = 6
_KEY_ESCAPES = str.maketrans({"%": "%25", "#": "%23"})


@dataclass(slots=True)
class _Member:
    """A branch, as the script is told of it."""

    id: str  # a name may be used again
    run: str
    name: str
    state: str = "open"
    has_joined: bool = False


@dataclass(slots=True)
class Request:
    arguments: list[object]
    branches: Sequence[BranchState]
    newcomers: dict[str, tuple[BranchState, _Member]] = field(default_factory=dict)


class Journal(SharedAdapter):
    def __init__(self, name: str, client: object, lease: float, blocking: Redis | None) -> None:
        if not 0 < lease <= 86400:
            raise UserError("lease must be a number of seconds, up to a day")
        self._address = address_of(client)
        self._blocking = blocking_client(client, blocking)
        super().__init__(name)
        self._lease = lease
        self._common = {
            "journals": JOURNALS,
            "prefix": f"{JOURNALS}{quote(self.name, safe='')}:",
            "lease": lease * 1000,
        }
        self._held: WeakKeyDictionary[BranchState, str] = WeakKeyDictionary()
        self._renewing_in: int | None = None  # the process in which a thread renews the leases

    @property
    def identity(self) -> str:
        return self.name

    def open(self) -> None:
        self._common["away"] = self.core.settings.timing.branch_timeout * 1000

    def admit(self, client: object) -> None:
        """Another client for the same name shares this journal."""
        if address_of(client) != self._address:
            raise UserError(
                f"{printable(self.name)!r} is already open on another Redis address or database: "
                "give each a name of its own"
            )

    def request(
        self, action: str, branches: Sequence[BranchState], ids: Sequence[str] = ()
    ) -> Request:
        """Commands can be added to its arguments."""
        request = Request([], branches)
        with self.core.lock:
            lineages = [each for branch in branches if (each := self._lineage(branch, request))]
        header = {**self._common, "action": action, "lineages": lineages, "ids": ids}
        request.arguments.append(json.encode(header))
        return request

    def take(self, request: Request, reply: Any) -> list[Any]:
        """Sends on the events in the script's reply, and returns the rest of it."""
        rows, status, result, abandoned = reply
        for run, name in abandoned:
            what = "rolled back branch %r of run %r in %r, whose lease had run out"
            log.warning(what, name.decode(), run.decode(), self.name)
        with self.core.lock:
            for row in rows:
                self.publish(self._event(row, request))
        if status == b"lost":
            raise RolledBackElsewhere(
                f"{named(request.branches)} is no longer open in {printable(self.name)!r}: another "
                "process has rolled it back, with an ancestor or because its lease ran out"
            )
        if status == b"survived":
            raise RuntimeError(f"cannot roll back {named(request.branches)}: the commit is final")
        for _, member in request.newcomers.values():
            member.has_joined = True
        return list(result)

    def roll_back_abandoned(self) -> None:
        self._ask("renew", [])

    def against_commit(
        self, branches: Sequence[BranchState], losers: Collection[BranchState]
    ) -> list[Alert]:
        losing = [member.id for each in losers if (member := self._member(each))]
        return self._alerts(self._ask("check", branches, losing))

    def conclude(
        self, branches: Sequence[BranchState], op: Op, checked: bool, waiting: bool = False
    ) -> None:
        if op == "abort":
            self._ask("abort", branches)
        elif not checked:
            objections = self._ask("force_commit", branches)
            if any(each.parent is None or each.parent.decided for each in branches):  # it is final
                self.core.announce(self._alerts([e for e in objections if e[0] == b"lost"]))
        elif objections := self._ask("commit", branches):
            objections.sort(key=lambda each: each[0] != b"lost")
            if alerts := self._alerts(objections):
                what = f"Refused to commit {named(branches)}"
                if objections[0][0] == b"lost":
                    raise refusal(f"{what}.", alerts)
                writer = objections[0][2].decode()
                undecided = f"{what}, which rests on {writer!r}, still undecided. If that loses:"
                raise refusal(undecided, alerts)
            self._ask("force_commit", branches)  # the policy mutes them all

    def pack(self, branch: BranchState) -> str:
        if branch.decided:
            return ""
        self._ask("hand_over", [branch])
        with self.core.lock:
            self._held.pop(branch, None)
            return member.id if (member := self._member(branch)) else ""

    def unpack(self, branch: BranchState, text: str) -> None:
        if text and not branch.decided:
            with self.core.lock:
                member = _Member(text, branch.run.name, branch.name, has_joined=True)
                self.enlist(branch)["member"] = member
                self._hold(branch, text)

    def release(self, branch: BranchState) -> None:
        self._held.pop(branch, None)

    def key_of(self, key: bytes, cell: bytes | None = None) -> str:
        """A string's key, or a key and "#" before a field or an entry, as events show it."""
        text = key.decode(errors="surrogateescape").translate(_KEY_ESCAPES)
        if cell is not None and cell != b"s":
            text += "#" + cell[1:].decode(errors="surrogateescape")
        return self.digests.key(text)

    def _ask(self, action: str, branches: Sequence[BranchState], ids: Sequence[str] = ()) -> Any:
        if action != "hand_over":
            branches = [each for each in branches if self._member(each)]
        request = self.request(action, branches, ids)
        return self.take(request, evaluate(self._blocking, request.arguments))

    def _member(self, branch: BranchState) -> _Member | None:
        return branch.notes.get(self, {}).get("member")

    def _lineage(self, branch: BranchState, request: Request) -> list[_Member]:
        """The branch, after those of its ancestors that Redis may not know yet."""
        if branch.lost:  # it has no notes any more, so it is introduced anew
            member = _Member(token_hex(8), branch.run.name, branch.name, "lost")
            request.newcomers[member.id] = branch, member
            return [member]
        lineage = []
        for each in branch.lineage():
            if each.decided:  # it has survived, and is as good as an outsider
                break
            if (known := self._member(each)) is None:
                known = _Member(token_hex(8), each.run.name, each.name)
                self.enlist(each)["member"] = known
            known.state = each.state
            self._hold(each, known.id)
            lineage.append(known)
            if known.has_joined:
                break
            request.newcomers[known.id] = each, known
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
        with self.core.lock:
            if not (ids := list(self._held.values())):
                self._renewing_in = None
                return False
        try:
            self._ask("renew", [], ids)
        except (RedisError, OSError) as error:
            log.warning("cannot renew the leases in %r: %s", self.name, error)
        return True

    def _digest(self, sha1: bytes | None) -> str | None:
        if sha1 is None:
            return None
        return self.digests.of(sha1.decode()) if sha1 else ""

    def _event(self, row: list[Any], request: Request) -> Event:
        seq, op, run, name, key, cell, digest, before = row
        op, fields = op.decode(), dict[str, Any]()
        if op == "fork":
            fields = request.newcomers[key.decode()][0].fork_fields()
        elif op == "commit" or op == "abort":
            fields["count"] = key
            if op == "commit":
                fields["irreversible"] = self._is_irreversible(run.decode(), name.decode())
        elif op == "scan":
            # Its reads of undecided cells follow, so nothing depends on the scan itself.
            is_whole = key is None or self.digests.hash_keys
            op, fields = "read", {"prefix": "" if is_whole else self.key_of(key, b"f")}
            fields["inspect"] = True
        else:
            fields = {"key": self.key_of(key, cell), "digest": self._digest(digest)}
            if op == "inspect":
                op, fields["inspect"] = "read", True
            elif before is not None:
                fields["before"] = self._digest(before)
        if run is None:
            return Event(self.name, op, seq=seq, ts=seq / 1e6, labels=self.core.labels, **fields)
        return Event(self.name, op, run.decode(), name.decode(), seq, ts=seq / 1e6, **fields)

    def _alerts(self, objections: list[Any]) -> list[Alert]:
        """What the engine says of each writer and reader alone, if the writer loses."""
        pairs: dict[tuple[BranchName, BranchName], dict[str, str | None]] = {}
        for _, *names, key, cell, digest in objections:
            writer_run, writer, reader_run, reader = (name.decode() for name in names)
            pair = BranchName(writer_run, writer), BranchName(reader_run, reader)
            pairs.setdefault(pair, {})[self.key_of(key, cell)] = self._digest(digest)
        histories = (self._dirty_reads(*pair, seen) for pair, seen in pairs.items())
        return [alert for events in histories for alert in self.judge(events) if error_for(alert)]

    def _dirty_reads(
        self, writer: BranchName, reader: BranchName, seen: dict[str, str | None]
    ) -> list[Event]:
        def each(op: Op, who: BranchName, told: bool) -> list[Event]:
            return [
                Event(self.name, op, who.run, who.branch, key=key, digest=digest if told else None)
                for key, digest in seen.items()
            ]

        who = reader.run, reader.branch
        return [
            *each("write", writer, True),
            *each("read", reader, True),
            *each("undo", writer, False),
            Event(self.name, "abort", writer.run, writer.branch),
            Event(self.name, "commit", *who, irreversible=self._is_irreversible(*who)),
        ]

    def _is_irreversible(self, run: str, name: str) -> bool:
        branch = self.core.find(BranchName(run, name))
        return branch is not None and branch.is_irreversible


def _renew(journal: "ref[Journal]", pause: float) -> None:
    while True:
        time.sleep(pause)
        if (alive := journal()) is None or not alive.renew():
            return
        del alive
