"""Brings a journal of an earlier format up to date, in the transaction that opens it."""

import os
from contextlib import suppress

from monitor.workspace.git import GitError
from monitor.workspace.journal import INDEXES_SINCE_2, TABLES_SINCE_2, Journal, Version
from monitor.workspace.work import Credits, Work, author_of


def from_format_1(journal: Journal) -> None:
    """Format 1 kept its copies in a table, knew authors by whole versions, and had no log."""
    journal.sql("ALTER TABLE copies RENAME TO old_copies")
    for table in TABLES_SINCE_2.split(";"):
        journal.sql(f"CREATE TABLE {table}")
    for table, columns in (
        ("changes", "new entry"),
        ("losses", "entry stash is_allowed is_victim_told"),
    ):
        for column in columns.split():
            journal.sql(f"ALTER TABLE {table} ADD COLUMN {column}")
    for index in INDEXES_SINCE_2:
        journal.sql(f"CREATE INDEX {index}")
    journal.sql("UPDATE losses SET is_allowed = 0, is_victim_told = 1")
    journal.store.create()
    journal.make_private(map(os.fsencode, journal.state.get("ignored", ())))
    _move_copies(journal)
    _write_log(journal)
    for (path,) in journal.sql("SELECT path FROM files").fetchall():
        if not path.endswith(b"/"):
            _credit(journal, list(journal.ancestry(journal.current(path)))[::-1])
    for name in ("is_detached", "log_size", "stashes", "shelves", "shelved"):
        journal.state.pop(name, None)
    with suppress(GitError):
        if journal.git and journal.state.get("head"):
            journal.state |= {"tips": journal.git.tips(), "stashes": journal.git.stashes()}
    journal.sql("PRAGMA user_version = 2")


def _move_copies(journal: Journal) -> None:
    """Moves the copies into the store, except those of secrets."""
    uses = "SELECT path, content FROM versions UNION SELECT path, base FROM losses"
    for path, content in journal.sql(uses).fetchall():
        data = journal.value("SELECT data FROM old_copies WHERE blob = substr(?, 8)", content)
        journal.keep(content, data, path)
    journal.sql("DROP TABLE old_copies")


def _write_log(journal: Journal) -> None:
    following = dict(journal.sql("SELECT path, version FROM files"))
    changes = []
    for seq, path, old in journal.sql("SELECT seq, path, old FROM changes ORDER BY seq DESC"):
        changes.append((seq, journal.version(following.get(path))))
        following[path] = old
    for seq, new in reversed(changes):
        if new is not None:
            # A rollback went back to an old version, whose author is not the one who rolled back.
            erasers = [each.eraser for each in journal.losses("seq = ?", seq)]
            author = author_of(erasers[:1] or new.turns)
            entry = journal.insert("entries", (0, seq / 1e6, author, "", None))
            journal.sql("UPDATE changes SET new = ?, entry = ? WHERE seq = ?", (new.id, entry, seq))
            journal.sql("UPDATE losses SET entry = ? WHERE seq = ?", (entry, seq))


def _credit(journal: Journal, versions: list[Version]) -> None:
    """`versions` are one file's, oldest first."""
    if not any(each.kind != "found" for each in versions):
        return
    credits = Credits(journal, path := versions[0].path)
    baseline = versions[0].content if versions[0].kind == "found" else versions[0].base
    credits.baseline = None if "head" in journal.state else baseline
    work = Work(journal, path, baseline, baseline)
    for version in versions:
        work, _, new = work.changed_to(version.content)
        if version.kind != "found":
            authors = (author_of(version.turns),)
            credits.add([piece._replace(authors=authors) for piece in new], work.pieces)
        if version.commit_id is not None:
            work = Work(journal, path, version.content, version.content)
    credits.save()
