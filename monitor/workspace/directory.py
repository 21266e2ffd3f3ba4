"""A watched directory, as the hook, the commands and the SDK all come to it."""

import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from monitor.model.text import printable
from monitor.workspace import inference
from monitor.workspace.git import checkout_of
from monitor.workspace.ignoring import IGNORED
from monitor.workspace.journal import FILE_NAME, Journal, folder_for, make_folder
from monitor.workspace.keeping import claim_packing, prune
from monitor.workspace.opening import opened
from monitor.workspace.turns import LONGEST_SILENCE, Call, end_turn, is_alive, unverified_turn

HOOK_TIMEOUT = 30  # seconds, after which the agent ends the hook
_RUNNING_HOOK = "hook-"


def has_journal(root: str) -> bool:
    return os.path.exists(os.path.join(folder_for(root), FILE_NAME))


def watched_root(folder: str) -> str | None:
    """The nearest folder, from this one up, that has a journal or is the top of a checkout."""
    start = folder = os.path.realpath(folder)
    top, home = checkout_of(folder), os.path.realpath(os.path.expanduser("~"))
    while folder != home or folder == start:  # a home that is a checkout is not the project
        if folder == top or has_journal(folder):
            return folder
        if (parent := os.path.dirname(folder)) == folder:
            break
        folder = parent
    return None


class Directory:
    def __init__(self, root: str, patience: float = 600, folder: str | None = None) -> None:
        self.root = root
        self.folder = folder or folder_for(root)
        self._patience = patience

    @contextmanager
    def journal(self) -> Iterator[Journal]:
        with opened(self.root, self.folder, self._patience) as journal:
            yield journal
            must_pack = claim_packing(journal)
        if must_pack:
            start_detached("monitor.workspace.keeping", self.root, self.folder)
        for path in journal.to_remove:
            with suppress(FileNotFoundError):
                os.unlink(path)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Keeps a file while the block runs.

        If it fails or is killed, the next look reports that.
        """
        make_folder(self.folder)
        path = os.path.join(self.folder, f"{_RUNNING_HOOK}{time.time_ns()}-{os.getpid()}")
        with open(path, "w", encoding="utf-8") as note:
            try:
                yield
            except Exception as error:
                note.write(reason_of(error))
                raise
        with suppress(FileNotFoundError):
            os.unlink(path)


def start_detached(module: str, *words: str) -> None:
    nowhere = subprocess.DEVNULL  # The agent waits until the hook's pipes have closed.
    subprocess.Popen(
        [sys.executable, "-P", "-m", module, *words],
        stdin=nowhere,
        stdout=nowhere,
        stderr=nowhere,
        start_new_session=True,
    )


def reason_of(error: Exception) -> str:
    return printable(str(error) or type(error).__name__, 200)


def look(
    journal: Journal, ignore: Collection[str] | None = None, calls: list[Call] | None = None
) -> None:
    """Bring the journal up to date. By default it leaves out what the last look left out."""
    ignore = journal.state.get("ignore", IGNORED) if ignore is None else ignore
    inference.look(journal, ignore, calls, was_blind=_report_failed_hooks(journal))
    silent = (
        "state = 'open' AND pid IS NULL AND heard_at < ?1 "
        "AND NOT EXISTS (SELECT 1 FROM calls WHERE turn = turns.id) "
        "AND NOT EXISTS (SELECT 1 FROM parties AS own JOIN parties AS kin USING (chat) "
        "JOIN turns AS other ON other.run = kin.run "
        "WHERE own.run = turns.run AND other.state = 'open' AND other.heard_at >= ?1)"
    )
    for turn in journal.turns(silent, time.time() - LONGEST_SILENCE):
        end_turn(journal, turn, "commit")  # No hook reports that a turn was interrupted.
    prune(journal)


def _report_failed_hooks(journal: Journal) -> bool:
    failures = []
    for name in sorted(
        each for each in os.listdir(journal.folder) if each.startswith(_RUNNING_HOOK)
    ):
        began, pid = map(int, name.removeprefix(_RUNNING_HOOK).split("-"))
        # This is checked before the file is read, since a hook that ends well removes its file.
        is_over = not is_alive(pid) or time.time() - began / 1e9 > 10 * HOOK_TIMEOUT
        path = os.path.join(journal.folder, name)
        with suppress(FileNotFoundError), open(path, encoding="utf-8", errors="replace") as note:
            if (reason := note.read()) or is_over:
                failures.append((began / 1e9, reason or "it was ended before it had finished"))
                journal.to_remove.append(path)
    if failures:
        since, until = (
            time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(each))
            for each in (failures[0][0], time.time())
        )
        reason = f"a hook failed ({failures[0][1]}), so nothing was watched from {since} to {until}"
        end_turn(journal, unverified_turn(journal, "unwatched", reason), "commit")
    return bool(failures)
