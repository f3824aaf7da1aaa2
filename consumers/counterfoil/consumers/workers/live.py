"""Live delivery: poll, process, then commit offsets."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress

from aiokafka import TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError

from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.pipeline.sources import LiveSource
from counterfoil.consumers.store.positions import Cursor, StalePositionError
from counterfoil.consumers.workers.group import AssignedPartitions
from counterfoil.consumers.workers.ordered_reader import OrderedReader
from counterfoil.consumers.workers.subscription import Subscription
from counterfoil.contracts import CounterfoilError
from counterfoil.runtime import Worker
from counterfoil.runtime.supervisor import best_effort

log = logging.getLogger("counterfoil.consumer")

POLL_S = 0.2
# No transaction starts later than this into a step, so that a shutdown or a rebalance is soon noticed.
WORK_S = 0.5
ACKNOWLEDGE_EVERY_S = 0.2
REVIEW_EVERY_S = 1
STUCK_AFTER_S = 10
JOIN_DEADLINE_S = 60


class ConsumerStalledError(CounterfoilError):
    pass


class _Every:
    """True when first asked, and then once in each period."""

    def __init__(self, period_s: float) -> None:
        self._period_s = period_s
        self._next = 0.0

    def due(self) -> bool:
        now = asyncio.get_running_loop().time()
        if now < self._next:
            return False
        self._next = now + self._period_s
        return True


class LiveWorker(Worker):
    # The poll itself does the waiting.
    longest_pause_s = 0

    def __init__(self, processor: Processor) -> None:
        self.name = processor.consumer.name
        self.step_deadline_s = 3 * processor.call_limit_s + JOIN_DEADLINE_S
        self._processor = processor
        self._written: dict[TopicPartition, Cursor] = {}
        self._subscription: Subscription | None = None
        self._generation = 0
        self._in_group_at = 0.0
        self._place: AssignedPartitions | None = None
        self._reader: OrderedReader | None = None
        self._reader_cursors: dict[TopicPartition, Cursor] = {}
        self._batches: list[LiveSource] = []
        self._lagging: set[tuple[TopicPartition, int]] = set()
        self._database_failed = False
        self._acknowledgement = _Every(ACKNOWLEDGE_EVERY_S)
        self._review = _Every(REVIEW_EVERY_S)
        self._probe = _Every(STUCK_AFTER_S)

    async def step(self) -> bool:
        self._database_failed = False
        subscription = await self._join()
        if subscription is None:
            return False
        try:
            if self._place is None or self._generation != subscription.generation:
                await self._close_reader()
                self._generation, self._batches = subscription.generation, []
                self._place = AssignedPartitions(
                    self._processor.consumer,
                    self._processor.engine,
                    self._processor.settings,
                    subscription.client,
                    self._written,
                )
                self._review = _Every(REVIEW_EVERY_S)
            return await self._advance(subscription, self._place)
        except IllegalStateError, CommitFailedError, KeyError, AssertionError:
            # aiokafka's ways of saying that a rebalance took a partition away under us.
            if self._generation == subscription.generation:
                raise
            return True

    async def _join(self) -> Subscription | None:
        now = asyncio.get_running_loop().time()
        if self._subscription is None:
            self.problem, self._in_group_at = "joining the group", now
            self._subscription = Subscription(
                self._processor.consumer, self._processor.settings, self._before_rebalance
            )
            await self._subscription.start()
        assigned = self._subscription.assigned
        if not assigned.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(assigned.wait(), POLL_S)
        if assigned.is_set():
            self._in_group_at = asyncio.get_running_loop().time()
            return self._subscription
        if now - self._in_group_at > JOIN_DEADLINE_S:
            raise ConsumerStalledError(f"could not join the group within {JOIN_DEADLINE_S} s")
        return None

    async def _advance(self, subscription: Subscription, place: AssignedPartitions) -> bool:
        if not self._batches:
            if self._review.due():
                await place.review()
                self.problem = _stopped_partitions(place)
            self._batches = await self._poll(subscription, place)
        if not self._batches:
            await place.acknowledge()
            await self._notice_if_stuck(place)
            return False
        errors = await asyncio.gather(*map(self._work_on, self._batches), return_exceptions=True)
        place.note_progress()
        self._batches = [batch for batch in self._batches if not batch.done]
        for error in filter(None, errors):
            if not isinstance(error, StalePositionError):
                self._database_failed = True
                raise error
            self._batches, self._review = [], _Every(REVIEW_EVERY_S)
            await self._close_reader()
        if self._acknowledgement.due():
            await place.acknowledge()
        return True

    async def _work_on(self, batch: LiveSource) -> None:
        clock = asyncio.get_running_loop().time
        pause_at = clock() + WORK_S
        while not batch.done and clock() < pause_at:
            await self._processor.process_window(batch)

    async def _poll(self, subscription: Subscription, place: AssignedPartitions) -> list[LiveSource]:
        """Return one batch for each transaction that may run at a time, of about equal size and with no shared key."""
        if self._reader is not None and not _are_same_cursors(self._reader_cursors, place.cursors):
            await self._close_reader()
        if self._generation != subscription.generation:
            return []
        if self._reader is None:
            self._reader_cursors = dict(place.cursors)
            offsets = {partition: cursor.offset for partition, cursor in place.cursors.items()}
            self._reader = OrderedReader(self._processor, subscription.client, offsets)
        groups = await self._reader.read_groups(POLL_S)
        if self._generation != subscription.generation:
            return []
        batches = [LiveSource() for _ in range(min(self._processor.consumer.concurrency, len(groups)))]
        for records, ends in sorted(groups, key=lambda group: -len(group.records)):
            batch = min(batches, key=lambda batch: (len(batch.records), len(batch.ends)))
            batch.records += records
            batch.ends.update(ends)
            batch.cursors.update((partition, place.cursors[partition]) for partition in ends)
        return batches

    async def _close_reader(self) -> None:
        """Discard the buffered records. The next reader fetches from the cursors."""
        reader, self._reader = self._reader, None
        if reader is not None:
            await reader.aclose()

    async def _notice_if_stuck(self, place: AssignedPartitions) -> None:
        """aiokafka can look alive and fetch nothing. Polls that stay empty while Kafka has more give it away."""
        if self._probe.due():
            lagging_before, self._lagging = self._lagging, await place.lagging()
            blockers = {} if self._reader is None else self._reader.get_blockers()
            for partition, _ in self._lagging & lagging_before:
                if partition not in blockers:
                    raise ConsumerStalledError(f"Kafka has had unread messages for {STUCK_AFTER_S} s, and none arrived")
                log.warning(
                    "%s holds back %s[%d] until it has passed the earlier messages in %s[%d]",
                    *(self.name, *partition, *blockers[partition]),
                    extra={"consumer": self.name},
                )

    async def _before_rebalance(self) -> None:
        if self._place is not None:
            await best_effort("commit offsets before a rebalance", self._place.acknowledge(), 3)

    async def recover(self, error: Exception) -> None:
        # While the database is away we keep our partitions and our batches, and try those again.
        if not self._database_failed:
            await self._leave()

    async def close(self) -> None:
        await self._before_rebalance()
        await self._leave()

    async def _leave(self) -> None:
        subscription = self._subscription
        self._subscription = self._place = None
        self._batches, self._lagging = [], set()
        await self._close_reader()
        if subscription is not None:
            await subscription.stop()


def _are_same_cursors(first: Mapping[TopicPartition, Cursor], second: Mapping[TopicPartition, Cursor]) -> bool:
    return first.keys() == second.keys() and all(cursor is second[partition] for partition, cursor in first.items())


def _stopped_partitions(place: AssignedPartitions) -> str | None:
    return "; ".join(f"{topic}[{number}] is stopped: {why}" for (topic, number), why in place.stopped.items()) or None
