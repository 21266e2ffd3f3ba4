"""Consumers of a backlog take turns on one core, so that its changes of speed fall on all alike."""

import os
import select
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.rig import DIES_WITH_US, PATIENCE, Record, process_cpu

TURN = 10_000  # events
WARM_SHARE = 0.6  # of the backlog, which is read before the measuring starts
CORE = max(os.sched_getaffinity(0))


class Contestant(ExitStack):
    """A command that follows benchmarks/peers/turns.py. `store` is a process that works for it."""

    def __init__(
        self,
        command: Sequence[str],
        records: Sequence[Record],
        events: int,
        env: Mapping[str, str] | None = None,
        store: int | None = None,
    ) -> None:
        super().__init__()
        self._size = size = sum(len(value) for _, value in records)
        self._events, self._store = events, store
        self._marks: list[tuple[int, float, float]] = []  # bytes read, own CPU, the store's
        self._unread = b""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._log = folder / "log"
        turns = {"BENCHMARK_TURN": TURN * size // events, "BENCHMARK_BYTES": size}
        self._process = subprocess.Popen(
            [*DIES_WITH_US, "taskset", "-c", str(CORE), *command],
            cwd=folder,
            env={**os.environ, **(env or {})} | {name: str(n) for name, n in turns.items()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.enter_context(self._log.open("wb")),
            bufsize=0,
        )
        self.enter_context(self._process)
        self.callback(self._process.kill)
        if store is not None:
            os.sched_setaffinity(store, [CORE])
        self._await_end_of_turn()

    @property
    def progress(self) -> float:
        return self._marks[-1][0] / self._size

    def take_turn(self) -> None:
        self.go_on()
        self._await_end_of_turn()

    def go_on(self) -> None:
        self._process.stdin.write(b"\n")

    def _await_end_of_turn(self) -> None:
        output = self._process.stdout
        while True:
            line, newline, rest = self._unread.partition(b"\n")
            if newline:
                self._unread = rest
                if line.startswith(b"turn "):
                    break
            elif select.select([output], [], [], PATIENCE)[0] and (more := output.read(4096)):
                self._unread += more
            else:
                raise RuntimeError(
                    f"{self._process.args} stopped:\n{self._log.read_text()[-3000:]}"
                )
        stored = process_cpu(self._store) if self._store else 0.0
        self._marks.append((int(line[5:]), process_cpu(self._process.pid), stored))

    def rate(self) -> float:
        """Events for each CPU-second in the steady state, with all its threads and its store."""
        read, own, stored = self._steady()
        return read * self._events / self._size / (own + stored)

    def share_of_store(self) -> float:
        _, own, stored = self._steady()
        return stored / (own + stored)

    def _steady(self) -> list[float]:
        warm = next(mark for mark in self._marks if mark[0] >= WARM_SHARE * self._size)
        return [end - start for start, end in zip(warm, self._marks[-1], strict=True)]


def race(contestants: Sequence[Contestant]) -> None:
    while (last := min(contestants, key=lambda each: each.progress)).progress < 1:
        last.take_turn()
