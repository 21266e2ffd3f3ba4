"""One directory's journal: a SQLite file outside the tree, shared by every process.

SQLite gives the lock between processes, and makes each look whole or nothing under a kill.
"""

import json
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from monitor.errors import UserError
from monitor.workspace.files import ABSENT, EMPTY_FOLDER, LINK, Files, blob_of, mode_of
from monitor.workspace.git import Git, GitError, checkout_of
from monitor.workspace.ignoring import has_a_secrets_name, with_folders
from monitor.workspace.lines import is_binary
from monitor.workspace.store import Store

FILE_NAME = "journal.sqlite"
ROOT_NAME = "directory"  # a file with the watched path
_FORMAT = 2
_LARGEST_TEXT = 2**20  # of a file whose lines are told apart
_LARGEST_HELD = 2**20
_CACHE_BYTES = 64 * 2**20
_TABLES = """
state (json);
files (path PRIMARY KEY, version, stamp, is_watched) WITHOUT ROWID;
versions (id INTEGER PRIMARY KEY AUTOINCREMENT, path, content, permissions, parent, base, kind,
    turn, rivals, head, commit_id, made_at, left_at);
changes (seq INTEGER PRIMARY KEY, path, old, new, entry);
turns (id INTEGER PRIMARY KEY AUTOINCREMENT, run, branch, run_id, party, parent, pid, state,
    began, horizon, heard_at, gap);
calls (id INTEGER PRIMARY KEY AUTOINCREMENT, turn, token, pid, inside, began_at, json);
losses (id INTEGER PRIMARY KEY, seq, eraser, path, version, base, remains, is_alerted, is_told,
    is_back, entry, stash, is_allowed, is_victim_told);
events (seq INTEGER PRIMARY KEY, turn, op, key, is_sent, json);
alerts (id PRIMARY KEY, run, branch, seen_at, is_dismissed)
"""
TABLES_SINCE_2 = """
copies (blob PRIMARY KEY, object, size, path);
credits (path PRIMARY KEY, baseline, json, changed_at);
entries (id INTEGER PRIMARY KEY AUTOINCREMENT, made_at, author, label, branch);
commits (origin PRIMARY KEY, author, made_at) WITHOUT ROWID;
parties (run PRIMARY KEY, chat, title, is_running, heard_at) WITHOUT ROWID;
private (path PRIMARY KEY) WITHOUT ROWID
"""
INDEXES_SINCE_2 = ("changes_by_entry ON changes (entry)", "losses_by_entry ON losses (entry)")
_INDEXES = """
files (path) WHERE is_watched;
versions (path, content);
versions (turn);
turns (run, branch);
turns (state);
losses (path);
losses (eraser);
events (turn);
events (key);
events (seq) WHERE NOT is_sent
"""

Kind = Literal["found", "edit", "overwrite"]
TurnState = Literal["open", "committed", "survived", "lost"]


class Version(NamedTuple):
    """What a file held. Its `parent` is the version before it, unless the SDK rolled that back."""

    id: int
    path: bytes
    content: str
    permissions: int | None = None
    parent: int | None = None
    base: str = ABSENT  # the content that it replaced
    kind: Kind = "found"  # there at the first look, or checked out by git: nobody's work here
    turn: int | None = None  # None for a person, and for `rivals`
    rivals: str | None = None  # the turns whose calls overlapped when it was made, as JSON
    head: str | None = None  # HEAD just before it was made
    commit_id: str | None = None  # a commit that has it
    made_at: float = 0
    left_at: float | None = None

    @property
    def turns(self) -> list[int | None]:
        """One of these made it."""
        return json.loads(self.rivals) if self.rivals else [self.turn]


class Turn(NamedTuple):
    """A branch: a chat's turn, or one of the SDK's."""

    id: int
    run: str
    branch: str
    run_id: str | None
    party: str  # turns of one party may take back each other's work
    parent: int | None
    pid: int | None  # None for a hook's
    state: TurnState
    began: int  # a seq
    horizon: int  # no earlier event bears on its verdicts
    heard_at: float
    gap: str | None  # why it cannot be vouched for


class LostWork(NamedTuple):
    """One party's work that a change took out of one file: the edit from `base` to a version."""

    id: int
    seq: int  # the same for all that one change took out
    eraser: int | None  # a turn
    path: bytes
    version: int
    base: str
    remains: str  # what the rollback left in the file
    is_alerted: bool  # False if the eraser was entitled to it, or the person allowed it
    is_told: bool = False
    is_back: bool = False
    entry: int | None = None
    stash: str | None = None  # the commit of a stash that has it
    is_allowed: bool = False  # the person was asked, and said yes
    is_victim_told: bool = False


