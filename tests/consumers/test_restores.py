"""An outcome that was published stays final after the consumer's database is restored."""

import pytest
from aiokafka import AIOKafkaProducer
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Policy, Refused, running
from counterfoil.consumers.admin import AdminError, Selection, dismiss_dead_letters, retry_dead_letters, seek
from counterfoil.consumers.pipeline import recovery
from counterfoil.consumers.workers import maintenance
from counterfoil.runtime import connect
from counterfoil.runtime.kafka import connection_options
from tests.support.kafka import data, header, read_topic
from tests.support.shop import Billed, Order, caught_up, dead_letters, deliver, effects, order, rows, write_effect
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")

TABLES = ["effects", *(f"counterfoil.{name}" for name in ("inbox", "parked", "positions", "conflicts"))]
TABLES += ["counterfoil.reply_checkpoints"]


def make_consumer(*, refuses=(), fails=(), surcharge=0):
    consumer = Consumer("billing")

    @consumer.listener(policy=Policy(attempts=1))
    async def bill(order: Order, session: AsyncSession) -> Billed:
        await write_effect(session, order)
        if order.customer in refuses:
            raise Refused("no such account")
        if order.customer in fails:
            await session.execute(text("SELECT 1 / 0"))
        return Billed(customer=order.customer, number=order.number + surcharge)

    return consumer


async def back_up(engine):
    copies = (f"CREATE TABLE backup_{index} AS TABLE {table}" for index, table in enumerate(TABLES))
    async with connect(engine) as connection:
        await connection.execute(";".join(copies))


async def restore(engine):
    """As `pg_restore` would: the same values in new rows."""
    inserts = (f"INSERT INTO {table} OVERRIDING SYSTEM VALUE TABLE backup_{i}" for i, table in enumerate(TABLES))
    async with connect(engine) as connection:
        await connection.execute(";".join([f"TRUNCATE {', '.join(TABLES)} CASCADE", *inserts]))


async def list_distinct_replies(settings):
    replies = await read_topic(settings, "answers")
    return sorted({(header(reply, "ce_inreplyto"), header(reply, "ce_type"), reply.value) for reply in replies})


@pytest.mark.parametrize("has_checkpoint", [True, False])
async def test_lost_messages_keep_their_published_outcomes(engine, settings, has_checkpoint):
    await deliver(engine, settings, make_consumer(), order("early", 1))
    if not has_checkpoint:
        await rows(engine, "DELETE FROM counterfoil.reply_checkpoints")
    await back_up(engine)
    await deliver(engine, settings, make_consumer(refuses=["a"]), order("a", 1), order("b", 1), order("c", 1))
    published = await list_distinct_replies(settings)
    await restore(engine)
    await seek("billing", engine, settings, "position")

    await deliver(engine, settings, make_consumer(refuses=["c"], surcharge=100))
    assert await effects(engine) == ["early-1", "b-1"]
    (letter,) = await dead_letters(engine)
    assert (letter.operation, letter.cause) == ("c-1", "published_outcome_differs")
    await retry_dead_letters(engine, Selection())
    await deliver(engine, settings, make_consumer(surcharge=100), order("a", 1), order("b", 1))
    assert await effects(engine) == ["early-1", "b-1", "c-1"]
    assert await list_distinct_replies(settings) == published


async def test_refusal_behind_open_kafka_transaction_stays_final(engine, settings, monkeypatch):
    monkeypatch.setattr(recovery, "SCAN_BUDGET_S", 1)
    await deliver(engine, settings, make_consumer())
    await back_up(engine)
    topic = settings.topic_prefix + "answers"
    async with AIOKafkaProducer(**connection_options(settings), transactional_id=topic) as producer:
        await producer.begin_transaction()
        await producer.send_and_wait(topic, b"{}", key=b"a")
        await deliver(engine, settings, make_consumer(refuses=["a"]), order("a", 1))
        await restore(engine)
        await seek("billing", engine, settings, "position")
        async with running(make_consumer(), settings=settings):
            has_scanned = "SELECT true FROM counterfoil.reply_checkpoints WHERE xmin = written_by::xid"
            await eventually(lambda: rows(engine, has_scanned))
            await producer.abort_transaction()
            await caught_up(engine, settings)
    assert await effects(engine) == []


async def test_rejected_payload_does_not_win_after_restore(engine, settings):
    await deliver(engine, settings, make_consumer())
    await back_up(engine)
    await deliver(engine, settings, make_consumer(), order("a", 1, operation="refund", partition=1))
    await deliver(engine, settings, make_consumer(), order("b", 9, operation="refund", partition=0))
    await restore(engine)
    await rows(engine, "UPDATE counterfoil.positions SET stopped = 'held by the test', stop_code = 'database_behind'")
    for partition in (0, 1):
        await seek("billing", engine, settings, {(None, partition): 0})
        async with running(make_consumer(), settings=settings):
            query = f"SELECT true FROM counterfoil.positions WHERE partition = {partition} AND next_offset = 1"
            await eventually(lambda query=query: rows(engine, query))
    assert await effects(engine) == ["a-1"]


async def test_restored_dead_letters_keep_their_later_outcomes(engine, settings):
    await deliver(engine, settings, make_consumer(fails=["a", "b"]), order("a", 1, partition=0), order("b", 1))
    await back_up(engine)
    ids = {letter.operation: letter.id for letter in await dead_letters(engine)}
    await dismiss_dead_letters(engine, Selection([ids["a-1"]]), "a duplicate order")
    await retry_dead_letters(engine, Selection([ids["b-1"]]))
    await deliver(engine, settings, make_consumer())
    await restore(engine)

    with pytest.raises(AdminError, match="has not run since its database was started, restored or upgraded"):
        await dismiss_dead_letters(engine, Selection([ids["b-1"]]), "the opposite decision")
    await retry_dead_letters(engine, Selection([ids["a-1"]]))
    await deliver(engine, settings, make_consumer())
    await dismiss_dead_letters(engine, Selection([ids["b-1"]]), "the opposite decision")
    await deliver(engine, settings, make_consumer())
    assert await effects(engine) == []
    replies = await read_topic(settings, "answers")
    assert sorted((header(reply, "ce_inreplyto"), data(reply).get("code")) for reply in replies) == [
        ("a-1", "dismissed"),
        ("b-1", None),
    ]


async def test_checkpoint_follows_the_reply_topic(engine, settings, monkeypatch):
    monkeypatch.setattr(maintenance, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(maintenance.MaintenanceWorker, "longest_pause_s", 0.05)
    await deliver(engine, settings, make_consumer(), order("a", 1))
    async with running(make_consumer(), settings=settings):
        await deliver(engine, settings, make_consumer(), order("a", 2))
        await caught_up(engine, settings)
        total = "SELECT sum((entry ->> 2)::int) FROM json_array_elements(convert_from(offsets, 'UTF8')::json) entry"
        await eventually(lambda: rows(engine, f"SELECT true FROM counterfoil.reply_checkpoints WHERE ({total}) > 0"))
    assert await rows(engine, "TABLE counterfoil.published_replies") == []
