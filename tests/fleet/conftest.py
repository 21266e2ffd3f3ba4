import pytest
import redis

from tests.fleet.stores import Fleet
from tests.sdk.conftest import _nothing_swallowed, _own_digest_key, a, b, observer, watch
from tests.support.servers import RedisServer

__all__ = ["_nothing_swallowed", "_own_digest_key", "a", "b", "observer", "watch"]


@pytest.fixture(scope="module")
def redis_server():
    """A private one: these tests scan and flush it."""
    with RedisServer() as server:
        yield server


@pytest.fixture
def url(redis_server):
    with redis.Redis.from_url(redis_server.url) as client:
        client.flushall()
    return redis_server.url


@pytest.fixture
def plain(url):
    with redis.Redis.from_url(url, decode_responses=True) as client:
        yield client


@pytest.fixture
def fleet(plain):
    return Fleet(plain)


@pytest.fixture(autouse=True)
def _no_fault_in_the_script(caplog):
    """The script runs the application's command whatever befalls the bookkeeping."""
    yield
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert not [text for text in logged if text.startswith("the bookkeeping of")]
