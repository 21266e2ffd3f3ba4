"""An agent that does nothing but report, for benchmarks/sdk_overhead.py.

It reads the name of a workload from each line of stdin, runs it, and answers with the events that
it sent and the CPU seconds that the whole process took. It uses only calls that the baseline has.
"""

import sys
import time
from itertools import count
from secrets import token_hex

from monitor import Watch

EVENTS_A_TURN = 4000
KEYS = 1000
_numbers = count()


def record(number):
    return {"id": number, "title": f"document {number}", "score": number / 7, "tags": ["a", "b"]}


def short_tasks(watch, value=int):
    """One branch, which reads a key of a store that others share, writes it and commits."""
    store, held = watch.namespace(f"store-{token_hex(4)}"), {}

    def task(number):
        key, new = f"key/{number % KEYS}", value(number)
        with watch.run(f"task-{number}") as run, run.branch("only") as branch:
            store.read(key, old := held.get(key))
            store.write(key, new, before=old)
            held[key] = new
            branch.commit()
        return 4

    return task


def fan_outs(watch, value=int):
    """Three branches, which each read two keys of a mapping and write two. One commits."""
    data = watch.mapping(f"mapping-{token_hex(4)}", {f"key/{n}": value(n) for n in range(KEYS)})

    def task(number):
        with watch.run(f"task-{number}") as run:
            branches = [run.branch(name) for name in ("a", "b", "c")]
            for side, branch in enumerate(branches):
                with branch:
                    for step in range(2):
                        key = f"key/{(number * 6 + side * 2 + step) % KEYS}"
                        data[key]
                        data[key] = value(number + KEYS)
            branches[1].rollback()
            branches[2].rollback()
            branches[0].commit()
        return 3 * 6 + 2 * 2

    return task


def long_tasks(watch):
    """One branch, which reads twenty keys of a mapping, writes them and commits."""
    data = watch.mapping(f"mapping-{token_hex(4)}", {f"key/{n}": n for n in range(KEYS)})

    def task(number):
        with watch.run(f"task-{number}") as run, run.branch("only") as branch:
            for step in range(20):
                data[f"key/{(number * 20 + step) % KEYS}"] += 1
            branch.commit()
        return 42

    return task


WORKLOADS = {
    "short tasks": short_tasks,
    "long tasks": long_tasks,
    "fan-outs": fan_outs,
    "fan-outs of records": lambda watch: fan_outs(watch, record),
}


def main(mode):
    watch = Watch(observe=mode == "observe", digest_key=token_hex(16))
    tasks = {name: prepare(watch) for name, prepare in WORKLOADS.items()}
    for line in sys.stdin:
        task, events, start = tasks[line.strip()], 0, time.process_time()
        while events < EVENTS_A_TURN:
            events += task(next(_numbers))
        # Reading the alerts makes the engine in the process judge all that it has been given.
        if not watch.flush(60) or watch.dropped or watch.alerts:
            raise SystemExit("events were lost or alerts raised, so these times would mean nothing")
        print(events, time.process_time() - start, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
