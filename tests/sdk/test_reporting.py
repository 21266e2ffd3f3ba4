import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor import ABSENT, RollbackContaminationError, Watch
from monitor.codec.validate import InvalidEvent
from monitor.model.timing import Timing
from monitor.settings import Settings
from tests.sdk.support import Taped, run_python
from tests.support.processes import run_rollwatch


def test_importing_loads_no_service_client():
    loaded = run_python("""
        import sys, monitor
        print(any(name.startswith("monitor.sdk") for name in sys.modules))
        monitor.Watch().mapping("m")["k"] = 1
        print([n for n in ("faust", "redis", "confluent_kafka", "langgraph") if n in sys.modules])
    """)
    assert loaded.splitlines() == ["False", "[]"]


def test_the_sdk_needs_neither_unix_nor_the_whole_distribution(pipeline_env, tmp_path):
    said = run_python(
        """
        import os, signal, sys
        import asyncio, redis  # they know Windows by its name, which cannot be faked
        unix = ("fcntl", "grp", "pwd", "resource", "termios")
        whole = ("faust", "aiohttp", "prometheus_client", "httpx2")
        sys.modules.update(dict.fromkeys(unix + whole))
        for name in ("fork", "register_at_fork", "getuid", "killpg", "fchmod", "O_NOFOLLOW"):
            delattr(os, name)
        for name in ("SIGKILL", "SIGHUP", "SIGPIPE", "SIGALRM", "pthread_sigmask"):
            delattr(signal, name)
        import monitor.sdk.pytest_plugin
        from monitor import Watch
        watch = Watch(record=sys.argv[1])
        data, client = watch.mapping("m"), redis.Redis.from_url(os.environ["ROLLWATCH_REDIS"])
        db = watch.redis(name := os.environ["ROLLWATCH_GROUP"], client)
        with watch.run() as run, run.branch():
            data["k"] = db.incr(name)
        print(dict(data), db.get(name), watch.close(100))
        """,
        tmp_path / "events.jsonl",
        env=pipeline_env,
    )
    assert said == "{} None True"


def test_markers_and_counts_go_to_every_namespace_touched_and_no_other(watch):
    one, two, _ = watch.mapping("one"), watch.mapping("two"), watch.mapping("three")
    with watch.run("r", labels={"team": 7}) as run:
        parent = run.branch("p")
        with parent.branch("c") as child:
            one["k"] = 1
            one["k"] = 2
            two.get("k")
        child.commit()
        parent.commit()
    assert watch.steps("two") == [
        ("p", "fork"), ("c", "fork"), ("c", "read"), ("c", "commit"), ("p", "commit"),
    ]  # fmt: skip
    assert watch.steps("three") == []
    assert [e.count for e in watch.events if e.op == "commit"] == [3, 2, 1, 1]
    assert [e.parent for e in watch.events if e.op == "fork"] == [None, "p", None, "p"]
    assert watch.events[0].labels == {"team": "7"}
    first, second = (e for e in watch.events if e.op == "write")
    assert (first.before, second.before) == ("", first.digest)
    assert watch.verdicts() == []


def test_seq_grows_when_the_clock_steps_back(watch, monkeypatch):
    store = watch.namespace("n")
    store.read("k")
    earlier = time.time() - 3600
    monkeypatch.setattr(time, "time", lambda: earlier)
    store.read("k")
    store.read("k")
    assert watch.events[0].seq < watch.events[1].seq < watch.events[2].seq


def test_each_thread_has_its_own_caller(watch):
    data, run, together = watch.mapping("m"), watch.run(), threading.Barrier(4)

    def work(name):
        with run.branch(name):
            together.wait()
            for number in range(50):
                data[f"{name}/{number}"] = number

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    writes = [e for e in watch.events if e.op == "write"]
    assert len(writes) == 200
    assert all(e.key.startswith(e.branch) for e in writes)


def test_each_task_has_its_own_caller_and_passes_it_on(watch):
    data, run = watch.mapping("m"), watch.run()

    async def work(name):
        with run.branch(name):
            await asyncio.sleep(0)
            await asyncio.to_thread(data.__setitem__, name, 1)

    async def main():
        await asyncio.gather(work("a"), work("b"))

    asyncio.run(main())
    assert {(e.branch, e.key) for e in watch.events if e.op == "write"} == {("a", "a"), ("b", "b")}


def test_a_pool_is_an_outsider_unless_the_function_is_wrapped(watch):
    with watch.run().branch("a") as branch, ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: watch.current).result() is None
        assert pool.submit(branch.wrap(lambda: watch.current)).result() is branch
    assert watch.current is None


def test_two_watches_do_not_share_a_caller(watch, observer):
    with watch.run().branch("a"):
        observer.mapping("m")["k"] = 1
    assert observer.steps() == [(None, "write")]


