"""Reads and writes the directory's files. It follows no link, and leaves out pipes and devices.

Paths are bytes, relative to the directory, with "/". A content is named as git names it, so that
a file can be compared with a commit.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha1
from typing import NamedTuple

from monitor.errors import UserError

ABSENT = ""
EMPTY_FOLDER = "folder"  # the content of a path that ends in "/"
PLAIN, EXECUTABLE, LINK = "100644", "100755", "120000"
DRAFT = b".rollwatch-draft"
BESIDE = b".rollwatch-lost"  # ends the name of a lost version that could not be merged
LARGEST_COPY = 256 * 2**20
MOST_FILES = 200_000

# A file system's clock is coarse, so a file this young can change and keep its times.
_TOO_YOUNG_NS = 2 * 10**9


class File(NamedTuple):
    content: str
    data: bytes | None = None  # None if it is absent, or too large to copy
    permissions: int | None = None
    stamp: str | None = None
    changed_at: float | None = None

    @property
    def trusted_stamp(self) -> str | None:
        """While the file keeps this stamp, it need not be read again."""
        old_enough = (time.time_ns() - _TOO_YOUNG_NS) / 1e9
        return self.stamp if self.changed_at is None or self.changed_at < old_enough else None


def stamp_of(status: os.stat_result | None) -> str:
    if status is None:
        return "absent"
    return f"{status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


_NO_FILE = File(ABSENT, stamp=stamp_of(None))


def content_of(mode: str, data: bytes | None) -> str:
    if data is None:
        return ABSENT
    blob = sha1(b"blob %d\0" % len(data), usedforsecurity=False)
    blob.update(data)
    return f"{mode}:{blob.hexdigest()}"


def mode_of(content: str) -> str:
    return content.partition(":")[0]


def blob_of(content: str) -> str:
    return content.partition(":")[2]


class Files:
    def __init__(self, root: str) -> None:
        self._root = os.fsencode(root)

    def _whole(self, path: bytes) -> bytes:
        return os.path.normpath(os.path.join(self._root, path))

    def _is_behind_a_link(self, path: bytes) -> bool:
        folder = path.rstrip(b"/")
        while folder := folder.rpartition(b"/")[0]:
            if os.path.islink(self._root + b"/" + folder):
                return True
        return False

    def status(self, path: bytes) -> os.stat_result | None:
        try:
            return None if self._is_behind_a_link(path) else os.lstat(self._whole(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def can_hold_files(self, folder: bytes) -> bool:
        """Whether it is a folder, or can be made one."""
        while folder and (status := self.status(folder)) is None:
            folder = folder.rpartition(b"/")[0]
        return not folder or (status is not None and stat.S_ISDIR(status.st_mode))

    def walk(self, ignores: Callable[[bytes], bool]) -> Iterator[tuple[bytes, str]]:
        """Each file and empty folder, with its stamp."""
        waiting, count = [b""], 0
        while waiting:
            folder = waiting.pop()
            try:
                entries = list(os.scandir(self._whole(folder)))
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            if (count := count + len(entries)) > MOST_FILES:
                raise UserError(
                    f"{os.fsdecode(self._root)} has more than {MOST_FILES:,} files, and is no git "
                    "checkout: watch a smaller directory"
                )
            if folder and not entries:
                yield folder, EMPTY_FOLDER
            for entry in entries:
                if not ignores(path := folder + entry.name):
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            waiting.append(path + b"/")
                        else:
                            yield path, stamp_of(entry.stat(follow_symlinks=False))
                    except (FileNotFoundError, PermissionError):
                        continue

    def read(self, path: bytes) -> File:
        """Raises PermissionError, so that an unreadable file is not taken for a deleted one."""
        whole, status = self._whole(path), self.status(path)
        nothing = File(ABSENT, stamp=stamp_of(status))
        if status is None:
            return nothing
        try:
            if path.endswith(b"/"):
                is_empty = stat.S_ISDIR(status.st_mode) and not os.listdir(whole)
                return File(EMPTY_FOLDER, stamp=EMPTY_FOLDER) if is_empty else _NO_FILE
            if stat.S_ISLNK(status.st_mode):
                mode, data = LINK, os.readlink(whole)
            elif stat.S_ISREG(status.st_mode):
                mode, data = EXECUTABLE if status.st_mode & stat.S_IXUSR else PLAIN, None
                if status.st_size <= LARGEST_COPY:
                    with open(whole, "rb") as file:
                        data = file.read()
            else:
                return nothing
        except (FileNotFoundError, NotADirectoryError):
            return File(ABSENT)
        content = content_of(mode, data) or f"{mode}:{status.st_size}-{status.st_mtime_ns}"
        return File(content, data, stat.S_IMODE(status.st_mode), stamp_of(status), status.st_ctime)

    def write(self, path: bytes, mode: str, data: bytes, permissions: int | None) -> None:
        """Replaces the file atomically, even if the process is killed."""
        whole = self._prepare(path)
        if os.path.isdir(whole) and not os.path.islink(whole):
            for folder, _, _ in os.walk(whole, topdown=False):
                os.rmdir(folder)  # This fails, as it should, if the folder holds a file.
        draft = os.path.join(os.path.dirname(whole), DRAFT)
        # Only a killed writer leaves a draft, since writers hold the journal's lock.
        with suppress(FileNotFoundError):
            os.unlink(draft)
        try:
            if mode == LINK:
                os.symlink(data, draft)
            else:
                bits = 0o600 if permissions else 0o777 if mode == EXECUTABLE else 0o666
                with open(draft, "xb", opener=lambda name, how: os.open(name, how, bits)) as file:
                    file.write(data)
                if permissions:
                    os.chmod(draft, permissions)
            os.replace(draft, whole)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def make_folder(self, path: bytes) -> None:
        os.makedirs(self._prepare(path), exist_ok=True)

    def remove(self, path: bytes) -> None:
        """Removes the file, and the folders that this leaves empty."""
        if self._is_behind_a_link(path):
            return
        if not path.endswith(b"/"):
            os.unlink(self._whole(path))
        with suppress(OSError):
            while path := path.rpartition(b"/")[0]:
                os.rmdir(self._whole(path))

    def _prepare(self, path: bytes) -> bytes:
        if self._is_behind_a_link(path):
            raise NotADirectoryError(f"a link stands in for a folder above {os.fsdecode(path)}")
        whole = self._whole(path)
        os.makedirs(os.path.dirname(whole), exist_ok=True)
        return whole
