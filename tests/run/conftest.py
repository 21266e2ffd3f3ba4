import pytest

from tests.effects.payments import Payments


@pytest.fixture
def bank():
    with Payments() as payments:
        yield payments
