import re
from datetime import UTC, datetime, timedelta, timezone

import pytest
from aiokafka.partitioner import DefaultPartitioner
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.contracts import MAX_MESSAGE_BYTES, ContractError, Message
from counterfoil.outbox import EnqueueError, Operation, enqueue, enqueue_many
from tests.support.kafka import data, header, read_topic
from tests.support.sending import commit, drain, orders, sent
from tests.support.shop import Order, rows

pytestmark = pytest.mark.usefixtures("topic")
ORDER = Order(customer="a", number=1)


class Quote(Message, type="quote"):
    rates: dict


async def test_a_message_enqueued_as_the_first_statement_rolls_back_with_its_transaction(engine, settings, relay):
    with pytest.raises(ZeroDivisionError):
        async with AsyncSession(engine) as session, session.begin():
            await enqueue(session, ORDER)
            raise ZeroDivisionError
    await drain(relay)
    assert await sent(settings) == {}


async def test_a_record_carries_every_field_and_the_fixed_headers(engine, settings, relay):
    async with AsyncSession(engine) as session, session.begin():
        assert await enqueue(session, ORDER, tenant="acmé", operation="refund 42") == "refund 42"
    await drain(relay)
    (record,) = await read_topic(settings, "orders")
    assert (record.key, data(record)) == (b"a", {"customer": "a", "number": 1, "note": ""})
    headers = {name: value.decode() for name, value in record.headers}
    assert datetime.fromisoformat(headers.pop("ce_time")).tzinfo == UTC
    assert len(headers.pop("ce_id")) == 32
    assert re.fullmatch(r"[0-9a-f]+\.0\.3:[0-9a-f]+", headers.pop("counterfoil_order"))
    assert headers == {
        "ce_specversion": "1.0",
        "content-type": "application/json",
        "ce_source": "counterfoil",
        "ce_type": "order",
        "ce_tenant": "acmé",
        "ce_operation": "refund 42",
    }


async def test_each_of_many_gets_its_own_operation_key(engine, settings, relay):
    keys = await commit(engine, [ORDER, ORDER, Operation(ORDER, "mine", "other")])
    await drain(relay)
    found = [(header(r, "ce_tenant"), header(r, "ce_operation")) for r in await read_topic(settings, "orders")]
    assert found == [("default", keys[0]), ("default", keys[1]), ("other", "mine")]
    assert keys[0] != keys[1]


async def test_keys_land_where_the_java_partitioner_puts_them(engine, settings, relay):
    await commit(engine, [Order(customer="é" * (n % 5) + str(n), number=n) for n in range(300)] + orders("", 0))
    await drain(relay)
    records = await read_topic(settings, "orders", 301)
    assert [r.partition for r in records] == [DefaultPartitioner()(r.key, [0, 1, 2], [0, 1, 2]) for r in records]


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        (orders("a", 1, note="x" * MAX_MESSAGE_BYTES), {}, "the limit is 1,000,000"),
        (orders("a", 1, note="\ud800"), {}, "cannot be written as JSON"),
        ([ORDER.model_copy(update={"number": 25.5})], {}, "not of its type"),
        ([Quote(rates={"EUR": [float("inf")]})], {}, "infinity"),
        ([[ORDER]], {}, "got list"),
        ([], {"after": 5}, "timedelta"),
        ([Operation(ORDER, "")], {}, "operation must be"),
        ([Operation(ORDER, "k" * 256)], {}, "operation must be"),
        ([], {"tenant": "a\0b"}, "tenant must be"),
        ([], {"at": datetime(2030, 1, 1)}, "timezone-aware"),
        ([], {"at": datetime.max.replace(tzinfo=UTC)}, "at must be before 9999-01-01"),
        ([], {"at": datetime.max.replace(tzinfo=timezone(-timedelta(hours=5)))}, "at must be before 9999-01-01"),
        ([], {"after": timedelta.max}, "after must end before 9999-01-01"),
        ([], {"at": datetime.now(UTC), "after": timedelta(1)}, "not both"),
    ],
)
async def test_a_bad_message_is_named_and_the_transaction_lives_on(engine, messages, options, complaint):
    async with engine.begin() as connection:
        with pytest.raises(ContractError, match=complaint):
            await enqueue_many(connection, [ORDER, *messages], **options)
        await enqueue(connection, ORDER)
    assert await rows(engine, "SELECT count(*) FROM counterfoil.outbox") == [(1,)]


async def test_the_largest_message_that_enqueue_takes_fits_a_default_topic(engine, settings, relay):
    await commit(engine, orders("a", *range(6), note="x" * (MAX_MESSAGE_BYTES - 170)))
    await drain(relay)
    assert await sent(settings) == {"a": list(range(6))}


async def test_autocommit_is_no_transaction_to_join(engine):
    async with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        with pytest.raises(EnqueueError, match="no transaction to join"):
            await enqueue(connection, ORDER)
