"""The relay's transactional Kafka producer, and the shutdown of either of its producers."""

import asyncio
import logging
import time
from collections.abc import Sequence

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.producer.transaction_manager import TransactionState

from counterfoil.contracts import CounterfoilError
from counterfoil.outbox.packing import Destination
from counterfoil.runtime import Settings, describe
from counterfoil.runtime.backoff import backoff_s
from counterfoil.runtime.kafka import connection_options
from counterfoil.runtime.kafka_producer import create_producer
from counterfoil.runtime.supervisor import abandon, best_effort
from counterfoil.runtime.watermarks import fetch_high_watermarks

log = logging.getLogger("counterfoil.relay")

# Also how long the open transaction of a relay that crashed can delay consumers, if no other relay aborts it.
TRANSACTION_TIMEOUT_S = 10
# After consecutive failures, such as on a cluster that allows no transactions, the retry delay rises to the maximum.
FIRST_RETRY_S = 1
LONGEST_RETRY_S = 300

_ABORTABLE_STATES = TransactionState.IN_TRANSACTION, TransactionState.ABORTABLE_ERROR


class InterleavedWriteError(CounterfoilError):
    """Another producer's records came between the batches of a transaction.

    If they are another relay's, two partitions can have the outboxes in opposite order, which no merge can resolve.
    """


async def discard_producer(producer: AIOKafkaProducer) -> None:
    """Stop `producer` without waiting for the requests that it has in flight."""
    # stop() would wait for retries that never end, and there is no public way to cancel them.
    if (sending := producer._sender.sender_task) is not None:
        # Cancelled once, it waits for its requests in flight; twice, it drops them.
        sending.cancel()
        await asyncio.wait([sending], timeout=0.5)
        await abandon(sending)
    producer._message_accumulator.fail_all(errors.ProducerClosed())
    await best_effort("stop the Kafka producer", producer.stop(), 2)


class TransactionalProducer:
    """Sends batches to several partitions so that a crash or a rejection leaves consumers all of them or none.

    It only saves round trips: after a failure, the caller sends the same records without a transaction.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._producer: AIOKafkaProducer | None = None
        self._failure_count = 0
        self._retry_at = 0.0
        self._marker_ends: dict[TopicPartition, int] = {}

    @property
    def is_available(self) -> bool:
        return time.monotonic() >= self._retry_at

    async def send_batches(self, outbox_id: str, batches: Sequence[tuple[Destination, BatchBuilder]]) -> bool:
        """Return whether the transaction is known to have committed."""
        transactional_id = f"{self._settings.group_prefix}relay.{outbox_id}"
        try:
            async with asyncio.timeout(TRANSACTION_TIMEOUT_S):
                await self._run_transaction(await self._start_producer(transactional_id), batches)
        except (errors.KafkaError, TimeoutError, InterleavedWriteError) as error:
            log.warning(
                "Kafka transaction %s failed, so keys that alternate between topics are sent more slowly: %s",
                transactional_id,
                describe(error),
            )
            if self._producer is not None and self._producer._txn_manager.state in _ABORTABLE_STATES:
                await best_effort("abort a Kafka transaction", self._producer.abort_transaction(), 2)
            await self.close()
            self._failure_count += 1
            self._retry_at = time.monotonic() + backoff_s(self._failure_count, FIRST_RETRY_S, LONGEST_RETRY_S)
            return False
        self._failure_count = 0
        return True

    async def _start_producer(self, transactional_id: str) -> AIOKafkaProducer:
        if self._producer is None:
            self._producer = create_producer(
                self._settings,
                **connection_options(self._settings),
                transactional_id=transactional_id,
                transaction_timeout_ms=int(TRANSACTION_TIMEOUT_S * 1000),
                retry_backoff_ms=10,
            )
            await self._producer.start()
        return self._producer

    async def _run_transaction(
        self, producer: AIOKafkaProducer, batches: Sequence[tuple[Destination, BatchBuilder]]
    ) -> None:
        partitions = {TopicPartition(*destination) for destination, _ in batches}
        if any(index not in (producer.client.cluster.partitions_for_topic(topic) or ()) for topic, index in partitions):
            await producer.client.force_metadata_update()
        watermarks = await fetch_high_watermarks(producer.client, partitions)
        if len(watermarks) < len(partitions):
            raise errors.LeaderNotAvailableError
        await producer.begin_transaction()
        acks = []
        for (topic, index), batch in batches:
            ack = await producer.send_batch(batch, topic, partition=index)
            # Keeps asyncio from logging the failure of a batch that is no longer awaited.
            ack.add_done_callback(lambda future: future.cancelled() or future.exception())
            acks.append(ack)
        # The commit marker of the previous transaction can be appended after the watermark was read.
        next_offsets = {
            partition: max(offset, self._marker_ends.get(partition, 0)) for partition, offset in watermarks.items()
        }
        # Every send is awaited because commit_transaction() succeeds even if one has failed.
        for (destination, batch), ack in zip(batches, acks, strict=True):
            partition = TopicPartition(*destination)
            if (await ack).offset != next_offsets[partition]:
                raise InterleavedWriteError(f"another producer wrote to {partition.topic}[{partition.partition}]")
            next_offsets[partition] += batch.record_count()
        await producer.commit_transaction()
        self._marker_ends.update((partition, offset + 1) for partition, offset in next_offsets.items())

    async def close(self) -> None:
        producer, self._producer = self._producer, None
        self._marker_ends.clear()
        if producer is not None:
            await discard_producer(producer)
