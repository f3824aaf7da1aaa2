"""Sends records to Kafka in per-partition batches, and says exactly which did not get there."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import repeat

from aiokafka import AIOKafkaProducer, TopicPartition, errors
from aiokafka.cluster import ClusterMetadata

from counterfoil.outbox.packing import (
    NO_PARTITION,
    Destination,
    Header,
    Record,
    batch_from,
    by_destination,
    split_into_stages,
)
from counterfoil.outbox.producers import TransactionalProducer, discard_producer
from counterfoil.outbox.sequencer import Sequencer
from counterfoil.runtime import Settings, describe
from counterfoil.runtime.kafka import REQUEST_DEADLINE_S, connecting, connection_options
from counterfoil.runtime.kafka_producer import create_producer, get_max_batch_bytes
from counterfoil.runtime.supervisor import abandon

BATCH_BYTES = 1_000_000
# Each stage costs a round trip. Above this many, one Kafka transaction is faster.
MAX_SEQUENTIAL_STAGES = 16
# Stages that have not started by then are parked, so that a step ends before the supervisor's timeout.
STAGES_TIMEOUT_S = 10
ACK_DEADLINE_S = 5
SUSPECT_ACK_DEADLINE_S = 0.25
STUCK_AFTER_S = 30
# Each refusal costs a new producer, so a page full of them is sifted a part at a time.
SIFTING_S = 1
# aiokafka wraps a partition's sequence number wrongly at 2**31.
_RECORDS_PER_PRODUCER = 2**30

_RECORD_FAULTS = (
    errors.MessageSizeTooLargeError,
    errors.RecordListTooLargeError,
    errors.InvalidTimestampError,
    errors.CorruptRecordException,
    # aiokafka has no name for INVALID_RECORD, the answer to a keyless record on a compacted topic.
    errors.UnknownError,
)

Queues = dict[Destination, list[Record]]
type _KeyScope = tuple[bytes | None, str | None]
"""A key, and the only topic in which it is blocked, or None if it is blocked in all."""


@dataclass(frozen=True, slots=True)
class Rejection:
    cause: str
    detail: str
    own_fault: bool = False
    """Kafka objects to this very record, not to its destination."""


MISSING_TOPIC = "missing_topic"
BEHIND = Rejection("behind", "an earlier message of this key did not go through")
_DEFERRED = Rejection("deferred", "its key changes topic so often that it has yet to be tried")
_UNSIFTED = Rejection("among_refused", "Kafka refused so many records around it that it has yet to be tried")


@dataclass
class _Round:
    """What one pass over the partitions left undone."""

    rejected: dict[int, Rejection]
    order_headers: dict[str, Header]
    again: Queues = field(default_factory=dict)
    producer_broken: bool = False


class Sender:
    def __init__(self, settings: Settings, sequencer: Sequencer) -> None:
        self._settings = settings
        self._sequencer = sequencer
        self._transactions = TransactionalProducer(settings)
        self._producer: AIOKafkaProducer | None = None
        self._records_sent = 0
        self._batch_bytes: dict[str, int] = {}
        self._looked_up_at = -float("inf")
        # A batch that missed its deadline stays in flight, and its end tells us that the partition is back.
        self._stalled: dict[Destination, tuple[asyncio.Future[object], float]] = {}
        # Those that stalled under an earlier producer, and must not hold the others up a second time.
        self._suspects: set[Destination] = set()

    async def start(self) -> AIOKafkaProducer:
        if self._producer is None:
            self._producer = create_producer(
                self._settings,
                **connection_options(self._settings),
                acks="all",
                enable_idempotence=True,
                retry_backoff_ms=25,
            )
            async with connecting(self._settings):
                await self._producer.start()
        return self._producer

    async def close(self) -> None:
        await self._close_producer()
        await self._transactions.close()

    async def _close_producer(self) -> None:
        """Drop the producer with whatever it has in flight. A later send builds another."""
        producer, self._producer = self._producer, None
        self._records_sent, self._looked_up_at = 0, -float("inf")
        self._stalled.clear()
        if producer is not None:
            await discard_producer(producer)

    def forget_limits(self) -> None:
        """Try full batches again, since a topic's size limit may have been raised."""
        self._batch_bytes.clear()

    async def send(self, records: Sequence[Record]) -> dict[int, Rejection]:
        """Send each key's records in order, across topics. Return, by id, the records that Kafka may not have.

        Once a record is rejected, so is every later one of its key, except that a missing topic holds back
        only its own records. Raises if the whole cluster is unavailable.
        """
        await self._review_producer()
        rejected: dict[int, Rejection] = {}
        stages = split_into_stages(records)
        if len(stages) > MAX_SEQUENTIAL_STAGES:
            await self._route(records, rejected)
            stages = split_into_stages(_reject_followers(records, rejected, set()))
        if len(stages) <= MAX_SEQUENTIAL_STAGES or not await self._send_atomically(stages):
            await self._send_sequentially(stages, rejected)
        self._records_sent += len(records)
        if rejected and self._stalled:
            await self._look_up()
        return rejected

    async def _send_atomically(self, stages: Sequence[Sequence[Record]]) -> bool:
        """Send all stages at once in a Kafka transaction. Return whether it is known to have committed."""
        if not self._transactions.is_available:
            return False
        records = [record for stage in stages for record in stage]
        queues = await self._route(records, {})
        if sum(map(len, queues.values())) < len(records):
            return False
        routings = await self._sequencer.get_routings((await self.start()).client.cluster, queues)
        prefix = self._settings.topic_prefix
        order_headers: dict[int, Header] = {}
        for stage in stages:
            headers = self._sequencer.build_next_headers(routings, {prefix + record[1] for record in stage})
            order_headers.update((record[0], headers[prefix + record[1]]) for record in stage)
        batches = []
        for destination, queue in queues.items():
            max_bytes = self._batch_bytes.get(destination[0], BATCH_BYTES)
            while queue:
                queue_headers = (order_headers[record[0]] for record in queue)
                batch = batch_from(queue, queue_headers, max_bytes, is_transactional=True)
                if batch.size() > get_max_batch_bytes(self._settings):
                    return False
                batches.append((destination, batch))
                queue = queue[batch.record_count() :]
        return await self._transactions.send_batches(self._sequencer.outbox_id, batches)

    async def _send_sequentially(self, stages: Sequence[Sequence[Record]], rejected: dict[int, Rejection]) -> None:
        """Send each stage once Kafka has answered for the previous one."""
        deadline = time.monotonic() + STAGES_TIMEOUT_S
        blocked_scopes: set[_KeyScope] = set()
        for index, stage in enumerate(stages):
            records = _reject_followers(stage, rejected, blocked_scopes) if rejected else stage
            if index and time.monotonic() > deadline:
                _reject(records, _DEFERRED, rejected)
            elif records:
                await self._send_stage(records, rejected)
            if rejected:
                blocked_scopes.update(
                    _get_blocked_scope(record, rejected[record[0]]) for record in records if record[0] in rejected
                )

    async def _send_stage(self, records: Sequence[Record], rejected: dict[int, Rejection]) -> None:
        queues = await self._route(records, rejected)
        routings = await self._sequencer.get_routings((await self.start()).client.cluster, queues)
        order_headers = self._sequencer.build_next_headers(routings, routings)
        give_up_at = time.monotonic() + SIFTING_S
        while queues:
            producer, this_round = await self.start(), _Round(rejected, order_headers)
            sends = [asyncio.create_task(self._send_queue(producer, each, queues[each], this_round)) for each in queues]
            try:
                await asyncio.gather(*sends)
            except BaseException:
                await abandon(*sends)
                raise
            if this_round.producer_broken:
                # After a refused batch, an idempotent producer's sequence has a gap for good.
                await self._close_producer()
            queues = this_round.again
            while queues and time.monotonic() > give_up_at:
                _reject(queues.popitem()[1], _UNSIFTED, rejected)

    async def _review_producer(self) -> None:
        replace = self._records_sent > _RECORDS_PER_PRODUCER
        for destination, (ack, since) in list(self._stalled.items()):
            if ack.done() and not ack.cancelled() and ack.exception() is None:
                del self._stalled[destination]
                self._suspects.discard(destination)
            elif ack.done() or asyncio.get_running_loop().time() - since > STUCK_AFTER_S:
                replace = True
        if replace:
            await self.close()

    async def fetch_metadata(self) -> ClusterMetadata:
        """Refresh the metadata of all topics, or raise: then it is an outage, and nothing should be parked."""
        client = (await self.start()).client
        async with asyncio.timeout(REQUEST_DEADLINE_S):
            # No names means all topics. Naming one could auto-create it.
            if not await client.set_topics([]):
                raise errors.KafkaConnectionError("no broker answered")
        return client.cluster

    async def _look_up(self) -> None:
        clock = asyncio.get_running_loop().time
        if clock() - self._looked_up_at > 0.5:
            await self.fetch_metadata()
            self._looked_up_at = clock()

    async def _route(self, records: Sequence[Record], rejected: dict[int, Rejection]) -> Queues:
        cluster = (await self.start()).client.cluster
        queues = by_destination(records, cluster, self._settings.topic_prefix)
        if any(partition == NO_PARTITION for _, partition in queues):
            await self._look_up()
            queues = by_destination(records, cluster, self._settings.topic_prefix)
        for each in list(queues):
            if each[1] == NO_PARTITION:
                missing = Rejection(MISSING_TOPIC, f"topic {each[0]:.300} does not exist, or we may not see it")
                _reject(queues.pop(each), missing, rejected)
            elif each in self._stalled or cluster.leader_for_partition(TopicPartition(*each)) in (None, -1):
                _reject(queues.pop(each), _away(each), rejected)
        return queues

    async def _send_queue(
        self, producer: AIOKafkaProducer, destination: Destination, queue: list[Record], this_round: _Round
    ) -> None:
        topic, partition = destination
        order_headers = repeat(this_round.order_headers[topic])
        while queue:
            batch = batch_from(queue, order_headers, self._batch_bytes.get(topic, BATCH_BYTES))
            count, size = batch.record_count(), batch.size()
            if size > get_max_batch_bytes(self._settings):
                self._refused(destination, queue, count, size, errors.MessageSizeTooLargeError(), this_round)
                return
            async with asyncio.timeout(REQUEST_DEADLINE_S):
                ack = await producer.send_batch(batch, topic, partition=partition)
            # Keeps asyncio from logging the failure of a batch that we have stopped waiting for.
            ack.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            wait_s = SUSPECT_ACK_DEADLINE_S if destination in self._suspects else ACK_DEADLINE_S
            if not (await asyncio.wait([ack], timeout=wait_s))[0]:
                self._suspects.add(destination)
                self._stalled[destination] = ack, asyncio.get_running_loop().time()
                _reject(queue, _away(destination), this_round.rejected)
                return
            if (error := ack.exception()) is None:
                self._suspects.discard(destination)
                queue = queue[count:]
                continue
            if not isinstance(error, errors.BrokerResponseError):
                raise error
            this_round.producer_broken = True
            self._refused(destination, queue, count, size, error, this_round)
            return

    def _refused(
        self,
        destination: Destination,
        queue: list[Record],
        count: int,
        size: int,
        error: Exception,
        this_round: _Round,
    ) -> None:
        if not isinstance(error, _RECORD_FAULTS):
            _reject(queue, Rejection(type(error).__name__, describe(error)), this_round.rejected)
        elif count > 1:
            # A batch is refused whole, so halve it until one record stands alone.
            self._batch_bytes[destination[0]] = size // 2
            this_round.again[destination] = queue
        else:
            (culprit, _, key, *_), *rest = queue
            detail = f"topic {destination[0]} refused this record of {size:,} bytes: {describe(error)}"
            this_round.rejected[culprit] = Rejection(type(error).__name__, detail, own_fault=True)
            if key is not None:
                this_round.rejected.update((record[0], BEHIND) for record in rest if record[2] == key)
            if others := [record for record in rest if record[0] not in this_round.rejected]:
                this_round.again[destination] = others


def _reject(queue: Sequence[Record], rejection: Rejection, rejected: dict[int, Rejection]) -> None:
    rejected.update((record[0], rejection) for record in queue)


def _get_blocked_scope(record: Record, rejection: Rejection) -> _KeyScope:
    return record[2], record[1] if rejection.cause == MISSING_TOPIC else None


def _reject_followers(
    records: Sequence[Record], rejected: dict[int, Rejection], blocked_scopes: set[_KeyScope]
) -> list[Record]:
    """Reject the records in `blocked_scopes`, adding the scope of each rejected record to it. Return the others."""
    sendable = []
    for record in records:
        id, topic, key = record[0], record[1], record[2]
        if key is not None and ((key, None) in blocked_scopes or (key, topic) in blocked_scopes):
            rejected[id] = BEHIND
        elif id in rejected:
            blocked_scopes.add(_get_blocked_scope(record, rejected[id]))
        else:
            sendable.append(record)
    return sendable


def _away(destination: Destination) -> Rejection:
    topic, partition = destination
    return Rejection("partition_unavailable", f"{topic}[{partition}] has no leader, or too few replicas in sync")
