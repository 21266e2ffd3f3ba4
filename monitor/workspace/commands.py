"""What a shell command says that it will do to the files."""

import os
import re
from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

from monitor.workspace.git import checkout_of
from monitor.workspace.shell import Step, patterns, steps_of
from monitor.workspace.turns import Tool

EVERYTHING = ""
_REMOVERS = {"rm", "unlink", "rmdir", "trash", "del", "Remove-Item", "git rm"}
_MOVERS = {"mv", "Move-Item", "git mv"}
_READERS = re.compile(
    r"|true|false|:|\[+|test|for|set|exit|wait|sleep|echo|printf|pwd|ls|cat|head|tail|wc|e?grep|rg"
    r"|diff|which|date|seq|tree|stat|jq|ps|cut|tr|export"
    r"|git (status|diff|log|show|blame|grep|fetch|add|ls-files|rev-parse)"
)
_NAME_THEIR_FILES = {"sed", "tee", "touch", "mkdir", "chmod", "cp", "ln", *_REMOVERS, *_MOVERS}
_CHECKS = re.compile(
    r"(?<![a-z])((py|unit|vi|c)?tests?|check|lint|[tn]ox|jest|mocha|rspec|phpunit|mypy|pyright|vet)"
    r"(?![a-z])"
)
_WRITES = re.compile(
    r"^git |^(black|isort|patch|perl|rollwatch)\b|fmt|format|fix|write|generat|codegen|update"
    r"|install|migrat|pre-commit| (-u|-w|add|lock|sync)( |$)"
)
_MOST_NAMES = 200
_PROGRAMS_NAMED = 3


class Discard(NamedTuple):
    """A step that throws work away."""

    how: Literal["reset", "checkout", "restore", "stash", "clean", "remove", "branch", "drop"]
    step: Step
    names: list[str]  # paths, branches or stashes; an empty list means all of them
    source: str | None = None  # the commit that the files are taken from, or else the index
    is_source_unsure: bool = False  # `source` may be a path
    untracked: bool = False


def discards(steps: list[Step]) -> Iterator[Discard]:
    for number, step in enumerate(steps):
        later = [each.words[:1] for each in steps[number:] if each.program == "git stash"]
        if discard := _discard(step):
            is_popped = any(verb in later for verb in (["pop"], ["apply"], ["branch"]))
            if not (is_popped and discard.how in ("stash", "drop")):
                yield discard


def _discard(step: Step) -> Discard | None:
    valued = {
        "git checkout": "-b -B --orphan",
        "git switch": "-c -C --create --force-create --orphan",
        "git restore": "-s --source",
        "git stash": "-m --message",
        "git clean": "-e --exclude",
    }
    options, names, paths = step.options(valued.get(step.program, ""))

    def has(*flags: str) -> bool:
        return not options.keys().isdisjoint(flags)

    first = names[0] if names else None
    if has("--help", "--dry-run", "--pathspec-from-file"):
        return None
    match step.program:
        case "git reset" if has("--hard"):
            return Discard("reset", step, [], first or "HEAD")
        case "git checkout" if paths:
            return Discard("restore", step, paths, first)
        case "git checkout" | "git switch" if has("-f", "--force", "--discard-changes"):
            return Discard("checkout", step, names[1:], first or "HEAD", is_source_unsure=True)
        case "git checkout" if (names or has("-p")) and not has("-b", "-B", "--orphan", "--detach"):
            return Discard("restore", step, names[1:], first, is_source_unsure=True)
        case "git restore" if has("-W", "--worktree") or not has("-S", "--staged"):
            source = [*options.get("-s", ()), *options.get("--source", ())]
            source += ["HEAD"] * has("-S", "--staged")
            return Discard("restore", step, names + paths, source[0] if source else None)
        case "git show" if first and _is_shown_over_itself(step, first):
            return Discard("restore", step, step.written[-1:], first.partition(":")[0] or None)
        case "git stash" if first in ("drop", "clear"):
            return Discard("drop", step, [] if first == "clear" else names[1:] or ["0"])
        case "git stash" if first in (None, "push", "save") and not has("-S", "--staged"):
            paths += names[1:] if first == "push" else []
            source_of = None if has("-k", "--keep-index") else "HEAD"
            untracked = has("-u", "-a", "--include-untracked", "--all")
            return Discard("stash", step, paths, source_of, untracked=untracked)
        case "git clean" if not has("-n", "-X"):
            return Discard("clean", step, names + paths, untracked=True)
        case "git branch" if has("-D") or (has("-d", "--delete") and has("-f", "--force")):
            return Discard("branch", step, names)
        case "git worktree" if first == "remove" and has("-f", "--force"):
            return Discard("remove", step, names[1:] + paths)
        case "git rm" if has("--cached") or not has("-f", "--force"):
            return None
        case program if program in _REMOVERS and names + paths:
            return Discard("remove", step, names + paths)
    return None


def _is_shown_over_itself(step: Step, shown: str) -> bool:
    """Whether it overwrites the file that it shows, as `git show HEAD:app.py > app.py` does."""
    folder, path = os.path.realpath(step.folder), shown.partition(":")[2]
    start = folder if path.startswith(("./", "../")) else checkout_of(folder)
    if not (start and path and step.written):
        return False
    return os.path.realpath(os.path.join(start, path)) == os.path.realpath(step.written[-1])


