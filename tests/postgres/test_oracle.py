"""Execution is the oracle: three processes on a real PostgreSQL, through `check` and a worker."""

import json
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from itertools import dropwhile
from random import Random

import pytest

from monitor.codec.jsonl import event_to_json
from monitor.transport.alert_reader import AlertReader
from tests.postgres.histories import DRIVERS, TABLES, run_history
from tests.postgres.support import (
    Agent,
    Client,
    flush,
    new_branch,
    new_database,
    play,
    unwatched,
)
from tests.support.pipeline import settings_from
from tests.support.processes import Worker, run_rollwatch
from tests.support.waiting import PATIENCE

DAMAGE = "byzantine_rollback"
PARTIES = ("culprit", "victim")


class Fleet:
    def __init__(self, agents):
        self.agents, self.events, self.checked, self.live = agents, [], [], []


@contextmanager
def fleet_of_three(env, shop, tmp_path):
    """Afterwards it has the alerts that `check` gave for its events, and those of the worker."""
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(env))
        reader = stack.enter_context(AlertReader(settings_from(env), from_start=True))
        fleet = Fleet([stack.enter_context(Agent(**env)) for _ in DRIVERS])
        worker.wait_until_ready()
        yield fleet
        assert all(agent(flush).result for agent in fleet.agents)
        (record := tmp_path / "events.jsonl").write_text(
            "\n".join(map(event_to_json, fleet.events))
        )
        done = run_rollwatch("check", record, "--format", "json")
        assert done.returncode != 2, done.stderr
        fleet.checked = [json.loads(line) for line in done.stdout.splitlines()]
        # It gives the worker something to say after all the rest, in the only partition.
        fleet.agents[0](play, "psycopg", shop, "last: DELETE FROM stock\nlast: abort!")
        alerts = []
        worker.wait_until(
            lambda: alerts.extend(reader.poll()) or any(a.culprit == "last" for a in alerts),
            "the last alert",
        )
        fields = ("namespace", "event_class", "rule", "culprit", "victim")
        fleet.live = [
            {name: getattr(alert, name) for name in fields}
            for alert in alerts
            if alert.culprit != "last"
        ]


@pytest.fixture
def env(pipeline_env):
    return pipeline_env | {"ROLLWATCH_PARTITIONS": "1", "ROLLWATCH_REORDER_WAIT": "1"}


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 330), marks=pytest.mark.chaos)]
)
def test_histories_run_again_without_their_losers(server, shop, env, tmp_path, seeds):
    template = new_database(server, TABLES, ("stock", "orders"))
    plain, truths = new_database(server, TABLES, ()), {}
    with fleet_of_three(env, shop, tmp_path) as fleet, closing(Client("psycopg", plain)) as client:
        name = template.rpartition("/")[2]
        for seed in seeds:
            unwatched(template, f"CREATE DATABASE {name}_{seed} TEMPLATE {name}")
            history = run_history(fleet.agents, f"{template}_{seed}", seed)
            fleet.events += history.events
            truths[f"{name}_{seed}"] = history.truth(client, plain), history
            if seed - 2 in seeds:
                unwatched(template, f"DROP DATABASE {name}_{seed - 2} WITH (FORCE)")
    for alerts in (fleet.checked, fleet.live):
        tally = Counter()
        for database, (truth, history) in truths.items():
            own = [each for each in alerts if each["namespace"].split("/")[1] == database]
            kinds = {each["event_class"] for each in own} - {"hazard"}
            verdict = "damage" if DAMAGE in kinds else "unverified" if kinds else "clean"
            assert (truth, verdict) not in [("damaged", "clean"), ("healthy", "damage")], str(
                history
            )
            tally[truth, verdict] += 1
        print(sorted(tally.items()))
        assert min(tally["damaged", "damage"], tally["healthy", "clean"]) > len(seeds) / 6


COUNTERS = """
CREATE TABLE stock (sku text PRIMARY KEY, qty integer, updated_at text[] DEFAULT '{}');
INSERT INTO stock VALUES ('a', 10), ('b', 10), ('c', 10);
"""


def race(driver, url, number, branches):
    """The ignored column lists who has an amount in the row, so each read knows whose it saw.

    Returns, for each reader, those names from the first loser's on.
    """
    random, client, seen = Random(number), Client(driver, url), {}
    change = "UPDATE stock SET qty = qty + %s, updated_at = {}(updated_at, %s) WHERE sku = %s"
    for index in range(branches):
        fate, sku, amount = random.choice("LWR"), random.choice("abc"), random.choice([-1, 1])
        name = f"{fate}{number}-{index}{'+' if amount > 0 else '-'}"
        with new_branch(name) as branch:
            if fate == "R":
                [(_, _, seen[name])] = client("SELECT * FROM stock WHERE sku = %s", sku)
            else:
                in_transaction = random.random() < 0.5
                client("BEGIN" if in_transaction else "SELECT 1")
                client(change.format("array_append"), amount, name, sku)
                client("COMMIT" if in_transaction else "SELECT 1")
            if fate == "L":
                client("SELECT pg_sleep(0.001)")
                client(change.format("array_remove"), -amount, name, sku)
        branch.abort() if fate == "L" else branch.commit()
    client.close()
    return {
        reader: list(dropwhile(lambda name: name[0] != "L", names))
        for reader, names in seen.items()
    }


@pytest.mark.parametrize("branches", [300, pytest.param(4000, marks=pytest.mark.chaos)])
def test_races_on_counters_whose_values_repeat(server, shop, env, tmp_path, branches):
    url, saw = new_database(server, COUNTERS, ("stock",)), {}
    with fleet_of_three(env, shop, tmp_path) as fleet:
        for agent, driver in zip(fleet.agents, DRIVERS, strict=True):
            agent(race, driver, url, 9, 0)  # so that they start together
        races = [
            agent.start(race, DRIVERS[number], url, number, branches)
            for number, agent in enumerate(fleet.agents)
        ]
        for seen in (each.result(10 * PATIENCE) for each in races):
            saw |= seen.result
            fleet.events += seen.events
    misled = [
        names for names in saw.values() if sum(int(e[-1] + "1") for e in names if e[0] == "L")
    ]
    for alerts in (fleet.checked, fleet.live):
        print(len(saw), len(misled), Counter(each["rule"] for each in alerts))
        pages = [each for each in alerts if each["event_class"] == DAMAGE]
        assert [each for each in pages if each["culprit"] not in saw.get(each["victim"], ())] == []
        # An alert names a loser that the read saw, or a winner that had passed its amount on.
        named = {e[who] for e in alerts if e["event_class"] != "hazard" for who in PARTIES}
        assert [names for names in misled if named.isdisjoint(names)] == []
        assert {each["rule"] for each in pages} == {"contaminated_read"}
        assert not any(each["rule"] in ("evidence_gap", "unreported_write") for each in alerts)
