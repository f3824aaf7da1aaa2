"""Reads a consumer's partitions in merged order, for live delivery, replay and rebuild."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from time import monotonic

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.store import positions
from counterfoil.consumers.workers.fetch import Fetched, fetch, fetch_from_leader
from counterfoil.consumers.workers.merge import PartitionMerger, RecordGroup
from counterfoil.contracts.ordering import Routing
from counterfoil.runtime import offset_ranges, open_reader, transaction
from counterfoil.runtime.kafka import REQUEST_DEADLINE_S
from counterfoil.runtime.watermarks import fetch_high_watermarks

MIN_FETCH_TIMEOUT_S = 0.002
UNAVAILABLE_RETRY_INTERVAL_S = 2
# Longer than a relay keeps a partition count that has changed: see metadata_max_age_ms.
COUNTS_SETTLE_S = 15


class OrderedReader:
    """Fetches the partitions in `offsets` through `client`, and answers the questions of a `PartitionMerger`.

    With `stop_offsets`, only the records below those offsets exist for it. Otherwise it also waits until the
    earlier records in the topics' other partitions have been handled. Discard it after an error from Kafka.
    """

    def __init__(
        self,
        processor: Processor,
        client: AIOKafkaConsumer,
        offsets: Mapping[TopicPartition, int],
        stop_offsets: Mapping[TopicPartition, int] | None = None,
    ) -> None:
        self._processor = processor
        self._client = client
        self._local_partitions = set(offsets)
        self._stop_offsets = stop_offsets
        self._topics = {processor.settings.topic_prefix + topic for topic in processor.consumer.topics}
        partition_counts = self._get_partition_counts(client)
        self._merger = PartitionMerger(offsets, partition_counts)
        if stop_offsets is None:
            self._merger.add_partitions(partition_counts)
        self._settled_at = monotonic() + (COUNTS_SETTLE_S if stop_offsets is None else 0)
        self._checked_routings: set[Routing] = set()
        self._retry_unavailable_at = 0.0
        self._blocked_timeout_s = MIN_FETCH_TIMEOUT_S
        self._exit_stack = AsyncExitStack()
        self._lookahead_client: AIOKafkaConsumer | None = None
        self.progress_at = monotonic()
        """When a fetch or a scan last advanced."""
        client.pause(*client.assignment())
        for partition, offset in offsets.items():
            client.seek(partition, offset)

    def get_blockers(self) -> dict[TopicPartition, TopicPartition]:
        return self._merger.get_blockers()

    async def read_groups(self, timeout_s: float) -> list[RecordGroup]:
        """Fetch once, waiting at most `timeout_s`. Handle all returned records before the next call."""
        merger = self._merger
        merger.are_counts_settled = monotonic() >= self._settled_at
        if monotonic() >= self._retry_unavailable_at:
            merger.unavailable_partitions.clear()
        if merger.get_blockers():
            # What the buffered records wait for can happen without waking a fetch.
            timeout_s = min(timeout_s, self._blocked_timeout_s)
        merger.add_records(await self._fetch_records(timeout_s))
        await self._check_partition_counts()
        groups = merger.release_records()
        if merger.get_blockers():
            await self._resolve_searches()
            groups = groups or merger.release_records()
        self._blocked_timeout_s = MIN_FETCH_TIMEOUT_S if groups else min(1.2 * self._blocked_timeout_s, 1)
        self._pause_full_partitions()
        return groups

    def _pause_full_partitions(self) -> dict[TopicPartition, int]:
        """Return the next offset of each partition that is still fetched."""
        offsets = self._merger.get_fetch_offsets()
        if self._stop_offsets is not None:
            offsets = {id: offset for id, offset in offsets.items() if offset < self._stop_offsets[id]}
        self._client.pause(*(self._local_partitions - offsets.keys()))
        self._client.resume(*offsets)
        return offsets

    async def _fetch_records(self, timeout_s: float) -> dict[TopicPartition, Fetched]:
        fetched = await fetch(self._client, self._pause_full_partitions(), timeout_s)
        if fetched:
            self.progress_at = monotonic()
        return {partition: self._truncate_at_stop(partition, part) for partition, part in fetched.items()}

    def _truncate_at_stop(self, partition: TopicPartition, fetched: Fetched) -> Fetched:
        if self._stop_offsets is None or fetched.end <= (stop_offset := self._stop_offsets[partition]):
            return fetched
        return Fetched([record for record in fetched.records if record.offset < stop_offset], stop_offset)

    def _get_partition_counts(self, client: AIOKafkaConsumer) -> dict[str, int]:
        counts = {topic: len(client.partitions_for_topic(topic) or ()) for topic in self._topics}
        for topic, index in self._local_partitions:
            counts[topic] = max(counts.get(topic, 0), index + 1)
        return counts

    async def _check_partition_counts(self) -> None:
        """Refresh the counts if a relay reports a resize, which it can see before the group is rebalanced."""
        new_routings = self._merger.routings - self._checked_routings
        if self._stop_offsets is None and any(routing.resize_count for routing in new_routings):
            client = await self._open_lookahead_client()
            async with asyncio.timeout(REQUEST_DEADLINE_S):
                await client._client.force_metadata_update()
            self._merger.add_partitions(self._get_partition_counts(client))
        self._checked_routings |= new_routings

    async def _resolve_searches(self) -> None:
        merger = self._merger
        if partitions := set(merger.get_missing_watermarks()) - merger.unavailable_partitions:
            if self._stop_offsets is None:
                watermarks = await fetch_high_watermarks((await self._open_lookahead_client())._client, partitions)
            else:
                watermarks = {partition: self._stop_offsets[partition] for partition in partitions}
            merger.set_watermarks(watermarks)
            self._mark_unavailable(partitions - watermarks.keys())
        if merger.awaited_positions or merger.get_scan_offsets().keys() - self._local_partitions:
            async with transaction(self._processor.engine) as connection:
                rows = await positions.read_positions(connection, self._processor.consumer.name)
            merger.set_positions({partition: row.next_offset for partition, row in rows.items()})
        for partition, offset in merger.get_scan_offsets().items():
            if partition not in merger.unavailable_partitions:
                await self._scan_partition(partition, offset)

    async def _scan_partition(self, partition: TopicPartition, offset: int) -> None:
        client = await self._open_lookahead_client()
        try:
            try:
                scanned = await fetch_from_leader(client, partition, offset)
            except OffsetOutOfRangeError:
                scanned = Fetched([], (await offset_ranges(client, [partition]))[partition].start)
        except KafkaError, TimeoutError:
            self._mark_unavailable([partition])
            return
        self._merger.add_scan(partition, self._truncate_at_stop(partition, scanned))
        if scanned.end > offset:
            self.progress_at, self._blocked_timeout_s = monotonic(), MIN_FETCH_TIMEOUT_S

    def _mark_unavailable(self, partitions: Collection[TopicPartition]) -> None:
        if partitions:
            self._merger.unavailable_partitions.update(partitions)
            self._retry_unavailable_at = monotonic() + UNAVAILABLE_RETRY_INTERVAL_S

    async def _open_lookahead_client(self) -> AIOKafkaConsumer:
        """Return a second client, because a request on the first would queue behind its waiting fetch."""
        if self._lookahead_client is None:
            self._lookahead_client = await self._exit_stack.enter_async_context(open_reader(self._processor.settings))
        return self._lookahead_client

    async def aclose(self) -> None:
        await self._exit_stack.aclose()
