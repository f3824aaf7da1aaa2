"""Moves a consumer's position, which also resumes a stopped partition."""

from dataclasses import dataclass
from typing import Literal
from uuid import UUID

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.points import AdminError, Point, held_offsets, label, locate
from counterfoil.consumers.admin.replaying import known_positions
from counterfoil.consumers.store import positions
from counterfoil.consumers.store.positions import Position, StopCode
from counterfoil.runtime import Settings, open_reader, transaction
from counterfoil.runtime.kafka_topic_ids import fetch_topic_ids


@dataclass(frozen=True, slots=True)
class Move:
    topic: str
    partition: int
    from_offset: int
    to_offset: int


async def seek(
    consumer: str, engine: AsyncEngine, settings: Settings, to: Point | Literal["position"], *, skip: bool = False
) -> list[Move]:
    """Move the partitions that `to` names; else the stopped ones; else all. A running consumer follows.

    `position` is the database's next offset, and declares that Kafka's log is the one which was read before.
    Passing over messages that Kafka still has needs `skip`.
    """
    async with open_reader(settings) as reader, transaction(engine, idle_limit_s=60) as driver:
        rows = await known_positions(driver, consumer, lock=True)
        if not isinstance(to, dict):
            rows = {partition: row for partition, row in rows.items() if row.stopped} or rows
        held = await held_offsets(reader, list(rows))
        topic_ids = await fetch_topic_ids(reader, {partition.topic for partition in rows})
        if to == "position":
            targets = {partition: row.next_offset for partition, row in rows.items()}
        else:
            targets = await locate(reader, to, held, settings.topic_prefix)
        moves = []
        for partition, target in sorted(targets.items()):
            row, offsets, topic_id = rows[partition], held[partition], topic_ids.get(partition.topic)
            if not offsets.start <= target <= offsets.stop:
                raise AdminError(f"{label(partition)} runs from offset {offsets.start} to {offsets.stop}, not {target}")
            is_new_log = to != "position" and _may_be_new_log(row, topic_id)
            read_until = 0 if is_new_log or row.is_other_topic(topic_id) else row.next_offset
            if (unread := target - max(read_until, offsets.start)) > 0 and not skip:
                raise AdminError(f"that passes over {unread} unread offsets of {label(partition)}; --skip allows it")
            await positions.seek_partition(driver, consumer, partition, target, clear_marks=is_new_log)
            if row.stop_code == StopCode.LOG_TRUNCATED or row.furthest_offset > offsets.stop:
                await positions.lower_marks(driver, consumer, partition, target)
            await positions.set_topic_ids(driver, consumer, [partition], topic_ids)
            moves.append(Move(partition.topic, partition.partition, row.next_offset, target))
        return moves


def _may_be_new_log(position: Position, topic_id: UUID | None) -> bool:
    """Whether the stored offsets can refer to other records than those that Kafka now has at them."""
    return position.is_other_topic(topic_id) or position.stop_code == StopCode.LOG_UNKNOWN
