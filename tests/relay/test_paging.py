"""What a pager is told, with the clock in the test's hands."""

import random
from pathlib import Path

import msgspec
import pytest

from monitor.incidents.worse_news import worse_news
from monitor.model.event import Event
from monitor.relay.page_log import Closed, LogEntry
from monitor.relay.paging import MEMORY, Limits, Paging
from monitor.trace.result import Trace
from tests.engine.histories import NOW, alerts_of
from tests.incidents.plans import CHARGE, INVOICE, plans_now
from tests.relay.alerts import make_alert, make_change
from tests.relay.harness import LINKS

DAY = 86400


def no_spread(alerts):
    """Bears out the alerts that call a retry safe. Of others, nothing more is known."""
    if all(alert.retry == "safe" for alert in alerts):
        return Trace(incident="", alert_ids=frozenset(alert.id for alert in alerts))
    return None


class Desk:
    """A pager's lane, with a list for its page log."""

    def __init__(self, trace=no_spread, **limits):
        self.trace = trace
        self.limits, self.log = Limits(**limits), []
        self.restart()

    def restart(self):
        self.paging = Paging(self.limits, LINKS, self.trace, fire_for=3600)
        for record in self.log:
            self.paging.apply(msgspec.json.decode(record, type=LogEntry))

    def write(self, entries):
        for entry in entries:
            self.log.append(msgspec.json.encode(entry))
            self.paging.apply(entry)

    def step(self, now, *alerts, accepted=True, unrouted=()):
        pages = []
        self.paging.forget(now)
        self.paging.offer(alerts, now)
        for alert in unrouted:
            self.paging.overhear(alert, now)
        while self.write(self.paging.open_next(now)) or (page := self.paging.open_page):
            pages.append(page)
            self.write([Closed(page.id, accepted, now)])
        if not self.paging.held_count:
            self.write(self.paging.take_unlogged(now))
        return pages

    def change(self, state, *alerts, now=0):
        """The ids of the pages that it acknowledges or resolves."""
        pages, entries = self.paging.answer(make_change(state, *alerts), now)
        self.write(entries)
        return [page.id for page in pages]


def at(moment, rule="residue_read", **changes):
    return make_alert(rule, **{"incident": "i", "detected_at": moment} | changes)


def incidents(count, moment=0):
    return [make_alert(detected_at=moment) for _ in range(count)]


def test_forty_readers_of_one_stale_entry_page_once_across_restarts():
    desk, pages = Desk(), []
    for minute in range(41):
        pages += desk.step(minute * 60, at(minute * 60))
        desk.restart()
    assert len(pages) == 1


def test_an_incident_id_that_comes_again_days_later_pages_again_under_a_new_key():
    desk = Desk()
    [first] = desk.step(0, at(0))
    desk.restart()
    [second] = desk.step(3 * DAY, at(3 * DAY), at(3 * DAY + 1))
    assert first.id != second.id


def test_a_backlog_gives_the_same_pages_as_live_traffic():
    assert len(Desk().step(9 * DAY, at(0), at(60), at(3 * DAY), at(3 * DAY + 60))) == 2


def test_a_repeated_alert_never_pages_again_even_if_it_was_only_folded_into_a_page():
    desk, first, folded = Desk(), at(0), at(5)
    assert len(desk.step(0, first) + desk.step(5, folded)) == 1
    for day in (5, 6):
        assert desk.step(day * DAY, *(at(day * DAY, id=a.id) for a in (first, folded))) == []
        desk.restart()


def test_a_page_speaks_of_the_gravest_alert_at_hand():
    [page] = Desk().step(0, at(0, "incomplete_undo"), at(0), at(0, "orphaned_effect"), at(0))
    assert (page.rule, page.retry_safe) == ("orphaned_effect", False)


def test_a_page_about_a_doubt_does_not_hide_proven_damage():
    desk, rules = Desk(), ["evidence_gap", "barrier_breach", "incomplete_undo", "residue_read"]
    assert [len(desk.step(0, at(0, rule))) for rule in rules] == [1, 0, 1, 0]


def test_a_rejected_page_covers_nothing():
    desk = Desk()
    assert len(desk.step(0, at(0), accepted=False)) == 1
    desk.restart()
    assert len(desk.step(1, at(1))) == 1


