"""Messages share a transaction, and a listener cannot tell."""

import asyncio
from contextvars import ContextVar
from secrets import token_hex

import pytest
from sqlalchemy import Column, Integer, MetaData, Table, Text, event, insert, text
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker

from counterfoil.consumers import Consumer, Delivery, ListenerError, Policy, Refused
from counterfoil.consumers.pipeline import dispatch
from counterfoil.contracts import Message
from counterfoil.outbox import enqueue
from tests.support.delivery import process_events
from tests.support.kafka import event as make_event
from tests.support.shop import Billed, Order, dead_letters, effects, order, rows, write_effect

ONCE = Policy(attempts=1)
INSERT_STRAY = "INSERT INTO effects (customer, number) VALUES ('stray', 0)"


@pytest.fixture
def database(counterfoil_database, monkeypatch):
    # The calls must share a transaction on a slow machine too.
    monkeypatch.setattr(dispatch, "TRANSACTION_BUDGET_S", 60)
    return counterfoil_database


async def get_session_writer(session):
    return lambda: session.execute(text(INSERT_STRAY))


async def get_connection_writer(session):
    connection = await session.connection()
    return lambda: connection.execute(text(INSERT_STRAY))


async def get_second_session_writer(session):
    second_session = AsyncSession(session.bind)
    return lambda: second_session.execute(text(INSERT_STRAY))


async def get_driver_writer(session):
    execute = (await (await session.connection()).get_raw_connection()).driver_connection.execute
    return lambda: execute(INSERT_STRAY)


async def get_enqueuer(session):
    return lambda: enqueue(session, Billed(customer="stray", number=0))


@pytest.mark.parametrize(
    "get_writer",
    [get_session_writer, get_connection_writer, get_second_session_writer, get_driver_writer, get_enqueuer],
)
@pytest.mark.parametrize("is_refused", [False, True])
async def test_task_that_outlives_its_call_cannot_write_during_next_call(database, get_writer, is_refused):
    consumer, next_call_started, tasks = Consumer("billing"), asyncio.Event(), []

    async def write_later(write, session):
        await next_call_started.wait()
        await session.rollback()
        await write()

    @consumer.listener(policy=ONCE)
    async def bill(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)
        if order.number == 1:
            tasks.append(asyncio.create_task(write_later(await get_writer(session), session)))
            if is_refused:
                raise Refused("account is closed")
        else:
            next_call_started.set()
            await asyncio.wait(tasks)

    await process_events(database, consumer, order("a", 1), order("b", 2))
    assert await effects(database.engine) == (["b-2"] if is_refused else ["a-1", "b-2"])
    assert await rows(database.engine, "TABLE counterfoil.outbox") == []
    with pytest.raises(ListenerError, match="call that has ended"):
        tasks[0].result()


@pytest.mark.parametrize("get_writer", [get_session_writer, get_driver_writer])
@pytest.mark.parametrize("is_refused", [False, True])
async def test_statement_in_flight_when_call_ends_is_not_committed(database, get_writer, is_refused):
    consumer, tasks = Consumer("billing"), []

    @consumer.listener(policy=ONCE)
    async def bill(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)
        if order.note:
            tasks.append(asyncio.create_task((await get_writer(session))(), eager_start=True))
            if is_refused:
                raise Refused("account is closed")

    counts = await process_events(database, consumer, order("a", 1), order("bad", 1, "!"), order("b", 1))
    await asyncio.gather(*tasks, return_exceptions=True)
    assert await effects(database.engine) == ["a-1", "b-1"]
    assert (counts.refused, counts.parked) == (is_refused, not is_refused)


async def test_settings_role_temporary_objects_and_options_end_with_their_call(database):
    consumer, observed, role = Consumer("billing"), [], f"role_{token_hex(6)}"
    current_tenant = ContextVar("current_tenant", default=None)
    await rows(database.engine, f"CREATE ROLE {role}")
    observe = text(
        "SELECT current_user, session_user, current_setting('search_path'), current_setting('work_mem'),"
        " coalesce(current_setting('app.tenant', true), ''), to_regclass('pg_temp.scratch'),"
        " current_setting('statement_timeout'), current_setting('enable_seqscan'),"
        " (SELECT count(*) FROM pg_cursors WHERE name = 'pending')"
    )

    @consumer.listener(policy=ONCE)
    async def bill(order: Order, session: AsyncSession) -> Billed:
        connection = await session.connection()
        options = dict(connection.sync_connection.get_execution_options())
        observed.append((*(await session.execute(observe)).one(), options, current_tenant.get()))
        current_tenant.set("north")
        await connection.execution_options(schema_translate_map={None: "north"})
        for statement in (
            "CREATE TEMPORARY TABLE scratch ()",
            "DECLARE pending CURSOR FOR TABLE scratch",
            "SET LOCAL search_path = north",
            "SET work_mem = '77MB'",
            "SET statement_timeout = 0",
            "SELECT set_config('app.tenant', 'north', true)",
            f"SET LOCAL ROLE {role}" if order.number % 2 else f"SET SESSION AUTHORIZATION {role}",
        ):
            await session.execute(text(statement))
        if order.note:
            raise Refused("account is closed")
        return Billed(customer=order.customer, number=order.number)

    try:
        events = [order("a", number, "refuse" if number == 2 else "") for number in range(5)]
        counts = await process_events(database, consumer, *events)
    finally:
        await rows(database.engine, f"DROP ROLE {role}")
    assert (counts.applied, counts.refused) == (4, 1)
    assert observed == [observed[0]] * 5
    assert len(await rows(database.engine, "TABLE counterfoil.outbox")) == 5


