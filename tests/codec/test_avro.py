import io
import json
import random
import re
import tracemalloc
from itertools import product

import fastavro
import msgspec
import pytest
from avro.io import BinaryEncoder, DatumWriter
from avro.schema import parse
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict, replace

from monitor.codec import avro
from monitor.codec.avro import BadRecord, decode_events, encode_batches, encode_events
from monitor.codec.validate import (
    COMMON_FIELDS,
    MAX_RECORD_BYTES,
    OP_FIELDS,
    InvalidEvent,
    check_shape,
    validate,
)
from monitor.model.event import Event
from tests.codec.samples import (
    ALERT,
    ALERT_V1,
    DEAD_LETTER,
    EVENTS,
    KEY,
    LARGEST,
    LARGEST_ALERT,
    NAME,
    SEEDED,
    is_valid,
    mutate,
    valid_events,
)


def long(number):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, "long", number)
    return out.getvalue()


HEADER = avro.EVENTS.header
APACHE_SCHEMA = parse(json.dumps(avro.EVENTS.document))
WRITE = Event("n", "write", "r", "b", key="k")
FRAGMENTS = [long(n) for n in (0, 1, -1, 64, 2**31, 2**62, -(2**63))] + [b"\xff" * 11, b"\x80\x00"]


@SEEDED
@given(st.lists(valid_events, min_size=1, max_size=4))
def test_events_come_back_as_they_were(events):
    assert decode_events(encode_events([validate(event) for event in events])) == events


@SEEDED
@given(st.lists(valid_events, min_size=1, max_size=4))
def test_the_bytes_are_those_that_apache_avro_writes(events):
    assert encode_events(events) == written_by_apache(events)


def test_the_bytes_stay_right_while_remembered_values_come_and_go():
    events = [replace(WRITE, key=f"k{n % 9000}", ts=(0.0, -0.0, 1)[n % 3]) for n in range(20_000)]
    record = encode_events(events)
    assert record == avro.EVENTS.write(
        {"namespace": "n", "events": [("rollwatch.Write", asdict(event)) for event in events]}
    )


def written_by_apache(events):
    """Each event is written as its own op, since Apache's writer would take any op that fits."""
    out = io.BytesIO()
    encoder = BinaryEncoder(out)
    ops = APACHE_SCHEMA.fields_dict["events"].type.items.schemas
    encoder.write_utf8(events[0].namespace)
    encoder.write_long(len(events))
    for event in events:
        [(place, op)] = [each for each in enumerate(ops) if each[1].name.lower() == event.op]
        encoder.write_long(place)
        DatumWriter(op).write({name: getattr(event, name) for name in op.fields_dict}, encoder)
    encoder.write_long(0)
    return HEADER + out.getvalue()


def test_batches_keep_each_namespaces_order_and_the_size_limit():
    small = [replace(WRITE, namespace=f"n{n % 3}", seq=n) for n in range(4000)]
    events = small + [replace(validate(LARGEST), seq=n) for n in range(100)]
    batches = list(encode_batches(events))
    assert all(len(record) <= MAX_RECORD_BYTES for _, record in batches)
    assert all(decode_events(record) == batch for batch, record in batches)
    sent = [event for batch, _ in batches for event in batch]
    assert sent == sorted(events, key=lambda event: (event.namespace, event.seq))


def test_a_record_cannot_mix_namespaces():
    with pytest.raises(ValueError, match="one namespace"):
        encode_events([WRITE, replace(WRITE, namespace="other")])


