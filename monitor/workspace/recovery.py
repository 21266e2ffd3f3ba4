"""Puts work back in the files, and never overwrites other work."""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from typing import Literal, NamedTuple

from monitor.workspace.files import ABSENT, BESIDE, EMPTY_FOLDER, LINK, blob_of, content_of, mode_of
from monitor.workspace.git import GitError
from monitor.workspace.journal import Journal, LostWork, NoCopy, Version
from monitor.workspace.lines import MergeConflict, is_binary, merge_neighbours
from monitor.workspace.scanning import read_files

Outcome = Literal["restored", "merged", "deleted", "unchanged", "conflict", "failed"]
_NO_COPY = "there is no copy, as it was too large, too old, or may hold a secret"


class Edit(NamedTuple):
    """What is to be done again: the change from `base` to a version."""

    base: str
    version: Version


class Plan(NamedTuple):
    """What is to become of one file."""

    path: bytes
    now: str
    content: str
    outcome: Outcome
    edits: list[Edit]
    detail: str = ""  # where the lost version is, or why it failed


class ChangedMeanwhile(OSError):
    def __init__(self, path: bytes) -> None:
        super().__init__(f"{os.fsdecode(path)} has just been changed by somebody else")


def merged(journal: Journal, path: bytes, base: str, ours: str, theirs: str) -> str:
    """The content with both sides' changes. Raises MergeConflict or NoCopy."""
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    modes = [mode_of(each) for each in (base, ours, theirs)]
    if LINK in modes or ABSENT in (ours, theirs):
        raise MergeConflict
    mode = modes[2] if modes[1] == modes[0] else modes[1]
    if blob_of(ours) in map(blob_of, (base, theirs)) or blob_of(theirs) == blob_of(base):
        return f"{mode}:{blob_of(theirs if blob_of(ours) == blob_of(base) else ours)}"
    texts = [journal.data(each, path) or b"" for each in (base, ours, theirs)]
    if base == ABSENT or is_binary(*texts):
        raise MergeConflict
    if not journal.may_copy(path):
        raise NoCopy
    try:
        data = journal.store.merge(*texts)
    except GitError:
        data = merge_neighbours(*texts)
    journal.keep(content := content_of(mode, data), data, path)
    return content


def put(journal: Journal, path: bytes, old: str, content: str, permissions: int | None) -> str:
    """Make the file hold `content`, if it still holds `old`. Returns what is read back."""
    files, data = journal.files, journal.data(content, path)
    if journal.is_dry:
        return content
    if not path.endswith(b"/") and blob_of(_read_back(journal, path)) != blob_of(old):
        raise ChangedMeanwhile(path)
    if content == EMPTY_FOLDER:
        files.make_folder(path)
    elif data is None:
        files.remove(path)
    else:
        if permissions is None and mode_of(content) == mode_of(old):
            permissions = files.read(path).permissions
        files.write(path, mode_of(content), data, permissions)
    journal.sql("UPDATE files SET stamp = NULL, is_watched = 1 WHERE path = ?", (path,))
    return content if path.endswith(b"/") else _read_back(journal, path)


def _read_back(journal: Journal, path: bytes) -> str:
    git = journal.git if "head" in journal.state else None
    if (file := read_files(journal, git, [path]).get(path)) is None:
        raise PermissionError(f"{os.fsdecode(path)} may not be read")
    return file.content


def edits_of(journal: Journal, losses: Iterable[LostWork]) -> dict[bytes, list[Edit]]:
    """For each file, in the order in which they go back: of several rollbacks, the last first."""
    edits = defaultdict(list)
    for loss in sorted(losses, key=lambda each: (-each.seq, each.id)):
        unknown = Version(0, loss.path, "100644:unknown")
        edits[loss.path].append(Edit(loss.base, journal.version(loss.version) or unknown))
    return edits


def plan(journal: Journal, edits: dict[bytes, list[Edit]]) -> list[Plan]:
    """Call `look` first. Deletions come first in the result, since they may free a name."""
    plans = [_plan(journal, path, each) for path, each in edits.items()]
    return sorted(plans, key=lambda each: (each.content != ABSENT, each.path))


def _plan(journal: Journal, path: bytes, edits: list[Edit]) -> Plan:
    now = content = ABSENT
    try:
        known = journal.current(path)
        now = content = known.content if known else _read_back(journal, path)
        for base, version in edits:
            content = merged(journal, path, base, content, version.content)
        if content != now:
            journal.data(content, path)
            # This raises NoCopy, so that a file with no copy is never overwritten.
            journal.data(now, path)
    except (MergeConflict, NoCopy):
        try:
            journal.data(edits[-1].version.content, path)
        except NoCopy:
            return Plan(path, now, now, "failed", edits, _NO_COPY)
        return Plan(path, now, now, "conflict", edits)
    except OSError as error:
        return Plan(path, now, now, "failed", edits, error.strerror or str(error))
    if content in (now, ABSENT):
        return Plan(path, now, content, "unchanged" if content == now else "deleted", edits)
    is_exact = content == edits[-1].version.content
    return Plan(path, now, content, "restored" if is_exact else "merged", edits)


def carry_out(journal: Journal, plan: Plan) -> Plan:
    """Writes the planned content, and returns the plan with its real outcome."""
    version = plan.edits[-1].version
    if plan.content != plan.now:
        permissions = version.permissions if plan.outcome == "restored" else None
        with suppress(OSError, NoCopy):
            put(journal, plan.path, plan.now, plan.content, permissions)
            return plan
        plan = plan._replace(content=plan.now, outcome="conflict")
    if plan.outcome != "conflict":
        return plan
    # An edit that builds on another includes it, so only the later one is written.
    bases = {each.base for each in plan.edits}
    lost = [each.version for each in plan.edits if each.version.content not in {*bases, ABSENT}]
    try:
        names = [os.fsdecode(_write_beside(journal, each)) for each in lost]
    except NoCopy:
        return plan._replace(outcome="failed", detail=_NO_COPY)
    except OSError as error:
        return plan._replace(outcome="failed", detail=error.strerror or str(error))
    return plan._replace(detail=", ".join(names))


def _write_beside(journal: Journal, version: Version) -> bytes:
    data = journal.data(version.content, version.path) or b""
    folder, _, name = version.path.rpartition(b"/")
    while folder and not journal.files.can_hold_files(folder):
        folder = folder.rpartition(b"/")[0]
    stem = (folder + b"/" if folder else b"") + name[:200] + BESIDE
    for number in count(1):
        path = stem + (b"-%d" % number if number > 1 else b"")
        if journal.files.status(path) is None:
            journal.files.write(path, mode_of(version.content), data, version.permissions)
            break
        if journal.files.read(path).data == data:
            break
    return path


def report_back(journal: Journal, path: bytes, losses: list[LostWork], old: str, new: str) -> None:
    """The engine knows that a write is back when its digest is written again."""
    content = old
    for loss in losses:
        journal.sql("UPDATE losses SET is_back = 1 WHERE id = ?", (loss.id,))
        if loss.is_alerted and (version := journal.version(loss.version)):
            journal.report_change(None, "write", path, content, version.content)
            content = version.content
    if content != new:
        journal.report_change(None, "write", path, content, new)
