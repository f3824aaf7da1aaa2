"""Appends to and reads the Kafka partition that holds the send log."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRecord, TopicPartition

from counterfoil.runtime import Settings, ensure_topics
from counterfoil.runtime.kafka import READING, REQUEST_DEADLINE_S, connecting, connection_options
from counterfoil.runtime.supervisor import best_effort

SEND_LOG_TOPIC = "counterfoil.effect-sends"

_MAX_PAGE_RECORDS = 500
_POLL_TIMEOUT_MS = 500
# Offset requests share a connection with fetches, so they would wait behind a long poll.
_READER_OPTIONS = READING | {"fetch_max_wait_ms": 1, "enable_auto_commit": False}


class _Clients(NamedTuple):
    producer: AIOKafkaProducer
    reader: AIOKafkaConsumer


class SendLogTopic:
    """Partition 0 of `SEND_LOG_TOPIC`. The clients connect on first use, and are replaced after any error."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._partition = TopicPartition(settings.topic_prefix + SEND_LOG_TOPIC, 0)
        self._lock = asyncio.Lock()
        self._stack = AsyncExitStack()
        self._clients: _Clients | None = None

    async def append_record(self, key: bytes, value: bytes) -> int:
        """Return the record's offset once every in-sync replica has it."""
        async with self._use_clients() as clients:
            topic, partition = self._partition
            return int((await clients.producer.send_and_wait(topic, value, key, partition)).offset)

    async def fetch_start_offset(self) -> int:
        async with self._use_clients() as clients:
            return int((await clients.reader.beginning_offsets([self._partition]))[self._partition])

    async def fetch_end_offset(self) -> int:
        async with self._use_clients() as clients:
            return int((await clients.reader.end_offsets([self._partition]))[self._partition])

    async def fetch_page(self, offset: int) -> tuple[list[ConsumerRecord], int]:
        """Return some records from `offset` on, and the offset after them.

        Raises `OffsetOutOfRangeError` if Kafka no longer retains `offset`.
        """
        async with self._use_clients() as clients:
            reader = clients.reader
            reader.seek(self._partition, offset)
            reader.resume(self._partition)
            pages = await reader.getmany(timeout_ms=_POLL_TIMEOUT_MS, max_records=_MAX_PAGE_RECORDS)
            reader.pause(self._partition)
            return pages.get(self._partition, []), await reader.position(self._partition)

    async def close(self) -> None:
        self._clients = None
        await self._stack.aclose()

    @asynccontextmanager
    async def _use_clients(self) -> AsyncIterator[_Clients]:
        async with self._lock:
            # Put back only after success: a failed or cancelled request leaves a client in an unknown state.
            clients, self._clients = self._clients or await self._connect(), None
            async with asyncio.timeout(REQUEST_DEADLINE_S):
                yield clients
            self._clients = clients

    async def _connect(self) -> _Clients:
        await self._stack.aclose()
        # A metadata request could auto-create the topic, with the broker's retention and replication.
        await ensure_topics(self._settings, [SEND_LOG_TOPIC])
        options = connection_options(self._settings)
        producer = AIOKafkaProducer(**options, acks="all")
        self._stack.push_async_callback(lambda: best_effort("close the send log's producer", producer.stop()))
        reader = AIOKafkaConsumer(**options, **_READER_OPTIONS)
        self._stack.push_async_callback(lambda: best_effort("close the send log's reader", reader.stop()))
        async with connecting(self._settings):
            await producer.start()
            await producer.partitions_for(self._partition.topic)
            await reader.start()
            reader.assign([self._partition])
            reader.pause(self._partition)
            # Without a position, the reader would report a missing offset on its first fetch.
            reader.seek(self._partition, 0)
        return _Clients(producer, reader)
