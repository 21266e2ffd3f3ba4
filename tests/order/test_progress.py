"""Small histories with one source that is late or dead, or whose clock is off."""

import random
from math import inf

import pytest
from msgspec.structs import replace

from monitor.doctor.fleet import examine_fleet
from monitor.engine.partition.partition import LONGEST_HOLD
from monitor.engine.partition.sources import SILENCE
from monitor.model.event import Event
from monitor.transport.roster import summarise
from tests.engine.driving import Driver
from tests.engine.executions import Execution
from tests.engine.histories import NOW, alerts_of, brief, damage, history
from tests.order.network import Link, deliver
from tests.order.support import reported
from tests.order.test_skewed_oracle import BLIND
from tests.order.test_stalled_oracle import troubled

SALE = """
    0 L write stock 4 before=5; 0.01 L undo stock 5 before=4; 0.02 L abort
    {0} W write stock 4 before=5; {0}.01 W commit; {0}.3 R read stock 4; {0}.31 R commit
"""
DIRTY_READ = """
    1 L write price 1 before=100; 1.2 R read price 1; 1.21 R commit
    1.4 L undo price 100 before=1; 1.41 L abort
"""


def fleet(text, exact=False, every=None, **troubles):
    """Each line starts with its true time. A branch is a process, which may have `troubles`."""
    lines = [line.split(None, 1) for line in text.replace("\n", ";").split(";") if line.strip()]
    links = {name: Link(name, **(every or {}) | own) for name, own in troubles.items()}
    for (time, _), event in zip(lines, history(";".join(rest for _, rest in lines)), strict=True):
        link = links.setdefault(event.branch, Link(event.branch, **every or {}))
        link.acts.append((float(time), replace(event, exact=exact)))
    return list(links.values())


def verdicts(links):
    return brief(alert for alert in deliver(links).alerts if alert.event_class != "hazard")


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("late", [1.5, 10, 60])
@pytest.mark.parametrize("pause", [1, 600])
def test_a_late_sale_explains_the_read_of_a_value_that_a_loser_once_wrote(pause, late, exact):
    assert verdicts(fleet(SALE.format(pause), exact, W={"stall": (pause, pause + late)})) == []


def test_a_link_that_is_always_slow_is_not_taken_for_a_slow_clock():
    assert verdicts(fleet(SALE.format(9), W={"transit": 1.5, "ends": 20})) == []


@pytest.mark.parametrize("pause", [1, 60])
def test_if_the_seller_dies_first_that_is_one_unverified_incident(pause):
    alerts = deliver(fleet(SALE.format(pause), W={"dies": pause})).alerts
    assert brief(alerts) == ["evidence_gap -", "evidence_gap L R"]
    assert len({alert.incident for alert in alerts}) == 1


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("pause", [1, 600])
def test_among_senders_that_report_no_progress_an_equal_digest_is_no_proof(pause, exact):
    mute, stalled = {"reports_progress": False}, {"stall": (pause, pause + 5)}
    links = fleet(SALE.format(pause).replace("0.0", "0.7"), exact, mute, W=stalled)
    assert {alert.rule for alert in deliver(links).alerts} == {"evidence_gap"}


def test_once_all_have_been_heard_a_stale_read_is_damage():
    text = "0 L write k 4 before=5; 0.1 L undo k 5; 0.2 L abort; 9 R read k 4; 9.1 R commit"
    (alert,) = deliver(fleet(text, W={"stall": (8, 28), "ends": 40})).alerts
    assert (alert.rule, 0 < alert.detected_at - NOW - 9 - SILENCE < 3) == ("residue_read", True)


@pytest.mark.parametrize("trouble", [{"ends": 30}, {"stall": (0, 50), "ends": 60}, {"dies": 0}])
def test_what_no_late_event_can_overturn_goes_out_at_once_and_only_once(trouble):
    links = fleet(DIRTY_READ, bystander={"ends": inf if "dies" in trouble else 0} | trouble)
    (alert,) = damage(deliver(links, after_each=Driver.reload).alerts)
    assert (alert.rule, alert.detected_at - NOW < 2.8) == ("contaminated_read", True)


def test_a_wait_for_an_ancestor_does_not_run_out_during_a_stall():
    text = """0 P fork; 0.2 R fork parent=P; 0.4 L write k a before=o; 0.6 R read k a
        0.8 R commit; 1 L undo k o before=a; 1.2 L abort; 20 P abort"""
    assert verdicts(fleet(text)) == verdicts(fleet(text, P={"stall": (10, 60)})) == []


@pytest.mark.parametrize("reports_progress", [True, False])
@pytest.mark.parametrize("ahead", [1.2, 2, 60, 7200])
def test_a_losers_clock_that_is_ahead_hides_no_dirty_read(ahead, reports_progress):
    links = fleet(DIRTY_READ, every={"reports_progress": reports_progress}, L={"ahead": ahead})
    alerts = deliver(links).alerts
    assert brief(alerts) == ["contaminated_read L R"]
    recorded = [replace(e, seq=k.clock(at), source=k.name) for k in links for at, e in k.acts]
    assert [(a.rule, a.id) for a in alerts_of(recorded)] == [(alerts[0].rule, alerts[0].id)]


