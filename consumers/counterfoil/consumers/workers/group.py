"""Where a group member stands in each of its partitions, between two rebalances."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError, KafkaError
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.effects.send_log import report_restore
from counterfoil.consumers.registry import register_consumers
from counterfoil.consumers.store import consumers, positions
from counterfoil.consumers.store.positions import Cursor, Position, Stop, StopCode
from counterfoil.consumers.workers.offsets import resolve_start_offset
from counterfoil.runtime import Settings, offset_ranges, transaction
from counterfoil.runtime.group_ownership import (
    NO_GROUP_OFFSET,
    OffsetOwner,
    check_group_owner,
    read_database_identity,
    read_group_offsets,
)
from counterfoil.runtime.kafka import REQUEST_DEADLINE_S, with_leader
from counterfoil.runtime.kafka_topic_ids import fetch_topic_ids

log = logging.getLogger("counterfoil.consumer")

# A topic that is recreated and refilled between two fetches causes neither an error nor a rebalance.
TOPIC_ID_CHECK_INTERVAL_S = 5


class AssignedPartitions:
    """`written` outlives it: the furthest that this process has committed in each partition."""

    def __init__(
        self,
        consumer: Consumer,
        engine: AsyncEngine,
        settings: Settings,
        client: AIOKafkaConsumer,
        written: dict[TopicPartition, Cursor],
    ) -> None:
        self._consumer = consumer
        self._engine = engine
        self._settings = settings
        self._client = client
        self._written = written
        self._assigned: frozenset[TopicPartition] = frozenset(client.assignment())
        self._acknowledged: dict[TopicPartition, int] = {}
        self._owners: dict[TopicPartition, OffsetOwner] = {}
        self._next_topic_id_check = 0.0
        self.cursors: dict[TopicPartition, Cursor] = {}
        self.stopped: dict[TopicPartition, str] = {}

    def note_progress(self) -> None:
        for partition, cursor in self.cursors.items():
            written = self._written.get(partition)
            if written is None or written.seek_generation != cursor.seek_generation or written.offset < cursor.offset:
                self._written[partition] = Cursor(cursor.offset, cursor.seek_generation)

    async def review(self) -> bool:
        """Take up the partitions that have no cursor yet, or a stale one. Returns whether any cursor changed."""
        if not self._assigned:
            return False
        async with transaction(self._engine) as driver:
            rows = await positions.read_positions(driver, self._consumer.name, self._assigned)
            paused = (await consumers.read_consumer_state(driver, self._consumer.name)).paused
        if paused:
            await self.acknowledge()
        recreated = await self._find_recreated_partitions(rows)
        stale = [
            each
            for each, cursor in self.cursors.items()
            if paused or each in recreated or not positions.is_cursor_valid(cursor, rows.get(each))
        ]
        for partition in stale:
            self._client.pause(partition)
            del self.cursors[partition]
        self.stopped = {
            partition: row.stopped for partition, row in rows.items() if row.stopped and partition not in self.cursors
        }
        waiting = frozenset() if paused else self._assigned - self.cursors.keys() - self.stopped.keys()
        unplaced = with_leader(self._client, waiting)
        if unplaced:
            if any(partition not in rows for partition in unplaced):
                await register_consumers(self._engine, self._settings, [self._consumer], starting=True)
            await self._initialize_partitions(unplaced)
        return bool(stale or unplaced)

    async def _find_recreated_partitions(self, rows: Mapping[TopicPartition, Position]) -> set[TopicPartition]:
        now = asyncio.get_running_loop().time()
        if not self.cursors or now < self._next_topic_id_check:
            return set()
        self._next_topic_id_check = now + TOPIC_ID_CHECK_INTERVAL_S
        try:
            topic_ids = await fetch_topic_ids(self._client, {partition.topic for partition in self.cursors})
        except KafkaError:
            # One unavailable broker must not make this member leave its group.
            return set()
        return {partition for partition, row in rows.items() if row.is_other_topic(topic_ids.get(partition.topic))}

    async def _initialize_partitions(self, partitions: Collection[TopicPartition]) -> None:
        """Run the offset consistency check on `partitions`, and start or stop each."""
        # A former owner may still be at work. So what must not be ahead of the row is read before it,
        # and the log's end, which must not be behind it, is read after.
        name, client = self._consumer.name, self._client
        group = self._settings.group_prefix + name
        topic_ids = await fetch_topic_ids(client, {partition.topic for partition in partitions})
        group_offsets = await read_group_offsets(client, group)
        before = await offset_ranges(client, partitions)
        async with transaction(self._engine) as connection:
            database = await read_database_identity(connection)
            check_group_owner(group, group_offsets, database.id)
            rows = await positions.read_positions(connection, name, partitions)
            id_scope = (await consumers.read_consumer_state(connection, name)).id_scope
            await consumers.add_listener_types(connection, name, {type for _, type in self._consumer.routes})
        after = await offset_ranges(client, partitions)

        starts = {
            partition: resolve_start_offset(
                row,
                range(before[partition].start, after[partition].stop),
                topic_ids.get(partition.topic),
                group_offsets.get(partition, NO_GROUP_OFFSET).offset,
                self._written.get(partition),
            )
            for partition, row in rows.items()
            if not row.stopped
        }
        await self._stop_partitions(rows, {key: start for key, start in starts.items() if isinstance(start, Stop)})
        for partition, start in starts.items():
            if isinstance(start, Stop):
                continue
            row = rows[partition]
            self._owners[partition] = OffsetOwner(database.id, id_scope, row.first_offset)
            if row.topic_id is None and partition.topic in topic_ids:
                async with transaction(self._engine) as connection:
                    await positions.set_topic_ids(connection, name, [partition], topic_ids)
            if row.seek_pending:
                await self._commit_offsets({partition: start})
                async with transaction(self._engine) as connection:
                    await positions.finish_seek(connection, name, partition, row.seek_generation)
            client.seek(partition, start)
            client.resume(partition)
            self.cursors[partition] = Cursor(start, row.seek_generation)
            self._acknowledged.pop(partition, None)

    async def _stop_partitions(
        self, rows: Mapping[TopicPartition, Position], stops: Mapping[TopicPartition, Stop]
    ) -> None:
        if not stops:
            return
        name = self._consumer.name
        # One transaction, because `seek` moves only the partitions that it finds stopped.
        async with transaction(self._engine) as connection:
            for partition, stop in sorted(stops.items()):
                await positions.stop_partition(connection, name, partition, rows[partition].seek_generation, stop)
            if any(stop.code in (StopCode.GROUP_AHEAD, StopCode.DATABASE_BEHIND) for stop in stops.values()):
                await report_restore(connection, name)
        for partition, stop in stops.items():
            self.stopped[partition] = stop.reason
            log.error(
                "%s stopped reading %s[%d]: %s. Resume it with `counterfoil seek`",
                name,
                *partition,
                stop.reason,
                extra={"consumer": name},
            )

    async def _commit_offsets(self, offsets: Mapping[TopicPartition, int]) -> None:
        commits: dict[TopicPartition, OffsetAndMetadata] = {
            partition: self._owners[partition].attach_to(offset) for partition, offset in offsets.items()
        }
        async with asyncio.timeout(REQUEST_DEADLINE_S):
            await self._client.commit(commits)

    async def acknowledge(self) -> None:
        """Commit offsets to Kafka. Only ever those that the database has committed first."""
        offsets = {
            partition: cursor.offset
            for partition, cursor in self.cursors.items()
            if self._acknowledged.get(partition) != cursor.offset
        }
        if offsets:
            # After a rebalance the new owner reads these again, and finds duplicates.
            with suppress(CommitFailedError, IllegalStateError):
                await self._commit_offsets(offsets)
                self._acknowledged |= offsets

    async def lagging(self) -> set[tuple[TopicPartition, int]]:
        """Each partition in which Kafka has more, with our offset in it."""
        ranges = await offset_ranges(self._client, with_leader(self._client, self.cursors))
        offsets = {partition: self.cursors[partition].offset for partition in ranges}
        return {(partition, offset) for partition, offset in offsets.items() if offset < ranges[partition].stop}
