"""How long it takes to plan and to resolve the 1,999 incidents of one bad deploy.

    deploy/local/with-services python -m benchmarks.many_incidents

It times whole commands and requests by the wall clock, beside resolving one incident.
"""

import os
import time
import uuid

from msgspec.structs import replace

from monitor.engine.history import judge
from monitor.incidents.alerts import publish_alerts
from monitor.transport.producer import EventProducer
from monitor.transport.topics import ensure_topics
from tests.engine.histories import history
from tests.incidents.plans import DIRTY
from tests.server.support import client, url_of
from tests.support.pipeline import settings_from
from tests.support.processes import Process, run_rollwatch

INCIDENTS = 1999
TENANTS = 50


def deploy(name):
    """In each job, a survivor reads a loser's price and stores a quote."""
    for number in range(INCIDENTS):
        text = f"{DIRTY}; A write quote-{number} q before=; A commit"
        for event in history(text, f"{name}/tenant-{number % TENANTS}", 10 * number):
            yield replace(event, run=f"{name}-{number}")


def timed(label, work):
    start = time.monotonic()
    result = work()
    print(f"| {label} | {time.monotonic() - start:.1f} s |", flush=True)
    return result


def main():
    topics = ("EVENTS_TOPIC", "ALERTS_TOPIC", "DEAD_LETTER_TOPIC")
    env = {f"ROLLWATCH_{topic}": f"benchmark-{uuid.uuid4().hex}" for topic in topics}
    settings = settings_from(dict(os.environ) | env)
    ensure_topics(settings)

    def raise_alerts(name):
        with EventProducer(settings) as producer:
            producer.publish(events := list(deploy(name)))
        publish_alerts(settings, alerts := list(judge(events, time.time())))
        return alerts

    def command(*words):
        done = run_rollwatch("incidents", *words, env=env)
        assert done.returncode == 0, done.stderr

    print("| what | time |\n|---|---|")
    first = raise_alerts("first")[0]
    timed("the command lists them, with their plans", command)
    timed("it resolves one", lambda: command("resolve", first.incident))
    timed("it resolves all", lambda: command("resolve", "--matching", "first", "--yes"))
    serve = Process("serve", "--listen", "127.0.0.1:0", env=env)
    with serve as server, client(url_of(server)) as http:
        body = {"matching": "second", "by": "the benchmark"}

        def are_planned():
            time.sleep(0.25)
            found = http.get("/v1/incidents?rule=spread_forbids_retry").json()
            return found["total"] == INCIDENTS

        raise_alerts("second")
        timed("a server plans as many again", lambda: server.wait_until(are_planned, "plans"))
        body["yes"] = True
        done = timed("its API resolves all", lambda: http.post("/v1/incidents/resolve", json=body))
        assert done.json()["count"] == INCIDENTS


if __name__ == "__main__":
    main()
