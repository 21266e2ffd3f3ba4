"""python -m tests.order.shopkeepers NUMBER: healthy work on counters, under one strict lock.

The first two also stage dirty reads of a price, and print each reader. All stop when told to.
"""

import os
import random
import sys
import time
from itertools import count

from redis import Redis

from monitor import Watch

AHEAD = (0.0, 2.0, -3600.0, 0.0)  # each process's clock, in seconds
STEP = (0.0, 0.0, 0.0, -600.0)  # and what happens to it once `step` is set


class Shopkeeper:
    def __init__(self, watch, number):
        self.watch, self.number = watch, number
        self.redis = Redis.from_url(os.environ["ROLLWATCH_REDIS"], decode_responses=True)
        self.stock, self.prices = watch.namespace("stock"), watch.namespace("prices")
        self.till = watch.redis("till", Redis.from_url(os.environ["ROLLWATCH_REDIS"]))

    def sell(self, branch):
        with self.redis.lock("lock", sleep=0.005):
            with branch:
                old = int(self.redis.get("stock") or 5)
                new = old + (1 if old < 3 or (old < 8 and random.random() < 0.5) else -1)
                self.stock.read("lamps", old)
                self.redis.set("stock", new)
                self.stock.write("lamps", new, before=old)
                self.till.set("coins", (int(self.till.get("coins") or 0) + 1) % 4)
                if loses := random.random() < 0.4:
                    self.redis.set("stock", old)
                    self.stock.undo("lamps", old, before=new)
            branch.rollback() if loses else branch.commit()
            time.sleep(0.005)

    def misprice(self, branch):
        with branch:
            self.redis.set("price", branch.run.name)
            self.prices.write("lamp", branch.run.name, before="fair")
            self.redis.set("look", 1)
            while self.redis.get("look") and not self.redis.get("stop"):
                time.sleep(0.005)
            self.redis.set("price", "fair")
            self.prices.undo("lamp", "fair", before=branch.run.name)
        branch.abort()

    def quote(self, branch):
        with branch:
            self.prices.read("lamp", seen := self.redis.get("price"))
        self.redis.delete("look")
        branch.commit()
        if seen != "fair":
            os.write(1, f"dirty {branch.run.name}\n".encode())

    def work(self):
        global ahead
        for turn in count():
            if self.redis.get("stop"):
                return
            ahead = AHEAD[self.number] + STEP[self.number] * bool(self.redis.get("step"))
            job = self.sell
            if self.number == 1 and turn % 10 == 0:
                job = self.misprice
            elif self.number == 0 and self.redis.get("look"):
                job = self.quote
            with self.watch.run(f"{self.number}-{turn}") as run:
                job(run.branch("only"))
            self.redis.incr("runs")
            time.sleep(random.uniform(0.02, 0.2))


if __name__ == "__main__":
    true_time, ahead = time.time, AHEAD[int(sys.argv[1])]
    time.time = lambda: true_time() + ahead
    with Watch(observe=True) as watch:
        shopkeeper = Shopkeeper(watch, int(sys.argv[1]))
        assert watch.flush(100)
        print("ready", flush=True)
        shopkeeper.work()
        assert watch.flush(100)
