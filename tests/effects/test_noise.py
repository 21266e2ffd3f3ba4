"""Histories that keep to no protocol must still be judged the same way by every route."""

import random

import pytest

from monitor.engine.engine import Engine
from tests.effects.histories import calls
from tests.engine.driving import EAGER, Driver
from tests.engine.histories import NOW, alerts_of, proves_itself

NAMES = ("A", "B", "C", "attempt-1", "attempt-2", "attempt-3")
ACTS = {"pays": 4, "sends": 4, "fails": 1, "fork": 6, "abort": 3, "commit": 3, "undo pay": 1}


def noise(rng):
    lines = []
    for act in rng.choices(list(ACTS), list(ACTS.values()), k=rng.randrange(4, 40)):
        extras = {
            "fork": [f"{link}={rng.choice(NAMES)}" for link in ("retry_of", "retry_of", "parent")],
            "undo pay": ["partial"],
        }.get(act, ["k1", "k2"] if act.endswith("s") else [])
        chosen = " ".join(each for each in extras if rng.random() < 0.35)
        lines.append(f"{rng.choice('rrrs')}/{rng.choice(NAMES)} {act} {chosen}")
    return calls(";".join(lines))


@pytest.mark.parametrize("seed", range(3))
def test_the_evidence_of_a_repeat_proves_it(seed):
    rng = random.Random(seed)
    alerts = [alert for _ in range(200) for alert in alerts_of(noise(rng))]
    repeats = [alert for alert in alerts if alert.rule == "repeated_effect"]
    unproven = [alert.evidence for alert in repeats if not proves_itself(alert)]
    assert len(repeats) > 30 and len(unproven) <= len(repeats) / 50, unproven[0]


@pytest.mark.parametrize("seed", range(3))
def test_neither_a_takeover_nor_a_preview_changes_a_verdict(seed):
    rng = random.Random(seed)
    timing = {"retention": 5, "effect_wait": 3, "effect_retention": 25, "ancestor_wait": 3}
    for _ in range(30):
        steady, shaken = Driver(tuning=EAGER, **timing), Driver(tuning=EAGER, **timing)
        for event in noise(rng):
            gap = rng.choice((0, 0, 1, 8))
            steady.send([event], gap)
            shaken.send([event], gap)
            shaken.reload()
        for driver in (steady, shaken):
            driver.wait(100)
        assert shaken.alerts == steady.alerts

        events, plain, asked = noise(rng), Engine(), Engine()
        for event in events:
            asked.preview(rng.sample(events, 3), NOW)
            assert asked.feed(event, NOW) == plain.feed(event, NOW)
        assert asked.finish(NOW) == plain.finish(NOW)
