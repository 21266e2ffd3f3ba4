import pytest

from tests.effects.payments import Payments
from tests.sdk.conftest import _nothing_swallowed, _own_digest_key, observer, watch
from tests.worker.conftest import new_pipeline

__all__ = ["_nothing_swallowed", "_own_digest_key", "new_pipeline", "observer", "watch"]


@pytest.fixture
def bank():
    with Payments() as server:
        yield server
