"""Work that an attempt hands to another thread, against a payment server's ledger."""

from tests.run.both_ways import both_ways, run_once
from tests.run.test_http import POLICY, by_run, ledger_of

START = """
    import asyncio, queue, threading, traceback
    from concurrent.futures import ThreadPoolExecutor
    from multiprocessing.pool import ThreadPool
    from tests.run.shop import attempt, attempts, pay
    def charge(order):
        return pay("requests", order)
    def in_thread(work, *arguments):
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        thread.start()
        return thread
"""


def watch(tmp_path, bank, app):
    options = {"policy": POLICY, "env": {"BANK": bank.url}, "world": ledger_of(bank)}
    return both_ways(tmp_path, START + app, **options)


def test_a_retry_that_pays_from_another_thread_is_damage(tmp_path, bank):
    app = """
    shared = ThreadPoolExecutor(1)
    async def aside(order):
        return await asyncio.get_running_loop().run_in_executor(None, charge, order)
    def mapped(order):
        with ThreadPool(1) as pool:
            return pool.map(charge, [order])
    ways = {
        "pool": lambda order: shared.submit(charge, order).result(),
        "executor": lambda order: asyncio.run(aside(order)),
        "thread": lambda order: in_thread(charge, order).join(),
        "nested": lambda order: in_thread(lambda: shared.submit(charge, order).result()).join(),
        "mapped": mapped,
    }
    for name, way in ways.items():
        attempts(name, lambda: way(name), lambda: way(name))
    with attempt("raises"):
        traceback.print_exception(shared.submit(int, "x").exception())
    """
    outcome = watch(tmp_path, bank, app)
    assert set(outcome.world[0].values()) == {2}
    assert by_run(outcome) == {order: ["repeated_effect"] for order in outcome.world[0]}
    assert "Outside any run" not in outcome.said


def test_a_service_does_not_belong_to_the_attempt_that_happened_to_start_it(tmp_path, bank):
    app = """
    shared, jobs, later = ThreadPoolExecutor(1), queue.Queue(), threading.Event()
    def serve():
        while True:
            charge(jobs.get())
            jobs.task_done()
    def outsider():
        asked.wait()
        shared.submit(charge, "pool").result()
        jobs.put("queue")
        jobs.join()
    asked = threading.Event()
    other = in_thread(outsider)
    with attempt("starter"):
        shared.submit(int).result()
        in_thread(serve)
        sleeper = in_thread(lambda: later.wait() and charge("later"))
        asked.set()
        other.join()
    later.set()
    sleeper.join()
    """
    outcome = watch(tmp_path, bank, app)
    assert outcome.world[0] == {"pool": 1, "queue": 1, "later": 1}
    assert by_run(outcome) == {}
    assert "Outside any run: 3 declared calls." in outcome.said


def test_a_forked_child_and_a_call_inside_an_effect_are_not_the_attempts(tmp_path, bank):
    app = """
    import monitor, multiprocessing
    def in_child():
        child = multiprocessing.get_context("fork").Process(target=charge, args=["child"])
        child.start(), child.join()
    with attempt("forks"):
        in_thread(in_child).join()
    with attempt("explicit", fails=False), monitor.instrument().effect("order 7"):
        in_thread(charge, "explicit").join()
    """
    options = {"policy": POLICY, "env": {"BANK": bank.url}}
    outcome = run_once(tmp_path, START + app, **options)
    sent = [e for e in outcome.events if e.get("status") == "sent"]
    assert [e["run"].partition("-")[0] for e in sent] == ["call", "explicit"]
    assert sent[1]["key"] == "order 7"


def test_the_summary_counts_what_a_standing_thread_writes_to_atomic_keys(tmp_path, services):
    app = """
    import os, redis
    db, jobs, key = redis.from_url(os.environ["REDIS"]), queue.Queue(), f"queued:{os.getpid()}"
    def serve():
        while True:
            db.set(jobs.get(), 1, ex=60)
            jobs.task_done()
    in_thread(serve)
    with attempt("hands it over"):
        jobs.put(key), jobs.join()
    """
    options = {"policy": '[[atomic]]\nkey = "queued:*"', "env": {"REDIS": services.redis}}
    said = run_once(tmp_path, START + app, **options).said
    assert "Outside any run: 1 write. Work that an attempt queues to a standing thread" in said


def test_a_forked_child_does_not_print_the_findings_that_wait_in_its_parent(tmp_path, bank):
    app = """
    import os
    with attempt("fails"):
        charge("parent")
    if not (child := os.fork()):
        attempts("twice", *[lambda: charge("child")] * 2)
        os._exit(0)
    os.waitpid(child, 0)
    """
    said = run_once(tmp_path, START + app, policy=POLICY, env={"BANK": bank.url}).said
    assert said.count("repeated_effect") == 1 and said.count(" ROLLBACK (") == 2
