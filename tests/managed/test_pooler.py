import asyncio
import logging
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, running
from counterfoil.consumers.admin import replay
from counterfoil.gateway import Actions
from counterfoil.outbox import Relay
from counterfoil.outbox.scanner import ServerChanged
from counterfoil.runtime import LIBRARY_SCHEMA, connect, ensure_topics, open_engine, transaction
from counterfoil.system import verify
from counterfoil.system.doctor import examine
from counterfoil.testing import FaultyProvider
from tests.managed.bouncer import bouncer_before
from tests.managed.secured import changed
from tests.support import bank
from tests.support.delivery import process_events
from tests.support.sending import commit, drain, first_deliveries, orders, sent
from tests.support.services import item, served, sql
from tests.support.shop import Order, billing, caught_up, effects, finish, order, prepare, rows
from tests.support.waiting import eventually

# After SET LOCAL and RESET ALL in one transaction, a setting has its default value with source 'session'.
LEFT_IN_SESSION = """
SELECT name FROM pg_prepared_statements UNION ALL SELECT name FROM pg_cursors WHERE name <> ''
UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
    AND name NOT IN ('client_encoding', 'application_name') AND setting <> reset_val
"""


@pytest.fixture
def bouncer(settings):
    with bouncer_before(changed(settings, lease_s=10, session_timeout_s=10)) as started:
        yield started


async def left_on_any_server(engine, servers=20):
    """Open transactions pin one server each."""
    async with AsyncExitStack() as stack:
        drivers = [await stack.enter_async_context(connect(engine)) for _ in range(servers)]
        for driver in drivers:
            await stack.enter_async_context(driver.transaction())
        return [row[0] for driver in drivers for row in await driver.fetch(LEFT_IN_SESSION)]


async def test_the_whole_pipeline_on_default_settings(bouncer, monkeypatch, caplog):
    settings = bouncer.settings
    with FaultyProvider(deduplicates=False) as provider:
        monkeypatch.setenv("BANK_URL", provider.url)
        async with (
            served(settings, actions=Actions([bank.pay_out]), providers=[bank.bank]) as acme,
            open_engine(settings) as engine,
        ):
            await prepare(engine, settings)
            await acme.open()
            async with running(billing, settings=settings):
                # Enough of each to be written by COPY.
                await commit(engine, orders("a", *range(100)) + orders("b", 1, note="fail once"))
                batch = [item(f"k{number}", amount_minor=1) for number in range(200)]
                answers = await asyncio.gather(acme.batch(batch), acme.batch(batch), acme.credit("single"))
                for result in answers[0].json()["results"][::20]:
                    assert (await acme.outcome(result["intent"]["id"]))["status"] == "fulfilled"
                payout = await acme.submit("p", {"action": "pay_out", "params": {"amount_minor": 5}})
                assert (await acme.outcome(payout.json()["id"]))["status"] == "fulfilled"
                for consumer in ("billing", "ledger", "gateway"):
                    await caught_up(engine, settings, consumer)
            assert (await acme.balance(), len(provider.effects)) == (2700, 1)

    async with open_engine(settings) as engine:
        assert (await finish(replay(billing, engine, settings))).tally.duplicate == 101
        applied = await effects(engine)
        applied.remove("b-1")
        assert applied == [f"a-{number}" for number in range(100)]
        report = await verify(settings)
        assert (report.violations, report.entries) == ([], 201)
        assert "through a pooler" in [each.detail for each in await examine(settings) if each.level == "ok"]
        assert await left_on_any_server(engine) == []
    assert [
        each.message for each in caplog.records if each.levelno >= logging.WARNING and "again after" in each.msg
    ] == []


async def test_a_failover_behind_the_pooler_deletes_nothing_unsent(bouncer, engine, elsewhere):
    settings = changed(bouncer.settings, lease_s=600)
    await ensure_topics(settings, ["orders"])
    async with open_engine(settings) as pooled, open_engine(elsewhere) as other:
        await LIBRARY_SCHEMA.migrate(other)
        # Both servers give their rows the ids 1 and 2.
        await commit(engine, orders("old", 1, 2))
        await commit(other, orders("new", 1, 2))
        relay = Relay(pooled, settings)
        await drain(relay)
        bouncer.point_at(elsewhere)

        async def switched():
            started = "SELECT pg_postmaster_start_time()"
            return await rows(pooled, started) == await rows(other, started)

        await eventually(switched)
        with pytest.raises(ServerChanged) as raised:
            await drain(relay)
        await relay.recover(raised.value)
        await drain(relay)
        await relay.close()
    assert first_deliveries(await sent(settings, 4)) == {"old": [1, 2], "new": [1, 2]}


@pytest.fixture
def told(settings):
    """Takes PostgreSQL itself for a pooler, so these tests need none."""
    return changed(settings, database_url=f"{settings.database_url.get_secret_value()}?pgbouncer=true")


async def test_only_direct_connections_keep_prepared_statements(settings, told):
    for each, keeps in ((settings, True), (told, False)):
        async with open_engine(each) as engine:
            async with transaction(engine) as driver:
                numbers = driver.cursor("SELECT unnest($1::bigint[])", [1, 2, 3], prefetch=2)
                # While the cursor lives: asyncpg removes its statement afterwards, on whichever server it then meets.
                beside = "SELECT -$1::int, count(*) > 0 FROM pg_prepared_statements"
                seen = [tuple(await driver.fetchrow(beside, row[0])) async for row in numbers]
                assert seen == [(-1, keeps), (-2, keeps), (-3, keeps)]
            assert bool(await left_on_any_server(engine, 1)) == keeps


async def test_a_column_that_changes_its_type_gets_the_right_amount(told):
    await sql(told, "CREATE TABLE amounts (amount bigint)")
    async with open_engine(told) as engine:
        for _ in range(2):
            async with engine.begin() as connection:
                await connection.execute(text("INSERT INTO amounts VALUES (:amount)"), {"amount": 2500})
            await sql(told, "ALTER TABLE amounts ALTER amount TYPE numeric")
    assert await sql(told, "TABLE amounts") == [(2500,), (2500,)]


async def test_every_listener_call_has_the_time_zone_of_the_url(engine, bouncer):
    consumer, time_zones = Consumer("billing"), []

    @consumer.listener
    async def record_time_zone(message: Order, session: AsyncSession) -> None:
        time_zones.append(await session.scalar(text("SHOW TimeZone")))

    url = bouncer.settings.database_url.get_secret_value()
    database = SimpleNamespace(url=f"{url}{'&' if '?' in url else '?'}TimeZone=Asia/Tokyo")
    await process_events(database, consumer, order("a", 1), order("a", 2))
    assert time_zones == ["Asia/Tokyo"] * 2