def test_a_page_that_was_in_flight_is_the_same_page_after_a_restart():
    desk = Desk()
    desk.paging.offer([at(0)], 0)
    desk.write(desk.paging.open_next(0))
    in_flight = desk.paging.open_page
    desk.restart()
    assert desk.paging.open_page == in_flight
    desk.write([Closed(in_flight.id, True, 9)])
    assert desk.step(10, at(10)) == []


def test_a_burst_is_four_pages_and_a_summary_and_what_follows_waits_for_the_window():
    desk = Desk()
    *single, flood = desk.step(0, *incidents(99), unsafe := at(0, "evidence_gap"))
    assert [page.incident_count for page in single] == [1] * 4
    assert flood.summary == (
        "96 more incidents in 1 namespace, too many to page one by one: "
        "95 residue_read, 1 evidence_gap."
    )
    assert (flood.retry_safe, flood.alert_id) == (False, unsafe.id)
    desk.restart()
    assert desk.step(100, at(100, "evidence_gap"), *incidents(2, 100)) == []
    assert desk.step(299) == []
    assert len(desk.step(300)) == 2


def test_a_huge_flood_is_one_summary_in_small_records():
    desk = Desk()
    [flood] = desk.step(0, *incidents(5000))
    assert flood.incident_count == 5000
    assert max(map(len, desk.log)) < 300_000


def test_every_incident_is_told_once_and_the_limit_holds():
    rng, desk, told, names = random.Random(1), Desk(max_pages=3), [], set()
    for now in range(0, 6000, 20):
        count = rng.choice([0, 0, 1, 9]) if now < 5000 else 0
        alerts = [at(now, incident=str(rng.randrange(400))) for _ in range(count)]
        names |= {alert.incident for alert in alerts}
        told += desk.step(now, *alerts)
        if not desk.paging.held_count and rng.random() < 0.3:
            desk.restart()
    assert sum(page.incident_count for page in told) == len(names)
    assert all(b.created_at - a.created_at >= 300 for a, b in zip(told, told[3:], strict=False))


def test_pages_fire_for_an_hour_across_a_restart_and_memory_is_let_go():
    desk = Desk()
    [page] = desk.step(0, alert := at(0))
    desk.restart()
    assert (desk.paging.firing(3599), desk.paging.firing(3600)) == ([(page.in_brief(), 3600)], [])
    assert desk.step(MEMORY - 1, alert) == []
    assert desk.step(MEMORY + 1, alert) != []


def test_the_first_releases_page_log_still_opens():
    desk = Desk()
    desk.log = Path(__file__).with_name("page_log_1.jsonl").read_text().splitlines()
    desk.restart()
    assert [page.id for page, _ in desk.paging.firing(2)] == ["p"]
    assert desk.step(2, at(2, "contaminated_read"), at(2, id="p", incident="another")) == []
    [worse] = desk.step(3, payment := at(3, "irreversible_effect"))
    assert desk.change("resolved", at(0, id="p"), payment) == ["p", worse.id]


def test_the_second_format_of_the_page_log_still_opens():
    desk = Desk()
    desk.log = Path(__file__).with_name("page_log_2.jsonl").read_text().splitlines()
    desk.restart()
    assert [(page.id, page.advice, end) for page, end in desk.paging.firing(9)] == [
        ("read", "safe", 3600),
        ("payment", "never", 3601),
        ("mended", "after_repair", 3),
    ]
    assert desk.step(9, at(9, "irreversible_effect"), at(2, id="mended", incident="j")) == []
    [page] = desk.step(9, at(9, "contaminated_read", incident="doubted"))
    assert page.advice == "unknown"


@pytest.mark.parametrize("restarts", [False, True])
def test_worse_advice_pages_again_and_no_page_takes_it_back(restarts):
    desk, told = Desk(max_pages=99), []
    for rule in [
        *["contaminated_read"] * 2,
        *["residue_read", "contaminated_read", "residue_read"],
        *["irreversible_effect", "residue_read", "irreversible_effect"],
    ]:
        told += [(page.incident, page.advice) for page in desk.step(0, at(0, rule))]
        if restarts:
            desk.restart()
    assert told == [("i", "safe"), ("i", "after_repair"), ("i", "never")]


def test_a_never_is_folded_only_into_a_page_about_the_same_deed():
    def erasure(seq=1, **changes):
        return at(0, "orphaned_effect", evidence=[Event("n", "fork", "r1", "b", seq)], **changes)

    desk = Desk(max_pages=99)
    assert len(desk.step(0, *(erasure(victim=str(number)) for number in range(40)))) == 1
    desk.restart()
    assert desk.step(0, erasure()) == []
    others = [erasure(seq=2), erasure(namespace="theirs"), erasure(culprit="c")]
    others.append(at(0, "irreversible_effect", evidence=erasure().evidence))
    assert [page.id for page in desk.step(0, *others)] == [alert.id for alert in others]


