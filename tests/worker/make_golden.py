"""`deploy/local/with-services python -m tests.worker.make_golden`

Writes golden/format-LAYOUT-FORMAT.json: the Redis keys after most of every case. Run it
when the format's number has gone up. A released format's file is never written again.
"""

import base64
import json
import os
from math import inf
from pathlib import Path

from monitor.codec.avro import decode_alert
from monitor.codec.jsonl import event_to_dict
from monitor.engine.partition.formats import STATE_FORMAT
from monitor.engine.partition.reorder import by_namespace
from monitor.worker.persist.redis_state import LAYOUT
from tests.engine.histories import history, vouched
from tests.support.pipeline import Services, fresh_pipeline_env
from tests.worker.harness import Pipeline
from tests.worker.histories import cases, check_ids
from tests.worker.shards import SETTINGS, judge, outbox_ids, take_over

GOLDEN = Path(__file__).parent / "golden"
CURRENT = GOLDEN / f"format-{LAYOUT}-{STATE_FORMAT}.json"


def text(data):
    return base64.b64encode(data).decode()


def with_a_past(namespace, runs):
    """A loser, enough to have it archived, and later events that need it back."""
    loser = "L write k lost before=o; L undo k o; L abort"
    others = (f"t{n}/A write f{n} a before=; t{n}/A commit" for n in range(runs))
    later = vouched(history("- read k lost; L write j late", namespace, first_seq=10**6))
    return vouched(history(";".join((loser, *others)), namespace)), later


def make(pipeline):
    (packed, recalling), (forgotten, missing) = with_a_past("packed", 60), with_a_past("gone", 700)
    judged, held, unsent = packed + forgotten, [], recalling
    for index, events in enumerate(cases().values()):
        # Cuts at every depth, so that the rows hold each stage of a verdict.
        cut = len(events) - index % 4
        judged += events[: cut - index % 2]
        held += events[cut - index % 2 : cut]
        unsent += events[cut:]
    pipeline.send(judged + held)
    records = pipeline.records(pipeline.settings.events_topic)
    claim = take_over(pipeline)
    judge(claim, records[: len(judged)], then_wait=1)
    list(claim.shard.make_room(inf, claim.shard.partition.stored * 0.9))
    judge(claim, records[len(judged) :], then_wait=0)

    redis, prefix = pipeline.redis, pipeline.key(0, "")
    names = sorted(key.decode().removeprefix(prefix) for key in redis.keys(prefix + "*"))
    sample = {
        "outbox": [text(entry) for entry in redis.lrange(prefix + "outbox", 0, -1)],
        "hashes": {
            name: {text(k): text(v) for k, v in sorted(redis.hgetall(prefix + name).items())}
            for name in names
            if name != "outbox"
        },
        "remaining_events": [event_to_dict(event) for event in unsent + missing],
    }
    assert {"table:packs", "table:traces"} <= sample["hashes"].keys()
    claim.shard.partition.arrive(by_namespace(unsent + missing), claim.shard.clock.now)
    judge(claim, [], then_wait=250)
    found = [decode_alert(entry.value) for entry in claim.outbox]
    exact = sorted(alert.id for alert in found if alert.namespace != "gone")
    assert exact == check_ids(judged + held + unsent, hazards=True)
    assert any(alert.rule == "evidence_gap" for alert in found if alert.namespace == "gone")
    return sample | {"alert_ids": outbox_ids(claim)}


if __name__ == "__main__":
    services = Services(os.environ["ROLLWATCH_KAFKA"], os.environ["ROLLWATCH_REDIS"])
    with Pipeline(fresh_pipeline_env(services), **SETTINGS) as pipeline:
        CURRENT.write_text(json.dumps(make(pipeline), indent=0) + "\n")
    print(f"wrote {CURRENT}")
