"""Limits the memory that all requests in progress hold for their bodies."""

import asyncio
from collections import deque
from typing import Literal

from starlette.types import ASGIApp, Receive, Scope, Send

type Stage = Literal["received", "parsed"]

# A request reserves in this order. With separate budgets, a slow upload holds only its own size.
BUDGET_BYTES: dict[Stage, int] = {"received": 64 * 1024 * 1024, "parsed": 96 * 1024 * 1024}
RESERVATION_TIMEOUT_S = 15

_SCOPE_KEY = "counterfoil.memory"


class OverloadedError(Exception):
    """Other requests held the memory budget for `RESERVATION_TIMEOUT_S`."""


class _Budget:
    """A first-in, first-out semaphore that counts bytes."""

    def __init__(self, capacity_bytes: int) -> None:
        self._available_bytes = capacity_bytes
        self._waiters: deque[asyncio.Event] = deque()

    async def acquire(self, size_bytes: int) -> None:
        self._waiters.append(waiter := asyncio.Event())
        try:
            while self._waiters[0] is not waiter or size_bytes > self._available_bytes:
                await waiter.wait()
                waiter.clear()
            self._available_bytes -= size_bytes
        finally:
            self._waiters.remove(waiter)
            self._wake_first_waiter()

    def release(self, size_bytes: int) -> None:
        self._available_bytes += size_bytes
        self._wake_first_waiter()

    def _wake_first_waiter(self) -> None:
        if self._waiters:
            self._waiters[0].set()


class MemoryBudgetMiddleware:
    """Holds the budgets, and releases a request's reservations after its response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._budgets = {stage: _Budget(capacity_bytes) for stage, capacity_bytes in BUDGET_BYTES.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservations: list[tuple[_Budget, int]] = []
        scope[_SCOPE_KEY] = self._budgets, reservations
        try:
            await self._app(scope, receive, send)
        finally:
            for budget, size_bytes in reservations:
                budget.release(size_bytes)


async def reserve_memory(scope: Scope, stage: Stage, size_bytes: int) -> None:
    """Wait until `size_bytes` are available, and hold them until the response is sent. Raises `OverloadedError`."""
    budgets, reservations = scope[_SCOPE_KEY]
    try:
        async with asyncio.timeout(RESERVATION_TIMEOUT_S):
            await budgets[stage].acquire(size_bytes)
    except TimeoutError:
        raise OverloadedError(f"other requests held the memory for bodies for {RESERVATION_TIMEOUT_S} s") from None
    reservations.append((budgets[stage], size_bytes))
