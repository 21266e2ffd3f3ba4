"""From an open incident to a closed one, in a real Chromium."""

from threading import Event

from playwright.sync_api import expect

from monitor.errors import UserError
from monitor.server.console.store import AlertStore
from monitor.server.console.tracing import RecordedEvents
from tests.engine.histories import history
from tests.server.browser import PHONE
from tests.server.support import SPREAD, case_events, console, numbered, recorded
from tests.support.processes import run_rollwatch
from tests.support.waiting import PATIENCE


def items(page, title):
    return page.locator(".checklist", has_text=title).locator("li")


def test_an_incident_fills_in_and_grows_while_it_is_being_read(page, store):
    with console(store) as url:
        page.goto(f"{url}/incidents/i")
        expect(page.locator("h1")).to_contain_text("no such incident")
        store.add(numbered(1, incident="i"))
        page.get_by_text("Details").click()
        store.add(numbered(2, incident="i"))
        expect(page.locator(".card")).to_have_count(2)
        assert page.locator("details[open]").count() == 1
        expect(page.get_by_text("Details").first).to_be_focused()


def test_all_of_300_victims_are_listed(page, store):
    for number in range(300):
        store.add(numbered(number, incident="i", victim=f"v{number}"))
    with console(store) as url:
        page.goto(f"{url}/incidents/i")
        expect(page.locator("#victims li")).to_have_count(300)
        page.get_by_role("link", name="v299").click()
        expect(page.locator(".card").first).to_have_id("alert-a299")


def test_the_whole_run_is_all_of_its_1200_branches_in_any_namespace(page, store):
    many = ";".join(f"b{number} fork; b{number} commit" for number in range(1196))
    cut = "A fork; B fork; A advance log position=2; B advance log position=1; A commit; B commit"
    elsewhere = history("C fork; C commit; D fork; D commit", "elsewhere", first_seq=5000)
    source, incident = recorded(store, [*history(f"{many}; {cut}"), *elsewhere])
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        expect(page.locator(".orders")).to_contain_text("Every branch of")
        expect(items(page, "Discard; do not retry")).to_have_count(1200)


def test_the_evidence_of_a_gap_comes_with_a_caution(page, store):
    _, incident = recorded(store, case_events("events-lost"))
    with console(store) as url:
        page.goto(f"{url}/incidents/{incident}")
        expect(page.locator(".card footer")).to_contain_text("Caution")
        with page.expect_download() as download:
            page.get_by_role("link", name="Evidence", exact=True).click()
        checked = run_rollwatch("check", download.value.path())
    assert checked.returncode == 3
    assert "CAUTION: these events alone do not show the evidence_gap" in checked.stdout


def test_an_incident_that_lost_alerts_says_so_and_keeps_their_advice(page):
    store = AlertStore(20_000)
    for number in range(50):
        store.add(numbered(number, incident="i", retry="safe" if number else "never"))
    with console(store) as url:
        page.goto(url)
        expect(page.locator(".incident")).to_contain_text(f"at least {len(store)} alerts")
        page.locator(".incident").click()
        expect(page.locator("#incident")).to_contain_text("This incident has lost older alerts")
        expect(page.locator(".advice")).to_contain_text("A retry is NOT safe.")


def test_the_spread_is_drawn_copied_and_ticked_off(page, store):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    source, incident = recorded(store, SPREAD)
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        status = page.locator("#spread .banner")
        expect(status).to_contain_text("3 keys to repair and 3 branches to run again")
        places = {
            node.inner_text(): node.bounding_box()["x"]
            for node in page.locator(".node > .name").all()
        }
        assert places["price"] < places["A"] < places["invoice"] == places["quote"] < places["C"]

        page.get_by_role("button", name="Copy").click()
        page.wait_for_function("async () => (await navigator.clipboard.readText()) !== ''")
        with page.expect_download() as download:
            page.get_by_role("link", name="List").click()
        text = download.value.path().read_text()
        assert '[ ] "invoice" in billing' in text
        assert page.evaluate("navigator.clipboard.readText()") == text

        source.events.extend(history("fix/F write price right; fix/F commit", "prices", 100))
        expect(status).to_contain_text("2 keys to repair")
        expect(page.locator(".checklist .done")).to_contain_text(["price"])
        expect(page.locator("progress").first).to_have_attribute("value", "1")


