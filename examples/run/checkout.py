"""A checkout that knows nothing of rollwatch: docs/python-agents.md runs it.

Its first attempt charges the customer and then fails, so the retry charges again. With --fixed,
both attempts send one idempotency key. It needs requests and tenacity.
"""

import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import requests
from tenacity import Retrying, stop_after_attempt

charges = set()


class Billing(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        charges.add(self.headers.get("Idempotency-Key", len(charges)))
        self.send_response_only(200)
        self.end_headers()


billing = HTTPServer(("127.0.0.1", 0), Billing)
Thread(target=billing.serve_forever, daemon=True).start()
url = f"http://127.0.0.1:{billing.server_port}/v1/charges"
headers = {"Idempotency-Key": "order-7"} if "--fixed" in sys.argv else {}

for attempt in Retrying(stop=stop_after_attempt(2)):
    with attempt:
        requests.post(url, json={"order": 7, "usd": 40}, headers=headers, timeout=30)
        if attempt.retry_state.attempt_number == 1:
            raise TimeoutError("the model did not answer")

print("charges:", len(charges))
