"""A retry that looks before it acts, in an ordinary SQLAlchemy application."""

from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from secrets import token_hex

import psycopg
import pytest
from msgspec.structs import replace
from sqlalchemy import create_engine, exists, select, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column
from tenacity import Retrying, stop_after_attempt

import monitor
from monitor.engine.engine import Engine
from monitor.engine.history import in_order
from monitor.sdk.integrations.frameworks.scopes import TurnScope, begin_attempt
from tests.postgres.support import ROWS, Agent, unwatched, winner
from tests.support.waiting import PATIENCE


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    ref: Mapped[str | None]
    status: Mapped[str | None]


def get_or_create(session, attempt, ref="r2"):
    order = session.scalars(select(Order).filter_by(ref=ref)).first()
    if order is None:
        session.add(order := Order(ref=ref))
        session.commit()
    return order


def one_more_each_time(session, attempt):
    for number in range(attempt):
        get_or_create(session, attempt, f"new-{number}")


def merge(session, attempt):
    for number in range(attempt):
        session.merge(Order(id=7 + number, status="new"))
        session.commit()


def unless_it_exists(session, attempt):
    if not session.scalar(select(exists().where(Order.ref == "r2"))):
        session.add(Order(ref="r2"))


def catch_the_conflict(session, attempt):
    with suppress(IntegrityError), session.begin_nested():
        session.add(Order(ref="r2"))


def pay_once(session, attempt):
    session.get(Order, 1).status = "paid"


def _not_yet_done(done, attempt):
    return [f"new-{number}" for number in range(attempt) if f"new-{number}" not in done]


def list_and_do_the_rest(session, attempt):
    done = [each.ref for each in session.scalars(select(Order))]
    session.add_all(Order(ref=ref) for ref in _not_yet_done(done, attempt))


def list_without_keys_and_do_the_rest(session, attempt):
    done = session.scalars(select(Order.ref)).all()
    session.add_all(Order(ref=ref) for ref in _not_yet_done(done, attempt))


def newest_first(session, attempt):
    for number in reversed(range(attempt)):
        get_or_create(session, attempt, f"new-{number}")


def insert(session, attempt):
    session.add(Order(status="new"))


def find_one_table_and_repeat_another(session, attempt):
    if not session.scalar(text("SELECT sku FROM stock WHERE sku = 'c'")):
        session.execute(text("INSERT INTO stock VALUES ('c', 1)"))
    insert(session, attempt)


def take_and_insert(session, attempt):
    session.execute(text("SELECT * FROM stock WHERE sku = 'a'"))
    session.execute(text("UPDATE stock SET qty = qty - 1 WHERE sku = 'a'"))
    insert(session, attempt)


def look_for_another(session, attempt):
    get_or_create(session, attempt, f"ref-{attempt}")


def get_and_take_back(session, attempt):
    order = get_or_create(session, attempt)
    session.scalars(select(Order).filter_by(ref="other")).all()
    if attempt > 1:
        session.delete(order)


def claim(session, attempt):
    session.execute(text("INSERT INTO orders (ref) VALUES ('r2') ON CONFLICT DO NOTHING"))


def in_a_loop(attempts):
    return Retrying(stop=stop_after_attempt(attempts), reraise=True)


def in_a_queue(attempts):
    """As Celery's and Temporal's integrations do, this aborts an attempt before the next begins."""
    task = f"task/{token_hex(4)}"
    for number in range(1, attempts + 1):
        yield TurnScope("queue", begin_attempt(task, number))


def retry(url, work, attempts, failures, runner=in_a_loop, cleanup=None):
    unwatched(url, ROWS)
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with suppress(TimeoutError):
        for number, attempt in enumerate(runner(attempts), 1):
            with suppress(TimeoutError), attempt, Session(engine) as session:
                work(session, number)
                session.commit()
                if number <= failures:
                    raise TimeoutError
    if cleanup:
        with Session(engine) as session, session.begin():
            cleanup(session)
    with winner("later"), Session(engine) as session:
        session.scalars(select(Order)).all()
    engine.dispose()
    return unwatched(url, "SELECT count(*) FROM orders")[0][0]


