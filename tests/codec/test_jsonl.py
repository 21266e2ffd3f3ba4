import io
import json
import random
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from monitor.codec.avro import decode_events, encode_events
from monitor.codec.jsonl import (
    BadLine,
    event_from_dict,
    event_to_json,
    parse_event,
    parse_json,
    read_events,
)
from monitor.codec.validate import MAX_LINE_CHARS, InvalidEvent, validate
from monitor.model.event import Event
from tests.codec.samples import EVENTS, SEEDED, is_valid, mutate, valid_events

WRITE = Event("n", "write", "r", "b", key="k")
LINES = [event_to_json(event) for event in EVENTS]


def line(**changes):
    fields = {"namespace": "n", "op": "write", "run": "r", "branch": "b", "key": "k"}
    return json.dumps(fields | changes, ensure_ascii=False)


def raw(text):
    return line()[:-1] + ", " + text + "}"


def read(data, **limits):
    return [item for _, item in read_events(io.BytesIO(data), **limits)]


@SEEDED
@given(valid_events)
def test_events_come_back_as_they_were_by_either_path(event):
    text = event_to_json(event)
    assert len(text.splitlines()) == 1
    assert parse_event(text) == event_from_dict(parse_json(text)) == event


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\n".join(LINES) + "\n",
        "\r\n".join(LINES) + "\r\n",
        "\r".join(LINES),
        "\n\n  \n" + "\n\t\n".join(LINES) + "\n\n",
        "".join(f"\ufeff  {each} \n" for each in LINES),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "joined files with boms"],
)
def test_files_as_people_save_them(text):
    assert read(text.encode()) == EVENTS


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        (line(op=" WRITE"), {}),
        (line(digest=None, irreversible=None, seq=None, labels=None, other=None), {}),
        (line(labels={}), {}),
        (line(seq="17", generation=" -3 "), {"seq": 17, "generation": -3}),
        (line(seq=17.0), {"seq": 17}),
        (raw('"seq": 1.798700000123456789e18'), {"seq": 1798700000123456789}),
        (line(run=7, branch=0, key=2**70), {"run": "7", "branch": "0", "key": str(2**70)}),
        (raw('"digest": 1.10'), {"digest": "1.10"}),
        (line(irreversible="TRUE"), {"irreversible": True}),
        (line(irreversible="false"), {}),
        (line(irreversible=1), {"irreversible": True}),
        (line(ts="2027-01-01T01:00:00.5+01:00"), {"ts": 1798761600.5}),
        (line(ts="2027-01-01t00:00:00.123456789z"), {"ts": 1798761600.123456}),
        (line(ts="2027-01-01 00:00:00"), {"ts": 1798761600.0}),
        (line(ts="1798761600"), {"ts": 1798761600.0}),
        (line(ts=1798761600000), {"ts": 1798761600000.0}),
        (line(labels={"v": 2, "on": True, "x": None}), {"labels": {"v": "2", "on": "true"}}),
        (line(key="a\u2028b\x85 🦊"), {"key": "a\u2028b\x85 🦊"}),
        (line(key=" 007 "), {"key": " 007 "}),
        (line(key="é" * 2048), {"key": "é" * 2048}),
    ],
    ids=lambda value: value[60:110] if isinstance(value, str) else "",
)
def test_values_as_people_type_them(text, meant):
    assert read(text.encode()) == [replace(WRITE, **meant)]


def test_ignored_fields_are_named():
    ignored = []
    assert parse_event(line(degest="d", position=3), ignored.append) == WRITE
    assert parse_event(line(count=3), ignored.append) == WRITE
    assert ignored == ["degest", "position on write", "count on write"]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf", b"\r\n  "])
def test_an_array_gives_what_its_lines_do(indent, start):
    text = json.dumps([json.loads(each) for each in LINES], indent=indent).replace("\n", "\r\n")
    assert read(start + text.encode()) == EVENTS


def test_an_array_may_be_longer_than_a_line_and_may_be_empty():
    count = MAX_LINE_CHARS // len(line()) + 1
    assert read(f"[{','.join([line()] * count)}]".encode()) == [WRITE] * count
    assert read(b" [ ]\n") == []


