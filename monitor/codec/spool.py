"""Holds a long history in little memory, and gives it back one namespace at a time."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from operator import attrgetter
from typing import Final, TypeVar

from msgspec import Struct, msgpack
from msgspec.structs import force_setattr

from monitor.model.event import Event

BATCH: Final = 250  # few enough to stay in the processor's cache
_MANY: Final = 200_000  # events; with fewer, sharing their texts saves under 30 MB
_NAMESPACE: Final = attrgetter("namespace")
_RECURRING: Final = ("namespace", "run", "branch", "source", "key", "digest", "before")
_ARRAY_32: Final = b"\xdd"  # in MessagePack, before the number of items
_T = TypeVar("_T")


class _OfARun(Struct, gc=False):
    run: str | None = None


class Spool:
    """As MessagePack, an event takes a quarter of the memory. Encoding it costs nothing on
    balance, since a namespace that is decoded all at once stays in the processor's cache.

    The first namespace is not encoded: it is often the only one, and must be whole to be judged.
    """

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._counts: Counter[str] = Counter()  # by namespace, in order of first appearance
        self._first_name: str | None = None
        self._first: list[Event] = []
        self._encoded: defaultdict[str, bytearray] = defaultdict(bytearray)
        self.extend(events)

    def extend(self, events: Iterable[Event]) -> set[str]:
        """Returns the namespaces of these events."""
        remaining, counts = iter(events), Counter[str]()
        first, encoded, encode = self._first, self._encoded, msgpack.Encoder().encode
        while batch := list(islice(remaining, BATCH)):
            counts.update(map(_NAMESPACE, batch))
            self._first_name = first_name = self._first_name or batch[0].namespace
            known = len(first)
            for event in batch:
                if event.namespace == first_name:
                    first.append(event)
                else:
                    encoded[event.namespace].extend(encode(event))
            if known > _MANY:
                _share_texts(first[known:])
        self._counts += counts
        return set(counts)

    @property
    def namespaces(self) -> list[str]:
        """In order of first appearance."""
        return list(self._counts)

    def remove(self, namespace: str) -> int:
        """Returns how many events it had."""
        (self._first if namespace == self._first_name else self._encoded[namespace]).clear()
        return self._counts.pop(namespace)

    def events_of(self, namespace: str) -> list[Event]:
        is_first = namespace == self._first_name
        return self._first.copy() if is_first else self._decode(namespace, list[Event])

    def runs_of(self, namespace: str) -> set[str | None]:
        is_first = namespace == self._first_name
        events = self._first if is_first else self._decode(namespace, list[_OfARun])
        return set(map(attrgetter("run"), events))

    def _decode(self, namespace: str, kind: type[_T]) -> _T:
        header = _ARRAY_32 + self._counts[namespace].to_bytes(4)
        return msgpack.decode(header + self._encoded[namespace], type=kind)

    def histories(self) -> Iterator[list[Event]]:
        """Each namespace's events, in the order in which they were added."""
        return map(self.events_of, self._counts)

    def __iter__(self) -> Iterator[Event]:
        return chain.from_iterable(self.histories())

    def __len__(self) -> int:
        return self._counts.total()


def _share_texts(events: list[Event]) -> None:
    """Makes equal texts one object, which frees a quarter or more of what the events take."""
    shared: dict[str | None, str | None] = {}
    for field in _RECURRING:
        texts = list(map(attrgetter(field), events))
        if any(texts):
            deque(
                map(force_setattr, events, repeat(field), map(shared.setdefault, texts, texts)), 0
            )
