"""HTTP clients against a real payment server, whose ledger is the truth."""

import json
import socket
from collections import Counter

import pytest

from monitor.sdk.instrument.calls import UNREADABLE
from monitor.sdk.integrations.http_calls import _arguments
from tests.run.both_ways import both_ways, run_once
from tests.run.servers import serving
from tests.run.shop import CLIENTS

POLICY = '[[effect]]\ncall = "POST 127.0.0.1/v1/charges"'


def ledger_of(bank):
    def take():
        charged, requests = dict(bank.charges), list(bank.requests)
        for kept in (bank.ledger, bank.requests, bank._keys):
            kept.clear()
        return charged, requests

    return take


def by_run(outcome):
    """A run that is named by the test has its rules under that name."""
    found = {}
    for alert in outcome.alerts():
        if alert["event_class"] != "hazard":
            found.setdefault(alert["culprit_run"].partition("-")[0], []).append(alert["rule"])
    return {run: sorted(rules) for run, rules in found.items()}


@pytest.mark.parametrize(
    "client", [pytest.param(n, marks=[pytest.mark.chaos] * (n == "httpx2")) for n in CLIENTS]
)
def test_each_client_is_unchanged_and_its_verdicts_match_the_ledger(tmp_path, bank, client):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        app = """
            import sys
            from functools import partial
            from tests.run.shop import attempts, pay
            def paying(order, fault=None, **more):
                faults = {"X-Fault": fault} if fault else {}
                return partial(pay, sys.argv[1], f"SECRET-{order}", **more, **faults)
            key = {"Idempotency-Key": "SECRET-KEY"}
            attempts("twice", paying("twice"), paying("twice"))
            attempts("keyed", paying("keyed", "lose_reply", **key), paying("keyed", **key))
            attempts("declined", paying("declined", "decline"), paying("declined"))
            attempts("lost", paying("lost", "lose_reply"), paying("lost"))
            attempts("error", paying("error", "error"), paying("error"))
            attempts("refused", paying("refused", url=sys.argv[2]), paying("refused"))
            attempts("failed", paying("failed"), lambda: "gives up")
            attempts("asked", paying("again"))
            attempts("asked", paying("again"))
        """
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}/v1/charges"
        options = {"policy": POLICY, "env": {"BANK": bank.url}, "world": ledger_of(bank)}
        outcome = both_ways(tmp_path, app, client, nowhere, **options)
    doubled = {order[7:] for order, count in outcome.world[0].items() if count > 1}
    assert doubled == {"twice", "lost", "error", "again"}
    assert by_run(outcome) == {
        "twice": ["repeated_effect"],
        "lost": ["possible_repeat"],
        "error": ["possible_repeat"],
        "failed": ["interrupted_effect"],
    }
    assert "Alerts: 1 damage, 3 unverified" in outcome.said
    assert "SECRET" not in outcome.record.read_text() + outcome.said


HIDDEN_RETRY = """
    import os, sys, requests, urllib3
    session = requests.Session()
    retry = urllib3.Retry(total=2, allowed_methods=None)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    headers = {"Idempotency-Key": sys.argv[1]} if sys.argv[1] else {}
    print(session.post(os.environ["BANK"] + "/v1/charges", json={"order": 7}, headers=headers))
"""


@pytest.mark.parametrize(("key", "charges", "rules"), [("", 2, ["possible_repeat"]), ("k", 1, [])])
def test_a_hidden_retry_is_seen_in_a_script_with_no_runs(tmp_path, bank, key, charges, rules):
    def world():
        bank.faults.append("lose_reply")
        return ledger_of(bank)()

    bank.faults.append("lose_reply")
    outcome = both_ways(
        tmp_path, HIDDEN_RETRY, key, policy=POLICY, env={"BANK": bank.url}, world=world
    )
    assert outcome.world[0] == {"7": charges}
    assert outcome.rules() == ([], rules)
    assert "requests 2" in outcome.said


