"""A TCP connection on loopback that can be stalled."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def wire_to(address):
    """Yields its own address, and an event. Bytes pass only while that is set."""
    host, port = address.split(":")
    is_open = threading.Event()
    is_open.set()

    def carry(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                is_open.wait()
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError), socket.create_connection((host, int(port))) as far:
                threading.Thread(target=carry, args=(far, self.request), daemon=True).start()
                carry(self.request, far)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", is_open
        finally:
            is_open.set()
            server.shutdown()
