"""Fills, watches and reads a site's topics."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.producer.message_accumulator import BatchBuilder

from benchmarks.checks import Census, CheckFailed, Record
from benchmarks.lab import PATIENCE_S, Site
from benchmarks.workload import Workload, partition_of
from counterfoil.contracts import headers_of

# About what a busy relay writes to one partition at a time.
_LOADED_BATCH_BYTES = 200_000


@dataclass(frozen=True)
class Appends:
    """How many records the broker appended in each millisecond."""

    by_ms: Counter[int]

    @property
    def first_ms(self) -> int:
        return min(self.by_ms)

    @property
    def last_ms(self) -> int:
        return max(self.by_ms)

    def per_second_since(self, start_ms: float) -> float:
        return self.by_ms.total() * 1000 / (self.last_ms - start_ms)

    def per_second(self) -> float:
        """From the first append to the last. What came with the first was made before the clock started."""
        if self.first_ms == self.last_ms:
            raise CheckFailed("everything arrived at once, which is too little to time: raise --scale")
        return (self.by_ms.total() - self.by_ms[self.first_ms]) * 1000 / (self.last_ms - self.first_ms)


@asynccontextmanager
async def reader(site: Site, topic: str) -> AsyncIterator[AIOKafkaConsumer]:
    async with AIOKafkaConsumer(
        bootstrap_servers=site.settings.kafka_bootstrap, auto_offset_reset="earliest", fetch_max_wait_ms=100
    ) as consumer:
        consumer.assign(_partitions(site, topic))
        yield consumer


def _partitions(site: Site, topic: str) -> list[TopicPartition]:
    return [TopicPartition(site.topic(topic), index) for index in range(site.settings.partitions)]


async def fill(site: Site, workload: Workload) -> None:
    topic, partitions = site.topic(workload.topic), site.settings.partitions
    batches = [BatchBuilder(_LOADED_BATCH_BYTES, compression_type=0) for _ in range(partitions)]
    async with AIOKafkaProducer(bootstrap_servers=site.settings.kafka_bootstrap, enable_idempotence=True) as producer:

        async def flush(partition: int) -> None:
            if batches[partition].record_count():
                await (await producer.send_batch(batches[partition], topic, partition=partition))
                batches[partition] = BatchBuilder(_LOADED_BATCH_BYTES, compression_type=0)

        for key, data, attributes in workload:
            partition, headers = partition_of(key, partitions), headers_of(attributes)
            while batches[partition].append(timestamp=None, key=key, value=data, headers=headers) is None:
                await flush(partition)
        await asyncio.gather(*map(flush, range(partitions)))


@asynccontextmanager
async def counter(site: Site, topic: str) -> AsyncIterator[RecordCounter]:
    """Open it before the contender starts, so that connecting takes nothing from the timed work."""
    async with AIOKafkaConsumer(bootstrap_servers=site.settings.kafka_bootstrap) as client:
        opened = RecordCounter(site, client, topic)
        await opened.count()
        yield opened


class RecordCounter:
    """Follows a topic by its end offsets alone, fetching no record."""

    def __init__(self, site: Site, client: AIOKafkaConsumer, topic: str) -> None:
        self._site = site
        self._client = client
        self._topic = topic

    async def count(self) -> int:
        return sum((await self._client.end_offsets(_partitions(self._site, self._topic))).values())

    async def reach(self, expected: int) -> None:
        latest, moved_at = 0, time.monotonic()

        async def reached() -> bool:
            nonlocal latest, moved_at
            if (now := await self.count()) > latest:
                latest, moved_at = now, time.monotonic()
            if time.monotonic() - moved_at > PATIENCE_S / 2:
                raise CheckFailed(f"{self._topic} stopped at {latest:,} of {expected:,} messages")
            return latest >= expected

        await self._site.until(reached, f"{expected:,} messages in {self._topic}", patience_s=1800)


async def read_all(site: Site, topic: str, visit: Callable[[Record], object]) -> Appends:
    by_ms: Counter[int] = Counter()
    async with reader(site, topic) as consumer:
        ends = await consumer.end_offsets(_partitions(site, topic))
        while any([await consumer.position(partition) < end for partition, end in ends.items()]):
            for records in (await consumer.getmany(timeout_ms=200)).values():
                by_ms.update([record.timestamp for record in records])
                for record in records:
                    visit(record)
    return Appends(by_ms)


async def check_each_once(site: Site, topic: str, operation_header: str, count: int) -> Appends:
    census = Census(count)
    appends = await read_all(site, topic, lambda record: census.add(dict(record.headers).get(operation_header)))
    census.finish()
    return appends
