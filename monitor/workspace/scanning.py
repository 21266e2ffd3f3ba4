"""Finds the files that have changed since the last look.

In a checkout, git knows the clean files, and the journal has rows only for those that have changed
at some time. In a plain directory it has a row for each.
"""

import os
from collections.abc import Collection
from typing import NamedTuple

from monitor.workspace.files import (
    ABSENT,
    BESIDE,
    DRAFT,
    EXECUTABLE,
    LINK,
    PLAIN,
    File,
    blob_of,
    mode_of,
    stamp_of,
)
from monitor.workspace.git import STASH, Git, GitError, Status
from monitor.workspace.ignoring import (
    PathTest,
    has_a_secrets_name,
    is_an_environment_file,
    matcher,
    patterns_in,
    with_folders,
)
from monitor.workspace.journal import Journal, Version

_OURS = (DRAFT.decode(), f"*{BESIDE.decode()}", f"*{BESIDE.decode()}-[0-9]*")
_GIT_STATE = ("head", "branch", "tips", "stashes", "last_commit", "added", "ignored")
_BATCH_BYTES = 32 * 2**20
_FORGET_IF_CHANGED = (
    "DELETE FROM files WHERE path = ? AND (SELECT content FROM versions WHERE id = version) != ?"
)


class Change(NamedTuple):
    old: Version
    content: str
    permissions: int | None
    changed_at: float | None
    commit_id: str | None  # HEAD's commit, if that has this content
    is_checked_out: bool  # git put it there, from a commit that was not made just now
    pulled: str | None = None  # what a commit that was not made just now has changed it to
    stash: str | None = None  # one that has just been made, and has a change to this file
    is_stashed: bool = False  # that stash has just the old content, so it is no other worktree's
    was_tracked: bool = False
    is_ignored: bool = False  # git ignores it, and it is watched only for a program's rollbacks

    @property
    def path(self) -> bytes:
        return self.old.path


class Scan(NamedTuple):
    changes: list[Change]
    old_head: str | None = None
    is_first: bool = False
    has_moved: bool = False  # HEAD or a branch has moved
    made: Collection[str] = ()  # the commits that were made since the last look
    deleted: Collection[str] = ()  # the tips of the branches that were deleted
    old_branch: str | None = None


def scan(journal: Journal, ignore: Collection[str]) -> Scan:
    """Keeps a copy of each new content. The caller moves each changed file to its new version."""
    state, git, status = journal.state, journal.git, None
    try:
        status = git.status() if git else None
    except GitError:
        if "head" in state:
            raise
    patterns = patterns_in(journal.root)
    ignores = _matcher(journal, [*ignore, *patterns])
    if patterns != state.get("patterns", []):
        _stop_copying(journal, matcher(patterns))
    was_hidden = _was_hidden(journal)
    if git is None or status is None:
        found = _scan_directory(journal, ignores, was_hidden)
        for name in _GIT_STATE:
            state.pop(name, None)
    else:
        found = _scan_checkout(journal, git, status, ignores, was_hidden)
    state |= {"ignore": list(ignore), "patterns": patterns}
    # Deletions come first, so that a file's place is free before a folder takes it.
    found.changes.sort(key=lambda change: (change.content != ABSENT, change.path))
    return found


def _matcher(journal: Journal, patterns: Collection[str]) -> PathTest:
    """Whether a name or a path is left out. Its folders are not looked at."""
    match = matcher([*patterns, *_OURS])
    ours = os.path.dirname(os.path.dirname(journal.folder))
    inside = os.fsencode(ours.removeprefix(journal.root + os.sep).replace(os.sep, "/"))
    return lambda path: match(path) or path == inside


def _stop_copying(journal: Journal, ignores: PathTest) -> None:
    paths = journal.sql("SELECT DISTINCT path FROM versions").fetchall()
    journal.make_private(path for (path,) in paths if with_folders(ignores, path))


def _was_hidden(journal: Journal) -> PathTest:
    """Tests whether the last look left a path out.

    Such a file is not new, so no rollback deletes it.
    """
    state = journal.state
    ignores = _matcher(journal, [*state.get("ignore", ()), *state.get("patterns", ())])
    ignored = {os.fsencode(path) for path in state.get("ignored", ())}
    return lambda path: with_folders(lambda each: each in ignored or ignores(each), path)


