"""Position rows: the lock that orders all work on a partition, and the tripwire for lost messages."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple
from uuid import UUID

from aiokafka import TopicPartition
from msgspec import Struct
from msgspec.structs import astuple

from counterfoil.runtime import Driver

_SELECT = """
SELECT topic, partition, first_offset, next_offset, high_offset, pruned_below, seek_generation, seek_pending, stopped,
       stop_code, topic_id
FROM counterfoil.positions WHERE consumer = $1 AND NOT retired
"""
_THESE = "AND (topic, partition) IN (SELECT * FROM unnest($2::text[], $3::int[]))"
# Always in one order, so that two lockers cannot deadlock.
_LOCKING = "ORDER BY topic, partition FOR NO KEY UPDATE"

_ADVANCE = """
UPDATE counterfoil.positions
SET next_offset = greatest(positions.next_offset, moved.next_offset),
    high_offset = greatest(positions.high_offset, moved.next_offset),
    duplicates = positions.duplicates + moved.duplicates, skipped = positions.skipped + moved.skipped
FROM unnest($2::text[], $3::int[], $4::bigint[], $5::int[], $6::int[])
     AS moved (topic, partition, next_offset, duplicates, skipped)
WHERE consumer = $1 AND positions.topic = moved.topic AND positions.partition = moved.partition
"""

_CREATE = """
INSERT INTO counterfoil.positions (consumer, topic, partition, topic_id, first_offset, next_offset)
SELECT $1, *, first_offset
FROM unnest($2::text[], $3::int[], $4::uuid[], $5::bigint[]) AS new (topic, partition, topic_id, first_offset)
ORDER BY 2, 3 ON CONFLICT DO NOTHING
"""
_LOCK_ALL = f"SELECT FROM counterfoil.positions WHERE consumer = $1 {_LOCKING}"
_REACTIVATE = f"UPDATE counterfoil.positions SET retired = false WHERE consumer = $1 AND retired {_THESE}"

_ONE = "WHERE consumer = $1 AND topic = $2 AND partition = $3"
_STOP = f"UPDATE counterfoil.positions SET stop_code = $5, stopped = $6 {_ONE} AND seek_generation = $4"
_SET_TOPIC_ID = f"UPDATE counterfoil.positions SET topic_id = $4 {_ONE}"
_LOWER_MARKS = f"""
UPDATE counterfoil.positions SET high_offset = least(high_offset, $4), pruned_below = least(pruned_below, $4) {_ONE}
"""
_SEEK_DONE = f"UPDATE counterfoil.positions SET seek_pending = false {_ONE} AND seek_generation = $4"
_SEEK = f"""
UPDATE counterfoil.positions
SET next_offset = $4, first_offset = least(first_offset, $4),
    high_offset = CASE WHEN $5 THEN 0 ELSE high_offset END,
    pruned_below = CASE WHEN $5 THEN 0 ELSE pruned_below END,
    seek_generation = seek_generation + 1, seek_pending = true, stopped = NULL, stop_code = NULL {_ONE}
