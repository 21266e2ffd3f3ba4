"""The list of incidents, in a real Chromium."""

from playwright.sync_api import expect

from monitor.incidents.log import IncidentLog
from monitor.present.html.page import Status
from tests.relay.alerts import make_change
from tests.server.support import HEALTHY, console, numbered
from tests.support.servers import reserved_port

PLACES = """() => [...document.querySelectorAll(".incident")]
  .map((row) => [row.id, Math.round(row.getBoundingClientRect().top)])"""


def fill(store, count):
    for number in range(count):
        names = {"culprit_run": f"Task-{number}", "victim": f"Reader{number}x"}
        store.add(numbered(number, keys=[f"Docs/{number}.md"], **names))


def test_among_2000_a_run_a_branch_or_a_key_is_found_in_any_case(page, store):
    fill(store, 2000)
    with console(store) as url:
        page.goto(url)
        for text, number in (("TASK-1234", 1234), ("reader77X", 77), ("docs/5.MD", 5)):
            page.get_by_label("Search").fill(text)
            expect(page.locator(".incident")).to_contain_text([f"run Task-{number} in"])
            expect(page.locator("#count")).to_have_text("1 unresolved incident matches")
        page.get_by_label("Search").fill("reader12")
        page.keyboard.press("Enter")
        expect(page.locator("#count")).to_have_text("111 unresolved incidents match")


def test_rows_focus_and_selection_stay_put_while_incidents_come_and_go(page, store):
    fill(store, 20)
    log = IncidentLog()
    with console(store, log=log) as url:
        page.goto(url)
        page.locator("#open-i10").focus()
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#row-i10 h2'))")
        places = page.evaluate(PLACES)
        log.record(make_change("resolved", numbered(19)))
        store.add(numbered(20))
        store.add(numbered(21, incident="i3"))
        store.add(numbered(-1))  # from a partition that was behind
        expect(page.locator("#news")).to_have_text("↑ 2 new incidents, 1 with new alerts")
        expect(page.locator("#news a")).to_be_in_viewport()
        expect(page.locator("#row-i19 .state")).to_have_text("Resolved")
        assert page.title().startswith("(2 new)")
        assert page.evaluate(PLACES) == places
        assert "erased" in page.evaluate("getSelection().toString()")

        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_have_text("Run Task-10")
        page.go_back()
        expect(page.locator("#open-i10")).to_be_focused()
        assert page.evaluate(PLACES) == places

        page.locator("#news a").click()
        expect(page.locator("#count")).to_have_text("21 unresolved incidents · 1 resolved")
        assert [row for row, _ in page.evaluate(PLACES)[:3]] == ["row-i3", "row-i20", "row-i18"]


def test_an_empty_list_fills_by_itself(page, store):
    with console(store) as url:
        page.goto(url)
        expect(page.locator(".empty")).to_have_text("No incidents")
        store.add(numbered(1))
        expect(page.locator(".incident")).to_have_count(1)


def test_the_controls_and_the_list_agree_by_keyboard_and_after_back(page, store):
    store.add(numbered(1))
    store.add(numbered(2, rule="undo_order"))
    rule, rows = page.get_by_label("Rule"), page.locator(".incident")
    with console(store) as url:
        page.goto(url)
        rule.focus()
        page.keyboard.press("ArrowDown")
        expect(rows).to_have_count(0)
        expect(rule).to_be_focused()
        page.keyboard.type("undo")
        expect(rows).to_contain_text(["An undo brought back"])
        expect(rule).to_have_value("undo_order")

        page.locator("#open-i2").click()
        expect(page.locator(".card")).to_have_count(1)
        page.go_back()
        expect(rule).to_have_value("undo_order")
        expect(rows).to_have_count(1)
        page.go_back()
        expect(rows).to_have_count(2)
        expect(rule).to_have_value("")

        page.goto(f"{url}/?rule=a_later_rule")
        expect(rule).to_have_value("a_later_rule")


def test_a_filtered_row_opens_that_alert(page, store):
    for number in range(25):
        store.add(numbered(number, incident="i", keys=[f"key-{number}."]))
    with console(store) as url:
        page.goto(f"{url}/?q=key-23.")
        page.locator(".incident").click()
        expect(page.locator(".card").first).to_have_id("alert-a23")
        expect(page.locator("#alert-a23 h2")).to_be_in_viewport()
        expect(page.locator(".advice")).to_be_in_viewport()


def test_bad_news_is_in_view_when_scrolled_down(page, store):
    fill(store, 30)
    health = [HEALTHY]
    port = reserved_port()  # so that it is still free when the server comes back
    with console(store, health=lambda: health[0], port=port) as url:
        page.goto(url)
        page.locator("#row-i0").scroll_into_view_if_needed()
        expect(page.locator("#health")).not_to_be_in_viewport()
        health[0] = Status("bad", "The monitor is not watching", "")
        expect(page.locator("#health")).to_be_in_viewport()
        expect(page.locator("#stale")).to_be_hidden()
    expect(page.locator("#stale")).to_be_in_viewport()
    expect(page.locator("#health")).to_be_hidden()
    with console(store, port=port):
        expect(page.locator("#stale")).to_be_hidden()
