"""Runs the shop's jobs one after another, watched by the SDK in observe-only mode."""

from collections.abc import Iterator
from itertools import count, cycle
from secrets import token_hex
from typing import NamedTuple

from monitor import Watch
from monitor.demo.shop import Shop
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.settings import Settings

RUNS_IN_A_ROUND = 48
_JOBS = (Shop.edit_code, Shop.quote, Shop.index, Shop.answer, Shop.reply, Shop.charge)
_FAULTY_RUNS = frozenset({6, 14, 19, 27, 41})


class Outcome(NamedTuple):
    run: str
    events: list[Event]
    alerts: list[Alert]
    harm: str | None  # as the job itself found it


def run_fleet(forever: bool = False) -> Iterator[Outcome]:
    """Each round has a new shop, under names that no other round or demo has."""
    demo = token_hex(3)
    for number in count(1) if forever else (1,):
        yield from _round(demo if number == 1 else f"{demo}.{number}")


def fleet_events() -> Iterator[Event]:
    for outcome in run_fleet():
        yield from outcome.events


def _round(tag: str) -> Iterator[Outcome]:
    events: list[Event] = []
    alerts: list[Alert] = []
    watch = Watch(
        observe=True,
        settings=Settings(),
        digest_key=token_hex(16),
        labels={"demo": "true"},
        on_event=events.append,
        on_alert=alerts.append,
    )
    shop = Shop(watch, tag)
    for number, job in zip(range(1, RUNS_IN_A_ROUND + 1), cycle(_JOBS)):
        with watch.run(f"task{number}-{tag}") as run:
            harm = job(shop, run, number in _FAULTY_RUNS)
        watch.close()  # the job is over, so no verdict need wait for a compensation
        yield Outcome(run.name, events.copy(), alerts.copy(), harm)
        events.clear()
        alerts.clear()
