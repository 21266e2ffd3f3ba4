"""Holds a long history in little memory, and gives it back one namespace at a time."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Final

from msgspec import msgpack
from msgspec.structs import force_setattr

from monitor.model.event import Event

BATCH: Final = 2000
_RUN: Final = attrgetter("run")
_RECURRING: Final = ("namespace", "run", "branch", "source", "key", "digest", "before")
_decode: Final = msgpack.Decoder(list[Event]).decode


class Spool:
    """As MessagePack, an event takes a quarter of the memory. Encoding it costs nothing on
    balance, since a namespace that is decoded all at once stays in the processor's cache."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.runs: dict[str, set[str | None]] = {}  # by namespace, in order of first appearance
        self._chunks: dict[str, list[bytes | list[Event]]] = {}
        self._counts: Counter[str] = Counter()
        self._total = 0
        self.extend(events)

    def extend(self, events: Iterable[Event]) -> set[str]:
        """Returns the namespaces of these events."""
        remaining, names = iter(events), set[str]()
        while batch := list(islice(remaining, BATCH)):
            self._total += len(batch)
            chunks: defaultdict[str, list[Event]] = defaultdict(list)
            for event in batch:
                chunks[event.namespace].append(event)
            for name, chunk in chunks.items():
                self._add(name, chunk)
            names.update(chunks)
        return names

    def _add(self, name: str, chunk: list[Event]) -> None:
        self._counts[name] += len(chunk)
        self.runs.setdefault(name, set()).update(map(_RUN, chunk))
        # A namespace must be in memory whole to be judged, so encoding the largest saves nothing.
        is_worth_encoding = self._total >= BATCH and 2 * self._counts[name] <= self._total
        stored = msgpack.encode(chunk) if is_worth_encoding else _with_shared_texts(chunk)
        self._chunks.setdefault(name, []).append(stored)

    def remove(self, namespace: str) -> int:
        """Returns how many events it had."""
        del self._chunks[namespace], self.runs[namespace]
        self._total -= (count := self._counts.pop(namespace))
        return count

    def events_of(self, namespace: str) -> list[Event]:
        events: list[Event] = []
        for chunk in self._chunks[namespace]:
            events += _decode(chunk) if isinstance(chunk, bytes) else chunk
        return events

    def histories(self) -> Iterator[list[Event]]:
        """Each namespace's events, in the order in which they were added."""
        return map(self.events_of, self._chunks)

    def __iter__(self) -> Iterator[Event]:
        return chain.from_iterable(self.histories())

    def __len__(self) -> int:
        return self._total


def _with_shared_texts(events: list[Event]) -> list[Event]:
    """Makes equal texts one object, which frees a quarter or more of what the events take."""
    shared: dict[str | None, str | None] = {}
    for field in _RECURRING:
        texts = list(map(attrgetter(field), events))
        if any(texts):
            deque(
                map(force_setattr, events, repeat(field), map(shared.setdefault, texts, texts)), 0
            )
    return events
