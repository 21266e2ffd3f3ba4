"""Random attempts on a real Redis, half of which take their work back. Execution is the oracle."""

import inspect
import json
import os
import random
import sys

import redis

client = redis.Redis.from_url(os.environ["REDIS"], decode_responses=sys.argv[2] == "text")
PREFIX = f"{os.environ['PREFIX']}{os.getpid()}:"
oracle = redis.Redis.from_url(os.environ["REDIS"], decode_responses=True)
oracle.execute_command = inspect.unwrap(redis.Redis.execute_command).__get__(oracle)  # unwatched


def snapshot(keys):
    readers = {"string": oracle.get, "hash": oracle.hgetall, "set": oracle.smembers}
    readers |= {"list": lambda key: oracle.lrange(key, 0, -1), "none": lambda key: None}
    readers |= {"zset": lambda key: oracle.zrange(key, 0, -1), "stream": oracle.xlen}
    return [readers[oracle.type(key)](key) or None for key in keys]


def overwrite(db, key):
    old = client.get(key)
    db.set(key, "new")
    return lambda: db.set(key, old)


def create(db, key):
    db.set(key + "-new", "new")
    return lambda: db.delete(key + "-new")


def claim(db, key):
    db.set(key + "-new", "new", nx=True, ex=600)
    return lambda: db.delete(key + "-new")


def count(db, key):
    db.decrby(key, 3)
    return lambda: db.incrby(key, 3)


def field(db, key):
    db.hset(key, "added", "new")
    return lambda: db.hdel(key, "added")


def edit(db, key):
    old = client.hgetall(key)
    db.hset(key, "a", "new")
    return lambda: db.hset(key, mapping=old)


def join(db, key):
    db.sadd(key, "new")
    return lambda: db.srem(key, "new")


def leave(db, key):
    db.srem(key, "a")
    return lambda: db.sadd(key, "a")


def rank(db, key):
    db.zadd(key, {"new": 2})
    return lambda: db.zrem(key, "new")


def append(db, key):
    db.rpush(key, "a")
    return lambda: db.rpop(key)


def take(db, key):
    job = client.lpop(key)
    return lambda: db.lpush(key, job)


def fill(db, key):
    db.rpush(key + "-new", "a", "b")
    return lambda: db.delete(key + "-new")


def log(db, key):
    entry = client.xadd(key + "-new", {"a": 1})
    return lambda: db.xdel(key + "-new", entry)


SETUPS = {
    (overwrite, create, claim, fill, log): lambda key: client.set(key, "old"),
    (count,): lambda key: client.set(key, 10),
    (field, edit): lambda key: client.hset(key, mapping={"a": 1, "b": 2}),
    (join, leave): lambda key: client.sadd(key, "a", "b"),
    (rank,): lambda key: client.zadd(key, {"a": 1}),
    (append, take): lambda key: client.rpush(key, "a", "b"),
}
STEPS = [(step, setup) for steps, setup in SETUPS.items() for step in steps]


def main(attempt):
    chance, damaged = random.Random(int(sys.argv[1])), []
    for number in range(120):
        chosen = chance.sample(STEPS, chance.randint(1, 3))
        keys = [f"{PREFIX}{number}:{step.__name__}" for step, _ in chosen]
        every = [*keys, *(key + "-new" for key in keys)]
        for (_, setup), key in zip(chosen, keys, strict=True):
            setup(key)
        before = snapshot(every)
        with attempt(f"run{number}"):
            db = client.pipeline(chance.random() < 0.5) if chance.random() < 0.3 else client
            for undo in [step(db, key) for (step, _), key in zip(chosen, keys, strict=True)]:
                if chance.random() < 0.7:
                    undo()
            if db is not client:
                db.execute()
        if snapshot(every) != before:
            damaged.append(f"run{number}")
    print(json.dumps(damaged))
