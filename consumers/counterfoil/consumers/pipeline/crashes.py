"""Finds a message that ends the process, which no exception handler can report.

A marker with a window's ids is committed before its transaction, and deleted with it or after it. A marker that
stays names the suspects of a crash. Suspects run in smaller windows after each crash, with no other suspect running
in the process. One that has left `MAX_ISOLATED_CRASHES` markers on its own becomes a dead letter.
"""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from uuid import UUID, uuid4
from weakref import WeakKeyDictionary

from aiokafka import TopicPartition
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.pipeline.telemetry import log_warning
from counterfoil.consumers.pipeline.types import Decoded, DecodedMessage, Failure
from counterfoil.consumers.store import positions
from counterfoil.runtime import Driver, transaction

MAX_ISOLATED_CRASHES = 2
# Each crash divides the window by this. Most crashes have nothing to do with a message, so it is not 1 at once.
_NARROWING_FACTOR = 16

_PROCESS_EXIT = Failure(
    "process_exit", "the process ended or hung each time the listener ran: look for an exit or a memory limit", False
)

# A younger marker may be that of a live process, which is between its marker and its transaction.
_FIND = """
SELECT message_ids, window_size, is_isolated FROM counterfoil.crash_markers
WHERE consumer = $1 AND created_at < clock_timestamp() - interval '1 second' AND id <> ALL ($2::uuid[])
"""
_INSERT = """
INSERT INTO counterfoil.crash_markers (id, consumer, message_ids, window_size, is_isolated)
SELECT $1, $2, ids::uuid[], cardinality(ids), $4 FROM string_to_array($3, ',') ids
"""
_DELETE = "DELETE FROM counterfoil.crash_markers WHERE id = ANY ($1::uuid[])"
_DELETE_EXPIRED = "DELETE FROM counterfoil.crash_markers WHERE consumer = $1 AND created_at < now() - interval '1 day'"
_DELETE_OVERLAPPING = "DELETE FROM counterfoil.crash_markers WHERE consumer = $1 AND message_ids && $2::uuid[]"
_CLEAR_SUSPECTS = """
UPDATE counterfoil.crash_markers SET message_ids = ARRAY(SELECT unnest(message_ids) EXCEPT SELECT unnest($2::uuid[]))
WHERE consumer = $1 AND message_ids && $2::uuid[]
"""

_isolation_locks: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class TrackedWindow:
    messages: list[Decoded]
    known_results: dict[str, Failure] = field(default_factory=dict)
    marker_id: UUID | None = None
    suspect_ids: frozenset[str] = frozenset()
    """Those of `messages` that an earlier crash has marked."""


class CrashTracker:
    def __init__(self, engine: AsyncEngine, consumer_name: str) -> None:
        self._engine = engine
        self._consumer_name = consumer_name
        # The markers that this process has written and not yet deleted, and those of them that are finished.
        self._own_ids: set[UUID] = set()
        self._finished_ids: set[UUID] = set()

    @asynccontextmanager
    async def track_window(
        self, window: list[Decoded], partitions: Collection[TopicPartition]
    ) -> AsyncIterator[TrackedWindow]:
        """Mark `window`, or the part of it that may run together, while its transaction runs in this block."""
        marker_id = uuid4()
        self._own_ids.add(marker_id)
        try:
            async with AsyncExitStack() as stack:
                async with transaction(self._engine) as driver:
                    tracked = await self._select_window(driver, window, partitions, marker_id)
                    if not tracked.suspect_ids:
                        await self._insert_marker(driver, tracked)
                if tracked.suspect_ids:
                    await stack.enter_async_context(
                        _isolation_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())
                    )
                    async with transaction(self._engine) as driver:
                        await self._insert_marker(driver, tracked)
                yield tracked
        except Exception:
            self._finished_ids.add(marker_id)
            # If the database is unavailable, the next marker's transaction deletes this one.
            with suppress(Exception):
                async with asyncio.timeout(3), transaction(self._engine) as driver:
                    await driver.execute(_DELETE, [marker_id])
            raise
        else:
            self._own_ids.discard(marker_id)

    async def clear_marker(self, driver: Driver, tracked: TrackedWindow, processed_count: int) -> None:
        """Delete the window's marker, and clear its first `processed_count` messages, in the window's transaction."""
        if tracked.marker_id is not None:
            await driver.execute(_DELETE, [tracked.marker_id])
        if tracked.suspect_ids:
            # Once the cause of a crash is known, the other messages of its windows are no longer suspects.
            statement = _DELETE_OVERLAPPING if tracked.known_results else _CLEAR_SUSPECTS
            await driver.execute(statement, self._consumer_name, _list_ids(tracked.messages[:processed_count]))

    async def _select_window(
        self, driver: Driver, window: list[Decoded], partitions: Collection[TopicPartition], marker_id: UUID
    ) -> TrackedWindow:
        # With the locks, no live process is inside a transaction on these messages.
        await positions.read_positions(driver, self._consumer_name, partitions, lock=True)
        if finished_ids := set(self._finished_ids):
            await driver.execute(_DELETE, list(finished_ids))
            self._finished_ids -= finished_ids
            self._own_ids -= finished_ids
        markers = await driver.fetch(_FIND, self._consumer_name, list(self._own_ids))
        if not markers:
            return TrackedWindow(window, marker_id=marker_id)
        await driver.execute(_DELETE_EXPIRED, self._consumer_name)
        window_sizes: dict[str, int] = {}
        for message_ids, window_size, _ in sorted(markers, key=lambda marker: -marker["window_size"]):
            window_sizes.update((id.hex, window_size) for id in message_ids)
        messages: list[Decoded] = []
        limit = len(window)
        for message in window:
            if isinstance(message, DecodedMessage) and message.id in window_sizes:
                limit = min(limit, max(window_sizes[message.id] // _NARROWING_FACTOR, 1))
            if len(messages) >= limit:
                break
            messages.append(message)
        suspect_ids = frozenset(window_sizes.keys() & _list_ids(messages))
        known_results = {}
        if suspect_ids and isinstance(first := messages[0], DecodedMessage):
            crash_count = sum(is_isolated and ids == [UUID(first.id)] for ids, _, is_isolated in markers)
            if crash_count:
                log_warning(self._consumer_name, first, f"was running alone when {crash_count} process(es) ended")
            if crash_count >= MAX_ISOLATED_CRASHES:
                known_results[first.id] = _PROCESS_EXIT
        return TrackedWindow(messages, known_results, marker_id, suspect_ids)

    async def _insert_marker(self, driver: Driver, tracked: TrackedWindow) -> None:
        # A marker has to outlast this process only, not the database server.
        await driver.execute("SET LOCAL synchronous_commit = off")
        is_isolated = bool(tracked.suspect_ids) and len(tracked.messages) == 1
        # As one string, which the server converts faster than asyncpg encodes an array.
        ids = ",".join(_list_ids(tracked.messages))
        await driver.execute(_INSERT, tracked.marker_id, self._consumer_name, ids, is_isolated)


def _list_ids(messages: Sequence[Decoded]) -> list[str]:
    return [message.id for message in messages if isinstance(message, DecodedMessage)]
