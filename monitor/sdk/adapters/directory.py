"""`watch.directory`: the SDK's way into a directory's journal, which other processes share."""

import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.errors import UserError
from monitor.model.alert import Alert, BranchName
from monitor.model.event import Event
from monitor.sdk.adapters.base import SharedAdapter
from monitor.sdk.errors import Objection
from monitor.sdk.guard.outcomes import roll_back
from monitor.sdk.guard.questions import to_commit, to_rollback
from monitor.sdk.tree import BranchState, Outcome, Step, named
from monitor.workspace import losers as rollbacks
from monitor.workspace import turns, verdicts
from monitor.workspace.commands import tool_for
from monitor.workspace.directory import Directory, look
from monitor.workspace.holding import hold_secrets
from monitor.workspace.ignoring import IGNORED as IGNORED
from monitor.workspace.journal import Journal, Turn, folder_for, key_of, make_folder
from monitor.workspace.reporting import is_lacking
from monitor.workspace.shell import inside
from monitor.workspace.turns import Tool

AnyPath = str | os.PathLike[str]
Paths = AnyPath | Iterable[AnyPath]

_entered: ContextVar[tuple["ToolCall", ...]] = ContextVar("rollwatch_calls", default=())


class ToolCall:
    """For `with` or `async with`. What changed is attributed even if the block raises."""

    def __init__(
        self, owner: "WatchedDirectory", branch: BranchState | None, tool: Tool, reads: list[str]
    ) -> None:
        self.owner, self.branch, self.tool, self.reads = owner, branch, tool, reads
        self.id = 0
        self.thread: threading.Thread | None = None
        self.has_ended = threading.Event()

    def __enter__(self) -> None:
        outer = [each for each in _entered.get() if each.owner is self.owner]
        self.thread = threading.current_thread()
        self.owner.begin(self, outer[-1].id if outer else None)
        _entered.set((*_entered.get(), self))

    def __exit__(self, *_: object) -> None:
        _entered.set(tuple(each for each in _entered.get() if each is not self))
        try:
            self.owner.end(self)
        finally:
            self.has_ended.set()

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        self.__exit__()


