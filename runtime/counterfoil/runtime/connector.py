"""Opens a connection to the writable server among the hosts of a database URL."""

import asyncio
from ssl import SSLCertVerificationError

import asyncpg

from counterfoil.contracts import CounterfoilError
from counterfoil.runtime.database_url import Target
from counterfoil.runtime.monitored_connection import MonitoredConnection
from counterfoil.runtime.pooler import PooledDriver, is_behind_pooler
from counterfoil.runtime.supervisor import describe

CONNECT_TIMEOUT_S = 10.0
# A host that has not answered after this long keeps its attempt, and the next host is tried beside it.
NEXT_HOST_DELAY_S = 1.0

# InternalClientError includes a host that does not match target_session_attrs.
_CONNECT_ERRORS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)


class Unreachable(CounterfoilError, ConnectionError):
    pass


class Connector:
    """Tries the hosts in order, beginning with the one that was last found writable."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._dsns = list(target.host_dsns)
        self._pooled_dsns = set(target.host_dsns if target.pooled else ())

    async def open_connection(self) -> MonitoredConnection:
        """Connect to a writable host, or else to a read-only one, which still serves `status` and `doctor`.

        Raises:
            Unreachable: No host accepted a connection within `CONNECT_TIMEOUT_S`.
        """
        attempts: dict[asyncio.Task[MonitoredConnection], str] = {}
        chosen = None
        try:
            chosen = await self._race_hosts(attempts)
            return chosen.result()
        finally:
            for attempt in attempts.keys() - {chosen}:
                attempt.cancel()
                attempt.add_done_callback(_close_unused_connection)

    async def _race_hosts(
        self, attempts: dict[asyncio.Task[MonitoredConnection], str]
    ) -> asyncio.Task[MonitoredConnection]:
        """Return the attempt whose connection to use. Each attempt is added to `attempts`, with its DSN."""
        untried = list(self._dsns)
        running: set[asyncio.Task[MonitoredConnection]] = set()
        while untried or running:
            if untried:
                attempt = asyncio.create_task(self._connect_to_host(untried[0]))
                attempts[attempt] = untried.pop(0)
                running.add(attempt)
            delay_s = NEXT_HOST_DELAY_S if untried else None
            finished, running = await asyncio.wait(running, timeout=delay_s, return_when=asyncio.FIRST_COMPLETED)
            for attempt in finished:
                if attempt.exception() is None and attempt.result().is_read_only == self._target.prefers_standby:
                    self._dsns.remove(attempts[attempt])
                    self._dsns.insert(0, attempts[attempt])
                    return attempt
        errors = []
        for attempt in attempts:
            if (error := attempt.exception()) is None:
                return attempt
            if not isinstance(error, _CONNECT_ERRORS):
                raise error
            errors.append(error)
        reasons = "; ".join(dict.fromkeys(map(_explain_error, errors)))
        raise Unreachable(f"could not connect to PostgreSQL at {self._target.where}: {reasons}") from errors[0]

    async def _connect_to_host(self, dsn: str) -> MonitoredConnection:
        connection = None
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                tls = self._target.tls_context()
                if dsn not in self._pooled_dsns:
                    connection = await asyncpg.connect(dsn, ssl=tls, connection_class=MonitoredConnection)
                    if await is_behind_pooler(connection):
                        self._pooled_dsns.add(dsn)
                        connection.terminate()
                        connection = None
                if connection is None:
                    connection = await asyncpg.connect(
                        dsn, ssl=tls, connection_class=PooledDriver, statement_cache_size=0
                    )
                connection.is_read_only = await connection.fetch_read_only()
                return connection
        except BaseException:
            if connection is not None:
                connection.terminate()
            raise


def _close_unused_connection(attempt: asyncio.Task[MonitoredConnection]) -> None:
    if not attempt.cancelled() and attempt.exception() is None:
        attempt.result().terminate()


def _explain_error(error: BaseException) -> str:
    match error:
        case SSLCertVerificationError():
            return f"its certificate is not trusted ({error.verify_message}). Check the URL's host and sslrootcert"
        case FileNotFoundError():
            return "no such file. Check the URL's sslrootcert, sslcert and sslkey, or its socket"
    return describe(error)
