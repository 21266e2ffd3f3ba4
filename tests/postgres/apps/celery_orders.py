"""Tasks whose retries come a second later, each in a new child of a real prefork worker."""

import os
import subprocess
import sys

import psycopg
from celery import Celery

BROKER, DATABASE = os.environ["BROKER"], os.environ["DATABASE_URL"]
app = Celery("orders", broker=BROKER, backend=BROKER)


@app.task(bind=True, name="order", max_retries=1, default_retry_delay=1)
def order(task, way):
    is_retry = task.request.retries > 0
    with psycopg.connect(DATABASE, autocommit=True) as connection:
        missing = [f"{way}-{number}" for number in range(2 if way == "resumes" and is_retry else 1)]
        if way != "repeats":
            done = connection.execute("SELECT id, sku FROM orders WHERE status = %s", [way])
            missing = sorted(set(missing).difference(sku for _, sku in done))
        for sku in missing:
            connection.execute("INSERT INTO orders (sku, status) VALUES (%s, %s)", [sku, way])
    if way == "fails":
        raise TimeoutError
    if not is_retry:
        raise task.retry()


@app.task(name="cancel")
def cancel(way):
    with psycopg.connect(DATABASE, autocommit=True) as connection:
        connection.execute("DELETE FROM orders WHERE status = %s", [way])


if __name__ == "__main__":
    alone = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    pool = ["--pool=prefork", "--concurrency=2", "--max-tasks-per-child=1"]
    command = [sys.executable, "-m", "celery", "-A", "celery_orders", "worker", *alone, *pool]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=os.path.dirname(__file__), **quiet) as worker:
        try:
            for way in ("keeps", "resumes", "repeats"):
                order.delay(way).get(timeout=100)
            cancelled = (errback := cancel.si("fails")).freeze()
            order.apply_async(["fails"], link_error=errback)
            cancelled.get(timeout=100)
        finally:
            worker.terminate()
