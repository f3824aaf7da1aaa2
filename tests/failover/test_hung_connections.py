"""Connections whose packets are dropped are replaced, with no timeout of the caller's."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Policy, running
from counterfoil.runtime import connect, is_unreachable, open_engine, transaction
from counterfoil.runtime.database import open_session_transaction
from tests.console.visitor import Visitor
from tests.failover.network import get_database_port, open_proxy, replace_ports
from tests.support.sending import commit, orders
from tests.support.services import served, sql
from tests.support.shop import Order, effects, prepare, write_effect
from tests.support.waiting import eventually


async def test_hung_transaction_fails_as_unreachable_and_its_locks_are_freed(routed_settings, proxy):
    async def run_hung_transaction():
        async with open_session_transaction(engine, timeout_s=3600) as (sqlalchemy_connection, connection):
            await connection.execute("SELECT pg_advisory_xact_lock(1)")
            proxy.drop_open_connections()
            await sqlalchemy_connection.execute(text("SELECT 1"))

    async with asyncio.timeout(30), open_engine(replace_ports(routed_settings, proxy.port)) as engine:
        with pytest.raises(Exception, match="closed") as raised:
            await run_hung_transaction()
        assert is_unreachable(raised.value)
        async with transaction(engine) as connection:
            await connection.execute("SELECT pg_advisory_xact_lock(1)")


async def test_one_hung_connection_is_closed_while_another_finishes_its_statement(routed_settings, proxy):
    async with (
        asyncio.timeout(30),
        open_engine(replace_ports(routed_settings, proxy.port)) as engine,
        connect(engine) as hung,
    ):
        proxy.drop_open_connections()
        async with connect(engine) as healthy:
            slow_statement = asyncio.create_task(healthy.fetchval("SELECT 1 FROM pg_sleep(1.5)"))
            with pytest.raises(Exception, match="closed"):
                await hung.fetchval("SELECT 1")
            assert await slow_statement == 1


async def test_idle_connections_are_replaced_before_a_request_uses_them(routed_settings, proxy):
    async def count_links(minimum):
        return len(proxy.links) >= minimum

    async with asyncio.timeout(60), open_engine(replace_ports(routed_settings, proxy.port)) as engine:
        async with AsyncExitStack() as stack:
            for _ in range(3):
                await stack.enter_async_context(connect(engine))
        await eventually(lambda: has_completed_check(routed_settings), "the watchdog's first check")
        proxy.drop_open_connections()
        link_count = len(proxy.links)
        await eventually(lambda: count_links(link_count + 1), "the watchdog to reconnect", 30)
        # One discarded connection stays in the pool, and must not delay disposing the engine.
        for _ in range(2):
            async with connect(engine) as connection:
                assert await connection.fetchval("SELECT 1") == 1


async def has_completed_check(settings):
    return await sql(
        settings, "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query LIKE '_WITH candidates%'"
    )


async def test_relay_consumers_gateway_and_console_recover_from_hung_connections(settings, engine):
    consumer = Consumer("billing")

    @consumer.listener(policy=Policy(deadline_s=3600))
    async def record_order(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)

    async def has_applied(count):
        return len(await effects(engine)) == count

    async def propose_credit():
        return (await acme.propose("after")).is_success

    async def load_console_page():
        return (await console.get("/operations")).status == 200

    await prepare(engine, settings)
    async with open_proxy(get_database_port(settings)) as proxy:
        proxied_settings = replace_ports(settings, proxy.port)
        async with served(proxied_settings) as acme, running(consumer, settings=proxied_settings):
            console = Visitor(acme.http)
            assert "Sign out" in await console.sign_in(acme.keys["operator"].key)
            await acme.open()
            await acme.credit("before")
            await commit(engine, orders("a", 1))
            await eventually(lambda: has_applied(1), "the first order")
            proxy.drop_open_connections()
            await commit(engine, orders("a", 2))
            await asyncio.gather(
                eventually(propose_credit, "the gateway"), eventually(load_console_page, "the console")
            )
            assert (await acme.credit("after"))["status"] == "fulfilled"
            await eventually(lambda: has_applied(2), "the second order")
            assert await acme.balance() == 5000
