"""A client that stops responding loses its locks in every protocol state, and a healthy one keeps them."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager
from secrets import token_hex

import asyncpg
import pytest
from sqlalchemy import text

from counterfoil.runtime import connect, open_engine, transaction, watchdog
from counterfoil.runtime.database import open_session_transaction
from counterfoil.runtime.lease import Lease
from counterfoil.runtime.parked import RELAY
from counterfoil.runtime.supervisor import abandon
from tests.managed.secured import changed
from tests.support.services import sql
from tests.support.waiting import eventually

LOCK_ROW = "SELECT value FROM numbers WHERE value = $1 FOR UPDATE"


@pytest.fixture(autouse=True)
async def numbers_table(settings):
    await sql(settings, "CREATE TABLE numbers AS SELECT generate_series(0, 29) AS value")


@asynccontextmanager
async def cancel_on_exit(context):
    """Enter `context`, and leave it as a cancelled task would: with no statement on its connection."""
    value = await context.__aenter__()
    try:
        yield value
    finally:
        await context.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)


async def stall_after_prepare(connection):
    await connection.prepare("SELECT $1::int")
    await asyncio.Future()


async def stall_in_copy(connection):
    async def generate_rows():
        yield b"100\n"
        await asyncio.Future()

    await connection.copy_to_table("numbers", source=generate_rows())


async def stall_while_receiving_rows(connection):
    connection._transport.pause_reading()
    await connection.execute("SELECT repeat('x', 1000000) FROM generate_series(1, 1000)")


async def stall_after_reset_all(connection):
    await connection.execute("RESET ALL")
    await asyncio.Future()


STALLS = (stall_after_prepare, stall_in_copy, stall_while_receiving_rows, stall_after_reset_all)


async def test_stalled_transaction_loses_its_locks_in_every_protocol_state(routed_settings, counterfoil_database):
    # The plain engine has no watchdog, like a frozen process, so only the waiter can end its backends.
    frozen_engine = counterfoil_database.engine
    async with open_engine(routed_settings) as engine, AsyncExitStack() as stack:
        for index, stall in enumerate(STALLS):
            first = await stack.enter_async_context(cancel_on_exit(transaction(frozen_engine, idle_limit_s=1)))
            await first.execute(LOCK_ROW, 2 * index)
            stack.push_async_callback(abandon, asyncio.create_task(stall(first)))
            _, second = await stack.enter_async_context(
                cancel_on_exit(open_session_transaction(frozen_engine, timeout_s=1))
            )
            await second.execute(LOCK_ROW, 2 * index + 1)
            stack.push_async_callback(abandon, asyncio.create_task(stall(second)))
        async with asyncio.timeout(30), transaction(engine) as waiter:
            assert len(await waiter.fetch("SELECT FROM numbers FOR UPDATE")) == 30


async def test_standby_acquires_lease_when_holder_stalls_after_prepare(engine, counterfoil_database):
    holder, standby = Lease(counterfoil_database.engine, RELAY, 1), Lease(engine, RELAY, 1)
    assert await holder.acquire()
    async with cancel_on_exit(holder.transaction()) as connection:
        await connection.prepare("SELECT $1::int")
        # A frozen process does not renew its lease either.
        await abandon(holder._tenure.end())
        async with asyncio.timeout(30):
            await eventually(standby.acquire, "the standby to acquire the lease")
    await holder.release()
    await standby.release()


async def test_autocommit_statement_stalled_after_prepare_does_not_block_ddl(routed_settings):
    async with open_engine(routed_settings) as engine, cancel_on_exit(connect(engine)) as stalled:
        await stalled.prepare("DELETE FROM numbers WHERE value = $1")
        async with asyncio.timeout(30), transaction(engine) as connection:
            assert await connection.execute("ALTER TABLE numbers ADD note text") == "ALTER TABLE"


async def test_transaction_leaves_lock_queue_after_lock_timeout(engine):
    async with transaction(engine) as holder:
        await holder.execute(LOCK_ROW, 0)
        with pytest.raises(asyncpg.LockNotAvailableError):
            async with asyncio.timeout(20), transaction(engine, lock_timeout_s=0.05) as waiter:
                await waiter.execute(LOCK_ROW, 0)


async def test_role_without_privileges_terminates_its_own_stalled_backend_beside_a_superusers(settings, engine):
    role = f"r{token_hex(5)}"
    await sql(settings, f"CREATE ROLE {role} LOGIN PASSWORD 'secret' IN ROLE pg_read_all_stats")
    location = settings.database_url.get_secret_value().rpartition("@")[2]
    try:
        async with (
            open_engine(changed(settings, database_url=f"postgresql://{role}:secret@{location}")) as role_engine,
            cancel_on_exit(transaction(engine, idle_limit_s=1)) as superuser,
            cancel_on_exit(transaction(role_engine, idle_limit_s=1)) as stalled,
        ):
            # Disposing stops the superuser's watchdog, and leaves its checked-out connection open.
            await engine.dispose()
            await superuser.prepare("SELECT $1::int")
            await stalled.execute("SELECT pg_advisory_xact_lock(1)")
            await stalled.prepare("SELECT $1::int")
            async with asyncio.timeout(30), transaction(role_engine) as waiter:
                await waiter.execute("SELECT pg_advisory_xact_lock(1)")
            assert await superuser.fetchval("SELECT 1") == 1
    finally:
        await sql(settings, f"DROP ROLE {role}")


async def test_healthy_transactions_and_application_connections_are_not_terminated(routed_settings, monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_TIMEOUT_S", 60)

    async def run_longer_than_timeout():
        async with open_session_transaction(engine, timeout_s=2) as (_, connection):
            for _ in range(10):
                statement = await connection.prepare("SELECT 1")
                await asyncio.sleep(0.25)
                await statement.fetchval()
            return await connection.fetchval("SELECT 1")

    async def run_long_statement():
        async with open_session_transaction(engine, timeout_s=3600) as (sqlalchemy_connection, _):
            return await sqlalchemy_connection.scalar(text("SELECT 1 FROM pg_sleep(2.5)"))

    async def run_long_autocommit_statement():
        async with connect(engine) as connection:
            return await connection.fetchval("SELECT 1 FROM pg_sleep(2.5)")

    async def run_slow_copy():
        async def generate_rows():
            yield b"100\n"
            await asyncio.sleep(2.5)

        async with open_session_transaction(engine, timeout_s=3600) as (_, connection):
            return int(await connection.copy_to_table("numbers", source=generate_rows()) == "COPY 1")

    async def stall_application_connection():
        async with engine.connect() as sqlalchemy_connection:
            connection = (await sqlalchemy_connection.get_raw_connection()).driver_connection
            statement = await connection.prepare("SELECT 1")
            await asyncio.sleep(2.5)
            return await statement.fetchval()

    async with open_engine(routed_settings) as engine:
        # The application then gets a connection that the library has used before.
        async with transaction(engine, idle_limit_s=1):
            pass
        results = await asyncio.gather(
            stall_application_connection(),
            run_longer_than_timeout(),
            run_long_statement(),
            run_long_autocommit_statement(),
            run_slow_copy(),
        )
    assert results == [1] * 5
