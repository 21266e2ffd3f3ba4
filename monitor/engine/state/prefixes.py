"""Finding the names that start with a prefix."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import Final

_STRIDE: Final = 32
_LAST: Final = itemgetter(-1)


class PrefixIndex:
    """A sorted set in short chunks, so that a change moves only one of them."""

    __slots__ = ("_chunk_size", "_chunks", "_is_copy")

    def __init__(self, names: Iterable[str] = (), chunk_size: int = 256) -> None:
        self._chunk_size = chunk_size
        ordered = sorted(names)
        self._chunks = [ordered[at : at + chunk_size] for at in range(0, len(ordered), chunk_size)]
        self._is_copy = False  # it shares its chunks, and copies each before it changes it

    def __bool__(self) -> bool:
        return bool(self._chunks)

    def _place(self, name: str) -> tuple[int, int]:
        number = min(bisect_left(self._chunks, name, key=_LAST), len(self._chunks) - 1)
        return number, bisect_left(self._chunks[number], name)

    def _own(self, number: int) -> list[str]:
        if self._is_copy:
            self._chunks[number] = self._chunks[number].copy()
        return self._chunks[number]

    def add(self, name: str) -> None:
        if not self._chunks:
            self._chunks.append([name])
            return
        number, place = self._place(name)
        if self._chunks[number][place : place + 1] != [name]:
            (chunk := self._own(number)).insert(place, name)
            if len(chunk) > 2 * (size := self._chunk_size):
                self._chunks[number : number + 1] = chunk[:size], chunk[size:]

    def remove(self, name: str) -> None:
        number, place = self._place(name)
        del self._own(number)[place]
        if not self._chunks[number]:
            del self._chunks[number]

    def count(self, prefix: str) -> int:
        def is_past(name: str) -> bool:
            return name > prefix and not name.startswith(prefix)

        chunks = self._chunks
        if not chunks:
            return 0
        first, skipped = self._place(prefix)
        last = bisect_left(chunks, True, first, len(chunks) - 1, key=lambda each: is_past(each[-1]))
        in_last = bisect_left(chunks[last], True, key=is_past)
        return sum(map(len, chunks[first:last])) + in_last - skipped

    def under(self, prefix: str) -> list[str]:
        return list(self.walk(prefix))

    def walk(self, prefix: str) -> Iterator[str]:
        """A name can be removed once it has been given."""
        start = prefix
        while self._chunks:
            number, place = self._place(start)
            if not (names := self._chunks[number][place : place + _STRIDE]):
                return
            for name in names:
                if not name.startswith(prefix):
                    return
                yield name
            start = names[-1] + "\0"

    def __copy__(self) -> "PrefixIndex":
        twin = PrefixIndex((), self._chunk_size)
        twin._chunks, twin._is_copy = self._chunks.copy(), True
        return twin
