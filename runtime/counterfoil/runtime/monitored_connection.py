"""The asyncpg connection class of our engines, which records what the watchdog needs to know about it."""

import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import asyncpg

if TYPE_CHECKING:
    Driver = asyncpg.Connection[asyncpg.Record]
else:
    Driver = asyncpg.Connection

# Prefixed to our autocommit statements, so that pg_stat_activity tells them from the application's.
STATEMENT_LABEL = "/* counterfoil */ "

# The methods of asyncpg's protocol that wait for the server. SQLAlchemy reaches them through prepared
# statements, not through the connection. copy_out is omitted, because it also waits for its caller's sink.
_REQUEST_METHODS = (
    *("query", "prepare", "bind", "execute", "bind_execute", "bind_execute_many"),
    *("copy_in", "close_statement", "close_portal"),
)


@dataclass(slots=True)
class PendingRequest:
    """A request that the server has not answered yet. Times are from `time.monotonic()`."""

    transaction_started_at: float
    first_checked_at: float | None = None
    missed_check_count: int = 0
    """Consecutive checks in which no backend was working on the request."""


class RequestTracker:
    """Wraps the request methods of one asyncpg protocol, and holds the request in progress as `pending`."""

    def __init__(self, protocol: Any) -> None:
        self.pending: PendingRequest | None = None
        self._transaction_started_at = 0.0
        self._is_in_transaction = protocol.is_in_transaction
        for name in _REQUEST_METHODS:
            setattr(protocol, name, self._wrap_method(getattr(protocol, name)))

    def _wrap_method(self, send: Callable[..., Awaitable[Any]]) -> Callable[..., Awaitable[Any]]:
        async def send_tracked(*args: Any, **kwargs: Any) -> Any:
            if self.pending is not None:
                # asyncpg rejects a concurrent request, and that must not clear the first one.
                return await send(*args, **kwargs)
            if not self._is_in_transaction():
                self._transaction_started_at = time.monotonic()
            self.pending = PendingRequest(self._transaction_started_at)
            try:
                return await send(*args, **kwargs)
            finally:
                self.pending = None

        return send_tracked


class MonitoredConnection(Driver):
    """A connection that the watchdog may close, but only while `is_used_by_library` is set."""

    _protocol: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.requests = RequestTracker(self._protocol)
        self.token = secrets.randbits(31)
        """Identifies this connection's transaction on the server, also through a pooler."""
        self.is_read_only = False
        """Whether the server was read-only when the connection was opened."""
        self.is_discarded = False
        """Whether the pool must replace the connection at its next checkout."""
        self.is_used_by_library = False
        """Whether it is checked out through `connect_both`, and not by an application that shares the engine."""

    async def fetch_read_only(self) -> bool:
        """Return whether the server is a standby or defaults to read-only transactions. Prepares no statement."""
        return await self.execute("SELECT WHERE current_setting('transaction_read_only') = 'on'") == "SELECT 1"

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:  # noqa: ASYNC109
        if self.is_used_by_library and not self.is_in_transaction():
            query = STATEMENT_LABEL + query
        return await super()._get_statement(query, timeout, **options)  # type: ignore[misc]
