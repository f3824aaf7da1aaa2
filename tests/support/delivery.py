"""Runs several records through one `Processor` as one poll, with no Kafka."""

from contextlib import asynccontextmanager

from aiokafka import TopicPartition

from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.pipeline.sources import LiveSource
from counterfoil.consumers.store import consumers, positions
from counterfoil.consumers.workers.retry import RetryWorker
from counterfoil.runtime import Settings, open_engine, transaction
from counterfoil.testing.delivery import NOT_FROM_KAFKA, HandedRecord

PARTITION = TopicPartition("orders", NOT_FROM_KAFKA)


@asynccontextmanager
async def open_processor(database, consumer):
    settings = Settings(database_url=database.url, kafka_bootstrap="unused")
    async with open_engine(settings) as engine:
        yield Processor(consumer, engine, settings, uses_kafka=False)


def build_live_source(events, cursor, timestamp_ms=0):
    records = [
        HandedRecord("orders", offset, timestamp_ms, event["key"], event["value"], event["headers"])
        for offset, event in enumerate(events, cursor.offset)
    ]
    return LiveSource(records=records, cursors={PARTITION: cursor}, ends={PARTITION: cursor.offset + len(events)})


async def process_events(database, consumer, *events, first_offset=None, timestamp_ms=0):
    """Return the outcome counts. The records follow the position, unless `first_offset` is given."""
    async with open_processor(database, consumer) as processor:
        async with transaction(processor.engine) as connection:
            await consumers.register_consumer(connection, consumer.name, None)
            await positions.create_positions(connection, consumer.name, {PARTITION: 0})
            position = (await positions.read_positions(connection, consumer.name))[PARTITION]
        start = position.next_offset if first_offset is None else first_offset
        source = build_live_source(events, positions.Cursor(start, position.seek_generation), timestamp_ms)
        while not source.done:
            await processor.process_window(source)
        return source.counts


async def retry_parked(database, consumer):
    """Run the consumer's retry worker until nothing is due."""
    async with open_processor(database, consumer) as processor:
        worker = RetryWorker(processor)
        while await worker.step():
            pass