def _scan_directory(journal: Journal, ignores: PathTest, was_hidden: PathTest) -> Scan:
    is_first = "ignore" not in journal.state or "head" in journal.state
    if is_first:
        journal.sql("UPDATE files SET is_watched = 1")
    known = dict(journal.sql("SELECT path, stamp FROM files"))
    paths = [path for path, stamp in journal.files.walk(ignores) if known.pop(path, 0) != stamp]
    paths += [
        path
        for path, stamp in known.items()
        if stamp != stamp_of(None) and not with_folders(ignores, path)
    ]
    changes = []
    for path, file in read_files(journal, None, paths).items():
        before = file if is_first or was_hidden(path) else File(ABSENT)
        old = _note(journal, path, file, True, before, None)
        if old.content != file.content:
            changes.append(
                Change(old, file.content, file.permissions, file.changed_at, None, False)
            )
    return Scan(changes, is_first=is_first)


def _scan_checkout(
    journal: Journal,
    git: Git,
    status: Status,
    ignores: PathTest,
    was_hidden: PathTest,
) -> Scan:
    state, head = journal.state, status.head
    is_first = "ignore" not in state
    old_head = head if is_first else state.get("head")
    # The checkout has been replaced by another clone.
    if old_head not in (head, None) and not git.resolve(old_head):
        journal.sql("DELETE FROM files WHERE NOT is_watched")
        old_head = head
    ignored = status.ignored | status.checkouts
    hidden = sorted(map(os.fsdecode, ignored))
    if hidden != state.get("ignored"):
        journal.make_private(status.ignored)
    secrets = set(filter(has_a_secrets_name, status.ignored if "has_program" in state else ()))
    status.dirty.update(dict.fromkeys(secrets - status.dirty.keys(), ""))
    stamps = dict(journal.sql("SELECT path, stamp FROM files WHERE is_watched"))
    moved = git.differing(old_head, head) if old_head != head else set()
    paths, unchanged = [], []
    for path in stamps.keys() | status.dirty.keys() | moved:
        if path.endswith(b"/") or (
            path not in status.dirty and with_folders(ignored.__contains__, path)
        ):
            journal.sql("DELETE FROM files WHERE path = ?", (path,))
        elif with_folders(ignores, path):
            continue
        elif not _has_stamp(journal, path, stamps.get(path)):
            paths.append(path)
        elif path not in status.dirty:
            unchanged.append(path)
    for path in unchanged:  # These were committed as they stood.
        _note_committed(journal, path, head)
        journal.sql("UPDATE files SET stamp = NULL, is_watched = 0 WHERE path = ?", (path,))

    in_head = git.contents(head, paths)
    in_old_head = in_head if old_head == head else git.contents(old_head, paths)
    files = {p: File(in_head[p]) for p in paths if p in in_head and p not in status.dirty}
    files |= read_files(journal, git, [path for path in paths if path not in files])
    for path, file in files.items():
        # With core.fileMode off, git does not believe the file's own execute bit.
        if {mode := status.dirty.get(path), mode_of(file.content)} == {PLAIN, EXECUTABLE}:
            files[path] = file._replace(content=f"{mode}:{blob_of(file.content)}")
    tips, old_tips = git.tips(), state.get("tips")
    has_moved = old_head != head or tips != old_tips
    made = _commits_made(journal, git) if has_moved and head else []
    committed_now: Collection[bytes] = ()
    if moved and paths:
        committed_now = moved if made is None else dict(git.written_by(made, paths))
    stashed = _newly_stashed(journal, git, tips, paths, in_old_head)
    added = set(map(os.fsencode, state.get("added", ())))
    changes = []
    for path, file in files.items():
        before = File(in_old_head.get(path, ABSENT))
        if before.content == ABSENT and was_hidden(path):
            before = file
        if path in secrets and not is_an_environment_file(path):
            # A renewed token or Terraform's state must not be taken back, so it is found afresh.
            before = file
            journal.sql(_FORGET_IF_CHANGED, (path, file.content))
        is_clean = file.content == in_head.get(path, ABSENT)
        is_watched = path in status.dirty or not is_clean
        old = _note(journal, path, file, is_watched, before, old_head)
        if old.content != file.content:
            is_ignored = path in secrets or (
                file.content == ABSENT and os.fsdecode(path) in state.get("ignored", ())
            )
            is_checked_out = is_clean and path not in committed_now and not is_ignored
            about = (file.permissions, file.changed_at, head if is_clean else None, is_checked_out)
            is_pulled = path in moved and path not in committed_now
            pulled = in_head.get(path, ABSENT) if is_pulled else None
            stash, content = stashed.get(path, (None, None))
            in_git = (pulled, stash, content == old.content, path in in_old_head or path in added)
            changes.append(Change(old, file.content, *about, *in_git, is_ignored))
        elif is_clean:
            _note_committed(journal, path, head)
    deleted = [tip for name, tip in (old_tips or {}).items() if name not in tips and name != STASH]
    old_branch = state.get("branch")
    state |= {"head": head, "branch": status.branch, "tips": tips, "ignored": hidden}
    state["added"] = list(map(os.fsdecode, status.added))
    made = made if made and old_tips is not None else []
    return Scan(changes, old_head, is_first, has_moved, made, deleted, old_branch)