def test_the_summary_gives_policy_that_catches_what_was_undeclared(tmp_path, bank):
    app = """
        import os
        from tests.run.shop import attempts, pay
        def work():
            pay("requests", url=os.environ["BANK"] + "/v1/chat/completions")
            return pay("requests", url=os.environ["BANK"] + "/v1/shops/SECRET7/charges?SECRET")
        attempts("healthy", lambda: pay("requests", url=os.environ["BANK"] + "/search"))
        attempts("twice", lambda: work(), work)
    """
    first = run_once(tmp_path, app, env={"BANK": bank.url})
    pasted = first.said.partition("into the policy:\n")[2]
    assert pasted.split("\n  ") == [
        "  # 2 attempts",
        "[[effect]]",
        f'call = "POST {bank.address}/v1/shops/*/charges"\n',
    ]
    assert "gave no events" in first.said and not first.events
    second = run_once(tmp_path, app, env={"BANK": bank.url}, policy=pasted)
    assert second.rules() == (["repeated_effect"], [])
    assert "SECRET" not in second.record.read_text()


def test_fields_refunds_streams_and_explicit_effects(tmp_path, bank):
    app = """
        import os, time, monitor, httpx
        from tests.run.shop import attempts
        client = httpx.Client(base_url=os.environ["BANK"], verify=False)
        def post(path, **body):
            return client.post(path, json=body).status_code
        def twice(name, work):
            attempts(name, lambda: work(), work)
        twice("named", lambda: post("/v1/charges", order={"id": 1}, at=time.time()))
        twice("unnamed", lambda: post("/v1/charges", at=time.time()))
        def pay_and_refund():
            return post("/v1/charges", order={"id": 2}), post("/v1/refunds", order=2)
        attempts("refunded", pay_and_refund, lambda: post("/v1/charges", order={"id": 2}))
        def stream():
            size = {"Content-Length": "2"}
            return client.post("/v1/charges", content=iter([b"{}"]), headers=size).status_code
        twice("streamed", stream)
        def explicit():
            with monitor.instrument().effect("charge/3"):
                return post("/v1/charges", order=3)
        twice("explicit", explicit)
    """
    policy = f"""{POLICY}
        fields = ["order.id"]
        [[effect]]
        call = "POST 127.0.0.1/v1/refunds"
        compensates = "POST 127.0.0.1/v1/charges"
    """
    outcome = run_once(tmp_path, app, env={"BANK": bank.url}, policy=policy)
    assert by_run(outcome) == {
        "named": ["repeated_effect"],
        "unnamed": ["interrupted_effect"],
        "streamed": ["interrupted_effect"],
        "explicit": ["repeated_effect"],
    }


def test_well_known_apis_need_no_policy(tmp_path):
    app = """
        import httpx
        from tests.run.shop import attempts
        client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))
        def twice(name, url, **form):
            work = lambda: client.post(f"https://{url}", data=form).status_code
            attempts(name, lambda: work(), work)
        twice("charge", "api.stripe.com/v1/charges", amount=5)
        twice("confirmed", "api.stripe.com/v1/payment_intents", confirm="true")
        twice("prepared", "api.stripe.com/v1/payment_intents", amount=5)
        twice("update", "api.stripe.com/v1/charges/ch_1", note="x")
        twice("chat", "hooks.slack.com/services/T01/B02/SECRETxxxxxxxxxxxxxxxxxx", text="x")
        twice("bot", "api.telegram.org/bot123:SECRETxxxxxxxxxxxxxxxxxx/sendMessage", text="x")
        twice("model", "api.openai.com/v1/responses", text="x")
    """
    outcome = run_once(tmp_path, app)
    paged = dict.fromkeys(["charge", "confirmed", "chat", "bot"], ["repeated_effect"])  # noqa: RUF024
    assert by_run(outcome) == paged
    assert "SECRET" not in outcome.record.read_text() + outcome.said


def test_an_uncaught_error_prints_the_same_traceback(tmp_path, bank):
    app = "import os, httpx; httpx.post(os.environ['BANK'], headers={'X-Fault': 'drop'})"
    outcome = both_ways(tmp_path, app, env={"BANK": bank.url}, code=1)
    assert "RemoteProtocolError" in outcome.stderr and f"POST {bank.address}/" in outcome.said


