"""Works out, before a command runs, whose work it would discard.

Git is only asked what the command's paths and commits stand for. No part of the command is run.
"""

import os
import shlex
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from monitor.workspace.attribution import may_take_back
from monitor.workspace.commands import Discard, discards
from monitor.workspace.erasure import Keepers, lost_with, parts_of
from monitor.workspace.files import ABSENT, blob_of
from monitor.workspace.git import Git, GitError, checkout_of
from monitor.workspace.journal import Journal, Turn
from monitor.workspace.shell import Step, patterns, spelt_out
from monitor.workspace.turns import matches
from monitor.workspace.work import Credits, author_of

_MOVE_COMMITS = ("commit", "switch", "checkout", "branch", "tag", "push", "merge", "rebase", "pull")
_MOST_FILES_IN_ADVICE = 12
_MOST_PATHS_TO_NAME = 100


class Question(NamedTuple):
    authors: dict[bytes, set[str]]  # of the work that would go, by file
    narrower: str | None = None  # a command that would discard only the chat's own
    uncopied: Collection[bytes] = ()  # the files that nothing could bring back


def question_for(journal: Journal, turn: Turn, steps: list[Step], cwd: str) -> Question:
    """The journal must be up to date, so call `look` first."""
    thrown = {id(each.step): each for each in discards(steps)}
    return _Foresight(journal, turn).ask(steps, thrown, cwd) if thrown else Question({})


