import pytest

from tests.postgres.support import Agent, new_database
from tests.sdk.postgres import postgres


@pytest.fixture(scope="session")
def server():
    with postgres() as url:
        yield url


@pytest.fixture(scope="session")
def shop(server):
    """The URL of a database with watched tables. Each scenario resets their rows."""
    return new_database(server)


@pytest.fixture(scope="session")
def agent():
    with Agent() as process:
        yield process
