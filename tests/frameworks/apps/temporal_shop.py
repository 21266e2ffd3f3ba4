import os
import re

import shop
from shop import variant
from temporal_work import Checkout, activity_options, connect, workflow_worker
from temporalio.client import WorkflowFailureError


async def check_out(*plan, in_processes=False, **job):
    client, name = await connect(), f"{shop.order}-{os.getpid()}"
    job |= {"order": shop.order, "plan": plan}
    with activity_options(in_processes) as options:
        async with workflow_worker(client, name, **options):
            try:
                return await client.execute_workflow(Checkout.run, job, id=name, task_queue=name)
            except WorkflowFailureError as error:
                return re.findall(r", in (\w+)", error.cause.cause.failure.stack_trace)


@variant
async def pays_once():
    return await check_out("pay")


@variant
async def two_activities():
    return await check_out("pay", times=2)


@variant
async def retried():
    return await check_out("pay fail", "pay")


@variant
async def retried_in_a_thread():
    return await check_out("pay fail", "fail", "pay", activity="pay_blocking")


@variant
async def retried_in_a_process():
    return await check_out("pay fail", "pay", activity="pay_blocking", in_processes=True)


@variant
async def retried_with_key():
    return await check_out("pay fail", "pay", key=True)


@variant
async def retried_before_paying():
    return await check_out("fail", "pay")


@variant
async def gives_up():
    return await check_out("pay fail", "fail")


if __name__ == "__main__":
    shop.main()
