import pytest

from tests.effects.payments import Payments
from tests.worker.conftest import new_pipeline

__all__ = ["new_pipeline"]


@pytest.fixture
def bank():
    with Payments() as payments:
        yield payments
