"""Discovered attempts beside the application's own branches, and over a long life."""

from collections import Counter

from tests.frameworks.tools import QUIET
from tests.frameworks.variants import APPS, POLICY
from tests.run.both_ways import ROOT, both_ways, run_once
from tests.run.conftest import bank

__all__ = ["bank"]

EXPLICIT = """
    import sys
    import monitor
    import shop
    from langgraph_shop import ASK, InMemoryStore, RETRY, agent, doing, graph, saving

    shop.order = "7"
    watch = monitor.instrument() if sys.argv[1] == "shared" else monitor.Watch()
    save = saving("notes")
    watch.langgraph(agent(lambda: save(), store=InMemoryStore())).invoke(ASK)
    watch.langgraph(graph(doing(shop.charge, shop.failing()), retry=RETRY)).invoke({})
"""


def run(folder, bank, source, *arguments, how=run_once):
    env = QUIET | {"BANK": bank.url, "PYTHONPATH": f"{ROOT}:{APPS}"}
    outcome = how(folder, source, *arguments, policy=POLICY, env=env)
    assert outcome.code == 0, outcome.stderr
    return outcome


def forks(outcome, namespace):
    found = [
        e for e in outcome.events if e["op"] == "fork" and e["namespace"].startswith(namespace)
    ]
    return Counter(each["branch"].rsplit("-", 1)[0] for each in found)


def test_an_explicit_graph_is_reported_once(tmp_path, bank):
    outcome = run(tmp_path, bank, EXPLICIT, "shared")
    (write,) = (e for e in outcome.events if e["op"] == "write" and e["key"] == "notes/7")
    assert write["branch"].startswith("tools-")
    assert not write.get("discovered")
    assert forks(outcome, "langgraph-store") == {"turn": 1, "tools": 1}
    assert forks(outcome, "effects") == {"turn": 1, "step0": 2}
    assert outcome.rules() == (["repeated_effect"], [])


def test_a_graph_with_a_watch_of_its_own_keeps_its_store_and_has_its_calls_seen(tmp_path, bank):
    outcome = run(tmp_path, bank, EXPLICIT, "own")
    assert {event["namespace"] for event in outcome.events} == {"effects"}
    assert outcome.rules() == (["repeated_effect"], [])


def test_an_agent_falls_with_the_explicit_branch_around_it(tmp_path, bank):
    source = """
        import monitor
        import shop
        from langgraph_shop import ASK, agent, pay

        shop.order = "7"
        with monitor.instrument().run("fan-out") as run, run.branch("candidate") as branch:
            agent(pay).invoke(ASK)
            branch.abort()
    """
    outcome = run(tmp_path, bank, source)
    assert forks(outcome, "effects") == {"candidate": 1, "turn": 1, "tools": 1, "pay": 1}
    assert outcome.rules() == (["irreversible_effect"], [])


def test_a_retry_that_overwrites_what_its_failed_try_wrote_is_clean(tmp_path, bank):
    source = """
        import monitor, shop, tenacity

        watch, fail = monitor.instrument(), shop.failing(2)
        jobs = watch.mapping("jobs")
        with watch.run() as run, run.branch() as branch:
            for attempt in tenacity.Retrying():
                with attempt:
                    jobs["7"] = attempt.retry_state.attempt_number
                    fail()
            branch.commit()
    """
    outcome = run(tmp_path, bank, source)
    assert [event["op"] for event in outcome.events].count("abort") == 2
    assert outcome.verdict() == "clean"


def test_a_service_that_reconnects_after_hours_repeats_nothing(tmp_path, bank):
    source = """
        import time, shop, tenacity

        now, hours, fail = time.time, [], shop.failing()
        time.time = lambda: now() + 3600 * len(hours)

        @tenacity.retry
        def serve():
            shop.charge(name="7")
            hours.append(None)
            fail()

        serve()
    """
    assert run(tmp_path, bank, source).verdict() == "clean"
    assert bank.charges == {"7": 2}


def test_a_long_branch_does_not_keep_every_finished_try(tmp_path, bank):
    source = """
        import monitor, tenacity

        with monitor.instrument().run() as run, run.branch() as branch:
            for _ in range(3000):
                tenacity.retry(int)()
            print(len(branch.children), len(run.undecided))
            branch.commit()
    """
    assert max(map(int, run(tmp_path, bank, source).stdout.split())) < 1010


def test_a_stream_is_the_generator_that_it_was(tmp_path, bank):
    source = """
        import asyncio, inspect, logging, sys
        from langgraph_shop import doing, graph

        logging.disable(logging.NOTSET)
        app, kept = graph(doing(), doing()), []

        def caller():
            process = sys.modules.get("monitor.sdk.instrument.process")
            return process and process.current_branch()

        stream = app.stream({})
        print(inspect.isgenerator(stream), next(stream), caller())
        try:
            stream.throw(KeyError("thrown"))
        except KeyError as error:
            print(error, list(stream))

        async def main():
            kept.append(stream := app.astream({}))  # the loop must close it, at its shutdown
            print(inspect.isasyncgen(stream), await anext(stream), caller())
            print(await anext(app.astream({})))

        asyncio.run(main())
    """
    outcome = run(tmp_path, bank, source, how=both_ways)
    assert outcome.stdout.startswith("True {'step0': {'log': ['ran']}} None\n'thrown' []\nTrue")
    assert "3 of langgraph" in outcome.said
    assert "gave no events" in outcome.said
