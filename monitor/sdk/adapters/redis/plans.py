"""How the application's commands go to Redis, and how its replies are made of what comes back.

A command that is followed runs in the script. Any other goes as it is, with notes to the script
around it. Nothing here waits, so that blocking and asyncio clients share it.
"""

import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from secrets import token_hex
from typing import Any

from redis.exceptions import ExecAbortError, NoScriptError, OutOfMemoryError, ResponseError

from monitor.sdk.adapters.redis.adapter import RedisAdapter
from monitor.sdk.adapters.redis.commands import SCRIPTS, WIPES, Words, access, spelled_out
from monitor.sdk.adapters.redis.followed import (
    FOLLOWED,
    MOST_WORDS,
    TOLD_AFTERWARDS,
    WHOLE_READS,
    as_from_redis,
    notes_after,
)
from monitor.sdk.adapters.redis.requests import Request
from monitor.sdk.adapters.redis.script import SHA, SOURCE
from monitor.sdk.errors import RolledBackElsewhere, UnreportableCommand

Rounds = Generator[list[Words], list[Any], None]  # yields what to send, and gets the replies

_PAUSE_AFTER_REFUSAL = 1.0  # seconds


class Route:
    """From one client to the adapter."""

    def __init__(self, adapter: RedisAdapter, client: Any) -> None:
        self.adapter = adapter
        self.client = client
        self.encoder = client.get_encoder()
        self.refusal: Exception | None = None  # why Redis last did not run an observer's script
        self.refused_at = 0.0

    def is_counter(self, *parts: object) -> bool:
        """Of a key, or of a key and a field."""
        if not self.adapter.counters:
            return False
        texts = [bytes(self.encoder.encode(each)).decode(errors="replace") for each in parts]
        names = texts[0], "#".join(texts)
        return any(fnmatchcase(name, each) for each in self.adapter.counters for name in names)


@dataclass(slots=True)
class _Call:
    request: Request
    places: list[int | None] = field(default_factory=list)  # of its commands; None for a note
    is_settled: bool = False


