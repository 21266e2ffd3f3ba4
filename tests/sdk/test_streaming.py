"""Against real Kafka and Redis. What arrives on the topic is judged as the worker would."""

import pytest

from monitor import RollbackContaminationError, Watch
from monitor.codec.avro import decode_events
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.alert_reader import AlertReader
from monitor.transport.topic_reader import every_record
from monitor.transport.topics import ensure_topics, partition_for
from tests.sdk.support import KEY, Taped, run_python, verdicts
from tests.support.pipeline import settings_from
from tests.support.processes import Worker
from tests.support.servers import KafkaServer, reserved_port
from tests.support.waiting import PATIENCE, wait_for


@pytest.fixture
def env(pipeline_env):
    return pipeline_env | {"ROLLWATCH_DIGEST_KEY": KEY}


@pytest.fixture
def settings(env):
    settings = settings_from(env)
    ensure_topics(settings, settings.events_topic)
    return settings


def records_of(settings):
    """Everything that is there now, each namespace in the order sent."""
    events = []
    for message in every_record(settings, settings.events_topic):
        assert message.partition() == partition_for(message.key().decode(), settings.partitions)
        events += decode_events(message.value())
    return events


def on_the_topic(settings):
    return sorted((e for e in records_of(settings) if e.op != "presence"), key=lambda e: e.seq)


def clean_rollback(watch, name="m"):
    with watch.run() as run, run.branch():
        watch.mapping(name)["k"] = "a secret value"


def test_a_violation_reaches_the_alerts_topic_through_a_worker(env, settings):
    with Worker(env) as worker:
        run_python(
            """
            from monitor import Watch
            watch = Watch(observe=True, labels={"team": "pricing"})
            prices = watch.mapping("prices", {"price": 100})
            with watch.run("task-7") as run:
                a, b = run.branch("a"), run.branch("b")
                with b:
                    prices["price"] = 1
                with a:
                    quote = prices["price"] * 3
                b.rollback()
                a.commit()
            """,
            env=env,
        )
        worker.wait_until_ready()
        with AlertReader(settings, from_start=True) as reader:
            (alert,) = worker.wait_until(reader.poll, "an alert")
    assert (alert.rule, alert.culprit, alert.victim) == ("contaminated_read", "b", "a")
    assert alert.labels == {"team": "pricing"}


def test_what_is_streamed_is_what_the_guard_saw(settings):
    with Taped(settings=settings) as watch:
        for number in range(200):
            clean_rollback(watch, f"m{number % 5}")
        assert watch.flush(PATIENCE)
    assert on_the_topic(settings) == watch.events


def test_forks_and_exits_lose_nothing_and_repeat_nothing(env, settings):
    run_python(
        """
        import multiprocessing, os, sys
        from monitor.sdk.report.waits import Waits
        from monitor import Watch
        watch = Watch(waits=Waits(exit=100))  # for a loaded machine
        store = watch.namespace("n")
        store.write("connected")
        assert watch.flush(100)
        with watch.run() as run, run.branch("parent") as branch:
            store.write("buffered")
            if (child := os.fork()) == 0:
                with watch.run().branch("child") as own:
                    store.write("forked")
                own.commit()
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            branch.commit()
        process = multiprocessing.get_context("fork").Process(target=store.write, args=["pooled"])
        process.start()
        process.join()
        store.write("last")
        """,
        env=env,
    )
    events = on_the_topic(settings)
    assert [e.key for e in events if e.key] == ["connected", "buffered", "forked", "pooled", "last"]
    assert verdicts(events) == []


def test_a_langgraph_turn_is_committed_at_exit(env, settings):
    run_python(
        """
        from langgraph.checkpoint.memory import InMemorySaver
        from monitor import Watch
        from tests.sdk.test_langgraph import THREAD, build, count
        from monitor.sdk.report.waits import Waits
        watch = Watch(waits=Waits(exit=100))
        watch.langgraph(build(count, saver=InMemorySaver())).invoke({}, THREAD)
        """,
        env=env,
    )
    assert [e.op for e in on_the_topic(settings)] == "fork fork read write commit commit".split()  # noqa: SIM905


def test_with_kafka_down_the_agent_runs_and_exits():
    output = run_python(
        """
        from monitor.sdk.report.waits import Waits
        from monitor import Watch
        watch = Watch(buffer=100, waits=Waits(exit=0.2))
        data = watch.mapping("m")
        for number in range(1000):
            data["k"] = number
        print(watch.dropped, watch.flush(0.1))
        """,
        env={"ROLLWATCH_KAFKA": f"127.0.0.1:{reserved_port()}"},
    )
    assert output == "900 False"