def test_plain_calls_cover_every_op(observer):
    store, run = observer.namespace("n"), observer.run()
    with run.branch("a") as branch:
        store.fork(generation=1)
        store.read("k", ABSENT, snapshot=True)
        store.scan("p/", inspect=True)
        store.write("k", 1, before=ABSENT, generation=2, journal_key="j", irreversible=True)
        store.advance("log", 5)
        store.undo("k", ABSENT)
        store.undo(prefix="p/")
        store.restore(generation=1)
        store.replay("state", "state")
    branch.abort()
    with run.branch("b") as branch:
        store.read("k")
    branch.commit(generation=2)
    fork, read, scan, write, advance, undo, _, restore, replay, abort, *_, commit = observer.events
    assert (fork.generation, read.digest, read.snapshot, scan.prefix) == (1, "", True, "p/")
    assert (write.journal_key, write.irreversible, write.digest) == ("j", True, observer.digest(1))
    assert (advance.position, undo.digest, restore.generation) == (5, "", 1)
    assert (replay.digest, abort.count, commit.generation) == (replay.expected, 9, 2)
    assert observer.verdicts() == []


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda store: store.advance("log", 2**63), InvalidEvent),
        (lambda store: store.write("k", generation="2"), InvalidEvent),
        (lambda store: store.undo(), InvalidEvent),
        (lambda store: store.undo("k", prefix="p"), InvalidEvent),
        (lambda store: store.restore(), ValueError),
        (lambda store: store.read("k", snapshot=True), ValueError),
    ],
)
def test_a_wrong_call_is_refused_before_it_counts(watch, call, error):
    with watch.run().branch(), pytest.raises(error):
        call(watch.namespace("n"))
    assert watch.events == []


def test_any_key_makes_a_valid_event_and_stays_distinct(watch):
    keys = ["", "1", 1, (1, 2), "\udc80", "é" * 5000, "é" * 5000 + "x", b"raw"]
    data = watch.mapping("m")
    data.update(dict.fromkeys(keys, 0))
    assert len({e.key for e in watch.events}) == len(keys)
    assert watch.verdicts() == []


def test_a_write_after_the_abort_is_a_zombie_in_a_new_namespace_too(observer):
    branch = observer.run().branch("a")
    branch.rollback()
    with branch:
        observer.mapping("m")["k"] = 1
    assert observer.verdicts() == ["zombie_write"]


def test_a_recording_can_be_checked(tmp_path):
    path = tmp_path / "events.jsonl"
    watch = Watch(observe=True, record=path)
    with watch.run().branch("a") as branch:
        watch.mapping("m")["k"] = "a secret value"
    branch.abort()
    done = run_rollwatch("check", str(path))
    assert done.returncode == 1
    assert "incomplete_undo" in done.stdout
    assert "secret" not in path.read_text()


def test_a_callback_that_raises_does_not_reach_the_agent(expected_failures):
    data = Watch(on_event=lambda event: 1 / 0).mapping("m")
    data["k"] = 1
    assert data["k"] == 1
    assert "ZeroDivisionError" in expected_failures.text


def test_alerts_are_logged_when_nobody_takes_them(caplog):
    watch = Watch(observe=True)
    with watch.run().branch("a") as branch:
        watch.mapping("m")["k"] = 1
    branch.abort()
    assert "incomplete_undo" in caplog.text


def test_a_run_name_can_be_used_again(watch):
    data = watch.mapping("m")
    for number in range(2):
        with watch.run("nightly") as run:
            with run.branch("a") as kept:
                data["k"] = number
            with run.branch("b"):
                data["j"] = number
            with pytest.raises(ValueError, match="already has"):
                run.branch("a")
            kept.commit()
    assert (data.copy(), watch.verdicts()) == ({"k": 1}, [])


def test_ended_branches_and_their_values_are_let_go():
    watch = Watch()
    data, references = watch.mapping("m"), []
    for number in range(20):
        with watch.run() as run:
            a, b = run.branch(), run.branch()
            for branch in (a, b):
                with branch:
                    data["k"] = value = {number, branch.name}
                references += [weakref.ref(branch), weakref.ref(value)]
            run.reconcile(a)
    del run, a, b, branch, value
    gc.collect()
    assert [each() for each in references if each()] == [data["k"]]


@pytest.mark.parametrize("abandon", [False, True])
def test_the_engine_stays_within_its_budget(abandon):
    watch = Taped(memory=2**20, on_alert=lambda alert: None, on_event=None)
    engine, heaviest = watch._core.engine.engine, 0
    for number in range(2000):
        with watch.run().branch() as branch:
            watch.namespace(f"n{number % 700}").write(number, number)
        if not abandon:
            branch.commit()
        heaviest = max(heaviest, engine.weight)
    assert engine.stats.evictions
    assert heaviest < 2 * 2**20
    assert {alert.rule for alert in watch.alerts} == ({"evidence_gap"} if abandon else set())


