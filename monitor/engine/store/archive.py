"""What stays at hand of a namespace's segments, so that most events need none of them."""

from collections.abc import Iterable
from typing import Final

from monitor.engine.state.prefixes import PrefixIndex
from monitor.engine.store.signatures import SignatureSet
from monitor.engine.store.stored import Summary

_SUMMARY_BYTES: Final = 400
_KEY_BYTES: Final = 200  # besides the text
_RUN_BYTES: Final = 110
_SEARCHES_WORTH_AN_INDEX: Final = 200


class Archive:
    __slots__ = (
        *("segments", "last", "runs", "unchecked", "top", "size"),
        *("_weight", "_text", "_searches", "_names", "_signatures"),
    )

    def __init__(self, summaries: Iterable[Summary] = ()) -> None:
        self.segments: list[Summary] = []
        self.last: dict[str, tuple[str | None, int]] = {}  # by key: its digest, and its segment
        self.runs: dict[str | None, int] = {}  # the last segment that holds its branches
        self.unchecked: set[int] = set()  # the segments whose summaries say so
        self.top = self.size = self._weight = self._text = self._searches = 0
        # Built when they are needed. They may name what is no longer archived.
        self._names: PrefixIndex | None = None
        self._signatures: SignatureSet | None = None
        for summary in summaries:
            self.add(summary)

    def add(self, summary: Summary) -> None:
        keys, number = summary.keys, summary.number
        if self._names is not None:
            for name in keys:
                if name not in self.last:
                    self._names.add(name)
        if self._signatures is not None:
            self._signatures.add(summary.signatures)
        text, digests = 0, summary.digests
        for place, name in enumerate(keys):
            digest = digests[place]
            self.last[name] = (digest, number)
            text += len(name) + len(digest or "")
        if keys:
            text //= len(keys)
            self._text = max((self._text * 15 + text) // 16, text)
        self.runs.update(dict.fromkeys(summary.runs, number))
        summary.keys = summary.digests = summary.runs = ()
        self.segments.append(summary)
        if summary.is_unchecked:
            self.unchecked.add(number)
        self.top = max(self.top, summary.top)
        self.size += summary.size
        self._weight += _weigh(summary)

    def forget_oldest(self, count: int) -> None:
        newest = self.segments[count - 1].number
        del self.segments[:count]
        for name in [name for name, last in self.last.items() if last[1] <= newest]:
            del self.last[name]
        self.runs = {run: number for run, number in self.runs.items() if number > newest}
        self.unchecked = {number for number in self.unchecked if number > newest}
        self.top = max((each.top for each in self.segments), default=0)
        self.size = sum(each.size for each in self.segments)
        self._weight = sum(map(_weigh, self.segments))
        self._names = None
        if self._signatures is not None and self._signatures.size > 2 * self._weight:
            self._signatures, self._searches = None, 0

    @property
    def weight(self) -> int:
        keys = len(self.last) * (_KEY_BYTES + self._text)
        signatures = self._signatures.weight if self._signatures else 0
        return self._weight + keys + len(self.runs) * _RUN_BYTES + signatures

    def summary(self, number: int) -> Summary:
        return self.segments[number - self.segments[0].number]

    def keys_under(self, prefix: str) -> list[str]:
        if self._names is None:
            self._names = PrefixIndex(self.last)
        return self._names.under(prefix)

    def newest_with(self, signature: bytes, newest: int) -> int:
        """The number of the last segment up to `newest` that has the signature, or 0."""
        self._searches += len(self.segments) > 8
        if self._signatures is None and self._searches > _SEARCHES_WORTH_AN_INDEX:
            self._signatures = SignatureSet()
            for each in self.segments:
                self._signatures.add(each.signatures)
        if self._signatures is not None and not self._signatures.has(signature):
            return 0
        older = (each for each in reversed(self.segments) if each.number <= newest)
        return next((each.number for each in older if signature in each.signatures), 0)


def _weigh(summary: Summary) -> int:
    return (
        _SUMMARY_BYTES
        + len(summary.signatures)
        + len(summary.tombstones or b"")
        + 40 * (len(summary.cited) + len(summary.losers))
    )
