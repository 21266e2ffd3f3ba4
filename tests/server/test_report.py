import pytest

from monitor.present.html.report import MAX_TIMELINES, render_report
from monitor.present.plan import checklist
from monitor.trace.spread import trace
from tests.engine.histories import EXPECTED, alerts_of, case
from tests.incidents.plans import plans_of
from tests.server.support import case_alerts, numbered


def report(alerts, **counts):
    return render_report(alerts, source="events.jsonl", **{"events": 9, "branches": 2} | counts)


@pytest.mark.parametrize(
    ("case", "counts", "verdict"),
    [
        ("pruned-file", {}, "Damage found: 1 Byzantine rollback"),
        ("events-lost", {}, "Not verified: 1 warning"),
        ("dirty-read-both-commit", {}, "Clean"),
        ("replay-agrees", {}, "Clean"),
        ("replay-agrees", {"bad_lines": 1}, "No verdict"),
        ("replay-agrees", {"events": 0}, "No verdict"),
        ("replay-agrees", {"muted": {"orphaned_effect": 2}}, "Damage muted: 2 Byzantine"),
        ("replay-agrees", {"muted": {"evidence_gap": 1}}, "Not verified: 1 warning"),
        ("replay-agrees", {"muted": {"isolation_breach": 1}}, "Clean"),
    ],
)
def test_the_verdict_claims_no_more_than_was_judged(case, counts, verdict):
    assert f"<title>{verdict}" in report(case_alerts(case), **counts)


def test_a_flood_of_one_rule_hides_no_other():
    flood = [numbered(number) for number in range(MAX_TIMELINES + 10)]
    page = report([*flood, *case_alerts("events-lost")])
    assert page.count("<article") == MAX_TIMELINES
    assert f"{MAX_TIMELINES} of {MAX_TIMELINES + 11} alerts are drawn" in page
    assert f'id="alert-{case_alerts("events-lost")[0].id}"' in page


def test_no_alert_calls_a_retry_safe_when_another_of_its_incident_does_not():
    page = report(
        [numbered(1, incident="i", retry="safe"), numbered(2, incident="i", retry="never")]
    )
    assert page.index("A retry is NOT safe") < page.index("<article")
    assert 'class="retry good"' not in page
    assert 'class="retry good"' not in report([numbered(1, retry="safe")])  # it has no trace
    events = case("child-falls-with-parent")
    assert 'class="retry good"' in report(alerts_of(events), traces=trace(events))


def test_in_one_report_of_all_the_cases_each_has_the_plan_that_it_has_alone():
    """Runs of one name are one run, so each case must name its runs after itself."""

    def plans(names):
        events = [event for name in names for event in case(name)]
        return sorted(checklist(plan) for plan in plans_of(events))

    assert plans(EXPECTED) == sorted(plan for name in EXPECTED for plan in plans([name]))