def tool_for(command: str, root: str, folder: str) -> Tool:
    """Describes what the command can do, with patterns for the paths in `root`."""
    steps = list(steps_of(command, folder))
    kinds = list(map(_kind, steps))

    def named(
        programs: Container[str], which: slice = slice(None), among: list[Step] = steps
    ) -> tuple[str, ...]:
        chosen = (step for step in among if step.program in programs)
        return tuple(p for e in chosen for p in patterns(_names(e)[which], root, e.folder))

    moves = named(_MOVERS, slice(-1))
    removes = named(_REMOVERS) + moves
    # Only the shell knows which files those steps remove. If no git step could have deleted a file,
    # they did.
    if any(map(_removes_unknown_files, steps)) and not any(map(_is_git, steps)):
        removes += (EVERYTHING,)
    copying = [step for step in steps if "-a" not in step.words]
    writers = [e for e, kind in zip(steps, kinds, strict=True) if kind not in ("reads", "checks")]
    givers = {e.program for e in writers if not (_is_git(e) or _READERS.fullmatch(e.program))}
    mentions = named(givers, slice(_MOST_NAMES), writers)
    programs = [e.program for e, kind in zip(steps, kinds, strict=True) if kind != "reads"]
    resets, cleans = _taken_back(steps, root)
    return Tool(
        removes=removes,
        moves=moves,
        resets=tuple(resets),
        cleans=tuple(cleans),
        replaces=named({"cp", "tee", *_MOVERS}, slice(-1, None), copying)
        + tuple(patterns([name for step in steps for name in step.written], root, "")),
        mentions=mentions + tuple(patterns([e for step in steps for e in step.appended], root, "")),
        edits_only=set(kinds) == {"reads"},
        stashes=any(step.program == "git stash" for step in steps),
        only_tests="checks" in kinds and set(kinds) <= {"checks", "reads", "names"},
        is_writer="writes" in kinds,
        is_opaque=any(
            kind in ("writes", "unknown") and not _is_git(step)
            for step, kind in zip(steps, kinds, strict=True)
        ),
        deletes_branches=any(each.how == "branch" for each in discards(steps)),
        # The arguments may hold a secret, so only the programs' names are kept.
        label=", ".join([*dict.fromkeys(programs or (e.program for e in steps))][:_PROGRAMS_NAMED]),
        task="&" if any(step.is_detached for step in steps) else None,
    )


def _taken_back(steps: list[Step], root: str) -> tuple[list[str], list[str]]:
    """Where tracked files are put back, and where untracked ones are deleted."""
    resets: list[str] = []
    cleans: list[str] = []
    thrown = list(discards(steps))
    top = checkout_of(root)
    for how, step, names, source, is_source_unsure, untracked in thrown:
        if how in ("remove", "branch", "drop") or checkout_of(os.path.realpath(step.folder)) != top:
            continue
        if how in ("reset", "checkout"):
            resets.append(EVERYTHING)
            cleans += [EVERYTHING] * any(each.program == "git add" for each in steps)
            continue
        names = [*names, source] if source and is_source_unsure else names
        named = patterns(names or ["."], root, step.folder)
        named += [EVERYTHING] * (":/" in names or (not names and how == "stash"))
        # A stash that is not dropped can be read later, which tells more than the command does.
        if how != "stash" or any(each.how == "drop" for each in thrown):
            resets += named * (how != "clean")
            cleans += named * untracked
    for step in steps:
        if step.program == "git show" and any(":" in word for word in step.words):
            resets += patterns(step.written, root, "")
        elif step.program == "git apply" and {"-R", "--reverse"}.intersection(step.words):
            resets += patterns(["."], root, step.folder)
    return resets, cleans


def _names(step: Step) -> list[str]:
    _, names, paths = step.options()
    return names + paths


def _is_git(step: Step) -> bool:
    return step.program.startswith("git ")


def _has_unknown_names(step: Step) -> bool:
    return any("$" in name or "`" in name for name in _names(step))


def _removes_unknown_files(step: Step) -> bool:
    if step.program in ("xargs", "find"):
        return not {*_REMOVERS, "-delete"}.isdisjoint(step.words)
    return step.program in _REMOVERS | _MOVERS and _has_unknown_names(step)


def _kind(step: Step) -> str:
    """Whether it reads, changes only the files that it names, runs checks, or writes."""
    has_substitution = any("$(" in word or "`" in word for word in step.words)
    if has_substitution or any("$" in each for each in step.written + step.appended):
        return "unknown"
    if _READERS.fullmatch(step.program) and not any(">" in word for word in step.words):
        return "names" if set(step.written + step.appended) - {os.devnull} else "reads"
    if step.program in _NAME_THEIR_FILES:
        return "unknown" if _has_unknown_names(step) else "names"
    # A file's name, such as tests/test_format.py, says nothing of the program.
    words = [word for word in step.words if not re.search(r"[./\s]", word)]
    text = " ".join([step.program, *words])
    return "writes" if _WRITES.search(text) else "checks" if _CHECKS.search(text) else "unknown"
