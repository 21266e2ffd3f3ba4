"""What `watch.redis` adds to each command, next to the bare client on the same server.

    python benchmarks/shared_redis.py

It starts a Redis of its own, on loopback, where a round trip is cheapest and the ratio worst.
The two clients take turns, so that a busy machine slows both alike.
"""

import os
import platform
from secrets import token_hex
from statistics import median, quantiles
from time import perf_counter_ns

import redis

from monitor import Watch
from monitor.local.servers import RedisServer

FAN_OUTS = 1000
KEYS = 1000
VALUE = "x" * 100

COMMANDS = {
    "GET": lambda db, key: db.get(f"s/{key}"),
    "SET": lambda db, key: db.set(f"s/{key}", VALUE),
    "HGET": lambda db, key: db.hget("hash", key),
    "HSET": lambda db, key: db.hset("hash", key, VALUE),
    "INCR": lambda db, key: db.incr(f"n/{key}"),
    "RPUSH": lambda db, key: db.rpush("list", f"{key}{VALUE}"),
    "XADD": lambda db, key: db.xadd("stream", {"text": VALUE}),
}
# These run in a branch of their own, which commits.
OTHERS = {
    "SADD": lambda db, key: db.sadd("set", key),
    "ZADD": lambda db, key: db.zadd("scores", {key: key}),
    "EXPIRE": lambda db, key: db.expire("hash", 9000 + key),
    "RPUSH of 2": lambda db, key: db.rpush("jobs", VALUE, VALUE),
    "LPOP": lambda db, key: db.lpop("jobs"),
    "BLPOP": lambda db, key: db.blpop("jobs"),
    "EVAL": lambda db, key: db.eval("return redis.call('INCR', KEYS[1])", 1, f"e/{key}"),
    "pipeline of 10": lambda db, key: ten_writes(db.pipeline(), key).execute(),
    "WATCH and MULTI": lambda db, key: db.transaction(swap, "swapped"),
}


def ten_writes(pipeline, key):
    for each in range(10):
        pipeline.set(f"p/{key}/{each}", VALUE)
    return pipeline


def swap(pipeline):
    pipeline.get("swapped")
    pipeline.multi()
    pipeline.set("swapped", VALUE)


def measure(bare, db, watch):
    """Two branches for each fan-out: one commits, and one is rolled back."""
    times = {}

    def timed(name, function, *arguments):
        start = perf_counter_ns()
        function(*arguments)
        times.setdefault(name, []).append((perf_counter_ns() - start) / 1000)

    for number in range(FAN_OUTS):
        with watch.run() as run:
            branches = run.branch("winner"), run.branch("loser")
            for side, branch in enumerate(branches):
                key = (number * 2 + side) % KEYS
                for name, command in COMMANDS.items():
                    timed(f"bare {name}", command, bare, key)
                    with branch:
                        timed(name, command, db, key)
            timed("rollback of 5 writes", branches[1].rollback)
            timed("commit of 5 writes", branches[0].commit)
            with run.branch() as branch:
                for name, command in OTHERS.items():
                    timed(f"bare {name}", command, bare, number)
                    timed(name, command, db, number)
            branch.commit()
    return times


def pushes(client, db, watch, count):
    """Redis's own µs for each of that many equal pushes, and for the undo of each."""

    def seconds():
        used = client.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    start = seconds()
    with watch.run().branch() as branch:
        for _ in range(count // 100):
            db.rpush("equal", *["same"] * 100)
    pushed = seconds()
    branch.rollback()
    return (pushed - start) / count * 1e6, (seconds() - pushed) / count * 1e6


def server_microseconds(client):
    """For each call of the script: it is what limits one Redis, however many clients there are."""
    return client.info("commandstats")["cmdstat_evalsha"]["usec_per_call"]


def main():
    with RedisServer() as server:
        bare, client = (redis.Redis(host="127.0.0.1", port=server.port, db=n) for n in (0, 1))
        watch = Watch(stream=False, digest_key=token_hex(16))
        db = watch.redis("db", client)
        times = measure(bare, db, watch)
        if client.llen("list") != FAN_OUTS or watch.alerts:
            raise SystemExit("a rollback went wrong, so these times would mean nothing")
        version, in_server = client.info("server")["redis_version"], server_microseconds(client)
        kept = sum(client.memory_usage(key, samples=0) for key in client.scan_iter("rollwatch:*"))
        scaling = {count: pushes(client, db, watch, count) for count in (3000, 30000)}
    print(f"Python {platform.python_version()}, Redis {version}, {os.cpu_count()} cores\n")
    print(f"{'':22}{'bare µs':>9}{'watched µs':>12}{'p99 µs':>9}{'ratio':>7}")
    for name, each in times.items():
        if not name.startswith("bare"):
            plain = median(times.get(f"bare {name}", times["bare SET"]))
            usual, slow = median(each), quantiles(each, n=100)[98]
            print(f"{name:22}{plain:9.0f}{usual:12.0f}{slow:9.0f}{usual / plain:7.1f}")
    print("\nAn outcome is set against one bare SET.")
    print(f"Redis spent {in_server:.0f} µs on each call, and kept {kept / 1000:.0f} kB of records.")
    for count, (push, undo) in scaling.items():
        print(
            f"{count:,} equal pushes cost Redis {push:.0f} µs each, and their undo {undo:.0f} µs."
        )


if __name__ == "__main__":
    main()
