"""What is waiting in one database, and who is working on it."""

import asyncio
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, for_code
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.expiry import count_expiring_records
from counterfoil.runtime import Settings, connect, describe, offset_ranges, open_admin, open_reader, transaction
from counterfoil.runtime.kafka import REQUEST_DEADLINE_S, list_partitions, with_leader

# One branch for each partial index, since the table keeps the size of its largest backlog.
# Times are clamped, because a hand-written row can hold an infinite one.
_OUTBOX = """
SELECT count(*) FILTER (WHERE due),
       date_part('epoch', now() - min(least(greatest(enqueued_at, 'epoch'), now())) FILTER (WHERE due)),
       count(*) FILTER (WHERE NOT due)
FROM (
    SELECT enqueued_at, true AS due FROM counterfoil.outbox WHERE NOT delayed
    UNION ALL SELECT enqueued_at, enqueued_at <= now() FROM counterfoil.outbox WHERE delayed
) unsent
"""
_LEASES = """
SELECT name, CASE WHEN expires_at > now() THEN holder END, fence,
       CASE WHEN expires_at > now() THEN date_part('epoch', expires_at - now()) END
FROM counterfoil.leases ORDER BY name
"""
_PARKED = """
SELECT owner, count(*) FILTER (WHERE state = 'retrying'), count(*) FILTER (WHERE state = 'waiting'),
       count(*) FILTER (WHERE state = 'dead'),
       date_part('epoch', now() - least(greatest(min(parked_at), 'epoch'), now()))
FROM counterfoil.parked WHERE state <> 'dismissed' GROUP BY owner ORDER BY owner
"""
_POSITIONS = """
SELECT consumer, topic, partition, next_offset, duplicates, skipped, stopped
FROM counterfoil.positions WHERE NOT retired ORDER BY consumer, topic, partition
"""
_SUBSCRIPTIONS = "SELECT name, unnest(topics), starts_at IS NULL AND NOT starts_at_end FROM counterfoil.consumers"
# One branch for each partial index, so that finished effects are never read.
_EFFECTS = """
SELECT type, state, count(*), date_part('epoch', now() - min(scheduled_at)) FROM (
    SELECT * FROM counterfoil.effects WHERE state IN ('scheduled', 'unknown', 'pending')
    UNION ALL SELECT * FROM counterfoil.effects WHERE state IN ('dispatching', 'reconciling')
    UNION ALL SELECT * FROM counterfoil.effects WHERE state = 'held'
) unfinished GROUP BY type, state ORDER BY type, state
"""
_CONFLICTS = "SELECT consumer, sum(conflicts)::bigint FROM counterfoil.positions WHERE conflicts > 0 GROUP BY consumer"
_PAUSED = "SELECT name, paused_at FROM counterfoil.consumers WHERE paused_at IS NOT NULL"
_READ_SO_FAR = "SELECT consumer, sum(next_offset - first_offset)::bigint FROM counterfoil.positions GROUP BY consumer"


@dataclass(frozen=True, slots=True)
class OutboxStatus:
    backlog: int
    oldest_unsent_s: float | None
    delayed: int


@dataclass(frozen=True, slots=True)
class LeaseStatus:
    name: str
    holder: str | None
    fence: int
    expires_in_s: float | None


@dataclass(frozen=True, slots=True)
class ParkedStatus:
    owner: str
    retrying: int
    waiting: int
    dead: int
    oldest_s: float


@dataclass(frozen=True, slots=True)
class EffectStatus:
    type: str
    state: str
    count: int
    oldest_s: float


@dataclass(slots=True)
class PartitionStatus:
    consumer: str
    topic: str
    partition: int
    position: int
    duplicates: int
    skipped: int
    stopped: str | None
    lag: int | None = None
    """None if Kafka could not say."""
    expired: int = 0
    """Unread offsets that Kafka has already deleted."""
    expiring: int = 0
    """Unread offsets that have used more than half of the topic's retention."""

    @property
    def key(self) -> TopicPartition:
        return TopicPartition(self.topic, self.partition)


class _Subscription(NamedTuple):
    consumer: str
    topic: str
    starts_at_beginning: bool


