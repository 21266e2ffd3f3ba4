"""Real histories of rows, reported again with one process late or dead from each of its acts."""

from contextlib import ExitStack, closing

import pytest
from msgspec.structs import replace

from tests.engine.histories import damage
from tests.order.network import Link, deliver
from tests.postgres.histories import DRIVERS, TABLES, run_history
from tests.postgres.support import Agent, Client, new_database

SLOWED = 100  # so that a history outlasts the reorder wait


def links_of(events):
    start, links = min(event.seq for event in events), {}
    for event in events:
        link = links.setdefault(event.source, Link(f"p{len(links)}"))
        link.acts.append((SLOWED * (event.seq - start) / 1e6, replace(event, namespace="ns")))
    return list(links.values())


@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 200), marks=pytest.mark.chaos)]
)
def test_missing_events_give_no_page(server, seeds):
    url, plain = new_database(server, TABLES, ("stock", "orders")), new_database(server, TABLES, ())
    with ExitStack() as stack:
        agents = [stack.enter_context(Agent()) for _ in DRIVERS]
        client = stack.enter_context(closing(Client("psycopg", plain)))
        histories = (run_history(agents, url, seed) for seed in seeds)
        healthy = [each for each in histories if each.truth(client, plain) == "healthy"]
    assert len(healthy) > len(seeds) / 4
    for history in healthy:
        links = links_of(history.events)
        for place, link in enumerate(links):
            for at, _ in link.acts:
                for trouble in ({"dies": at}, {"stall": (at, at + 20)}):
                    troubled = [*links[:place], Link(**vars(link) | trouble), *links[place + 1 :]]
                    assert damage(deliver(troubled).alerts) == [], (str(history), place, trouble)
