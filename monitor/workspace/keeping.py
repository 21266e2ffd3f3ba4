"""How long journals keep what they have seen, and how much."""

import os
import sys
import time
from contextlib import suppress

from monitor.workspace.git import GitError
from monitor.workspace.journal import FILE_NAME, ROOT_NAME, Journal
from monitor.workspace.opening import opened
from monitor.workspace.work import Credits, turns_of

AGE = 7 * 86400
_MOST_LOOSE = 8 * 2**20  # bytes of copies that git has not packed yet
_INTERVAL = 3600
_LONGEST_PACKING = 600
_LONGEST_TURN = 86400

_TOO_OLD = (
    "events WHERE seq < :seq",
    "changes WHERE seq < :seq",
    "losses WHERE seq < :seq",
    "entries WHERE made_at < :time",
    "commits WHERE made_at < :time",
    "alerts WHERE seen_at < :time",
    "files WHERE version IN (SELECT id FROM versions WHERE made_at < :time AND "
    "(content = '' AND parent IS NULL OR kind = 'found' AND NOT is_watched))",
    "credits WHERE changed_at < :time AND (baseline IS NOT NULL "
    "OR path NOT IN (SELECT path FROM files WHERE is_watched))",
    "versions WHERE coalesce(left_at, made_at) < :time AND id NOT IN (SELECT version FROM files)",
)
_UNUSED_TURNS = """
    SELECT id FROM turns WHERE heard_at < ? AND id NOT IN (
        SELECT turn FROM versions WHERE turn IS NOT NULL
        UNION SELECT turn FROM calls WHERE turn IS NOT NULL)
"""
_UNUSED_COPIES = """
    SELECT blob FROM copies WHERE blob NOT IN (
        SELECT substr(content, 8) FROM versions UNION SELECT substr(base, 8) FROM losses
        UNION SELECT substr(baseline, 8) FROM credits WHERE baseline IS NOT NULL)
"""
# Lost work is dropped last. Just before it go the files' present contents, which may be lost next.
_LEAST_NEEDED_FIRST = """
    SELECT blob, size FROM copies ORDER BY
    blob IN (SELECT substr(content, 8) FROM versions JOIN losses ON version = versions.id
        WHERE (is_alerted OR is_allowed) AND NOT is_back),
    blob IN (SELECT substr(content, 8) FROM versions WHERE left_at IS NULL),
    size < 1048576, rowid
"""


def prune(journal: Journal) -> None:
    now = time.time()
    if now - journal.state.get("pruned_at", 0) <= _INTERVAL:
        return
    journal.state["pruned_at"] = now
    seq = _between_turns(journal, int((now - AGE) * 1e6))
    for rows in _TOO_OLD:
        journal.sql(f"DELETE FROM {rows}", {"time": seq / 1e6, "seq": seq})
    if unused := {turn for (turn,) in journal.sql(_UNUSED_TURNS, (seq / 1e6,))}:
        for (path,) in journal.sql("SELECT path FROM credits").fetchall():
            unused -= Credits(journal, path).turns()
        for (author,) in journal.sql("SELECT author FROM entries UNION SELECT author FROM commits"):
            unused -= set(turns_of(author))
        for turn in unused:
            journal.sql("DELETE FROM turns WHERE id = ?", (turn,))
    in_use = "SELECT chat FROM parties JOIN turns USING (run)"
    journal.sql(f"DELETE FROM parties WHERE heard_at < ? AND chat NOT IN ({in_use})", (seq / 1e6,))
    journal.drop_copies([blob for (blob,) in journal.sql(_UNUSED_COPIES).fetchall()])
    _remove_unused_journals(journal.folder, now)


def _is_packing_due(journal: Journal) -> bool:
    state = journal.state
    most = max(_MOST_LOOSE, state.get("packed_bytes", 0) / 4)
    return bool(state.get("must_pack") or state.get("loose_bytes", 0) > most)


def claim_packing(journal: Journal) -> bool:
    """Whether the caller is to start `pack`, in a process of its own."""
    state = journal.state
    if not _is_packing_due(journal) or time.time() < state.get("packing_until", 0):
        return False
    state["packing_until"] = time.time() + _LONGEST_PACKING
    return True


def pack(root: str, folder: str, most_bytes: int = 2 * 2**30) -> bool:
    """Leaves one pack with the copies that are needed, and says whether git could make it.

    Hooks go on while git works.
    """
    while os.path.exists(os.path.join(folder, FILE_NAME)):
        with opened(root, folder, _LONGEST_PACKING) as journal:
            store = journal.store
            copies = journal.sql("SELECT object, path FROM copies ORDER BY rowid DESC")
            objects = {name: path.hex() for name, path in copies}
            old_packs, journal.state["must_pack"] = store.packs(), False
        try:
            new_packs, is_packed = store.pack(objects), True
        except GitError:  # Without git, the copies stay loose.
            objects, new_packs, is_packed = {}, old_packs, False
        with opened(root, folder, _LONGEST_PACKING) as journal:
            state = journal.state
            needed = {name for (name,) in journal.sql("SELECT object FROM copies")}
            spare = [name for name in store.loose() if name in objects or name not in needed]
            store.remove(spare, old_packs - new_packs)
            loose, packed = store.sizes()
            if loose + packed > most_bytes:
                _make_room(journal, 1 - 0.9 * most_bytes / (loose + packed))
            state |= {"loose_bytes": loose if is_packed else 0, "packed_bytes": packed}
            if not is_packed:
                state["must_pack"] = bool(old_packs)
                state["packing_until"] = time.time() + _LONGEST_PACKING
                return not old_packs
            if not _is_packing_due(journal) and needed.issuperset(objects):
                state["packing_until"] = 0
                break
    return True


def _make_room(journal: Journal, share: float) -> None:
    copies = journal.sql(_LEAST_NEEDED_FIRST).fetchall()
    excess, dropped = share * sum(size for _, size in copies), []
    for blob, size in copies:
        if excess > 0:
            dropped.append(blob)
            excess -= size
    journal.drop_copies(dropped)


def _between_turns(journal: Journal, seq: int) -> int:
    """The first seq from this one on that splits no turn, since half a turn would look wrong."""
    latest = seq + _LONGEST_TURN * 10**6
    rest = "SELECT max(seq) FROM events WHERE turn IN (SELECT turn FROM events WHERE seq < ?)"
    while seq <= (last := journal.value(rest, seq) or 0) < latest:
        seq = last + 1
    return seq


def _remove_unused_journals(own: str, now: float) -> None:
    """Removes idle journals.

    One whose directory is gone goes sooner, since a program may watch a new directory for each
    task.
    """
    for entry in list(os.scandir(os.path.dirname(own))):
        with suppress(OSError):
            idle = now - os.stat(os.path.join(entry, FILE_NAME)).st_mtime
            if entry.path != own and idle > _INTERVAL and (idle > AGE or _is_orphan(entry.path)):
                from shutil import rmtree

                rmtree(entry)


def _is_orphan(folder: str) -> bool:
    with open(os.path.join(folder, ROOT_NAME), "rb") as file:
        return not os.path.isdir(file.read())


if __name__ == "__main__":
    pack(sys.argv[1], sys.argv[2])
