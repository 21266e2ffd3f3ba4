"""Topics, workers and CPU clocks on the servers that with-services started. Linux only."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from itertools import count

import msgspec
from confluent_kafka import Producer

from benchmarks.workloads import Workload
from monitor.codec.avro import EVENTS, MAX_EVENTS_PER_RECORD, Schema, encode_events
from monitor.model.alert import Alert
from monitor.model.event import Event
from monitor.settings import load_settings
from monitor.transport.alert_reader import AlertReader
from monitor.transport.clients import producer_config
from monitor.transport.redis_clients import connect_redis
from monitor.transport.topics import connect_admin, ensure_topics, partition_for
from monitor.worker.persist.redis_state import Position, key_prefix
from tests.support import processes
from tests.support.pipeline import Services, fresh_pipeline_env
from tests.support.waiting import wait_for

SDK_WINDOW = 1000  # events: the SDK's 20 ms of lingering, in a fleet that makes 50,000 a second
PATIENCE = 600.0
DIES_WITH_US = ["setpriv", "--pdeathsig", "KILL"]  # even if the benchmark is killed
ROLLWATCH = [sys.executable, "-P", "-m", "monitor"]  # that of PYTHONPATH, and not of this folder

_TICK = 0.02  # as long as the SDK lingers

Record = tuple[bytes, bytes]
Change = Callable[[Event], Event]


def _same(event: Event) -> Event:
    return event


def one_a_record(
    events: Sequence[Event], schema: Schema = EVENTS, change: Change = _same
) -> list[Record]:
    return [(each.namespace.encode(), encode_events([change(each)], schema)) for each in events]


def as_the_sdk_batches(
    events: Sequence[Event], schema: Schema = EVENTS, change: Change = _same
) -> list[Record]:
    """Each source sends what it has gathered for each namespace."""
    records = []
    for start in range(0, len(events), SDK_WINDOW):
        batches = defaultdict(list)
        for event in events[start : start + SDK_WINDOW]:
            batches[event.namespace, event.source].append(change(event))
        records += [
            (namespace.encode(), encode_events(batch[at : at + MAX_EVENTS_PER_RECORD], schema))
            for (namespace, _), batch in batches.items()
            for at in range(0, len(batch), MAX_EVENTS_PER_RECORD)
        ]
    return records


class Worker(processes.Worker):
    def __exit__(self, *exception: object) -> None:
        """Leaves its group, so that the next need not wait, and shows its log's end on failure."""
        if exception[0]:
            print(self.output[-3000:])
        with redirect_stdout(None):
            self.stop()
            super().__exit__(*exception)


def process_cpu(process: int) -> float:
    """Of all its threads, librdkafka's included."""
    # Linux's clock_getcpuclockid. /proc counts in hundredths, which is too coarse for a short run.
    return time.clock_gettime(~process << 3 | 2)


def cpu_seconds(worker: Worker) -> float:
    return process_cpu(worker.process.pid)


