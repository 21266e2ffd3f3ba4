"""The pages in a real Chromium."""

from aiohttp import web
from msgspec.structs import replace
from playwright.sync_api import expect

from monitor.engine.history import judge
from monitor.model.event import Event
from monitor.present.html.report import render_report
from monitor.server.server import build_app
from monitor.trace.spread import trace
from monitor.transport.roster import NamespaceEntry, Roster, SourceEntry
from tests.server.browser import DESKTOP, PHONE
from tests.server.support import (
    CASES,
    NOW,
    SPREAD,
    TOKEN,
    case_alerts,
    case_events,
    case_names,
    console,
    numbered,
    recorded,
    running,
    url_of,
)
from tests.support.processes import Process, run_rollwatch
from tests.support.waiting import wait_for

# For each timeline: whether the arrow touches both marked steps, and whether any text spills.
MEASURE = """() => [...document.querySelectorAll(".card")].flatMap((card) => {
  const box = (selector) => card.querySelector(selector)?.getBoundingClientRect();
  const near = (a, b) => Math.abs(a - b) < 4;
  const middle = (r) => (r.top + r.bottom) / 2;
  const [arrow, tip, cause, effect] = [".arrow", ".tip", ".cause", ".effect"].map(box);
  const faults = [];
  if (cause && effect) {
    const beside = (a, b) => near(a.left, b.right) || near(a.right, b.left);
    if (!near(middle(tip), middle(effect)) || !beside(tip, effect)) faults.push("head");
    const level = near(arrow.top, middle(cause)) || near(arrow.bottom, middle(cause));
    if (!level || !beside(arrow, cause)) faults.push("tail");
  }
  for (const part of card.querySelectorAll(".step, .lane, header"))
    if (part.scrollWidth > part.clientWidth + 1) faults.push(part.className || "header");
  return faults.map((fault) => `${card.querySelector(".kicker").innerText}: ${fault}`);
})"""

# Words that run over two lines. Only a name too long for a phone may.
BROKEN_WORDS = """() => {
  const broken = [], texts = document.createTreeWalker(document.querySelector("main"), 4);
  for (let text; (text = texts.nextNode()); ) {
    if (text.parentElement.closest(".breakable, .unseen, details:not([open])")) continue;
    for (const word of text.data.matchAll(/(?<!\\w)\\w{2,24}(?!\\w)/g)) {
      const range = new Range();
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.y)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""

# The lowest WCAG contrast between any text and the nearest colour behind it.
CONTRAST = """() => {
  const light = (colour) => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("body *")]
    .filter((node) => [...node.childNodes].some((child) => child.nodeType === Node.TEXT_NODE))
    .map((node) => light(getComputedStyle(node).color) / light(behind(node)))
    .map((ratio) => Math.max(ratio, 1 / ratio)));
}"""


def open_report(page, folder, alerts, **more):
    path = folder / "report.html"
    path.write_text(
        render_report(alerts, source="x", events=1, branches=1, **more), encoding="utf-8"
    )
    page.goto(path.as_uri())


def renamed(case, rename):
    """The case's alerts, from a history in which every name is another."""
    fields = ("namespace", "run", "branch", "parent", "key", "digest", "before")

    def changed(event: Event):
        names = {field: rename(text) for field in fields if (text := getattr(event, field))}
        return replace(event, labels={rename("l"): rename("v")}, **names)

    return list(judge(map(changed, case_events(case)), NOW))


def test_check_writes_a_report_that_loads_nothing(page, tmp_path):
    report = tmp_path / "report.html"
    assert run_rollwatch("check", CASES / "pruned-file.jsonl", "--html", report).returncode == 1
    page.goto(report.as_uri())
    expect(page.locator(".orders")).to_contain_text("Not safe")
    expect(page.locator(".step.cause")).to_contain_text("Restores its checkpoint")
    expect(page.locator(".step.effect")).to_contain_text("Writes plan.md")
    expect(page.locator(".band.lost")).to_have_css("border-top-style", "dashed")
    expect(page.locator(".band.survived")).to_have_css("border-top-style", "solid")
    assert page.requested == [report.as_uri()]


