"""The digests of docs/events.md, held to the SDK and to the Node example."""

import json
import os
import random
import re
import struct
import subprocess
from pathlib import Path

from monitor import Watch
from monitor.sdk.report.canonical import canonical
from monitor.transport.alert_reader import AlertReader
from monitor.transport.roster import read_roster
from tests.server.support import url_of
from tests.support.pipeline import settings_from
from tests.support.processes import Process, Worker
from tests.support.waiting import PATIENCE

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/events.md").read_text(encoding="utf-8")
SECRET = re.search("With the secret `(.*?)`", PAGE)[1]
VECTORS = dict(re.findall(r"(.*)\t(.*)", (ROOT / "examples/node/vectors.tsv").read_text("utf-8")))

DIGEST_EACH_LINE = """
import { readFileSync } from "node:fs";
import { digester } from "./examples/node/digest.mjs";
const digest = digester(process.env.ROLLWATCH_DIGEST_KEY);
for (const line of readFileSync(0, "utf8").split("\\n")) console.log(digest(JSON.parse(line)));
"""


def node(*arguments, lines=()):
    return subprocess.run(
        ["node", *map(str, arguments)],
        input="\n".join(lines),
        env=os.environ | {"ROLLWATCH_DIGEST_KEY": SECRET},
        cwd=ROOT,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        timeout=PATIENCE,
        check=True,
    ).stdout.splitlines()


def in_node(texts):
    return node("--input-type=module", "--eval", DIGEST_EACH_LINE, lines=texts)


def in_python(texts):
    watch = Watch(digest_key=SECRET)
    return [watch.digest(json.loads(text)) for text in texts]


def test_the_vectors_hold_in_python_and_in_node():
    assert len(VECTORS) > 20
    assert in_python(VECTORS) == in_node(VECTORS) == list(VECTORS.values())
    assert canonical({"a": 1}).hex(" ") in PAGE


def any_json(choose, depth=0):
    def text():
        return "".join(choose.choices('a9"\0é\uff5e😀', k=choose.choice([0, 1, 2, 60])))

    match choose.randrange(7 if depth < 3 else 5):
        case 0:
            return choose.choice([None, True, False])
        case 1:
            return choose.choice([-1, 1]) * (2 ** choose.randrange(53) - choose.randrange(2))
        case 2:
            (number,) = struct.unpack("d", choose.randbytes(8))
            return number if number - number == 0 else 0.5
        case 3:
            return choose.random() * 10 ** choose.randrange(30)
        case 4:
            return text()
        case 5:
            return [any_json(choose, depth + 1) for _ in range(choose.randrange(4))]
    keys = [text(), text(), choose.choice(["constructor", "__proto__", "10"])]
    return {key: any_json(choose, depth + 1) for key in keys}


def test_python_and_node_agree_on_random_values():
    choose = random.Random(1)
    texts = [json.dumps(any_json(choose)) for _ in range(500)]
    assert in_node(texts) == in_python(texts)


def test_a_node_agents_read_of_a_python_agents_loser_is_proven(pipeline_env, tmp_path):
    env = pipeline_env | {"ROLLWATCH_DIGEST_KEY": SECRET}
    settings, path = settings_from(env), tmp_path / "p.json"
    rightful, dirty = {"price": 100}, {"price": 1.0, "stock": 1e23, "name": "é"}

    def save(widget):
        path.write_text(json.dumps({"widget": widget}))

    with Worker(env) as worker, Process("serve", "--listen", "127.0.0.1:0", env=env) as server:
        url = url_of(server)
        worker.wait_until_ready()
        with Watch(settings=settings) as watch, watch.run() as run, run.branch("python") as loser:
            save(dirty)
            prices = watch.namespace("prices")
            prices.write("widget", dirty, before=rightful, undo=lambda: save(rightful))
            assert watch.flush(PATIENCE)
            said = node("examples/node/agent.mjs", path, url)
            loser.rollback()
        with AlertReader(settings, from_start=True) as reader:
            (alert,) = worker.wait_until(reader.poll, "an alert")

        def both_have_ended():
            listed = read_roster(settings).namespaces
            statuses = [source.status for each in listed for source in each.sources]
            return listed if statuses == ["ended", "ended"] else None

        (listed,) = worker.wait_until(both_have_ended, "both were on the roster")
    assert said == ["3 widgets cost 3"]
    assert (alert.rule, alert.culprit, alert.victim) == ("contaminated_read", "python", "node")
    assert (listed.name, listed.warnings) == ("prices", [])
