"""Real Sentinel and Cluster deployments on loopback, with passwords, that fail over quickly."""

from contextlib import ExitStack, suppress

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.retry import Retry

from tests.support.servers import RedisServer, reserved_port
from tests.support.waiting import wait_for

PASSWORD = "data-hunter2"
SENTINEL_PASSWORD = "sentinel-hunter2"
_DATA_NODE = ("--masterauth", PASSWORD, "--repl-diskless-sync-delay", "0")


def ask(server, *command, password=PASSWORD):
    options = {"password": password, "retry": Retry(NoBackoff(), 0), "socket_timeout": 60}
    with Redis("127.0.0.1", server.port, decode_responses=True, **options) as client:
        return client.execute_command(*command)


def is_in_step(replica):
    return ask(replica, "INFO").get("master_link_status") == "up"


def hosts(servers):
    return ",".join(f"127.0.0.1:{server.port}" for server in servers)


class SentinelLayout(ExitStack):
    """A primary, a replica and three Sentinels."""

    def __enter__(self):
        self.primary = self.enter_context(RedisServer(*_DATA_NODE, password=PASSWORD))
        follow = ("--replicaof", "127.0.0.1", str(self.primary.port))
        self.replica = self.enter_context(RedisServer(*_DATA_NODE, *follow, password=PASSWORD))
        wait_for(lambda: is_in_step(self.replica), "the replica")
        self.sentinels = [self.enter_context(self._sentinel()) for _ in range(3)]
        for sentinel in self.sentinels:
            wait_for(lambda s=sentinel: self._knows_all(s), "the Sentinels to meet")
        self.settings = {
            "redis": f"redis+sentinel://:{PASSWORD}@{hosts(self.sentinels)}/main/2",
            "redis_sentinel_password": SENTINEL_PASSWORD,
        }
        return self

    def _sentinel(self):
        server = RedisServer("--sentinel", password=SENTINEL_PASSWORD)
        server.ready_line = b"+monitor"
        with server.config.open("a") as config:
            config.write(f"""
                sentinel monitor main 127.0.0.1 {self.primary.port} 2
                sentinel auth-pass main {PASSWORD}
                sentinel down-after-milliseconds main 3000
                sentinel failover-timeout main 5000
            """)
        return server

    def _knows_all(self, sentinel):
        state = ask(sentinel, "SENTINEL MASTER", "main", password=SENTINEL_PASSWORD)
        return int(state["num-other-sentinels"]) == 2 and int(state["num-slaves"]) == 1

    def nodes_of(self, key):
        """The primary that holds `key`, and its replica."""
        return self.primary, self.replica


class ClusterLayout(ExitStack):
    """Three primaries, each with a replica."""

    _SHARE = 5462

    def __enter__(self):
        buses = [str(reserved_port()) for _ in range(6)]
        options = (*_DATA_NODE, "--cluster-enabled", "yes", "--cluster-node-timeout", "3000")
        self.nodes = [
            self.enter_context(RedisServer(*options, "--cluster-port", bus, password=PASSWORD))
            for bus in buses
        ]
        self.primaries, self.replicas = self.nodes[:3], self.nodes[3:]
        for number, node in enumerate(self.primaries):
            slots = (number * self._SHARE, min((number + 1) * self._SHARE, 16384) - 1)
            ask(node, "CLUSTER", "ADDSLOTSRANGE", *slots)
            ask(node, "CLUSTER", "SET-CONFIG-EPOCH", number + 1)
        for node in self.nodes[1:]:
            ask(node, "CLUSTER", "MEET", "127.0.0.1", self.nodes[0].port, buses[0])
        for pair in zip(self.replicas, self.primaries, strict=True):
            wait_for(lambda pair=pair: self._follow(*pair), "the nodes to meet")
        wait_for(lambda: all(map(is_in_step, self.replicas)), "the replicas")
        wait_for(lambda: all(map(self._knows_all, self.nodes)), "the cluster")
        return self

    def _follow(self, replica, primary):
        with suppress(RedisError):
            return ask(replica, "CLUSTER", "REPLICATE", ask(primary, "CLUSTER", "MYID"))

    def _knows_all(self, node):
        is_up = "cluster_state:ok" in ask(node, "CLUSTER", "INFO")
        return is_up and ask(node, "CLUSTER", "NODES").count("slave") == 3

    def nodes_of(self, key):
        number = key_slot(key.encode()) // self._SHARE
        return self.primaries[number], self.replicas[number]

    def url(self, *nodes):
        return f"redis+cluster://:{PASSWORD}@{hosts(nodes)}"

    def move(self, key, target):
        """Moves the slot of `key`, as `redis-cli --cluster reshard` does."""
        (source, _), slot = self.nodes_of(key), key_slot(key.encode())
        source_id, target_id = (ask(node, "CLUSTER", "MYID") for node in (source, target))
        ask(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        ask(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := ask(source, "CLUSTER", "GETKEYSINSLOT", slot, 1):
            ask(source, "MIGRATE", "127.0.0.1", target.port, keys[0], 0, 60_000, "AUTH", PASSWORD)
            yield  # the keys of one script are now on two nodes
        for node in (target, source):
            ask(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)
