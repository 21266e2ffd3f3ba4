"""A declared call waits until Kafka has its `sent`, and that wait harms nobody."""

import signal

import pytest

from monitor.codec.avro import decode_events
from tests.run.both_ways import run_once
from tests.support.servers import reserved_port

POLICY = '[[effect]]\ncall = "POST bank.test/*"'
START = """
    import asyncio, os, signal, sys, httpx, monitor
    from monitor.sdk.report.waits import Waits
    def receive(request):
        print(request.url.path, flush=True)
        if request.url.path == "/fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        return httpx.Response(200)
    options = {"transport": httpx.MockTransport(receive), "base_url": "http://bank.test"}
    client, async_client = httpx.Client(**options), httpx.AsyncClient(**options)
    def wait_at_most(seconds, exit=0):
        monitor.instrument(waits=Waits(effect=seconds, observed_call=seconds, exit=exit))
"""


@pytest.fixture
def silent_kafka():
    return {"ROLLWATCH_KAFKA": f"127.0.0.1:{reserved_port()}", "ROLLWATCH_CONNECT_TIMEOUT": "10m"}


@pytest.mark.parametrize(
    "call", ['client.post("/fatal")', 'asyncio.run(async_client.post("/fatal"))']
)
def test_a_process_that_dies_in_a_later_call_has_told_kafka(tmp_path, new_pipeline, call):
    app = f"""
    wait_at_most(60)
    client.post("/first")
    {call}
    """
    pipeline = new_pipeline()
    assert run_once(tmp_path, START + app, policy=POLICY, env=pipeline.env).code == -9
    records = pipeline.records(pipeline.settings.events_topic, pipeline.home("effects"))
    events = [event for record in records for event in decode_events(record.value())]
    sent = [event.key.partition("#")[0] for event in events if event.status == "sent"]
    assert sent == ["POST bank.test/first", "POST bank.test/fatal"]


def test_the_applications_own_time_limits_end_the_wait(tmp_path, silent_kafka):
    app = """
    wait_at_most(600)
    def expire(*_):
        raise TimeoutError
    def start_the_limit(event):
        if event.status == "sent" and "/sync" in event.key:
            signal.setitimer(signal.ITIMER_REAL, 1)
    signal.signal(signal.SIGALRM, expire)
    monitor.instrument(on_event=start_the_limit)
    async def pay():
        await asyncio.wait_for(async_client.post("/async"), 0.5)
    for call in (lambda: client.post("/sync"), lambda: asyncio.run(pay())):
        try:
            call()
        except TimeoutError:
            print("too late", flush=True)
    os._exit(0)
    """
    outcome = run_once(tmp_path, START + app, policy=POLICY, env=silent_kafka)
    assert outcome.stdout == "too late\ntoo late\n"
    assert [e["status"] for e in outcome.events if "status" in e] == ["sent", "failed"] * 2


def test_with_kafka_down_a_loop_waits_only_once(tmp_path, silent_kafka):
    app = """
    wait_at_most(1)
    async def pay():
        for _ in range(600):
            await async_client.post("/charge")
    asyncio.run(pay())
    os._exit(0)
    """
    outcome = run_once(tmp_path, START + app, policy=POLICY, env=silent_kafka)
    assert outcome.stdout == "/charge\n" * 600


def test_sigterm_ends_a_process_whose_threads_keep_paying(tmp_path, pipeline_env):
    """Without a handler, it would have died at once, so no thread may go on to the next call."""
    app = """
    import threading, time
    wait_at_most(60, exit=600)
    def pay():
        while True:
            client.post("/charge")
    client.post("/first")
    for _ in range(4):
        threading.Thread(target=pay).start()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(600)
    """
    outcome = run_once(tmp_path, START + app, policy=POLICY, env=pipeline_env)
    assert outcome.code == -signal.SIGTERM and "not acknowledged" not in outcome.said
