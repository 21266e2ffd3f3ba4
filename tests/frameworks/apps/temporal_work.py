"""A checkout's workflow and activities. As a program, it is one worker."""

import asyncio
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.worker import SharedStateManager, Worker

with workflow.unsafe.imports_passed_through():
    from shop import charge
    from tenacity import retry, stop_after_attempt


def _attempt(order, plan, key):
    """`plan` has the steps of each attempt."""
    for step in plan[activity.info().attempt - 1].split():
        if step == "fail":
            raise ConnectionError("the receipt could not be saved")
        if step == "stall":
            print("stalled", flush=True)
            activity.wait_for_worker_shutdown_sync()
        else:
            charge(key=key, name=order)
    return "paid"


@activity.defn
async def pay(order: str, plan: list[str], key: bool) -> str:
    return _attempt(order, plan, key)


@activity.defn
def pay_blocking(order: str, plan: list[str], key: bool) -> str:
    return _attempt(order, plan, key)


@workflow.defn
class Checkout:
    @workflow.run
    async def run(self, job: dict) -> list[str]:
        # Workflow code is replayed, so a library in it must not start a run.
        @retry(stop=stop_after_attempt(1), reraise=True)
        async def step():
            return await workflow.execute_activity(
                job.get("activity", "pay"),
                args=[job["order"], job["plan"], job.get("key", False)],
                task_queue=job.get("queue"),
                start_to_close_timeout=timedelta(seconds=job.get("timeout", 100)),
                retry_policy=RetryPolicy(
                    timedelta(milliseconds=1), maximum_attempts=len(job["plan"])
                ),
            )

        return [await step() for _ in range(job.get("times", 1))]


async def connect():
    return await Client.connect(os.environ["TEMPORAL"])


def workflow_worker(client, queue, **options):
    """With no cache, every step replays the workflow from its start."""
    return Worker(client, task_queue=queue, workflows=[Checkout], max_cached_workflows=0, **options)


@contextmanager
def activity_options(in_processes=False):
    """A worker runs one activity at a time, so the retry of one that stalls goes to another."""
    options = {"activities": [pay, pay_blocking], "max_concurrent_activities": 1}
    if not in_processes:
        with ThreadPoolExecutor(1) as threads:
            yield options | {"activity_executor": threads}
        return
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawning) as processes, spawning.Manager() as manager:
        shared = SharedStateManager.create_from_multiprocessing(manager)
        yield options | {"activity_executor": processes, "shared_state_manager": shared}


async def serve(queue):
    stopped = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    with activity_options() as options:
        async with Worker(await connect(), task_queue=queue, **options):
            print("serving", flush=True)
            await stopped.wait()


async def check_out(queue, order, key):
    client, job = await connect(), {"order": order, "key": key == "key", "queue": queue}
    async with workflow_worker(client, order):
        job |= {"plan": ["pay stall", "pay"], "activity": "pay_blocking", "timeout": 5}
        print(await client.execute_workflow(Checkout.run, job, id=order, task_queue=order))


if __name__ == "__main__":
    asyncio.run({"serve": serve, "check_out": check_out}[sys.argv[1]](*sys.argv[2:]))
