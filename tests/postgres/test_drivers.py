"""Each way in which an application can reach the database. The functions run in the agent."""

import asyncio
import gc
import weakref
from contextlib import suppress

import asyncpg
import psycopg
import pytest
from psycopg_pool import AsyncConnectionPool

from tests.postgres import support
from tests.postgres.support import ROWS, new_branch, pgbouncer, play, unwatched, winner

INSERT = "INSERT INTO stock (sku, qty) VALUES (%s, 1)"
INSERT_1 = INSERT.replace("%s", "$1")


@pytest.fixture(autouse=True)
def _rows(shop):
    unwatched(shop, ROWS)


def keys(seen):
    return sorted(act.rpartition("/")[2] for act in seen.acts())


def stored(url):
    return [sku for (sku,) in unwatched(url, "SELECT sku FROM stock WHERE sku > 'b' ORDER BY 1")]


def use_psycopg(url, autocommit):
    with winner(), psycopg.connect(url, autocommit=autocommit) as connection:
        cursor = connection.cursor()
        cursor.executemany(INSERT, [("many1",), ("many2",)])
        with cursor.copy("COPY stock (sku, qty) FROM STDIN") as copy:
            copy.write_row(("copied", 1))
        list(cursor.stream(f"{INSERT} RETURNING sku", ("streamed",)))
        cursor.execute(psycopg.sql.SQL(INSERT.replace("%s", "{}")).format("composed"))
        connection.commit()
        with suppress(psycopg.IntegrityError):
            cursor.executemany(INSERT, [("with a duplicate",), ("a",)])
        connection.rollback()
        with suppress(KeyError), cursor.copy("COPY stock (sku, qty) FROM STDIN") as copy:
            copy.write_row(("given up", 1))
            raise KeyError
        connection.rollback()
        with connection.transaction():
            cursor.execute(INSERT, ("outer",))
            with connection.transaction():
                cursor.execute(INSERT, ("inner",))
            with connection.transaction(force_rollback=True):
                cursor.execute(INSERT, ("rolled back",))
        with connection.pipeline():
            cursor.execute(INSERT, ("piped",))
            connection.commit()
            with connection.transaction():
                cursor.execute(INSERT, ("piped outer",))
                with connection.transaction(force_rollback=True):
                    cursor.execute(INSERT, ("piped and rolled back",))
        with suppress(psycopg.IntegrityError), connection.pipeline():
            cursor.execute(f"{INSERT} RETURNING sku", ("fetched and undone",)).fetchall()
            cursor.execute(INSERT, ("a",))
        connection.rollback()
        for number in range(8):  # which prepares it
            cursor.execute(INSERT, (f"prepared{number}",))


async def _use_asyncpg(url):
    connection = await asyncpg.connect(url)
    await connection.executemany(INSERT_1, [("many1",), ("many2",)])
    await connection.copy_records_to_table("stock", records=[("copied", 1)], columns=("sku", "qty"))
    await (await connection.prepare(INSERT_1)).fetchval("prepared")
    with suppress(asyncpg.UniqueViolationError):
        await connection.executemany(INSERT_1, [("with a duplicate",), ("a",)])
    async with connection.transaction():
        await connection.execute(INSERT_1, "outer")
        with suppress(asyncpg.DataError):
            await connection.execute(INSERT_1, 7)  # refused before it is sent
        with suppress(KeyError):
            async with connection.transaction():
                await connection.execute(INSERT_1, "rolled back")
                raise KeyError
        async for _ in connection.cursor(f"{INSERT_1} RETURNING sku", "through a cursor"):
            pass
        await (await connection.cursor(f"{INSERT_1} RETURNING sku", "through a portal")).fetch(5)
    await connection.close()


def use_asyncpg(url):
    with winner():
        asyncio.run(_use_asyncpg(url))


@pytest.mark.parametrize("use", [(use_psycopg, True), (use_psycopg, False), (use_asyncpg,)])
def test_what_is_reported_is_what_was_stored(agent, shop, use):
    seen = agent(use[0], shop, *use[1:])
    assert len(stored(shop)) >= 7
    assert keys(seen) == sorted(stored(shop))
    assert seen.rules() == []


async def _share_a_pool(url, driver):
    async def work(number):
        with winner(f"task{number}"):
            async with acquire() as connection, connection.transaction():
                sql, sku = (INSERT_1, f"task{number}") if driver == "asyncpg" else (INSERT, None)
                await connection.execute(sql, sku or (f"task{number}",))
                await asyncio.sleep(0)

    if driver == "asyncpg":
        pool = await asyncpg.create_pool(url, min_size=4, max_size=4, statement_cache_size=0)
        acquire = pool.acquire
    else:
        pool = AsyncConnectionPool(url, min_size=4, open=False, kwargs={"prepare_threshold": None})
        await pool.open()
        acquire = pool.connection
    await asyncio.gather(*map(work, range(50)))
    await pool.close()


