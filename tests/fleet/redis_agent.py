"""One process of a fleet on one Redis. Every value names its writer, so a reply shows who it read.

Arguments: its number, the Redis URL, a folder for its diary and its events, and its clock's skew.
"""

import json
import random
import select
import sys
import time
from itertools import count
from pathlib import Path

import redis

from monitor import RollbackContaminationError, Watch

AGENTS = 4
DOOMED = 0  # the agent that is killed
LEASE = 4.0
KEYS = [f"k{number}" for number in range(12)]
_BITS = 60


def counter(branch):
    """Each branch adds its own bit, so a sum shows who is in it."""
    return f"count/{branch // _BITS}", 1 << branch % _BITS


def writers_in_sum(key, total):
    first = int(key.partition("/")[2]) * _BITS
    return [first + bit for bit in range(_BITS) if int(total) >> bit & 1]


def act(db, branch, chance, has_counted):
    """Returns what it wrote, and whose values it saw."""
    key, kind = chance.choice(KEYS), chance.choice(["string", "field"] * 3 + ["append", "count"])
    if kind == "count" and not has_counted:
        key, bit = counter(branch)
        return "count", writers_in_sum(key, db.incrby(key, bit))
    if chance.random() < 0.5:
        if kind == "string":
            db.set(key, branch, keepttl=chance.random() < 0.5)
        elif kind == "field":
            db.hset("hash", key, branch)
        else:
            db.pipeline().rpush("list", branch).xadd("stream", {"by": branch}).execute()
            return "append", []
        return kind, []
    if kind == "string":
        seen = [db.get(key)]
    elif kind == "field":
        seen = [db.hget("hash", key)]
    else:
        seen = db.lrange("list", -2, -1)
    return None, [int(each) for each in seen if each is not None]


def is_told_to_stop():
    return bool(select.select([sys.stdin], [], [], 0)[0])


def main(number, url, folder, skew):
    number, true_time = int(number), time.time
    time.time = lambda: true_time() + float(skew)
    watch, chance = Watch(record=Path(folder) / f"{number}.jsonl"), random.Random(number)
    db = watch.redis("db", redis.Redis.from_url(url, decode_responses=True), lease=LEASE)
    diary = open(Path(folder) / f"{number}.diary", "a", buffering=1)  # noqa: SIM115
    print("ready", flush=True)
    sys.stdin.readline()
    for name in count(number, AGENTS):
        branch, wrote, saw = watch.run().branch(str(name)), [], set()
        with branch:
            if number == DOOMED and name >= 40 * AGENTS:
                db.pipeline().incrby(*counter(name)).rpush("list", name).execute()
                print("kill me", flush=True)
                while True:
                    db.mset(dict.fromkeys(KEYS[:3], name))
                    db.hset("hash", "doomed", name)
            for _ in range(chance.randint(1, 4)):
                kind, seen = act(db, name, chance, "count" in wrote)
                wrote.append(kind)
                saw.update(seen)
                time.sleep(chance.random() * 0.004)
        fate, asked = "lost", time.monotonic()  # one clock for all processes, and not skewed
        try:
            if chance.random() < 0.7:
                branch.commit(wait=0)
                fate = "survived"
        except RollbackContaminationError:
            fate = "refused"
        entry = {"name": name, "fate": fate, "asked": asked, "answered": time.monotonic()}
        branch.rollback() if fate != "survived" else None
        print(json.dumps(entry | {"wrote": wrote, "saw": sorted(saw - {name})}), file=diary)
        if is_told_to_stop():
            return watch.close(100)


if __name__ == "__main__":
    main(*sys.argv[1:])
