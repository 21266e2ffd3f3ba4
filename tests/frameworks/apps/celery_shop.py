"""Starts a real prefork worker, sends it each variant's task, and shuts it down."""

import os
import signal

import redis
import shop
from celery import Celery, chain
from shop import charge, variant
from tenacity import retry, stop_after_attempt

BROKER = os.environ["BROKER"]
app = Celery("shop", broker=BROKER, backend=BROKER)
app.conf.worker_lost_wait = 0.1
RETRYING = {"autoretry_for": (ConnectionError,), "default_retry_delay": 0, "max_retries": 2}


@app.task(bind=True, name="checkout", **RETRYING)
def checkout(task, order, plan, key=False):
    """`plan` has the steps of each attempt."""
    for step in plan[task.request.retries].split():
        if step == "fail":
            raise ConnectionError("the receipt could not be saved")
        charge(None if step == "pay" else step, key, order)
    return "paid"


@app.task(bind=True, name="crashing", acks_late=True, reject_on_worker_lost=True)
def crashing(task, order):
    charge(name=order)
    if redis.Redis.from_url(BROKER).incr(f"crashes:{task.request.id}") == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return "paid"


@app.task(name="looping")
def looping(order):
    fail = shop.failing()
    return retry(stop=stop_after_attempt(2))(lambda: (charge(name=order), fail()))()


def done(result):
    return result.get(timeout=100, propagate=False), result.state


def send(*plan, key=False):
    return done(checkout.delay(shop.order, plan, key))


@variant
def pays_once():
    return send("pay")


@variant
def sent_twice():
    return send("pay"), send("pay")


@variant
def chained():
    return done(chain(checkout.si(shop.order, ["pay"]), checkout.si(shop.order, ["pay"]))())


@variant
def retried():
    return send("pay fail", "pay")


@variant
def skips_an_attempt():
    return send("pay fail", "fail", "pay")


@variant
def retried_with_key():
    return send("pay fail", "pay", key=True)


@variant
def retried_before_paying():
    return send("fail", "pay")


@variant
def gives_up():
    return send("pay fail", "fail", "fail")


@variant
def retries_inside():
    return done(looping.delay(shop.order))


@variant
def retried_eagerly():
    return checkout.apply((shop.order, ["pay fail", "pay"])).get()


@variant
def eager_inside_a_loop():
    return retry(lambda: checkout.apply((shop.order, ["pay fail", "pay"])).get())()


@variant
def redelivered():
    return done(crashing.delay(shop.order))


if __name__ == "__main__":
    with shop.celery_worker("celery_shop", children=2, tasks_for_each=3) as worker:
        shop.main()
    print("the worker ended with", worker.returncode)
