"""Judging a recorded history, where all events are there to be sorted."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from math import inf, isinf
from operator import attrgetter

from monitor.engine.engine import Engine
from monitor.engine.order.arrange import arrange, arranged
from monitor.engine.order.recording import in_step, may_hide_damage
from monitor.engine.order.screen import is_suspect
from monitor.engine.order.stretch import Past, by_stamp
from monitor.engine.partition.reorder import by_namespace
from monitor.engine.store.encoding import fingerprint
from monitor.model.alert import Alert
from monitor.model.event import Event

_SEQ = attrgetter("seq")
_SOURCE = attrgetter("source")
_UNPLACED = "its processes' clocks disagree, and its values are too few to show by how much"


def in_order(events: Iterable[Event]) -> Iterator[Event]:
    """Namespace by namespace, by `seq`, and each event once.

    An event with no `seq` follows the highest that came before it, as it does in a worker.
    """
    return chain.from_iterable(history for _, history in _histories(events))


def _histories(events: Iterable[Event]) -> Iterator[tuple[str, list[Event]]]:
    for history in by_namespace(events):
        name = history[0].namespace
        seqs = set(map(_SEQ, history))
        if None not in seqs:
            history.sort(key=_SEQ)
        elif len(seqs) > 1:
            history = by_stamp(history)
        may_repeat = len(seqs) < len(history) and seqs != {None}
        yield name, list(_without_repeats(history)) if may_repeat else history


def _without_repeats(history: list[Event]) -> Iterator[Event]:
    seen = set()
    for event in history:
        if event.seq is not None:
            identity = fingerprint(event)
            if identity in seen:
                continue
            seen.add(identity)
        yield event


def _as_it_happened(
    history: list[Event], engine: Engine, now: float
) -> tuple[Iterable[Event], bool]:
    """Also whether damage could hide behind a clock that could not be placed."""
    name, timing = history[0].namespace, engine.timing
    past, sources = Past(engine.find, name), set(map(_SOURCE, history))
    if sources == {None}:
        return history, False  # no clock stamped it
    if len(sources) > 1 and any(e.clock is not None and e.seq is not None for e in history):
        space = engine.admit(name, now)
        space.head.unvouched_until = inf  # a file does not say that it has every process
        if timing.reorder_wait:
            history, timing = in_step(history, past, timing)
            space.timing = timing
    if isinf(timing.clock_skew):
        history = arrange(history, len(history), past, timing).events
        return history, may_hide_damage(history)
    return arranged(history, past, timing) if is_suspect(history, past) else history, False


def judge(
    events: Iterable[Event],
    now: float,
    engine: Engine | None = None,
    watch: Callable[[Iterator[Event]], Iterable[Event]] = iter,
) -> Iterator[Alert]:
    """Time stands still in a file, so whatever waits goes out at its end.

    `watch` wraps the events as they are judged, to show progress.
    """
    engine = engine or Engine()
    feed = engine.feed
    histories = dict(_histories([event for event in events if event.op != "presence"]))
    progress = iter(watch(chain.from_iterable(histories.values())))
    for name, history in histories.items():
        engine.clear()  # so that a file costs the memory of its largest namespace, not of all
        (ordered, is_unplaced), found = _as_it_happened(history, engine, now), list[Alert]()
        for event, _ in zip(ordered, progress, strict=False):
            if alerts := feed(event, now):
                found += alerts
                yield from alerts
        yield from (last := engine.finish(now))
        if is_unplaced and all(alert.event_class == "hazard" for alert in (*found, *last)):
            yield from engine.lose_events(name, _UNPLACED, now, always=True)
    next(progress, None)  # lets it finish
