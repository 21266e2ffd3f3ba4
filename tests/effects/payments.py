"""A payment server on loopback, whose ledger is the truth about what was charged.

    with Payments() as bank:
        post(f"{bank.url}/v1/charges", json={"order": "7", "usd": 40})
        assert bank.charges == {"7": 1}

It takes POST /v1/charges and /v1/refunds, with a JSON object that has an `order`, and honours
`Idempotency-Key`. A charge meets the fault that its `X-Fault` header names, or else the next of
`bank.faults`:

    decline     402, and nothing is charged
    error       it is charged, and the reply is a 500
    lose_reply  it is charged, and the connection is closed
    hang        it is charged, and no reply comes until the client leaves
    drop        nothing is charged, and the connection is closed
    stall       nothing is charged, and no reply comes until the client leaves
    slow        it is charged, and the reply comes after `bank.delay` seconds
"""

import json
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Entry(NamedTuple):
    kind: str  # "charge" or "refund"
    order: str
    idempotency_key: str | None
    body: dict


class Payments(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, faults=(), delay=0.2):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.faults, self.delay = deque(faults), delay
        self.ledger: list[Entry] = []
        self.requests = []  # the path, headers and body of each, whatever became of it
        self._keys = set()
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def charges(self):
        """How often each order was charged, refunded or not."""
        return Counter(each.order for each in list(self.ledger) if each.kind == "charge")

    def take(self, path, headers, body):
        """Returns the fault that the request meets."""
        kind, key = "refund" if "refund" in path else "charge", headers.get("Idempotency-Key")
        with self._lock:
            fault = headers.get("X-Fault")
            if fault is None and kind == "charge" and self.faults:
                fault = self.faults.popleft()
            if fault not in ("decline", "drop", "stall") and (kind, key) not in self._keys:
                self._keys |= {(kind, key)} if key else set()
                self.ledger.append(Entry(kind, str(body.get("order")), key, body))
            self.requests.append((path, dict(headers), body))
        return fault


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        size = int(self.headers.get("Content-Length", 0))
        if len(data := self.rfile.read(size)) < size:
            self.close_connection = True  # the client died halfway
            return
        fault = self.server.take(self.path, self.headers, json.loads(data or "{}"))
        with suppress(OSError):
            if fault in ("hang", "stall"):
                self.rfile.read(1)
            if fault in ("hang", "stall", "lose_reply", "drop"):
                self.close_connection = True
                return
            time.sleep(self.server.delay if fault == "slow" else 0)
            status = {"decline": 402, "error": 500}.get(fault, 200)
            reply = json.dumps({"paid": status == 200}).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *_):
        pass
