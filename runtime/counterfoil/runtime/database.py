"""Engines, the driver's own connections, and which errors are nobody's fault."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
from sqlalchemy import event, exc
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine, create_async_engine

from counterfoil.runtime.connector import Connector
from counterfoil.runtime.connector import Unreachable as Unreachable
from counterfoil.runtime.database_url import target_of
from counterfoil.runtime.monitored_connection import Driver as Driver
from counterfoil.runtime.pooler import PooledDriver
from counterfoil.runtime.settings import Settings
from counterfoil.runtime.stalled_backends import build_timeout_label, build_token_label
from counterfoil.runtime.watchdog import Watchdog

# An SQL expression that makes the current transaction's commit wait for the disk. Stronger settings stay.
COMMIT_DURABLY = (
    "CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END"
)

# A prepared statement keeps its plan until the next ANALYZE. One made while a table was
# nearly empty would scan it whole all through the burst that fills it.
USE_INDEXES = "SET LOCAL enable_seqscan = off; SET LOCAL plan_cache_mode = force_generic_plan; SET LOCAL jit = off"
PLAN_AS_USUAL = "SET LOCAL enable_seqscan TO DEFAULT; SET LOCAL plan_cache_mode TO DEFAULT; SET LOCAL jit TO DEFAULT"

_READ_ONLY = "25006"
_CONTENTION = ("40001", "40P01")
# Connection lost, disk full, out of memory or connections, shutting down, I/O error, now a standby.
_OUTAGE = ("08", "53100", "53200", "53300", "57P", "58", _READ_ONLY, "25P03")
# What the drivers raise for a connection that was refused, lost or too slow. TimeoutError is an OSError.
_LOST = (OSError, asyncpg.InterfaceError, asyncpg.InternalClientError, exc.InterfaceError, exc.TimeoutError)
# The database is closed to connections, or absent, as it is during a restore.
_CLOSED = ("55000", "3D000")


def create_engine(settings: Settings, *, reserved: int = 0) -> AsyncEngine:
    """Create an engine with a pool of 20 connections, plus `reserved` for work that holds one for long.

    Once the library uses the engine, a `Watchdog` keeps one more connection until the engine is disposed.
    """
    connector = Connector(target_of(settings.database_url.get_secret_value()))
    watchdog = Watchdog(connector.open_connection)
    engine = create_async_engine(
        "postgresql+asyncpg://",
        async_creator=connector.open_connection,
        pool_size=10 + reserved,
        max_overflow=10,
        hide_parameters=True,
    )

    @event.listens_for(engine.sync_engine, "connect")
    def describe_each_time(connection: Any, *_: object) -> None:
        # The server cannot tell us that an unnamed statement's types have changed since we cached them,
        # and would read a bigint's bytes as the numeric that the column has become.
        if type(connection.driver_connection) is PooledDriver:
            connection._prepared_statement_cache = None

    @event.listens_for(engine.sync_engine, "connect")
    def attach_watchdog(_: object, record: Any) -> None:
        record.info[Watchdog] = watchdog

    @event.listens_for(engine.sync_engine, "checkout")
    def replace_if_closed(connection: Any, *_: object) -> None:
        if connection.driver_connection.is_closed() or connection.driver_connection.is_discarded:
            raise exc.DisconnectionError

    @event.listens_for(engine.sync_engine, "close")
    def terminate_if_discarded(connection: Any, *_: object) -> None:
        # SQLAlchemy's own close would wait for a server that may be unreachable.
        if connection.driver_connection.is_discarded:
            connection.driver_connection.terminate()

    @event.listens_for(engine.sync_engine, "checkin")
    def end_library_use(connection: Any, *_: object) -> None:
        if connection is not None:
            connection.driver_connection.is_used_by_library = False

    @event.listens_for(engine.sync_engine, "engine_disposed")
    def stop_watchdog(*_: object) -> None:
        watchdog.stop_checks()

    return engine


@asynccontextmanager
async def open_engine(settings: Settings, *, reserved: int = 0) -> AsyncIterator[AsyncEngine]:
    engine = create_engine(settings, reserved=reserved)
    try:
        yield engine
    finally:
        await engine.dispose()


@asynccontextmanager
async def connect_both(engine: AsyncEngine) -> AsyncIterator[tuple[AsyncConnection, Driver]]:
    """A pooled connection and the driver's connection under it.

    SQLAlchemy sends BEGIN with its first statement; until then the driver's statements autocommit.
    """
    async with engine.connect() as connection:
        raw_connection = await connection.get_raw_connection()
        driver: Any = raw_connection.driver_connection
        # An engine that create_engine did not make has none.
        watchdog: Watchdog | None = raw_connection.info.get(Watchdog)
        if watchdog is not None:
            watchdog.watch_connection(driver)
        try:
            yield connection, driver
        except BaseException as error:
            if watchdog is not None and has_sqlstate(error, _READ_ONLY):
                watchdog.discard_pool()
            # SQLAlchemy does not see what befalls the driver, and a rollback on a silent socket would hang.
            if isinstance(error, asyncio.CancelledError | TimeoutError) or driver.is_closed():
                driver.terminate()
                await connection.invalidate()
            raise


@asynccontextmanager
async def connect(engine: AsyncEngine) -> AsyncIterator[Driver]:
    """A pooled driver connection on which every statement commits by itself.

    Use `transaction` for a write, or have the statement evaluate `COMMIT_DURABLY`.
    """
    async with connect_both(engine) as (_, driver):
        yield driver


@asynccontextmanager
async def transaction(
    engine: AsyncEngine, *, idle_limit_s: float = 30, lock_timeout_s: float | None = None, one_snapshot: bool = False
) -> AsyncIterator[Driver]:
    """A durable transaction that is ended if this process stalls for `idle_limit_s` while holding its locks.

    Pass `lock_timeout_s` where one process runs many transactions that want the same lock. If it
    stalls, each of them would otherwise get the lock in turn and hold it for `idle_limit_s`.
    """
    level = "REPEATABLE READ" if one_snapshot else "READ COMMITTED"
    begin = f"BEGIN ISOLATION LEVEL {level}; {USE_INDEXES}"
    if lock_timeout_s is not None:
        begin += f"; SET LOCAL lock_timeout = {math.ceil(lock_timeout_s * 1000)}"
    async with connect(engine) as driver:
        try:
            await driver.execute(f"{begin}; {_build_safeguards(idle_limit_s)}{_build_connection_label(driver)}")
            yield driver
        except Exception:
            if not driver.is_closed():
                await driver.execute("ROLLBACK")
            raise
        await driver.execute("COMMIT")


@asynccontextmanager
async def open_session_transaction(
    engine: AsyncEngine, *, timeout_s: float
) -> AsyncIterator[tuple[AsyncConnection, Driver]]:
    """Begin a transaction that an `AsyncSession` can join, at the database's default isolation level.

    `build_local_settings(timeout_s)` and `USE_INDEXES` are applied. The caller commits through the
    `AsyncConnection`; otherwise the transaction is rolled back.
    """
    async with connect_both(engine) as (connection, driver):
        await connection.begin()
        # SQLAlchemy would defer BEGIN until its own first statement, which costs another round trip.
        adapter: Any = (await connection.get_raw_connection()).dbapi_connection
        await adapter._start_transaction()
        await driver.execute(f"{USE_INDEXES}; {build_local_settings(timeout_s)}{_build_connection_label(driver)}")
        yield connection, driver


def build_local_settings(timeout_s: float) -> str:
    """Return the statements that make the current transaction durable and bound how long it can stall.

    `timeout_s` limits each statement and each gap between two statements, not the whole transaction.
    The statements take no parameters, and can be repeated in one transaction, as after `RESET ALL`.
    """
    return f"SET LOCAL statement_timeout = {math.ceil(timeout_s * 1000)}; {_build_safeguards(timeout_s)}"


def build_local_timeouts(timeout_s: float) -> str:
    """Return the part of `build_local_settings` that must be in force again at once after `RESET ALL`."""
    timeout_ms = math.ceil(timeout_s * 1000)
    return f"SET LOCAL statement_timeout = {timeout_ms}; SET LOCAL idle_in_transaction_session_timeout = {timeout_ms}"


def _build_safeguards(timeout_s: float) -> str:
    """Return the statements that bound a stall of the client and make the commit durable. The last is a SELECT."""
    timeout_ms = math.ceil(timeout_s * 1000)
    return (
        f"SET LOCAL idle_in_transaction_session_timeout = {timeout_ms};"
        f" SELECT {COMMIT_DURABLY}, {build_timeout_label(timeout_ms)}"
    )


def _build_connection_label(connection: Driver) -> str:
    """Return a further column for the SELECT of `_build_safeguards`, if a watchdog monitors `connection`."""
    # Not isinstance(), which asyncpg's metaclass makes true for every subclass of its connection.
    token: int | None = getattr(connection, "token", None)
    return "" if token is None else f", {build_token_label(token)}"


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, its chain of causes, and the members of every exception group among them, depth first."""
    seen: set[int] = set()
    stack = [error]
    while stack:
        if (cause := stack.pop()) is None or id(cause) in seen:
            continue
        seen.add(id(cause))
        yield cause
        stack.append(cause.__cause__ or cause.__context__)
        if isinstance(cause, BaseExceptionGroup):
            stack.extend(reversed(cause.exceptions))


def has_sqlstate(error: BaseException, *prefixes: str) -> bool:
    return any(str(getattr(cause, "sqlstate", "")).startswith(prefixes) for cause in causes(error))


def is_contention(error: BaseException) -> bool:
    """A deadlock or serialization failure: the same work succeeds when tried again."""
    return has_sqlstate(error, *_CONTENTION)


def is_outage(error: BaseException) -> bool:
    """PostgreSQL said that it cannot serve anybody just now."""
    return has_sqlstate(error, *_OUTAGE)


def is_unreachable(error: BaseException) -> bool:
    """No answer could be had from the database, whether or not it said why."""
    invalidated = isinstance(error, exc.DBAPIError) and error.connection_invalidated
    closed = getattr(getattr(error, "orig", error), "sqlstate", None) in _CLOSED
    return invalidated or closed or isinstance(error, _LOST) or is_outage(error)


def storable(text: str, limit: int = 4000) -> str:
    """Any text as PostgreSQL accepts it: NUL and lone surrogates become escapes."""
    return text[:limit].replace("\0", "\\x00").encode(errors="backslashreplace").decode()
