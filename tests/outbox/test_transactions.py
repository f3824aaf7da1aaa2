"""An enqueued message commits with the caller's writes, and durably."""

import asyncio
from datetime import UTC, datetime, timedelta, timezone

import pytest
from sqlalchemy import Select, insert, select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from counterfoil.consumers.effects import schedule
from counterfoil.outbox import EnqueueError, enqueue, enqueue_many
from counterfoil.runtime import open_engine
from tests.outbox.test_producers import Said, Speaker, transaction_of
from tests.support.bank import Payout
from tests.support.shop import rows

COUNT_ROWS = """
SELECT (SELECT count(*) FROM speakers),
       (SELECT count(*) FROM counterfoil.outbox) + (SELECT count(*) FROM counterfoil.effects)
"""
WRITERS = {
    "enqueue": lambda transaction: enqueue(transaction, Said(who="x")),
    "enqueue_many": lambda transaction: enqueue_many(transaction, [Said(who="x"), Said(who="y")]),
    "schedule": lambda transaction: schedule(transaction, Payout(), operation="payout-1"),
    "sql": lambda transaction: transaction.execute(text("SELECT counterfoil.enqueue('said', '{}')")),
}


@pytest.fixture
async def other_engine(settings, engine):
    await rows(engine, "CREATE TABLE speakers (who text PRIMARY KEY)")
    async with open_engine(settings) as opened:
        yield opened


def create_routing_session(choose_engine):
    class RoutingSession(Session):
        def get_bind(self, mapper=None, clause=None, **_):
            return choose_engine(mapper, clause).sync_engine

    return AsyncSession(sync_session_class=RoutingSession)


async def test_session_that_routes_writes_to_another_connection_commits_nothing(engine, other_engine):
    async def add_row(session):
        session.add(Speaker(who="x"))

    async def insert_row(session):
        await session.execute(insert(Speaker).values(who="x"))

    async def run_transaction(*steps):
        session = create_routing_session(lambda mapper, _: other_engine if mapper else engine)
        async with session, session.begin():
            for step in steps:
                await step(session)

    for write_message in (WRITERS["enqueue"], WRITERS["schedule"]):
        for write_row in (add_row, insert_row):
            for steps in ((write_row, write_message), (write_message, write_row)):
                with pytest.raises(EnqueueError, match="wrote on a second connection"):
                    await run_transaction(*steps)
    assert await rows(engine, COUNT_ROWS) == [(0, 0)]


async def test_session_with_no_default_bind_is_refused(engine):
    async with create_routing_session(lambda mapper, _: {Speaker: engine}[mapper.class_]) as session, session.begin():
        with pytest.raises(EnqueueError, match="no bind without a mapper"):
            await enqueue(session, Said(who="x"))


@pytest.mark.parametrize("reads_from_replica", [False, True])
async def test_session_that_writes_on_one_connection_is_accepted(engine, other_engine, reads_from_replica):
    def choose_engine(_, clause):
        return other_engine if reads_from_replica and isinstance(clause, Select) else engine

    async with create_routing_session(choose_engine) as session:
        async with session.begin():
            await session.execute(select(Speaker))
            session.add(Speaker(who="before"))
            await enqueue(session, Said(who="x"))
            session.add(Speaker(who="after"))
        # The restriction ends with the transaction that enqueued.
        async with session.begin():
            connection = await session.connection({"bind": other_engine.sync_engine})
            await connection.execute(insert(Speaker).values(who="later"))
    assert await rows(engine, COUNT_ROWS) == [(3, 1)]


async def test_synchronous_commit_is_enabled_for_the_transaction_and_never_weakened(engine):
    show_setting = text("SHOW synchronous_commit")
    async with engine.connect() as connection:
        for configured, expected in (("off", "on"), ("local", "local"), ("remote_apply", "remote_apply")):
            await connection.execute(text(f"SET synchronous_commit = {configured}"))
            await connection.commit()
            for name, write in WRITERS.items():
                await connection.begin()
                await write(connection)
                assert await connection.scalar(show_setting) == expected, name
                await connection.commit()
                assert await connection.scalar(show_setting) == configured, name
                await connection.rollback()


async def test_synchronous_commit_is_enabled_in_django_transaction(settings, engine):
    def read_setting_after_enqueue():
        with transaction_of("django", settings) as connection, connection.cursor() as cursor:
            cursor.execute("SET LOCAL synchronous_commit = off")
            enqueue(connection, Said(who="x"))
            return cursor.execute("SHOW synchronous_commit").fetchone()

    assert await asyncio.to_thread(read_setting_after_enqueue) == ("on",)


async def test_extreme_due_time_in_the_past_means_now(engine):
    async with engine.begin() as connection:
        await enqueue(connection, Said(who="x"), after=timedelta.min)
        await enqueue(connection, Said(who="x"), at=datetime.min.replace(tzinfo=timezone(timedelta(hours=5))))
        await enqueue(connection, Said(who="x"), at=datetime(9998, 12, 31, tzinfo=UTC))
    assert await rows(engine, "SELECT delayed FROM counterfoil.outbox ORDER BY id") == [(False,), (False,), (True,)]
