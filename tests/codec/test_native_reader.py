"""The reader in C gives what the one in Python gives, or leaves the record to it."""

import gc
import random
import sys

import pytest

from monitor.codec import avro
from monitor.codec.avro_reader import build_native_reader, build_reader
from tests.codec.samples import EVENTS, EVENTS_V1, mutate
from tests.codec.test_avro import FRAGMENTS

START = len(avro.EVENTS.header)


def native_reader(schema):
    return build_native_reader({schema.header: schema.document})


def mutants(records, count):
    rng = random.Random(4)
    return (mutate(rng.choice(records), rng, FRAGMENTS) for _ in range(count))


@pytest.mark.parametrize(("schema", "events"), [(avro.EVENTS, EVENTS), (avro.EVENTS_V1, EVENTS_V1)])
def test_both_readers_agree(schema, events):
    native, plain = native_reader(schema), build_reader(schema.document)
    records = [avro.encode_events([event], schema) for event in events]
    assert [native([record]) for record in records] == [[e] for e in events], "is it compiled?"
    accepted = 0
    for record in mutants([*records, avro.encode_events(events, schema)], 40_000):
        if (found := native([record])) is not None:
            assert (found, len(record)) == plain(record, START)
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
