"""Whatever an observer does, the call that it observes is the same."""

import asyncio
import traceback

import pytest

from monitor.sdk.instrument.seen import seen
from monitor.sdk.instrument.shield import around


def watching(*_):
    yield


def ignoring(*_):
    return
    yield


def failing_before(*_):
    raise KeyError("secret")
    yield


def failing_after(*_):
    try:
        yield
    finally:
        raise KeyError("secret")


def swallowing(*_):
    try:
        yield
    except BaseException:
        return


@pytest.mark.parametrize("error", [None, ValueError, StopIteration, asyncio.CancelledError])
@pytest.mark.parametrize(
    "observer", [watching, ignoring, failing_before, failing_after, swallowing]
)
def test_results_errors_and_tracebacks_pass_through(observer, error, capfd):
    class Library:
        def plain(self):
            if error:
                raise error
            return 7

        async def awaited(self):
            return self.plain()

    def outcomes():
        for call in (Library().plain, lambda: asyncio.run(Library().awaited())):
            try:
                yield call()
            except BaseException as raised:
                yield traceback.format_exception(raised)

    unwatched = list(outcomes())
    seen.start_afresh()
    around(Library, "plain")(observer)
    around(Library, "awaited")(observer)
    assert list(outcomes()) == unwatched
    said = capfd.readouterr().err
    assert said.count("\n") == observer.__name__.startswith("failing") and "secret" not in said