def test_the_faults_of_an_array_are_named():
    assert read(f"[{line()}, 17]".encode()) == [
        WRITE,
        BadLine(2, "item 2 of the array: an event is a JSON object, and this is a bare value"),
    ]
    assert "truncated" in read(f"[{line()},".encode())[0].cause
    assert read(f"[INFO] started\n{line()}".encode())[1] == WRITE
    (refusal,) = read(f"[{line()},\n{line()}]".encode(), max_array_chars=100)
    assert "limit of 100 characters" in refusal.cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hello", "not valid JSON: invalid character (byte 0): hello"),
        (line(ts=float("nan")), "NaN}"),
        (line()[:-5], "not valid JSON"),
        (line() + line(), "not valid JSON: trailing"),
        (line() + ",", "a line of its own"),
        ("{", "a line of its own"),
        (f"[{line()}]", "this is an array"),
        ("17", "this is a bare value"),
        (line(op=None), "op is missing"),
        (line(op="rollback"), 'op "rollback" is not one of fork, read'),
        (line(op="\x1b[2J" * 999), r'op "\x1b[2j'),
        (line(namespace=None), "namespace is missing"),
        (line(namespace=""), "namespace is missing or empty"),
        (line(branch=None), "branch is missing"),
        (line(run="", branch=""), "leave both out for an outsider"),
        (line(op="commit", run=None, branch=None), "commit needs a run and a branch"),
        (line(key=None), "write needs a key"),
        (line(op="read", key=None), "read needs a key or a prefix"),
        (line(op="restore", prefix="p"), "not both"),
        (line(op="undo", key=None, prefix="p", digest="d"), 'only have the digest ""'),
        (line(op="advance"), "advance needs a position"),
        (line(op="replay"), "replay needs expected"),
        (line(op="abort", key=None, count=-1), "count cannot be negative"),
        (line(seq=1.5), "seq must be a whole number, not 1.5"),
        (line(seq="1,000"), 'seq must be a whole number, not "1,000"'),
        (line(seq=True), "seq must be a whole number, not true"),
        (line(seq="NaN"), "seq must be a whole number"),
        (line(seq=2**63), "seq does not fit"),
        (line(generation=-(2**63) - 1), "generation does not fit"),
        (line(op="advance", position=2**64), "position does not fit"),
        (line(op="abort", key=None, count=2**63), "count does not fit"),
        (line(seq="1e999999999"), "seq does not fit"),
        (raw('"seq": ' + "9" * 100_000), "out of range"),
        (raw('"x": 1e99999999999999999999'), "out of range"),
        (line(key=["k"]), "key must be text, not an array"),
        (line(digest=False), "digest must be text, not false"),
        (line(irreversible="maybe"), "irreversible must be true or false"),
        (line(ts="01/02/2027"), "ts must be an RFC 3339 time or epoch seconds"),
        (line(ts="inf"), "ts must be a finite number"),
        (line(labels="a=b"), "labels must be an object"),
        (line(labels={"a": {}}), "a label must be text"),
        (line(labels={str(n): "" for n in range(65)}), "65 labels; the limit is 64"),
        (line(labels={"a": "v" * 8192}), "labels take 8,193 bytes"),
        (line(run="r" * 1025), "run is 1,025 bytes long; the limit is 1,024"),
        (line(run="🦊" * 257), "run is 1,028 bytes long"),
        (line(key="k" * 500_000), "key is 500,000 bytes long; the limit is 4,096"),
        (raw('"digest": "\\ud800"'), "not valid JSON"),
        (raw('"x": ' + "[" * 64 + "]" * 64), "nested more than 64 levels"),
        ("[" * 1_000_000, "nested more than 64 levels"),
        (line(x="x" * MAX_LINE_CHARS), "longer than the limit of 1,048,576"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_briefly_and_the_next_is_read(text, cause):
    first, bad, last = read(f"{line()}\n\n{text}\n{line()}".encode())
    assert first == last == WRITE
    assert bad.number == 3
    assert cause in bad.cause
    assert bad.cause.isprintable()
    assert len(bad.cause) < 200


def test_input_at_the_limits_is_taken():
    padded = line(x="x" * (MAX_LINE_CHARS - len(line(x=""))))
    deep = raw('"x": ' + "[" * 63 + "]" * 63)
    assert read(f"{padded}\r\n{deep}\n{padded}".encode()) == [WRITE] * 3


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_other_encodings_are_refused_rather_than_misread(encoding):
    (bad,) = read(line(key="café").encode(encoding))
    assert "save the file as UTF-8" in bad.cause


def test_an_enormous_line_is_never_held_in_memory():
    data = b"x" * 64 * 2**20 + b"\n" + line().encode()
    tracemalloc.start()
    bad, good = read(data)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (bad.number, good) == (1, WRITE)
    assert peak < 8 * 2**20


def assert_sound(item):
    """Whatever is accepted is valid and survives Kafka; whatever is not is safe to print."""
    if isinstance(item, BadLine):
        assert item.cause.isprintable()
        assert len(item.cause) < 500
    else:
        assert decode_events(encode_events([validate(item)])) == [item]


def test_mutated_lines():
    rng = random.Random(4)
    fragments = [b'"', b"\\u", b"null", b"1e999", b"-", b"[", b"{}", b"\0", b"\xff", b"9" * 25]
    lines = (mutate(rng.choice(LINES).encode(), rng, fragments) for _ in range(20_000))
    items = read(b"\n".join(lines))
    for item in items:
        assert_sound(item)
    assert 1000 < sum(isinstance(item, Event) for item in items) < 19_000


_json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)


