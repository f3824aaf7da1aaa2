"""One test's database: its tables, what it enqueues, and delivery to listeners with no Kafka."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import count
from secrets import token_hex
from typing import Any, TypeVar

import asyncpg
from sqlalchemy import MetaData, NullPool
from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker, create_async_engine

from counterfoil.consumers import Consumer
from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.contracts import DEFAULT_TENANT, Message, check_name, event_time, headers_of, seal
from counterfoil.contracts.envelope import Headers
from counterfoil.runtime import LIBRARY_SCHEMA, Driver, connect
from counterfoil.runtime.database_url import target_of
from counterfoil.testing import journal
from counterfoil.testing.delivery import HandedRecord, Outcome, hand_over
from counterfoil.testing.journal import Written
from counterfoil.testing.sandbox import Sandbox, wait_for

T = TypeVar("T")
Tables = MetaData | Callable[["Database"], object]


class Database:
    def __init__(self, sandbox: Sandbox) -> None:
        self.url = sandbox.url
        """As libpq, asyncpg and Counterfoil read it."""
        self.async_url = self.url.replace("://", "+asyncpg://", 1).replace("sslmode=", "ssl=")
        """As SQLAlchemy's `create_async_engine` reads it."""
        self.engine = self._engine("test", poolclass=NullPool)
        """It keeps no connection, so it belongs to no event loop and needs no disposing."""
        self.sessions = async_sessionmaker(self.engine, expire_on_commit=False)
        self._settings = sandbox.settings()
        self._offsets = count()

    def create_tables(self, tables: Tables | None) -> None:
        # The user's come first, since their migrations may be what installs ours.
        if isinstance(tables, MetaData):
            wait_for(self._create_all(tables))
        elif tables is not None and inspect.iscoroutine(work := tables(self)):
            wait_for(work)
        wait_for(LIBRARY_SCHEMA.migrate(self.engine))
        self._ask(lambda driver: driver.execute(journal.INSTALL))

    @contextmanager
    def recording(self) -> Iterator[Written]:
        """Afterwards holds what was enqueued and scheduled by the transactions that committed meanwhile."""
        written, mark = Written(), self._ask(journal.mark)
        try:
            yield written
        finally:
            written._entries = self._ask(lambda driver: journal.since(driver, mark))

    async def deliver(
        self, consumer: Consumer, message: Message, *, operation: str | None = None, tenant: str = DEFAULT_TENANT
    ) -> Outcome:
        """One attempt, by the code of live delivery. Without `operation` the message is a new operation."""
        async with consumer.lifespan():
            return await self._deliver(consumer, *_wire(message, operation, tenant))

    async def deliver_twice(
        self, consumer: Consumer, message: Message, *, operation: str | None = None, tenant: str = DEFAULT_TENANT
    ) -> tuple[Outcome, Outcome]:
        """The same record again, as after a crash or a rebalance."""
        wire = _wire(message, operation, tenant)
        async with consumer.lifespan():
            return await self._deliver(consumer, *wire), await self._deliver(consumer, *wire)

    async def deliver_record(
        self, consumer: Consumer, topic: str, value: bytes | None, *, key: bytes | None = None, headers: Headers = ()
    ) -> Outcome:
        """Bytes as another producer wrote them."""
        async with consumer.lifespan():
            return await self._deliver(consumer, topic, key, value, headers)

    async def _deliver(
        self, consumer: Consumer, topic: str, key: bytes | None, value: bytes | None, headers: Headers
    ) -> Outcome:
        offset, now_ms = next(self._offsets), time.time_ns() // 1_000_000
        record = HandedRecord(self._settings.topic_prefix + topic, offset, now_ms, key, value, list(headers))
        engine = self._engine(writer := f"delivery {offset}")
        try:
            return await hand_over(Processor(consumer, engine, self._settings, uses_kafka=False), record, writer)
        finally:
            await engine.dispose()

    def _engine(self, writer: str, **options: Any) -> AsyncEngine:
        target, named = target_of(self.url), {journal.WRITER: writer}
        opener = partial(asyncpg.connect, target.dsn, ssl=target.tls_context(), server_settings=named)
        return create_async_engine("postgresql+asyncpg://", async_creator=opener, **options)

    async def _create_all(self, metadata: MetaData) -> None:
        async with self.engine.begin() as connection:
            await connection.run_sync(metadata.create_all)

    def _ask(self, question: Callable[[Driver], Awaitable[T]]) -> T:
        async def ask() -> T:
            async with connect(self.engine) as driver:
                return await question(driver)

        return wait_for(ask())


def _wire(message: Message, operation: str | None, tenant: str) -> tuple[str, bytes | None, bytes | None, Headers]:
    id = token_hex(16)
    key = id if operation is None else check_name("operation", operation)
    sealed = seal(message, id, "test", event_time(datetime.now(UTC)), check_name("tenant", tenant), key)
    return sealed.topic, sealed.key, sealed.data, headers_of(sealed.attributes)
