"""Reads a bounded sample of a partition's records."""

from contextlib import suppress

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from counterfoil.consumers.workers.fetch import fetch_from_leader

_MAX_FETCH_COUNT = 3


async def sample_records(reader: AIOKafkaConsumer, partition: TopicPartition, offsets: range) -> list[ConsumerRecord]:
    """Return the records at `offsets`, or as many of the first ones as `_MAX_FETCH_COUNT` fetches return."""
    records: list[ConsumerRecord] = []
    offset = offsets.start
    # Retention may delete the records while they are read.
    with suppress(OffsetOutOfRangeError):
        for _ in range(_MAX_FETCH_COUNT):
            if offset < offsets.stop:
                fetched, offset = await fetch_from_leader(reader, partition, offset)
                records += (record for record in fetched if record.offset < offsets.stop)
    return records