@pytest.mark.parametrize("has_ambiguous_name", [False, True])
async def test_deferred_trigger_fires_at_end_of_its_own_call(database, has_ambiguous_name):
    async with database.engine.begin() as connection:
        for statement in (
            "CREATE TABLE audit (customer text, tenant text, row_count int)",
            "CREATE FUNCTION audit_effect() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN INSERT INTO audit"
            " SELECT NEW.customer, current_setting('app.tenant'), count(*) FROM effects WHERE customer = NEW.customer;"
            " RETURN NULL; END $$",
            "CREATE CONSTRAINT TRIGGER audited AFTER INSERT ON effects DEFERRABLE INITIALLY DEFERRED"
            " FOR EACH ROW EXECUTE FUNCTION audit_effect()",
            f"CREATE TABLE other (n int {'CONSTRAINT audited UNIQUE' if has_ambiguous_name else ''})",
        ):
            await connection.execute(text(statement))
    consumer, transaction_ids = Consumer("billing"), set()

    @consumer.listener(policy=ONCE)
    async def bill(order: Order, session: AsyncSession, delivery: Delivery) -> None:
        await session.execute(text("SELECT set_config('app.tenant', :tenant, true)"), {"tenant": delivery.tenant})
        transaction_ids.add(await session.scalar(text("SELECT pg_current_xact_id()::text")))
        await write_effect(session, order)
        await write_effect(session, order)

    await process_events(database, consumer, *(order(name, 1, tenant=name) for name in ("north", "south", "west")))
    audit = await rows(database.engine, "SELECT DISTINCT * FROM audit ORDER BY 1")
    assert audit == [(name, name, 2) for name in ("north", "south", "west")]
    assert len(transaction_ids) == (3 if has_ambiguous_name else 1)


async def test_repeated_call_receives_unchanged_messages(database):
    class Basket(Message, type="basket", topic="orders"):
        numbers: list[int]

    consumer = Consumer("billing")

    @consumer.listener
    async def bill(baskets: list[Basket], session: AsyncSession) -> list[Refused | None]:
        outcomes = [None if basket.numbers else Refused("the basket is empty") for basket in baskets]
        for basket in baskets:
            while basket.numbers:
                await write_effect(session, Order(customer="a", number=basket.numbers.pop()))
        return outcomes

    events = make_event("basket", "1", {"numbers": [3, 4]}), make_event("basket", "2", {"numbers": []})
    await process_events(database, consumer, *events)
    assert await effects(database.engine) == ["a-4", "a-3"]


EFFECTS = Table("effects", MetaData(), Column("customer", Text), Column("number", Integer))


async def insert_with_core(order: Order, session: AsyncSession) -> None:
    tenant = await session.scalar(text("SELECT current_setting('app.tenant', true)"))
    await session.execute(insert(EFFECTS).values(customer=f"{tenant} {session.info.get('shop')}", number=order.number))


async def test_session_has_events_info_and_schema_map_of_application_sessionmaker(database):
    await rows(database.engine, "CREATE SCHEMA north CREATE TABLE effects (customer text, number int)")
    sync_sessions = sessionmaker()
    event.listen(sync_sessions, "after_begin", lambda *args: args[2].execute(text("SET LOCAL app.tenant = 'north'")))
    engine = database.engine.execution_options(schema_translate_map={None: "north"}, isolation_level="AUTOCOMMIT")
    sessions = async_sessionmaker(engine, sync_session_class=sync_sessions, info={"shop": "main"})
    consumer = Consumer("billing", sessionmaker=sessions)
    consumer.listener(insert_with_core)
    await process_events(database, consumer, order("a", 1), order("a", 2))
    assert await rows(database.engine, "TABLE north.effects") == [("north main", 1), ("north main", 2)]
    assert await effects(database.engine) == []


async def test_get_bind_may_choose_a_schema_map_but_not_another_engine(database):
    await rows(database.engine, "CREATE SCHEMA north CREATE TABLE effects (customer text, number int)")
    engines = {
        1: database.engine.execution_options(schema_translate_map={None: "north"}),
        2: create_async_engine(database.async_url),
    }

    class RoutingSession(Session):
        def get_bind(self, *_, **__):
            return engines[self.info["number"]].sync_engine

    consumer = Consumer("billing", sessionmaker=async_sessionmaker(database.engine, sync_session_class=RoutingSession))

    @consumer.listener(policy=ONCE)
    async def bill(order: Order, session: AsyncSession) -> None:
        session.info["number"] = order.number
        await insert_with_core(order, session)

    await process_events(database, consumer, order("a", 1), order("b", 2))
    assert await rows(database.engine, "SELECT number FROM north.effects") == [(1,)]
    (letter,) = await dead_letters(database.engine)
    assert letter.operation == "b-2"
    assert "get_bind chose an engine other than" in letter.detail


