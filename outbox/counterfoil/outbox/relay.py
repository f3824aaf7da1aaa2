"""Moves committed outbox rows to Kafka. One relay is active for each database; the rest stand by."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.outbox.parking import Parking
from counterfoil.outbox.scanner import Row, Scanner
from counterfoil.outbox.sender import Sender
from counterfoil.outbox.sequencer import Sequencer
from counterfoil.outbox.watched import WatchedSender
from counterfoil.runtime import LIBRARY_SCHEMA, Driver, Settings, Worker, connect, fault_point
from counterfoil.runtime.group_ownership import check_registered_groups
from counterfoil.runtime.lease import Lease
from counterfoil.runtime.metrics import Metrics
from counterfoil.runtime.parked import RELAY
from counterfoil.runtime.supervisor import abandon

log = logging.getLogger("counterfoil.relay")

ACTIVE_PAUSE_S = 0.025
STANDBY_PAUSE_S = 0.2
# Finds rows that were loaded from a dump while this relay was running.
FULL_SCAN_EVERY_S = 60
DELETE_ROWS = 500
DELETE_EVERY_S = 0.02


class Relay(Worker):
    """Each step sends one page, while the next is read and the last is deleted."""

    name = RELAY

    def __init__(
        self, engine: AsyncEngine, settings: Settings, *, name: str = RELAY, metrics: Metrics | None = None
    ) -> None:
        self.name = name
        self._engine = engine
        self._settings = settings
        self._are_groups_checked = False
        self._lease = Lease(engine, RELAY, settings.lease_s)
        self._sequencer = Sequencer(self._lease, settings.topic_prefix)
        self._sender = WatchedSender(settings, self._sequencer, name, metrics)
        self._connections = AsyncExitStack()
        self._term: _Term | None = None

    async def step(self) -> bool:
        if self._term is None:
            self.longest_pause_s = STANDBY_PAUSE_S
            if not await self._lease.acquire():
                return False
            # The database may have been moved since the last term, which resets the outbox's sequence.
            await LIBRARY_SCHEMA.require(self._engine)
            if not self._are_groups_checked:
                await check_registered_groups(self._engine, self._settings)
                self._are_groups_checked = True
            await self._sequencer.start_epoch(await self._sender.fetch_metadata())
            reading = await self._connections.enter_async_context(connect(self._engine))
            deleting = await self._connections.enter_async_context(connect(self._engine))
            self._term = _Term(reading, deleting, self._sender, Parking(self._engine, self._lease, self._sender))
            self.longest_pause_s = ACTIVE_PAUSE_S
            log.info("%s is active", self.name)
        async with self._lease.guard():
            return await self._term.step()

    async def recover(self, error: Exception) -> None:
        term, self._term = self._term, None
        if term is not None:
            await term.abandon()
        await self._connections.aclose()
        await self._sender.close()
        await self._lease.release()

    async def close(self) -> None:
        try:
            if self._term is not None:
                await self._term.deletes_done()
        finally:
            await self.recover(Exception("closing"))


class _Term:
    """All that a relay knows during one unbroken spell of holding the lease."""

    def __init__(self, reading: Driver, deleting: Driver, sender: Sender, parking: Parking) -> None:
        self._drivers = reading, deleting
        self._deleting = deleting
        self._sender = sender
        self._parking = parking
        self._scanner = Scanner(reading, self.deletes_done)
        self._pages = self._scanner.window()
        self._next_page: asyncio.Future[Sequence[Row] | None] | None = None
        self._delete: asyncio.Task[None] | None = None
        self._acknowledged: list[int] = []
        self._delete_at = 0.0
        self._full_scan_at = time.monotonic() + FULL_SCAN_EVERY_S

    async def step(self) -> bool:
        retried = await self._parking.retry_due()
        if (page := await self._read()) is not None:
            fault_point("relay.before_send")
            parked = await self._parking.send_or_park(page, self._scanner.delete)
            fault_point("relay.after_ack")
            self._acknowledged += [row[0] for row in page if row[0] not in parked]
        # A trickle is deleted in batches too, which keeps that work out of each message's way.
        if len(self._acknowledged) >= DELETE_ROWS or time.monotonic() >= self._delete_at:
            await self._start_deleting()
        return retried or page is not None

    async def _read(self) -> Sequence[Row] | None:
        ahead, self._next_page = self._next_page, None
        page = await (ahead or anext(self._pages, None))
        if page is None:
            if time.monotonic() > self._full_scan_at:
                self._full_scan_at = time.monotonic() + FULL_SCAN_EVERY_S
                self._scanner.forget()
                self._sender.forget_limits()
            self._pages = self._scanner.window()
            page = await anext(self._pages, None)
        if page is not None and self._scanner.can_read_ahead:
            self._next_page = asyncio.ensure_future(anext(self._pages, None))
            # Lets the query leave before the processor is taken up with building batches.
            await asyncio.sleep(0)
        return page

    async def _start_deleting(self) -> None:
        if self._delete is not None:
            await self._delete
        ids, self._acknowledged = self._acknowledged, []
        self._delete = asyncio.create_task(self._scanner.delete(self._deleting, ids)) if ids else None
        self._delete_at = time.monotonic() + DELETE_EVERY_S

    async def deletes_done(self) -> None:
        """Wait until every row that Kafka has acknowledged is gone from the table."""
        while self._acknowledged or self._delete is not None:
            await self._start_deleting()

    async def abandon(self) -> None:
        await abandon(self._next_page, self._delete)
        # Either may be in mid-statement on a silent socket, so neither may return to the pool.
        for driver in self._drivers:
            driver.terminate()
