"""Private servers, for tests that stop, break or secure one: `with RedisServer() as redis`."""

import atexit
from contextlib import ExitStack

from monitor.local.servers import KafkaServer, RedisServer, reserve_port

__all__ = ["KafkaServer", "RedisServer", "reserved_port"]

_RESERVATIONS = ExitStack()
atexit.register(_RESERVATIONS.close)


def reserved_port():
    """A port that is this process's until it ends, and refuses connections until a server starts.

    Where a server can say which port it got, give it port 0 instead.
    """
    return reserve_port(_RESERVATIONS)
