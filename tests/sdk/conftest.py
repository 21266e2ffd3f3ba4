import logging

import pytest

from tests.sdk.support import Taped


@pytest.fixture(autouse=True)
def _own_digest_key(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture(autouse=True)
def _nothing_swallowed(request, caplog):
    """The SDK logs an engine's exception rather than crash the agent. Here it fails the test."""
    yield
    if "expected_failures" not in request.fixturenames:
        swallowed = [each for each in caplog.get_records("call") if each.exc_info]
        ours = [each for each in swallowed if each.name == "rollwatch"]
        assert not ours, logging.Formatter().format(ours[0])


@pytest.fixture
def expected_failures(caplog):
    return caplog


@pytest.fixture
def watch():
    return Taped()


@pytest.fixture
def observer():
    return Taped(observe=True)


@pytest.fixture
def a(watch):
    return watch.run("r").branch("a")


@pytest.fixture
def b(a):
    return a.run.branch("b")
