"""Keeps the workers of a process from reading or writing until its consumers are registered."""

import asyncio
import logging
from collections.abc import Collection

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.registry import register_consumers
from counterfoil.runtime import Settings, Worker, describe
from counterfoil.runtime.group_ownership import GroupOwnershipError, RegistrationError

log = logging.getLogger("counterfoil.consumer")

# A process starts while Kafka is unavailable. After this time its workers retry the registration in the background.
STARTUP_TIMEOUT_S = 10


class RegistrationGate:
    """Registers the consumers that one process runs on one database, all together."""

    def __init__(self, engine: AsyncEngine, settings: Settings, declared: Collection[Consumer]) -> None:
        self._engine = engine
        self._settings = settings
        self._declared = declared
        self._attempt: asyncio.Task[None] | None = None
        self.is_open = not declared

    async def try_open(self) -> None:
        """Register at start-up. Raises `RegistrationError`, and leaves any other error to the workers' retries."""
        try:
            async with asyncio.timeout(STARTUP_TIMEOUT_S):
                await self._register()
        except RegistrationError:
            raise
        except Exception as error:
            log.warning("consumers and relay wait until the consumers can be registered: %s", describe(error))

    async def open(self) -> None:
        """Register, sharing one attempt and its error among all workers that wait."""
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._register())
        await self._attempt

    async def _register(self) -> None:
        await register_consumers(self._engine, self._settings, self._declared, starting=True)
        self.is_open = True

    def guard_workers(self, *workers: Worker) -> list[Worker]:
        return [_GatedWorker(worker, self) for worker in workers]


class _GatedWorker(Worker):
    def __init__(self, worker: Worker, gate: RegistrationGate) -> None:
        self._worker = worker
        self._gate = gate
        self.name = worker.name
        self._copy_attributes()

    def _copy_attributes(self) -> None:
        worker = self._worker
        self.step_deadline_s, self.problem = worker.step_deadline_s, worker.problem
        self.shortest_pause_s, self.longest_pause_s = worker.shortest_pause_s, worker.longest_pause_s

    async def step(self) -> bool:
        if not self._gate.is_open:
            await self._gate.open()
        try:
            return await self._worker.step()
        except GroupOwnershipError:
            # The group was taken over after this process started.
            self._gate.is_open = False
            raise
        finally:
            self._copy_attributes()

    async def recover(self, error: Exception) -> None:
        await self._worker.recover(error)

    async def close(self) -> None:
        await self._worker.close()
