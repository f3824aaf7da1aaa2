"""Empties a projection and fills it again from its topics."""

from collections.abc import AsyncIterator

from aiokafka import AIOKafkaConsumer, TopicPartition
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from counterfoil.consumers.admin.points import AdminError, check_topic_ids, held_offsets, label
from counterfoil.consumers.admin.replaying import Progress, known_positions, read_through, select_subscribed_positions
from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.pipeline.types import TOO_OLD
from counterfoil.consumers.store import positions
from counterfoil.runtime import Driver, Settings, open_reader
from counterfoil.runtime.database import PLAN_AS_USUAL, open_session_transaction

# Refusals and dismissals stay, because they are final. Dismissing a late resend refused nothing, though.
_FORGET = f"""
WITH inbox AS (
    DELETE FROM counterfoil.inbox WHERE consumer = (SELECT id_scope FROM counterfoil.consumers WHERE name = $1)
    AND (outcome <> 'refused' OR id IN (
        SELECT inbox_id FROM counterfoil.parked WHERE owner = $1 AND cause = '{TOO_OLD}'
    ))
), parked AS (
    DELETE FROM counterfoil.parked WHERE owner = $1 AND state <> 'dismissed'
)
UPDATE counterfoil.consumers SET pruned_until = NULL WHERE name = $1
"""


async def rebuild(consumer: Consumer, engine: AsyncEngine, settings: Settings) -> AsyncIterator[Progress]:
    """The emptying is one transaction. If the filling is interrupted, the live consumer finishes it."""
    if not consumer.projection:
        raise AdminError(f"{consumer.name} is not a projection: rebuilding it would repeat its effects")
    if consumer.reset_function is None:
        raise AdminError(f"{consumer.name} needs a function marked @{consumer.name}.reset that empties its tables")
    processor = Processor(consumer, engine, settings)
    has_several_topics = len(consumer.topics) > 1
    async with open_reader(settings) as reader:
        async with open_session_transaction(engine, timeout_s=300) as (connection, driver):
            # The reset function's statements may scan whole tables, and take as long as that needs.
            await driver.execute(f"{PLAN_AS_USUAL}; SET LOCAL statement_timeout TO DEFAULT")
            if has_several_topics:
                await _create_missing_positions(driver, consumer, reader, settings.topic_prefix)
            locked = await known_positions(driver, consumer.name, lock=True)
            before = select_subscribed_positions(locked, consumer, settings.topic_prefix)
            held = await held_offsets(reader, list(before))
            await check_topic_ids(reader, before)
            for partition, row in before.items():
                if row.first_offset < held[partition].start or row.next_offset > held[partition].stop:
                    raise AdminError(
                        f"Kafka no longer has all of {label(partition)} from offset {row.first_offset} to"
                        f" {row.next_offset}, so the projection would come out short. Nothing was changed"
                    )
            async with AsyncSession(connection, join_transaction_mode="rollback_only") as session:
                await consumer.reset_function(session)
                await session.commit()
            if not driver.is_in_transaction():
                raise AdminError("a reset function cannot end its transaction")
            await driver.execute(_FORGET, consumer.name)
            # A topic that is no longer read is rewound too, because its rows have been deleted with the others.
            for partition, row in locked.items():
                await positions.seek_partition(driver, consumer.name, partition, row.first_offset, clear_marks=True)
            rows = await positions.read_positions(driver, consumer.name)
            await connection.commit()
        ranges = {partition: range(row.first_offset, row.next_offset) for partition, row in before.items()}
        # A topic that the consumer has not finished reading can hold predecessors of the records in `ranges`.
        async for progress in read_through(processor, reader, ranges, rows, may_overrun=has_several_topics):
            yield progress


async def _create_missing_positions(
    connection: Driver, consumer: Consumer, reader: AIOKafkaConsumer, topic_prefix: str
) -> None:
    """Add position rows for topics and partitions that were added after the consumer last ran."""
    rows = await known_positions(connection, consumer.name)
    topics = [topic_prefix + topic for topic in consumer.topics]
    partitions = {
        TopicPartition(topic, index) for topic in topics for index in reader.partitions_for_topic(topic) or ()
    }
    missing = sorted(partitions - rows.keys())
    if missing and consumer.start is not None:
        raise AdminError(
            f"{consumer.name} has no start offset in {label(missing[0])} yet: run it once, then rebuild it."
            " Nothing was changed"
        )
    await positions.create_positions(connection, consumer.name, dict.fromkeys(missing, 0))