class WatchedDirectory(SharedAdapter):
    """A key is a file's path inside it. A branch's checkpoint is taken at its first tool call."""

    def __init__(self, name: str, path: Path, ignore: Iterable[str]) -> None:
        if not path.is_dir():
            raise NotADirectoryError(f"{path} is not a directory")
        super().__init__(name)
        self.path = path
        self._ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        self._turns: weakref.WeakKeyDictionary[BranchState, int] = weakref.WeakKeyDictionary()
        self._calls: set[ToolCall] = set()
        self._secrets: dict[str, bytes] = {}
        self._restoring: dict[frozenset[BranchState], None] = {}

    @property
    def identity(self) -> Path:
        return self.path

    def open(self) -> None:
        self._directory = Directory(str(self.path), folder=self._journal_folder())
        with self._looking() as journal:
            journal.state["namespace"] = self.name

    def tool_call(
        self,
        branch: BranchState | None = None,
        *,
        reads: Paths = (),
        edits: Paths = (),
        command: str = "",
        overwrites: bool = False,
    ) -> ToolCall:
        """What changes during the block is the work of `branch`, by default the caller.

        `reads` names the files and folders that the tool depends on. A file that it changes
        counts as read too, unless it `overwrites` files without looking at them. A change to a
        file in `edits`, or that a shell `command` gives to `rm` or `mv`, is no rollback.
        """
        root = str(self.path)
        edits = _several(edits)
        links = (inside(root, root, os.fspath(each)) for each in edits)
        edited = {*filter(None, links), *map(self._relative, edits)}
        tool = tool_for(command, root, root)._replace(edits=tuple(edited))
        tool = tool._replace(reads_first=not overwrites, overwrites=overwrites)
        tool = tool._replace(edits_only=False, task=None)  # the block may do more than its command
        paths = list(map(self._relative, _several(reads)))
        return ToolCall(self, branch or self.core.caller(), tool, paths)

    def restoring(self, branch: BranchState | None = None) -> ToolCall:
        """A tool call in which every change is a rollback, even to contents never seen before."""
        return ToolCall(self, branch or self.core.caller(), Tool(restores=True), [])

    def read_text(self, path: AnyPath, encoding: str = "utf-8") -> str:
        with ToolCall(self, self.core.caller(), Tool(edits_only=True), [self._relative(path)]):
            return (self.path / path).read_text(encoding)

    def restore(self, *branches: BranchState, force: bool = False) -> None:
        """Roll them back by putting the earliest one's checkpoint over the whole directory.

        That erases whatever others wrote since, so the guard is asked first. `Branch.rollback`
        takes out a branch's own changes only.
        """
        group = frozenset(branches)
        self._restoring[group] = None
        try:
            roll_back(self.core, branches, force)
        finally:
            self._restoring.pop(group, None)

    # Tool calls

    def begin(self, call: ToolCall, outer: int | None) -> None:
        if call.branch is not None:
            self.enlist(call.branch)
        with self._looking() as journal:
            turn = self._turn(journal, call.branch) if call.branch else None
            hold_secrets(journal, list(self._turns.values()))
            for path in call.reads:
                self._report_read(journal, turn, path)
            call.id = turns.begin_call(journal, turn, call.tool, pid=os.getpid(), inside=outer)
        self._calls.add(call)

    def end(self, call: ToolCall) -> None:
        try:
            with self._looking() as journal:
                turns.end_call(journal, call.id)
        except Exception:
            with self._directory.journal() as journal:  # or it would be blamed for ever
                turns.end_call(journal, call.id)
            raise
        finally:
            self._calls.discard(call)

    def _relative(self, path: AnyPath) -> str:
        whole = (self.path / path).resolve()
        if not whole.is_relative_to(self.path):
            raise ValueError(f"{path} is outside {self.path}")
        return "/".join(whole.relative_to(self.path).parts)

    def _report_read(self, journal: Journal, turn: Turn | None, name: str) -> None:
        path = os.fsencode(name)
        erased = journal.losses("eraser = ? AND is_alerted AND NOT is_back", turn and turn.id)
        if (self.path / name).is_dir():
            prefix = path + b"/" if path else b""
            # A branch that has stashed others' work may run its tests without it.
            if not any(loss.path.startswith(prefix) for loss in erased):
                journal.report(turn, "read", prefix=key_of(prefix))
        elif not (erased and is_lacking(journal, path)):
            version = journal.current(path)
            digest = None if version is None else journal.digest(version.content)
            journal.report(turn, "read", key=key_of(path), digest=digest)

    def _turn(self, journal: Journal, branch: BranchState) -> Turn:
        """Tells the journal of the branch and its ancestors, if it has not heard of them."""
        if turn := self._known(journal, branch):
            return turn if turn.pid == os.getpid() else journal.update(turn, pid=os.getpid())
        run, run_id = branch.run.name, branch.run_id
        undecided = "run = ? AND branch = ? AND state IN ('open', 'committed')"
        for stale in journal.turns(f"{undecided} AND state = 'open'", run, branch.name):
            reason = "another branch took its name before it had ended"
            turns.end_turn(journal, journal.update(stale, gap=reason), "commit")
        if branch.parent is not None:
            parent: Turn | None = self._turn(journal, branch.parent)
        else:
            parent = max(journal.turns(undecided, run, branch.parent_name), default=None)
        # A run's branches that follow one another are a chat's turns, and not rivals.
        is_alone = branch.parent_name is None and set(branch.run.undecided) <= {branch.name}
        party = f"{run_id}" if is_alone else f"{run_id} {branch.name}"
        turn = turns.begin_turn(journal, run, branch.name, party, run_id, parent, os.getpid())
        self._turns[branch] = turn.id
        journal.report(turn, "fork", **branch.fork_fields())
        if not branch.is_open:
            turns.end_turn(journal, turn, "abort" if branch.lost else "commit")
        return journal.turn(turn.id) or turn

    def _known(self, journal: Journal, branch: BranchState) -> Turn | None:
        if turn := journal.turn(self._turns.get(branch)):
            return turn
        same = "run = ? AND branch = ? AND run_id = ? AND state IN ('open', 'committed')"
        for turn in journal.turns(same, *(branch.run.name, branch.name, branch.run_id)):
            self._turns[branch] = turn.id  # it has been handed over
            return turn
        return None

    def pack(self, branch: BranchState) -> str:
        with self._looking() as journal:
            self._turn(journal, branch)
        return ""

    # Outcomes

    def against_commit(
        self, branches: Sequence[BranchState], losers: Collection[BranchState]
    ) -> list[Alert]:
        with self._looking() as journal, journal.dry_run():
            if lost := self._family(journal, losers):
                rollbacks.take_out(journal, lost)
                rollbacks.abort(journal, lost)
            return self._against_commit(journal, branches).alerts

    def _against_commit(self, journal: Journal, branches: Sequence[BranchState]) -> Objection:
        winners = self._turns_of(journal, branches)
        family = turns.with_descendants(journal, winners)
        seen = verdicts.history(journal, family)
        same_fate = {each.id for turn in family for each in journal.lineage(turn)}
        rivals = [
            verdicts.supposed(journal, turn, "abort")
            for turn in verdicts.going_on(journal, seen)
            if turn.pid is not None and turn.id not in same_fate and not self._is_resting(turn)
        ]
        commits = [verdicts.supposed(journal, turn, "commit") for turn in winners]

        def foresee(outcome: Outcome | None) -> list[Alert]:
            if outcome is None:
                return self._preview([*seen, *commits])
            return self._preview([*seen, *rivals, *commits]) if rivals else []

        return to_commit(foresee, _names(family))

    def _is_resting(self, turn: Turn) -> bool:
        branch = self.core.find(BranchName(turn.run, turn.branch))
        return branch is not None and branch.is_resting

    def against_rollback(self, losers: Collection[BranchState]) -> list[Alert]:
        self._wait_for_calls(losers)
        with self._looking() as journal:
            return self._against_abort(journal, losers, partial(self._undo, losers))

    def _against_abort(
        self, journal: Journal, losers: Collection[BranchState], first: Callable[[Journal], object]
    ) -> list[Alert]:
        if not (family := self._family(journal, losers)):
            return []
        last = journal.state["seq"]
        with journal.dry_run():
            first(journal)
            rollbacks.abort(journal, family)
            seen = verdicts.history(journal, family)
            hopes = verdicts.if_all_commit(journal, seen)

        def foresee(outcome: Outcome | None) -> list[Alert]:
            if outcome is None:
                return self._raised_after(last, seen)
            return self._raised_after(last, [*seen, *hopes]) if hopes else []

        return to_rollback(foresee, _names(family))

    def steps(self, losers: Collection[BranchState]) -> Iterable[Step]:
        def apply() -> None:
            self._wait_for_calls(losers)
            with self._looking() as journal:
                self._undo(losers, journal)

        return [Step(0, self.channel, [], apply)]

    def _undo(self, losers: Collection[BranchState], journal: Journal) -> None:
        family = self._family(journal, losers)
        if family and any(group.intersection(losers) for group in list(self._restoring)):
            rollbacks.restore(journal, min(family), family)
        else:
            rollbacks.take_out(journal, family)

    def _wait_for_calls(self, losers: Collection[BranchState]) -> None:
        """For their own calls in other threads, which would go on writing afterwards."""
        for call in list(self._calls):
            is_elsewhere = call.thread != threading.current_thread() and call not in _entered.get()
            if call.branch in losers and is_elsewhere and call.thread and call.thread.is_alive():
                call.has_ended.wait()

    def conclude(
        self, branches: Sequence[BranchState], op: Outcome, checked: bool, waiting: bool = False
    ) -> None:
        objection = Objection([])
        with self._looking() as journal:
            if checked and op == "commit":
                objection = self._against_commit(journal, branches)
            elif checked:
                objection = Objection(self._against_abort(journal, branches, lambda _: None))
            if not objection.alerts and op == "commit":
                for turn in self._turns_of(journal, branches):
                    turns.end_turn(journal, turn, op)
            elif not objection.alerts and (family := self._family(journal, branches)):
                rollbacks.abort(journal, family)
        who = named(branches)
        objection.refuse(
            f"Refused to commit {who}" if op == "commit" else f"Rolling back {who} did not work"
        )

    def _turns_of(self, journal: Journal, branches: Iterable[BranchState]) -> list[Turn]:
        return [turn for branch in branches if (turn := self._known(journal, branch))]

    def _family(self, journal: Journal, branches: Iterable[BranchState]) -> list[Turn]:
        return turns.with_descendants(journal, self._turns_of(journal, branches))

    # The journal

    @contextmanager
    def _looking(self) -> Iterator[Journal]:
        """One transaction, which begins with a look. Its events and alerts go out afterwards."""
        with self._directory.journal() as journal:
            journal.publishes, journal.held = True, self._secrets
            journal.state["has_program"] = True
            look(journal, self._ignore)
            yield journal
            last = journal.opened_at
            events = verdicts.events(journal, "seq > ?", last)
            acted = "SELECT turn FROM events WHERE seq > ?"
            ended = journal.turns(f"state != 'open' AND id IN ({acted})", last)
            alerts = self._raised_after(last, verdicts.history(journal, ended))
            verdicts.remember(journal, alerts)
        for event in map(self._as_sent, events):
            self.publish(event)
        self.core.announce(alerts)

    def _raised_after(self, seq: int, events: list[Event]) -> list[Alert]:
        alerts = self._preview(events)
        earlier = self._preview([e for e in events if (e.seq or 0) <= seq]) if alerts else []
        old = {alert.id for alert in earlier}
        return [alert for alert in alerts if alert.id not in old]

    def _preview(self, events: list[Event]) -> list[Alert]:
        engine = Engine(self.core.settings.timing, self.core.settings.policy)
        return engine.preview(map(self._as_sent, events), time.time())

    def _as_sent(self, event: Event) -> Event:
        return replace(
            event,
            namespace=self.name,
            key=event.key and self.digests.key(event.key),
            prefix=event.prefix and self.digests.prefix(event.prefix),
            labels=event.labels if event.run else self.core.labels,
        )

    def _journal_folder(self) -> str:
        try:
            make_folder(folder := folder_for(str(self.path)))
        except (OSError, UserError):  # no home, as in some containers: a journal of its own
            private = os.path.realpath(mkdtemp(prefix="rollwatch-"))
            weakref.finalize(self, _remove, private, os.getpid())
            return os.path.join(private, "workspaces", "journal")
        return folder


def _names(family: Iterable[Turn]) -> set[BranchName]:
    return {BranchName(turn.run, turn.branch) for turn in family}


def _several(paths: Paths) -> list[AnyPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's exit must not take its parent's copies
        shutil.rmtree(folder, ignore_errors=True)
