"""The rollback of the SDK's branches: their own part taken out, or a checkpoint put back."""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from monitor.workspace.erasure import Keepers, holds, parts_of
from monitor.workspace.files import ABSENT
from monitor.workspace.journal import Journal, LostWork, NoCopy, Turn, Version, key_of
from monitor.workspace.lines import MergeConflict, has_remnants
from monitor.workspace.recovery import merged, put, report_back
from monitor.workspace.reporting import add_loss
from monitor.workspace.turns import end_turn, unverified_turn
from monitor.workspace.work import Credits, Work, author_of, turns_of

# Whatever a failure leaves in the file is reported at the abort.
_FAILURES = (MergeConflict, NoCopy, OSError)


def take_out(journal: Journal, losers: list[Turn]) -> None:
    """Removes the losers' changes, which also brings back the work that they had erased."""
    ids = {turn.id for turn in losers}
    plans = []
    for path in {version.path for version in _written(journal, losers)}:
        with suppress(*_FAILURES):
            if (now := journal.current(path)) is not None:
                removal = _without(journal, now, ids)
                plans.append((now, _stack(journal, removal.under, removal.later)))
    plans = sorted((plan for plan in plans if plan[0] != plan[1]), key=lambda plan: _order(plan[1]))
    entry = _entry(journal, losers) if plans else None
    for now, new in plans:
        with suppress(*_FAILURES):
            new = _settle(journal, now, new, entry)
            back = _credit_again(journal, new, ids)
            alerted = [each for each in back if each.is_alerted]
            content = _report_undos(
                journal, losers, now, alerted[0].base if alerted else new.content
            )
            report_back(journal, now.path, back, content, new.content)


def restore(journal: Journal, first: Turn, losers: list[Turn]) -> None:
    """Put the checkpoint of `first` over the whole directory."""
    ids = {turn.id for turn in losers}
    rows = journal.sql(
        "SELECT old, min(seq) FROM changes WHERE seq > ? GROUP BY path", (first.began,)
    )
    checkpoint = list(filter(None, [journal.version(version) for version, _ in rows.fetchall()]))
    keepers = Keepers(journal, journal.state.get("head"), [e.path for e in checkpoint], False)
    journal.report(first, "restore")
    entry = _entry(journal, losers)

    def is_own(author: str) -> bool:
        return not any(_is_anothers(journal, turn, ids) for turn in turns_of(author))

    for wanted in sorted(checkpoint, key=_order):
        if (now := journal.current(path := wanted.path)) in (None, wanted) or now is None:
            continue
        if now.turn not in ids and os.fsdecode(path) in journal.state.get("ignored", ()):
            # Another party's change to a secret stays, since there would be no copy of it.
            journal.report_change(None, "write", path, wanted.content, now.content)
            continue
        try:
            _settle(journal, now, wanted, entry)
        except _FAILURES:
            journal.report_change(first, "undo", path, wanted.content, now.content)
            continue
        if not path.endswith(b"/"):
            work = keepers.work(path, now.content, Credits(journal, path))
            _, gone, _ = work.changed_to(wanted.content)
            loss = LostWork(
                0, journal.state["seq"], first.id, path, 0, ABSENT, wanted.content, True
            )
            _credit_again(journal, wanted, ids)
            for part in parts_of(journal, work, gone, wanted.content, is_own):
                if not part.is_own:
                    add_loss(journal, loss._replace(entry=entry), part, now.permissions)


def _entry(journal: Journal, losers: list[Turn]) -> int:
    return journal.add_entry(author_of([losers[-1].id]), "rollback", journal.state.get("branch"))


def _settle(journal: Journal, old: Version, new: Version, entry: int | None = None) -> Version:
    """Put a version in its file, and in the journal if it is new. Raises OSError or NoCopy."""
    if new.content != old.content:
        content = put(journal, old.path, old.content, new.content, new.permissions)
        if content != new.content:  # Git's filters can change what is written.
            new = new._replace(id=0, content=content)
    new = new if new.id else journal.add_version(new)
    journal.move(old, new, entry if new.content != old.content else None)
    return new


def _stack(journal: Journal, under: Version, versions: list[Version]) -> Version:
    """Chains the versions on top of `under`. Returns the last, which is not yet in the journal."""
    for version in versions[:-1]:
        under = journal.add_version(version._replace(parent=under.id), is_past=True)
    return versions[-1]._replace(parent=under.id) if versions else under


def _credit_again(journal: Journal, now: Version, losers: Collection[int]) -> list[LostWork]:
    """Drops the losers as authors of the file. Returns the others' work that is back in it."""
    credits, back = Credits(journal, now.path), []
    credits.drop(losers)
    for loss in journal.losses("path = ? AND NOT is_back", now.path):
        version = journal.version(loss.version)
        if not (loss.eraser in losers and version and _is_anothers(journal, version.turn, losers)):
            continue
        if holds(journal, now.path, loss.base, version.content, now.content):
            pieces = Work(journal, now.path, loss.base, version.content).pieces
            authors = (author_of(version.turns),)
            credits.add([each._replace(authors=authors) for each in pieces], pieces)
            back.append(loss)
    credits.save()
    return back


