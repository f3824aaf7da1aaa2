"""Keeps the database's knowledge of a consumer's listeners and published replies up to date."""

from time import monotonic

from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.store import listeners
from counterfoil.runtime import Worker, transaction

CHECKPOINT_INTERVAL_S = 10


class MaintenanceWorker(Worker):
    shortest_pause_s = longest_pause_s = listeners.HEARTBEAT_INTERVAL_S

    def __init__(self, processor: Processor) -> None:
        self.name = f"{processor.consumer.name} maintenance"
        self._processor = processor
        self._checkpoint_at = monotonic() + CHECKPOINT_INTERVAL_S

    async def step(self) -> bool:
        async with transaction(self._processor.engine) as driver:
            await listeners.save_listeners(driver, self._processor.consumer)
        if (recovery := self._processor.recovery) is None:
            return False
        if await recovery.recover_replies():
            return True
        if recovery.has_new_replies and monotonic() >= self._checkpoint_at:
            await recovery.advance_checkpoint()
            self._checkpoint_at = monotonic() + CHECKPOINT_INTERVAL_S
        return False