ENQUEUE_TRIGGER = (
    "CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
    " PERFORM counterfoil.enqueue('billed', row_to_json(NEW), topic => 'answers'); RETURN NULL; END $$",
    "CREATE TRIGGER announce AFTER INSERT ON effects FOR EACH ROW EXECUTE FUNCTION announce()",
)


@pytest.mark.parametrize("uses_trigger", [False, True])
async def test_enqueued_identity_depends_only_on_the_request_however_requests_are_batched(database, uses_trigger):
    for statement in ENQUEUE_TRIGGER if uses_trigger else ():
        await rows(database.engine, statement)
    consumer = Consumer("billing")

    @consumer.listener
    async def bill(orders: list[Order], session: AsyncSession) -> None:
        for each_order in (*orders, *orders):
            billed = await write_effect(session, each_order)
            if not uses_trigger:
                await enqueue(session, billed)

    async def list_identities(*batches):
        await rows(database.engine, "TRUNCATE counterfoil.inbox, counterfoil.positions CASCADE")
        with database.recording() as written:
            for batch in batches:
                await process_events(database, consumer, *batch)
        return [(entry.tenant, entry.read_as(Billed).number, entry.operation) for entry in written.entries]

    events = [order("a", number, tenant="north") for number in range(3)]
    together = await list_identities(events)
    assert [identity[:2] for identity in together] == [("north", number) for number in (0, 0, 1, 1, 2, 2)]
    assert len(set(together)) == 6
    assert await list_identities(events[:1], events[1:]) == together


@pytest.mark.parametrize("uses_trigger", [False, True])
async def test_enqueued_message_does_not_overtake_an_earlier_reply(database, uses_trigger):
    for statement in ENQUEUE_TRIGGER if uses_trigger else ():
        await rows(database.engine, statement)
    consumer = Consumer("billing")

    @consumer.listener
    async def bill(order: Order, session: AsyncSession) -> Billed:
        if order.number == 3:
            raise Refused("account is closed")
        if order.number == 2:
            billed = await write_effect(session, Order(customer="a", number=20))
            if not uses_trigger:
                await enqueue(session, billed)
        return Billed(customer="a", number=order.number)

    with database.recording() as written:
        await process_events(database, consumer, *(order("a", number) for number in (1, 2, 3, 4)))
    assert [billed.number for billed in written.of(Billed)] == [1, 20, 2, 4]
    assert await effects(database.engine) == ["a-20"]


async def test_sql_enqueue_is_an_error_in_a_projection(database):
    for statement in ENQUEUE_TRIGGER:
        await rows(database.engine, statement)
    consumer = Consumer("billing", projection=True)

    @consumer.listener(policy=ONCE)
    async def record(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)

    outcome = await database.deliver(consumer, Order(customer="a", number=1))
    assert (outcome.kind, outcome.entries) == ("failed", [])
    assert "projection" in outcome.detail


async def test_deferred_trigger_of_list_listener_enqueues_derived_identities(database):
    await rows(database.engine, ENQUEUE_TRIGGER[0])
    await rows(
        database.engine,
        "CREATE CONSTRAINT TRIGGER announce AFTER INSERT ON effects DEFERRABLE INITIALLY DEFERRED"
        " FOR EACH ROW EXECUTE FUNCTION announce()",
    )
    consumer, operations = Consumer("billing"), []

    @consumer.listener
    async def bill(orders: list[Order], session: AsyncSession) -> None:
        for each_order in orders:
            await write_effect(session, each_order)

    for _ in range(2):
        await rows(database.engine, "TRUNCATE counterfoil.inbox, counterfoil.positions CASCADE")
        with database.recording() as written:
            await process_events(database, consumer, order("a", 1), order("b", 1))
        operations.append([entry.operation for entry in written.entries])
    assert len(set(operations[0])) == 2
    assert operations[0] == operations[1]


@pytest.mark.parametrize("is_refused", [False, True])
async def test_statement_queued_behind_last_statement_of_call_is_not_committed(database, is_refused):
    consumer, tasks = Consumer("billing"), []

    @consumer.listener(policy=ONCE)
    async def bill(order: Order, session: AsyncSession) -> None:
        await session.execute(text(INSERT_STRAY))
        await session.execute(text("DELETE FROM effects WHERE customer = 'stray'"))
        if order.note:
            tasks.append(asyncio.create_task(session.execute(text(INSERT_STRAY))))
        await write_effect(session, order)
        if order.note and is_refused:
            raise Refused("account is closed")

    counts = await process_events(database, consumer, order("a", 1), order("bad", 1, "!"))
    await asyncio.gather(*tasks, return_exceptions=True)
    assert await effects(database.engine) == ["a-1"]
    assert (counts.refused, counts.parked) == (is_refused, not is_refused)
