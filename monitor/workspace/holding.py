"""Secrets are never copied to disk, so a program holds them in memory for its own rollbacks."""

from collections.abc import Collection

from monitor.workspace.files import ABSENT, blob_of
from monitor.workspace.ignoring import has_a_secrets_name
from monitor.workspace.journal import Journal
from monitor.workspace.scanning import read_files

_UNCOPIED = """
    SELECT files.path, content FROM files JOIN versions ON version = id
    WHERE is_watched AND content != ? AND substr(content, 8) NOT IN (SELECT blob FROM copies)
"""


def hold_secrets(journal: Journal, turns: Collection[int]) -> None:
    """Keeps the secrets' present contents and those that these turns replaced, and drops the rest.

    The journal must be up to date, so call `look` first.
    """
    if (held := journal.held) is None:
        return
    rows = journal.sql(_UNCOPIED, (ABSENT,))
    now = {path: blob_of(content) for path, content in rows if has_a_secrets_name(path)}
    needed = set(now.values())
    for turn in turns if held.keys() - needed else ():
        needed.update(blob_of(version.base) for version in journal.versions("turn = ?", turn))
    for blob in held.keys() - needed:
        del held[blob]
    # Another process may have seen a change first, and then no look reads the file again.
    git = journal.git if "head" in journal.state else None
    read_files(journal, git, [path for path, blob in now.items() if blob not in held])
