"""A reserved port stays with its server, even while that is stopped."""

import socket

import pytest

from tests.support.servers import RedisServer


def test_nobody_else_gets_the_port_of_a_stopped_server():
    with RedisServer() as redis:
        redis.stop()
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", redis.port))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", redis.port))
        redis.start()
        socket.create_connection(("127.0.0.1", redis.port)).close()
