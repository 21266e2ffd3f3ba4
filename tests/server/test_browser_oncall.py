"""What on-call meets when several people, many incidents or a phone are involved."""

import re
from threading import Event

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from monitor.incidents.log import IncidentLog
from monitor.server.console.tracing import RecordedEvents
from tests.engine.histories import case, history
from tests.incidents.plans import CHARGE, DIRTY, INVOICE
from tests.relay.alerts import make_change
from tests.server.browser import PHONE
from tests.server.support import console, numbered, recorded
from tests.support.waiting import PATIENCE


def submit(page, button):
    page.get_by_label("Your name").fill("on-call")
    page.get_by_role("button", name=button).click()


def test_nothing_says_safe_before_the_trace_and_then_everything_says_never(page, store):
    may_trace = Event()

    class Slow(RecordedEvents):
        def tracer(self, max_total):
            return lambda *asked: may_trace.wait(PATIENCE) and self._update(*asked)

    _, incident = recorded(store, events := [*INVOICE, *CHARGE])
    (source := Slow()).events.extend(events)
    paths = ("/", f"/incidents/{incident}", f"/incidents/{incident}/resolve", "/matching/resolve")
    with console(store, source=source) as url:
        for words in ("ot known to be safe", "ot safe"):
            for path in paths:
                page.goto(url + path)
                expect(page.locator(".retry").first).to_contain_text(words)
                expect(page.locator(".retry.good")).to_have_count(0)
            may_trace.set()
        page.goto(url + paths[1])
        expect(page.locator(".checklist h3")).to_have_text(
            ["1. Compensate", "2. Repair", "3. Only then, run again"]
        )
        expect(page.locator(".advice")).to_contain_text("Root cause: A survivor read")
        expect(page.locator("main")).not_to_contain_text(re.compile("un the (victim|reader) again"))


def test_an_erased_write_is_discarded_not_run_again_and_then_opens_with_repaired(page, store):
    source, incident = recorded(store, case("pruned-file"))
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        expect(page.locator(".checklist h3")).to_have_text(
            ["1. Repair", "2. Discard; do not retry"]
        )
        source.events.extend(history("- write plan.md edited", "pruned-file", 50))
        expect(page.locator(".advice")).to_have_text("Repaired: nothing is left to do.")
        page.goto(url)
        expect(page.locator(".incident .retry")).to_have_text("Repaired")


def test_a_form_that_a_colleague_overtook_says_so_and_changes_nothing(page, store):
    store.add(alert := numbered(1))
    with console(store, log=(log := IncidentLog())) as url:
        page.goto(f"{url}/incidents/i1/ack")
        log.record(resolved := make_change("resolved", alert, by="A colleague"))
        submit(page, "Acknowledge")
        expect(page.locator("main")).to_contain_text("has changed since you opened this form")
        expect(page.locator("main")).to_contain_text("A colleague resolved it")
        assert log.changes("i1") == [resolved]


def test_two_clicks_make_one_entry(page, store):
    store.add(numbered(1))
    with console(store) as url:
        page.goto(f"{url}/incidents/i1/ack")
        page.get_by_label("Your name").fill("on-call")
        send = """async () => (await Promise.all([1, 2].map(() => fetch("", {
          method: "POST", body: new URLSearchParams(new FormData(document.forms[0])),
        })))).map((reply) => reply.status)"""
        assert page.evaluate(send) == [200, 200]
        page.get_by_role("button", name="Acknowledge").click()
        expect(page.locator("#history li")).to_have_count(1)


def test_long_paths_that_differ_in_the_middle_are_told_apart_on_a_phone(page, store):
    paths = [
        f"{'services/billing/' * 4}{zone}/{'invoices/2027/' * 4}a.json" for zone in ("eu", "us")
    ]
    writes = ";".join(f"L write {path} bad before=ok" for path in paths)
    source, incident = recorded(store, history(f"{writes}; L abort"))
    page.set_viewport_size(PHONE)
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}/resolve")
        expect(page.locator(".choice")).to_contain_text(paths)
        expect(page.locator(".checklist li")).to_contain_text(paths)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.get_by_role("checkbox", name="/us/").check()
        submit(page, "Resolve")
        expect(page.locator(".checklist .done")).to_contain_text([paths[1]])


def test_the_count_is_true_after_a_resolve_back_and_a_reload(page, store):
    for number in range(4):
        store.add(numbered(number))
    with console(store) as url:
        page.goto(url)
        page.locator("#open-i2").click()
        page.get_by_role("link", name="Resolve").click()
        submit(page, "Resolve")
        expect(page.locator("#heading .state")).to_have_text("Resolved")
        for _ in range(3):
            page.go_back()
        page.reload()
        expect(page.locator("#row-i2 .state")).to_have_text("Resolved")
        expect(page.locator("#count")).to_have_text("3 unresolved incidents · 1 resolved")


