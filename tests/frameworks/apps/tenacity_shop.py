import asyncio
from contextlib import suppress

import shop
from shop import cancel_at, charge, failing, hang, variant
from tenacity import AsyncRetrying, Retrying, retry, retry_if_result, stop_after_attempt

thrice = {"stop": stop_after_attempt(3), "reraise": True}


def retried(*steps):
    @retry(**thrice)
    def checkout():
        return [step() for step in steps]

    return checkout()


def meeting(*faults, key=False):
    left = iter(faults)
    return lambda: charge(next(left, None), key)


@variant
def pays_once():
    return retried(charge)


@variant
def called_twice():
    return retried(charge), retried(charge)


@variant
def retries():
    return retried(charge, failing())


@variant
def retries_with_key():
    return retried(meeting("lose_reply", key=True))


@variant
def retries_before_paying():
    return retried(failing(), charge)


@variant
def declined_then_retried():
    return retried(meeting("decline"))


@variant
def lost_reply_then_retried():
    return retried(meeting("lose_reply"))


@variant
def skips_an_attempt():
    steps = iter([charge, str, charge])
    return retried(lambda: next(steps)(), failing(2))


@variant
def gives_up():
    steps = iter([charge, str, str])
    return retried(lambda: next(steps)(), failing(3))


@variant
def inner_loop_only():
    return retried(charge, lambda: retried(failing()))


@variant
def outer_loop_repeats():
    return retried(lambda: retried(charge), failing())


@variant
def dislikes_result():
    answers = iter([None, "good"])
    return Retrying(retry=retry_if_result(lambda r: r is None))(lambda: charge() and next(answers))


@variant
def retries_a_block():
    fail = failing()
    for attempt in Retrying(**thrice):
        with attempt:
            return charge(), fail()


@variant
async def retries_an_async_block():
    fail = failing()
    async for attempt in AsyncRetrying(**thrice):
        with attempt:
            charge(), fail()


@variant
async def retries_a_coroutine():
    fail = failing()

    @retry(**thrice)
    async def checkout():
        return charge(), fail()

    return await checkout()


@variant
async def loops_side_by_side():
    @retry(**thrice)
    async def checkout(fail):
        await asyncio.sleep(0)
        return fail(), charge()

    return await asyncio.gather(checkout(failing()), checkout(failing(2)))


@variant
async def cancelled_in_its_sleep():
    reached = asyncio.Event()

    @retry(sleep=lambda _: hang(reached))
    async def checkout():
        return charge(), failing()()

    return await cancel_at(reached, checkout())


@variant
def pays_after_a_loop():
    with suppress(ConnectionError):
        retried(failing(3))
    return charge()


if __name__ == "__main__":
    shop.main()
