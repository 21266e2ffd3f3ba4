"""Tasks whose retries come a second later, each in a new child of a real prefork worker."""

import os

import redis
from celery import Celery
from shop import celery_worker, charge

BROKER = os.environ["BROKER"]
app = Celery("late", broker=BROKER, backend=BROKER)
PLANS = {
    "same_key": ["pay fail", "pay"],
    "same_key_at_last": ["pay fail", "fail", "pay"],
    "overwritten": ["save fail", "save"],
    "overwritten_at_last": ["save fail", "fail", "save"],
    "left": ["save fail", "look"],
    "gives_up": ["pay save fail", "fail", "fail"],
}


@app.task(bind=True, name="checkout", max_retries=2, default_retry_delay=1)
def checkout(task, order):
    store = redis.Redis.from_url(BROKER)
    for step in PLANS[order][task.request.retries].split():
        if step == "fail":
            raise task.retry()
        if step == "pay":
            charge(key=True, name=order)
        elif step == "save":
            store.set(f"orders/{order}", task.request.retries + 1)
        else:
            store.get("weather")


if __name__ == "__main__":
    with celery_worker("celery_late", children=6, tasks_for_each=1):
        for result in [checkout.delay(order) for order in PLANS]:
            result.get(timeout=100, propagate=False)
