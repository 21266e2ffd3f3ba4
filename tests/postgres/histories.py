"""Random branches with right and wrong compensations, and the truth about them by execution."""

from dataclasses import dataclass, field
from random import Random

from tests.postgres import support
from tests.postgres.support import Client, unwatched

TABLES = """
CREATE TABLE stock (sku text PRIMARY KEY, qty integer, note text, updated_at timestamptz);
CREATE TABLE orders (id integer PRIMARY KEY, sku text);
"""
ROWS = """
DELETE FROM stock; DELETE FROM orders;
INSERT INTO stock VALUES ('a', 1000, 'a'), ('b', 1000, 'b'), ('c', 1000, 'c');
INSERT INTO orders VALUES (1, 'a'), (2, 'b');
"""
STATE = "SELECT sku, qty::text, note FROM stock UNION SELECT sku, id::text, '' FROM orders"
READS = (
    "SELECT * FROM stock WHERE sku = '{sku}'",
    "SELECT qty FROM stock WHERE sku = '{sku}'",
    "SELECT sku, note FROM stock",
    "SELECT sum(qty) FROM stock",
    "SELECT sku FROM stock WHERE qty = 1000",
    "SELECT * FROM orders WHERE sku = '{sku}'",
    "SELECT * FROM orders WHERE id = {order}",
    "SELECT count(*) FROM orders",
)
DRIVERS = ("psycopg", "asyncpg", "psycopg-async")

_open = {}


def perform(driver, url, name, statements):
    """In an agent. A statement of "commit" or "abort" ends the branch."""
    if _open.get("url") != url:
        if "client" in _open:
            _open["client"].close()
        _open.update(url=url, client=Client(driver, url))
    branch = _open.get(name) or _open.setdefault(name, support.new_branch(name))
    if statements in (["commit"], ["abort"]):
        return getattr(_open.pop(name), statements[0])()
    with branch:
        return _answers(_open["client"], statements)


def _answers(client, statements):
    answers = [client(each) for each in statements]
    return [sorted(map(repr, rows)) for rows in answers if rows is not None]


@dataclass
class History:
    steps: list = field(default_factory=list)  # the branch, its statements, and their answers
    losers: set = field(default_factory=set)
    events: list = field(default_factory=list)
    state: list = field(default_factory=list)
    at_aborts: dict = field(default_factory=dict)  # the state, by the number of steps until then

    def __str__(self):
        return "\n".join(f"{name}: {'; '.join(sql)} -> {got}" for name, sql, got in self.steps)

    def again(self, client, url, without, steps=None):
        """Whether all answers are the same without those branches, and the state then."""
        unwatched(url, ROWS)
        is_same = True
        for name, statements, answers in self.steps[:steps]:
            if name not in without and statements not in (["commit"], ["abort"]):
                is_same &= _answers(client, statements) == answers
        return is_same, sorted(unwatched(url, STATE))

    def truth(self, client, url):
        """It is "passing" if a rollback left the state wrong, and chance mended it unread."""
        if self.again(client, url, self.losers) != (True, self.state):
            return "damaged"
        for steps, state in self.at_aborts.items():
            lost = {name for name, sql, _ in self.steps[:steps] if sql == ["abort"]}
            if all(self.again(client, url, e, steps)[1] != state for e in (lost, self.losers)):
                return "passing"
        return "healthy"


def _program(random, url, number, loses, is_careful):
    """Yields the statements of each step. It looks at the tables to know what it found."""

    def look(sql):
        return [value for row in unwatched(url, sql) for value in row]

    compensations = []
    for step in range(random.randint(1, 3)):
        sku, order, unique = random.choice("abc"), random.randint(1, 3), 10 + 3 * number + step
        row = f"WHERE sku = '{sku}'"
        kind = random.choice(["add", "add", "note", "insert", "delete", "claim", "read", "read"])
        right, wrong = None, [None]
        if kind == "read":
            sql = random.choice(READS).format(sku=sku, order=order)
        elif kind == "add":
            # No two sets of amounts have one sum, so no error cancels another.
            [found], amount = look(f"SELECT qty FROM stock {row}"), 3 ** (3 * number + step)
            sql = f"UPDATE stock SET qty = qty - {amount} {row}"
            right = f"UPDATE stock SET qty = qty + {amount} {row}"
            wrong += [f"UPDATE stock SET qty = {found} {row}", f"{right}; {right}"]
        elif kind == "note":
            [found] = look(f"SELECT note FROM stock {row}")
            sql = f"UPDATE stock SET note = '{unique}' {row}"
            wrong.append(f"UPDATE stock SET note = '{found}' {row}")
            right = f"{wrong[-1]} AND note = '{unique}'"
        elif kind == "insert":
            sql = f"INSERT INTO orders VALUES ({unique}, '{sku}')"
            right = f"DELETE FROM orders WHERE id = {unique}"
            wrong.append(f"DELETE FROM orders WHERE id = {order}")
        elif kind == "delete":
            sql = f"DELETE FROM orders WHERE id = {order}"
            for found in look(f"SELECT sku FROM orders WHERE id = {order}"):
                right = f"INSERT INTO orders VALUES ({order}, '{found}') ON CONFLICT DO NOTHING"
        else:
            sql = "INSERT INTO orders VALUES (3, 'c') ON CONFLICT DO NOTHING"
            right = (
                None
                if look("SELECT 1 FROM orders WHERE id = 3")
                else "DELETE FROM orders WHERE id = 3"
            )
        junk = "UPDATE stock SET qty = -1"
        yield random.choice(
            [
                [sql],
                ["BEGIN", sql, "COMMIT"],
                ["BEGIN", junk, "ROLLBACK", sql],
                ["BEGIN", sql, "SAVEPOINT s", junk, "ROLLBACK TO s", "COMMIT"],
            ]
        )
        compensations.append(right if is_careful else random.choice([right, *wrong]))
    for sql in filter(None, reversed(compensations) if loses else ()):
        yield [sql]
    yield ["abort" if loses else "commit"]


def run_history(agents, url, seed):
    """The branches take random turns, each in one of the agents' processes."""
    random, history, programs = Random(seed), History(), {}
    unwatched(url, ROWS)
    for number in range(random.randint(2, 5)):
        loses = number == 0 or (number > 1 and random.random() < 0.4)
        name = f"{'L' if loses else 'W'}{number}"
        history.losers.update([name] * loses)
        programs[name] = _program(random, url, number, loses, random.random() < 0.6)
    while programs:
        name = random.choice(list(programs))
        statements, place = next(programs[name]), int(name[1:]) % len(agents)
        seen = agents[place](perform, DRIVERS[place], url, name, statements)
        history.steps.append((name, statements, seen.result))
        history.events += seen.events
        if statements in (["commit"], ["abort"]):
            del programs[name]
        if statements == ["abort"]:
            history.at_aborts[len(history.steps)] = sorted(unwatched(url, STATE))
    history.state = sorted(unwatched(url, STATE))
    return history
