"""Python and SQL `enqueue` under the context that a consumer sets for a listener call."""

from contextlib import asynccontextmanager

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from counterfoil.contracts import Message, headers_of
from counterfoil.outbox import enqueue
from counterfoil.outbox.joining import HAS_UNDERIVED_KEY_SQL, LISTENER_CONTEXT, ListenerContext


class Shipped(Message, type="shipped"):
    pass


class Billed(Message, type="billed"):
    pass


@asynccontextmanager
async def open_listener_call(engine, context):
    """Yield a connection with `context` set. Its transaction is rolled back."""
    async with engine.connect() as connection:
        await connection.exec_driver_sql(context.build_sql())
        connection.info[LISTENER_CONTEXT] = context
        try:
            yield connection
        finally:
            del connection.info[LISTENER_CONTEXT]


async def enqueue_with_sql(connection, message, **options):
    arguments = "".join(f", {name} => :{name}" for name in options)
    statement = text(f"SELECT counterfoil.enqueue(:type, '{{}}'{arguments})")
    return await connection.scalar(statement, {"type": type(message).__name__.lower()} | options)


async def fetch_headers(connection, *names):
    packed_rows = await connection.scalars(text("SELECT attributes FROM counterfoil.outbox ORDER BY id"))
    return [tuple(dict(headers_of(packed))[name].decode() for name in names) for packed in packed_rows]


async def test_identities_depend_only_on_operation_api_type_and_index(engine):
    async def run_call(operation_id, messages):
        async with open_listener_call(engine, ListenerContext("acme", "shop", True, operation_id)) as connection:
            for message in messages:
                await enqueue(connection, message)
                await enqueue_with_sql(connection, message)
            assert not await connection.scalar(text(HAS_UNDERIVED_KEY_SQL))
            identities = await fetch_headers(connection, "ce_id", "ce_operation")
        assert all(event_id == key for event_id, key in identities)
        return [key for _, key in identities]

    keys = await run_call("a" * 32, [Shipped(), Shipped()])
    keys_with_new_type = await run_call("a" * 32, [Billed(), Shipped(), Shipped()])
    assert keys_with_new_type[2:] == keys
    assert len({*keys_with_new_type, *await run_call("b" * 32, [Shipped()])}) == 8
    # Downstream inboxes store these keys, so the derivation must never change.
    assert keys[:2] == ["a7c1bdac1a47277ecd85e77d43fd83e6", "836465be60a39edbb1d62b7ce41dae66"]


async def test_message_rolled_back_with_savepoint_does_not_shift_later_keys(engine):
    async with open_listener_call(engine, ListenerContext("acme", "shop", True, "a" * 32)) as connection:
        async with connection.begin_nested():
            await enqueue(connection, Shipped())
        async with connection.begin_nested() as outer_savepoint:
            async with connection.begin_nested():
                discarded_keys = [await enqueue(connection, Shipped()), await enqueue_with_sql(connection, Shipped())]
            await outer_savepoint.rollback()
        assert [await enqueue(connection, Shipped()), await enqueue_with_sql(connection, Shipped())] == discarded_keys
        assert len(set(await fetch_headers(connection, "ce_operation"))) == 3


async def test_explicit_key_gives_stable_event_id_and_needs_no_operation_id(engine):
    context = ListenerContext("acme", "shop", True, None)
    async with open_listener_call(engine, context) as connection:
        for enqueue_message in (enqueue, enqueue_with_sql):
            await enqueue_message(connection, Shipped(), operation="order-1")
        from_python, from_sql = await fetch_headers(connection, "ce_id", "ce_operation")
        assert from_python == from_sql
        assert (context.has_underived_key, await connection.scalar(text(HAS_UNDERIVED_KEY_SQL))) == (False, False)

        await enqueue(connection, Shipped())
        await enqueue_with_sql(connection, Shipped())
        assert (context.has_underived_key, await connection.scalar(text(HAS_UNDERIVED_KEY_SQL))) == (True, True)


async def test_sql_enqueue_defaults_to_listener_tenant_and_source_until_reset(engine):
    tenant = "o'brien \\' \"ü\" 100% :name $$ 🧾"
    async with open_listener_call(engine, ListenerContext(tenant, "shop", True, "a" * 32)) as connection:
        await enqueue_with_sql(connection, Shipped())
        await enqueue_with_sql(connection, Shipped(), tenant="default", source="counterfoil")
        await connection.exec_driver_sql("RESET ALL")
        await enqueue_with_sql(connection, Shipped())
        assert await fetch_headers(connection, "ce_tenant", "ce_source") == [
            (tenant, "shop"),
            ("default", "counterfoil"),
            ("default", "counterfoil"),
        ]


async def test_sql_counter_outlives_function_with_set_clause(engine):
    async with open_listener_call(engine, ListenerContext("acme", "shop", True, "a" * 32)) as connection:
        await connection.exec_driver_sql(
            "CREATE FUNCTION announce() RETURNS text LANGUAGE sql SECURITY DEFINER SET search_path = ''"
            " AS $$ SELECT counterfoil.enqueue('shipped', '{}') $$"
        )
        assert len({await connection.scalar(text("SELECT announce()")) for _ in range(3)}) == 3


async def test_sql_enqueue_fails_in_projection_and_without_unique_tenant(engine):
    async with open_listener_call(engine, ListenerContext("acme", "shop", False, "a" * 32)) as connection:
        with pytest.raises(DBAPIError, match="a projection emits nothing"):
            await enqueue_with_sql(connection, Shipped(), operation="order-1")
    async with open_listener_call(engine, ListenerContext(None, "shop", True, None)) as connection:
        await enqueue_with_sql(connection, Shipped(), tenant="acme")
        with pytest.raises(DBAPIError, match="several tenants"):
            await enqueue_with_sql(connection, Shipped())
