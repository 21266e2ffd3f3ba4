"""Rows of bytes, in tables that may be somewhere else."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Final

from msgspec import msgpack
from zstandard import ZstdCompressionParameters, ZstdCompressor

from monitor.engine.store.encoding import encode_segment

Rows = Mapping[str, Mapping[bytes, bytes]]
Changes = dict[str, dict[bytes, bytes | None]]
Reader = Callable[[Sequence[tuple[str, Sequence[bytes]]]], Sequence[Sequence[bytes | None]]]
"""Gives the saved rows of these names, table by table."""

ROW_OVERHEAD: Final = 120  # what Redis spends on a row, with its name
# What repeats in a segment is close by, so a small table finds it. The next level would save a
# tenth of the room, and slow the worker, since each small segment would get its own Huffman codes.
_QUICK: Final = ZstdCompressionParameters.from_level(-1, hash_log=11, write_checksum=True)
encode = msgpack.Encoder().encode


class StoreFailed(Exception):
    """Rows could not be read, perhaps in the middle of an event. Start again from the last save."""

    def __init__(self, reason: str, is_torn: bool = False) -> None:
        super().__init__(reason)
        self.is_torn = is_torn  # the save itself is no good


def row_name(namespace: str, number: int) -> bytes:
    return namespace.encode() + b"\0" + number.to_bytes(8)


class Store:
    """Holds changes until they are taken. With no reader, they never are, and are all there is."""

    __slots__ = ("_compressor", "_read", "changes", "is_local")

    def __init__(self, read: Reader | None = None) -> None:
        self.changes: Changes = defaultdict(dict)
        self.is_local = read is None
        self._read = read
        self._compressor = ZstdCompressor(compression_params=_QUICK)

    def compress(self, value: object) -> bytes:
        # A copy, because the result keeps all the room that it might have needed.
        return bytes(memoryview(self._compressor.compress(encode_segment(value))))

    def put(self, table: str, name: bytes, row: bytes | None) -> None:
        """None deletes the row."""
        if row is None and self.is_local:
            self.changes[table].pop(name, None)
        else:
            self.changes[table][name] = row

    def delete(self, table: str, namespace: str, numbers: range) -> None:
        for number in numbers:
            self.put(table, row_name(namespace, number), None)

    def get(self, namespace: str, **numbers: range) -> list[list[bytes]]:
        """The namespace's rows from each of these tables, in at most one reading."""
        wanted = [(t, [row_name(namespace, n) for n in each]) for t, each in numbers.items()]
        saved = [(t, [n for n in names if n not in self.changes[t]]) for t, names in wanted]
        saved = [(table, names) for table, names in saved if names]
        answers = self._read(saved) if saved and self._read else ()
        fetched = {t: dict(zip(n, rows, strict=True)) for (t, n), rows in zip(saved, answers)}  # noqa: B905
        found = [
            [self.changes[table].get(n) or fetched.get(table, {}).get(n) or b"" for n in names]
            for table, names in wanted
        ]
        if not all(map(all, found)):
            raise StoreFailed("a row is missing", is_torn=True)
        return found

    def take_changes(self) -> Changes:
        changes, self.changes = self.changes, defaultdict(dict)
        return {table: rows for table, rows in changes.items() if rows}
