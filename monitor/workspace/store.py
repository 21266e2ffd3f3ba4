"""The copies: a bare git repository beside the journal, which is never the project's own.

A new copy is written as a loose object here, which spares each hook a process. Git packs them
later, and keeps only the differences between the versions of a file.
"""

import os
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha1

from monitor.workspace.git import Git


class Store:
    def __init__(self, journal_folder: str) -> None:
        self._folder = os.path.join(journal_folder, "copies.git")
        self._objects = os.path.join(self._folder, "objects")
        self._packs = os.path.join(self._objects, "pack")
        self.git = Git(journal_folder, journal_folder, git_folder=self._folder)

    def create(self) -> None:
        for folder in (self._packs, os.path.join(self._folder, "refs")):
            os.makedirs(folder, 0o700, exist_ok=True)
        with open(os.path.join(self._folder, "HEAD"), "w", encoding="ascii") as head:
            head.write("ref: refs/heads/main\n")

    def _loose(self, name: str) -> str:
        return os.path.join(self._objects, name[:2], name[2:])

    def write(self, data: bytes) -> tuple[str, int]:
        """Returns the object's name and its size on disk. The caller holds the journal's lock."""
        whole = b"blob %d\0%b" % (len(data), data)
        name = sha1(whole, usedforsecurity=False).hexdigest()
        os.makedirs(os.path.dirname(path := self._loose(name)), 0o700, exist_ok=True)
        with open(draft := os.path.join(self._folder, "draft"), "wb") as file:
            size = file.write(zlib.compress(whole, 1))
        os.replace(draft, path)
        return name, size

    def read(self, name: str) -> bytes:
        """Raises GitError if it is gone."""
        try:
            with open(self._loose(name), "rb") as file:
                return zlib.decompress(file.read()).partition(b"\0")[2]
        except (FileNotFoundError, zlib.error):
            return self.git.read(name, None)

    def read_packed(self, names: Iterable[str]) -> Iterable[tuple[str, bytes]]:
        """Reads those of the objects that are packed, which only git can do."""
        packed = [name for name in names if not os.path.exists(self._loose(name))]
        return self.git.read_all(packed) if packed else ()

    def merge(self, base: bytes, ours: bytes, theirs: bytes) -> bytes:
        """Raises GitError for a conflict too. The caller holds the journal's lock."""
        paths = [os.path.join(self._folder, name) for name in ("base", "ours", "theirs")]
        try:
            for path, data in zip(paths, (base, ours, theirs), strict=True):
                with open(path, "wb") as file:
                    file.write(data)
            return self.git.merge(*paths)
        finally:
            for path in paths:
                with suppress(FileNotFoundError):
                    os.unlink(path)

    def loose(self) -> Iterator[str]:
        for start in os.listdir(self._objects):
            if len(start) == 2:
                yield from (start + rest for rest in os.listdir(os.path.join(self._objects, start)))

    def packs(self) -> set[str]:
        return {name.partition(".")[0] for name in os.listdir(self._packs) if name[:5] == "pack-"}

    def sizes(self) -> tuple[int, int]:
        """The bytes of the loose objects, and of the packs."""
        packed = sum(each.stat().st_size for each in os.scandir(self._packs))
        return sum(os.stat(self._loose(name)).st_size for name in self.loose()), packed

    def pack(self, objects: Mapping[str, str]) -> set[str]:
        """Each object comes with a name for its file. Returns the new packs."""
        there = [(name, objects[name]) for name in self.git.existing(objects)] if objects else []
        packs = self.git.pack(there, f"{self._packs}/pack") if there else []
        return {f"pack-{each}" for each in packs}

    def remove(self, loose: Iterable[str], packs: Collection[str] = ()) -> None:
        paths = [*map(self._loose, loose)]
        names = (name for name in os.listdir(self._packs) if name.partition(".")[0] in packs)
        for path in (*paths, *(os.path.join(self._packs, name) for name in names)):
            with suppress(FileNotFoundError):
                os.unlink(path)
