"""Questions put to git. Nothing here changes a project's repository, or takes one of its locks.

Paths are bytes, relative to the watched directory. A content is "MODE:BLOB_ID", or "" for no file.
"""

import os
import subprocess
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from monitor.errors import UserError

_PATHS_IN_A_COMMAND = 100
_MOST_COMMITS = 1000
_SUBMODULE = b"160000"
# Work that is only in a stash does not count as safe.
KEEPERS = ("--branches", "--tags", "--remotes", "HEAD")
_RAW_DIFF = ("-r", "-z", "--no-renames", "--relative", "--ignore-submodules")
_FIELDS_BEFORE_PATH = {b"1": 8, b"u": 10, b"?": 1, b"!": 1}
# Set when we run inside one of git's own hooks, and would point at another tree or index.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_INHERITED_STORE = ("GIT_OBJECT_DIRECTORY", "GIT_ALTERNATE_OBJECT_DIRECTORIES")
_MOST_LOG_ENTRIES = 200
STASH = "refs/stash"


class GitError(UserError):
    """Git is missing, or has refused."""


class Status(NamedTuple):
    head: str | None
    branch: str | None
    dirty: dict[bytes, str]  # each with its mode as git sees it, or "" if git does not track it
    added: list[bytes]  # to the index
    ignored: set[bytes]  # files and folders
    checkouts: set[bytes]  # inside this one


def checkout_of(folder: str) -> str | None:
    """The top of the checkout or worktree that holds `folder`."""
    while True:
        marker = os.path.join(folder, ".git")
        if os.path.isfile(marker) or os.path.isfile(os.path.join(marker, "HEAD")):
            return folder
        if (parent := os.path.dirname(folder)) == folder:
            return None
        folder = parent


