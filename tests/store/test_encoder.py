"""The encoder in C writes what msgspec writes, byte for byte."""

import sys
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import msgpack
from msgspec.structs import replace

from monitor.engine.state.rows import OUTSIDER, Finding, Step
from monitor.engine.store import _encoder, encoding
from monitor.engine.store.encoding import encode_rows, encode_with_fingerprints, fingerprint
from monitor.model.event import Event
from tests.codec.samples import EVENTS, LARGEST, SEEDED

EDGES = [sign * 2**bits + by for bits in range(63) for by in (-1, 0, 1) for sign in (1, -1)]
TEXTS = [letter * size for letter in "xé" for size in (0, 31, 32, 255, 256, 9000, 70_000)]
PLAIN = [*EDGES, -(2**63), 2**63, 2**64 - 1, *TEXTS, None, True, False, 0.0, -1.5, inf, b"\0"]
seqs = st.none() | st.integers(-(2**63), 2**63 - 1)
labels = st.none() | st.dictionaries(st.text(max_size=3), st.text(max_size=3), max_size=4)
events = st.builds(
    replace, st.sampled_from([*EVENTS, LARGEST]), seq=seqs, key=st.text(), labels=labels
)


def step_of(event):
    return Step(2, "k", 0, event.seq, 1.5, 0, 2, 2, event.digest, event, erasers=(300, 70_000))


def test_every_kind_of_value_at_every_length():
    for value in (*PLAIN, PLAIN, *([7] * size for size in (0, 15, 16, 65_535, 65_536))):
        assert encode_rows(value) == msgpack.encode(value)


@SEEDED
@given(st.lists(events, max_size=20))
def test_rows_and_events(events):
    branches = [replace(OUTSIDER, first=each, second_fork=(5, each)) for each in events]
    rows = branches, [Finding(1, "read", 2, 3, 4, event=each) for each in events]
    for value in (rows, list(map(step_of, events))):
        assert encode_rows(value) == msgpack.encode(value)
    assert encode_with_fingerprints(events) == encoding._with_fingerprints(events)
    assert encode_with_fingerprints(events)[1] == b"".join(map(fingerprint, events))


def test_the_busiest_structs_are_not_left_to_msgspec():
    def refuse(value):
        raise AssertionError(value)

    rows = [OUTSIDER, step_of(Event("ns", "write", "r", "A", 2**50, "k", "v", ts=0.5))]
    assert _encoder.encode(refuse, rows) == msgpack.encode(rows)


@pytest.mark.parametrize("bad", [{"seq": 2**63}, {"count": 2**64}, {"key": "\ud800"}])
def test_a_value_that_cannot_be_written_raises_and_leaks_nothing(bad):
    good = list(EVENTS)

    def blocks_after_writing():
        for _ in range(300):
            encode_with_fingerprints(good), encode_rows(good)
            try:
                encode_with_fingerprints([*good, Event("ns", "read", **bad)])
            except (OverflowError, UnicodeError):
                continue
            pytest.fail("it was written")
        return sys.getallocatedblocks()

    before = blocks_after_writing()
    assert blocks_after_writing() - before < 50
