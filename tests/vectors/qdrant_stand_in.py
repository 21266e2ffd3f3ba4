"""A mock of Qdrant's REST API on loopback, since no package has the server.

It answers from the client's local mode. So it tests our hooks on the client's HTTP path, and says
nothing of the server's own behaviour.
"""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import urlsplit

from pydantic_core import to_json
from qdrant_client import models
from qdrant_client.local.qdrant_local import QdrantLocal


def _answer(store, method, name, path, body):
    match method, path:
        case "PUT", []:
            return store.create_collection(name, models.CreateCollection(**body).vectors)
        case "PUT", ["points"]:
            return store.upsert(name, models.PointsList(**body).points)
        case "POST", ["points"]:
            return store.retrieve(name, body["ids"], with_payload=body["with_payload"])
        case "POST", ["points", "payload"]:
            return store.set_payload(name, body["payload"], body["points"])
        case "POST", ["points", "delete"]:
            return store.delete(name, body.get("points") or models.Filter(**body["filter"]))
        case "POST", ["points", "scroll"]:
            points, _ = store.scroll(name, models.ScrollRequest(**body).filter, body["limit"])
            return {"points": points}
        case "POST", ["points", "query"]:
            query = models.QueryRequest(**body)
            return store.query_points(name, query.query, with_payload=query.with_payload)
    raise LookupError(path)


@contextmanager
def qdrant_stand_in():
    """Gives its port."""
    store = QdrantLocal(":memory:")

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            _, _, name, *path = urlsplit(self.path).path.split("/")
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, reply = 200, {"result": _answer(store, self.command, name, path, body)}
            except ValueError as error:
                status, reply = 400, {"status": {"error": str(error)}}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(to_json(reply))

        do_PUT = do_POST = answer

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
