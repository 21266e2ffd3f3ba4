"""Opens a journal for one transaction, and upgrades it first if its format is an earlier one."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from monitor.errors import UserError
from monitor.workspace.journal import FILE_NAME, Journal, make_folder


@contextmanager
def opened(root: str, folder: str, patience: float) -> Iterator[Journal]:
    """Holds the journal's lock for one transaction, after waiting up to `patience` seconds."""
    make_folder(folder)
    path = os.path.join(folder, FILE_NAME)
    if not os.path.exists(path):
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    try:
        with closing(sqlite3.connect(path, patience, isolation_level=None)) as database:
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("PRAGMA secure_delete = ON")
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("BEGIN IMMEDIATE")
            journal = Journal(root, folder, database)
            if journal.value("PRAGMA user_version") == 1:
                from monitor.workspace.migration import from_format_1

                from_format_1(journal)
            yield journal
            journal.save_state()
            database.execute("COMMIT")
    except sqlite3.OperationalError as error:
        raise UserError(f"cannot use the journal {path}: {error}") from None
    except sqlite3.DatabaseError as error:
        if type(error) is not sqlite3.DatabaseError:
            raise
        raise UserError(f"the journal {path} is damaged ({error}): delete it") from None
