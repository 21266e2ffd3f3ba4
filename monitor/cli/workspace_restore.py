"""`rollwatch workspace log`, `restore` and `recover`."""

import argparse
import os
import time
from collections.abc import Iterator

from monitor.cli.terminal import say
from monitor.cli.workspace_setup import paths_in, watched
from monitor.cli.workspace_status import culprit_of
from monitor.errors import UserError
from monitor.model.text import printable
from monitor.present.terminal import counted
from monitor.workspace import recovery, verdicts, wording
from monitor.workspace.diffs import diff
from monitor.workspace.directory import Directory, look
from monitor.workspace.files import ABSENT
from monitor.workspace.ignoring import with_folders
from monitor.workspace.journal import Entry, Journal, LostWork, Version
from monitor.workspace.recovery import Edit, Plan
from monitor.workspace.turns import Call, Tool

_FILES_LISTED = 10
_LEFT_TO_DO = 1


def _changes(journal: Journal, entry: int, paths: list[bytes]) -> list[tuple[Version, Version]]:
    rows = journal.sql("SELECT path, old, new FROM changes WHERE entry = ? ORDER BY path", (entry,))
    pairs = (
        (journal.version(old), journal.version(new))
        for path, old, new in rows.fetchall()
        if not path.endswith(b"/")
        and (not all(paths) or not paths or with_folders(paths.__contains__, path))
    )
    return [(old, new) for old, new in pairs if old and new]


def log(args: argparse.Namespace) -> int:
    lines: list[str] = []
    count = 0
    with watched(args).journal() as journal:  # it is printed afterwards, since a pager may wait
        look(journal)
        paths = paths_in(journal.root, args)
        for entry in journal.entries("TRUE ORDER BY id DESC"):
            if changes := _changes(journal, entry.id, paths):
                if 0 < args.n < (count := count + 1):
                    break
                lines += _described(journal, entry, changes, args.patch)
    for line in lines:
        print(line)
    if not count:
        say("No change to these paths has been seen." if paths else "No change has been seen yet.")
    elif 0 < args.n < count:
        say("There are earlier changes: -n 0 lists all.")
    return 0


def _described(
    journal: Journal, entry: Entry, changes: list[tuple[Version, Version]], has_diffs: bool
) -> Iterator[str]:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.made_at))
    branch = entry.branch and f"on {entry.branch}"
    about = (str(entry.id), when, wording.who(journal, entry.author), entry.label, branch)
    yield printable("  ".join(filter(None, about)))
    if lost := journal.losses("entry = ? AND (is_alerted OR is_allowed)", entry.id):
        whose = wording.whose(journal, wording.authors_of(journal, lost))
        allowed = ", as allowed" * all(each.is_allowed for each in lost)
        yield f"    took out {whose}{allowed}{', now back' * all(each.is_back for each in lost)}"
    for old, new in changes if has_diffs else changes[:_FILES_LISTED]:
        kind = "A" if old.content == ABSENT else "D" if new.content == ABSENT else "M"
        yield f"    {kind} {printable(os.fsdecode(old.path))}"
        if has_diffs:
            yield from (f"      {e}" for e in diff(journal, old.path, old.content, new.content))
    if not has_diffs and (more := len(changes) - _FILES_LISTED) > 0:
        yield f"    … and {counted(more, 'more file')}"


def restore(args: argparse.Namespace) -> int:
    directory = watched(args)
    with directory.journal() as journal:  # by itself, so that its copies outlast a kill
        look(journal)
        is_known = 0 < args.entry < 2**63 and journal.entries("id = ?", args.entry)
        if not is_known:
            raise UserError(f"{journal.root} has no change {args.entry}: `log` there lists them")
        paths = paths_in(journal.root, args)
        for name, path in zip(args.paths, paths, strict=True):
            if not _changes(journal, args.entry, [path]):
                raise UserError(f"change {args.entry} did not touch {name}")
        pairs = (e if args.after else e[::-1] for e in _changes(journal, args.entry, paths))
        edits = {base.path: [Edit(base.content, wanted)] for base, wanted in pairs}
        if _is_on_another_branch(journal, args, [args.entry]):
            return _LEFT_TO_DO
        # The branch that a change deleted is in no file.
        edits = edits or recovery.edits_of(journal, journal.losses("entry = ?", args.entry))
    return _put_back(directory, args, edits, [], f"restore {args.entry}")


