"""Judging a recorded history, where all events are there to be sorted."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from operator import attrgetter

from monitor.engine.engine import Engine
from monitor.engine.order.arrange import arranged
from monitor.engine.order.past import Judged
from monitor.engine.order.screen import is_suspect
from monitor.engine.order.stretch import by_stamp
from monitor.engine.partition.reorder import by_namespace
from monitor.engine.store.encoding import fingerprint
from monitor.model.alert import Alert
from monitor.model.event import Event

_SEQ = attrgetter("seq")
_NAMESPACE = attrgetter("namespace")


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
        yield name, history if len(seqs) == len(history) else list(_without_repeats(history))


def _without_repeats(history: list[Event]) -> Iterator[Event]:
    seen = set()
    for event in history:
        if event.seq is not None:
            mark = fingerprint(event)
            if mark in seen:
                continue
            seen.add(mark)
        yield event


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
    histories = dict(_histories(event for event in events if event.op != "presence"))
    for name, stamped in groupby(watch(chain.from_iterable(histories.values())), _NAMESPACE):
        past = Judged(engine.find, name)
        suspect = is_suspect(histories[name], past)
        for event in arranged(list(stamped), past, engine.timing) if suspect else stamped:
            if alerts := feed(event, now):
                yield from alerts
        yield from engine.finish(now)
        engine.clear()  # so that a file costs the memory of its largest namespace, not of all
