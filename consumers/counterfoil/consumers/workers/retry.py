"""Gives parked messages their next attempt, through the same transaction as live ones."""

from time import monotonic
from uuid import NIL

from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.pipeline.sources import RetrySource
from counterfoil.consumers.store import listeners, parked_rows
from counterfoil.consumers.store.positions import ConsumerPausedError
from counterfoil.runtime import Driver, Worker, parked, transaction

RETRY_ROWS = 1000
RELEASE_INTERVAL_S = 1


class RetryWorker(Worker):
    """It also releases the dead letters that wait for a listener, or a declaration, which this process has."""

    def __init__(self, processor: Processor) -> None:
        self.name = f"{processor.consumer.name} retries"
        self.step_deadline_s = 3 * processor.call_limit_s
        self._processor = processor
        self._consumer = processor.consumer
        self._source = RetrySource()
        self._release_at = 0.0
        self._last_group_id = NIL

    async def step(self) -> bool:
        if self._source.done:
            async with transaction(self._processor.engine) as driver:
                if monotonic() >= self._release_at:
                    await self._release_unrouted(driver)
                rows = await parked.due(driver, self._consumer.name, RETRY_ROWS)
            if not rows:
                return False
            self._source = RetrySource(records=list(rows))
        try:
            await self._processor.process_window(self._source)
        except ConsumerPausedError:
            self._source = RetrySource()
            return False
        return True

    async def _release_unrouted(self, driver: Driver) -> None:
        consumer, topic_prefix = self._consumer, self._processor.settings.topic_prefix
        groups = await parked_rows.list_unrouted_groups(driver, consumer.name, self._last_group_id)
        self._last_group_id = groups[-1].id if len(groups) == parked_rows.MAX_GROUPS else NIL
        routed = [group for group in groups if (group.topic.removeprefix(topic_prefix), group.type) in consumer.routes]
        if ignored := [
            group for group in groups if not group.attempts and consumer.is_ignored(group.type, group.operation)
        ]:
            listened_types = await listeners.find_listened_types(driver, consumer, [group.type for group in ignored])
            ignored = [group for group in ignored if group.type not in listened_types]
        counts = [
            await parked_rows.release_unrouted_group(driver, consumer.name, group.id) for group in routed + ignored
        ]
        self._release_at = monotonic() + (0 if parked_rows.MAX_RELEASED_ROWS in counts else RELEASE_INTERVAL_S)
