"""`rollwatch serve`, on a real Kafka."""

import asyncio
import gzip
import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition
from jsonschema import Draft202012Validator

from monitor.codec.avro import decode_events
from monitor.codec.jsonl import event_from_dict, event_to_dict
from monitor.model.event import Event
from monitor.server.body import MAX_REPORTED
from monitor.server.publisher import LoopPublisher
from monitor.transport.clients import consumer_config
from monitor.transport.producer import EventProducer, NotAcknowledged
from monitor.transport.topic_reader import TopicTail
from monitor.transport.topics import ensure_topics
from tests.server.support import CASES, TOKEN, case_events, client, url_of
from tests.support.pipeline import fresh_pipeline_env, settings_from
from tests.support.processes import Process, run_rollwatch
from tests.support.waiting import PATIENCE

MAX_BODY = 100_000


@pytest.fixture(scope="module")
def env(services):
    own = {"ROLLWATCH_TOKEN": TOKEN, "ROLLWATCH_MAX_BODY": str(MAX_BODY)}
    return fresh_pipeline_env(services) | own | {"ROLLWATCH_PARTITIONS": "1"}


@pytest.fixture(scope="module")
def server(env):
    with Process("serve", "--listen", "127.0.0.1:0", env=env) as process:
        yield process


@pytest.fixture(scope="module")
def http(server):
    with client(url_of(server), TOKEN) as http:
        yield http


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json", headers={"Authorization": ""}).json()


@pytest.fixture(scope="module")
def published(env, http):
    """What the topic holds of a namespace at this moment. It never waits for more to come."""
    settings = settings_from(env)
    consumer = Consumer(consumer_config(settings))
    partition = TopicPartition(settings.events_topic, 0, OFFSET_BEGINNING)
    consumer.assign([partition])
    records = []

    def read(namespace):
        _, end = consumer.get_watermark_offsets(partition, PATIENCE)
        while len(records) < end:
            records.append(consumer.poll(PATIENCE))
        own = (record for record in records if record.key() == namespace.encode())
        return [event for record in own for event in decode_events(record.value())]

    yield read
    consumer.close()


@pytest.fixture
def post(http, document):
    """Every answer is checked against the OpenAPI document."""

    def send(body, **headers):
        reply = http.post("/v1/events", content=body, headers=headers)
        described = document["paths"]["/v1/events"]["post"]["responses"][str(reply.status_code)]
        validator(document, described["content"]["application/json"]).validate(reply.json())
        return reply

    return send


@pytest.fixture
def events():
    namespace = f"café-{uuid.uuid4().hex}"
    return [event_to_dict(each) | {"namespace": namespace} for each in case_events("pruned-file")]


def validator(document, content):
    return Draft202012Validator(content["schema"] | {"components": document["components"]})


def lines(events, end="\n"):
    return "".join(json.dumps(event, ensure_ascii=False) + end for event in events)


@pytest.mark.parametrize(
    "write",
    [
        lines,
        lambda events: "\ufeff" + lines(events, "\r\n\r\n"),
        json.dumps,
        lambda events: "\ufeff" + json.dumps(events, indent=2),
    ],
)
def test_kafka_has_the_events_when_the_answer_comes(post, published, events, write):
    assert post(write(events)).json() == {"accepted": len(events), "ignored_fields": []}
    assert published(events[0]["namespace"]) == [event_from_dict(each) for each in events]


def test_one_object_and_its_unknown_fields(post, events):
    reply = post(json.dumps(events[0] | {"parnet": "P"}, indent=2))
    assert reply.json() == {"accepted": 1, "ignored_fields": ["parnet"]}


def test_gzip(post, events):
    reply = post(gzip.compress(lines(events).encode()), **{"Content-Encoding": "gzip"})
    assert reply.json()["accepted"] == len(events)


