"""Event files as `check` and `send` take them: one history, and a report of what was left out."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from monitor.codec.jsonl import BadLine, read_batches
from monitor.codec.spool import Spool
from monitor.model.event import Event
from monitor.model.text import printable

MAX_REPORTS = 100
"""Of bad lines in each file, and of ignored field names. Beyond it they are only counted."""

_Place = tuple[str, int]


class EventFiles:
    """Reads paths, or `-` for standard input, and tells `report` of each problem as it is met."""

    def __init__(self, report: Callable[[str], None], is_live: bool = False) -> None:
        """With `is_live`, each line is given as soon as it has come."""
        self.bad_lines = 0
        self.unreadable_files = 0
        self._report = report
        self._is_live = is_live
        self._ignored: set[str] = set()
        self._just_ignored: list[str] = []
        self._first_with_seq: dict[str, _Place] = {}
        self._first_without_seq: dict[str, _Place] = {}

    @property
    def had_errors(self) -> bool:
        return bool(self.bad_lines or self.unreadable_files)

    def read(self, paths: Iterable[str]) -> Iterator[Event]:
        """The valid events, as they are read."""
        return chain.from_iterable(self._batches(paths))

    def _batches(self, paths: Iterable[str]) -> Iterator[list[Event]]:
        for path in paths:
            name = "<stdin>" if path == "-" else printable(path)
            try:
                yield from self._read_file(path, name)
            except OSError as error:
                self.unreadable_files += 1
                self._report(f"{name}: cannot be read: {error.strerror}")

    def _read_file(self, path: str, name: str) -> Iterator[list[Event]]:
        bad_before = self.bad_lines
        # Not sys.stdin: Python aborts at exit if another thread is still reading from that.
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as stream:
            for number, found in read_batches(stream, self._just_ignored.append, self._is_live):
                if self._just_ignored:
                    self._warn_of_ignored(name, number)
                if isinstance(found, BadLine):
                    self.bad_lines += 1
                    if self.bad_lines - bad_before <= MAX_REPORTS:
                        self._report(f"{name}:{number}: {found.cause}")
                    continue
                self._note_firsts(found, name, number)
                yield found
        if (unreported := self.bad_lines - bad_before - MAX_REPORTS) > 0:
            self._report(f"{name}: and {unreported:,} more bad lines")

    def _note_firsts(self, events: list[Event], file: str, first_line: int) -> None:
        with_seq, without_seq = self._first_with_seq, self._first_without_seq
        for line, event in enumerate(events, first_line):
            firsts = without_seq if event.seq is None else with_seq
            if event.namespace not in firsts and event.op != "presence":
                firsts[event.namespace] = file, line

    def _warn_of_ignored(self, file: str, line: int) -> None:
        for field in self._just_ignored:
            if field not in self._ignored and len(self._ignored) < MAX_REPORTS:
                self._ignored.add(field)
                self._report(f"{file}:{line}: warning: ignoring the unknown field {field}")
        self._just_ignored.clear()

    def remove_unordered(self, events: Spool) -> None:
        """Once all is read: leaves out each namespace that has `seq` on only some lines.

        Any guess at its order could invent damage.
        """
        mixed = [name for name in self._first_without_seq if name in self._first_with_seq]
        for namespace in mixed[:MAX_REPORTS]:
            file, line = self._first_without_seq[namespace]
            other_file, other_line = self._first_with_seq[namespace]
            self._report(
                f"{file}:{line}: no seq, but {other_file}:{other_line} has one, so the namespace "
                f'"{printable(namespace, 60)}" has no order and is left out; '
                "give seq on all of its lines or on none"
            )
        if len(mixed) > MAX_REPORTS:
            self._report(f"and {len(mixed) - MAX_REPORTS:,} more namespaces like those")
        self.bad_lines += sum(map(events.remove, mixed))