def test_a_payment_in_another_namespace_takes_back_a_safe_and_is_in_view_on_a_phone(page, store):
    dirty = "L fork; A fork; L write k bad before=ok; A read k bad; L undo k ok; L abort; A commit"
    paid = history("A fork; A write payment p irreversible; A commit", "billing")
    source, incident = recorded(store, [*history(dirty), *paid])
    assert store.latest.retry == "safe"
    page.set_viewport_size(PHONE)
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        expect(page.locator(".advice")).to_contain_text("A retry is NOT safe.")
        expect(page.locator(".retry.good")).to_have_count(0)
        expect(items(page, "Run again")).to_contain_text(["repeats its irreversible effect"])
        box = page.locator(".node", has_text="payment").bounding_box()
        assert box["x"] + box["width"] < PHONE["width"]


def test_long_names_digests_and_two_runs_main_are_told_apart(page, store):
    stem, sha = "nightly-reconciliation-of-the-european-ledger-shard", "sha256:" + "0" * 63
    source, incident = recorded(
        store,
        history(
            f"""{stem}-1/main fork; {stem}-2/main fork
            {stem}-1/main write k {sha}1 before={sha}2; {stem}-2/main read k {sha}1
            {stem}-1/main undo k {sha}2; {stem}-1/main abort; {stem}-2/main commit"""
        ),
    )
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        for names in (".lane strong", ".step.write .facts .name"):
            assert len(set(page.locator(names).all_inner_texts())) == 2
        expect(items(page, "Run again")).to_contain_text([f"{stem}-2"])


def test_a_slow_trace_shows_progress_and_a_failed_one_its_cause(page, store):
    seen = Event()

    class Failing(RecordedEvents):
        def tracer(self, max_total):
            def update(incidents, progress):
                progress(1500, 6000)
                seen.wait(PATIENCE)
                raise UserError("cannot reach Kafka")

            return update

    store.add(numbered(1))
    with console(store, source=Failing()) as url:
        page.goto(f"{url}/incidents/i1")
        expect(page.locator("#spread")).to_contain_text("1,500 of 6,000 records read")
        seen.set()
        expect(page.locator("#spread")).to_contain_text("It cannot be traced: cannot reach Kafka.")


def test_acknowledge_resolve_with_a_leftover_accepted_and_be_reopened(page, store):
    source, incident = recorded(store, SPREAD)
    state, history_rows = page.locator("#heading .state"), page.locator("#history li")
    with console(store, source=source) as url:
        page.goto(f"{url}/incidents/{incident}")
        page.get_by_role("link", name="Acknowledge").click()
        page.get_by_label("Your name").fill("<b>on-call")
        page.keyboard.press("Enter")
        expect(state).to_have_text("Acknowledged")

        page.get_by_role("link", name="Resolve").click()
        expect(page.get_by_label("Your name")).to_have_value("<b>on-call")
        page.get_by_label("Note").fill("The price may stay.\n</textarea>")
        expect(items(page, "Run again")).to_have_count(3)
        page.get_by_role("checkbox", name="price").check()
        page.get_by_role("button", name="Resolve").click()
        expect(state).to_have_text("Resolved")
        for words in ("Resolved by <b>on-call", "</textarea>", "Accepted price in prices"):
            expect(history_rows.first).to_contain_text(words)
        expect(page.locator(".checklist .done").first).to_contain_text("price")

        store.add(numbered(1, incident=incident))
        expect(state).to_have_text("Reopened")


def test_an_alert_that_comes_while_the_form_is_open_is_not_resolved_with_it(page, store):
    store.add(numbered(1, incident="i"))
    with console(store) as url:
        page.goto(f"{url}/incidents/i/resolve")
        page.get_by_label("Your name").fill("   ")
        page.get_by_label("Note").fill("two\nlines")
        page.get_by_role("button", name="Resolve").click()
        expect(page.locator("main")).to_contain_text("That did not work: the name must")
        expect(page.get_by_label("Note")).to_have_value("two\nlines")
        store.add(numbered(2, incident="i"))
        page.get_by_label("Your name").fill("on-call")
        page.keyboard.press("Enter")
        expect(page.locator("#heading .state")).to_have_text("Reopened")
