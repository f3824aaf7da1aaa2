"""A small application for the library's own tests."""

from aiokafka import AIOKafkaConsumer
from aiokafka.admin import RecordsToDelete
from aiokafka.protocol.admin import DeleteGroupsRequest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Refused, running
from counterfoil.consumers.admin import Selection, list_parked, status
from counterfoil.contracts import Message
from counterfoil.runtime import connect, ensure_topics, open_admin
from tests.support.kafka import event, partitions_of, publish
from tests.support.waiting import eventually


class Order(Message, type="order", topic="orders", key="customer", replies="answers"):
    customer: str
    number: int
    note: str = ""


class Billed(Message, type="billed", topic="answers", key="customer"):
    customer: str
    number: int


TABLE = "CREATE TABLE effects (id serial PRIMARY KEY, customer text, number int)"


def order(customer, number, note="", *, operation=None, **options):
    payload = {"customer": customer, "number": number, "note": note}
    return event("order", operation or f"{customer}-{number}", payload, **{"key": customer} | options)


async def write_effect(session, order):
    await session.execute(
        text("INSERT INTO effects (customer, number) VALUES (:customer, :number)"),
        {"customer": order.customer, "number": order.number},
    )
    return Billed(customer=order.customer, number=order.number)


async def rows(engine, sql, *arguments):
    async with connect(engine) as driver:
        return [tuple(row) for row in await driver.fetch(sql, *arguments)]


async def effects(engine):
    """In the order in which they were written."""
    return [f"{customer}-{number}" for _, customer, number in await rows(engine, "TABLE effects ORDER BY id")]


billing = Consumer("billing")


@billing.listener
async def bill(order: Order, session: AsyncSession, delivery: Delivery) -> Billed:
    billed = await write_effect(session, order)
    if order.note == "refuse":
        raise Refused("no credit", code="no_credit")
    if order.note == "fail once" and delivery.attempt == 1:
        raise RuntimeError("not yet")
    return billed


async def create_table(database):
    """For the fixture `counterfoil_tables`."""
    await rows(database.engine, TABLE)


async def prepare(engine, settings, consumer=billing):
    await rows(engine, TABLE)
    await ensure_topics(settings, consumer.all_topics | billing.all_topics)


async def caught_up(engine, settings, consumer="billing"):
    """Wait until the consumer has read everything, has no retry pending, and the outbox is empty."""

    async def idle():
        report = await status(engine, settings)
        lags = [each.lag for each in report.partitions if each.consumer == consumer]
        return set(lags) == {0} and not report.outbox.backlog and not any(each.retrying for each in report.parked)

    await eventually(idle, f"{consumer} to catch up")


async def deliver(engine, settings, consumer, *events):
    """Publish, then run the consumer until it has nothing left to do."""
    await publish(settings, "orders", *events)
    async with running(consumer, settings=settings):
        await caught_up(engine, settings, consumer.name)


async def dead_letters(engine):
    return await list_parked(engine, Selection())


async def move_group(settings, offset, consumer="billing"):
    """What `kafka-consumer-groups --reset-offsets` does, on every partition."""
    partitions = await partitions_of(settings, "orders")
    group = settings.group_prefix + consumer
    async with AIOKafkaConsumer(
        bootstrap_servers=settings.kafka_bootstrap, group_id=group, enable_auto_commit=False
    ) as client:
        client.assign(partitions)
        await client.commit(dict.fromkeys(partitions, offset))


async def expire(settings, below, partition=0):
    """Remove the start of a partition, as Kafka's retention would."""
    async with open_admin(settings) as admin:
        await admin.delete_records({(await partitions_of(settings, "orders"))[partition]: RecordsToDelete(below)})


async def delete_group(settings, consumer="billing"):
    """Remove the group's offsets, as Kafka does once it has been empty for offsets.retention.minutes."""
    group = settings.group_prefix + consumer
    async with open_admin(settings) as admin:
        response = await admin._send_request(DeleteGroupsRequest([group]), await admin.find_coordinator(group))
    assert response.results == [(group, 0)]


def recorder(picky=False, **options):
    consumer = Consumer("billing", **options)

    @consumer.listener
    async def record(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)
        if picky and order.note == "refuse":
            raise Refused("no")

    if consumer.projection:

        @consumer.reset
        async def reset(session):
            await session.execute(text("TRUNCATE effects"))

    return consumer


def numbered(*numbers):
    return [order("a", number, partition=0) for number in numbers]


async def why_stopped(engine, settings):
    async def reasons():
        return [each.stopped for each in (await status(engine, settings)).partitions if each.stopped]

    return (await eventually(reasons, "a stopped partition"))[0]


async def make_topic_again(settings):
    async with open_admin(settings) as admin:
        await admin.delete_topics([settings.topic_prefix + "orders"])
    await eventually(lambda: ensure_topics(settings, ["orders"]))


async def finish(steps):
    """The last progress of a replay or rebuild."""
    *_, last = [progress async for progress in steps]
    assert last.passed == last.total
    return last