def test_blocks_with_sizes_are_read_as_other_writers_make_them():
    item = encode_events([WRITE])[len(HEADER) + 3 : -1]
    blocks = long(-2) + long(2 * len(item)) + item * 2 + long(1) + item + long(0)
    assert decode_events(HEADER + b"\x02n" + blocks) == [WRITE] * 3


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (None, "empty"),
        (b"", "empty"),
        (b'{"namespace": "n"}', "not in Avro's single-object encoding"),
        (b"\0\0\0\1\2" + encode_events([WRITE])[10:], "Schema Registry .schema id 258"),
        (b"\xc3\x01" + bytes(8) + b"body", "unknown schema version 0000000000000000"),
        (avro.encode_alert(ALERT), "unknown schema version"),
        (encode_events([WRITE]) + b"\0", "corrupt"),
        (HEADER + b"\x02n\x00", "holds no events"),
        (HEADER + bytes(MAX_RECORD_BYTES), "the limit is 524,288"),
        (encode_events([replace(WRITE, key=KEY + "k")]), "key is 4,097 bytes"),
        (encode_events([replace(WRITE, namespace=NAME + "n")]), "namespace is 1,025 bytes"),
        (encode_events([replace(WRITE, namespace="")]), "namespace is missing"),
        (encode_events([replace(WRITE, run=None)]), "run is missing"),
        (encode_events([replace(WRITE, op="read", key=None)]), "needs a key or a prefix"),
        (encode_events([replace(WRITE, ts=float("nan"))]), "finite"),
        (encode_events([replace(WRITE, labels={"a": "v" * 9000})]), "labels take 9,001 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_reason(record, reason):
    with pytest.raises(BadRecord, match=reason):
        decode_events(record)


@pytest.mark.parametrize("moment", [float("nan"), -1.0, 1e12])
def test_an_alert_with_no_date_is_refused(moment):
    with pytest.raises(BadRecord, match="detected_at"):
        avro.decode_alert(avro.encode_alert(replace(ALERT, detected_at=moment)))


@pytest.mark.parametrize("retry", ["safe", "after_repair", "unknown", "never"])
@pytest.mark.parametrize("schema", [avro.ALERT, avro.ALERT_V2, avro.ALERT_V1])
def test_every_version_of_an_alert_can_be_peeked_at(schema, retry):
    alert = replace(ALERT_V1, retry=retry, retry_safe=retry == "safe")
    record = schema.write(msgspec.to_builtins(alert))
    head = ALERT.id, ALERT.incident, ALERT.event_class, ALERT.rule, avro.decode_alert(record).retry
    assert avro.peek_at_alert(record) == avro.AlertHead(*head)
    for bad in (None, record[:30], encode_events([WRITE])):
        with pytest.raises(BadRecord):
            avro.peek_at_alert(bad)


DECODERS = [
    (decode_events, encode_events(EVENTS)),
    (avro.decode_alert, avro.encode_alert(ALERT)),
    (avro.decode_dead_letter, avro.encode_dead_letter(DEAD_LETTER)),
]
each_decoder = pytest.mark.parametrize(("decode", "record"), DECODERS, ids=["ev", "alert", "dead"])


@each_decoder
def test_a_record_cut_anywhere_is_refused(decode, record):
    for size in range(len(record)):
        with pytest.raises(BadRecord):
            decode(record[:size])


@each_decoder
def test_a_huge_count_or_length_anywhere_reserves_no_memory(decode, record):
    refused = 0
    tracemalloc.start()
    for at in range(len(HEADER), min(len(record), 450)):
        for claim in (2**30, 2**62, -(2**62)):
            try:
                decode(record[:at] + long(claim) + record[at + 1 :])
            except BadRecord:
                refused += 1
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert refused
    assert peak < 2**22


@each_decoder
def test_mutated_records_decode_or_are_refused_in_printable_words(decode, record):
    rng = random.Random(1)
    reasons = set()
    for _ in range(4000):
        try:
            decode(mutate(record, rng, FRAGMENTS))
        except BadRecord as error:
            reasons.add(str(error))
    assert reasons
    assert all(reason.isprintable() and len(reason) < 200 for reason in reasons)


def test_whatever_our_reader_accepts_fastavro_reads_the_same():
    rng = random.Random(2)
    records = [encode_events([event]) for event in EVENTS]
    accepted = 0
    for _ in range(30_000):
        record = HEADER + mutate(rng.choice(records)[len(HEADER) :], rng, FRAGMENTS)
        try:
            events = decode_events(record)
        except BadRecord:
            continue
        accepted += 1
        body = io.BytesIO(record[len(HEADER) :])
        datum = fastavro.schemaless_reader(body, avro.EVENTS.parsed, return_record_name=True)
        assert events == [
            Event(datum["namespace"], name.removeprefix("rollwatch.").lower(), **fields)
            for name, given in datum["events"]
            for fields in [given | {"labels": given["labels"] or None}]
        ]
        assert all(map(is_valid, events))
    assert accepted > 2000


def test_the_largest_alert_fits_and_loses_only_the_end_of_its_invalidate_list():
    alert = LARGEST_ALERT
    record = avro.encode_alert(alert)
    assert len(record) <= avro.MAX_OUTPUT_BYTES
    read = avro.decode_alert(record)
    assert read.invalidate
    assert read == replace(alert, invalidate=alert.invalidate[: len(read.invalidate)])


def test_a_dead_letter_keeps_what_fits_and_the_true_size():
    def stored(value):
        record = avro.encode_dead_letter(replace(DEAD_LETTER, value=value, size=0))
        assert len(record) <= avro.MAX_OUTPUT_BYTES
        return avro.decode_dead_letter(record)

    value = random.Random(3).randbytes(3_000_000)
    assert stored(value[:990_000]).value == value[:990_000]
    assert stored(value).size == len(value)
    assert stored(value).value.startswith(value[:990_000])
    assert stored(None).value is None


def test_the_reader_refuses_the_shapes_that_validation_refuses():
    choices = {
        "namespace": ["ns", ""],
        "run": ["r", "", None],
        "branch": ["b", "", None],
        "key": ["k", None],
        "prefix": ["p", None],
        "digest": ["d", None],
        "before": ["d", None],
        "count": [0, -1, None],
        "ts": [1.5, float("inf"), float("nan"), None],
        "labels": [None, {str(number): "" for number in range(65)}],
    }
    outcomes = set()
    for op in ("fork", "read", "write", "undo", "restore", "commit", "abort"):
        names = [name for name in choices if name in COMMON_FIELDS + OP_FIELDS[op]]
        for values in product(*(choices[name] for name in names)):
            event = Event(op=op, **dict(zip(names, values, strict=True)))
            try:
                record = encode_events([event])
            except (TypeError, ValueError):
                continue  # the schema has no null there
            try:
                check_shape(event)
            except InvalidEvent as error:
                with pytest.raises(BadRecord, match=re.escape(str(error))):
                    decode_events(record)
                outcomes.add((op, "refused"))
            else:
                assert decode_events(record) == [event]
                outcomes.add((op, "read"))
    assert len(outcomes) == 14
