"""Whatever a listener does, a refusal or failure leaves none of its writes, and its neighbours keep theirs."""

import asyncio
import time
from contextlib import suppress

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from counterfoil.consumers import Consumer, Delivery, ListenerError, Policy, Refused, running
from counterfoil.consumers.pipeline import dispatch, invoker
from counterfoil.outbox import enqueue
from tests.support.delivery import process_events
from tests.support.kafka import data, header, publish, read_topic
from tests.support.shop import Billed, Order, dead_letters, deliver, effects, order, rows, write_effect

ONCE = Policy(attempts=1, deadline_s=1)


class Base(DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    id: Mapped[int] = mapped_column(primary_key=True)
    customer: Mapped[str]
    number: Mapped[int]


def sql(statement):
    async def execute(session):
        await session.execute(text(statement))

    return execute


async def raises(session):
    raise ValueError("NUL \0 and \ud800 in the text")


async def hangs(session):
    await asyncio.Event().wait()


async def swallows(session):
    with suppress(DBAPIError):
        await session.execute(text("SELECT 1 / 0"))


async def commits_then_raises(session):
    await session.commit()
    raise ValueError


async def commits_the_connection(session):
    await (await session.connection()).commit()


async def rolls_back_and_goes_on(session):
    await session.rollback()
    session.add(Effect(customer="rogue", number=0))
    await session.commit()


async def rolls_back_in_sql_and_goes_on(session):
    await session.execute(text("ROLLBACK"))
    await session.execute(text("INSERT INTO effects (customer) VALUES ('rogue')"))


async def fails_to_flush(session):
    session.add_all([Effect(id=-1, customer="rogue", number=0), Effect(id=-2, customer="rogue", number=2**40)])


async def leaves_a_savepoint_open(session):
    await session.begin_nested()
    raise ValueError


async def refuses_over_another_databases_outage(session):
    try:
        await session.execute(text("DO $$ BEGIN RAISE SQLSTATE '57P03'; END $$"))
    except DBAPIError as error:
        raise Refused("the other database is away") from error


async def is_cancelled(session):
    task = asyncio.create_task(asyncio.Event().wait())
    task.cancel()
    await task


MISDEEDS = {
    "raises": (raises, "ValueError"),
    "hangs": (hangs, "timeout"),
    "hangs in SQL": (sql("SELECT pg_sleep(3)"), "timeout"),
    "swallows a database error": (swallows, "swallowed_database_error"),
    "commits, then raises": (commits_then_raises, "ValueError"),
    "commits the connection": (commits_the_connection, None),
    "commits in SQL": (sql("COMMIT"), None),
    "rolls back and goes on": (rolls_back_and_goes_on, "ListenerError"),
    "rolls back in SQL and goes on": (rolls_back_in_sql_and_goes_on, "ListenerError"),
    "fails to flush": (fails_to_flush, None),
    "leaves a savepoint open": (leaves_a_savepoint_open, "ValueError"),
    "breaks a deferred constraint": (sql("INSERT INTO deferred VALUES (1), (1)"), None),
    "ends its connection": (sql("SELECT pg_terminate_backend(pg_backend_pid())"), "connection_lost"),
    "causes a protocol error": (sql("NOTIFY billed, 'a\0b'"), None),
    "refuses over an outage": (refuses_over_another_databases_outage, "Refused"),
    "is cancelled": (is_cancelled, "CancelledError"),
}


def consumer_that(misbehave, takes_list, **options):
    consumer = Consumer("billing")

    async def bill(order: Order, session: AsyncSession) -> Billed:
        billed = await write_effect(session, order)
        if order.note:
            await misbehave(session)
        return billed

    async def bill_all(orders: list[Order], session: AsyncSession) -> list[Billed]:
        return [await bill(order, session) for order in orders]

    consumer.listener(policy=ONCE, **options)(bill_all if takes_list else bill)
    return consumer


NEIGHBOURHOOD = [order("a", 1), order("bad", 1, "!"), order("bad", 2), order("b", 1)]
ONE_PARTITION = [each | {"partition": 0} for each in NEIGHBOURHOOD]


@pytest.mark.parametrize("takes_list", [False, True], ids=["one", "list"])
@pytest.mark.parametrize("misdeed", MISDEEDS)
async def test_a_listener_that_misbehaves_costs_only_its_own_message(counterfoil_database, misdeed, takes_list):
    (misbehave, cause), engine = MISDEEDS[misdeed], counterfoil_database.engine
    await rows(engine, "CREATE TABLE deferred (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    with counterfoil_database.recording() as written:
        await process_events(counterfoil_database, consumer_that(misbehave, takes_list), *NEIGHBOURHOOD)
    assert await effects(engine) == ["a-1", "b-1"]
    (letter,) = await dead_letters(engine)
    assert (letter.operation, letter.behind, letter.cause) == ("bad-1", 1, cause or letter.cause)
    assert [receipt.customer for receipt in written.of(Billed)] == ["a", "b"]


@pytest.mark.usefixtures("shop")
@pytest.mark.parametrize("takes_list", [False, True], ids=["one", "list"])
async def test_a_listener_that_writes_commits_and_then_refuses_leaves_nothing(engine, settings, takes_list):
    async def refuses(session):
        await enqueue(session, Billed(customer="rogue", number=0))
        await session.commit()
        session.add(Effect(customer="rogue", number=0))
        raise Refused("no")

    await deliver(engine, settings, consumer_that(refuses, takes_list), *ONE_PARTITION)
    assert await effects(engine) == ["a-1", "bad-2", "b-1"]
    answers = await read_topic(settings, "answers")
    assert [header(each, "ce_type") for each in answers if each.key == b"bad"] == ["order.refused", "billed"]
    assert len(answers) == 4


@pytest.mark.usefixtures("shop")
async def test_a_returned_refusal_undoes_what_a_list_listener_wrote_for_it(engine, settings):
    consumer = Consumer("billing")

    @consumer.listener
    async def bill(orders: list[Order], session: AsyncSession) -> list[Billed | Refused]:
        billed = [await write_effect(session, order) for order in orders]
        return [Refused("no") if order.note else each for order, each in zip(orders, billed, strict=True)]

    await deliver(engine, settings, consumer, *ONE_PARTITION)
    assert await effects(engine) == ["a-1", "bad-2", "b-1"]


@pytest.mark.parametrize("returned", [[], [{"not": "a message"}]])
async def test_a_list_listener_must_return_one_outcome_for_each_message(counterfoil_database, returned):
    consumer = Consumer("billing")

    @consumer.listener(policy=ONCE)
    async def bill(orders: list[Order]):
        return returned

    outcome = await counterfoil_database.deliver(consumer, Order(customer="a", number=1))
    assert (outcome.kind, outcome.cause, outcome.will_retry) == ("failed", "ListenerError", False)


@pytest.mark.usefixtures("shop")
async def test_contention_uses_no_attempt_even_when_the_listener_turns_it_into_a_refusal(engine, settings):
    states = ["40P01", "40001", "40P01"]

    async def contends(session):
        if states:
            try:
                await session.execute(text(f"DO $$ BEGIN RAISE SQLSTATE '{states.pop()}'; END $$"))
            except DBAPIError as error:
                raise Refused("the database said no") from error

    await deliver(engine, settings, consumer_that(contends, False), *ONE_PARTITION)
    assert await effects(engine) == ["a-1", "bad-1", "bad-2", "b-1"]


@pytest.mark.usefixtures("shop")
async def test_a_slow_list_call_that_fails_ahead_of_a_held_message_is_still_parked(engine, settings, monkeypatch):
    monkeypatch.setattr(dispatch, "TRANSACTION_BUDGET_S", 0)
    consumer = consumer_that(raises, takes_list=True)
    await deliver(engine, settings, consumer, *ONE_PARTITION)
    await deliver(
        engine, settings, consumer, *(order(c, 5, note, partition=0) for c, note in [("x", "!"), ("bad", "")])
    )
    assert [(letter.operation, letter.behind) for letter in await dead_letters(engine)] == [("bad-1", 2), ("x-5", 0)]


@pytest.mark.usefixtures("shop")
async def test_a_deadline_missed_while_the_whole_process_stood_still_uses_no_attempt(engine, settings, monkeypatch):
    monkeypatch.setattr(invoker, "SUSPENSION_S", 0.2)
    freezes = [1.3]

    async def freezes_once(session):
        if freezes:
            time.sleep(freezes.pop())  # noqa: ASYNC251 - as SIGSTOP would
            await asyncio.sleep(1)

    await deliver(engine, settings, consumer_that(freezes_once, takes_list=False), *ONE_PARTITION)
    assert await effects(engine) == ["a-1", "bad-1", "bad-2", "b-1"]


@pytest.mark.usefixtures("shop")
async def test_concurrency_overlaps_partitions_and_keeps_each_in_order(engine, settings):
    consumer, all_inside = Consumer("billing", concurrency=3), asyncio.Barrier(3)

    @consumer.listener
    async def bill(order: Order, session: AsyncSession) -> None:
        if order.number == 0:
            await all_inside.wait()
        await write_effect(session, order)

    await deliver(engine, settings, consumer, *(order(str(p), n, partition=p) for n in range(100) for p in range(3)))
    assert sorted(await effects(engine), key=lambda each: each[0]) == [f"{p}-{n}" for p in range(3) for n in range(100)]


@pytest.mark.usefixtures("shop")
async def test_many_busy_consumers_do_not_run_out_of_connections(engine, settings):
    consumers, all_inside = [Consumer(f"c{n}", concurrency=3) for n in range(7)], asyncio.Barrier(21 + 1)

    async def wait_for_all(order: Order) -> None:
        await all_inside.wait()

    for consumer in consumers:
        consumer.listener(wait_for_all)
    await publish(settings, "orders", *(order("a", n, partition=n) for n in range(3)))
    async with running(*consumers, settings=settings) as supervisor:
        await asyncio.wait_for(all_inside.wait(), 25)
        await supervisor.ready()
    assert await rows(engine, "SELECT count(*) FROM counterfoil.inbox WHERE outcome = 'applied'") == [(21,)]


@pytest.mark.usefixtures("shop")
async def test_no_transaction_overflows_the_subtransaction_cache(engine, settings):
    consumer = Consumer("billing")

    @consumer.listener
    async def bill(order: Order, session: AsyncSession) -> None:
        session.add(Effect(customer=await session.scalar(text("SELECT pg_current_xact_id()::text")), number=0))

    await deliver(engine, settings, consumer, *(order("a", n) for n in range(200)))
    counts = [count for (count,) in await rows(engine, "SELECT count(*) FROM effects GROUP BY customer")]
    assert sum(counts) == 200
    assert 1 < max(counts) <= 60


@pytest.mark.usefixtures("shop")
async def test_a_listener_gets_its_dependencies_and_enqueues_as_its_tenant_in_order(engine, settings):
    class Tariff:
        number = 100

    consumer = Consumer("billing")
    consumer.provide(Tariff, Tariff())

    @consumer.listener
    async def bill(order: Order, tariff: Tariff, delivery: Delivery, session: AsyncSession) -> Billed:
        await enqueue(session, Billed(customer="a", number=tariff.number + delivery.record.offset))
        return Billed(customer="a", number=order.number)

    await deliver(engine, settings, consumer, order("a", 1), order("a", 2))
    answers = await read_topic(settings, "answers")
    assert [data(each)["number"] for each in answers] == [100, 1, 101, 2]
    assert {header(each, "ce_tenant") for each in answers} == {"acme"}


def test_a_wrong_declaration_fails_before_any_message():
    consumer = Consumer("billing")

    def blocking(order: Order): ...
    async def untyped(order): ...
    async def not_a_message(order: dict): ...
    async def wrong_context(orders: list[Order], delivery: Delivery): ...
    async def needy(order: Order, clock: float): ...

    complaints = {blocking: "async def", untyped: "annotation", not_a_message: "Message", wrong_context: "list"}
    for function, complaint in complaints.items():
        with pytest.raises(ListenerError, match=complaint):
            consumer.listener(function)
    consumer.listener(needy)
    with pytest.raises(ListenerError, match="already goes to listener needy"):
        consumer.listener(needy)
    with pytest.raises(ListenerError, match="nothing provides 'clock'"):
        consumer.check()