RUNNERS = pytest.mark.parametrize("runner", [in_a_loop, in_a_queue])


@RUNNERS
@pytest.mark.parametrize("attempts", [2, 3])
@pytest.mark.parametrize(
    "work",
    [get_or_create, one_more_each_time, merge, unless_it_exists, catch_the_conflict, pay_once],
)
def test_a_retry_keeps_what_it_finds(agent, shop, work, attempts, runner):
    seen = agent(retry, shop, work, attempts, attempts - 1, runner)
    added = {one_more_each_time: attempts, merge: attempts, pay_once: 0}.get(work, 1)
    assert seen.result == str(1 + added)
    assert seen.rules() == ["kept_row"]


@RUNNERS
@pytest.mark.parametrize(
    "work", [insert, look_for_another, find_one_table_and_repeat_another, take_and_insert]
)
def test_a_second_insert_still_pages(agent, shop, work, runner):
    seen = agent(retry, shop, work, 2, 1, runner)
    assert seen.result == "3"
    pages = [each for each in seen.alerts() if each.event_class == "byzantine_rollback"]
    assert {(each.rule, *each.keys) for each in pages} == {
        ("incomplete_undo", "orders/2"),
        ("residue_read", "orders/2"),
    }


@RUNNERS
@pytest.mark.parametrize("attempts", [2, 3])
@pytest.mark.parametrize(
    "work", [list_and_do_the_rest, list_without_keys_and_do_the_rest, newest_first]
)
def test_a_job_that_resumes_keeps_the_finished_rows(agent, shop, work, attempts, runner):
    seen = agent(retry, shop, work, attempts, attempts - 1, runner)
    assert (seen.result, seen.rules()) == (str(1 + attempts), ["kept_row"])


ORDER = "INSERT INTO orders VALUES ({0}, 'r{0}'); INSERT INTO lines VALUES ({0}, 1)"
RESUMED = {
    "it asks for what is not done": (
        "UPDATE stock SET note = 'done' WHERE sku = 'a'; " + ORDER.format(2),
        "SELECT * FROM stock WHERE note <> 'done'",
        "UPDATE stock SET note = 'done' WHERE sku = 'b'; " + ORDER.format(3),
    ),
    "it takes what is left of a queue": (
        "DELETE FROM stock WHERE sku = 'a'",
        "SELECT * FROM stock",
        "DELETE FROM stock WHERE sku = 'b'",
    ),
    "it finds an order, and so skips its lines": (ORDER.format(2), "SELECT * FROM orders"),
    "it meets an order, and so skips its lines": (
        ORDER.format(2),
        "INSERT INTO orders VALUES (2, 'r2') ON CONFLICT DO NOTHING",
    ),
    "it goes on from the place that the job's own row holds": (
        "INSERT INTO stock VALUES ('job', 1); " + ORDER.format(2),
        "SELECT * FROM stock WHERE sku = 'job'",
        "UPDATE stock SET qty = 2 WHERE sku = 'job'; " + ORDER.format(3),
    ),
    "it counts more rows than one alert shows": (
        "INSERT INTO orders SELECT generate_series(2, 1500)",
        "SELECT max(id) FROM orders",
        "INSERT INTO orders SELECT generate_series(1501, 1510)",
    ),
}


def resume(session, attempt, statements):
    for statement in statements[:1] if attempt == 1 else statements[1:]:
        session.execute(text(statement))


@RUNNERS
@pytest.mark.parametrize("story", RESUMED)
def test_a_retry_that_finds_a_part_of_the_work_may_keep_the_rest(agent, shop, story, runner):
    seen = agent(retry, shop, partial(resume, statements=RESUMED[story]), 2, 1, runner)
    assert seen.verdict() == "unverified", seen.alerts()
    assert "kept_row" in seen.rules()


def list_between_attempts(url, work):
    def runner(attempts):
        for attempt in in_a_queue(attempts):
            yield attempt
            with winner("other"), psycopg.connect(url) as connection:
                connection.execute("SELECT * FROM orders")

    return retry(url, work, 2, 1, runner)


