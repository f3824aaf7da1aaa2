"""Keeps published outcomes final when the database is restored to a time before them.

The database holds a checkpoint: offsets of the reply topics below which it knows every reply. A checkpoint is valid
only in the server process, and in the physical row, in which it was written. After a restart, a failover or a
restore, no listener is called until the replies after it are read, and those that the inbox lacks are saved.
"""

import asyncio
import logging
import re
from collections.abc import Sequence
from datetime import datetime

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import LeaderNotAvailableError, TopicAuthorizationFailedError
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.delivery import Delivery, Record
from counterfoil.consumers.store import consumers, published_replies
from counterfoil.consumers.store.published_replies import PublishedReply
from counterfoil.consumers.workers.fetch import fetch
from counterfoil.contracts import Envelope
from counterfoil.contracts.envelope import attributes_of
from counterfoil.runtime import Settings, TopicError, offset_ranges, open_reader, transaction
from counterfoil.runtime.kafka import offsets_at
from counterfoil.runtime.watermarks import fetch_high_watermarks

log = logging.getLogger("counterfoil.consumer")

# One call reads for this long, and saves its progress for the next.
SCAN_BUDGET_S = 10

_REPLY_ID = re.compile(rb"([0-9a-f]{32})-(?:\d+|refused|conflict-[0-9a-f]{32})")


class ReplyRecovery:
    def __init__(self, consumer: Consumer, engine: AsyncEngine, settings: Settings) -> None:
        self._consumer = consumer
        self._engine = engine
        self._settings = settings
        self._lock = asyncio.Lock()
        self.has_new_replies = False

    async def recover_replies(self) -> bool:
        """Read the replies after an invalid checkpoint for up to `SCAN_BUDGET_S`. Return whether it was invalid."""
        async with self._lock:
            async with transaction(self._engine) as driver:
                state = await consumers.read_consumer_state(driver, self._consumer.name)
                if not state.needs_reply_recovery:
                    return False
                checkpoint = await published_replies.read_checkpoint(driver, state.id_scope)
            try:
                async with open_reader(self._settings) as reader:
                    await self._scan_topics(reader, state, checkpoint)
            except TopicAuthorizationFailedError:
                raise TopicError(
                    f"consumer {self._consumer.name} is not authorized to read {', '.join(self._list_topics())},"
                    " which keeps its replies final after a restore: `counterfoil topics` lists the ACLs"
                ) from None
            return True

    async def advance_checkpoint(self) -> None:
        """Move a valid checkpoint to the end of the reply topics, so that the next scan is short."""
        self.has_new_replies = False
        async with open_reader(self._settings) as reader:
            ends = {partition: offsets.stop for partition, offsets in (await self._get_ranges(reader)).items()}
        async with transaction(self._engine) as driver:
            state = await consumers.read_consumer_state(driver, self._consumer.name)
            await published_replies.advance_checkpoint(driver, state.id_scope, ends)

    async def _scan_topics(
        self, reader: AIOKafkaConsumer, state: consumers.ConsumerState, checkpoint: published_replies.Checkpoint
    ) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + SCAN_BUDGET_S
        ranges = await self._get_ranges(reader)
        offsets = checkpoint.offsets
        if offsets is None:
            offsets = await offsets_at(reader, checkpoint.known_until, ranges) if ranges else {}
        # An offset past the end belongs to a topic that has since been recreated.
        offsets = {
            partition: offset
            if available.start <= (offset := offsets.get(partition, 0)) <= available.stop
            else available.start
            for partition, available in ranges.items()
        }
        if unread := {partition: offset for partition, offset in offsets.items() if offset < ranges[partition].stop}:
            reader.assign(list(unread))
            for partition, offset in unread.items():
                reader.seek(partition, offset)
        while unread and clock() < deadline:
            fetched = await fetch(reader, unread, 1)
            replies = self._select_replies([record for part in fetched.values() for record in part.records], state)
            async with transaction(self._engine) as driver:
                if saved_count := await published_replies.save_replies(driver, checkpoint, replies):
                    log.warning("%s: %d replies are in Kafka but not in the database", self._consumer.name, saved_count)
            offsets |= {partition: part.end for partition, part in fetched.items()}
            finished = [partition for partition in unread if offsets[partition] >= ranges[partition].stop]
            reader.pause(*finished)
            unread = {partition: offsets[partition] for partition in unread if partition not in finished}
        async with transaction(self._engine) as driver:
            await published_replies.save_checkpoint(driver, checkpoint, offsets, is_complete=not unread)

    def _list_topics(self) -> list[str]:
        return sorted(self._settings.topic_prefix + topic for topic in self._consumer.reply_topics)

    async def _get_ranges(self, reader: AIOKafkaConsumer) -> dict[TopicPartition, range]:
        """Return the offsets of every reply partition. A topic that does not exist yet holds no reply."""
        partitions = [
            TopicPartition(topic, number)
            for topic in self._list_topics()
            for number in reader.partitions_for_topic(topic) or ()
        ]
        ranges = await offset_ranges(reader, partitions)
        # `ranges` end at the first open Kafka transaction, and the replies after it are published all the same.
        watermarks = await fetch_high_watermarks(reader._client, partitions)
        if unavailable := ranges.keys() - watermarks.keys():
            raise LeaderNotAvailableError(min(unavailable))
        return {partition: range(offsets.start, watermarks[partition]) for partition, offsets in ranges.items()}

    def _select_replies(self, records: Sequence[Record], state: consumers.ConsumerState) -> list[PublishedReply]:
        """Return this consumer's replies among `records`, less those whose request it has pruned."""
        source = state.id_scope.encode()
        replies = []
        for record in records:
            headers = dict(record.headers)
            if headers.get("ce_source") == source and (id := _REPLY_ID.fullmatch(headers.get("ce_id") or b"")):
                if _is_pruned(record, state.pruned_until):
                    continue
                topic = record.topic.removeprefix(self._settings.topic_prefix)
                envelope = Envelope(topic, record.key, record.value, attributes_of(record.headers))
                replies.append(PublishedReply(id[1].decode(), id[0].decode(), envelope))
        return replies


def _is_pruned(reply: Record, pruned_until: datetime | None) -> bool:
    return pruned_until is not None and Delivery("", "", "", "", reply).time <= pruned_until
