from monitor.sdk.adapters.redis.adapter import BOOKKEEPING
from tests.sdk.support import Taped, verdicts


class Fleet:
    """Each `Watch` stands for a process: they share nothing but Redis."""

    def __init__(self, client):
        self.client, self.events = client, []

    def branch(self, name=None, *, lease=60, counters=(), **options):
        """In a process of its own. Its `db` runs a command as that branch."""
        watch = Taped(on_event=self.events.append, **options)
        db = watch.redis("db", self.client, lease=lease, counters=counters)
        branch = watch.run().branch(name)
        branch.db, branch.watch = branch.wrap(db.execute_command), watch
        branch.outside = db.execute_command
        return branch

    def verdicts(self):
        return verdicts(self.events)


def contents(client):
    """The application's keys, as a plain client finds them."""
    readers = {
        "string": client.get,
        "hash": client.hgetall,
        "list": lambda key: client.lrange(key, 0, -1),
        "set": lambda key: set(client.smembers(key)),
        "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        "stream": lambda key: [fields for _, fields in client.xrange(key)],
    }
    keys = [key for key in client.keys("*") if not key.startswith(BOOKKEEPING)]
    return {key: readers[client.type(key)](key) for key in keys}


def bookkeeping(client):
    """The kinds of key that are left, other than those whose size is fixed."""
    kinds = {key.split(":")[3] for key in client.keys(f"{BOOKKEEPING}*")}
    return kinds - {"clock", "ended", "branches"}
