"""What the SDK adds to each operation, next to the same operation on a bare dict.

    python benchmarks/sdk_overhead.py
    deploy/local/with-services python benchmarks/sdk_overhead.py   # streaming and Redis too

Each operation is timed on its own. The local engine's work is included.
"""

import os
import platform
from dataclasses import replace
from secrets import token_hex
from statistics import median, quantiles
from time import perf_counter_ns

from monitor import Watch
from monitor.settings import load_settings

FAN_OUTS = 3000
KEYS = 1000
TARGET_MICROSECONDS = 50


def record(number):
    return {"id": number, "title": f"document {number}", "score": number / 7, "tags": ["a", "b"]}


def measure(watch):
    """Two branches for each fan-out: one commits, and one is rolled back."""
    times = {}

    def timed(name, function, *arguments):
        start = perf_counter_ns()
        function(*arguments)
        times.setdefault(name, []).append((perf_counter_ns() - start) / 1000)

    bare = {f"n/{key}": key for key in range(KEYS)} | {f"r/{n}": record(n) for n in range(KEYS)}
    mapping = watch.mapping("mapping", dict(bare))
    plain = watch.namespace("plain")
    for number in range(FAN_OUTS):
        with watch.run(f"run-{number}") as run:
            branches = run.branch("winner"), run.branch("loser")
            for side, branch in enumerate(branches):
                with branch:
                    for step in range(3):
                        key = (number * 6 + side * 3 + step) % KEYS
                        timed("bare dict write", bare.__setitem__, f"n/{key}", number)
                        timed("mapping read, number", mapping.__getitem__, f"n/{key}")
                        timed("mapping write, number", mapping.__setitem__, f"n/{key}", number)
                        timed("mapping read, record", mapping.__getitem__, f"r/{key}")
                        timed(
                            "mapping write, record", mapping.__setitem__, f"r/{key}", record(number)
                        )
                        if side == 0:
                            timed("plain write", plain.write, f"n/{key}", number)
                            timed("plain read", plain.read, f"n/{key}", number)
            timed("rollback of 6 writes", branches[1].rollback)
            timed("commit of 18 operations", branches[0].commit)
    if not watch.close(timeout=60) or watch.dropped or watch.alerts:
        raise SystemExit("events were lost or alerts raised, so these times would mean nothing")
    return times


def report(title, times):
    print(f"\n{title}\n{'':26}{'median µs':>10}{'p99 µs':>10}{'× bare':>9}")  # noqa: RUF001
    bare = median(times["bare dict write"])
    for name, each in times.items():
        usual, slow = median(each), quantiles(each, n=100)[98]
        print(f"{name:26}{usual:10.1f}{slow:10.1f}{usual / bare:9.0f}")
    middle = median(each for name in times if name != "bare dict write" for each in times[name])
    verdict = "under" if middle < TARGET_MICROSECONDS else "over"
    print(f"{'all operations':26}{middle:10.1f}  {verdict} {TARGET_MICROSECONDS} µs")


def main():
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    # A topic of its own, so that no worker judges a benchmark.
    settings = replace(load_settings(), events_topic=f"sdk-overhead-{token_hex(4)}", partitions=2)
    options = {"settings": settings, "digest_key": token_hex(16)}
    report("guard, no services", measure(Watch(stream=False, **options)))
    report("observe only", measure(Watch(stream=False, observe=True, **options)))
    if settings.kafka:
        report("guard, streaming to Kafka", measure(Watch(**options)))


if __name__ == "__main__":
    main()
