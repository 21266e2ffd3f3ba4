"""The follower, on recorded events."""

import time

from msgspec.structs import replace

from monitor.errors import UserError
from monitor.incidents.log import IncidentLog
from monitor.incidents.worse_news import worse_news
from monitor.server.console.desk import IncidentDesk
from monitor.server.console.follower import MAX_AGE, Follower
from monitor.server.console.tracing import RecordedEvents, Traces
from tests.engine.histories import alerts_of, history
from tests.incidents.plans import CHARGE, DIRTY, INVOICE, plans_now
from tests.relay.alerts import make_change
from tests.server.support import recorded
from tests.support.waiting import wait_for


class Watched(RecordedEvents):
    """It notes each round's incidents, and can fail or cut its traces."""

    pause, fails, cuts = 0.01, False, False

    def __init__(self, events):
        super().__init__()
        self.events.extend(events)
        self.rounds = []

    def tracer(self, max_total):
        def update(incidents, progress):
            self.rounds.append(set(incidents))
            if self.fails:
                raise UserError("cannot reach Kafka")
            results = self._update(incidents, progress)
            for result in results.values() if self.cuts else ():
                result.cut("5 events")
            return results

        return update

    def wait_for_rounds(self):
        known = len(self.rounds)
        wait_for(lambda: len(self.rounds) > known + 2, "three rounds")


def desk_of(store, events):
    _, incident = recorded(store, events)
    source = Watched(events)
    return IncidentDesk(store, IncidentLog(), Traces(source)), source, incident


def test_safe_is_taken_back_while_the_events_cannot_be_read(store):
    desk, source, incident = desk_of(store, history(f"{DIRTY}; A commit"))
    assert desk.get(incident).plan.retry == "unknown"
    with Follower(desk):
        for source.fails, retry in ((False, "safe"), (True, "unknown"), (False, "safe")):
            wait_for(lambda: desk.get(incident).plan.retry == retry, retry)  # noqa: B023


def test_what_the_resolver_saw_in_the_plan_does_not_reopen_it(store):
    desk, source, incident = desk_of(store, events := [*INVOICE, *CHARGE])
    alerts = [each.alert for each in store.incident(incident)[0]]
    desk.log.record(
        make_change("resolved", *alerts, *worse_news(plans_now(alerts, events)[0], alerts, 0))
    )
    with Follower(desk):
        source.wait_for_rounds()
        assert (desk.get(incident).standing.state, len(store)) == ("resolved", 1)
        source.events.extend(
            history("o/D read invoice i; o/D write mail m irreversible; o/D commit", "billing", 50)
        )
        wait_for(lambda: desk.get(incident).standing.reopened, "it was reopened")
    assert store.latest.alert.victim == "D"


def test_it_leaves_what_is_repaired_too_old_or_past_its_limits(store):
    repaired = history("x/L write k bad before=ok; x/L abort; - write k ok", "other")
    desk, source, incident = desk_of(store, [*INVOICE, *repaired])
    store.add(
        replace(
            alerts_of(INVOICE)[0], id="a", incident="old", detected_at=time.time() - 2 * MAX_AGE
        )
    )
    with Follower(desk):
        source.wait_for_rounds()
        assert (len(source.rounds[0]), source.rounds[-1]) == (2, {incident})
        source.cuts = True
        wait_for(lambda: desk.get(incident).spread.trace.is_cut, "the cut")
        known, source.cuts = len(source.rounds), False
        store.add(
            replace(
                store.latest.alert,
                id="b",
                incident="new",
                detected_at=time.time(),
                rule="zombie_write",
            )
        )
        wait_for(lambda: len(source.rounds) > known, "another round")
        assert source.rounds[known] == {"new"}


def test_a_pages_trace_that_began_later_and_read_less_does_not_stay_on_show(store):
    desk, source, incident = desk_of(store, INVOICE)
    repairs = history("- write invoice ''; A2 fork retry_of=A; A2 commit", "billing", 50)
    judge, overtaken = source._update, []

    def update(incidents, progress):
        if not overtaken:  # the follower's first round, which has begun and has read nothing yet
            overtaken.append(True)
            desk.traces.look(incident, store.incident(incident)[0])
            wait_for(lambda: desk.traces.known(incident).trace, "the page's own trace")
            source.events.extend(repairs)
        return judge(incidents, progress)

    source._update = update
    with Follower(desk):
        wait_for(lambda: desk.get(incident).plan.repaired, "the repair was on show")
