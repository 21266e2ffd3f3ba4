import html
import re

import pytest
from msgspec.structs import replace

from monitor.codec.jsonl import parse_event
from monitor.engine.history import judge
from monitor.engine.verdicts.catalog import RULES
from monitor.present.html.page import Status
from monitor.server.console import incident, listing
from monitor.server.console.feed import assess
from monitor.transport.roster import NamespaceEntry, Roster, SourceEntry
from monitor.transport.status import PipelineStatus
from tests.server.support import NOW, case_alerts, case_names, client, console, numbered
from tests.support.processes import run_rollwatch


@pytest.fixture
def http(store):
    with console(store) as url, client(url) as http:
        yield http


def linked(reply):
    return re.findall(r'href="/incidents/(\w+)"', reply.text)


def judged(reply):
    events = [parse_event(line) for line in reply.text.splitlines()]
    return {(alert.rule, alert.culprit, alert.victim) for alert in judge(events, NOW)}


def test_pages_of_incidents_keep_their_filter(store, http):
    for number in range(2 * listing.PAGE_SIZE + 4):
        store.add(numbered(number, namespace="odd" if number % 2 else "even"))
    first = http.get("/", params={"q": " odd "})
    older = re.search(r'href="(\?[^"]+)">Older', first.text)[1].replace("&amp;", "&")
    second = http.get("/" + older)
    assert linked(first)[0] == f"i{2 * listing.PAGE_SIZE + 3}"
    assert len(linked(first)) == listing.PAGE_SIZE
    assert linked(second) == ["i3", "i1"]
    assert "Older" not in second.text


def test_the_worst_advice_and_the_root_cause_come_first_whatever_the_filter(store, http):
    harmed = {"rule": "residue_read", "action": "reexecute", "retry": "after_repair"}
    store.add(numbered(1, incident="i", **harmed))
    store.add(numbered(2, incident="i", rule="undo_order", action="repair", retry="after_repair"))
    store.add(numbered(3, incident="i", rule="irreversible_effect", retry="never"))
    root, read = (html.escape(RULES[rule].title, False) for rule in ("undo_order", "residue_read"))
    row = http.get("/?rule=residue_read").text.partition('id="rows"')[2]
    assert row.index("Retry: not safe") < row.index(f"Root cause: {root}") < row.index(read)
    for query in ("", "?alert=a1"):
        page = http.get(f"/incidents/i{query}").text.partition("<main>")[2]
        assert page.index("A retry is NOT safe.") < page.index(root) < page.index("<article")
        assert "Only after the repair" not in page
    assert re.findall('id="alert-(..)"', http.get("/incidents/i").text) == ["a2", "a3", "a1"]


@pytest.mark.parametrize("page", ["0", "-1", "x", "9" * 30, "999999999", "²"])
def test_any_page_number_is_answered(store, http, page):
    store.add(numbered(1))
    assert http.get("/", params={"page": page}).status_code == 200
    assert "<article" in http.get("/incidents/i1", params={"page": page}).text


def test_every_victim_is_on_some_page(store, http):
    everyone = [str(number) for number in range(incident.VICTIMS_PAGE_SIZE + 4)]
    for number in everyone:
        store.add(numbered(int(number), incident="i", victim=f"v{number}"))
    victims = "".join(http.get(f"/incidents/i?victims={page}").text for page in (1, 2))
    assert re.findall(r'alert=a(\d+)"><bdi class="name">v\1<', victims) == everyone


def test_every_alert_is_on_some_page(store, http):
    for number in range(12):
        store.add(numbered(number, incident="i", victim=f"v{number}"))
    alerts = "".join(http.get(f"/incidents/i?alert=a11&page={page}").text for page in (1, 2))
    assert re.findall(r'id="alert-a(\d+)"', alerts) == ["11", *map(str, range(11))]


def test_an_outsider_counts_as_a_victim(store, http):
    (alert,) = case_alerts("read-between-commit-and-rollback")
    store.add(alert)
    assert ">An outsider</a>" in http.get(f"/incidents/{alert.incident}").text


@pytest.mark.parametrize(
    "path",
    [
        "/incidents/x",
        "/incidents/x/evidence.jsonl",
        "/incidents/x/checklist.txt",
        "/incidents/x/resolve",
        "/alerts/x/evidence.jsonl",
        "/rules/x",
    ],
)
def test_what_is_unknown_is_not_found(http, path):
    assert http.get(path).status_code == 404