def test_timeouts_fire_as_time_passes(monkeypatch):
    watch = Taped(settings=Settings(timing=Timing(branch_timeout=10)))
    with watch.run().branch("a"):
        watch.mapping("m")["k"] = 1
    later = time.time() + 100
    monkeypatch.setattr(time, "time", lambda: later)
    assert [alert.rule for alert in watch.alerts] == ["abandoned_branch"]


def test_every_event_names_its_source_and_a_forked_child_is_another():
    sources = run_python("""
        import multiprocessing, monitor
        watch = monitor.Watch(on_event=lambda event: print(event.source, flush=True))
        data = watch.mapping("m")
        data.get("k")
        child = multiprocessing.get_context("fork").Process(target=data.get, args=["k"])
        child.start(), child.join()
        data.get("k")
    """).split()
    assert sources[0] == sources[2] != sources[1] != "None"


def test_two_runs_of_one_name_differ_in_run_id_and_a_hand_over_keeps_it(watch):
    elsewhere = Taped()
    for _ in range(2):
        with watch.run("t1").branch() as branch:
            watch.mapping("m").get("k")
        with elsewhere.adopt(branch.hand_over()).branch():
            elsewhere.mapping("other").get("k")
        branch.commit()
    first, second = (e.run_id for e in watch.events if e.op == "fork")
    assert None is not first != second
    assert [e.run_id for e in elsewhere.events if e.op == "fork"][:2] == [first, first]


def test_made_up_branch_names_differ_between_processes(watch):
    assert watch.run("t1").branch().name != Taped().run("t1").branch().name


def test_a_retry_can_name_a_branch_of_another_process(watch):
    with watch.run("t1").branch("again", retry_of="quote"):
        watch.mapping("m")["k"] = 1
    assert (watch.events[0].op, watch.events[0].retry_of) == ("fork", "quote")


def test_an_undo_says_what_the_key_held_wherever_that_is_known(watch, a):
    data, plain = watch.mapping("m", {"k": 0}), {"k": 1, "j": 1}
    store = watch.namespace("n", read_back=plain.get)
    with a:
        data["k"] = 1
        store.write("k", 1, before=0, undo=lambda: plain.update(k=0))
        store.write("j", 1, before=0)
        with store.undoing("j", 0):
            plain["j"] = 0
        store.write("i", 1, before=0)
        store.undo("i", 0, before=1)
    a.rollback()
    undos = [(e.before, e.digest) for e in watch.events if e.op == "undo"]
    assert (undos, watch.verdicts()) == ([(watch.digest(1), watch.digest(0))] * 4, [])


@pytest.mark.parametrize("late", ["after the retention", "after the engine made room"])
def test_a_loser_is_a_zombie_however_late_it_writes(monkeypatch, late):
    watch = Taped(observe=True, memory=2**18)
    data = watch.mapping("m")
    with watch.run().branch("a") as loser:
        data.get("k")
    loser.rollback()
    if late == "after the retention":
        later = time.time() + 30 * 86400
        monkeypatch.setattr(time, "time", lambda: later)
    for number in range(1500):
        with watch.run().branch() as other:
            data[number] = number
        other.commit()
    watch.events.clear()  # as a worker that has forgotten it
    with loser:
        data["k"] = data["j"] = 1
    assert [alert.rule for alert in watch.alerts if alert.culprit == "a"] == ["zombie_write"]
    if late == "after the retention":
        assert watch.verdicts() == ["zombie_write"]


@pytest.mark.parametrize("method", ["judge", "tick", "shrink", "preview", "undecided_sources"])
@pytest.mark.parametrize("reset_fails", [False, True])
def test_after_an_exception_the_engine_starts_again_and_says_so(
    watch, a, expected_failures, method, reset_fails
):
    data, engine = watch.mapping("m"), watch._core.engine.engine
    with a:
        data["k"] = 1
    half_changed = engine.spaces["m"]

    def fail_once(*_):
        delattr(engine, method)
        raise ZeroDivisionError

    setattr(engine, method, fail_once)
    if reset_fails:
        engine.reset = lambda *_: 1 / 0
    assert {alert.rule for alert in watch.alerts} <= {"evidence_gap"}
    a.commit()
    assert any("engine failed" in alert.summary for alert in watch.alerts)
    assert watch._core.engine.engine.spaces["m"] is not half_changed
    with watch.run().branch() as loser, watch.run().branch() as reader:
        loser.wrap(data.update)(k=2)
        data["k"]
    loser.rollback()
    with watch.refuses(RollbackContaminationError, "contaminated_read"):
        reader.commit()
