"""Hands a record to the `Processor` as a Kafka reader would, and reads back what became of it."""

from dataclasses import dataclass
from typing import Literal

from aiokafka import TopicPartition

from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.pipeline.sources import LiveSource
from counterfoil.consumers.store import consumers, positions
from counterfoil.consumers.store.positions import Cursor, Position
from counterfoil.contracts.envelope import Headers
from counterfoil.runtime import transaction
from counterfoil.testing import journal
from counterfoil.testing.journal import Written

Kind = Literal["applied", "refused", "duplicate", "conflict", "failed", "waiting", "skipped", "expired"]

# No topic has this partition, so a pipeline's positions in the same database stay as they are.
NOT_FROM_KAFKA = -1

_KINDS: dict[str, Kind] = {
    "applied": "applied",
    "refused": "refused",
    "duplicate": "duplicate",
    "conflicting": "conflict",
    "parked": "failed",
    "skipped": "skipped",
    "expired": "expired",
}
_PARKED = f"""
SELECT state, cause, detail FROM counterfoil.parked WHERE partition = {NOT_FROM_KAFKA} AND kafka_offset = $1
"""
_REFUSAL = f"""
SELECT refusal_code, refusal_reason FROM counterfoil.inbox WHERE partition = {NOT_FROM_KAFKA} AND kafka_offset = $1
"""


@dataclass(slots=True)
class HandedRecord:
    topic: str
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    partition: int = NOT_FROM_KAFKA


@dataclass(kw_only=True)
class Outcome(Written):
    """What became of one delivery, and what it wrote."""

    kind: Kind
    cause: str | None = None
    """Of a failure: the exception's class, `timeout` or `unreadable`."""
    detail: str | None = None
    """Of a failure: the exception's text and traceback."""
    will_retry: bool = False
    refusal_code: str | None = None
    """Of a refusal, whether or not a notice was published."""
    refusal_reason: str | None = None


class _DeliverySource(LiveSource):
    """Concurrent deliveries commit in any order, so an offset below the position can still be new."""

    def get_handled_offset(self, position: Position) -> int:
        return 0


async def hand_over(processor: Processor, record: HandedRecord, writer: str) -> Outcome:
    """`writer` is the journal's name for the processor's connections, and for no others."""
    consumer, partition = processor.consumer, TopicPartition(record.topic, record.partition)
    async with transaction(processor.engine) as driver:
        await consumers.register_consumer(driver, consumer.name, consumer.start)
        await consumers.add_listener_types(driver, consumer.name, {type for _, type in consumer.routes})
        await positions.create_positions(driver, consumer.name, {partition: 0})
        seek_generation = (await positions.read_positions(driver, consumer.name, [partition]))[
            partition
        ].seek_generation
    source = _DeliverySource(
        records=[record],
        cursors={partition: Cursor(0, seek_generation)},
        ends={partition: record.offset + 1},
    )
    while not source.done:
        await processor.process_window(source)

    (kind,) = (kind for counted, kind in _KINDS.items() if getattr(source.counts, counted))
    routes = consumer.routes.values()
    known = [contract for route in routes for contract in (route.contract, *route.listener.emits)]
    async with transaction(processor.engine) as driver:
        outcome = Outcome(kind=kind, _entries=await journal.by_writer(driver, writer), _preferred=known)
        for state, cause, detail in await driver.fetch(_PARKED, record.offset):
            outcome.kind = "waiting" if state == "waiting" else "failed"
            outcome.cause, outcome.detail, outcome.will_retry = cause, detail, state == "retrying"
        if kind == "refused":
            ((outcome.refusal_code, outcome.refusal_reason),) = await driver.fetch(_REFUSAL, record.offset)
    return outcome