class Git:
    def __init__(self, root: str, top: str, git_folder: str | None = None) -> None:
        self._root, self._top = root, top
        inside = os.path.relpath(root, top).replace(os.sep, "/")
        self._prefix = b"" if root == top else os.fsencode(inside) + b"/"
        self._environment = {k: v for k, v in os.environ.items() if k not in _INHERITED}
        if git_folder is not None:
            self._environment["GIT_DIR"] = git_folder
            for name in _INHERITED_STORE:
                self._environment.pop(name, None)

    def _run(self, *words: str | bytes, given: bytes = b"", globs: bool = False) -> bytes:
        paths = "--no-literal-pathspecs" if globs else "--literal-pathspecs"
        command = ["git", "--no-optional-locks", paths, *map(os.fsdecode, words)]
        try:
            done = subprocess.run(
                command, cwd=self._root, env=self._environment, input=given, capture_output=True
            )
        except FileNotFoundError as error:
            raise GitError(f"cannot run git in {self._root}: {error.strerror}") from None
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            raise GitError(f"git {command[3]} failed in {self._root}: {reason}")
        return done.stdout

    def status(self) -> Status | None:
        """Returns None if git ignores the whole directory."""
        output = self._run(
            *("status", "--porcelain=v2", "-z", "--branch", "--no-ahead-behind", "--no-renames"),
            *("--untracked-files=all", "--ignored=matching", "--ignore-submodules=all"),
            *(("--", ".") if self._prefix else ()),
        )
        headers, found = {}, Status(None, None, {}, [], set(), set())
        for entry in output.split(b"\0")[:-1]:
            if entry.startswith(b"#"):
                _, name, headers[name] = entry.split(b" ", 2)
                continue
            *fields, path = entry.split(b" ", _FIELDS_BEFORE_PATH[entry[:1]])
            if self._prefix.startswith(path) and path.endswith(b"/"):
                return None
            path = path.removeprefix(self._prefix)
            if entry.startswith(b"!"):
                found.ignored.add(path.rstrip(b"/"))
            elif path.endswith(b"/"):
                found.checkouts.add(path.rstrip(b"/"))
            else:
                found.dirty[path] = fields[5].decode() if entry.startswith(b"1") else ""
                found.added.extend([path] if entry.startswith((b"1 A", b"1 .A")) else [])
        head = headers[b"branch.oid"].decode()
        branch = os.fsdecode(headers[b"branch.head"])
        is_born, is_attached = head != "(initial)", branch != "(detached)"
        return found._replace(
            head=head if is_born else None, branch=branch if is_attached else None
        )

    def tips(self) -> dict[str, str]:
        """The commits of the branches and of the stash, by their full names."""
        output = self._run("for-each-ref", "--format=%(refname) %(objectname)", "refs/heads", STASH)
        return dict(line.split(" ") for line in os.fsdecode(output).split("\n")[:-1])

    def stashes(self) -> list[str]:
        """Returns the stashes' commits, newest first."""
        return self._run("rev-list", "--ignore-missing", "-g", STASH, "--").decode().split()

    def stashed(self, stash: str, paths: Collection[bytes]) -> dict[bytes, str]:
        """What the stash has at these paths, tracked or not."""
        untracked = self.resolve(f"{stash}^3")
        return self.contents(stash, paths) | self.contents(untracked, paths)

    def resolve(self, revision: str) -> str | None:
        """The commit that a name stands for."""
        given = os.fsencode(revision.replace("\n", " ") + "^{commit}")
        found = self._run("cat-file", "--batch-check", given=given).split()
        return found[0].decode() if found[-2:-1] == [b"commit"] else None

    def staged(self, pathspecs: Sequence[str], head: str | None) -> dict[bytes, str]:
        """What the index has, and "" for what only `head` has. The paths are a user's patterns."""
        output = self._run("ls-files", "-z", "--stage", "--", *pathspecs, globs=True)
        entries = (entry.partition(b"\t") for entry in output.split(b"\0")[:-1])
        found = {path: _content(*about.split()[:2]) for about, _, path in entries}
        words = ("ls-files", "-z", f"--with-tree={head}", "--", *pathspecs)
        both = self._run(*words, globs=True).split(b"\0")[:-1] if head else ()
        return dict.fromkeys(both, "") | found

    def untracked(
        self, pathspecs: Iterable[str], excluded: Iterable[str] = (), folders: bool = True
    ) -> set[bytes]:
        """With `folders`, also the files in folders of which git tracks nothing."""
        options = [f"--exclude={each}" for each in excluded] + ["--directory"] * (not folders)
        words = ("ls-files", "-z", "--others", "--exclude-standard", *options)
        return set(self._run(*words, "--", *pathspecs, globs=True).split(b"\0")[:-1])

    def contents(self, commit: str | None, paths: Collection[bytes] | None) -> dict[bytes, str]:
        """What the commit has at these paths, and perhaps at others."""
        if commit is None or (paths is not None and not paths):
            return {}
        found = {}
        for entry in self._run("ls-tree", "-r", "-z", commit, *_only(paths)).split(b"\0")[:-1]:
            about, _, path = entry.partition(b"\t")
            mode, _, blob = about.split()
            if mode != _SUBMODULE:
                found[path] = _content(mode, blob)
        return found

    def differing(self, old: str | None, new: str | None) -> set[bytes]:
        if old is None or new is None:
            return set(self.contents(old or new, None))
        return {path for path, _ in _raw_diff(self._run("diff-tree", *_RAW_DIFF, old, new))}

    def written_by(
        self, commits: Iterable[str], paths: Collection[bytes] | None = None
    ) -> Iterator[tuple[bytes, str]]:
        """Each path that these commits changed, with the content that they gave it."""
        if given := "".join(f"{commit}\n" for commit in commits).encode():
            words = ("diff-tree", "--stdin", "--root", "-m", "--no-commit-id", *_RAW_DIFF)
            yield from _raw_diff(self._run(*words, *_only(paths), given=given))

    def dropped(self, commits: Iterable[str], keepers: Sequence[str]) -> dict[str, list[str]]:
        """Those of the commits and their ancestors that the keepers do not reach, with parents."""
        given = "".join(f"{commit}\n" for commit in commits).encode()
        words = ("rev-list", "--ignore-missing", "--parents", "--topo-order", "--stdin", "--not")
        lines = self._run(*words, *keepers, given=given).decode().splitlines()
        return {commit: parents for commit, *parents in map(str.split, lines)}

    def beyond(
        self, commit: str | None, keepers: Sequence[str], paths: Collection[bytes]
    ) -> list[str]:
        """The newest commits to these paths that the keepers reach, and `commit` does not."""
        words = ("rev-list", "--ignore-missing", "--full-history", f"--max-count={_MOST_COMMITS}")
        beyond = () if commit is None else ("--not", commit)
        return self._run(*words, *keepers, *beyond, *_only(paths)).decode().split()

    def origins(self, commits: Iterable[str]) -> dict[str, bytes]:
        """Each commit's author, date and subject, which identify it even after a rebase."""
        given = "".join(f"{commit}\n" for commit in commits).encode()
        words = ("rev-list", "--no-walk", "--format=%at %ae %s", "--stdin")
        lines = self._run(*words, given=given).split(b"\n") if given else []
        pairs = zip(lines[::2], lines[1::2], strict=False)
        return {header.split()[1].decode(): origin for header, origin in pairs}

    def path_of(self, name: str) -> str:
        return os.fsdecode(self._run("rev-parse", "--git-path", name)[:-1])

    def by_this_user(self, commits: list[str]) -> list[str]:
        given = "".join(f"{commit}\n" for commit in commits).encode()
        words = ("rev-list", "--no-walk", "--format=<%ce>", "--stdin")
        lines = self._run(*words, given=given).split(b"\n") if given else []
        try:
            user = self._run("var", "GIT_COMMITTER_IDENT") if given else b""
        except GitError:  # With no configured user, any of the commits may be this user's.
            return commits
        pairs = zip(lines[::2], lines[1::2], strict=False)
        return [header.split()[1].decode() for header, address in pairs if address in user]

    def commits_made(self) -> list[str] | None:
        """What `git commit` has made here lately, newest first, or None if git keeps no log."""
        words = ("log", "-g", "--no-show-signature", f"-{_MOST_LOG_ENTRIES}", "--format=%H %gs")
        entries = [line.split(b" ", 1) for line in self._run(*words, "HEAD", "--").splitlines()]
        made = [each[0].decode() for each in entries if each[-1].startswith(b"commit")]
        return made if entries else None

    def blob_ids(self, paths: list[bytes]) -> list[str]:
        """The ids that `git add` would give, after its filters and line endings."""
        ids: list[str] = []
        for start in range(0, len(paths), _PATHS_IN_A_COMMAND):
            some = paths[start : start + _PATHS_IN_A_COMMAND]
            ids += self._run("hash-object", "--", *some).decode().split()
        return ids

    def read(self, blob: str, checked_out_at: bytes | None) -> bytes:
        if checked_out_at is None:
            return self._run("cat-file", "blob", blob)
        return self._run("cat-file", "--filters", b"--path=" + checked_out_at, blob)

    def read_all(self, blobs: Collection[str]) -> Iterator[tuple[str, bytes]]:
        """Yields the blobs that git has, without applying its filters."""
        output, at = self._run("cat-file", "--batch", given="\n".join(blobs).encode()), 0
        for blob in blobs:
            end = output.index(b"\n", at)
            size, at = output[at:end].split()[-1], end + 1
            if size.isdigit():
                yield blob, output[at : at + int(size)]
                at += int(size) + 1

    def existing(self, objects: Iterable[str]) -> list[str]:
        output = self._run("cat-file", "--batch-check", given="\n".join(objects).encode())
        lines = output.decode().splitlines()
        return [line.split()[0] for line in lines if not line.endswith(" missing")]

    def merge(self, base: str, ours: str, theirs: str) -> bytes:
        """Merges three files. Raises GitError for a conflict too."""
        return self._run("merge-file", "--stdout", "--quiet", ours, base, theirs)

    def pack(self, objects: Iterable[tuple[str, str]], stem: str) -> list[str]:
        """Returns the new packs' ids. Git stores objects of the same name as differences."""
        given = "".join(f"{each} {name}\n" for each, name in objects).encode()
        options = ("-q", "--delta-base-offset", "--threads=1", "--window-memory=512m")
        return self._run("pack-objects", *options, stem, given=given).decode().split()


def _only(paths: Collection[bytes] | None) -> tuple[str | bytes, ...]:
    """The arguments that limit a command to the paths. With many, listing all is quicker."""
    return ("--",) if paths is None or len(paths) > _PATHS_IN_A_COMMAND else ("--", *paths)


def _content(mode: bytes, blob: bytes) -> str:
    return "" if mode in (b"000000", _SUBMODULE) else f"{mode.decode()}:{blob.decode()}"


def _raw_diff(output: bytes) -> Iterator[tuple[bytes, str]]:
    fields = output.split(b"\0")
    for about, path in zip(fields[::2], fields[1::2], strict=False):
        _, mode, _, blob, _ = about.split()
        yield path, _content(mode, blob)