def counting(rng):
    """Three processes take turns at a counter for 20 s, and half of their changes are undone."""
    lines, value = [], 5
    for turn in range(100):
        who, time, new = f"{turn}/{'ABC'[turn % 3]}", turn / 5, value + rng.choice([-1, 1])
        lines.append(
            f"{time} {who} read k {value}; {time + 0.01} {who} write k {new} before={value}"
        )
        if rng.random() < 0.5:
            lines.append(
                f"{time + 0.02} {who} undo k {value} before={new}; {time + 0.03} {who} abort"
            )
        else:
            lines.append(f"{time + 0.02} {who} commit")
            value = new
    return ";".join(lines)


@pytest.mark.parametrize("step", [-3600, -2, 2, 3600])
def test_a_clock_that_is_stepped_is_followed(step):
    assert verdicts(fleet(counting(random.Random(0)), B={"step": (10.1, step)})) == []


@pytest.mark.parametrize("ahead", [-3600, -2, 2, 3600])
def test_the_clock_of_a_sender_that_reports_no_progress_is_measured_too(ahead):
    links = fleet(counting(random.Random(0)), B={"ahead": ahead, "reports_progress": False})
    alerts = deliver(links).alerts
    assert damage(alerts) == []
    assert all(alert.detected_at < NOW + 5 for alert in alerts if ahead < 0)
    assert alerts == [] or ahead < 0


@pytest.mark.parametrize("known", ["", "p0 - read k 100; +5000;"])
def test_a_read_of_a_value_that_nobody_has_written_yet_is_not_forgotten(known):
    early = f"{known} p1 R read k 1; p1 R commit; +3600000; p2 L write k 1 before=100"
    lost, kept = "p2 L undo k 100 before=1; p2 L abort", "p2 L commit"
    assert brief(Driver().judge(reported(f"{early}; {lost}"))) == ["unproven_order L"]
    assert Driver().judge(reported(f"{early}; {kept}")) == []


def test_events_that_are_sent_again_are_known_after_the_clock_was_stepped():
    links = fleet(
        "1 A write k a before=o; 1.1 A undo k o; 1.2 A abort", A={"step": (3, 50), "ends": 9}
    )
    driver = Driver()
    records = list(links[0].records("ns"))
    again = [event for _, batch in links[0].records("ns") for event in batch if event.branch]
    for at, batch in [*records[:-1], (records[-1][0], again), records[-1]]:
        driver.partition.arrive([batch], at, at)
    driver.now = records[-1][0]
    assert (driver.wait(10), driver.partition.stats.repeats) == ([], 3)


def test_restarts_and_saved_memory_change_no_alert():
    for seed in range(12):
        execution, rng = Execution(seed, False, telling=True, without=BLIND), random.Random(seed)

        def meddle(driver, rng=rng):
            rng.choice([driver.reload, driver.save, driver.partition.drop_copies, *[int] * 9])()

        steady, meddled = (
            deliver(troubled(execution, random.Random(seed), seed % 3 == 0), after_each=action)
            for action in (id, meddle)
        )
        assert sorted(a.id for a in meddled.alerts) == sorted(a.id for a in steady.alerts), seed
        meddled.save()
        assert not meddled.rows["held"]


def beat(driver, source, namespace="ns", lag=0.0, ahead=0.0):
    seq = round((driver.now - lag + ahead) * 1e6)
    event = Event(namespace, "presence", seq=seq, source=source, status="alive")
    driver.partition.arrive([[event]], driver.now, driver.now)


def test_a_stalled_source_delays_only_its_own_namespaces_and_only_within_the_budget():
    driver, leftover = Driver(), "A write k a; A abort"
    beat(driver, "stalled")
    driver.wait(1)
    filler = history("- read j;" * 2000, first_seq=10)
    alerts = driver.judge(history(leftover) + filler + history(leftover, "other"))
    assert [(alert.namespace, alert.rule) for alert in alerts] == [("other", "incomplete_undo")]
    assert (driver.partition.held, driver.partition.behind) == (2002, 1)
    driver.send(history("A write k a", "other", 10))
    assert brief(driver.squeeze(store=100_000)) == ["evidence_gap A"]
    assert driver.partition.held == 1


def test_a_source_that_never_catches_up_is_not_waited_for_for_ever():
    driver = Driver()
    beat(driver, "stuck")
    driver.wait(1)
    driver.send(history("A write k a; A abort"))
    while not driver.wait(5):
        beat(driver, "stuck", lag=driver.now - NOW)
    assert brief(driver.alerts) == ["evidence_gap A"]
    assert LONGEST_HOLD < driver.now - NOW < LONGEST_HOLD + 10