def share_a_pool(url, driver):
    asyncio.run(_share_a_pool(url, driver))


@pytest.fixture(scope="module")
def pooled(shop):
    with pgbouncer(shop) as url:
        yield url


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_pools_and_pgbouncer_keep_each_write_with_its_branch(agent, shop, pooled, driver):
    namespaces = set()
    for url in (shop, pooled):
        unwatched(shop, ROWS)
        seen = agent(share_a_pool, url, driver)
        assert sorted(seen.acts()) == sorted(f"task{n} write stock/task{n}" for n in range(50))
        namespaces |= {event.namespace for event in seen.events}
    assert len(namespaces) == 1


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
def test_an_unwatched_client_of_the_same_pgbouncer_hears_nothing(agent, pooled, driver):
    script = """
        L: UPDATE stock SET qty = %s WHERE sku = 'a' <- 1
        W: SELECT * FROM stock WHERE sku = %s <- 'a'
        L: UPDATE stock SET qty = %s WHERE sku = 'a' <- 10
        L: abort!
    """
    assert agent(play, driver, pooled, script).rules() == ["contaminated_read"]
    with psycopg.connect(pooled, autocommit=True) as connection:
        connection.add_notice_handler((notices := []).append)
        for _ in range(4):
            connection.execute("UPDATE stock SET qty = qty + 1")
    assert notices == []


def listen_to_notices(url):
    sql = "DO $$ BEGIN UPDATE stock SET qty = 1; RAISE NOTICE 'its own'; END $$"
    heard = []

    async def with_asyncpg():
        connection = await asyncpg.connect(url)
        connection.add_log_listener(lambda _, notice: heard.append(notice.message))
        await connection.execute(sql)
        await connection.close()

    with psycopg.connect(url) as connection:
        connection.add_notice_handler(lambda notice: heard.append(notice.message_primary))
        cursor = psycopg.ClientCursor(connection)
        assert cursor.execute(sql)._query.query.decode() == sql
        assert cursor.mogrify("SELECT %s", [1]) == "SELECT 1"
    asyncio.run(with_asyncpg())
    gc.disable()
    dropped = weakref.ref(connection)
    del connection, cursor
    gc.enable()
    return heard, dropped() is None


def test_the_application_sees_only_its_own_notices_and_queries(agent, shop):
    seen = agent(listen_to_notices, shop)
    assert seen.result == (["its own", "its own"], True)
    assert keys(seen) == ["a", "a", "b", "b"]


def cancel_a_write(url, driver, in_transaction):
    async def hedge():
        if driver == "asyncpg":
            connection = await asyncpg.connect(url)
        else:
            connection = await psycopg.AsyncConnection.connect(url, autocommit=True)
        await connection.execute("BEGIN" if in_transaction else "SELECT 1")
        with new_branch("L") as loser, suppress(TimeoutError):
            slow = "UPDATE stock SET qty = 0 WHERE sku = 'a' AND pg_sleep(30) IS NOT NULL"
            await asyncio.wait_for(connection.execute(slow), 0.05)
        await connection.execute("ROLLBACK")
        loser.abort()
        with winner("W"):
            await connection.execute("UPDATE stock SET qty = 0 WHERE sku = 'b'")
        await connection.close()

    asyncio.run(hedge())


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize(("in_transaction", "rules"), [(False, ["evidence_gap"]), (True, [])])
def test_a_cancelled_write_is_unverified_if_it_may_have_committed(
    agent, shop, driver, in_transaction, rules
):
    seen = agent(cancel_a_write, shop, driver, in_transaction)
    assert seen.acts() == ["W write stock/b"]
    assert seen.rules() == rules


def lose_the_connection(url):
    with new_branch() as branch, psycopg.connect(url) as connection:
        connection.execute(INSERT, ("c",))
        unwatched(url, f"SELECT pg_terminate_backend({connection.info.backend_pid}, 10000)")
        with pytest.raises(psycopg.OperationalError):
            connection.commit()
    branch.abort()


def test_a_commit_with_no_answer_is_unverified(agent, shop):
    seen = agent(lose_the_connection, shop)
    assert (seen.acts(), seen.rules()) == ([], ["evidence_gap"])


