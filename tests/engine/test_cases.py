import pytest

from monitor.engine.rules.gaps import EVIDENCE_GAP
from monitor.engine.rules.spread import SPREAD_RULES
from monitor.engine.verdicts.catalog import RULES
from tests.engine.histories import EXPECTED, alerts_of, case, proves_itself


@pytest.mark.parametrize("name", EXPECTED)
def test_case_gives_exactly_its_alerts(name):
    found = [
        {"rule": a.rule, "culprit": a.culprit, "victim": a.victim, "action": a.action}
        for a in alerts_of(case(name))
    ]
    assert sorted(found, key=str) == sorted(EXPECTED[name]["alerts"], key=str)


@pytest.mark.parametrize("name", [name for name in EXPECTED if EXPECTED[name]["alerts"]])
def test_evidence_raises_the_rule_again_and_points_at_cause_and_effect(name):
    for alert in alerts_of(case(name)):
        assert proves_itself(alert) or RULES[alert.rule] is EVIDENCE_GAP  # it lacks the count
        assert alert.cause is not None
        assert (alert.effect not in (None, alert.cause)) == bool(RULES[alert.rule].captions.effect)


def test_cases_cover_every_rule():
    covered = {alert["rule"] for each in EXPECTED.values() for alert in each["alerts"]}
    assert covered == RULES.keys() - SPREAD_RULES  # tests/incidents has those