def test_each_bad_line_is_named_and_nothing_is_published(post, published, events):
    good = lines(events[:1]).encode()
    without_seq = lines([events[1] | {"seq": None}]).encode()
    reply = post(good + b"\n{nope}\n" + b'{"namespace":"n","op":"write"}\n\xff\n' + without_seq)
    causes = {bad["line"]: bad["cause"] for bad in reply.json()["bad_lines"]}
    assert reply.status_code == 400
    assert list(causes) == [3, 4, 5, 6]
    assert all(map(str.count, causes.values(), ["JSON", "key", "UTF-8", "seq"]))
    assert published(events[0]["namespace"]) == []


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ('[{"namespace":"n","op":"read","key":"k"}, 7]', 2, "JSON object"),
        ('[\n{"namespace":"n"},\n{"op"\n]', 1, "not valid JSON"),
        ('{"op":"read"}{"op":"read"}', 1, "--data-binary"),
        pytest.param("[" * 50_000, 1, "nested", id="deep"),
    ],
)
def test_a_bad_document_has_one_cause(post, body, line, cause):
    (bad,) = post(body).json()["bad_lines"]
    assert bad["line"] == line
    assert cause in bad["cause"]


def test_limits(post):
    assert post("").status_code == 400
    assert len(post("x\n" * (MAX_BODY // 2)).json()["bad_lines"]) == MAX_REPORTED
    too_much = b" " * (MAX_BODY + 1)
    assert post(too_much).status_code == 413
    assert post(iter([too_much])).status_code == 413
    assert post(gzip.compress(too_much), **{"Content-Encoding": "gzip"}).status_code == 413


def test_the_token_is_needed(post, published, events):
    assert post(lines(events), Authorization="Bearer wrong").status_code == 401
    assert published(events[0]["namespace"]) == []


def test_requests_at_the_same_time_are_each_acknowledged(http, published, events):
    def send(seq):
        return http.post("/v1/events", json=events[0] | {"seq": seq}).json()["accepted"]

    with ThreadPoolExecutor(20) as pool:
        assert sum(pool.map(send, range(60))) == 60
    assert sorted(event.seq for event in published(events[0]["namespace"])) == list(range(60))


def test_a_full_queue_only_delays_and_a_refused_record_fails_only_its_own_request(env):
    options = {"queue.buffering.max.messages": 1, "compression.type": "none"}
    settings = replace(
        settings_from(env), events_topic=f"small-{uuid.uuid4().hex}", kafka_options=options
    )
    ensure_topics(settings, settings.events_topic, config={"max.message.bytes": "1000"})
    small = [Event(f"n{number}", "read", key="k") for number in range(5)]

    async def publish_at_once(publisher):
        requests = small, [Event("n", "read", key="k" * 2000)], [], small
        return await asyncio.gather(*map(publisher.publish, requests), return_exceptions=True)

    with EventProducer(settings) as producer:
        first, refused, *others = asyncio.run(publish_at_once(LoopPublisher(producer)))
    assert isinstance(refused, NotAcknowledged)
    assert [first, *others] == [None] * 3
    with TopicTail(settings, settings.events_topic, from_start=True) as reader:
        keys = []
        while not reader.caught_up:
            keys += [record.key().decode() for record in reader.records(0.1)]
    assert sorted(keys) == sorted(2 * [event.namespace for event in small])


def test_a_malformed_request_does_not_put_the_token_in_the_log(server, http):
    with socket.create_connection((http.base_url.host, http.base_url.port), PATIENCE) as raw:
        raw.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\x01\r\n\r\n".encode())
        assert b" 400 " in raw.recv(100)
    assert TOKEN not in server.output


def test_the_document_describes_real_events(document, post):
    content = document["paths"]["/v1/events"]["post"]["requestBody"]["content"]["application/json"]
    schema = validator(document, content)
    for each in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(each)
    real = {line for path in CASES.glob("*.jsonl") for line in path.read_text().splitlines()}
    by_shape = {(event["op"], *event): event for event in map(json.loads, sorted(real))}
    schema.validate(list(by_shape.values()))
    assert post(json.dumps(content["example"])).status_code == 200
    for wrong in (
        {"op": "write"},
        {"op": "commit"},
        {"op": "read", "key": "k", "prefix": "p"},
        {"op": "read", "key": "k", "run": "r"},
        {"op": "undo", "prefix": "p", "digest": "d", "run": "r", "branch": "b"},
    ):
        assert not schema.is_valid(wrong | {"namespace": "n"})
        assert post(json.dumps(wrong | {"namespace": "n"})).status_code == 400


def test_it_will_not_listen_beyond_loopback_without_a_token():
    result = run_rollwatch("serve", "--listen", "0.0.0.0:0")
    assert result.returncode == 2
    assert "without a token" in result.stderr


def test_a_port_in_use_gets_one_line(env, http):
    result = run_rollwatch("serve", "--listen", f"127.0.0.1:{http.base_url.port}", env=env)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "already in use" in result.stderr