def test_an_outage_shows_as_a_gap_wherever_it_cut_and_never_as_damage():
    with KafkaServer() as kafka:
        settings = Settings(kafka=kafka.bootstrap, partitions=2)
        # A clean rollback is four events. These lose its abort, its undo too, and so on.
        watches = {
            size: Watch(settings=settings, digest_key=KEY, buffer=size) for size in (1, 2, 3, 4)
        }
        for watch in watches.values():
            watch.namespace("connected").read("k")
            assert watch.flush(PATIENCE)
        kafka.stop()
        for size, watch in watches.items():
            clean_rollback(watch, f"cut-{size}")
        roomy = watches[4]
        clean_rollback(roomy, "whole-branch")
        data = roomy.mapping("cut-4")
        data["k"] = "an outsider's value, which is dropped"
        spanning = roomy.run().branch()
        kafka.start()
        assert all(watch.flush(PATIENCE) for watch in watches.values())
        with spanning:
            data["k"] = 1
        spanning.rollback()
        assert all(watch.close(PATIENCE) for watch in watches.values())
        events = on_the_topic(settings)
    for name in ("cut-1", "cut-2", "cut-3", "cut-4", "whole-branch"):
        rules = set(verdicts([event for event in events if event.namespace == name]))
        assert rules - {"abandoned_branch"} == {"evidence_gap"}, name


ADOPTER = """
    import sys, time
    real = time.time
    time.time = lambda: real() - 3600  # a host whose clock is far behind
    from monitor import Watch
    watch = Watch()
    with watch.adopt(sys.argv[1]) as branch:
        watch.namespace("first").write("k", 2, before=1)
        watch.namespace("second").write("k", 2)
    if sys.argv[2] == "commit":
        branch.commit()
    print(branch.hand_over())
    assert watch.close(100) and not watch.alerts, watch.alerts
"""


@pytest.mark.parametrize("ends", ["commit", "come back"])
def test_a_branch_goes_to_another_process_with_its_clock_and_counts(env, settings, ends):
    watch = Taped(settings=settings)
    first = watch.namespace("first")
    with watch.run() as run:
        parent = run.branch("parent")
        with parent.branch("traveller") as branch:
            first.write("k", 1)
        token = run_python(ADOPTER, branch.hand_over("second"), ends, env=env)
        assert watch.adopt(token) is branch
        branch.commit()
        parent.commit()
    assert watch.close(PATIENCE)
    events = on_the_topic(settings)
    writes = [e.digest for e in events if e.namespace == "first" and e.op == "write"]
    assert writes == [watch.digest(1), watch.digest(2)]
    assert (branch.state, verdicts(events), watch.alerts) == ("survived", [], [])


def test_a_branch_that_is_away_is_left_alone(watch, observer):
    store = watch.namespace("n")
    with watch.run() as run, run.branch("traveller") as branch:
        store.write("k", 1)
        token = branch.hand_over()
    observer.adopt(token).commit()
    with watch.run().branch("reader") as reader:
        store.read("k", 1)
    reader.commit()  # only the worker can know what became of the writer
    watch.close()
    assert (watch.alerts, verdicts(watch.events + observer.events)) == ([], [])


def test_the_guard_still_holds_for_a_branch_that_came_back(watch, observer):
    data, run = watch.mapping("m"), watch.run()
    with run.branch("loser") as loser:
        data["k"] = 1
    with run.branch("traveller") as traveller:
        data["k"]
    watch.adopt(observer.adopt(traveller.hand_over()).hand_over())
    loser.rollback()
    with pytest.raises(RollbackContaminationError):
        traveller.commit()


def test_a_token_needs_the_same_digest_key(watch):
    with pytest.raises(UserError, match="digest key"):
        Watch(digest_key=KEY * 2).adopt(watch.run().branch().hand_over())
    with pytest.raises(ValueError, match="not a token"):
        watch.adopt("{}")


def zombie_write(watch):
    store = watch.namespace("store")
    with watch.run().branch() as loser:
        store.read("k")
        loser.abort()
        store.write("k", 1)


@pytest.mark.parametrize("observe", [False, True])
def test_an_idle_process_still_logs_its_last_alert(settings, caplog, observe):
    zombie_write(watch := Watch(settings=settings, observe=observe))
    wait_for(lambda: "zombie_write" in caplog.text, "the log")
    assert watch.close()


def test_a_callback_hears_of_an_alert_during_the_call_that_causes_it(settings):
    heard = []
    with Watch(settings=settings, observe=True, on_alert=heard.append) as watch:
        zombie_write(watch)
        assert [alert.rule for alert in heard] == ["zombie_write"]


def test_an_alert_that_waits_at_a_fork_or_an_exit_is_logged_once(env, settings):
    logged = run_python(
        """
        import logging, multiprocessing, sys, monitor
        from tests.sdk.test_streaming import zombie_write
        logging.basicConfig(stream=sys.stdout)
        watch = monitor.Watch(observe=True)
        zombie_write(watch)
        child = multiprocessing.get_context("fork").Process(target=zombie_write, args=[watch])
        child.start(), child.join()
        zombie_write(watch)
        """,
        env=env,
    )
    assert logged.count("rollwatch:zombie_write") == 3


def test_the_guard_refuses_a_read_that_was_evicted_half_way_through_a_batch(settings):
    with Watch(settings=settings, memory=2**18) as watch:
        data, run = watch.mapping("m"), watch.run()
        with run.branch() as loser:
            data["k"] = 1
        with run.branch() as reader:
            data["k"]
            for number in range(3000):
                data[number] = number
        loser.rollback(force=True)
        assert watch._core.engine.engine.stats.evictions
        with pytest.raises(RollbackContaminationError):
            reader.commit()