def recover(args: argparse.Namespace) -> int:
    directory = watched(args)
    with directory.journal() as journal:  # by itself, so that its copies outlast a kill
        if not (losses := verdicts.losses_by(journal, *culprit_of(journal, args))):
            raise UserError(f"{args.alert} is not about erased work, so there is none to put back")
        if not (losses := [loss for loss in losses if not loss.is_back]):
            say("Nothing is missing: the work has been back in its files since.")
            return 0
        if _is_on_another_branch(journal, args, [loss.entry for loss in losses]):
            return _LEFT_TO_DO
        if pop := _pop_that_would_be_spoilt(journal, losses):
            say(f"Nothing was changed. The work is in a stash with more work, so run: {pop}")
            return _LEFT_TO_DO
        edits = recovery.edits_of(journal, losses)
    return _put_back(directory, args, edits, losses, "recover")


def _is_on_another_branch(
    journal: Journal, args: argparse.Namespace, entries: list[int | None]
) -> bool:
    if args.here or (branch := wording.other_branch(journal, entries)) is None:
        return False
    now = journal.state.get("branch") or "no branch"
    say(printable(f"That was on {branch}, and {now} is checked out. Switch back, or add --here."))
    return not args.dry_run


def _pop_that_would_be_spoilt(journal: Journal, losses: list[LostWork]) -> str | None:
    """Git refuses to pop a stash onto changed files, which would strand the rest of it."""
    rest = journal.losses("stash = ? AND NOT is_back", losses[0].stash)
    return wording.pop_for(journal, losses) if set(rest) - set(losses) else None


def _put_back(
    directory: Directory,
    args: argparse.Namespace,
    edits: dict[bytes, list[Edit]],
    losses: list[LostWork],
    label: str,
) -> int:
    lines, undo = [], None
    with directory.journal() as journal:
        plans = recovery.plan(journal, edits)
        if not args.dry_run:
            plans = [recovery.carry_out(journal, plan) for plan in plans]
            undo = _write_down(journal, plans, losses, label)
        for plan in sorted(plans):
            lines.append(_outcome(plan, args.dry_run))
            if args.dry_run:
                lines += diff(journal, plan.path, plan.now, plan.content)
    for line in lines:
        print(line)
    if args.dry_run:
        say("This was a dry run: nothing was changed.")
    elif undo is not None:
        say(f"To undo this: {wording.command('restore', str(undo))}")
    return _LEFT_TO_DO * any(plan.outcome in ("conflict", "failed") for plan in plans)


def _write_down(
    journal: Journal, plans: list[Plan], losses: list[LostWork], label: str
) -> int | None:
    """Returns the new entry of the log, if there is one."""
    last = journal.value("SELECT max(id) FROM entries") or 0
    tool = Tool(restores=True, label=label)
    look(journal, calls=[Call(0, None, "", os.getpid(), None, 0, tool, has_ended=True)])
    entry = journal.value("SELECT max(id) FROM entries WHERE id > ? AND label = ?", last, label)
    logged = {path for (path,) in journal.sql("SELECT path FROM changes WHERE entry = ?", (entry,))}
    for plan in (each for each in plans if each.outcome not in ("conflict", "failed")):
        if plan.path not in logged and plan.now != plan.content:  # it is not a watched file
            entry = entry or journal.add_entry("0", label, journal.state.get("branch"))
            old, new = (Version(0, plan.path, each) for each in (plan.now, plan.content))
            journal.log(journal.add_version(old, True), journal.add_version(new, True), entry)
        ids = {loss.id for loss in losses}
        unseen = [e for e in journal.losses("path = ? AND NOT is_back", plan.path) if e.id in ids]
        recovery.report_back(journal, plan.path, unseen, plan.content, plan.content)
    return int(entry) if entry else None


def _outcome(plan: Plan, is_dry: bool) -> str:
    detail = plan.detail
    if plan.outcome == "conflict":
        where = f"is in {detail}" if detail else "would be put beside it"
        is_deletion = plan.edits[-1].version.content == ABSENT
        detail = "it was to be deleted" if is_deletion else f"the lost version {where}"
        detail = f"it has changed since and is left as it is; {detail}"
    outcome = f"would be {plan.outcome}" if is_dry and plan.now != plan.content else plan.outcome
    return printable(f"{outcome}: {os.fsdecode(plan.path)}{': ' * bool(detail)}{detail}")
