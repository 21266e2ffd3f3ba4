"""Runs all the variants of an application in one process, and gives each its own alerts."""

import re
from collections import Counter
from typing import NamedTuple

from tests.effects.payments import Payments
from tests.frameworks.tools import HERE, QUIET, frameworks_python
from tests.run.both_ways import both_ways

APPS = HERE / "apps"
POLICY = """
[[effect]]
call = "POST 127.0.0.1:*/v1/charges/*"

[[effect]]
call = "tool book_*"

[[atomic]]
namespace = "*"
key = "*orders/*"
"""


class Result(NamedTuple):
    charges: int  # by the ledger
    damage: str = ""  # the rules, in order
    unverified: str = ""


CLEAN = Result(1)
TWICE_ON_PURPOSE = Result(2)
REPEATED = Result(2, "repeated_effect")
INTERRUPTED = Result(1, "", "interrupted_effect")
UNANSWERED = Result(1, "", "unconfirmed_effect")
REJECTED = Result(1, "irreversible_effect")
LEFT_BEHIND = Result(0, "incomplete_undo")
NOTHING = Result(0)


def by_variant(alerts, charges, names):
    """An alert's keys hold the name of its variant."""
    rules = {name: {"byzantine_rollback": set(), "unverified_rollback": set()} for name in names}
    for alert in alerts:
        if alert["event_class"] != "hazard":
            words = set(re.findall(r"\w+", " ".join(alert["keys"]).replace("book_", "")))
            owners = words & set(names)
            assert len(owners) == 1, alert
            rules[owners.pop()][alert["event_class"]].add(alert["rule"])
    return {
        name: Result(charges[name], *(" ".join(sorted(each)) for each in rules[name].values()))
        for name in names
    }


def run_variants(folder, app, *arguments, python=None, env=None):
    """Returns the watched outcome, and each variant's result."""
    command = [python or frameworks_python(), APPS / f"{app}.py", *arguments]
    with Payments() as bank:

        def take_ledger():
            charges = Counter(bank.charges)
            bank.ledger.clear()
            bank._keys.clear()
            return charges

        env = QUIET | {"BANK": bank.url} | (env or {})
        outcome = both_ways(folder, command, policy=POLICY, env=env, world=take_ledger)
    print(outcome.stdout, outcome.stderr)
    names = re.findall(r"^(\w+):", outcome.stdout, re.MULTILINE)
    return outcome, by_variant(outcome.alerts(), outcome.world, names)
