"""Connections through a pooler, where each transaction may meet another server session."""

from typing import Any

from counterfoil.runtime.monitored_connection import Driver, MonitoredConnection


async def is_behind_pooler(driver: Driver) -> bool:
    """A pooler makes up the process id that it greets a client with. Asking prepares no statement."""
    return await driver.execute(f"SELECT WHERE pg_backend_pid() = {driver.get_server_pid()}") == "SELECT 0"


class PooledDriver(MonitoredConnection):
    """Leaves nothing in the server's session. Connect it with `statement_cache_size=0`.

    asyncpg then describes each statement unnamed, and parses it again together with its arguments.
    No Sync comes between the two steps, so the pooler keeps both on one server.
    """

    _server_caps: Any

    async def _get_statement(self, query: str, timeout: float | None, **options: Any) -> Any:  # noqa: ASYNC109
        # A cursor asks for a name even with the cache off, and every process counts its names from 1.
        return await super()._get_statement(query, timeout, **options | {"named": False})

    async def _introspect_types(self, typeoids: Any, timeout: float | None) -> Any:  # noqa: ASYNC109
        # asyncpg turns JIT off for the session around this slow query, and another client would inherit that.
        self._server_caps = self._server_caps._replace(jit=False)
        nested = self.is_in_transaction()
        await self.execute(f"{'SAVEPOINT types' if nested else 'BEGIN'}; SET LOCAL jit = off")
        try:
            found = await super()._introspect_types(typeoids, timeout)  # type: ignore[misc]
            await self.execute("ROLLBACK TO types; RELEASE types" if nested else "ROLLBACK")
        except BaseException:
            # It must not go back to the pool inside a transaction that its caller knows nothing of.
            self.terminate()
            raise
        return found
