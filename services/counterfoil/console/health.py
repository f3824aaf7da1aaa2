"""Whether the deployment is moving, and which workers are missing. It holds nothing of any tenant's."""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import groupby

from aiokafka.errors import KafkaError

from counterfoil.console.visit import Visit
from counterfoil.consumers.admin import Status, group_sizes, status

KAFKA_DEADLINE_S = 2


@dataclass(frozen=True, slots=True)
class ConsumerHealth:
    database: str
    name: str
    partitions: int
    lag: int | None
    processes: int | None
    """Both are None if Kafka could not say."""
    paused_at: datetime | None
    stopped: list[str]
    duplicates: int
    conflicts: int


@dataclass(frozen=True, slots=True)
class Health:
    consumers: list[ConsumerHealth]
    relays: dict[str, bool]
    """Whether each database has one."""
    unsent: int
    oldest_unsent_s: float | None
    kafka_is_away: bool

    @property
    def lag(self) -> int | None:
        return _total([each.lag for each in self.consumers])


def _total(lags: list[int | None]) -> int | None:
    return None if None in lags else sum(filter(None, lags))


async def read_health(visit: Visit) -> Health:
    settings = visit.deployment.settings
    reports = await visit.ask_each(partial(status, settings=settings, kafka_deadline_s=KAFKA_DEADLINE_S))
    kafka_is_away = any(report.kafka_error for report in reports.values())
    sizes: dict[str, int] = {}
    if not kafka_is_away:
        names = {each.consumer for report in reports.values() for each in report.partitions}
        try:
            async with asyncio.timeout(KAFKA_DEADLINE_S):
                sizes = await group_sizes(settings, names)
        except KafkaError, TimeoutError:
            kafka_is_away = True
    outboxes = [report.outbox for report in reports.values()]
    return Health(
        consumers=[each for database, report in reports.items() for each in _consumers(database, report, sizes)],
        relays={database: any(lease.holder for lease in report.leases) for database, report in reports.items()},
        unsent=sum(each.backlog for each in outboxes),
        oldest_unsent_s=max((each.oldest_unsent_s or 0 for each in outboxes if each.backlog), default=None),
        kafka_is_away=kafka_is_away,
    )


def _consumers(database: str, report: Status, sizes: dict[str, int]) -> list[ConsumerHealth]:
    consumers = []
    for name, grouped in groupby(report.partitions, key=lambda each: each.consumer):
        partitions = list(grouped)
        consumers.append(
            ConsumerHealth(
                database=database,
                name=name,
                partitions=len(partitions),
                lag=_total([each.lag for each in partitions]),
                processes=sizes.get(name),
                paused_at=report.paused.get(name),
                stopped=[f"{each.topic}[{each.partition}]: {each.stopped}" for each in partitions if each.stopped],
                duplicates=sum(each.duplicates for each in partitions),
                conflicts=report.conflicts.get(name, 0),
            )
        )
    return consumers