def while_a_loser_is_open(url, read):
    with new_branch("L") as loser, psycopg.connect(url, autocommit=True) as connection:
        connection.execute(INSERT, ("c",))
        with winner("W"):
            read(url)
        connection.execute("DELETE FROM stock WHERE sku = 'c'")
    loser.abort()


def server_cursor(url):
    with psycopg.connect(url) as connection, connection.cursor("named") as cursor:
        cursor.execute("SELECT * FROM stock").fetchall()


def copy_out(url):
    with psycopg.connect(url) as connection, connection.cursor().copy("COPY stock TO STDOUT") as c:
        list(c)


def binary_dicts(url):
    with psycopg.connect(url, row_factory=psycopg.rows.dict_row) as connection:
        connection.execute("SELECT * FROM stock WHERE sku = %(s)s", {"s": "c"}, binary=True)


@pytest.mark.parametrize(
    ("read", "rule"),
    [
        (server_cursor, "unproven_read"),
        (copy_out, "unproven_read"),
        (binary_dicts, "contaminated_read"),
    ],
)
def test_other_ways_to_read(agent, shop, read, rule):
    assert agent(while_a_loser_is_open, shop, read).rules() == [rule]


def _models():
    from sqlalchemy import orm

    class Base(orm.DeclarativeBase):
        pass

    class Stock(Base):
        __tablename__ = "stock"
        sku: orm.Mapped[str] = orm.mapped_column(primary_key=True)
        qty: orm.Mapped[int]

    return Stock


def _saga(session):
    """L reserves stock in two commits and releases it, while W looks."""
    stock, loser = _models(), new_branch("L")
    with loser:
        session.get(stock, "a").qty -= 1
        with suppress(KeyError), session.begin_nested():
            session.add(stock(sku="rolled back", qty=1))
            session.flush()
            raise KeyError
        session.commit()
    with winner("W"):
        session.get(stock, "a")
        session.commit()
    with loser:
        session.get(stock, "a").qty += 1
        session.commit()
    loser.abort()


def use_sqlalchemy(url, driver):
    import sqlalchemy.orm
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    async def run():
        engine = create_async_engine(url.replace(":", f"+{driver}:", 1))
        async with AsyncSession(engine) as session:
            await session.run_sync(_saga)
        await engine.dispose()

    if driver != "psycopg":
        return asyncio.run(run())
    engine = sqlalchemy.create_engine(url.replace(":", "+psycopg:", 1))
    with sqlalchemy.orm.Session(engine) as session:
        _saga(session)
    return engine.dispose()


def use_django(url, _):
    import django
    from django.conf import settings
    from django.db import connection, models, transaction

    given = psycopg.conninfo.conninfo_to_dict(url)
    database = {name.upper().removeprefix("DB"): value for name, value in given.items()}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"} | database}
    )
    django.setup()

    class Stock(models.Model):
        sku = models.TextField(primary_key=True)
        qty = models.IntegerField()

        class Meta:
            app_label, db_table = "shop", "stock"

    with new_branch("L") as loser, transaction.atomic():
        Stock.objects.filter(sku="a").update(qty=models.F("qty") - 1)
        with suppress(KeyError), transaction.atomic():
            Stock.objects.create(sku="rolled back", qty=1)
            raise KeyError
    with winner("W"):
        Stock.objects.get(pk="a")
    with loser:
        Stock(sku="a", qty=10).save()
    loser.abort()
    connection.close()


@pytest.mark.parametrize(
    ("use", "driver"),
    [
        (use_sqlalchemy, "psycopg"),
        (use_sqlalchemy, "psycopg_async"),
        (use_sqlalchemy, "asyncpg"),
        (use_django, None),
    ],
)
def test_orms(agent, shop, use, driver):
    seen = agent(use, shop, driver)
    assert seen.acts() == ["L write stock/a", "L undo stock/a"]
    assert seen.rules() == ["contaminated_read"]


def prepare_before_the_install(url):
    from monitor.postgres import scripts
    from monitor.sdk.integrations.postgres import servers

    async def run():
        connection = await asyncpg.connect(url)
        await connection.execute(INSERT_1, "c")
        unwatched(url, scripts.install(["stock"], []))
        for server in servers._servers.values():
            server.due = 0
        with winner():
            await connection.execute(INSERT_1, "d")
        unwatched(url, scripts.uninstall([]))
        await connection.execute(f"{INSERT_1} ON CONFLICT DO NOTHING", "d")
        await connection.close()

    asyncio.run(run())


def test_install_and_uninstall_under_a_running_application(agent, server):
    seen = agent(prepare_before_the_install, support.new_database(server, watched=()))
    assert seen.rules() == ["evidence_gap"]
    assert "prepared before the triggers" in seen.alerts()[0].summary
