"""What an effect costs the agent and the engine, next to a plain write.

python benchmarks/effects.py
deploy/local/with-services python benchmarks/effects.py   # the wait for Kafka too
"""

import gc
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from secrets import token_hex
from statistics import median
from time import perf_counter, process_time

from monitor import Watch
from monitor.engine.engine import Engine
from monitor.engine.history import judge
from monitor.model.event import Event
from monitor.settings import load_settings

SIZES = (2_000, 20_000)
CALLS = 2_000


def in_the_agent(watch: Watch, calls: int) -> tuple[float, float]:
    """Median microseconds of a plain write, and of an effect."""
    plain, writes, effects = watch.namespace("plain"), [], []
    for number in range(calls):
        with watch.run().branch() as branch:
            start = perf_counter()
            plain.write(f"order/{number}", {"usd": 40})
            middle = perf_counter()
            with watch.effect(f"charge/{number}", {"usd": 40}, number):
                pass
            effects.append(perf_counter() - middle)
            writes.append(middle - start)
        branch.commit()
    if not watch.close(60) or watch.alerts:
        raise SystemExit("events were lost or alerts raised, so these times would mean nothing")
    return median(writes) * 1e6, median(effects) * 1e6


def attempt(
    run: str, name: str, key: str, end: str, retry_of: str | None, **call: object
) -> Iterator[Event]:
    who = {"namespace": "effects", "run": run, "branch": name, "source": "host:4711:a1b2c3"}
    yield Event(op="fork", retry_of=retry_of, run_id=token_hex(6), **who)
    digest = token_hex(16)
    for status in ("sent", "done"):
        fields = {"status": status, "irreversible": True, **call} if call else {}
        yield Event(op="write", key=key, digest=digest, **fields, **who)
    yield Event(op=end, **who)


def plain_writes(number: int) -> Iterator[Event]:
    yield from attempt(f"order-{number}", "attempt-1", f"charge/{number}", "commit", None)


def one_call_a_run(number: int) -> Iterator[Event]:
    run, key = f"order-{number}", f"charge/{number}"
    yield from attempt(run, "attempt-1", key, "commit", None, idempotency_key=token_hex(16))


def retries(run: str, number: int) -> Iterator[Event]:
    first, call = f"try-{number}", {"idempotency_key": token_hex(16)}
    yield from attempt(run, first, f"charge/{number}", "abort", None, **call)
    yield from attempt(run, f"retry-{number}", f"charge/{number}", "commit", first, **call)


SHAPES: dict[str, Callable[[int], Iterator[Event]]] = {
    "plain writes": plain_writes,
    "one call in each run": one_call_a_run,
    "each call retried with its key": lambda number: retries(f"order-{number}", number),
    "the same, all in one run": lambda number: retries("batch", number),
    "one deed in every turn of a chat": lambda number: attempt(
        "chat", f"turn-{number}", "mail/report", "commit", None, idempotency_key=None
    ),
}


def in_the_engine(shape: Callable[[int], Iterator[Event]], size: int) -> float:
    """Microseconds of processor time for each event."""
    events = [event for number in range(size) for event in shape(number)]
    start = process_time()
    if alerts := list(judge(events, 0.0)):
        raise SystemExit(f"a healthy history raised {alerts[0].rule}")
    return (process_time() - start) / len(events) * 1e6


def bytes_for_a_deed() -> tuple[float, float]:
    """Once all else has expired: as measured, and as the budget reckons it."""
    engine, size = Engine(), SIZES[0]
    tracemalloc.start()
    for number in range(size):
        for event in one_call_a_run(number):
            engine.feed(event, 0.0)
    engine.tick(2 * engine.timing.branch_timeout)
    gc.collect()
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return used / size, engine.cached / size


def main() -> None:
    settings = replace(load_settings(), events_topic=f"effects-{token_hex(4)}", partitions=2)
    options = {"settings": settings, "digest_key": token_hex(16)}
    watches = {"observe only": {"observe": True, "stream": False}, "guard": {"stream": False}}
    watches |= {"guard, waiting for Kafka": {}} if settings.kafka else {}
    for name, mode in watches.items():
        write, effect = in_the_agent(Watch(**options, **mode), CALLS)
        print(f"{name:36}{effect:8.0f} µs an effect, {effect / write:5.1f} plain writes")
    gc.disable()
    for name, shape in SHAPES.items():
        costs = (f"{in_the_engine(shape, size):6.1f} µs an event at {size:,}" for size in SIZES)
        print(f"{name:36}{', '.join(costs)}")
    print("a remembered deed takes {:.0f} bytes, reckoned as {:.0f}".format(*bytes_for_a_deed()))


if __name__ == "__main__":
    main()