def test_search_finds_a_summarys_key_a_rule_a_quoted_word_and_exactly_one_run(page, store):
    for number in range(2000):
        store.add(numbered(number, culprit_run=f"job-{number}"))
    summary = 'It filed the undo under "faq-1/1", so the write outlived its rollback.'
    store.add(numbered(2000, rule="journal_key_drift", summary=summary, keys=["faq-1/2"]))
    drift = ("faq-1/1", '"faq-1/2"', "“faq-1/2”", "journal_key_drift", '"wrong key"', "outlived")
    with console(store) as url:
        page.goto(url)
        for text in drift:
            for typed, row in ((text, "row-i2000"), ("job-1", "row-i1")):
                page.get_by_label("Search").fill(typed)
                expect(page.locator(".incident").first).to_have_id(row)
                expect(page.locator("#count")).to_have_text("1 unresolved incident matches")


def test_an_empty_console_gives_the_next_step(page, store):
    with console(store, kafka="127.0.0.1:8471") as url:
        page.goto(url)
        expect(page.locator("main")).to_contain_text(
            "ROLLWATCH_KAFKA=127.0.0.1:8471 rollwatch demo"
        )
        store.add(numbered(1))
        expect(page.locator("#next-steps")).to_have_count(0)


def test_a_refused_note_comes_back_and_is_saved_as_typed(page, store):
    note, name = "\nstep\t1 👩\u200d💻 & <b>\n\nAuf\u200clage", "👩\u200d💻 on-call"
    store.add(numbered(1))
    with console(store, log=(log := IncidentLog())) as url:
        page.goto(f"{url}/incidents/i1/resolve")
        page.get_by_label("Your name").fill(name)
        page.get_by_label("Note").fill(note)
        log.record(make_change("acknowledged", numbered(1)))
        page.get_by_role("button", name="Resolve").click()
        expect(page.locator("main")).to_contain_text("That did not work")
        assert page.get_by_label("Note").input_value() == note
        page.get_by_role("button", name="Resolve").click()
        expect(page.locator("#heading .state")).to_have_text("Resolved")
        assert (log.changes("i1")[-1].note, log.changes("i1")[-1].by) == (note.strip(), name)
        assert "step\t1 👩\u200d💻" in page.locator("#history").inner_text()


def test_with_300_victims_and_40_leftovers_the_button_is_in_view_on_a_phone(page, store):
    writes = ";".join(f"L write k{n} bad before=ok" for n in range(40))
    readers = ";".join(f"r{n}/V read k0 bad; r{n}/V commit" for n in range(300))
    source, incident = recorded(store, history(f"{writes}; L abort; {readers}"))
    page.set_viewport_size(PHONE)
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        expect(resolve := page.get_by_role("link", name="Resolve")).to_be_in_viewport(ratio=1)
        resolve.click()
        expect(page.get_by_role("checkbox")).to_have_count(40)
        expect(page.get_by_role("button", name="Resolve")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    ("verb", "state"), [("Acknowledge", "acknowledged"), ("Resolve", "resolved")]
)
def test_all_that_match_are_counted_and_changed_but_none_that_came_later(page, store, verb, state):
    for number in range(1, 2000):
        store.add(numbered(number, namespace="deploy", retry="safe" if number > 1 else "never"))
    store.add(numbered(0))
    with console(store, log=(log := IncidentLog())) as url:
        page.goto(f"{url}/?q=deploy")
        page.get_by_role("link", name=f"{verb} all").click()
        expect(page.locator("h1")).to_have_text(f"{verb} 1,999 incidents")
        expect(page.locator("#batch .retry")).to_have_text("Retry: not safe")
        store.add(numbered(2000, namespace="deploy"))
        store.add(numbered(2001, namespace="deploy", incident="i5"))
        submit(page, f"{verb} 1,999 incidents")
        expect(page.get_by_label("Search")).to_have_value("deploy")
        assert log.changed == {f"i{number}" for number in range(1, 2000)}
        page.goto(f"{url}/?state={state}")
        expect(page.locator("#count")).to_contain_text(f"1,998 {state} incidents")


def test_a_trace_id_is_a_link_and_can_only_fill_its_place(page, store):
    labelled = history(f"{DIRTY}; A commit")
    labelled[0] = replace(labelled[0], labels={"trace_id": '../"x?y#z'})
    source, incident = recorded(store, labelled)
    with console(store, source=source, trace_url="https://t.example.com/{trace_id}/view") as url:
        page.goto(f"{url}/incidents/{incident}")
        address = page.get_by_role("link", name="Application trace").get_attribute("href")
        assert address == "https://t.example.com/..%2F%22x%3Fy%23z/view"
