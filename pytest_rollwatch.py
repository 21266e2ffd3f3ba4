"""The `watch` fixture, which fails its test on damage: docs/python-agents.md.

pytest loads this in every project where rollwatch is installed, and a project may have a `monitor`
of its own. So this stands outside that package, and imports it only for a test that asks.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from monitor.sdk.pytest_plugin import Trial
    from monitor.sdk.watch import Watch

pytest.register_assert_rewrite("monitor.sdk.conformance")

_TRIAL: "pytest.StashKey[Trial]" = pytest.StashKey()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "rollwatch(expect=(), **options): the alerts to expect, and Watch's arguments"
    )


@pytest.fixture
def watch(request: pytest.FixtureRequest) -> "Iterator[Watch]":
    """A rollwatch `Watch` that streams nothing. The test fails if a rollback does damage."""
    try:
        from monitor.sdk.pytest_plugin import Trial
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("monitor."):
            raise
        pytest.fail("this project's own `monitor` hides rollwatch's package", pytrace=False)
    options: dict[str, Any] = {}
    for marker in request.node.iter_markers("rollwatch"):  # the nearest comes first
        options = marker.kwargs | options
    trial = request.node.stash[_TRIAL] = Trial(**options)
    yield trial.watch
    del request.node.stash[_TRIAL]
    trial.cut_short()
    if complaint := trial.complaint():  # other fixtures' teardown did it
        pytest.fail(complaint, pytrace=False)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """Here, and not in the fixture's teardown, so that the test fails rather than errs."""
    try:
        yield
    except BaseException as error:
        if trial := item.stash.get(_TRIAL, None):
            for title, text in trial.explain(error):
                item.add_report_section("call", title, text)
        raise
    if (trial := item.stash.get(_TRIAL, None)) and (complaint := trial.complaint()):
        pytest.fail(complaint, pytrace=False)
