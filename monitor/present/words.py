"""Events in plain words, for the terminal and the browser alike."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from monitor.model.alert import Retry
from monitor.model.event import ABSENT, Event

RETRY_WORDS: dict[Retry, str] = {
    "safe": "Safe",
    "after_repair": "Only after the repair",
    "unknown": "Not known to be safe",
    "never": "Not safe",
}
_CALLS: dict[str | None, str] = {
    "sent": "sends a call for ",
    "failed": "fails to do ",
    "kept": "keeps the earlier ",
}
_NAME_FIELDS = ("run", "branch", "key", "prefix", "journal_key", "retry_of", "parent")
_HASH = re.compile(r"((?:[\w-]{1,16}[:=])?.{7}).{10,}", re.DOTALL)


@dataclass(frozen=True)
class UserText:
    whole: str
    short: str
    is_value: bool = False


Phrase = list[str | UserText]


class Sentence(NamedTuple):
    """Read in a row: `writes plan.md`, `= "edited"`, `was "draft"`."""

    deed: Phrase
    result: Phrase
    remarks: list[Phrase]


def shorten(name: str, limit: int = 64) -> str:
    """Cuts out the middle, since names that belong together tend to differ at the end."""
    half = limit // 2
    return name if len(name) <= limit else f"{name[: half - 1]}…{name[-half:]}"


def shorten_digest(digest: str) -> str:
    return f"{start[1]}…" if (start := _HASH.fullmatch(digest)) else digest


def abbreviations(texts: Iterable[str], cut: Callable[[str], str] = shorten) -> dict[str, str]:
    """Texts that would look alike once cut stay whole."""
    short = {text: cut(text) for text in texts}
    uses = Counter(short.values())
    return {text: each if uses[each] == 1 else text for text, each in short.items()}


class Wording:
    """Words for a set of events, in which different names and values never look the same."""

    def __init__(self, events: list[Event]) -> None:
        names = (getattr(event, field) for event in events for field in _NAME_FIELDS)
        values = (
            text
            for event in events
            for text in (event.digest, event.before, event.expected, event.idempotency_key)
        )
        self._deeds = {event.key for event in events if event.op == "write" and event.irreversible}
        self._names = abbreviations(filter(None, names))
        self._values = abbreviations(filter(None, values), shorten_digest)

    def name(self, text: str | None) -> UserText:
        return UserText(text or "", self._names.get(text or "", '""'))

    def opening(self, event: Event) -> Sentence:
        return Sentence(["at the start, ", *self._scope(event)], self._value("holds", event), [])

    def sentence(self, event: Event) -> Sentence:
        return Sentence(*self._deed(event), self._remarks(event))

    def _deed(self, event: Event) -> tuple[Phrase, Phrase]:
        scope = self._scope(event)
        match event.op:
            case "read":
                verb = "scans " if event.key is None else "reads "
                return [verb, *scope], self._value("and sees", event)
            case "write" if event.irreversible:
                return [_CALLS.get(event.status, "does "), *scope], self._value("with", event)
            case "write" if event.digest == ABSENT:
                return ["deletes ", *scope], []
            case "write":
                return ["writes ", *scope], self._value("=", event)
            case "advance":
                return [f"takes slot {event.position} of ", *scope], []
            case "undo" if event.key in self._deeds:
                return ["compensates ", *scope], []
            case "undo":
                return ["undoes ", *scope], self._value("and leaves", event)
            case "restore":
                return ["restores its checkpoint"], ["over ", *scope]
            case "replay":
                return ["replays its effects"], self._value("and ends in", event) or ["and fails"]
        verbs = {"fork": "starts", "commit": "commits", "abort": "is rolled back"}
        return [verbs.get(event.op, event.op)], []

    def _remarks(self, event: Event) -> list[Phrase]:
        remarks = [self._value("was", event, "before"), self._value("expected", event, "expected")]
        remarks.append(self._value("idempotency key", event, "idempotency_key"))
        if event.journal_key not in (None, event.key):
            remarks.append(["undo filed under ", self.name(event.journal_key)])
        if event.retry_of is not None:
            remarks.append(["a retry of ", self.name(event.retry_of)])
        if event.gap is not None:
            remarks.append([f"admits a gap: {event.gap}"])
        plain = {
            "irreversible": event.irreversible and event.status not in ("failed", "kept"),
            "discovered, not declared": event.discovered,
            "only its own part": event.partial,
            "in no known order": event.unordered,
            "from its checkpoint": event.snapshot,
            "only inspecting": event.inspect,
            f"generation {event.generation}": event.generation is not None,
            f"says it sent {event.count} events": event.count is not None,
        }
        remarks += ([text] for text, applies in plain.items() if applies)
        return list(filter(None, remarks))

    def _scope(self, event: Event) -> Phrase:
        if event.key is not None:
            return [self.name(event.key)]
        return [self.name(event.prefix), "*"] if event.prefix else ["every key"]

    def _value(self, verb: str, event: Event, field: str = "digest") -> Phrase:
        digest = getattr(event, field)
        if not digest:
            return [] if digest is None else [f"{verb} nothing"]
        return [f"{verb} ", UserText(digest, self._values[digest], is_value=True)]
