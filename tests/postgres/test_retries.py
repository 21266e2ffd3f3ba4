"""A retry that looks before it acts, in an ordinary SQLAlchemy application."""

from contextlib import suppress
from queue import SimpleQueue
from secrets import token_hex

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


def list_and_insert(session, attempt):
    session.scalars(select(Order)).all()
    session.add(Order(status="new"))


def insert_and_count(session, attempt):
    session.add(Order(status="new"))
    session.commit()
    session.execute(text("SELECT count(*) FROM orders"))
    session.scalars(select(Order)).all()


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
@pytest.mark.parametrize("work", [list_and_insert, insert_and_count, look_for_another])
def test_a_second_insert_still_pages(agent, shop, work, runner):
    seen = agent(retry, shop, work, 2, 1, runner)
    assert seen.result == "3"
    assert {"incomplete_undo", "residue_read"} <= set(seen.rules())
    assert "kept_row" not in seen.rules()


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
