"""Fixtures for the tests that need real Kafka and Redis."""

import os

import pytest

from tests.support.pipeline import Services, fresh_pipeline_env


@pytest.fixture(scope="session", autouse=True)
def _given_variables():
    """Takes ROLLWATCH_* out of the environment, so that a test uses only what it asks for."""
    names = [name for name in os.environ if name.startswith("ROLLWATCH_")]
    given = {name: os.environ.pop(name) for name in names}
    yield given
    os.environ.update(given)


@pytest.fixture(scope="session")
def services(_given_variables):
    """The shared servers. A test that stops or reconfigures one starts its own instead."""
    try:
        return Services(_given_variables["ROLLWATCH_KAFKA"], _given_variables["ROLLWATCH_REDIS"])
    except KeyError:
        pass
    pytest.fail(
        "needs real Kafka and Redis: run `deploy/local/with-services pytest ...`, "
        "or set ROLLWATCH_KAFKA and ROLLWATCH_REDIS",
        pytrace=False,
    )


@pytest.fixture
def pipeline_env(services):
    """ROLLWATCH_* variables for a pipeline of this test's own. They are not set anywhere."""
    return fresh_pipeline_env(services)
