"""Trace ids in alerts, and branches in baggage."""

import json

import pytest

from monitor import Watch
from tests.run.both_ways import both_ways, run_once
from tests.run.servers import serving
from tests.run.test_http import POLICY, by_run, ledger_of


def test_alerts_carry_the_current_trace_id(tmp_path, bank):
    app = """
        from opentelemetry.sdk.trace import TracerProvider
        from tests.run.shop import attempts, pay
        with TracerProvider().get_tracer("shop").start_as_current_span("turn") as span:
            attempts("twice", lambda: pay("requests"), lambda: pay("requests"))
        print(f"{span.get_span_context().trace_id:032x}")
    """
    outcome = run_once(tmp_path, app, policy=POLICY, env={"BANK": bank.url})
    (alert,) = outcome.alerts()
    assert alert["labels"]["trace_id"] == outcome.stdout.split()[-1]


CALLER = """
    from tests.run.shop import attempts, pay
    for client in ("requests", "httpx", "aiohttp"):
        attempts(client, *[lambda: pay(client, baggage="user=7")] * 2)
"""


def test_no_header_is_added_for_a_host_that_the_setting_does_not_name(tmp_path, bank):
    env = {"BANK": bank.url, "ROLLWATCH_BAGGAGE_HOSTS": "*.internal"}
    both_ways(tmp_path, CALLER, env=env, world=ledger_of(bank))


SERVICE = """
    import monitor
    from opentelemetry import context, propagate
    from tests.run.shop import pay
    def app(environ, start):
        header = environ["HTTP_BAGGAGE"]
        assert header.startswith("user=7,")
        if {by_hand}:
            with monitor.instrument().from_baggage(header):
                pay("requests")
        else:
            token = context.attach(propagate.extract({{"baggage": header}}))
            pay("requests")
            context.detach(token)
        start("200 OK", [])
        return []
"""


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_retry_is_caught_paying_twice_in_another_service(tmp_path, bank, by_hand):
    trusted, record = {"ROLLWATCH_BAGGAGE_HOSTS": "127.0.0.1"}, tmp_path / "service.jsonl"
    own = {"BANK": bank.url} | ({} if by_hand else trusted)
    with serving(tmp_path, SERVICE.format(by_hand=by_hand), POLICY, own, record) as service:
        outcome = run_once(tmp_path, CALLER, env={"BANK": service.url} | trusted)
    assert bank.charges == {"SECRET-ORDER": 6}, service.output
    assert not any("baggage" in json.dumps(headers) for _, headers, _ in bank.requests)
    outcome.record.write_text(outcome.record.read_text() + record.read_text())
    assert by_run(outcome) == {run: ["repeated_effect"] for run in ("requests", "httpx", "aiohttp")}


@pytest.mark.parametrize(
    "header", [None, "", "a=1", "rollwatch.branch=", "rollwatch.branch=ff.ff.x", "=,;" * 10_000]
)
def test_a_header_that_makes_no_sense_is_ignored(header):
    with Watch().from_baggage(header) as branch:
        assert branch is None
