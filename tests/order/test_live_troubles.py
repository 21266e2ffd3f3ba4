"""Real processes with clocks that are off, a connection that stalls and a broker that crashes."""

import re
import sys
import time
from contextlib import ExitStack

import pytest

from monitor.transport.roster import read_roster
from tests.order.shopkeepers import AHEAD, STEP
from tests.order.wire import wire_to
from tests.relay.harness import Relay, secrets_for, table_for, write_config
from tests.relay.mocks import PagerDutyMock
from tests.support.pipeline import Services, fresh_pipeline_env
from tests.support.processes import Process
from tests.support.servers import KafkaServer, RedisServer
from tests.support.waiting import wait_for
from tests.worker.harness import Pipeline

SHOPKEEPERS = [sys.executable, "-m", "tests.order.shopkeepers"]
ANY_ALERT = ["byzantine_rollback", "unverified_rollback"]


@pytest.mark.parametrize(
    ("stalls", "crashes"), [([4], 0), pytest.param([10, 60], 10, marks=pytest.mark.chaos)]
)
def test_nobody_is_paged_for_healthy_work_and_every_dirty_read_is_proven(stalls, crashes, tmp_path):
    with ExitStack() as stack:
        kafka, redis = KafkaServer(listeners={"FAR": "PLAINTEXT"}), RedisServer()
        far, is_open = stack.enter_context(wire_to(kafka.addresses["FAR"]))
        kafka.properties["advertised.listeners"] = f"PLAINTEXT://{kafka.bootstrap},FAR://{far}"
        services = Services(stack.enter_context(kafka).bootstrap, stack.enter_context(redis).url)
        env = fresh_pipeline_env(services)
        pipeline = stack.enter_context(Pipeline(env, reorder_wait=1, digest_key="k" * 32))
        oncall, planted = stack.enter_context(PagerDutyMock()), stack.enter_context(PagerDutyMock())
        config = write_config(
            tmp_path,
            oncall=table_for(oncall, classes=ANY_ALERT, exclude_namespaces=["prices", "marker*"]),
            planted=table_for(planted, namespaces=["prices"]),
        )
        stack.enter_context(Relay(env | secrets_for(), config)).wait_until_ready()
        worker = pipeline.worker()
        agents = [
            stack.enter_context(Process(number, env=pipeline.env | own, command=SHOPKEEPERS))
            for number, own in enumerate([{"ROLLWATCH_KAFKA": far}, {}, {}, {}])
        ]
        for agent in agents:
            agent.wait_for_output("ready")

        def work_on():
            wanted = int(pipeline.redis.get("runs") or 0) + 60
            wait_for(lambda: int(pipeline.redis.get("runs") or 0) >= wanted, "more runs")

        def clocks():
            sources = [
                s for each in read_roster(pipeline.settings).namespaces for s in each.sources
            ]
            return sorted({round(each.clock_ahead or 0) for each in sources})

        work_on()
        pipeline.redis.set("step", 1)
        for seconds in stalls:
            is_open.clear()
            time.sleep(seconds)
            worker.wait_until(lambda: worker.metric("rollwatch_waiting_namespaces"), "it waited")
            is_open.set()
            work_on()
        for _ in range(crashes):
            kafka.stop()
            kafka.start()
            work_on()
            work_on()
        wait_for(lambda: clocks() == sorted(map(sum, zip(AHEAD, STEP, strict=True))), clocks)
        pipeline.redis.set("stop", 1)
        assert [agent.wait() for agent in agents] == [0] * len(agents)
        worker.wait_until(lambda: not worker.metric("rollwatch_held_events"), "all was judged")

        dirty = re.findall(r"^dirty (\S+)$", agents[0].output, re.MULTILINE)
        found = [(each.rule, each.victim_run or each.summary) for each in pipeline.settle()]
        print(*(each for each in pipeline.alerts() if each.namespace != "prices"), sep="\n")
        assert sorted(found) == sorted(("contaminated_read", run) for run in dirty) != []
        wait_for(lambda: planted.accepted, "a page for the dirty reads")
        assert oncall.requests == []
        print(f"{int(pipeline.redis.get('runs'))} runs, {len(dirty)} dirty reads")