def _commits_made(journal: Journal, git: Git) -> list[str] | None:
    """The commits made since the last look, or None if git does not say."""
    if (made := git.commits_made()) is None:
        return None
    last = journal.state.get("last_commit")
    journal.state["last_commit"] = made[0] if made else None
    return made[: made.index(last)] if last in made else made


def _newly_stashed(
    journal: Journal, git: Git, tips: dict[str, str], paths: list[bytes], clean: dict[bytes, str]
) -> dict[bytes, tuple[str, str]]:
    """The stashes made since the last look, by the paths that they change, with the contents."""
    state = journal.state
    if tips.get(STASH) == state.get("tips", {}).get(STASH):
        return {}
    known, state["stashes"] = state.get("stashes", []), git.stashes()
    found = {}
    for stash in state["stashes"] if "tips" in state else ():
        if stash not in known:
            contents = git.stashed(stash, paths)
            for path in paths:
                if contents.get(path) != clean.get(path):
                    found[path] = (stash, contents.get(path, ABSENT))
    return found


def _has_stamp(journal: Journal, path: bytes, stamp: str | None) -> bool:
    try:
        return stamp is not None and stamp == stamp_of(journal.files.status(path))
    except PermissionError:
        return True


def _note_committed(journal: Journal, path: bytes, head: str | None) -> None:
    journal.sql(
        "UPDATE versions SET commit_id = ? WHERE id = (SELECT version FROM files WHERE path = ?)",
        (head, path),
    )


def _note(
    journal: Journal, path: bytes, file: File, is_watched: bool, before: File, head: str | None
) -> Version:
    """Returns the file's last known version, which is `before` if the journal has none."""
    old = journal.current(path) or journal.add_version(
        Version(0, path, before.content, before.permissions, commit_id=head)
    )
    if file.content == old.content and file.permissions not in (None, old.permissions):
        journal.sql("UPDATE versions SET permissions = ? WHERE id = ?", (file.permissions, old.id))
    row = (path, old.id, file.trusted_stamp if is_watched else None, is_watched)
    journal.sql("INSERT OR REPLACE INTO files VALUES (?, ?, ?, ?)", row)
    return old


def read_files(journal: Journal, git: Git | None, paths: list[bytes]) -> dict[bytes, File]:
    """Reads the files and keeps their copies. Those that may not be read are left out."""
    files: dict[bytes, File] = {}
    batch: dict[bytes, File] = {}
    size = 0
    for number, path in enumerate(paths, 1):
        try:
            batch[path] = file = journal.files.read(path)
            size += len(file.data or b"")
        except PermissionError:
            pass
        if size > _BATCH_BYTES or number == len(paths):
            if git is not None:
                _name_as_git_does(journal, git, batch)
            for each, file in batch.items():
                journal.keep(file.content, file.data, each)
                files[each] = file._replace(data=None)
            batch, size = {}, 0
    return files


def _name_as_git_does(journal: Journal, git: Git, files: dict[bytes, File]) -> None:
    """Asks git for the blob ids, since with CRLF or a filter a blob is not the file's bytes."""
    paths = [
        path
        for path, file in files.items()
        if file.data is not None
        and mode_of(file.content) != LINK
        and file.content != getattr(journal.current(path), "content", None)
    ]
    try:
        blobs = git.blob_ids(paths)
    except GitError:  # One of the files has just been deleted.
        return
    for path, blob in zip(paths, blobs, strict=True):
        if _has_stamp(journal, path, (file := files[path]).stamp):
            files[path] = file._replace(content=f"{mode_of(file.content)}:{blob}")
