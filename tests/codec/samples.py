"""Values that use every field, and strategies for random valid ones."""

from hypothesis import settings
from hypothesis import strategies as st
from msgspec.structs import replace

from monitor.codec.avro import DeadLetter
from monitor.codec.validate import (
    MAX_KEY_BYTES,
    MAX_LABEL_BYTES,
    MAX_NAME_BYTES,
    InvalidEvent,
    validate,
)
from monitor.model.alert import MAX_EVIDENCE, MAX_INVALIDATE, MAX_KEYS, Alert, BranchName
from monitor.model.event import Event

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)

_A = {"namespace": "café/日本", "run": "run-1", "branch": "A"}
EVENTS_V1 = [
    Event(op="fork", seq=1, parent="root", generation=7, retry_of="A0", **_A),
    Event(op="read", seq=2, key="k", digest="d" * 64, snapshot=True, ts=1798700000.25, **_A),
    Event(op="read", seq=3, prefix="", inspect=True, labels={"team": "🦊", "": ""}, **_A),
    Event(op="write", seq=-4, key="k", digest="", before="d", generation=8, **_A),
    Event(op="write", seq=2**63 - 1, key="k", journal_key="j", irreversible=True, **_A),
    Event(op="advance", seq=1798700000123456, key="log", position=-(2**63), **_A),
    Event(op="undo", key="k", digest="d", **_A),
    Event(op="undo", prefix="dir/", digest="", **_A),
    Event(op="restore", key="k", generation=7, **_A),
    Event(op="restore", prefix="dir/", **_A),
    Event(op="replay", expected="s1", digest="s2", **_A),
    Event(op="commit", generation=9, count=64, **_A),
    Event(op="abort", count=0, **_A),
    Event(namespace="café/日本", op="write", key=""),
]
EVENTS_V2 = [
    *EVENTS_V1,
    Event(op="fork", seq=1798700000123457, source="host-1/4711", run_id="5eed", **_A),
    Event(op="undo", source="é", key="k", digest="d", before="", partial=True, **_A),
    Event(op="write", key="k", unordered=True, **_A),
    Event(op="abort", gap="a hook failed", **_A),
    Event("café/日本", "presence", source="host-1/4711", status="alive", digest="d"),
]
EVENTS = [
    Event(op="write", key="k", irreversible=True, status="sent", idempotency_key="i", **_A),
    Event(op="write", key="k", irreversible=True, status="failed", discovered=True, **_A),
    *(Event(op=op, discovered=True, **_A) for op in ("fork", "commit", "abort")),
    Event(op="replay", expected="s1", seq=7, source="host-1/4711", exact=True, **_A),
    *EVENTS_V2,
    Event("café/日本", "presence", source="host-1/4711", status="alive", seq=9, acked=8),
]
ALERT_V1 = Alert(
    id="0123456789abcdef0123456789abcdef",
    incident="fedcba9876543210",
    event_class="byzantine_rollback",
    rule="orphaned_effect",
    severity="critical",
    action="invalidate_subtree",
    namespace="café/日本",
    culprit="A",
    culprit_run="run-1",
    victim=None,
    victim_run=None,
    keys=["k", "j"],
    key_count=25,
    invalidate=[BranchName("run-1", "A")],
    invalidate_count=1,
    retry_safe=False,
    summary="A's restore erased an outsider's write.",
    evidence=EVENTS_V1,
    detected_at=1798700001.5,
    labels={"team": "🦊"},
    retry="never",
)
ALERT_V2 = replace(ALERT_V1, evidence=EVENTS_V2[:-1], cause=3, effect=0)
ALERT = replace(ALERT_V2, evidence=EVENTS[:-2])
DEAD_LETTER = DeadLetter(
    reason="the record is cut short or corrupt",
    topic="events",
    partition=3,
    offset=2**40,
    key=b"\xff",
    value=b"\x00\xc3\x01",
    size=3,
    failed_at=1798700002.0,
)

NAME, KEY = "n" * MAX_NAME_BYTES, "k" * MAX_KEY_BYTES
LARGEST = Event(
    *(NAME, "write", NAME, NAME, 2**62, KEY, NAME, NAME),
    generation=2**62,
    journal_key=KEY,
    irreversible=True,
    status="failed",
    idempotency_key=NAME,
    ts=1.0,
    source=NAME,
    labels={f"{n:02}": "v" * (MAX_LABEL_BYTES // 64 - 2) for n in range(64)},
)
LARGEST_ALERT = replace(
    ALERT,
    **dict.fromkeys(("namespace", "culprit", "culprit_run", "victim", "victim_run"), NAME),
    keys=[KEY] * MAX_KEYS,
    invalidate=[BranchName(NAME, NAME)] * MAX_INVALIDATE,
    invalidate_count=5000,
    summary="s" * 20_000,
    evidence=[LARGEST] * MAX_EVIDENCE,
    labels={f"{n}-{k}": v for n in range(MAX_EVIDENCE) for k, v in LARGEST.labels.items()},
)

_names = st.text(min_size=1, max_size=8) | st.text(min_size=60, max_size=70)
_texts = st.just("") | _names
_integers = st.integers(-(2**63), 2**63 - 1) | st.integers(-70, 70) | st.integers(2**47, 2**56)
_keyed = {"key": _texts}
_scanned = {"prefix": _texts}


def _op(op, required, **optional):
    common = {
        "seq": _integers,
        "source": _texts,
        "ts": st.floats(allow_nan=False, allow_infinity=False),
        "labels": st.dictionaries(_texts, _texts, min_size=1, max_size=3),
    }
    who = {"namespace": st.just("n"), "op": st.just(op), "run": _names, "branch": _names}
    fields = st.fixed_dictionaries(who | required, optional=common | optional)
    return fields.map(lambda given: Event(**given))


_flags = st.booleans()
_counts = st.integers(0, 2**63 - 1)
valid_events = st.one_of(
    _op("fork", {}, parent=_texts, generation=_integers, retry_of=_texts, run_id=_texts),
    _op("read", _keyed, digest=_texts, snapshot=_flags, inspect=_flags),
    _op("read", _scanned, snapshot=_flags),
    _op("read", _keyed, digest=_texts, since=_integers, expected=_texts),
    _op("write", _keyed, digest=_texts, since=_integers, partial=_flags),
    _op("write", _keyed, digest=_texts, before=_texts, journal_key=_texts, irreversible=_flags),
    _op("advance", _keyed | {"position": _integers}),
    _op("undo", _keyed, digest=_texts, before=_texts, partial=_flags),
    _op("undo", _scanned, digest=st.just("")),
    _op("restore", {}, key=_texts, generation=_integers),
    _op("replay", {"expected": _texts}, digest=_texts),
    _op("commit", {}, generation=_integers, count=_counts),
    _op("abort", {}, count=_counts, gap=_texts),
)


def is_valid(event):
    try:
        validate(event)
    except InvalidEvent:
        return False
    return True


def mutate(data, rng, fragments):
    """`data` with a few bytes changed, dropped or put in."""
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(data) + 1)
        insert = rng.choice((b"", rng.randbytes(1), rng.choice(fragments)))
        data[at : at + rng.choice((0, 1, 1, 3))] = insert
    return bytes(data)