class Entry(NamedTuple):
    """A line of the log: what one party changed between two looks."""

    id: int
    made_at: float
    author: str
    label: str  # the tool, or the command's programs
    branch: str | None


class NoCopy(Exception):
    """The content was too large or too private to copy, or its copy has been dropped."""


def state_folder() -> str:
    base = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    if not os.path.isabs(base):
        raise UserError("there is no folder for the journal: set XDG_STATE_HOME to a full path")
    return os.path.join(os.path.realpath(base), "rollwatch", "workspaces")


def folder_for(root: str) -> str:
    return os.path.join(state_folder(), blake2b(os.fsencode(root), digest_size=12).hexdigest())


def make_folder(folder: str) -> None:
    os.makedirs(os.path.dirname(os.path.dirname(folder)), 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)


def key_of(path: bytes) -> str:
    """A path as events name it."""
    return path.decode(errors="backslashreplace").encode()[:4096].decode(errors="ignore")


class Journal:
    def __init__(self, root: str, folder: str, database: sqlite3.Connection) -> None:
        self.root, self.folder = root, folder
        self.sql = database.execute
        self.files, self.store = Files(root), Store(folder)
        top = checkout_of(root)
        self.git = None if top is None else Git(root, top)
        self.publishes = False  # whether this process passes on its events by itself
        self.held: dict[str, bytes] | None = None  # a program's secrets, by blob
        self.is_dry = False
        self.to_remove: list[str] = []  # files that can go once the transaction has held
        if (found := self.value("PRAGMA user_version")) > _FORMAT:
            raise UserError(f"a later rollwatch wrote the journal in {folder}: upgrade this one")
        if not found:
            self._create()
        self._saved: str = self.value("SELECT json FROM state")
        self.state: dict[str, Any] = json.loads(self._saved)
        self.opened_at: int = self.state["seq"]
        self._turns: dict[int, Turn] = {}
        self._data: dict[str, bytes] = {}  # by blob
        self._cached_bytes = 0
        self._private: set[bytes] | None = None

    def _create(self) -> None:
        from socket import gethostname

        with open(os.path.join(self.folder, ROOT_NAME), "wb") as file:
            file.write(os.fsencode(self.root))
        self.store.create()
        for table in f"{_TABLES};{TABLES_SINCE_2}".split(";"):
            self.sql(f"CREATE TABLE {table}")
        for number, index in enumerate(_INDEXES.split(";")):
            self.sql(f"CREATE INDEX index_{number} ON {index}")
        for index in INDEXES_SINCE_2:
            self.sql(f"CREATE INDEX {index}")
        self.sql(f"PRAGMA user_version = {_FORMAT}")
        namespace = f"{gethostname()}:{key_of(os.fsencode(self.root))[-200:]}"
        state = {"seq": 0, "secret": os.urandom(32).hex(), "namespace": namespace}
        self.sql("INSERT INTO state VALUES (?)", (json.dumps(state),))

    def save_state(self) -> None:
        if (text := json.dumps(self.state)) != self._saved:
            self.sql("UPDATE state SET json = ?", (text,))

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Inside the block no file is touched, and changes to the journal are undone at its end."""
        self.sql("SAVEPOINT dry_run")
        self.is_dry = True
        try:
            yield
        finally:
            self.is_dry = False
            self.sql("ROLLBACK TO dry_run")
            self._turns.clear()

    def value(self, query: str, *values: object) -> Any:
        row = self.sql(query, values).fetchone()
        return None if row is None else row[0]

    def insert(self, table: str, values: tuple[object, ...]) -> int:
        """Inserts a row and returns its new id, which takes the place of the first value."""
        placeholders = ", ?" * (len(values) - 1)
        return (
            self.sql(f"INSERT INTO {table} VALUES (NULL{placeholders})", values[1:]).lastrowid or 0
        )

    def next_seq(self) -> int:
        """A seq is in microseconds, so it tells the time and keeps growing if the journal is
        deleted.
        """
        seq: int = max(time.time_ns() // 1000, self.state["seq"] + 1)
        self.state["seq"] = seq
        return seq

    # Versions and their copies

    def versions(self, condition: str, *values: object) -> list[Version]:
        rows = self.sql(f"SELECT * FROM versions WHERE {condition}", values)
        return list(map(Version._make, rows))

    def version(self, version_id: int | None) -> Version | None:
        return next(iter(self.versions("id = ?", version_id)), None)

    def current(self, path: bytes) -> Version | None:
        return self.version(self.value("SELECT version FROM files WHERE path = ?", path))

    def ancestry(self, version: Version | None) -> Iterator[Version]:
        """The version, and those that it was made from, newest first."""
        while version is not None:
            yield version
            version = self.version(version.parent)

    def add_version(self, version: Version, is_past: bool = False) -> Version:
        version = version._replace(made_at=time.time(), left_at=time.time() if is_past else None)
        return version._replace(id=self.insert("versions", version))

    def move(self, old: Version, new: Version, entry: int | None = None) -> None:
        """Records that the file has gone from one version to the other."""
        self.sql("UPDATE versions SET left_at = ? WHERE id = ?", (time.time(), old.id))
        self.sql("UPDATE versions SET left_at = NULL WHERE id = ?", (new.id,))
        self.sql("UPDATE files SET version = ? WHERE path = ?", (new.id, new.path))
        self.log(old, new, entry)

    def log(self, old: Version, new: Version, entry: int | None) -> None:
        row = (self.next_seq(), old.path, old.id, new.id, entry)
        self.sql("INSERT INTO changes VALUES (?, ?, ?, ?, ?)", row)

    def add_entry(self, author: str, label: str, branch: str | None) -> int:
        return self.insert("entries", (0, time.time(), author, label, branch))

    def entries(self, condition: str, *values: object) -> list[Entry]:
        return list(map(Entry._make, self.sql(f"SELECT * FROM entries WHERE {condition}", values)))

    def credits(self, path: bytes) -> tuple[str | None, dict[str, Any]]:
        row = self.sql("SELECT baseline, json FROM credits WHERE path = ?", (path,)).fetchone()
        return (row[0], json.loads(row[1])) if row else (None, {})

    def save_credits(self, path: bytes, baseline: str | None, written: dict[str, Any]) -> None:
        row = (path, baseline, json.dumps(written, separators=(",", ":")), time.time())
        self.sql("INSERT OR REPLACE INTO credits VALUES (?, ?, ?, ?)", row)

    def private_paths(self) -> set[bytes]:
        """The files and folders that have ever been ignored, or were forgotten on request."""
        if self._private is None:
            self._private = {path for (path,) in self.sql("SELECT path FROM private")}
        return self._private

    def may_copy(self, path: bytes) -> bool:
        return not (
            has_a_secrets_name(path) or with_folders(self.private_paths().__contains__, path)
        )

    def make_private(self, paths: Iterable[bytes]) -> int:
        """Stops copying these paths, and returns how many of their copies were dropped."""
        if not (new := set(paths) - self.private_paths()):
            return 0
        self.private_paths().update(new)
        for path in new:
            self.sql("INSERT OR IGNORE INTO private VALUES (?)", (path,))
        copied = self.sql(
            "SELECT path, blob FROM copies UNION SELECT versions.path, blob FROM versions "
            "JOIN copies ON blob = substr(content, 8)"
        )
        blobs = {blob for path, blob in copied if with_folders(new.__contains__, path)}
        self.drop_copies(blobs)
        return len(blobs)

    def drop_copies(self, blobs: Iterable[str]) -> None:
        dropped = set()
        for blob in blobs:
            dropped.add(self.value("SELECT object FROM copies WHERE blob = ?", blob))
            self.sql("DELETE FROM copies WHERE blob = ?", (blob,))
            self._data.pop(blob, None)
        if dropped:
            self.store.remove(dropped - {e for (e,) in self.sql("SELECT object FROM copies")})
            self.state["must_pack"] = bool(self.store.packs())

    def keep(self, content: str, data: bytes | None, path: bytes) -> None:
        if data is None:
            return
        if not self.may_copy(path):
            if self.held is not None and has_a_secrets_name(path) and len(data) <= _LARGEST_HELD:
                self.held[blob_of(content)] = data
            return
        self._remember(blob := blob_of(content), data)
        if not self.value("SELECT 1 FROM copies WHERE blob = ?", blob):
            name, size = self.store.write(data)
            self.sql("INSERT INTO copies VALUES (?, ?, ?, ?)", (blob, name, len(data), path))
            self.state["loose_bytes"] = self.state.get("loose_bytes", 0) + size

    def _remember(self, blob: str, data: bytes) -> bytes:
        if self._cached_bytes > _CACHE_BYTES:
            self._data, self._cached_bytes = {}, 0
        self._data[blob] = data
        self._cached_bytes += len(data)
        return data

    def data(self, content: str, path: bytes) -> bytes | None:
        """Reads the content from a copy, or else from git. None means that there is no file."""
        if content in (ABSENT, EMPTY_FOLDER):
            return None
        if (blob := blob_of(content)) in self._data:
            return self._data[blob]
        if self.held and blob in self.held:
            return self.held[blob]
        try:
            if name := self.value("SELECT object FROM copies WHERE blob = ?", blob):
                return self._remember(blob, self.store.read(name))
            if self.git is not None:
                where = None if mode_of(content) == LINK else path
                return self._remember(blob, self.git.read(blob, where))
        except GitError:
            pass
        raise NoCopy

    def text(self, content: str, path: bytes) -> bytes:
        """As `data`, but also raises NoCopy for a link, or a binary, large or private file."""
        size = self.value("SELECT size FROM copies WHERE blob = ?", blob_of(content)) or 0
        if mode_of(content) == LINK or size > _LARGEST_TEXT or not self.may_copy(path):
            raise NoCopy
        data = self.data(content, path) or b""
        if len(data) > _LARGEST_TEXT or is_binary(data):
            raise NoCopy
        return data

    def fetch(self, wanted: Iterable[tuple[str, str]]) -> None:
        """Reads many contents into the cache at once.

        Each is paired with a copied content of the same file. If that copy's blob id is the hash of
        its bytes, git applies no filter to the file, so its blobs can be read in one batch.
        """
        small = "SELECT object FROM copies WHERE blob = ? AND size <= ?"
        copied, committed = {}, set()
        for blob, other in {(blob_of(content), blob_of(other)) for content, other in wanted}:
            if not blob or blob in self._data:
                continue
            if name := self.value(small, blob, _LARGEST_TEXT):
                copied[name] = blob
            elif self.value(small, other, _LARGEST_TEXT) == other:
                committed.add(blob)
        with suppress(GitError):  # After a failure, they are read later, one by one.
            for name, data in self.store.read_packed(copied):
                self._remember(copied[name], data)
            for blob, data in self.git.read_all(committed) if self.git and committed else ():
                self._remember(blob, data)

    # Turns and losses

    def turns(self, condition: str, *values: object) -> list[Turn]:
        return list(map(Turn._make, self.sql(f"SELECT * FROM turns WHERE {condition}", values)))

    def turn(self, turn_id: int | None) -> Turn | None:
        if turn_id is not None and turn_id not in self._turns:
            self._turns.update((each.id, each) for each in self.turns("id = ?", turn_id))
        return None if turn_id is None else self._turns.get(turn_id)

    def update(self, turn: Turn, **fields: Any) -> Turn:
        columns = ", ".join(f"{name} = ?" for name in fields)
        self.sql(f"UPDATE turns SET {columns} WHERE id = ?", (*fields.values(), turn.id))
        self._turns.pop(turn.id, None)
        return turn._replace(**fields)

    def lineage(self, turn: Turn | None) -> Iterator[Turn]:
        while turn is not None:
            yield turn
            turn = self.turn(turn.parent)

    def losses(self, condition: str, *values: object) -> list[LostWork]:
        rows = self.sql(f"SELECT * FROM losses WHERE {condition} ORDER BY id", values)
        return list(map(LostWork._make, rows))

    # Events

    def digest(self, content: str) -> str:
        """The hash is keyed, so that a reader of an alert cannot test a guess at a file."""
        if content == ABSENT:
            return ABSENT
        secret = bytes.fromhex(self.state["secret"])
        return blake2b(content.encode(), key=secret, digest_size=16).hexdigest()

    def report(self, turn: Turn | None, op: str, **fields: Any) -> None:
        """`fields` are those of an event."""
        if turn is not None:
            fields |= {"run": turn.run, "branch": turn.branch}
        seq = self.next_seq()
        text = json.dumps({"op": op, "seq": seq, "ts": seq / 1e6, **fields})
        row = (seq, turn and turn.id, op, fields.get("key"), self.publishes, text)
        self.sql("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", row)

    def report_change(
        self, turn: Turn | None, op: str, path: bytes, old: str, new: str, **fields: Any
    ) -> None:
        if not path.endswith(b"/"):
            before, digest = self.digest(old), self.digest(new)
            self.report(turn, op, key=key_of(path), before=before, digest=digest, **fields)

    def report_undo(self, turn: Turn, path: bytes, old: str, new: str) -> None:
        """Reports that the turn took out only its own work, even if others have edited the file."""
        others = self.value(
            "SELECT 1 FROM events WHERE key = ?1 AND op != 'read' AND turn IS NOT ?2 AND seq > "
            "(SELECT min(seq) FROM events WHERE key = ?1 AND op = 'write' AND +turn = ?2 "
            "AND seq > ?3)",
            *(key_of(path), turn.id, turn.began),
        )
        self.report_change(turn, "undo", path, old, new, partial=bool(others))