@SEEDED
@given(st.sampled_from(LINES), _json_values)
def test_any_value_in_any_field(text, value):
    for name in Event.__struct_fields__:
        (item,) = read(json.dumps(json.loads(text) | {name: value}).encode())
        assert_sound(item)


@pytest.mark.parametrize(
    "changes",
    [{"key": 1}, {"seq": "1"}, {"seq": True}, {"irreversible": 1}, {"ts": "now"}, {"count": 1}],
    ids=str,
)
def test_events_built_by_code_are_checked_for_type(changes):
    assert not is_valid(replace(WRITE, **changes))


def test_a_file_name_that_is_not_text_is_refused():
    with pytest.raises(InvalidEvent, match="surrogate"):
        validate(replace(WRITE, key="bad\udcff"))


def test_lines_keep_their_numbers_however_many_are_read_at_once():
    lines = [line(seq=number) for number in range(1, 3001)]
    lines[1499], lines[2499] = "", line(seq=2**63)
    found = dict(read_events(io.BytesIO("\r\n".join(lines).encode())))
    assert found.pop(2500) == BadLine(2500, "seq does not fit in a signed 64-bit integer")
    assert {number: event.seq for number, event in found.items()} == {
        number: number for number in range(1, 3001) if number not in (1500, 2500)
    }


def test_reading_many_lines_at_once_changes_no_result():
    rng = random.Random(5)
    fragments = [b'"count":1,', b'"labels":{},', b'"shift":1,', b"9" * 19, b"x" * 1025, b"null"]
    for _ in range(5000):
        data = mutate(rng.choice(LINES).encode(), rng, fragments)
        text = data.decode(errors="surrogateescape")
        if text.startswith("{") and "\n" not in text and "\r" not in text:
            try:
                alone = parse_event(text)
            except InvalidEvent as error:
                alone = BadLine(1, str(error))
            assert read(data) == [alone]


@pytest.mark.parametrize(
    "odd",
    [
        {"ts": "2027-01-15 08:00:00z"},
        {"ts": "17.5"},
        {"ts": "nan"},
        {"ts": "tomorrow"},
        {"host": {"a": [{"b": 1}]}},
        {"shift": 5},
        {"position": 5},
        {"zone": "b"},
        {"seq": 2**63},
    ],
)
def test_lines_with_dates_and_unknown_fields_are_read_as_each_would_be_alone(odd):
    usual = {"ts": "2027-01-15T09:00:00.25+01:00", "host": "agent-7", "labels": {"team": "ads"}}
    lines = [line(**usual | (odd if number % 500 == 1 else {})) for number in range(1200)]
    ignored, ignored_alone = set(), set()
    together = [
        found for _, found in read_events(io.BytesIO("\n".join(lines).encode()), ignored.add)
    ]
    alone = [read(text.encode(), on_ignored=ignored_alone.add)[0] for text in lines]
    assert [getattr(each, "cause", each) for each in together] == [
        getattr(each, "cause", each) for each in alone
    ]
    assert (together[-1].ts, ignored) == (1_800_000_000.25, ignored_alone)