class _Foresight:
    def __init__(self, journal: Journal, turn: Turn) -> None:
        self._journal, self._turn, self._head = journal, turn, journal.state.get("head")
        self._git = journal.git if "head" in journal.state else None
        changed = (
            "SELECT path FROM files WHERE is_watched" if self._git else "SELECT path FROM credits"
        )
        # The sets below are updated as each step of the command is simulated.
        self._unsaved = {path for (path,) in journal.sql(changed) if not path.endswith(b"/")}
        self._unsaved -= set(map(os.fsencode, journal.state.get("ignored", ())))
        self._added: set[bytes] = set()
        self._stashed: set[bytes] = set()
        self._uncopied: set[bytes] = set()
        self._have_commits_moved = False
        self._authors: dict[bytes, set[str]] = defaultdict(set)

    def ask(self, steps: list[Step], thrown: dict[int, Discard], cwd: str) -> Question:
        advice = []
        for number, step in enumerate(steps):
            if (discard := thrown.get(id(step))) and discard.how == "remove":
                after = dict.fromkeys(self._removed(discard), ABSENT)
                advice.append(self._weigh(discard, after, self._keepers(after), cwd))
            elif git := self._git_at(step):
                # Git would fail in the step too, as for a path outside the checkout.
                with suppress(GitError):
                    if discard:
                        advice.append(self._discard(git, discard, steps[:number], cwd))
                    self._follow(git, step)
        narrower = [each for each in advice if each is not None]
        only = narrower[0] if len(narrower) == 1 else None
        return Question(self._authors, only or None, self._uncopied)

    def _removed(self, discard: Discard) -> list[bytes]:
        step = discard.step
        named = patterns(discard.names, self._journal.root, step.folder)
        is_recursive = bool({"-r", "-R", "--recursive"} & step.options()[0].keys())
        folders = is_recursive or step.program != "rm"
        return [path for path in self._unsaved if matches(named, path, folders)]

    def _git_at(self, step: Step) -> Git | None:
        """None unless the step is git's, in this checkout."""
        folder, root = os.path.realpath(step.folder), self._journal.root
        if not (self._git and step.program.startswith("git ") and os.path.isdir(folder)):
            return None
        top = checkout_of(folder)
        return Git(folder, top) if top and top == checkout_of(root) else None

    def _in_root(self, step: Step, found: dict[bytes, str]) -> dict[bytes, str]:
        """Git names files from the folder that it runs in. Only the unsaved ones matter."""
        start = os.fsencode(os.path.relpath(os.path.realpath(step.folder), self._journal.root))
        if start != b".":
            found = {os.path.normpath(start + b"/" + path): each for path, each in found.items()}
        return {path: each for path, each in found.items() if path in self._unsaved}

    def _tracked(self, git: Git, step: Step, names: list[str]) -> dict[bytes, str]:
        """What the index holds. A file that an earlier step adds has its present content."""
        wholes = (os.path.join(self._journal.root, os.fsdecode(e)) for e in self._unsaved)
        # Naming a few paths is quicker than listing every file.
        is_few = 0 < len(self._unsaved) <= _MOST_PATHS_TO_NAME
        everything = [f":(literal){each}" for each in wholes] if is_few else [":/"]
        pathspecs = everything if names in ([], [":/"]) else spelt_out(names)
        found = self._in_root(step, git.staged(pathspecs, self._head))
        if self._added:
            every = found.keys() | self._untracked(git, step, names or [":/"], True)
            found |= {path: self._now(path) for path in every & self._added}
        return found

    def _untracked(self, git: Git, step: Step, names: list[str], folders: bool) -> set[bytes]:
        options = step.options("-e --exclude")[0] if step.program == "git clean" else {}
        excluded = [*options.get("-e", ()), *options.get("--exclude", ())]
        found = git.untracked(spelt_out(names), excluded, folders)
        return set(self._in_root(step, dict.fromkeys(found, ABSENT)))

    def _now(self, path: bytes) -> str:
        return version.content if (version := self._journal.current(path)) else ABSENT

    def _follow(self, git: Git, step: Step) -> None:
        """Notes what this step stages, commits or stashes, since a later one cannot discard it."""
        options, names, paths = step.options("-m -F -C -c --message --author --date")
        names += paths
        verb = step.program.removeprefix("git ")
        if verb == "add":
            self._added |= self._tracked(git, step, names).keys()
            if not {"-u", "--update"} & options.keys():
                self._added |= self._untracked(git, step, names or [":/"], True)
        elif verb == "commit":
            is_all = names or {"-a", "--all"} & options.keys()
            index = self._tracked(git, step, names)
            self._unsaved -= {e for e in index if is_all or index[e] == self._now(e)}
        elif verb == "stash" and (names or ["push"])[0] in ("push", "save"):
            names = names[1:] if names[:1] == ["push"] else paths
            self._stashed.update(self._tracked(git, step, names))
            if {"-u", "-a", "--include-untracked", "--all"} & options.keys():
                self._stashed |= self._untracked(git, step, names or [":/"], True)
            self._unsaved -= self._stashed
        elif verb == "stash" and names[0] in ("pop", "apply", "branch"):
            self._unsaved |= self._stashed
            self._stashed.clear()
        self._have_commits_moved |= verb in _MOVE_COMMITS

    def _keepers(self, after: dict[bytes, str]) -> Keepers:
        return Keepers(self._journal, self._head, after, False)

    def _discard(self, git: Git, discard: Discard, earlier: list[Step], cwd: str) -> str | None:
        step, names, source = discard.step, discard.names, discard.source
        if discard.how == "branch":
            only_switches = all(e.program in ("git switch", "git checkout") for e in earlier)
            return self._delete_branches(git, names) if only_switches else None
        if discard.how == "drop":
            return (
                None if any(e.program == "git stash" for e in earlier) else self._drop(git, names)
            )
        commit = git.resolve(source) if source else None
        if discard.is_source_unsure and source and commit is None:
            is_branch = discard.how == "checkout" and not git.staged(spelt_out([source]), None)
            names, commit = ([], self._head) if is_branch else ([source, *names], None)
        elif discard.how == "restore" and source and not names:
            return None  # Git refuses a plain switch that would overwrite anything.
        elif source and commit is None and self._head:
            commit = self._head  # The source may be a branch that is yet to be fetched.
        after: dict[bytes, str] = {}
        if discard.untracked:
            folders = discard.how == "stash" or bool(names) or "-d" in step.options("-e")[0]
            found = self._untracked(git, step, names or [":/"] * (discard.how == "stash"), folders)
            after = dict.fromkeys(found - self._added if discard.how == "clean" else found, ABSENT)
        if discard.how != "clean":
            after |= self._tracked(git, step, names)
        keepers = self._keepers(after)
        if discard.how == "reset" and commit not in (None, self._head):
            others = [f"--exclude={self._journal.state.get('branch')}", "--branches"]
            reached_by = [*others, "--tags", "--remotes", str(commit)]
            may_drop = not self._have_commits_moved
            keepers = Keepers(self._journal, self._head, after, may_drop, reached_by)
            after |= dict.fromkeys(keepers.include_dropped_paths(), ABSENT)
        if (commit or source == "HEAD") and self._git:
            contents = self._git.contents(commit, after)
            after = {path: contents.get(path, ABSENT) for path in after}
        return self._weigh(discard, after, keepers, cwd)

    def _is_own(self, author: str) -> bool:
        return may_take_back(self._journal, self._turn, author)

    def _weigh(
        self, discard: Discard, after: dict[bytes, str], keepers: Keepers, cwd: str
    ) -> str | None:
        """Notes whose work the step would discard.

        Returns None if it is only the chat's own. Otherwise it returns a command that spares the
        others' work, or "" if there is no such command.
        """
        journal, own, is_harmful = self._journal, [], False
        for path, content in sorted(after.items()):
            known = journal.current(path)
            now = known.content if known else keepers.at_old_head.get(path, ABSENT)
            if now == content:
                continue
            work = keepers.work(path, now, Credits(journal, path))
            _, gone, _ = work.changed_to(content)
            parts = parts_of(journal, work, gone, content, self._is_own)
            if lost := [e for e in parts if not e.is_own and not keepers.keeps(work, e)]:
                self._authors[path].update(each.author for each in lost)
                is_harmful = True
                is_copied = journal.value("SELECT 1 FROM copies WHERE blob = ?", blob_of(now))
                is_in_git = discard.how == "stash" or now == keepers.at_old_head.get(path)
                if now != ABSENT and not (is_copied or is_in_git):
                    self._uncopied.add(path)
            elif parts and all(each.is_own for each in parts):
                own.append(path)
        if not is_harmful:
            return None
        if (
            keepers.dropped
            or discard.how == "checkout"
            or not 0 < len(own) <= _MOST_FILES_IN_ADVICE
        ):
            return ""
        start = {
            "stash": "git stash push" + " -u" * discard.untracked,
            "clean": "git clean -f",
            "remove": "rm",
        }.get(discard.how, "git restore")
        if start == "git restore" and discard.source and not discard.is_source_unsure:
            start += f" --staged --worktree --source={shlex.quote(discard.source)}"
        wholes = (os.path.join(journal.root, os.fsdecode(path)) for path in own)
        names = [os.path.relpath(each, os.path.realpath(cwd)) for each in wholes]
        is_plain = all(name.isprintable() and not set(name) & set("*?[:\\") for name in names)
        return f"{start} -- {shlex.join(names)}" if is_plain else ""

    def _delete_branches(self, git: Git, names: list[str]) -> str | None:
        journal = self._journal
        reached_by = [*(f"--exclude={name}" for name in names), "--branches", "--tags", "--remotes"]
        for tip in filter(None, (journal.state["tips"].get(f"refs/heads/{e}") for e in names)):
            keepers = Keepers(journal, tip, (), True, reached_by)
            for path, parts in lost_with(journal, keepers, self._is_own, tip != self._head):
                self._authors[path].update(each.author for each in parts)
        return "" if self._authors else None

    def _drop(self, git: Git, names: list[str]) -> str | None:
        spelt = (f"stash@{{{name}}}" if name.isdigit() else name for name in names)
        for stash in map(git.resolve, spelt) if names else git.stashes():
            for loss in self._journal.losses("stash = ? AND NOT is_back", stash):
                version = self._journal.version(loss.version)
                if version and not self._is_own(author := author_of(version.turns)):
                    self._authors[loss.path].add(author)
        return "" if self._authors else None
