"""The reader in C gives what fastavro gives, or leaves the record to it."""

import gc
import random
import sys
from itertools import product
from math import inf

import pytest

from monitor.codec import avro
from monitor.codec.avro_reader import build_native_reader
from monitor.codec.validate import ALL_FIELDS
from monitor.model.event import Event
from tests.codec.samples import EVENTS, EVENTS_V1, EVENTS_V2, mutate
from tests.codec.test_avro import FRAGMENTS

pytestmark = pytest.mark.compiled


def native_reader(schema):
    return build_native_reader({schema.header: schema.document})


def mutants(records, count):
    rng = random.Random(4)
    return (mutate(rng.choice(records), rng, FRAGMENTS) for _ in range(count))


@pytest.mark.parametrize(
    ("schema", "events"),
    [(avro.EVENTS, EVENTS), (avro.EVENTS_V2, EVENTS_V2), (avro.EVENTS_V1, EVENTS_V1)],
)
def test_both_readers_agree(schema, events):
    native = native_reader(schema)
    records = [avro.encode_events([event], schema) for event in events]
    assert [native([record]) for record in records] == [[e] for e in events], "is it compiled?"
    accepted = 0
    for record in mutants([*records, avro.encode_events(events, schema)], 40_000):
        if (found := native([record])) is not None:
            assert found == avro._read_events(record)
            accepted += 1
    assert accepted > 2000


def test_it_keeps_nothing_of_what_it_reads_or_refuses():
    native = native_reader(avro.EVENTS)
    records = list(mutants([avro.encode_events([event]) for event in EVENTS], 3000))

    def blocks_after_reading():
        for record in records:
            native([record])
        gc.collect()
        return sys.getallocatedblocks()

    first, *_, last = (blocks_after_reading() for _ in range(11))
    assert last - first < 200


@pytest.mark.parametrize("op", ["read", "write", "advance", "undo", "restore", "commit"])
def test_a_shape_that_has_passed_vouches_for_no_other(op):
    native = native_reader(avro.EVENTS)
    choices = dict.fromkeys(("run", "branch", "key", "prefix", "digest", "before"), ("x", "", None))
    choices |= dict.fromkeys(("count", "position"), (1, 0, -1, None))
    choices |= {"namespace": ("ns", ""), "ts": (1.0, inf)}
    choices = {name: each for name, each in choices.items() if name in ALL_FIELDS[op]}
    refused = 0
    for values in product(*choices.values()):
        event = Event(op=op, **dict(zip(choices, values, strict=True)))
        try:
            record = avro.encode_events([event])
        except TypeError:
            continue  # the schema has no way to say it
        try:
            expected = avro._read_events(record)
        except avro.BadRecord:
            expected, refused = None, refused + 1
        assert [native([record]), native([record])] == [expected] * 2
    assert refused > 5


def test_one_bad_record_leaves_them_all_to_python():
    native, records = native_reader(avro.EVENTS), [avro.encode_events([each]) for each in EVENTS]
    assert native(records) == avro.decode_records(records) == list(EVENTS)
    for bad in (None, b"", records[0][:-1], records[0] + b"\0", b"\0" * 40):
        assert native([*records, bad, *records]) is None
        with pytest.raises(avro.BadRecord):
            avro.decode_records([*records, bad, *records])
