"""Events to send, and what `check` says of them."""

import json
import random
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from monitor.codec.jsonl import event_to_json, parse_event
from monitor.engine.engine import Engine
from monitor.model.event import Event
from monitor.model.timing import Timing
from tests.support.processes import run_rollwatch

CASES = Path(__file__).parents[1] / "cases"


@cache
def cases(with_sources=False):
    """Where an event has a `source`, order rests on clocks, and the verdict on the pace."""
    paths = sorted(CASES.glob("*.jsonl"))
    found = {path.stem: list(map(parse_event, path.read_text().splitlines())) for path in paths}
    return {n: each for n, each in found.items() if with_sources or not any(e.source for e in each)}


def all_cases(with_sources=False):
    return [event for events in cases(with_sources).values() for event in events]


def case(name, namespace=None):
    return [replace(event, namespace=namespace or name) for event in cases()[name]]


def as_lines(events):
    return "".join(event_to_json(event) + "\n" for event in events)


def check(events, hazards=False, env=None):
    """The alerts of `rollwatch check`, as dicts."""
    result = run_rollwatch("check", "--format", "json", "-", env=env, input=as_lines(events))
    assert result.returncode in (0, 1, 3), result.stderr
    alerts = [json.loads(line) for line in result.stdout.splitlines()]
    return [alert for alert in alerts if hazards or alert["event_class"] != "hazard"]


def check_ids(events, hazards=False, env=None):
    return sorted(alert["id"] for alert in check(events, hazards, env))


def _needs_no_timeout(events):
    """Nothing waits at its end, and a pause that outlasts `effect_wait` changes no alert."""

    def alert_ids(pause):
        engine = Engine(Timing(effect_wait=0.05))
        ids = [each.id for at, e in enumerate(events) for each in engine.feed(e, at * pause)]
        return None if engine.finish(len(events) * pause) else sorted(ids)

    return alert_ids(0.0) is not None and alert_ids(0.0) == alert_ids(0.1)


def interleaved(histories, rng):
    """One stream, in which each history keeps its order."""
    turns = [index for index, history in enumerate(histories) for _ in history]
    rng.shuffle(turns)
    remaining = [iter(history) for history in histories]
    return [next(remaining[index]) for index in turns]


def fleet(seed, copies=3):
    """Copies of the cases, mixed. No verdict rests on a timeout, so any pace gives the same."""
    names = [name for name, events in cases().items() if _needs_no_timeout(events)]
    histories = [case(name, f"{name}/{seed}/{n}") for name in names for n in range(copies)]
    return interleaved(histories, random.Random(seed))


def pieces(events, number):
    size = -(-len(events) // number)
    return [events[start : start + size] for start in range(0, len(events), size)]


def clean_rollback(namespace, run="run"):
    """A lone branch that takes back both its writes and counts its events; then others read."""
    steps = [
        {"op": "fork"},
        {"op": "write", "key": "a", "digest": "a1", "before": "a0"},
        {"op": "write", "key": "b", "digest": "b1", "before": "b0"},
        {"op": "undo", "key": "b", "digest": "b0"},
        {"op": "undo", "key": "a", "digest": "a0"},
        {"op": "abort", "count": 5},
    ]
    own = [
        Event(namespace, run=run, branch="lone", seq=seq, **step) for seq, step in enumerate(steps)
    ]
    return [
        *own,
        Event(namespace, "read", seq=6, key="a"),
        Event(namespace, "read", seq=7, key="b"),
    ]


def without_counts(events):
    """So that nothing but the pipeline can tell that an event is missing."""
    return [replace(event, count=None) for event in events]
