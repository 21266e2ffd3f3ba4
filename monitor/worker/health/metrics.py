"""Every metric of the worker. No label carries a name that a user chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from monitor.engine.verdicts.catalog import RULES


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, gauge = self._counter, self._gauge

        self.events = counter("events", "Events read, canaries aside; a rebuild reads them again")
        self.alerts = counter("alerts", "Alerts published, and all hazards", "event_class", "rule")
        self.muted = counter("muted", "Findings that a mute held back", "rule")
        self.late_events = counter("late_events", "Events that came too late to be put in order")
        self.repeated_events = counter("repeated_events", "Events dropped as sent twice")
        self.dead_letters = counter("dead_letters", "Records put on the dead-letter topic")
        self.expired_records = counter("expired_records", "Records that Kafka dropped unread")
        self.evictions = counter("evictions", "Rows that were evicted before their time, for room")
        self.forced_evictions = counter(
            "forced_evictions", "Times that evicting settled history did not make enough room"
        )
        self.overruns = counter("overruns", "Namespaces that started again, for taking too long")
        self.engine_faults = counter(
            "engine_faults", "Exceptions inside the engine, each of which is a bug"
        )
        self.rebuilds = counter("rebuilds", "Partitions judged again because Redis lost state")
        self.saves = counter("saves", "Saves to Redis")
        self.saved_rows = counter("saved_rows", "Rows written or deleted by saves")
        self.saved_bytes = counter("saved_bytes", "Bytes sent by saves")
        self.canaries = counter("canaries", "Canaries that came back", "partition")
        self.frontier = Histogram(
            "rollwatch_invalidated_branches",
            "Branches that each alert orders invalidated",
            buckets=(1, 2, 5, 10, 30, 100, 300, 1000),
            registry=self.registry,
        )

        self.ready = gauge("ready", "1 while /readyz answers 200")
        self.partitions = gauge("partitions", "Partitions assigned to this worker")
        self.sources = gauge("sources", "Sources that report, once for each namespace")
        self.open_branches = gauge("open_branches", "Branches that have not ended")
        self.held_events = gauge("held_events", "Events that wait to be judged")
        self.waiting_namespaces = gauge("waiting_namespaces", "Namespaces that wait for a source")
        self.state_bytes = gauge("state_bytes", "The estimate that memory_budget limits")
        self.stored_bytes = gauge("stored_bytes", "The estimate that redis_budget limits")
        self.namespaces = gauge("namespaces", "Namespaces in memory, or only in Redis", "place")
        self.outbox_entries = gauge("outbox_entries", "Records waiting to be published")
        self.outbox_age = gauge(
            "outbox_age_seconds", "Age of the oldest record that waits to be published"
        )
        self.lag = gauge("lag_records", "Records not yet read", "partition")
        self.lag_seconds = gauge(
            "lag_seconds", "Time since all had been read; about 1 is normal", "partition"
        )
        self.canary_time = gauge(
            "canary_last_success_timestamp_seconds", "When a canary last came back", "partition"
        )
        self.canary_trip = gauge(
            "canary_round_trip_seconds", "How long the last canary took", "partition"
        )

        # A series that appears only with its first alert shows no increase.
        for rule in RULES.values():
            self.alerts.labels(rule.event_class, rule.name)
            self.muted.labels(rule.name)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"rollwatch_{name}_total", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"rollwatch_{name}", meaning, labels, registry=self.registry)

    def count_save(self, rows: int, size: int) -> None:
        self.saves.inc()
        self.saved_rows.inc(rows)
        self.saved_bytes.inc(size)

    def count_canary(self, partition: int, trip: float) -> None:
        self.canaries.labels(partition).inc()
        self.canary_time.labels(partition).set_to_current_time()
        self.canary_trip.labels(partition).set(trip)

    def forget_partition(self, partition: int) -> None:
        for metric in (self.lag, self.lag_seconds, self.canary_time, self.canary_trip):
            metric.remove(str(partition))