class Rig:
    """A pipeline at default settings, but for its names. Leaving it removes what it stored."""

    def __init__(self, schema: Schema = EVENTS, **variables: str) -> None:
        self.schema = schema
        given = load_settings()
        fresh = fresh_pipeline_env(Services(given.need_kafka(), given.need_redis()))
        self.env = {k: v for k, v in fresh.items() if k.endswith(("_TOPIC", "_GROUP"))} | variables
        self.settings = load_settings(environ=os.environ | self.env)
        self.topics = ensure_topics(self.settings)
        self.redis = connect_redis(self.settings, socket_timeout=PATIENCE)
        self.producer = Producer(
            producer_config(self.settings, {"queue.buffering.max.messages": 0})
        )
        self.producer.list_topics(self.settings.events_topic)
        self._reader = AlertReader(self.settings, from_start=True)

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        pattern = f"{self.settings.redis_prefix}:{{{self.settings.group}:*"
        for key in self.redis.scan_iter(pattern):
            self.redis.delete(key)
        admin, _ = connect_admin(self.settings)
        for deletion in admin.delete_topics(list(self.topics)).values():
            deletion.result()

    def produce(self, records: Sequence[Record]) -> None:
        topic, produce = self.settings.events_topic, self.producer.produce
        for key, value in records:
            produce(topic, value, key)

    def load(self, records: Sequence[Record]) -> None:
        self.produce(records)
        if self.producer.flush(PATIENCE):
            raise TimeoutError("Kafka did not take the workload")

    def poll_alerts(self, timeout: float = 0.1) -> list[Alert]:
        return self._reader.poll(timeout)

    @contextmanager
    def workers(
        self, number: int = 1, command: Sequence[str] = ROLLWATCH
    ) -> Iterator[list[Worker]]:
        """Started, and with the partitions shared out."""
        share = self.settings.partitions // number
        with ExitStack() as stack:
            workers = [
                stack.enter_context(Worker(self.env, command=[*DIES_WITH_US, *command]))
                for _ in range(number)
            ]
            wait_for(
                lambda: all(each.metric("rollwatch_partitions") == share for each in workers),
                lambda: f"the partitions:\n{workers[0].output}",
            )
            yield [worker.wait_until_ready() for worker in workers]

    def judge(
        self, workers: list[Worker], workload: Workload, records: Sequence[Record]
    ) -> list[float]:
        """The CPU seconds of each, until all is judged and saved. The alerts must be right."""
        before = list(map(cpu_seconds, workers))
        self.load(records)
        self.wait_until_saved(workers, len(workload.events))
        spent = [cpu_seconds(each) - start for each, start in zip(workers, before, strict=True)]
        workload.verify(self.remaining_alerts())
        return spent

    def wait_until_saved(self, workers: list[Worker], events: int) -> None:
        def is_done(read: float = 0, waiting: float = 0) -> bool:
            time.sleep(1)  # each look costs the worker some CPU
            for worker in workers:
                values = {sample.name: sample.value for sample in worker.samples()}
                assert worker.process.poll() is None, worker.output
                read += values.get("rollwatch_events_total", 0)
                waiting += values.get("rollwatch_held_events", 1)
                waiting += values.get("rollwatch_outbox_entries", 1)
            return read >= events and not waiting

        wait_for(is_done, lambda: f"the workers:\n{workers[0].output}", PATIENCE)
        # An idle worker is in no hurry to save, so give each partition one more record.
        ends = {}
        for number in range(self.settings.partitions):
            names = (f"nudge-{n}" for n in count())
            name = next(n for n in names if partition_for(n, self.settings.partitions) == number)
            ((key, value),) = one_a_record([Event(name, "read", key="k")], self.schema)
            self.producer.produce(
                self.settings.events_topic,
                value,
                key,
                on_delivery=lambda _, sent: ends.update({sent.partition(): sent.offset()}),
            )
        self.load([])
        wait_for(lambda: all(self._saved_offset(n) > end for n, end in ends.items()), "the saves")

    def _saved_offset(self, partition: int) -> int:
        position = self.redis.hget(key_prefix(self.settings, partition) + "meta", "position")
        return msgspec.json.decode(position, type=Position).offset

    def remaining_alerts(self) -> list[Alert]:
        alerts = []
        while (more := self.poll_alerts(0.5)) or not self._reader.caught_up:
            alerts += more
        return alerts


def produce_steadily(
    backlogs: Mapping[Rig, Sequence[Record]], seconds: float, started: float | None = None
) -> None:
    """Each rig gets its records, spread evenly over that time."""
    started, done = started or time.monotonic(), 0.0
    while done < 1:
        time.sleep(_TICK)
        due = min((time.monotonic() - started) / seconds, 1)
        for rig, records in backlogs.items():
            rig.produce(records[int(done * len(records)) : int(due * len(records))])
            rig.producer.poll(0)
        done = due
    for rig in backlogs:
        rig.load([])