@dataclass(frozen=True, slots=True)
class Status:
    outbox: OutboxStatus
    leases: list[LeaseStatus]
    parked: list[ParkedStatus]
    partitions: list[PartitionStatus]
    conflicts: dict[str, int]
    effects: list[EffectStatus]
    kafka_error: str | None
    paused: dict[str, datetime]
    """Since when, by consumer."""


async def status(
    engine: AsyncEngine, settings: Settings, *, kafka_deadline_s: float = 2 * REQUEST_DEADLINE_S
) -> Status:
    """Answers from the database even while Kafka is away."""
    # In two snapshots, a message on its way from Kafka to the parked table could show in neither.
    async with transaction(engine, one_snapshot=True) as driver:
        (outbox,) = await driver.fetch(_OUTBOX)
        leases = [LeaseStatus(*row) for row in await driver.fetch(_LEASES)]
        parked = [ParkedStatus(*row) for row in await driver.fetch(_PARKED)]
        partitions = [PartitionStatus(*row) for row in await driver.fetch(_POSITIONS)]
        conflicts = {row[0]: row[1] for row in await driver.fetch(_CONFLICTS)}
        effects = [EffectStatus(*row) for row in await driver.fetch(_EFFECTS)]
        paused = {row[0]: row[1] for row in await driver.fetch(_PAUSED)}
        subscriptions = [_Subscription(*row) for row in await driver.fetch(_SUBSCRIPTIONS)]
    kafka_error = None
    try:
        async with asyncio.timeout(kafka_deadline_s), open_reader(settings) as reader:
            await _add_kafka_state(reader, settings, partitions, subscriptions)
    except (KafkaError, TimeoutError) as error:
        kafka_error = describe(error)
    return Status(OutboxStatus(*outbox), leases, parked, partitions, conflicts, effects, kafka_error, paused)


async def _add_kafka_state(
    reader: AIOKafkaConsumer,
    settings: Settings,
    partitions: list[PartitionStatus],
    subscriptions: Collection[_Subscription],
) -> None:
    """Add the partitions that have no position row yet to `partitions`, and fill in what Kafka knows of each."""
    subscribed = list_partitions(reader, {subscription.topic for subscription in subscriptions})
    ranges = await offset_ranges(reader, with_leader(reader, {*subscribed, *(entry.key for entry in partitions)}))
    known = {(entry.consumer, entry.key) for entry in partitions}
    started = {(entry.consumer, entry.topic) for entry in partitions if entry.partition >= 0}
    for consumer, topic, starts_at_beginning in subscriptions:
        has_started = (consumer, topic) in started
        for partition, offsets in ranges.items():
            if partition.topic == topic and (consumer, partition) not in known and (has_started or starts_at_beginning):
                position = 0 if has_started else offsets.start
                partitions.append(PartitionStatus(consumer, topic, partition.partition, position, 0, 0, None))
    partitions.sort(key=lambda entry: (entry.consumer, entry.key))
    for entry in partitions:
        if entry.key in ranges:
            entry.lag = max(ranges[entry.key].stop - entry.position, 0)
            entry.expired = max(ranges[entry.key].start - entry.position, 0)
    lagging = [entry for entry in partitions if entry.lag]
    unread = [(entry.key, range(entry.position + entry.expired, ranges[entry.key].stop)) for entry in lagging]
    for entry, count in zip(lagging, await count_expiring_records(reader, settings, unread), strict=True):
        entry.expiring = count


async def read_so_far(engine: AsyncEngine) -> dict[str, int]:
    """How far each consumer has come, in offsets. The difference of two readings is its throughput."""
    async with connect(engine) as driver:
        return {row[0]: row[1] for row in await driver.fetch(_READ_SO_FAR)}


async def group_sizes(settings: Settings, consumers: Collection[str]) -> dict[str, int]:
    """How many processes are in each consumer's Kafka group."""
    sizes = {}
    async with open_admin(settings) as admin, asyncio.timeout(REQUEST_DEADLINE_S):
        for name in consumers:
            (answer,) = await admin.describe_consumer_groups([settings.group_prefix + name])
            (group,) = answer.to_object()["groups"]
            if group["error_code"]:
                raise for_code(group["error_code"])()
            sizes[name] = len(group["members"])
    return sizes