def test_downloads_prove_the_damage_again(store, http):
    for case in case_names():
        damage = [each for each in case_alerts(case) if each.event_class == "byzantine_rollback"]
        for alert in damage:
            store.add(replace(alert, incident=case))
            proved = judged(http.get(f"/alerts/{alert.id}/evidence.jsonl"))
            assert (alert.rule, alert.culprit, alert.victim) in proved
            # A branch that had not ended when the alert went out has no end in the excerpt either.
            assert {rule for rule, _, _ in proved} <= {
                *(a.rule for a in case_alerts(case)),
                "abandoned_branch",
            }
        if damage:
            proved = judged(http.get(f"/incidents/{case}/evidence.jsonl"))
            assert {(each.rule, each.culprit, each.victim) for each in damage} <= proved


def test_no_download_of_an_unverified_alert_checks_as_clean(store, http):
    alerts = [alert for case in case_names() for alert in case_alerts(case)]
    unverified = [alert for alert in alerts if alert.event_class == "unverified_rollback"]
    unverified.append(numbered(1, event_class="unverified_rollback", evidence=[]))
    for alert in unverified:
        store.add(alert)
        reply = http.get(f"/alerts/{alert.id}/evidence.jsonl")
        rules = {rule for rule, _, _ in judged(reply)}
        assert ("evidence_gap" if "CAUTION" in reply.text else alert.rule) in rules


def test_check_accepts_an_incidents_download_with_the_longest_namespace(store, http):
    namespace = "é" * 512
    for alert in case_alerts("rechunked-cache-key"):
        store.add(replace(alert, incident="i", namespace=namespace))
    reply = http.get("/incidents/i/evidence.jsonl")
    checked = run_rollwatch("check", "-", "--format", "json", input=reply.text)
    assert reply.headers["Content-Disposition"] == 'attachment; filename="incident-i.jsonl"'
    assert checked.returncode == 1, checked.stderr
    assert checked.stdout.count('"rule":"residue_read"') == 5


def test_every_rule_has_a_runbook_with_no_markdown_left(http):
    for rule in RULES:
        body = http.get(f"/rules/{rule}").text.partition("<main>")[2].partition("</main>")[0]
        assert "<strong>" in body, rule
        assert not re.search(r"\*\*|`|#|\]\(", body), rule


def test_no_incidents_is_no_all_clear_from_a_monitor_that_is_down(store):
    with console(store, health=lambda: Status("bad", "Down", "")) as url, client(url) as http:
        assert "no all-clear" in http.get("/").text


WELL = PipelineStatus(2, 2, [])


def roster(status):
    source = SourceEntry("<b>agent", status, NOW, NOW, {"team": "<b>"})
    return Roster([NamespaceEntry("<b>prices", NOW, [source], ["writes but no reads: <b>"])])


@pytest.mark.parametrize(
    ("facts", "level", "words"),
    [
        ({}, "good", "2 of 2 partitions, with 1 source reporting"),
        ({"feed_problem": "cannot reach Kafka"}, "bad", "Cannot reach Kafka."),
        ({"caught_up": False}, "warn", "still reading"),
        ({"unreadable": 3}, "warn", "3 records"),
        ({"workers": None}, "warn", "not said"),
        ({"workers": PipelineStatus(2, 1, ["partition 1: behind"])}, "bad", "Partition 1"),
        ({"roster": Roster([])}, "warn", "No agent is reporting"),
        ({"roster": roster("vanished")}, "warn", "No agent is reporting"),
        ({"roster": Roster([], problem="it is forbidden")}, "warn", "It is forbidden."),
        ({"following_problem": "cannot write to it"}, "warn", "Cannot write to it."),
        ({"states_problem": "it is gone"}, "warn", "It is gone."),
    ],
)
def test_health_is_good_only_when_everything_is(facts, level, words):
    status = assess(**{"workers": WELL, "roster": roster("alive")} | facts)
    assert status.level == level
    assert words in status.detail


def test_who_is_reporting_is_shown_as_text(store):
    with console(store, roster=roster("vanished")) as url, client(url) as http:
        page = http.get("/sources?q=PRICES").text
        assert "agent" not in http.get("/sources?q=other").text.partition("<main>")[2]
    assert "<b>" not in page
    for words in ("0 sources reporting", "&lt;b&gt;agent", "Vanished", "Writes but no reads"):
        assert words in page
