"""Reads a range of a consumer's topics through its inbox again, beside the live group."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from datetime import datetime
from time import monotonic

from aiokafka import AIOKafkaConsumer, TopicPartition
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.points import AdminError, Point, check_topic_ids, held_offsets, label, locate
from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.pipeline.processor import Processor, is_retryable_conflict
from counterfoil.consumers.pipeline.sources import ReplaySource
from counterfoil.consumers.pipeline.types import InboxEntry, OutcomeCounts
from counterfoil.consumers.store import positions
from counterfoil.consumers.store.positions import Cursor, Position, StalePositionError
from counterfoil.consumers.workers.merge import RecordGroup
from counterfoil.consumers.workers.ordered_reader import OrderedReader
from counterfoil.runtime import Driver, Settings, open_reader, transaction

SILENCE_LIMIT_S = 60


@dataclass(slots=True)
class Progress:
    total: int
    """Offsets to pass, which is about the number of messages."""
    passed: int = 0
    tally: OutcomeCounts = field(default_factory=OutcomeCounts)
    no_longer_in_kafka: list[str] = field(default_factory=list)


async def replay(
    consumer: Consumer,
    engine: AsyncEngine,
    settings: Settings,
    *,
    start: Point | None = None,
    stop: Point = "end",
    dry_run: bool = False,
    resend_receipts: bool = False,
) -> AsyncIterator[Progress]:
    """Yields first the plan, then after each transaction. Stopping at any point is safe.

    It starts where the consumer first did, unless told otherwise, and never passes the live position.
    A dry run calls no listener, so its `applied` counts what a listener would be given.
    """
    async with transaction(engine) as driver:
        rows = await known_positions(driver, consumer.name)
    rows = select_subscribed_positions(rows, consumer, settings.topic_prefix)
    async with open_reader(settings) as reader:
        held = await held_offsets(reader, list(rows))
        await check_topic_ids(reader, rows)
        if start is None:
            starts = {each: max(row.first_offset, held[each].start) for each, row in rows.items()}
        else:
            starts = await locate(reader, start, held, settings.topic_prefix)
        stops = await locate(reader, stop, held, settings.topic_prefix)
        gone = _gone(start, starts, held, rows)
        if gone and start not in (None, "beginning"):
            raise AdminError(f"Kafka no longer has {', '.join(gone)}. `--from beginning` replays what is left")
        if any(starts[each] > stops[each] for each in starts.keys() & stops.keys()):
            raise AdminError("the range starts after it ends")
        ranges = {
            each: range(starts[each], min(stops[each], rows[each].next_offset, held[each].stop))
            for each in starts.keys() & stops.keys()
        }
        processor = Processor(consumer, engine, settings)
        async for progress in read_through(
            processor, reader, ranges, rows, resend_receipts=resend_receipts, dry_run=dry_run
        ):
            progress.no_longer_in_kafka = gone
            yield progress


async def known_positions(driver: Driver, consumer: str, *, lock: bool = False) -> dict[TopicPartition, Position]:
    if rows := await positions.read_positions(driver, consumer, lock=lock):
        return rows
    raise AdminError(f"no consumer called {consumer} has read anything into this database yet")


def select_subscribed_positions(
    rows: dict[TopicPartition, Position], consumer: Consumer, topic_prefix: str
) -> dict[TopicPartition, Position]:
    """Omit the topics for which `consumer` no longer has a listener. Their records would be parked."""
    topics = {topic_prefix + topic for topic in consumer.topics}
    return {partition: row for partition, row in rows.items() if partition.topic in topics}


def _gone(
    start: Point | None,
    starts: dict[TopicPartition, int],
    held: dict[TopicPartition, range],
    rows: dict[TopicPartition, Position],
) -> list[str]:
    """The expired offsets that the range takes in. For a time, any that Kafka can no longer date."""
    gone = []
    for partition, offset in sorted(starts.items()):
        wanted = offset if isinstance(start, dict) else rows[partition].first_offset
        if wanted < held[partition].start and not (isinstance(start, datetime) and offset > held[partition].start):
            gone.append(f"{label(partition)} offsets {wanted} to {held[partition].start - 1}")
    return gone


async def read_through(
    processor: Processor,
    reader: AIOKafkaConsumer,
    ranges: dict[TopicPartition, range],
    rows: dict[TopicPartition, Position],
    *,
    resend_receipts: bool = False,
    dry_run: bool = False,
    may_overrun: bool = False,
) -> AsyncIterator[Progress]:
    """Handle the records of `ranges` in merged order, yielding first the plan and then after each transaction.

    With `may_overrun`, records after the ranges are handled too, for as long as any range is unfinished.
    """
    progress = Progress(total=sum(map(len, ranges.values())))
    yield progress
    if not progress.total:
        return
    cursors = {
        partition: Cursor(offsets.start, rows[partition].seek_generation)
        for partition, offsets in ranges.items()
        if offsets or may_overrun
    }
    dry_run_entries: dict[str, InboxEntry] | None = {} if dry_run else None
    reader.assign(list(cursors))
    start_offsets = {partition: cursor.offset for partition, cursor in cursors.items()}
    stop_offsets = None if may_overrun else {partition: ranges[partition].stop for partition in cursors}
    async with aclosing(OrderedReader(processor, reader, start_offsets, stop_offsets)) as ordered_reader:
        # It ends by position, because compaction and transaction markers leave offsets with no record.
        while progress.passed < progress.total:
            groups = await _wait_for_groups(ordered_reader)
            ends = {partition: end for group in groups for partition, end in group.ends.items()}
            batch = ReplaySource(
                records=[record for group in groups for record in group.records],
                cursors={partition: cursors[partition] for partition in ends},
                ends=ends,
                resend_receipts=resend_receipts,
                dry_run_entries=dry_run_entries,
                counts=progress.tally,
            )
            while not batch.done:
                await _process(processor, batch)
                progress.passed = sum(
                    min(cursor.offset, ranges[partition].stop) - ranges[partition].start
                    for partition, cursor in cursors.items()
                )
                yield progress


async def _wait_for_groups(ordered_reader: OrderedReader) -> list[RecordGroup]:
    started_at = monotonic()
    while not (groups := await ordered_reader.read_groups(1)):
        if monotonic() - max(started_at, ordered_reader.progress_at) > SILENCE_LIMIT_S:
            raise AdminError(f"Kafka returned no records for {SILENCE_LIMIT_S} s; nothing is lost, so run this again")
    return groups


async def _process(processor: Processor, batch: ReplaySource) -> None:
    try:
        await processor.process_window(batch)
    except StalePositionError:
        raise AdminError(
            "a seek or a rebuild moved the consumer meanwhile; nothing is lost, so run this again"
        ) from None
    except Exception as error:
        if not is_retryable_conflict(error):
            raise
        await asyncio.sleep(0.1)
