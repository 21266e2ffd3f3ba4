"""The processes under one `rollwatch run`. The first prints the summary, from notes by the rest."""

import os
import sys
from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any

RECORD = "_ROLLWATCH_RECORD"
FAMILY = "_ROLLWATCH_FAMILY"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

_said: set[str] = set()


def watch_children(environ: MutableMapping[str, str]) -> None:
    path = environ.get("PYTHONPATH")
    if _STARTUP not in (path or "").split(os.pathsep):
        environ["PYTHONPATH"] = _STARTUP + os.pathsep + path if path else _STARTUP


def _stderr() -> str:
    try:
        found = os.fstat(2)
    except OSError:
        return "closed"
    return f"{found.st_dev}:{found.st_ino}"


class Family:
    def __init__(self) -> None:
        if FAMILY not in os.environ:
            folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
            notes = os.path.abspath(os.path.join(folder, f"rollwatch-{os.urandom(12).hex()}"))
            os.environ[FAMILY] = f"{os.getpid()} {_stderr()} {notes}"
        first, self._stderr, self._notes = os.environ[FAMILY].split(" ", 2)
        self._first = int(first)

    @property
    def is_first(self) -> bool:
        return os.getpid() == self._first

    def _first_is_alive(self) -> bool:
        try:
            if os.name == "posix":  # on Windows, this call would end it
                os.kill(self._first, 0)
        except OSError:
            return False
        return True

    def say(self, text: str) -> None:
        """A child's stderr may be a pipe to its parent, and then it is the application's data."""
        if self.is_first or _stderr() == self._stderr or not self.leave_note({"say": text}):
            _write(text)

    def leave_note(self, note: dict[str, Any]) -> bool:
        """Append to the file that the first process reads at exit. Returns whether that worked."""
        import json

        if self.is_first or not self._first_is_alive():
            return False
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)
        try:
            with open(os.open(self._notes, flags, 0o600), "wb", buffering=0) as notes:
                notes.write(json.dumps(note).encode() + b"\n")
        except OSError:
            return False
        return True

    def take_notes(self) -> list[dict[str, Any]]:
        notes = []
        with suppress(OSError), open(self._notes, "rb") as lines:
            import json

            os.unlink(self._notes)
            for line in lines:
                with suppress(ValueError):  # its writer was killed half-way
                    notes.append(json.loads(line))
        return notes


def _write(text: str) -> None:
    """It bypasses `sys.stderr`, which the application may have turned into its own log."""
    if sys.__stderr__ is not None:
        with suppress(OSError):
            os.write(2, f"{text}\n".encode(errors="backslashreplace"))


family: Family | None = None


def this_family() -> Family:
    global family
    family = family or Family()
    return family


def say(text: str, to_paste: str = "") -> None:
    """Print to stderr, with a prefix that tells our lines from the application's."""
    lines = [f"rollwatch: {line}".rstrip() for line in text.splitlines()]
    marked = "\n".join([*lines, *(f"  {line}" for line in to_paste.splitlines())])
    if family is None:
        _write(marked)
    else:
        family.say(marked)


def say_once(text: str) -> None:
    if text not in _said:
        _said.add(text)
        say(text)
