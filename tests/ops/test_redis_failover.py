"""Through a real failover, the worker gives exactly the alerts that `check` gives."""

import signal

import pytest

from monitor.doctor.redis import examine_redis
from monitor.errors import UserError
from monitor.settings import Settings
from monitor.transport.redis_clients import connect_redis, refuse_unsafe_redis
from tests.ops.redis_layouts import PASSWORD, ClusterLayout, SentinelLayout, ask
from tests.support.servers import RedisServer, reserved_port
from tests.support.waiting import wait_for
from tests.worker.harness import Pipeline
from tests.worker.histories import check_ids, fleet, pieces

HOW = ["killed", pytest.param("frozen", marks=pytest.mark.chaos)]


@pytest.fixture
def pipeline(pipeline_env):
    with Pipeline(pipeline_env, partitions=4) as pipeline:
        yield pipeline


def fail_over(pipeline, layout, how, **settings):
    """The replica is cut off first, so the new primary lacks saves that were acknowledged."""
    events = fleet(seed=17, copies=1)
    first, second, third = pieces(events, 3)
    primary, replica = layout.nodes_of(pipeline.key(0, "meta"))
    worker = pipeline.worker(connect_timeout=5, **settings)
    pipeline.send(first)
    pipeline.settle()

    ask(replica, "CONFIG", "SET", "masterauth", "wrong")
    ask(primary, "CLIENT", "KILL", "TYPE", "replica")
    pipeline.send(second)
    pipeline.settle()
    primary.stop() if how == "killed" else primary.process.send_signal(signal.SIGSTOP)
    pipeline.send(third)

    assert pipeline.settled_ids() == check_ids(events)
    assert ask(replica, "INFO")["role"] == "master"
    worker.wait_until_ready()
    assert "Redis went back in time" in worker.output
    assert "Traceback" not in worker.output
    assert "hunter2" not in worker.output


@pytest.mark.parametrize("how", HOW)
def test_sentinel(pipeline, how):
    with SentinelLayout() as layout:
        layout.sentinels[0].stop()
        fail_over(pipeline, layout, how, **layout.settings)
        assert ask(layout.replica, "INFO")["db2"]["keys"]


@pytest.mark.parametrize("how", HOW)
def test_cluster(pipeline, how):
    with ClusterLayout() as layout:
        only_node, _ = layout.nodes_of(pipeline.key(0, "meta"))
        fail_over(pipeline, layout, how, redis=layout.url(only_node))
        for partition in range(4):
            _, replica = layout.nodes_of(pipeline.key(partition, "meta"))
            assert ask(replica, "DBSIZE")


@pytest.mark.chaos
def test_a_slot_that_moves_to_another_primary(pipeline):
    with ClusterLayout() as layout:
        events = fleet(seed=18, copies=1)
        before, after = pieces(events, 2)
        worker = pipeline.worker(redis=layout.url(*layout.nodes))
        pipeline.send(before)
        pipeline.settle()
        key = pipeline.key(0, "meta")
        target = next(node for node in layout.primaries if node not in layout.nodes_of(key))

        moving = layout.move(key, target)
        next(moving)
        pipeline.send(after)
        wait_for(lambda: worker.get("/readyz")[0] == 503, "the worker to wait")
        list(moving)

        assert pipeline.settled_ids() == check_ids(events)
        assert ask(target, "EXISTS", key)
        assert "rebuilding" not in worker.output


@pytest.mark.chaos
def test_every_primary_of_a_cluster_is_examined():
    with ClusterLayout() as layout:
        settings = Settings(redis=layout.url(layout.replicas[0]))
        refuse_unsafe_redis(connect_redis(settings))
        assert "fail" not in {diagnosis.level for diagnosis in examine_redis(settings)}
        ask(layout.primaries[2], "CONFIG", "SET", "maxmemory-policy", "allkeys-lfu")
        with pytest.raises(UserError, match="allkeys-lfu"):
            refuse_unsafe_redis(connect_redis(settings))

        one_node = Settings(redis=layout.nodes[0].url, redis_password=PASSWORD)
        assert any("redis+cluster://" in diagnosis.remedy for diagnosis in examine_redis(one_node))


def test_a_wrong_url_gets_its_cause():
    with RedisServer() as redis:
        plain, nobody = f"127.0.0.1:{redis.port}", f"127.0.0.1:{reserved_port()}"
        for url, cause in (
            (f"redis+cluster://{plain}", "Cluster mode is not enabled"),
            (f"redis+cluster://{plain}/3", "only database 0"),
            (f"redis+cluster://{plain}?colour=red", "the Redis URL is wrong"),
            (f"redis+sentinel://{plain}", "needs the primary's name"),
            (f"redis+sentinel://{plain}/main", "unknown command"),
            (f"redis+sentinel://:hunter2@{nobody}/main", f"'main' : {nobody}: Error"),
        ):
            with pytest.raises(UserError, match=cause) as caught:
                connect_redis(Settings(redis=url))
            assert "hunter2" not in str(caught.value)
