"""The state of workers and databases as Prometheus gauges. A scrape reads only memory, so it outlives any outage."""

import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.backlog import Status, status
from counterfoil.runtime import Settings, Supervisor, Worker
from counterfoil.runtime.metrics import Metrics, registered
from counterfoil.runtime.parked import RELAY

REFRESH_S = 10.0

_PARTITION = ("consumer", "topic", "partition")
# Each has the label `database` before these.
_GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "database_up": ("Whether the last reading of the backlog succeeded.", ()),
    "kafka_up": ("Whether Kafka answered the last reading that succeeded.", ()),
    "backlog_age_seconds": ("How old the figures read from the database are.", ()),
    "outbox_unsent": ("Messages that are due and not yet in Kafka.", ()),
    "outbox_oldest_unsent_seconds": ("How long the oldest of those has waited.", ()),
    "outbox_delayed": ("Messages that are not yet due.", ()),
    "relay_active": ("Whether any process holds the relay's lease.", ()),
    "consumer_lag": ("Messages in Kafka that are not yet handled. Absent when Kafka cannot say.", _PARTITION),
    "consumer_expiring": ("Unread messages that have used over half of their retention, or expired.", _PARTITION),
    "consumer_position": ("The next offset to handle.", _PARTITION),
    "consumer_paused": ("Whether an operator has paused it.", ("consumer",)),
    "stopped_partitions": ("Partitions that wait for `counterfoil seek`.", ("consumer",)),
    "conflicts": ("Distinct payloads rejected so far.", ("consumer",)),
    "dead_letters": ("Messages that wait for a person.", ("owner",)),
    "parked": ("Messages that are retrying, or waiting behind another.", ("owner", "state")),
    "parked_oldest_seconds": ("How long the oldest parked message or dead letter has waited.", ("owner",)),
    "holds": ("Effects that wait for a person.", ()),
    "effects": ("Unfinished effects.", ("type", "state")),
    "effects_oldest_seconds": ("Time since the oldest of those was scheduled.", ("type", "state")),
}

_Sample = tuple[str, Sequence[str], float]


class _Reading(Worker):
    """Keeps the last figures through an outage: zeros would say that all is well."""

    def __init__(self, engine: AsyncEngine, settings: Settings) -> None:
        self.database = "ledger" if settings.database_url == settings.ledger_database_url else "main"
        self.name = f"{self.database} backlog gauges"
        self.shortest_pause_s = self.longest_pause_s = REFRESH_S
        self._engine = engine
        self._settings = settings
        self._up = False
        self._read_at = time.monotonic()
        self._figures: list[_Sample] = []

    async def step(self) -> bool:
        asked_at = time.monotonic()
        self._figures = list(_figures(await status(self._engine, self._settings)))
        self._up, self._read_at = True, asked_at
        return False

    async def recover(self, error: Exception) -> None:
        self._up = False

    def samples(self) -> list[_Sample]:
        age_s = time.monotonic() - self._read_at
        return [("database_up", (), self._up), ("backlog_age_seconds", (), age_s), *self._figures]


def _figures(report: Status) -> Iterator[_Sample]:
    yield "kafka_up", (), report.kafka_error is None
    yield "outbox_unsent", (), report.outbox.backlog
    yield "outbox_oldest_unsent_seconds", (), report.outbox.oldest_unsent_s or 0
    yield "outbox_delayed", (), report.outbox.delayed
    yield "relay_active", (), any(lease.name == RELAY and lease.holder for lease in report.leases)

    stopped: Counter[str] = Counter()
    for partition in report.partitions:
        stopped[partition.consumer] += partition.stopped is not None
        place = partition.consumer, partition.topic, str(partition.partition)
        yield "consumer_position", place, partition.position
        if partition.lag is not None:
            yield "consumer_lag", place, partition.lag
            yield "consumer_expiring", place, partition.expiring + partition.expired
    # A series that begins at zero lets an alert see its first rise.
    for consumer, count in stopped.items():
        yield "consumer_paused", [consumer], consumer in report.paused
        yield "stopped_partitions", [consumer], count
        yield "conflicts", [consumer], report.conflicts.get(consumer, 0)
    by_owner = {each.owner: each for each in report.parked}
    for owner in dict.fromkeys([RELAY, *stopped, *by_owner]):
        parked = by_owner.get(owner)
        yield "dead_letters", [owner], parked.dead if parked else 0
        yield "parked", [owner, "retrying"], parked.retrying if parked else 0
        yield "parked", [owner, "waiting"], parked.waiting if parked else 0
        yield "parked_oldest_seconds", [owner], parked.oldest_s if parked else 0

    yield "holds", (), sum(effect.count for effect in report.effects if effect.state == "held")
    for effect in report.effects:
        yield "effects", [effect.type, effect.state], effect.count
        yield "effects_oldest_seconds", [effect.type, effect.state], effect.oldest_s


class _Collector:
    def __init__(self, metrics: Metrics, supervisor: Supervisor, readings: Sequence[_Reading]) -> None:
        self._metrics = metrics
        self._supervisor = supervisor
        self._readings = readings

    def describe(self) -> Iterable[Metric]:
        return self.collect()

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics.registry.collect()
        yield from self._workers()
        gauges = {
            name: GaugeMetricFamily(f"counterfoil_{name}", meaning, labels=("database", *labels))
            for name, (meaning, labels) in _GAUGES.items()
        }
        for reading in self._readings:
            for name, labels, value in reading.samples():
                gauges[name].add_metric([reading.database, *labels], float(value))
        yield from gauges.values()

    def _workers(self) -> Iterator[Metric]:
        ready = GaugeMetricFamily("counterfoil_worker_ready", "Whether it is making progress.", labels=["worker"])
        failures = CounterMetricFamily("counterfoil_worker_failures", "Steps that failed.", labels=["worker"])
        problems = self._supervisor.problems
        for name, count in self._supervisor.failures.items():
            ready.add_metric([name], float(name not in problems))
            failures.add_metric([name], count)
        yield from (ready, failures)


@asynccontextmanager
async def exporting(
    registry: CollectorRegistry,
    metrics: Metrics,
    supervisor: Supervisor,
    databases: Iterable[tuple[AsyncEngine, Settings]],
) -> AsyncIterator[None]:
    """The registry has all of Counterfoil's metrics for as long as this is entered."""
    readings = [_Reading(engine, settings) for engine, settings in databases]
    with registered(registry, _Collector(metrics, supervisor, readings)):
        # A supervisor of their own, so that they neither make the process unready nor delay its end.
        async with Supervisor(readings, drain_s=0):
            yield