"""


class StopCode(StrEnum):
    """The values of `positions.stop_code`."""

    GROUP_AHEAD = auto()
    DATABASE_BEHIND = auto()
    RECORDS_EXPIRED = auto()
    LOG_TRUNCATED = auto()
    TOPIC_RECREATED = auto()
    LOG_UNKNOWN = auto()


class Stop(NamedTuple):
    code: StopCode
    reason: str


@dataclass(frozen=True, slots=True)
class Position:
    first_offset: int
    next_offset: int
    high_offset: int
    pruned_below: int
    seek_generation: int
    seek_pending: bool
    stopped: str | None
    stop_code: str | None = None
    topic_id: UUID | None = None

    @property
    def furthest_offset(self) -> int:
        return max(self.next_offset, self.high_offset)

    def is_other_topic(self, topic_id: UUID | None) -> bool:
        """Whether the row is known to refer to another topic than the one that has `topic_id`."""
        return self.topic_id is not None and topic_id is not None and self.topic_id != topic_id


@dataclass(slots=True)
class Cursor:
    """Where one reader is in a partition, and the `seek_generation` of the row when it got there."""

    offset: int
    seek_generation: int
    transaction_count: int = 0
    """Transactions committed since this reader took the partition, weighted by their size."""


class PositionUpdate(Struct, gc=False):
    topic: str
    partition: int
    next_offset: int
    duplicate_count: int = 0
    skipped_count: int = 0


class StalePositionError(Exception):
    """A reader must discard what it has fetched, because its cursor disagrees with the position row."""


class ConsumerPausedError(StalePositionError):
    """A reader must discard what it has fetched, because its consumer is paused."""


async def read_positions(
    driver: Driver, consumer: str, partitions: Collection[TopicPartition] | None = None, *, lock: bool = False
) -> dict[TopicPartition, Position]:
    """The rows of these partitions, or of all."""
    ending = _LOCKING if lock else "ORDER BY topic, partition"
    if partitions is None:
        rows = await driver.fetch(f"{_SELECT} {ending}", consumer)
    else:
        names = [each.topic for each in partitions], [each.partition for each in partitions]
        rows = await driver.fetch(f"{_SELECT} {_THESE} {ending}", consumer, *names)
    return {TopicPartition(topic, partition): Position(*rest) for topic, partition, *rest in rows}


def is_cursor_valid(cursor: Cursor, position: Position | None) -> bool:
    """Reading on from the cursor would skip nothing, and overrule no seek."""
    return (
        position is not None
        and cursor.seek_generation == position.seek_generation
        and cursor.offset <= position.next_offset
    )


async def advance_positions(driver: Driver, consumer: str, updates: Sequence[PositionUpdate]) -> None:
    """Raise each partition's `next_offset`, never lowering it, and add to its counters."""
    if updates:
        await driver.execute(_ADVANCE, consumer, *zip(*map(astuple, updates), strict=True))


async def touch_positions(driver: Driver, consumer: str, partitions: Collection[TopicPartition]) -> None:
    """Write to locked rows. Under REPEATABLE READ only that makes a waiting transaction start afresh."""
    await advance_positions(driver, consumer, [PositionUpdate(topic, number, 0) for topic, number in partitions])


async def lock_all_positions(connection: Driver, consumer: str) -> None:
    """Wait for the consumer's transactions in progress, and block new ones."""
    await connection.execute(_LOCK_ALL, consumer)


async def create_positions(
    connection: Driver,
    consumer: str,
    first_offsets: Mapping[TopicPartition, int],
    topic_ids: Mapping[str, UUID] = frozendict(),
) -> None:
    if first_offsets:
        rows = [(*partition, topic_ids.get(partition.topic), offset) for partition, offset in first_offsets.items()]
        await connection.execute(_CREATE, consumer, *zip(*rows, strict=True))


async def reactivate_positions(connection: Driver, consumer: str, partitions: Collection[TopicPartition]) -> None:
    """Undo `retire` for `partitions`. The consumer continues from the offsets that it had."""
    if partitions:
        await connection.execute(_REACTIVATE, consumer, *zip(*partitions, strict=True))


async def set_topic_ids(
    connection: Driver, consumer: str, partitions: Collection[TopicPartition], topic_ids: Mapping[str, UUID]
) -> None:
    """Record that the offsets of `partitions` refer to the topics with these ids."""
    for partition in sorted(partitions):
        if partition.topic in topic_ids:
            await connection.execute(_SET_TOPIC_ID, consumer, *partition, topic_ids[partition.topic])


async def stop_partition(
    connection: Driver, consumer: str, partition: TopicPartition, seek_generation: int, stop: Stop
) -> None:
    await connection.execute(_STOP, consumer, *partition, seek_generation, stop.code.value, stop.reason)


async def lower_marks(connection: Driver, consumer: str, partition: TopicPartition, offset: int) -> None:
    """Treat the records from `offset` on as unread. Kafka reuses the offsets that a truncated log has lost."""
    await connection.execute(_LOWER_MARKS, consumer, *partition, offset)


async def seek_partition(
    driver: Driver, consumer: str, partition: TopicPartition, offset: int, *, clear_marks: bool
) -> None:
    """Move a partition. With `clear_marks`, none of its offsets counts as handled or pruned any more."""
    await driver.execute(_SEEK, consumer, *partition, offset, clear_marks)


async def finish_seek(driver: Driver, consumer: str, partition: TopicPartition, seek_generation: int) -> None:
    await driver.execute(_SEEK_DONE, consumer, *partition, seek_generation)
