"""A projection of two topics that share keys, for the tests of G2."""

from collections import defaultdict

from aiokafka.admin import NewPartitions
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer
from counterfoil.contracts import Message
from counterfoil.runtime import open_admin
from tests.support.kafka import partitions_of
from tests.support.shop import Order, rows
from tests.support.waiting import eventually

INSERT_EFFECTS = text("INSERT INTO effects (customer, number) VALUES (:customer, :number)")


class Cancellation(Message, type="cancellation", topic="cancellations", key="customer"):
    customer: str
    number: int


def make_history(customers, numbers):
    """Return a message for each customer and number: an `Order` if the number is even, else a `Cancellation`."""
    return [
        (Cancellation if number % 2 else Order)(customer=customer, number=number)
        for number in numbers
        for customer in customers
    ]


def make_projection(*, reads_cancellations=True, **options):
    consumer = Consumer("history", projection=True, **options)

    async def insert_effects(messages, session):
        await session.execute(INSERT_EFFECTS, [message.model_dump() for message in messages])

    @consumer.listener
    async def record_orders(messages: list[Order], session: AsyncSession) -> None:
        await insert_effects(messages, session)

    if reads_cancellations:

        @consumer.listener
        async def record_cancellations(messages: list[Cancellation], session: AsyncSession) -> None:
            await insert_effects(messages, session)

    @consumer.reset
    async def delete_effects(session):
        await session.execute(text("DELETE FROM effects"))

    return consumer


async def wait_for_numbers(engine, effect_count):
    """Return each customer's numbers in the order of handling, once there are `effect_count` effects."""

    async def is_complete():
        return (await rows(engine, "SELECT count(*) FROM effects"))[0][0] >= effect_count

    await eventually(is_complete, f"{effect_count} effects")
    numbers = defaultdict(list)
    for customer, number in await rows(engine, "SELECT customer, number FROM effects ORDER BY id"):
        numbers[customer].append(number)
    return numbers


async def raise_partition_count(settings, topic, partition_count):
    async with open_admin(settings) as admin:
        await admin.create_partitions({settings.topic_prefix + topic: NewPartitions(partition_count)})

    async def is_raised():
        return len(await partitions_of(settings, topic)) == partition_count

    await eventually(is_raised, f"{partition_count} partitions in {topic}")