def test_every_timeline_holds_together_on_any_screen_in_light_and_dark(page, tmp_path):
    alerts = list({each.rule: each for case in case_names() for each in case_alerts(case)}.values())
    alerts += renamed("child-falls-with-parent", lambda name: name + "W" * 900)
    open_report(page, tmp_path, alerts)
    backgrounds = set()
    for size, scheme in ((DESKTOP, "light"), (PHONE, "dark")):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(MEASURE) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.evaluate(CONTRAST) >= 4.5
        assert page.evaluate(BROKEN_WORDS) == []
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_every_page_of_the_console_fits_a_phone_and_has_a_title_of_its_own(page, store):
    source, incident = recorded(store, SPREAD)
    agent = SourceEntry("host-with-a-long-name/4711", "alive", NOW, NOW, {"team": "search"})
    roster = Roster([NamespaceEntry("prices", NOW, [agent], ["writes but no reads"])])
    store.add(numbered(1))
    traced = [f"/incidents/{incident}{rest}" for rest in ("", "/resolve")]
    titles = []
    page.set_viewport_size(PHONE)
    with console(store, source=source, roster=roster) as url:
        for path in ("/", "/?q=price", "/sources", "/rules/undo_order", "/incidents/i1", *traced):
            page.goto(url + path)
            expect(page.locator(".forest")).to_have_count(int(path in traced))
            assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], path
            assert page.evaluate(BROKEN_WORDS) == [], path
            assert page.evaluate(CONTRAST) >= 4.5, path
            titles.append(page.title())
    assert len(set(titles)) == len(titles)


def test_the_report_draws_the_spread_and_hands_over_its_list(page, tmp_path):
    open_report(page, tmp_path, judge(SPREAD, NOW), traces=trace(SPREAD))
    expect(page.locator(".node.branch > .name")).to_have_text(["A", "B", "C"])
    with page.expect_download() as download:
        page.get_by_role("link", name="List").click()
    text = download.value.path().read_text()
    assert "pay/C" in text
    page.get_by_text("As text").click()
    page.locator("pre").click()
    assert page.evaluate("getSelection().toString()").strip() == text.strip()


def test_names_stay_text(page, store, tmp_path):
    markup = "\"'><b id=x>\u202e"
    (alert,) = renamed("child-falls-with-parent", lambda name: markup + name)
    store.add(replace(alert, incident="i"))
    open_report(page, tmp_path, [alert])
    with console(store) as url:
        for address in (page.url, f"{url}/incidents/i", f"{url}/?q={markup}"):
            page.goto(address)
            assert page.locator("#x").count() == 0
            assert "\"'><b id=x>\\u202e" in page.inner_text("main")


def test_a_link_leads_through_sign_in_to_the_incident_and_its_evidence(page, store):
    store.add(numbered(1))
    with console(store, TOKEN) as url:
        page.goto(f"{url}/incidents/i1#alert-a1")
        page.get_by_label("token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator(".banner")).to_contain_text("not the token")
        page.get_by_label("token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator(".verb")).to_have_text("erases")
        assert page.url == f"{url}/incidents/i1#alert-a1"
        with page.expect_download() as download:
            page.get_by_text("All evidence").click()
        assert run_rollwatch("check", download.value.path()).returncode == 1
        page.get_by_text("Sign out").click()
        expect(page.locator("h1")).to_have_text("Sign in")
    assert not any(TOKEN in address for address in page.requested)


def test_another_site_cannot_post_to_a_server_with_no_token(page):
    answers = []

    class Target:
        def install(self, app):
            app.router.add_post("/v1/events", self.accept)
            app.on_response_prepare.append(self.note)

        async def accept(self, request):
            return web.Response()

        async def note(self, request, response):
            answers.append(response.status)

    async def other_page(request):
        form = f'<form method=post enctype=text/plain action="{url}/v1/events"><button>Go</button>'
        return web.Response(text=form, content_type="text/html")

    other = web.Application()
    other.router.add_get("/", other_page)
    with running(build_app(None, Target())) as url, running(other) as other_url:
        page.goto(other_url)
        post = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => 0)"
        page.evaluate(post, f"{url}/v1/events")
        page.get_by_text("Go").click()
        wait_for(lambda: len(answers) >= 2, "both requests")
    assert answers[:2] == [403, 403]


def test_the_demo_shows_the_console_with_no_services(page):
    page.set_viewport_size(PHONE)
    with Process("demo", "--web", "--listen", "127.0.0.1:0") as demo:
        page.goto(url_of(demo))
        expect(page.locator("#health")).to_contain_text("has finished")
        page.reload()
        expect(page.locator(".incident")).to_have_count(5)
        page.get_by_text("An undo was filed under the wrong key").click()
        expect(page.locator("#spread")).to_contain_text("to run again")
        expect(page.locator(".card")).to_have_count(2)
        expect(page.locator("#victims")).to_contain_text("answer")
        assert page.evaluate(MEASURE) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        page.get_by_text("Runbook").last.click()
        expect(page.locator("article .kicker")).to_contain_text("residue_read")
        assert demo.stop() == 0
