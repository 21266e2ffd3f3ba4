"""What the script's rows say, as events and as the alerts that the engine raises for those."""

from collections.abc import Iterable
from typing import Any

from monitor.model.alert import Alert, BranchName
from monitor.model.event import INCREMENT, Event, Op
from monitor.model.text import quoted
from monitor.sdk.adapters.base import Adapter
from monitor.sdk.claims import is_meant_to_stay
from monitor.sdk.errors import grounds
from monitor.sdk.tree import BranchState

# Cells that are no part of a value. An escaped key has no such ending.
_ENDINGS = {b"s": "", b"?": "", b"e": "%expiry", b"p": "%channel", b"k": "%script"}
_PARTS = {b"m": "#member:", b"z": "#score:"}  # a key may have been a hash with such a field
_AS_AN_INCREMENT = {INCREMENT: "true"}
_MOST_NAMED, _LONGEST_NAME = 3, 60  # an event's `gap` has room for 1,024 bytes


class Rows:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._name = adapter, adapter.name
        self._core, self._digests = adapter.core, adapter.digests

    def key_of(self, key: bytes, cell: bytes = b"s") -> str:
        """A string's key, or a key and "#" before a field or an entry, as events show it."""
        text = key.decode(errors="surrogateescape").replace("%", "%25").replace("#", "%23")
        if (ending := _ENDINGS.get(cell)) is None:
            ending = _PARTS.get(cell[:1], "#") + cell[1:].decode(errors="surrogateescape")
        return self._digests.key(text + ending)

    def event(self, row: list[Any], forks: dict[str, BranchState]) -> Event:
        seq, op, run, name, key, cell, digest, before = row
        op, fields = op.decode(), dict[str, Any]()
        if op == "fork":
            fields = forks[key.decode()].fork_fields()
        elif op == "commit":
            fields = {"count": key, "gap": cell and cell.decode()}
            fields["irreversible"] = self._is_irreversible(run.decode(), name.decode())
        elif op == "abort":
            fields = {"count": key, "gap": self._doubt(digest or ()) or (cell and cell.decode())}
        elif op == "scan":
            # Its reads of undecided cells follow, so nothing depends on the scan itself.
            is_whole = key is None or self._digests.hash_keys
            op, fields = "read", {"prefix": "" if is_whole else self.key_of(key, b"f")}
            fields["inspect"] = True
        else:
            fields = {"key": self.key_of(key, cell), "digest": self._digest(digest)}
            if op == "inspect":
                op, fields["inspect"] = "read", True
            elif before is not None:
                fields["before"] = self._digest(before)
            if op == "increment":
                op, fields["labels"] = "write", _AS_AN_INCREMENT
        if run is None:
            fields["labels"] = (self._core.labels or {}) | fields.get("labels", {}) or None
            return Event(self._name, op, seq=seq, ts=seq / 1e6, **fields)
        return Event(self._name, op, run.decode(), name.decode(), seq, ts=seq / 1e6, **fields)

    def at_the_end(self, outcome: Event, left: Iterable[list[Any]]) -> list[Alert]:
        """What the engine says of an outcome's gap, and of the writes that a loser has left."""
        who = outcome.run, outcome.branch
        writes = [
            Event(
                self._name,
                "write",
                *who,
                key=self.key_of(key, cell),
                digest=self._digest(digest),
                before=self._digest(rightful),
            )
            for key, cell, digest, rightful in left
            if digest is not None
        ]
        fork, end = Event(self._name, "fork", *who), Event(self._name, outcome.op, *who)
        histories = [[fork, *writes, end]] if writes else []
        if outcome.gap:
            histories.append([fork, Event(self._name, outcome.op, *who, gap=outcome.gap)])
        return [alert for events in histories for alert in self._adapter.judge(events)]

    def against_commit(self, objections: list[Any]) -> list[Alert]:
        """What the engine says of each writer and reader alone, if the writer loses."""
        pairs: dict[tuple[BranchName, BranchName], dict[str, str | None]] = {}
        for _, *names, key, cell, digest, _ in objections:
            writer_run, writer, reader_run, reader = (name.decode() for name in names)
            pair = BranchName(writer_run, writer), BranchName(reader_run, reader)
            seen = None if cell == b"?" else self._digest(digest)
            pairs.setdefault(pair, {})[self.key_of(key, cell)] = seen
        histories = (self._dirty_reads(*pair, seen) for pair, seen in pairs.items())
        return [alert for events in histories for alert in grounds(self._adapter.judge(events))]

    def _doubt(self, left: Iterable[list[Any]]) -> str | None:
        """A gap for the keys that were left alone, unless a leftover there is muted."""
        policy = self._core.settings.policy
        is_proven = {
            name: digest is not None
            for name, digest in ((self.key_of(key, cell), digest) for key, cell, digest, _ in left)
            if not is_meant_to_stay(policy, self._name, name)
        }
        names = list(is_proven)
        # A gap would keep the engine from calling a proven leftover damage.
        if not names or any(is_proven.values()):
            return None
        shown = ", ".join(quoted(name[:_LONGEST_NAME]) for name in names[:_MOST_NAMED])
        more = " and more" if len(names) > _MOST_NAMED else ""
        return f"what it did to {shown}{more} could not be followed exactly, and was left alone"

    def _digest(self, sha1: bytes | None) -> str | None:
        if sha1 is None:
            return None
        return self._digests.of(sha1.decode()) if sha1 else ""

    def _dirty_reads(
        self, writer: BranchName, reader: BranchName, seen: dict[str, str | None]
    ) -> list[Event]:
        def each(op: Op, who: BranchName, told: bool) -> list[Event]:
            return [
                Event(self._name, op, who.run, who.branch, key=key, digest=digest if told else None)
                for key, digest in seen.items()
            ]

        who = reader.run, reader.branch
        return [
            *each("write", writer, True),
            *each("read", reader, True),
            *each("undo", writer, False),
            Event(self._name, "abort", writer.run, writer.branch),
            Event(self._name, "commit", *who, irreversible=self._is_irreversible(*who)),
        ]

    def _is_irreversible(self, run: str, name: str) -> bool:
        branch = self._core.find(BranchName(run, name))
        return branch is not None and branch.is_irreversible