def abort(journal: Journal, losers: list[Turn]) -> None:
    """Aborts the losers, and first reports any leftovers that the events so far would not show."""
    ids, written = {turn.id for turn in losers}, _written(journal, losers)
    for path in sorted({version.path for version in written if not version.path.endswith(b"/")}):
        now = journal.current(path)
        own = next((each for each in journal.ancestry(now) if each.turn in ids), None)
        if now is None or own is None:
            continue
        with suppress(MergeConflict, NoCopy):
            if (removal := _without(journal, now, ids)).content == now.content:
                _settle(journal, now, _stack(journal, removal.under, removal.later))
                _report_undos(journal, losers, now, now.content)
                continue
        if own != now:  # The write has no digest, since it is only a part of the file.
            journal.report(journal.turn(own.turn), "write", key=key_of(path))
    for version in _in_head(journal, written):
        journal.report(journal.turn(version.turn), "write", key=key_of(b"HEAD:" + version.path))
    if shared := _perhaps_theirs(journal, losers):
        doubt = (
            "a loser's call overlapped another, so its rollback left what either may have written"
        )
        turn = unverified_turn(journal, "overlap", doubt)
        for now in shared:
            journal.report_change(turn, "write", now.path, now.content, now.content)
        end_turn(journal, turn, "commit")
    for turn in losers:
        end_turn(journal, turn, "abort")


def _order(version: Version) -> tuple[bool, bytes]:
    """Sorts deletions first, since they may free a name."""
    return version.content != ABSENT, version.path


def _written(journal: Journal, turns: list[Turn]) -> list[Version]:
    return [version for turn in turns for version in journal.versions("turn = ?", turn.id)]


def _is_anothers(journal: Journal, turn_id: int | None, losers: Collection[int]) -> bool:
    turn = journal.turn(turn_id)
    return turn is None or (turn.id not in losers and turn.state != "lost")


def _report_undos(journal: Journal, losers: list[Turn], old: Version, new: str) -> str:
    """Returns what the engine now takes the file to hold."""
    key = key_of(old.path)
    wrote = "SELECT 1 FROM events WHERE key = ? AND seq > ? AND +turn = ? AND op = 'write'"
    writers = [turn for turn in losers if journal.value(wrote, key, turn.began, turn.id)]
    is_covered = old.content == new and old.turn not in {turn.id for turn in losers}
    for turn in writers if is_covered else writers[:-1]:
        journal.report(turn, "undo", key=key)
    # There is no `before`, since the file never held the states between the undos.
    if len(writers) > 1 and not is_covered:
        journal.report(writers[-1], "undo", key=key, digest=journal.digest(new), partial=True)
    elif writers and not is_covered:
        journal.report_undo(writers[-1], old.path, old.content, new)
    return new if writers else old.content


def _in_head(journal: Journal, written: list[Version]) -> Iterator[Version]:
    """Yields a version for each file whose edit was committed. Git's history is never rewritten."""
    head, git = journal.state.get("head"), journal.git
    moved = [version for version in written if version.head != head]
    if git is None or head is None or not moved:
        return
    paths = {version.path for version in moved}
    at = {commit: git.contents(commit, paths) for commit in {head, *(each.head for each in moved)}}
    for version in moved:
        path = version.path
        now, then = (at[commit].get(path, ABSENT) for commit in (head, version.head))
        if (
            path in paths
            and now != then
            and holds(journal, path, version.base, version.content, now)
        ):
            paths.remove(path)
            yield version


def _perhaps_theirs(journal: Journal, losers: list[Turn]) -> list[Version]:
    """The files whose content builds on a change that could have been a loser's."""
    ids, began = {turn.id for turn in losers}, min(turn.began for turn in losers)
    files = []
    for (path,) in journal.sql(
        "SELECT DISTINCT path FROM changes WHERE seq > ?", (began,)
    ).fetchall():
        line = list(journal.ancestry(journal.current(path)))
        if any(ids.intersection(each.turns) for each in line if each.rivals):
            files += [] if path.endswith(b"/") else line[:1]
    return files


class _Removal(NamedTuple):
    """One file without some turns' work: `later` are the others' versions, made on `under`."""

    under: Version
    later: list[Version]

    @property
    def content(self) -> str:
        return (self.later[-1] if self.later else self.under).content


def _without(journal: Journal, now: Version, turns: Collection[int]) -> _Removal:
    """Raises MergeConflict or NoCopy if their part cannot be told from the others'."""
    line = list(journal.ancestry(now))[::-1]
    first = next((n for n, each in enumerate(line) if each.turn in turns), len(line))
    if first == 0:
        under = journal.add_version(Version(0, now.path, line[0].base))
    else:
        under = line[first - 1]
    content, later = under.content, []
    own = [each for each in line if each.turn in turns]
    for version in line[first:]:
        if version.turn in turns:
            continue
        base = content
        if version.kind == "overwrite" or version.base == ABSENT:
            content = version.content
        else:
            try:
                content = merged(journal, now.path, version.base, base, version.content)
            except MergeConflict:
                if any(_shows(journal, each, now.content) for each in own if each.id < version.id):
                    raise
                content = version.content
        commit_id = version.commit_id if content == version.content else None
        later.append(version._replace(id=0, content=content, base=base, commit_id=commit_id))
    return _Removal(under, later)


def _shows(journal: Journal, version: Version, content: str) -> bool:
    contents = (version.base, version.content, content)
    return has_remnants(*(journal.data(each, version.path) for each in contents))
