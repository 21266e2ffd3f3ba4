"""What was declared can page, and what was only discovered can at most warn."""

import pytest
from msgspec.structs import replace

from monitor.engine.engine import Engine
from monitor.model.policy import Policy, Scope
from tests.engine.driving import Driver
from tests.engine.histories import EXPECTED, alerts_of, case, damage, history

ATOMIC = Policy(atomic=(Scope(key="orders/*"),))
LEFT = "A fork; A write orders/7 new before=''; A abort"
READ_LATER = LEFT + "; s/B read orders/7 new; s/B commit"
READ_MEANWHILE = (
    "A fork; A write orders/7 new before=''; {0} read orders/7 new; A abort; {0} commit"
)
PAID = "A fork; A write charge/7 ten irreversible; A abort"


def discovered(events, ops=("fork", "write", "commit", "abort")):
    return [replace(each, discovered=each.op in ops) for each in events]


def rules(events, policy=None):
    """The worker's partition must agree with `check`."""
    found = sorted({alert.rule for alert in alerts_of(events, Engine(policy=policy))})
    driver = Driver(policy)
    driver.judge(events)
    driver.reload()
    driver.wait(2 * driver.timing.branch_timeout)
    assert sorted({alert.rule for alert in driver.alerts}) == found
    return found


@pytest.mark.parametrize(
    ("text", "undeclared", "declared"),
    [
        (LEFT, [], ["incomplete_undo"]),
        (READ_LATER, [], ["incomplete_undo", "residue_read"]),
        (READ_MEANWHILE.format("s/B"), [], ["contaminated_read", "incomplete_undo"]),
        (READ_MEANWHILE.format("B"), ["undeclared_read"], ["contaminated_read", "incomplete_undo"]),
        ("A fork; A abort; A write orders/7 new", [], ["zombie_write"]),
    ],
)
def test_any_one_declaration_makes_it_damage(text, undeclared, declared):
    events = history(text)
    assert rules(discovered(events)) == ["undeclared_leftover", *undeclared]
    assert rules(discovered(events), ATOMIC) == declared
    assert rules(discovered(events, ("fork", "commit", "abort"))) == declared  # an adapter
    assert rules(discovered(events, ("fork", "write", "commit"))) == declared  # an abort()


def test_one_loser_pages_for_its_atomic_keys_alone():
    events = history("A fork; A write log line; A write orders/7 new; A abort")
    alerts = alerts_of(discovered(events), Engine(policy=ATOMIC))
    assert sorted((each.rule, each.keys) for each in alerts) == [
        ("incomplete_undo", ["orders/7"]),
        ("undeclared_leftover", ["log"]),
    ]


def test_an_effect_pages_only_if_its_attempt_was_rejected():
    assert rules(discovered(history(PAID), ("fork", "abort"))) == ["interrupted_effect"]
    assert rules(discovered(history(PAID), ("fork",))) == ["irreversible_effect"]


def test_a_killed_request_warns_only_of_declared_keys():
    events = discovered(history("A fork; A write orders/7 new"))
    assert rules(events) == ["undeclared_leftover"]
    assert rules(events, ATOMIC) == ["abandoned_branch"]


@pytest.mark.parametrize("name", EXPECTED)
def test_no_history_of_plain_reads_and_writes_pages_when_all_is_discovered(name):
    """Integrations report nothing else: an undo or a restore is the application's own word."""
    plain = ("fork", "read", "write", "commit", "abort")
    events = [each for each in case(name) if each.op in plain and not each.irreversible]
    events = [replace(each, count=None, generation=None) for each in events]
    assert damage(alerts_of(discovered(events))) == []
