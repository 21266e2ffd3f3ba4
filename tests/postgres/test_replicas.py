"""Reads from a real streaming replica, whose replay the test holds back."""

import time

import pytest

from tests.postgres.support import ROWS, Client, new_branch, new_database, unwatched, winner
from tests.sdk.postgres import postgres
from tests.support.waiting import wait_for

SELL = "UPDATE stock SET qty = qty - 1 WHERE sku = 'a'"
ADD_BACK = "UPDATE stock SET qty = qty + 1 WHERE sku = 'a'"
LOOK, SUM = "SELECT qty FROM stock WHERE sku = 'a'", "SELECT sum(qty) FROM stock"


@pytest.fixture(scope="module")
def urls():
    with postgres() as primary:
        url = new_database(primary)
        with postgres(primary=primary) as replica:
            yield url, url.replace(primary, replica)


def catch_up(primary, replica):
    unwatched(replica, "SELECT pg_wal_replay_resume()")
    [(end,)] = unwatched(primary, "SELECT pg_current_wal_lsn()")
    has_replayed = f"SELECT pg_last_wal_replay_lsn() >= '{end}'"
    wait_for(lambda: unwatched(replica, has_replayed) == [("t",)], "the replica")


def hold_back(primary, replica):
    catch_up(primary, replica)
    unwatched(replica, "SELECT pg_wal_replay_pause()")
    state = "SELECT pg_get_wal_replay_pause_state()"
    wait_for(lambda: unwatched(replica, state) == [("paused",)], "the pause")


def read_after_a_loss(driver, primary, replica, query, lags):
    """L sells one and adds it back. A replica that lags has only the sale."""
    unwatched(primary, ROWS)
    catch_up(primary, replica)
    writer, reader = Client(driver, primary), Client(driver, replica)
    with new_branch("L") as loser:
        writer(SELL)
        if lags:
            hold_back(primary, replica)
        writer(ADD_BACK)
    loser.abort()
    if not lags:
        catch_up(primary, replica)
    time.sleep(1.1)  # for the replica to be asked again how far it has come
    with winner("W"):
        [(result,)] = reader(query)
    writer.close(), reader.close()
    return result


@pytest.mark.parametrize(
    ("driver", "query", "lags", "result", "rules"),
    [
        ("psycopg", LOOK, True, 9, ["contaminated_read"]),
        ("asyncpg", SUM, True, 29, ["unproven_read"]),
        ("psycopg", SUM, False, 30, []),
    ],
)
def test_a_replica_may_still_show_a_losers_row(agent, urls, driver, query, lags, result, rules):
    seen = agent(read_after_a_loss, driver, *urls, query, lags)
    assert len({each.namespace for each in seen.events}) == 1
    assert (seen.result, seen.rules()) == (result, rules)


def read_an_older_equal_value(primary, replica):
    unwatched(primary, ROWS)
    writer = Client("psycopg", primary)
    with winner("first"):
        writer(SELL)
    hold_back(primary, replica)
    with winner("second"):
        writer(ADD_BACK)
    time.sleep(0.2)  # more than `clock_skew`
    reader = Client("psycopg", replica)
    with new_branch("L") as loser:
        writer(SELL)
        with winner("W"):
            [(result,)] = reader(LOOK)
        writer(ADD_BACK)
    loser.abort()
    writer.close(), reader.close()
    return result


def test_an_older_value_that_equals_a_losers_never_pages(agent, urls):
    seen = agent(read_an_older_equal_value, *urls)
    assert (seen.result, seen.verdict()) == (9, "unverified")
