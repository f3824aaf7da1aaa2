"""Whether anything is still on its way through a pipeline.

The database is read under one snapshot, and Kafka after it. If nothing was unsent then, and every consumer had
already reached the ends that Kafka reports now, no message can be between the two: follow-ups commit with positions.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from aiokafka import AIOKafkaConsumer, TopicPartition

from counterfoil.consumers import Consumer
from counterfoil.consumers.effects import Provider
from counterfoil.runtime import Driver
from counterfoil.runtime.parked import RELAY
from counterfoil.testing.delivery import NOT_FROM_KAFKA

_UNSENT = "SELECT count(*) FROM counterfoil.outbox WHERE NOT delayed OR enqueued_at <= now()"
_PARKED = """
SELECT owner, topic, type, operation, state = 'dead', due_at <= now(), attempts, detail FROM counterfoil.parked
WHERE owner = ANY ($1) AND state IN ('retrying', 'dead') ORDER BY id
"""
_EFFECTS = """
SELECT type, operation, state,
       due_at <= now() OR state IN ('dispatching', 'reconciling') OR (state = 'pending' AND deadline_at IS NOT NULL),
       reason
FROM counterfoil.effects WHERE type = ANY ($1) AND state NOT IN ('succeeded', 'failed') ORDER BY scheduled_at
"""
# `expect` creates the rows. A consumer stores its types when it is first assigned a partition.
_POSITIONS = """
SELECT consumer, topic, partition, CASE WHEN types <> '{}' THEN next_offset END, stopped
FROM counterfoil.positions JOIN counterfoil.consumers ON name = consumer WHERE NOT retired
"""
_SKIP_BACKOFF = """
UPDATE counterfoil.parked SET due_at = now() WHERE id IN (
    SELECT id FROM counterfoil.parked WHERE owner = ANY ($1) AND state = 'retrying' AND due_at > now()
    FOR NO KEY UPDATE SKIP LOCKED
)
"""


@dataclass(slots=True)
class Activity:
    moving: list[str] = field(default_factory=list)
    stuck: list[str] = field(default_factory=list)
    """What only a person could move."""


@dataclass(frozen=True, slots=True)
class Survey:
    driver: Driver
    kafka: AIOKafkaConsumer
    topic_prefix: str
    parts: Sequence[Consumer | Provider]
    ever_expected: Collection[str]
    retries: bool

    async def take(self) -> Activity:
        activity, driver = Activity(), self.driver
        consumers = [part for part in self.parts if isinstance(part, Consumer)]
        names = [consumer.name for consumer in consumers]
        if self.retries:
            await driver.execute(_SKIP_BACKOFF, names)
        async with driver.transaction(isolation="repeatable_read"):
            if unsent := await driver.fetchval(_UNSENT):
                activity.moving.append(f"the outbox has {unsent} unsent")
            await self._parked(activity, names)
            await self._effects(activity)
            positions = {tuple(row[:3]): (row[3], row[4]) for row in await driver.fetch(_POSITIONS)}
        readers = {name for name, _, partition in positions if partition != NOT_FROM_KAFKA}
        for name in sorted(readers.difference(self.ever_expected)):
            activity.stuck.append(f"{name} has run, and nothing waits for it: pass it to expect() too")
        for consumer in consumers:
            for partition, end in (await self._ends(consumer)).items():
                position, stopped = positions.get((consumer.name, *partition), (None, None))
                where = f"{partition.topic.removeprefix(self.topic_prefix)}[{partition.partition}]"
                if stopped:
                    activity.stuck.append(f"{consumer.name} stopped reading {where}: {stopped}")
                elif position is None:
                    activity.moving.append(f"{consumer.name} has not started on {where}")
                elif position < end:
                    activity.moving.append(f"{consumer.name} is {end - position} behind in {where}")
        return activity

    async def _parked(self, activity: Activity, consumers: list[str]) -> None:
        rows = await self.driver.fetch(_PARKED, [RELAY, *consumers])
        for owner, topic, type, operation, dead, due, attempts, detail in rows:
            what = f"{owner}: {type} {operation!r}"
            if dead:
                activity.stuck.append(f"{what} is a dead letter after attempt {attempts}: {detail}")
            elif owner == RELAY and self.topic_prefix + topic not in await self.kafka.topics():
                activity.stuck.append(f"{what} has no topic to go to: add topics=[{topic!r}]")
            elif due or self.retries or owner == RELAY:
                activity.moving.append(f"{what} is to be retried: {detail}")

    async def _effects(self, activity: Activity) -> None:
        types = [type for part in self.parts if isinstance(part, Provider) for type in part.calls]
        for type, operation, state, due, reason in await self.driver.fetch(_EFFECTS, types):
            what = f"effect {type} {operation!r} is {state}" + (f": {reason}" if reason else "")
            if state == "held":
                activity.stuck.append(what)
            elif due or self.retries:
                activity.moving.append(what)

    async def _ends(self, consumer: Consumer) -> dict[TopicPartition, int]:
        partitions = []
        for topic in sorted(self.topic_prefix + topic for topic in consumer.topics):
            while not (numbers := self.kafka.partitions_for_topic(topic)):
                await self.kafka._client.force_metadata_update()
            partitions += [TopicPartition(topic, number) for number in sorted(numbers)]
        return dict(await self.kafka.end_offsets(partitions))
