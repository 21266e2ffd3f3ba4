"""A real PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.support.servers import reserved_port
from tests.support.waiting import wait_for


def _program(name):
    found = shutil.which(name) or max(
        Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None
    )
    assert found, f"{name} is missing: run tests/install-system-packages"
    return found


@contextmanager
def postgres(fsync=False, primary=None):
    """Gives a URL without the name of a database. With a primary's URL, it is its replica."""
    user = "postgres" if os.getuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        initdb = [_program("initdb"), "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "-N"]
        backup = [_program("pg_basebackup"), "-D", "data", "-d", primary, "-R", "-N", "-c", "fast"]
        subprocess.run(backup if primary else initdb, check=True, **options)
        port = reserved_port()
        command = [_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port)]
        command += ["-k", "", "-c", f"fsync={fsync}", "-c", "max_prepared_transactions=4"]
        server = subprocess.Popen(command, stderr=subprocess.STDOUT, **options)
        url = f"postgresql://test@127.0.0.1:{port}"
        try:
            wait_for(lambda: _answers(url), "PostgreSQL")
            yield url
        finally:
            server.send_signal(subprocess.signal.SIGINT)  # which does not wait for clients
            server.wait()


def _answers(url):
    try:
        psycopg.connect(f"{url}/postgres").close()
    except psycopg.OperationalError:
        return False
    return True
