"""One holder at a time, by the database's clock. Each new holder gets a higher fence."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.contracts import CounterfoilError
from counterfoil.runtime.database import COMMIT_DURABLY, Driver, connect, transaction
from counterfoil.runtime.supervisor import abandon, describe

log = logging.getLogger("counterfoil.lease")

_ACQUIRE = f"""
UPDATE counterfoil.leases
SET holder = $2, fence = fence + 1, expires_at = clock_timestamp() + make_interval(secs => $3)
WHERE name = $1 AND expires_at <= clock_timestamp() RETURNING fence, {COMMIT_DURABLY}
"""

# The holder is compared too: after a restore, another process can be given the same fence.
_EXTEND = f"""
UPDATE counterfoil.leases SET expires_at = clock_timestamp() + make_interval(secs => $4)
WHERE name = $1 AND holder = $2 AND fence = $3 RETURNING true, {COMMIT_DURABLY}
"""

_FENCE = "SELECT true FROM counterfoil.leases WHERE name = $1 AND holder = $2 AND fence = $3 FOR UPDATE"


class LeaseLost(CounterfoilError):
    pass


def this_process() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"


class Tenure:
    """The holder's side of any lease: keeps it alive through `extend`, and stops the work when it cannot.

    `asked_at` is the event loop's time from before the lease was granted.
    """

    def __init__(self, name: str, duration_s: float, asked_at: float, extend: Callable[[], Awaitable[bool]]) -> None:
        self._name = name
        self._duration_s = duration_s
        self._extend = extend
        self._sure_until = asked_at + duration_s
        self._work: asyncio.Timeout | None = None
        self._keep_alive = asyncio.create_task(self._renew())

    @asynccontextmanager
    async def guard(self) -> AsyncIterator[None]:
        """Cancel the enclosed work with `LeaseLost` once a renewal is refused or overdue."""
        lost = f"the {self._name} lease was lost"
        if asyncio.get_running_loop().time() >= self._sure_until:
            raise LeaseLost(lost)
        work = asyncio.timeout_at(self._sure_until)
        try:
            async with work as self._work:
                yield
        except TimeoutError:
            if work.expired():
                raise LeaseLost(lost) from None
            raise
        finally:
            self._work = None

    def end(self) -> asyncio.Task[None]:
        """Returns the keep-alive, for a caller that must wait until no renewal is in flight."""
        self._sure_until = 0.0
        self._keep_alive.cancel()
        return self._keep_alive

    async def _renew(self) -> None:
        while self._sure_until:
            await asyncio.sleep(self._duration_s / 4)
            asked_at = asyncio.get_running_loop().time()
            try:
                async with asyncio.timeout(self._duration_s / 2):
                    renewed = await self._extend()
            except Exception as error:
                log.warning("could not renew the %s lease: %s", self._name, describe(error))
                continue
            self._sure_until = asked_at + self._duration_s if renewed else 0.0
            if self._work is not None and not self._work.expired():
                self._work.reschedule(self._sure_until)


class Lease:
    """A named row of `counterfoil.leases`."""

    def __init__(self, engine: AsyncEngine, name: str, duration_s: float) -> None:
        self._engine = engine
        self._name = name
        self._duration_s = duration_s
        self._holder = this_process()
        self._fence: int | None = None
        self._tenure: Tenure | None = None

    async def acquire(self) -> bool:
        """Take the lease if it is free, and keep it alive until `release`."""
        asked_at = asyncio.get_running_loop().time()
        async with connect(self._engine) as driver:
            self._fence = await driver.fetchval(_ACQUIRE, self._name, self._holder, self._duration_s)
        if self._fence is not None:
            self._tenure = Tenure(self._name, self._duration_s, asked_at, lambda: self._extend(self._duration_s))
        return self._fence is not None

    def guard(self) -> AbstractAsyncContextManager[None]:
        if self._tenure is None:
            raise LeaseLost(f"the {self._name} lease is not held")
        return self._tenure.guard()

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Driver]:
        """A transaction during which the lease cannot change hands; `LeaseLost` if it already has."""
        async with transaction(self._engine, idle_limit_s=self._duration_s) as driver:
            if not await driver.fetchval(_FENCE, self._name, self._holder, self._fence):
                raise LeaseLost(f"the {self._name} lease has a new holder")
            yield driver

    async def release(self) -> None:
        if self._tenure is not None:
            await abandon(self._tenure.end())
        if self._fence is not None:
            # One try: the lease runs out by itself.
            try:
                await self._extend(0)
            finally:
                self._fence = None

    async def _extend(self, duration_s: float) -> bool:
        async with connect(self._engine) as driver:
            return bool(await driver.fetchval(_EXTEND, self._name, self._holder, self._fence, duration_s))
