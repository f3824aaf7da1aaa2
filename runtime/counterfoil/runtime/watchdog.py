"""Replaces an engine's hung and read-only connections, and frees the locks of stalled processes."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from counterfoil.runtime.monitored_connection import MonitoredConnection, PendingRequest
from counterfoil.runtime.pooler import PooledDriver
from counterfoil.runtime.stalled_backends import terminate_stalled_backends
from counterfoil.runtime.supervisor import describe

log = logging.getLogger("counterfoil.database")

CHECK_INTERVAL_S = 3.0
CHECK_TIMEOUT_S = 10.0
# A request is hung once this many consecutive checks found no backend working on it.
MAX_MISSED_CHECKS = 3
# A closed connection's backend may still be running a statement, so its token is kept for later checks.
_CLOSED_TOKEN_RETENTION_S = 60
_CLOCK_TOLERANCE_S = 1

# state is NULL or 'disabled' where the server does not show it. Such a backend counts as busy.
_BUSY_BACKENDS = """
SELECT pid, extract(epoch FROM clock_timestamp() - least(xact_start, query_start))::float8,
       wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => $1)
FROM pg_stat_activity
WHERE datname = current_database() AND usename = session_user AND pid <> pg_backend_pid()
  AND (coalesce(state, '') NOT LIKE 'idle%' OR state_change > clock_timestamp() - make_interval(secs => $1))
"""


class _BusyBackend(NamedTuple):
    pid: int
    transaction_age_s: float | None
    is_waiting_for_client: bool | None


class Watchdog:
    """Checks one engine every `CHECK_INTERVAL_S`, from the library's first use of it until it is disposed.

    The checks use a connection outside the pool, which a full or hung pool cannot block. No request is
    ended for being slow: only when the server, asked on that connection, is not working on it.
    """

    def __init__(self, open_connection: Callable[[], Awaitable[MonitoredConnection]]) -> None:
        self._open_connection = open_connection
        self._connections: set[MonitoredConnection] = set()
        self._token_expiries: dict[int, float] = {}
        self._monitor: MonitoredConnection | None = None
        self._task: asyncio.Task[None] | None = None

    def watch_connection(self, connection: MonitoredConnection) -> None:
        """Register a connection that the library has checked out, and start the checks if necessary."""
        connection.is_used_by_library = True
        self._connections.add(connection)
        if self._task is None or self._task.done():
            # An empty context, so that the log does not attribute the checks to the caller's message.
            self._task = asyncio.create_task(self._run_checks(), name="watchdog", context=contextvars.Context())

    def discard_pool(self) -> None:
        """Have every connection replaced at its next checkout. Work in progress continues."""
        for connection in self._connections:
            connection.is_discarded = True

    def stop_checks(self) -> None:
        if self._task is not None and not self._task.done():
            self._task.cancel()
            self._close_monitor()
        self._task = None

    async def _run_checks(self) -> None:
        last_problem = None
        try:
            while True:
                await asyncio.sleep(CHECK_INTERVAL_S)
                try:
                    await self._check_engine()
                    last_problem = None
                except Exception as error:
                    if (problem := describe(error)) != last_problem:
                        log.warning("could not check the database connections: %s", problem)
                    last_problem = problem
        finally:
            self._close_monitor()

    async def _check_engine(self) -> None:
        monitor = self._monitor = self._monitor or await self._open_connection()
        try:
            async with asyncio.timeout(CHECK_TIMEOUT_S):
                is_read_only = await monitor.fetch_read_only()
                if not is_read_only:
                    self._close_read_only_connections()
                elif not monitor.is_read_only:
                    self.discard_pool()
                await self._close_hung_connections(monitor)
                await terminate_stalled_backends(monitor, self._collect_closed_tokens())
        except Exception as error:
            if isinstance(error, TimeoutError) or monitor.is_closed():
                # The idle connections took the same route, and each would fail one request.
                self.discard_pool()
                self._close_monitor()
            raise
        if is_read_only:
            # Only a new connection can find out that the URL leads to a primary again.
            self._close_monitor()

    def _close_monitor(self) -> None:
        if self._monitor is not None:
            self._monitor.terminate()
            self._monitor = None

    def _close_read_only_connections(self) -> None:
        for connection in self._connections:
            if connection.is_read_only:
                connection.is_discarded = True
                # The relay keeps its connections checked out. A transaction may finish: the server
                # may have been promoted since the connection was opened.
                if connection.is_used_by_library and not connection.is_closed() and not connection.is_in_transaction():
                    connection.terminate()

    async def _close_hung_connections(self, monitor: MonitoredConnection) -> None:
        # A monitor that fell back to a standby knows nothing about the primary's backends.
        requests = {
            connection: request
            for connection in self._connections
            if connection.is_used_by_library
            and (connection.is_read_only or not monitor.is_read_only)
            and (request := connection.requests.pending)
        }
        if not requests:
            return
        asked_at = time.monotonic()
        backends = [_BusyBackend(*row) for row in await monitor.fetch(_BUSY_BACKENDS, CHECK_INTERVAL_S)]
        for connection, request in requests.items():
            if connection.requests.pending is not request:
                continue
            is_in_progress = _is_in_progress(connection, request, backends, asked_at)
            request.missed_check_count = 0 if is_in_progress else request.missed_check_count + 1
            if request.missed_check_count >= MAX_MISSED_CHECKS:
                log.warning("closed a hung PostgreSQL connection: no backend is working on its request")
                connection.terminate()
                self.discard_pool()

    def _collect_closed_tokens(self) -> list[int]:
        now = time.monotonic()
        self._token_expiries = {token: expiry for token, expiry in self._token_expiries.items() if expiry > now}
        closed = {connection for connection in self._connections if connection.is_closed()}
        self._connections -= closed
        self._token_expiries |= {connection.token: now + _CLOSED_TOKEN_RETENTION_S for connection in closed}
        return list(self._token_expiries)


def _is_in_progress(
    connection: MonitoredConnection, request: PendingRequest, backends: Sequence[_BusyBackend], asked_at: float
) -> bool:
    """Return whether one of `backends`, which were listed after `asked_at`, may be working on `request`."""
    now = time.monotonic()
    request.first_checked_at = request.first_checked_at or now
    if connection.is_discarded:
        # A backend that waits for COPY data is normally healthy, but not after other connections have failed.
        backends = [backend for backend in backends if not backend.is_waiting_for_client]
    if type(connection) is not PooledDriver:
        return any(backend.pid == connection.get_server_pid() for backend in backends)
    # A pooler hides the pid, so match by the transaction's start. A pooler serves its clients in order:
    # the request had left its queue by the time the first check was answered.
    min_age_s = asked_at - request.first_checked_at - _CLOCK_TOLERANCE_S
    max_age_s = now - request.transaction_started_at + _CLOCK_TOLERANCE_S
    return any(age_s is None or min_age_s <= age_s <= max_age_s for _, age_s, _ in backends)
