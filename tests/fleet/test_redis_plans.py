"""What a plan says of a counter, whose later increments keep whatever was wrong with it."""

import pytest

from monitor.trace.spread import trace


def sell(fleet, name, end):
    branch = fleet.branch(name, counters="stock", observe=True)
    branch.db("DECR", "stock")
    if end:
        getattr(branch, end)()
    return branch


def unrepaired(fleet):
    """For each incident, the branches to take out of the value that is to be put back."""
    return [
        {name.branch for key in left for name in key.take_out}
        for result in trace(fleet.events)
        if (left := [key for key in result.keys if not key.repaired])
    ]


@pytest.mark.parametrize("overlaps", [False, True])
def test_later_increments_do_not_repair_a_losers(fleet, plain, overlaps):
    plain.set("stock", 10)
    loser = sell(fleet, "loser", None)
    if overlaps:
        sell(fleet, "beside", "commit")
    loser.abort()
    sell(fleet, "undone", "rollback")
    sell(fleet, "later", "commit")
    assert int(plain.get("stock")) == 10 - 2 - overlaps
    assert unrepaired(fleet) == [{"loser"}]

    loser.outside("INCRBY", "stock", 50)  # a delivery, or was it the repair?
    assert all(key.changed_outside for result in trace(fleet.events) for key in result.keys)
    assert unrepaired(fleet) == [{"loser"}]
    loser.outside("SET", "stock", 59 - overlaps)
    sell(fleet, "last", "commit")
    assert unrepaired(fleet) == []


def test_one_losers_abort_does_not_repair_anothers_increment(fleet, plain):
    plain.set("stock", 10)
    first, second = sell(fleet, "first", None), sell(fleet, "second", None)
    sell(fleet, "beside", "commit")
    first.abort()
    second.abort()
    sell(fleet, "later", "commit")
    assert unrepaired(fleet) == [{"first", "second"}] * 2


def test_giving_it_back_at_once_repairs_it(fleet, plain):
    plain.set("stock", 10)
    loser = sell(fleet, "loser", "abort")
    assert unrepaired(fleet) == [set()]
    loser.outside("INCR", "stock")
    sell(fleet, "later", "commit")
    assert (plain.get("stock"), unrepaired(fleet)) == ("9", [])