class Plan:
    """Send `wire` and pass its replies to `receive`, until it is empty. Then call `close`.

    After a failure the same `wire` can be sent again. `replies` are what Redis would have sent to
    the plain client, undecoded.
    """

    def __init__(
        self,
        route: Route,
        commands: Sequence[Words],
        is_transaction: bool = False,
        is_watching: bool = False,
    ) -> None:
        self._route, self._adapter, self._branch = route, route.adapter, route.adapter.caller()
        self._sent, self._commands = commands, [spelled_out(each) for each in commands]
        self._is_transaction, self._is_watching = is_transaction, is_watching
        self._steps: list[_Call | int] = []  # a number is the place of a command that goes as it is
        self._calls: list[_Call] = []
        self._results: list[Any] = [None] * len(commands)
        self.replies: list[Any] = []
        self.is_answered = False  # whether only notes are left to send
        self.is_plain = not self._lay_out()
        self._rounds = self._converse()
        self.wire: list[Words] = [] if self.is_plain else next(self._rounds)

    @property
    def is_one_call(self) -> bool:
        """Whether `wire` is the script alone."""
        return len(self.wire) == 1 and self.wire[0][1:2] in ((SHA,), (SOURCE,))

    def receive(self, replies: list[Any]) -> None:
        try:
            self.wire = self._rounds.send(replies)
        except StopIteration:
            self.wire = []

    def close(self) -> None:
        for call in self._calls:
            if not call.is_settled:
                call.is_settled = True
                self._adapter.unanswered(call.request)
        if self.is_answered and self.wire:
            self._adapter.ran_unwatched(self._branch, "a note to the script got no answer")

    def _lay_out(self) -> bool:
        """Returns whether the script has any part in it."""
        route, branch = self._route, self._branch
        for words in self._commands:
            self._refuse(words)
            followed = FOLLOWED.get(words[0])
            if self._is_transaction and followed and not followed.fits(words):
                return False  # Redis is going to run none of them
            if words[0] == "MULTI" and len(self._commands) > 1:
                self._adapter.ran_unwatched(branch, "MULTI was sent as a command")
                return False
        if route.refusal and time.monotonic() < route.refused_at + _PAUSE_AFTER_REFUSAL:
            self._adapter.ran_unwatched(branch, route.refusal)
            return False
        for place, words in enumerate(self._commands):
            followed = FOLLOWED.get(words[0])
            if self._is_told_afterwards(place):
                for key in access(words).writes if branch else ():
                    self._note("may_pop", words[0], key)
                self._steps.append(place)
            elif (followed and not followed.fits(words)) or (words[0] == "PUBLISH" and not branch):
                self._steps.append(place)
            elif followed and len(words) <= MOST_WORDS:
                self._follow(place, words)
            else:
                self._surround(place, words)
        return bool(self._calls) or any(map(self._is_told_afterwards, range(len(self._commands))))

    def _is_told_afterwards(self, place: int) -> bool:
        """A pop can be told only if no other command has come between."""
        words = self._commands[place]
        is_last = place == len(self._commands) - 1
        return words[0] in TOLD_AFTERWARDS and (is_last or not access(words).writes)

    def _refuse(self, words: Words) -> None:
        adapter, branch = self._adapter, self._branch
        if branch is None or not adapter.core.guarded:
            return
        if words[0] in WIPES:
            raise UnreportableCommand(words[0])
        for key in access(words).writes if branch.lost else ():
            adapter.refuse_zombie(
                branch, adapter.rows.key_of(bytes(self._route.encoder.encode(key)))
            )

    def _follow(self, place: int, words: Words) -> None:
        followed, used = FOLLOWED[words[0]], access(words)
        flags = "g" if followed.needs_memory else ""
        if followed.kind in ("write.count", "write.add_scores"):
            key_and_field = words[1:3] if words[0].startswith("H") else words[1:2]
            flags += "i" if self._route.is_counter(*key_and_field) else ""
        request = self._add(place, followed.kind, flags, words, used.keys)
        request.header["only_notes"] = False
        if used.writes or words[0] == "PUBLISH":
            request.header["writes"] = True

    def _surround(self, place: int, words: Words) -> None:
        name, used = words[0], access(words)
        extent = "whole" if name in WHOLE_READS else "part"
        for key in used.reads:
            if not (used.writes and self._route.is_counter(key)):
                self._note("reads", name, key, extent)
        looks = [(key, token_hex(8)) for key in used.writes]
        for key, look in looks:
            self._note("may_change", name, key, look)
        if name in SCRIPTS and not used.keys and not name.endswith("_RO") and self._branch:
            self._add(None, "note.has_no_keys", "", [name], [])
        self._steps.append(place)
        for key, look in looks:
            self._note("may_have_changed", name, key, look)

    def _note(self, kind: str, name: str, key: object, *arguments: object) -> None:
        request = self._add(None, f"note.{kind}", "", [name, key, *arguments], [key])
        request.header["writes"] = True

    def _add(self, place: int | None, kind: str, flags: str, words: Words, keys: Words) -> Request:
        call = self._steps[-1] if self._steps else None
        if not isinstance(call, _Call):
            branches = [] if self._branch is None else [self._branch]
            call = _Call(self._adapter.request("run", branches, only_notes=True, kinds={}))
            self._steps.append(call)
            self._calls.append(call)
        call.places.append(place)
        call.request.header["kinds"][kind.partition(".")[0]] = True
        call.request.keys += keys
        call.request.body += kind, flags, len(words), *words
        return call.request

    def _converse(self) -> Rounds:
        steps = self._steps
        is_one_call = len(steps) == len(self._calls) == 1 and not self._is_watching
        if self._is_transaction and not is_one_call:
            yield from self._transact(steps)
        else:
            if self._is_transaction:
                self._calls[0].request.header["is_transaction"] = True
            yield from self._send(steps)
        self.replies = self.replies or self._as_sent(self._results)
        self._steps = []
        for place, (words, reply) in enumerate(zip(self._commands, self._results, strict=True)):
            if self._is_told_afterwards(place) and not isinstance(reply, Exception | None):
                for kind, arguments in notes_after(words, reply):
                    self._note(kind, words[0], *arguments)
                    self._calls[-1].request.keys += access(words).writes
        if self._steps:
            self.is_answered = True
            yield from self._send(self._steps)

    def _words_of(self, steps: Sequence[_Call | int], with_source: bool) -> list[Words]:
        wire: list[Words] = []
        for step in steps:
            if isinstance(step, int):
                wire.append(self._sent[step])
            else:
                script = ("EVAL", SOURCE) if with_source else ("EVALSHA", SHA)
                wire.append((*script, *step.request.arguments()))
                with_source = False
        return wire

    def _send(self, steps: Sequence[_Call | int]) -> Rounds:
        # A command that Redis skipped for want of the script would run out of its turn.
        has_turns = len(steps) > 1 and any(place is not None for place in self._places(steps))
        replies = yield self._words_of(steps, with_source=has_turns)
        if missed := [at for at, each in enumerate(steps) if _lacks_script(each, replies[at])]:
            for call in self._calls:
                call.request.header["is_late"] = True
            again = yield self._words_of([steps[at] for at in missed], with_source=True)
            for at, reply in zip(missed, again, strict=True):
                replies[at] = reply
        if refused := self._take(steps, replies):
            yield from self._fall_back(refused)

    def _transact(self, steps: Sequence[_Call | int]) -> Rounds:
        """An EXEC ends the watching, so the script's source goes along in case Redis lacks it."""
        began, *queued, replies = yield [("MULTI",), *self._words_of(steps, True), ("EXEC",)]
        if isinstance(replies, list):
            self._take(steps, replies)
            return
        self._results = [b"QUEUED"] * len(self._commands)
        for step, reply in zip(steps, queued, strict=True):
            if isinstance(step, int):
                self._results[step] = reply
            elif isinstance(reply, Exception):
                self._refused(step, reply)
            else:
                step.is_settled = True
                self._adapter.refused(step.request)
        self.replies = [began, *self._results, replies]
        is_refused = any(_is_refusal(*each) for each in zip(steps, queued, strict=True))
        self._results = [None] * len(self._commands)
        if is_refused and self._may_run_unwatched:
            if self._is_watching:  # to the application it is a conflict, and its retry goes plain
                self.replies = [*self._as_sent(self._results)[:-1], None]
            else:
                self.replies = yield [("MULTI",), *self._sent, ("EXEC",)]

    def _fall_back(self, places: list[int]) -> Rounds:
        """For commands that did not run, since Redis refused the script."""
        error = self._results[places[0]]
        if self._may_run_unwatched and not isinstance(error, OutOfMemoryError):
            if self._is_transaction:
                self.replies = yield [("MULTI",), *self._sent, ("EXEC",)]
                return
            replies = yield [self._sent[place] for place in places]
            for place, reply in zip(places, replies, strict=True):
                self._results[place] = reply
        elif self._is_transaction:
            self.replies = [b"OK", *self._results, ExecAbortError("Transaction discarded.")]

    @property
    def _may_run_unwatched(self) -> bool:
        return self._branch is None or not self._adapter.core.guarded

    def _take(self, steps: Sequence[_Call | int], replies: list[Any]) -> list[int]:
        """Returns the places of the commands whose script Redis refused."""
        refused, loss = [], None
        for step, reply in zip(steps, replies, strict=True):
            if isinstance(step, int):
                self._results[step] = reply
            elif isinstance(reply, Exception):
                refused += self._refused(step, reply)
            else:
                step.is_settled = True
                try:
                    results = self._adapter.take(step.request, reply)
                except RolledBackElsewhere as error:  # the other calls' events must still go out
                    loss = error
                    continue
                is_resp3 = isinstance(reply[-1], dict)
                for place, result in zip(step.places, results, strict=True):
                    if place is not None:
                        self._results[place] = as_from_redis(
                            self._commands[place], result, is_resp3
                        )
        if loss is not None:
            raise loss
        return refused

    def _refused(self, call: _Call, error: Exception) -> list[int]:
        call.is_settled = True
        self._adapter.refused(call.request)
        if not isinstance(error, OutOfMemoryError):
            if self._may_run_unwatched or None in call.places:
                self._adapter.ran_unwatched(self._branch, error)
            if not self._adapter.core.guarded:
                self._route.refusal, self._route.refused_at = error, time.monotonic()
        places = [place for place in call.places if place is not None]
        for place in places:
            self._results[place] = type(error)(*error.args)  # a pipeline adds to each one's text
        return places

    def _places(self, steps: Sequence[_Call | int]) -> list[int | None]:
        return [place for step in steps if isinstance(step, _Call) for place in step.places]

    def _as_sent(self, results: list[Any]) -> list[Any]:
        return [b"OK", *[b"QUEUED"] * len(results), results] if self._is_transaction else results


def _lacks_script(step: _Call | int, reply: object) -> bool:
    return isinstance(step, _Call) and isinstance(reply, NoScriptError)


def _is_refusal(step: _Call | int, reply: object) -> bool:
    """A full Redis refuses whatever a transaction queues, and not only the script."""
    is_error = isinstance(reply, ResponseError) and not isinstance(reply, OutOfMemoryError)
    return isinstance(step, _Call) and is_error
