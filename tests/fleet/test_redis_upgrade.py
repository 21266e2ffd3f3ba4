"""The bookkeeping that commit 0e2d02c left in Redis, with four branches open, still serves."""

import json
from pathlib import Path

import pytest
from msgspec import convert

from monitor import RollbackContaminationError
from monitor.model.event import Event
from tests.fleet.stores import bookkeeping, contents
from tests.support.waiting import wait_for

SAMPLE = json.loads((Path(__file__).parent / "golden/redis-1.json").read_text())
NOON = 4102444800000


@pytest.fixture
def adopted(watch, plain):
    for key, (dump, expiry) in SAMPLE["keys"].items():
        plain.restore(key, max(expiry, 0), bytes.fromhex(dump), absttl=True)
    watch.events += convert(SAMPLE["events"], list[Event])
    db = watch.redis("db", plain)
    wait_for(lambda: db.roll_back_abandoned() or not plain.exists("draft"), "the dead one's end")
    return [watch.adopt(SAMPLE["tokens"][name]) for name in ("loser", "winner", "reader")]


def test_its_loser_is_rolled_back_and_its_reader_refused(watch, plain, adopted):
    loser, winner, reader = adopted
    watch.redis("db", plain).rpush("jobs", "same")
    loser.rollback()
    winner.commit()
    with pytest.raises(RollbackContaminationError, match="loser"):
        reader.commit()
    reader.rollback()
    assert contents(plain) == {
        "stock": "4",
        "session": "old",
        "cart": {"lamp": "1"},
        "jobs": ["same"] * 3,
        "log": [{"by": "winner"}],
    }
    assert plain.pexpiretime("session") == plain.pexpiretime("cart") == NOON
    assert (bookkeeping(plain), watch.verdicts()) == (set(), [])


def test_its_branches_commit(watch, plain, adopted):
    loser, winner, reader = adopted
    before = contents(plain)
    for branch in (winner, loser, reader):
        branch.commit()
    assert (contents(plain), bookkeeping(plain), watch.verdicts()) == (before, set(), [])