@pytest.mark.parametrize(
    ("work", "rules"),
    [(get_or_create, ["kept_row"]), (claim, []), (insert, ["incomplete_undo", "residue_read"])],
)
def test_another_reads_the_row_before_the_retry(agent, shop, work, rules):
    assert agent(list_between_attempts, shop, work).rules() == rules


@RUNNERS
@pytest.mark.parametrize("work", [get_or_create, one_more_each_time])
def test_a_retry_that_fails_too_keeps_nothing(agent, shop, work, runner):
    rules = agent(retry, shop, work, 2, 2, runner).rules()
    assert "incomplete_undo" in rules
    assert "kept_row" not in rules


@pytest.mark.parametrize("failures", [1, 2])
def test_a_retry_takes_out_what_it_had_kept(agent, shop, failures):
    seen = agent(retry, shop, get_and_take_back, 2, failures)
    assert seen.result == "1"
    assert seen.verdict() != "damage", seen.alerts()


def pay_again(session, attempt):
    session.get(Order, 1)
    session.execute(text("UPDATE orders SET status = 'paid' WHERE id = 1"))


@pytest.mark.parametrize(("work", "rules"), [(one_more_each_time, ["kept_row"]), (pay_again, [])])
def test_a_look_may_be_stamped_after_the_write_that_followed_it(agent, shop, work, rules):
    seen = agent(retry, shop, work, 2, 1)
    delays = {"read": 50_000, "commit": 60_000, "abort": 60_000}
    start = next(n for n, each in enumerate(seen.events) if each.retry_of)
    seen.events[start:] = [
        replace(each, seq=each.seq + delays.get(each.op, 0))
        for each in seen.events[start:]
        if each.branch != "later"
    ]
    assert seen.rules() == rules


def test_a_queued_retry_adopts_through_a_conflict(agent, shop):
    assert agent(retry, shop, claim, 3, 2, in_a_queue).rules() == []


def delete_it(session):
    session.execute(text("DELETE FROM orders WHERE ref = 'r2'"))


def load_it(session):
    return session.get(Order, 2)


def load_and_delete_it(session):
    session.delete(load_it(session))


@pytest.mark.parametrize(
    ("cleanup", "rules"),
    [
        (delete_it, ["covered_write"]),
        (load_and_delete_it, ["covered_write", "unproven_read"]),
        (load_it, ["incomplete_undo", "residue_read"]),
    ],
)
def test_the_caller_cleans_up_after_the_last_attempt(agent, shop, cleanup, rules):
    assert agent(retry, shop, get_or_create, 2, 2, in_a_loop, cleanup).rules() == rules


def test_a_row_pages_once_no_retry_has_come(agent, shop):
    events = agent(retry, shop, claim, 1, 1, in_a_queue).events
    engine = Engine()
    for event in in_order(each for each in events if each.branch != "later"):
        assert not engine.feed(event, 1000)
    assert not engine.tick(1029)
    assert [alert.rule for alert in engine.tick(1031)] == ["incomplete_undo"]


def test_a_row_pages_at_once_if_the_retry_has_finished_without_it(agent, shop):
    events = agent(retry, shop, look_for_another, 2, 1).events
    engine = Engine()
    alerts = [alert for event in in_order(events) for alert in engine.feed(event, 1000)]
    assert "incomplete_undo" in [alert.rule for alert in alerts]


def test_a_later_read_may_be_stamped_as_begun_before_the_retry_ended(agent, shop):
    seen = agent(retry, shop, get_or_create, 2, 1)
    end = next(each.seq for each in seen.events if each.op == "commit")
    seen.events = [
        replace(each, since=end - 1) if each.branch == "later" and each.since else each
        for each in seen.events
    ]
    assert seen.rules() == ["kept_row"]


def fail_and_idle(url):
    alerts = SimpleQueue()
    monitor.instrument(on_alert=alerts.put)
    retry(url, claim, 1, 1, in_a_queue)
    return {alerts.get(timeout=PATIENCE).rule for _ in range(2)}


def test_an_idle_process_ends_the_wait(shop):
    with Agent(ROLLWATCH_EFFECT_WAIT="1s") as agent:
        assert agent(fail_and_idle, shop).result == {"incomplete_undo", "residue_read"}
