"""How redis-1.json was made, by commit 0e2d02c. It cannot be made again by a later one."""

import json
import sys

import redis
from msgspec import to_builtins

from monitor import Watch
from monitor.local.servers import RedisServer

NOON = 4102444800000  # far enough ahead for any test

with RedisServer() as server:
    client, events = redis.Redis.from_url(server.url), []
    watch = Watch(on_event=events.append, digest_key="a key for the tests only", stream=False)
    db, run = watch.redis("db", client, lease=0.5), watch.run("old")
    db.pipeline().set("stock", 5).set("session", "old", pxat=NOON).rpush("jobs", "same").execute()
    client.pipeline().hset("cart", "lamp", 1).pexpireat("cart", NOON).execute()
    loser, winner, reader, doomed = map(run.branch, ("loser", "winner", "reader", "doomed"))
    with winner:
        db.pipeline().decr("stock").rpush("jobs", "same").xadd("log", {"by": "winner"}).execute()
    with loser:
        db.pipeline().decr("stock", 2).set("session", "new").delete("cart").execute()
        db.pipeline().rpush("jobs", "same", "last").lpush("jobs", "first").execute()
        db.pipeline().xadd("log", {"by": "loser"}).xadd("own", {"by": "loser"}).execute()
    with reader:
        db.get("session")
    tokens = {each.name: each.hand_over() for each in (loser, winner, reader)}
    with doomed:
        db.set("draft", 1)
    with watch.run().core.lock:
        keys = {
            key.decode(): [client.dump(key).hex(), client.pexpiretime(key)]
            for key in sorted(client.keys())
            if not key.endswith(b":clock")
        }
json.dump({"keys": keys, "tokens": tokens, "events": to_builtins(events)}, sys.stdout, indent=1)