def test_gunicorns_workers_are_watched(tmp_path, bank):
    app = """
        from tests.run.shop import attempts, pay
        def app(environ, start):
            attempts("twice", lambda: pay("requests"), lambda: pay("requests"))
            start("200 OK", [])
            return [b"paid"]
    """
    with serving(tmp_path, app, POLICY, {"BANK": bank.url}) as server:
        assert server.get() == b"paid"
    assert server.code == 0 and bank.charges == Counter({"SECRET-ORDER": 2})
    assert server.output.count("Attached") == 1 and "Alerts: 1 damage." in server.output


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (("", "application/json", b'{"a": 1, "b": 2}'), ("", "", '{"b":2,"a":1}')),
        (("a=1&b=2", "", None), ("b=2&a=1", "", b"")),
        (("", "x; boundary=AB", b"--AB 1"), ("", 'x; boundary="CD"', b"--CD 1")),
    ],
)
def test_the_spelling_of_a_request_is_no_part_of_its_deed(one, other):
    assert _arguments(*one) == _arguments(*other)
    assert _arguments("a=1", "", json.dumps({"a": 3})) != _arguments("a=2", "", b'{"a": 3}')
    assert _arguments("", "", iter([b""])) is UNREADABLE


def test_a_verdict_that_waits_is_told_while_the_process_is_idle(tmp_path, bank):
    app = """
        import monitor, threading
        from tests.run.shop import pay
        told = threading.Event()
        monitor.instrument(on_alert=lambda alert: told.set())
        pay("requests", **{"X-Fault": "lose_reply"})
        print(told.wait(60))
    """
    env = {"BANK": bank.url, "ROLLWATCH_EFFECT_WAIT": "0.2"}
    outcome = run_once(tmp_path, app, policy=POLICY, env=env)
    assert outcome.stdout == "True\n" and outcome.said.count("unconfirmed_effect") == 1


def test_a_pool_that_a_run_forked_does_not_act_as_that_run(tmp_path, bank):
    app = """
        import multiprocessing
        from tests.run.shop import attempt, pay
        with attempt("first", fails=False):
            pay("requests")
            pool = multiprocessing.get_context("fork").Pool(1)
        print([pool.apply(pay, ["requests"]) for _ in range(2)])
        pool.close(), pool.join()
    """
    outcome = both_ways(tmp_path, app, policy=POLICY, env={"BANK": bank.url})
    assert outcome.verdict() == "clean" and "2 of lone calls" in outcome.said
    assert "Alerts: none" in outcome.said and "Each of 2 processes judged" in outcome.said


def test_many_threads_can_make_the_first_call_at_once(tmp_path, bank):
    app = """
        import requests
        from concurrent.futures import ThreadPoolExecutor
        from tests.run.shop import pay
        print(set(ThreadPoolExecutor(16).map(pay, ["requests"] * 64, range(64))))
    """
    outcome = run_once(tmp_path, app, policy=POLICY, env={"BANK": bank.url})
    assert outcome.stdout == "{200}\n" and len(outcome.events) == 4 * 64
    assert outcome.verdict() == "clean"


def test_aiohttp_sends_a_put_again_without_telling(tmp_path, bank, monkeypatch):
    monkeypatch.setattr(bank.RequestHandlerClass, "do_PUT", bank.RequestHandlerClass.do_POST, False)
    app = """
        import asyncio, os, aiohttp
        async def main():
            async with aiohttp.ClientSession(os.environ["BANK"]) as session:
                for order in (1, 2):
                    await (await session.put("/v1/charges", json={"order": order})).read()
        asyncio.run(main())
    """
    bank.faults.extend([None, "lose_reply"])
    policy = POLICY.replace("POST", "PUT")
    outcome = run_once(tmp_path, app, policy=policy, env={"BANK": bank.url})
    assert bank.charges == {"1": 1, "2": 2} and outcome.rules() == ([], ["possible_repeat"])


def test_a_call_through_a_proxy_is_named_by_its_target(tmp_path, bank):
    app = """
        import os, requests
        url, proxies = "http://127.0.0.1:9/v1/charges?a=1", {"http": os.environ["BANK"]}
        requests.post(url, json={"order": 1}, proxies=proxies)
    """
    outcome = run_once(tmp_path, app, policy=POLICY, env={"BANK": bank.url})
    keys = {event["key"].partition("#")[0] for event in outcome.events if "key" in event}
    assert bank.charges == {"1": 1} and keys == {"POST 127.0.0.1:9/v1/charges"}