def test_each_dead_process_is_one_incident_however_many_namespaces_it_had():
    driver = Driver()
    for pod in "abcd":
        for number in range(12):
            beat(driver, pod, f"ns{number}")
    for _ in range(10):
        driver.wait(10)
        beat(driver, "lives", "elsewhere")
    assert (len(driver.alerts), len({alert.incident for alert in driver.alerts})) == (48, 4)


def test_the_roster_and_doctor_show_a_clock_that_is_off_and_a_source_that_is_behind():
    driver = Driver()
    beat(driver, "stalled")
    driver.wait(20)
    beat(driver, "hasty", ahead=2)
    roster = summarise(driver.partition.sources.listing(driver.now), driver.now)
    shown = {each.name: (each.clock_ahead, each.behind) for each in roster.namespaces[0].sources}
    assert shown == {"stalled": (0, 20), "hasty": (2, 0)}
    said = str(list(examine_fleet(roster)))
    assert "(alive, clock 2.0 s ahead)" in said
    assert 'the last 20 s of "stalled" have not arrived' in said


@pytest.mark.parametrize("after_each", [id, Driver.reload])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("late", [5, 60])
def test_a_process_that_is_stalled_from_its_start_is_waited_for(late, exact, after_each):
    links = fleet(SALE.format(5), exact, R={"ends": 9}, W={"stall": (-9, 5 + late)})
    assert deliver(links, after_each=after_each).alerts == []


@pytest.mark.parametrize("seed", range(8))
def test_so_it_is_on_a_busy_counter_from_its_first_change_that_shows(seed):
    """The turns that it undid before then left no sign, so they come too late."""
    links = fleet(counting(random.Random(seed)), B={"stall": (-9, 40)})
    ends = [event.op for _, event in links[0].acts if event.op in ("commit", "abort")]
    alerts = deliver(links).alerts
    assert {(alert.rule, alert.culprit) for alert in alerts} <= {("evidence_gap", "B")}
    assert len(alerts) <= ends.index("commit")
    assert len({alert.incident for alert in alerts}) <= 1


@pytest.mark.parametrize("seed", [0, 1, 2, 30, 35])
def test_where_strangers_are_no_longer_waited_for_their_counter_is_not_damage(seed):
    unreported = "-200 Q/A read j 1; -199 Q/A read j 2; -198 Q/A commit;"
    turns = unreported + counting(random.Random(seed))
    assert damage(deliver(fleet(turns, A={"starts": -201}, B={"stall": (-9, 40)})).alerts) == []


def test_slow_replies_on_a_quiet_counter_delay_its_namespace_only_once():
    """V's reply takes 0.3 s, so its write is stamped after the two that followed it."""
    turns = (
        f"{at}.1 W{at}/A write k 5 before=6; {at}.15 W{at}/A write k 6 before=5;"
        f"{at}.2 W{at}/A commit; {at}.3 V{at}/B write k 6 before=5; {at}.31 V{at}/B commit;"
        f"{at + 9} X{at}/A write k 5 before=6; {at + 9}.1 X{at}/A commit"
        for at in (10, 200)
    )
    text = (
        f"0 A write k 5; 0.1 A commit; {';'.join(turns)}; 210 L write j a before=o; 210.1 L abort"
    )
    (alert,) = (each for each in deliver(fleet(text)).alerts if each.event_class != "hazard")
    assert (alert.rule, alert.detected_at - NOW < 220) == ("incomplete_undo", True)


def test_a_writer_that_never_reports_is_waited_for_once():
    looks = "0 R read j 1; 1 R read j 2; 100 R read j 3; 100.1 R write k a before=o; 100.2 R abort"
    (alert,) = deliver(fleet(looks)).alerts
    assert (alert.rule, alert.detected_at - NOW < 103) == ("incomplete_undo", True)


@pytest.mark.parametrize("late", [3, 60])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_late_cover_by_a_sender_that_reports_no_progress_leaves_no_leftover(is_named, late):
    driver = Driver()
    early, write, abort, cover = (
        reported(text, start)
        for text, start in (
            ("p2 - write j 1", 0),
            ("p1 L write k a before=o", 5000),
            ("p1 L abort", 7000),
            ("p2 - write k b before=a", 6000),
        )
    )
    for pause, (event,) in ((0, early), (5, write), (2, abort), (late, cover)):
        driver.wait(pause)
        driver.send([event if is_named or event.source == "p1" else replace(event, source=None)])
    assert driver.alerts + driver.wait(200) == []


@pytest.mark.parametrize(("heard_after", "paged_by"), [(2, 5), (inf, SILENCE + 3)])
def test_a_leftover_waits_only_until_such_a_sender_is_heard_or_given_up(heard_after, paged_by):
    driver = Driver()
    driver.send(reported("p2 - write j 1; p1 L write k a before=o; p1 L abort"))
    if heard_after < inf:
        driver.wait(heard_after)
        driver.send(reported("p2 - read j 1", 2000))
    driver.wait(200)
    (alert,) = driver.alerts
    assert (alert.rule, alert.detected_at - NOW < paged_by) == ("incomplete_undo", True)