def test_a_never_has_room_of_its_own_during_a_flood_and_after_a_restart():
    desk = Desk()
    assert len(desk.step(0, *incidents(300))) == 5
    desk.restart()
    [page] = desk.step(80, *incidents(293, 80), payment := at(80, "irreversible_effect"))
    assert (page.id, page.incident_count) == (payment.id, 1)
    nevers = [make_alert("irreversible_effect", detected_at=81) for _ in range(9)]
    assert [page.incident_count for page in desk.step(81, *nevers)] == [1, 1, 1, 6]


def test_an_alert_that_would_not_page_still_takes_back_a_safe():
    desk, leftover = Desk(), at(1, "incomplete_undo")
    desk.step(0, at(0, "contaminated_read"))
    assert [page.advice for page in desk.step(1, unrouted=[leftover])] == ["after_repair"]
    assert desk.step(2, unrouted=[at(2, "evidence_gap")]) == []

    desk = Desk()
    assert desk.step(1, unrouted=[leftover]) == []
    desk.restart()
    [page] = desk.step(2, at(2, "contaminated_read"))
    assert (page.rule, page.advice, page.retry_safe) == ("contaminated_read", "after_repair", False)


def test_resolving_ends_every_page_once_and_new_damage_pages_again():
    desk, alerts = Desk(), [at(0, "contaminated_read"), at(1, "irreversible_effect"), at(2)]
    pages = [page.id for alert in alerts for page in desk.step(0, alert)]
    desk.restart()
    assert desk.change("acknowledged", alerts[0]) == pages[:1]
    assert desk.change("resolved", *alerts, now=9) == pages
    desk.restart()
    assert [ends_at for _, ends_at in desk.paging.firing(10)] == [9, 9]
    assert desk.change("resolved", *alerts) == desk.step(10, *alerts) == []
    assert [page.advice for page in desk.step(11, at(11, "contaminated_read"))] == ["safe"]


def test_a_resolve_that_had_not_seen_the_last_alert_leaves_the_page_open():
    desk, first, unseen = Desk(), at(0), at(1)
    desk.step(0, first), desk.step(1, unseen)
    desk.restart()
    assert desk.change("resolved", first) == []
    assert desk.change("resolved", first, unseen) == [first.id]


def test_what_is_resolved_before_its_turn_never_pages_and_a_summary_ends_with_its_last():
    desk, alerts = Desk(max_pages=1), incidents(3)
    [summary] = desk.step(0, *alerts)
    held, on_its_way = incidents(2)
    desk.step(1, held)
    assert desk.change("resolved", held) == desk.change("resolved", on_its_way) == []
    assert desk.step(900, on_its_way) == []
    assert [desk.change("resolved", alert) for alert in alerts] == [[], [], [summary.id]]


def test_a_page_never_says_safe_without_a_trace_nor_does_a_flood():
    [page] = Desk(trace=lambda alerts: None).step(0, at(0, "contaminated_read"))
    assert (page.advice, page.retry_safe, page.finding["unmapped"]["retry"]) == (
        "unknown",
        False,
        "unknown",
    )
    [flood] = Desk(max_pages=1).step(0, *(at(0, "contaminated_read", incident=n) for n in "abc"))
    assert (flood.incident_count, flood.advice) == (3, "unknown")


def test_a_page_gives_the_plan_and_the_same_news_from_a_server_does_not_page_again():
    events = [*INVOICE, *CHARGE]
    alerts = alerts_of(events)
    [plan] = plans_now(alerts, events)
    desk = Desk(trace=lambda _: plan.trace)
    [page] = desk.step(NOW, *alerts)
    assert (page.advice, page.plan[0]) == ("never", 'Compensate: "charge" in payments (by pay/C)')
    desk.restart()
    [news] = worse_news(plan, alerts, NOW)
    assert desk.step(NOW, news) == []


def test_a_flood_is_not_paged_again_when_its_spread_turns_out_to_need_repair():
    desk = Desk(max_pages=1)
    desk.step(0, *(at(0, "contaminated_read", incident=name) for name in "abc"))
    assert desk.step(600, unrouted=[at(1, "spread_forbids_retry", incident="a")]) == []
