"""The verdicts on effects, as `check` gives them."""

import pytest
from msgspec.structs import replace

from monitor.codec.jsonl import parse_event
from monitor.codec.validate import InvalidEvent
from monitor.engine.engine import Engine
from monitor.engine.rules.deeds import to_compensate
from monitor.engine.state.deeds import MOST_CALLS
from tests.effects.histories import calls
from tests.engine.histories import NOW, alerts_of, brief, proves_itself

B, C = "B fork retry_of=A;", "C fork retry_of=B;"
REPEAT = ["repeated_effect B"]
VERDICTS = {
    "both commit": (f"A pays; A commit; {B} B pays; B commit", REPEAT),
    "the retry is the first to pay": (
        f"{B} B pays; B commit; A fork; A pays; A abort",
        ["repeated_effect A"],
    ),
    "both lose, so the one to keep is unwanted too": (
        f"A pays; A abort; {B} B pays; B abort",
        ["irreversible_effect B", *REPEAT],
    ),
    "the hedge loses, and then the first": (
        f"A pays; {B} B pays; B abort; A abort",
        ["irreversible_effect B", *REPEAT],
    ),
    "the retry keeps it": (f"A pays; A abort; {B} B keeps; B commit", []),
    "it keeps one with a key": (f"A pays k1; A abort; {B} B keeps; B commit", []),
    "it keeps one that was only sent": (f"A sends; A abort; {B} B keeps; A pays; B commit", []),
    "the third keeps it": (f"A pays; A abort; {B} B keeps; B abort; {C} C keeps; C commit", []),
    "it keeps it and loses": (f"A pays; A abort; {B} B keeps; B abort", ["irreversible_effect A"]),
    "it keeps it and refunds": (f"A pays; A abort; {B} B keeps; B undo pay; B abort", []),
    "it keeps it and pays": (f"A pays; A abort; {B} B keeps; B pays; B commit", REPEAT),
    "it keeps one of two": (
        f"A pays; A abort; {B} B pays; B abort; {C} C keeps; C commit",
        REPEAT,
    ),
    "it keeps what nobody did": (f"A fails; A abort; {B} B keeps; B abort", []),
    "it keeps other arguments": (
        f"A pays; A abort; {B} B write pay usd41 irreversible status=kept; B commit",
        ["irreversible_effect A"],
    ),
    "a sibling cannot keep it": ("A pays; A abort; B keeps; B commit", ["irreversible_effect A"]),
    "at a distance": (
        f"A pays; A abort; {B} B abort; {C} C pays; C commit",
        ["repeated_effect C"],
    ),
    "two retries of one that never came here": (
        "B fork retry_of=A; C fork retry_of=A; B pays; C pays; B commit; C commit",
        ["repeated_effect C"],
    ),
    "the link comes last": (
        f"A pays; A commit; {C} C pays; C commit; {B} B abort",
        ["repeated_effect C"],
    ),
    "the links come before any deed": (
        f"A fork; {B} B abort; A pays; A commit; {C} C pays; C commit",
        ["repeated_effect C"],
    ),
    "numbered attempts, with those in between unseen": (
        "t/attempt-2 fork retry_of=attempt-1; t/attempt-2 pays; t/attempt-2 commit;"
        "t/attempt-9 fork retry_of=attempt-8; t/attempt-9 pays; t/attempt-9 commit",
        ["repeated_effect attempt-9"],
    ),
    "numbered attempts at different work": (
        "x-attempt-1 pays; x-attempt-1 commit;"
        "y-attempt-3 fork retry_of=y-attempt-2; y-attempt-3 pays; y-attempt-3 commit",
        [],
    ),
    "by their children": (
        f"A fork; a fork parent=A; a pays; a commit; A abort; {B}"
        "b fork parent=B; c fork parent=b; c pays; c commit; b commit; B commit",
        ["repeated_effect c"],
    ),
    "a child that is heard before its parent": (
        f"A pays; A commit; b fork parent=B; b pays; b commit; {B} B commit",
        ["repeated_effect b"],
    ),
    "a retry under the same name": (
        "A fork; A pays; A commit; A fork retry_of=A; A pays; A commit",
        ["repeated_effect A"],
    ),
    "a name that new work has taken": (
        f"A fork; A pays; A commit; A fork; A abort; {B} B pays; B commit",
        [],
    ),
    "a reply that comes after the abort": (
        f"A sends; A abort; {B} B pays; B commit; A pays",
        ["repeated_effect A"],
    ),
    "different idempotency keys": (f"A pays k1; A abort; {B} B pays k2; B commit", REPEAT),
    "a key on only one": (f"A pays; A abort; {B} B pays k1; B commit", REPEAT),
    "a third call that the receiver drops": (
        f"A pays; A abort; {B} B pays k1; B abort; {C} C pays k1; C commit",
        REPEAT,
    ),
    "compensated only after the second": (
        f"A pays; {B} B pays; A undo pay; A abort; B commit",
        REPEAT,
    ),
    "one of two calls is compensated": (
        f"A pays; A pays; A undo pay partial; A abort; {B} B pays; B commit",
        ["duplicate_effect A", *REPEAT],
    ),
    "a second undo leaves the hedge's call alone": (
        f"A pays; A undo pay; {B} B pays; A undo pay; A abort; B abort",
        ["irreversible_effect B"],
    ),
    "the earlier outcome is unknown": (
        f"A sends; A abort; {B} B sends; B pays; B commit",
        ["possible_repeat B"],
    ),
    "the later outcome is unknown": (
        f"A pays; A commit; {B} B sends; B commit",
        ["possible_repeat B"],
    ),
    "the earlier attempt lost events": (
        f"A pays; A abort count=2; {B} B pays; B commit",
        ["evidence_gap A", "possible_repeat B"],
    ),
    "one branch, twice": ("A sends; A pays; A sends; A pays; A commit", ["duplicate_effect A"]),
    "one branch, after a lost reply": (
        "A sends; A sends; A pays; A commit",
        ["duplicate_effect A"],
    ),
    "one branch, with one key": ("A sends k1; A sends k1; A pays k1; A commit", []),
    "one branch, with other arguments": ("A pays; A write pay usd9 irreversible; A commit", []),
    "one call": ("A sends; A pays; A commit", []),
    "an outcome that leaves out what was sent": (
        f"A sends k1; A write pay irreversible; A abort; {B} B pays k1; B commit",
        [],
    ),
    "one key, and the retry survives": (f"A pays k1; A abort; {B} B pays k1; B commit", []),
    "one key, and the first died": (f"A sends k1; {B} B pays k1; B commit", []),
    "one died after it was declined": ("A sends; A fails", []),
    "one key, and the first survives": (f"A pays k1; {B} B pays k1; B abort; A commit", []),
    "one key, and another run survives": ("A pays k1; A abort; s/B pays k1; s/B commit", []),
    "one key, and all lose": (
        f"A sends k1; A abort; {B} B pays k1; B abort; {C} C pays k1; C abort",
        ["irreversible_effect B"],
    ),
    "one key, and the survivor was declined": (
        f"A pays k1; A abort; {B} B sends k1; B fails k1; B commit",
        ["irreversible_effect A"],
    ),
    "one key, compensated once": (
        f"A pays k1; A abort; {B} B pays k1; B undo pay partial; B abort",
        [],
    ),
    "the first failed": (f"A sends; A fails; A abort; {B} B pays; B commit", []),
    "the second failed": (f"A pays; A commit; {B} B sends; B fails; B abort", []),
    "a failure does not take back an earlier call": (
        "A pays; A fails; A abort",
        ["irreversible_effect A"],
    ),
    "compensated after the abort": (f"A pays; A abort; A undo pay; {B} B pays; B commit", []),
    "compensated by the retry": (f"A pays; A abort; {B} B undo pay; B pays; B commit", []),
    "compensated by a parent, by prefix": (
        "P fork; A fork parent=P; A pays; P undo prefix=pa; P abort",
        [],
    ),
    "different runs": ("A pays; A commit; s/B fork retry_of=A; s/B pays; s/B commit", []),
    "a later turn": (
        "P fork; A fork parent=P; A pays; A commit; B fork parent=P; B pays; B commit; P commit",
        [],
    ),
    "two children of one retry": (
        f"{B} x fork parent=B; x pays; x commit; y fork parent=B; y pays; y commit; B commit",
        [],
    ),
    "two tool calls that were discovered in one turn": (
        "T fork discovered=1; x fork parent=T discovered=1; x pays; x commit;"
        "y fork parent=T discovered=1; y pays; y commit; T commit",
        ["duplicate_effect y"],
    ),
    "two turns that were discovered in a declared chat": (
        "T fork; x fork parent=T discovered=1; x pays; x commit;"
        "y fork parent=T discovered=1; y pays; y commit; T commit",
        [],
    ),
    "outsiders": ("- pays; - pays", []),
    "a loser's call is only sent": ("A sends; A abort", ["unconfirmed_effect A"]),
    "and is then declined": ("A sends; A abort; A fails", []),
    "and is then answered": ("A sends; A abort; A pays", ["irreversible_effect A"]),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_verdict(name):
    text, expected = VERDICTS[name]
    alerts = alerts_of(calls(text))
    assert brief(alerts) == expected
    if "lost events" not in name:
        assert all(map(proves_itself, alerts))


def test_it_says_how_often_by_whom_and_what_to_compensate():
    text = f"A pays; A commit; {B} B sends; B abort; {C} C pays; C abort; D fork retry_of=C; D pays"
    *_, last = (a for a in alerts_of(calls(text)) if a.rule == "repeated_effect")
    assert last.summary == (
        '"pay" was done 3 times, by "A", "C" and "D", and perhaps by "B"; '
        'compensate what "C" and "D" did, and do not retry.'
    )
    assert (last.retry, last.action, last.severity) == ("never", "compensate", "critical")
    assert (last.evidence[last.cause].branch, last.evidence[last.effect].branch) == ("D", "C")


def test_a_loser_with_a_key_is_not_simply_told_to_cancel_the_only_payment():
    [alert] = alerts_of(calls("A pays k1; A abort"))
    assert "finish the work with the same idempotency key" in alert.summary


def test_each_deed_that_one_retry_repeats_is_named():
    mails = ";".join(f"X write mail/{n} m irreversible" for n in range(30))
    text = f"{mails.replace('X', 'A')}; A abort; {B} {mails.replace('X', 'B')}; B commit"
    alerts = alerts_of(calls(text))
    assert sorted(a.keys for a in alerts) == sorted([f"mail/{n}"] for n in range(30))
    assert len({a.id for a in alerts}) == 30


def test_attempts_in_different_processes_are_one_incident():
    text = """A fork run_id=a; A pays; A abort; B fork retry_of=A run_id=b; B pays; B abort
        C fork retry_of=B run_id=c; x fork parent=C run_id=c; x pays; x commit; C abort"""
    alerts = alerts_of(calls(text))
    assert brief(alerts) == ["irreversible_effect x", *REPEAT, "repeated_effect x"]
    assert len({alert.incident for alert in alerts}) == 1


def by_clocks(text, micros):
    events = calls(text)
    return [replace(e, seq=10**15 + n * micros, source=e.branch) for n, e in enumerate(events)]


def test_hedges_that_race_are_damage_in_either_order():
    events = by_clocks(f"A fork; {B} A sends; B sends; A pays; B pays; A commit; B commit", 10)
    assert [alert.rule for alert in alerts_of(events)] == ["repeated_effect"]


@pytest.mark.parametrize(("micros", "expected"), [(1000, []), (500_000, REPEAT)])
def test_a_compensation_counts_as_earlier_within_the_clocks_skew(micros, expected):
    events = by_clocks(f"A pays; {B} B pays; A undo pay; A abort; B commit", micros)
    assert brief(alerts_of(events)) == expected


def test_of_three_losers_in_three_processes_each_is_to_be_compensated():
    text = f"A pays; A abort; {B} B pays; B abort; {C} C pays; C abort"
    alerts = alerts_of(by_clocks(text, 500_000))
    assert brief(alerts) == ["irreversible_effect C", *REPEAT, "repeated_effect C"]
    assert 'compensate what "A" and "B" did' in alerts[-1].summary


def test_past_the_limit_on_calls_a_retry_is_unverified():
    others = ";".join(f"t{n} pays; t{n} commit" for n in range(MOST_CALLS))
    events = calls(f"A pays; A commit; {others}; {B} B pays; B commit")
    assert brief(alerts_of(events)) == ["evidence_gap B"]


@pytest.mark.parametrize(
    ("text", "branches"),
    [
        (f"A pays; A commit; {B} B pays; B commit", ["B"]),
        (f"A pays; {B} B pays; A commit; B commit", ["A"]),
        (f"A pays; A commit; {B} B pays; B abort", ["B"]),
        (f"A pays; A abort; {B} B pays; B commit; A undo pay", []),
        (f"A pays k1; A abort; {B} B pays k1; B abort", ["A"]),
        (f"A pays k1; A abort; {B} B pays k1; B commit", []),
        ("A sends; A fails; A abort", []),
    ],
)
def test_what_is_left_to_compensate(text, branches):
    engine = Engine()
    for event in calls(text):
        engine.feed(event, NOW)
    left = to_compensate(engine.spaces["ns"], "r", "pay")
    assert [call.event.branch for call in left] == branches


WRITE = '{"namespace": "n", "op": "write", "key": "k", %s}'


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ('"status": "sent"', "must be irreversible"),
        ('"idempotency_key": "k"', "must be irreversible"),
        ('"irreversible": true, "status": "alive"', "not one of sent, done, failed"),
    ],
)
def test_bad_fields_are_refused(fields, cause):
    with pytest.raises(InvalidEvent, match=cause):
        parse_event(WRITE % fields)


def test_fields_as_people_type_them():
    event = parse_event(WRITE % '"irreversible": true, "status": " Sent", "idempotency_key": 17')
    assert (event.status, event.idempotency_key) == ("sent", "17")
