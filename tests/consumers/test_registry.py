"""New consumer names, renames and retirement."""

from datetime import UTC, datetime

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Policy, RegistrationError, running
from counterfoil.consumers.admin import (
    AdminError,
    Selection,
    deliveries,
    dismiss_dead_letters,
    find_operations,
    retire_consumer,
    retry_dead_letters,
    status,
)
from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.registry import register_consumers
from counterfoil.consumers.workers.retry import RetryWorker
from counterfoil.contracts import Message
from counterfoil.runtime import ensure_topics
from counterfoil.system import migrate
from tests.support.kafka import event, header, publish, read_topic
from tests.support.processes import command
from tests.support.shop import (
    Billed,
    Order,
    caught_up,
    dead_letters,
    deliver,
    effects,
    expire,
    numbered,
    order,
    rows,
    why_stopped,
    write_effect,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")


class Return(Message, type="return", topic="returns", key="customer"):
    customer: str
    number: int


def make_consumer(name, **options):
    consumer = Consumer(name, **options)

    @consumer.listener
    async def record_order(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)

    return consumer


def make_replying_consumer(name, **options):
    consumer = Consumer(name, **options)

    @consumer.listener
    async def bill_order(order: Order, session: AsyncSession) -> Billed:
        return await write_effect(session, order)

    return consumer


async def get_start_error(settings, *consumers):
    with pytest.raises(RegistrationError) as raised:
        async with running(*consumers, settings=settings):
            pass
    return str(raised.value)


async def test_new_name_needs_start_or_renamed_from_while_topic_holds_applied_records(engine, settings):
    await deliver(engine, settings, make_consumer("old"), *numbered(0))
    for options in ({}, {"renamed_from": "misspelled"}):
        error = await get_start_error(settings, make_consumer("new", **options))
        assert 'renamed_from="old"' in error and 'start="beginning"' in error
    with pytest.raises(RegistrationError, match="old has already applied"):
        await migrate(settings, [make_consumer("new")])
    offline = settings.model_copy(update={"kafka_bootstrap": "127.0.0.1:0"})
    with pytest.raises(RegistrationError, match="old has already applied"):
        await migrate(offline, [make_consumer("new")], create_topics=False)
    await migrate(settings, [make_consumer("view", projection=True)])
    await deliver(engine, settings, make_consumer("explicit", start="beginning"))
    assert await effects(engine) == ["a-0", "a-0"]
    await expire(settings, below=1)
    await migrate(settings, [make_consumer("new")])


async def test_consumers_migrated_together_may_start_one_after_the_other(engine, settings):
    first, second = make_consumer("first"), make_consumer("second")
    await migrate(settings, [first, second])
    await deliver(engine, settings, first, *numbered(0))
    assert [entry.lag for entry in (await status(engine, settings)).partitions if entry.consumer == "second"] == [
        1,
        0,
        0,
    ]
    await deliver(engine, settings, second)
    await eventually(lambda: rows(engine, "SELECT FROM effects HAVING count(*) = 2"))


async def test_chained_rename_keeps_inbox_parked_messages_and_derived_ids(engine, settings):
    unreadable = event("order", "b-1", b"{", key="b")
    await deliver(engine, settings, make_replying_consumer("first"), *numbered(0), unreadable, order("b", 2))
    await deliver(engine, settings, make_replying_consumer("second", renamed_from="first"), *numbered(0, 1))
    assert 'use renamed_from="second"' in await get_start_error(settings, make_consumer("third", renamed_from="first"))
    await deliver(engine, settings, make_replying_consumer("third", renamed_from="second"), order("b", 3))
    assert await effects(engine) == ["a-0", "a-1"]
    assert [(letter.owner, letter.behind) for letter in await dead_letters(engine)] == [("third", 2)]

    await dismiss_dead_letters(engine, Selection(owner="third"), "unreadable")
    await deliver(engine, settings, make_replying_consumer("third"), *numbered(0, 1))
    assert await effects(engine) == ["a-0", "a-1", "b-2", "b-3"]
    assert {entry.consumer for entry in (await status(engine, settings)).partitions} == {"third"}
    assert [delivery.consumer for delivery in await deliveries(engine, "acme", "a-1")] == ["third"]
    assert await find_operations(engine, ["acme"], "a-1") == {("acme", "a-1")}
    assert await rows(engine, "SELECT DISTINCT consumer FROM counterfoil.inbox") == [("first",)]
    replies = await read_topic(settings, "answers")
    assert len({header(reply, "ce_id") for reply in replies if reply.key == b"a"}) == 2
    assert {header(reply, "ce_source") for reply in replies} == {"first"}
    assert "renamed to third" in await get_start_error(settings, make_consumer("first"))


async def test_replica_with_former_name_stops_when_renamed_consumer_starts(engine, settings):
    renamed = make_consumer("new", renamed_from="old")
    async with running(make_consumer("old"), settings=settings) as old_replica:
        await migrate(settings, [renamed])
        await publish(settings, "orders", *numbered(0))
        await eventually(lambda: effects(engine))
        async with running(renamed, settings=settings):
            await publish(settings, "orders", *numbered(0, 1))

            async def is_old_replica_fenced():
                return "was renamed to new" in old_replica.problems.get("old", "")

            await eventually(is_old_replica_fenced)
            await caught_up(engine, settings, "new")
    await deliver(engine, settings, make_consumer("old", renamed_from="new"), *numbered(1, 2))
    assert await effects(engine) == ["a-0", "a-1", "a-2"]


async def test_rename_is_rejected_if_both_names_are_in_use(engine, settings):
    old, renamed = make_consumer("old"), make_consumer("new", renamed_from="old")
    assert "cannot run too" in await get_start_error(settings, old, renamed)
    async with running(old, make_consumer("new"), settings=settings):
        pass
    assert "its own inbox" in await get_start_error(settings, renamed)


async def test_rename_does_not_hide_restored_database(engine, settings):
    await deliver(engine, settings, make_consumer("old"), *numbered(0, 1))
    await rows(engine, "UPDATE counterfoil.positions SET next_offset = 0, high_offset = 0")
    async with running(make_consumer("new", renamed_from="old"), settings=settings):
        assert "group is at offset 2" in await why_stopped(engine, settings)


async def test_retired_consumer_leaves_status_and_still_guards_its_topics(engine, settings):
    old = make_consumer("old")
    async with running(old, settings=settings):
        await publish(settings, "orders", *numbered(0), event("order", "b-1", b"{", key="b"))
        await eventually(lambda: dead_letters(engine))
        await caught_up(engine, settings, "old")
        with pytest.raises(AdminError, match="is running"):
            await retire_consumer(engine, settings, "old")
    with pytest.raises(AdminError, match="1 parked messages"):
        await retire_consumer(engine, settings, "old")
    with pytest.raises(AdminError, match="does not read topic"):
        await retire_consumer(engine, settings, "old", ["answers"])
    await dismiss_dead_letters(engine, Selection(), "unreadable")
    assert "is retired" in (await command(settings, "retire", "old")).stdout
    assert (await status(engine, settings)).partitions == []
    assert "old has already applied" in await get_start_error(settings, make_consumer("new"))
    await deliver(engine, settings, old, *numbered(0, 1))
    assert await effects(engine) == ["a-0", "a-1"]


async def test_new_projection_needs_explicit_start_if_topic_lost_its_first_records(engine, settings):
    await publish(settings, "orders", *numbered(0, 1))
    await expire(settings, below=1)
    assert "offsets 0 to 0" in await get_start_error(settings, make_consumer("view", projection=True))
    with pytest.raises(RegistrationError, match='start="beginning"'):
        await migrate(settings, [make_consumer("view", projection=True)])
    await deliver(engine, settings, make_consumer("view", projection=True, start="beginning"))
    await deliver(engine, settings, make_consumer("view", projection=True), *numbered(2))
    assert await effects(engine) == ["a-1", "a-2"]


async def test_retry_that_former_name_fetched_before_rename_is_not_applied(engine, settings, monkeypatch):
    old = Consumer("old")

    @old.listener(policy=Policy(attempts=1))
    async def fail_order(order: Order) -> None:
        raise RuntimeError

    await deliver(engine, settings, old, *numbered(0))
    await retry_dead_letters(engine, Selection())
    processor = Processor(make_consumer("old"), engine, settings)
    process_window = processor.process_window

    async def rename_then_process(source):
        await register_consumers(engine, settings, [make_consumer("new", renamed_from="old")], starting=True)
        await process_window(source)

    monkeypatch.setattr(processor, "process_window", rename_then_process)
    with pytest.raises(RegistrationError, match="was renamed to new"):
        await RetryWorker(processor).step()
    assert await effects(engine) == []


@pytest.mark.parametrize("first_run", ["without_listener", "without_topic", "before_upgrade"])
async def test_start_now_applies_later_records_of_topic_that_it_did_not_read_at_first_run(engine, settings, first_run):
    async def publish_return(number, **options):
        payload = {"customer": "r", "number": number}
        await publish(settings, "returns", event("return", f"r-{number}", payload, key="r") | options)

    consumer = make_consumer("billing", start="now")

    @consumer.listener
    async def record_return(message: Return, session: AsyncSession) -> None:
        await write_effect(session, message)

    await publish(settings, "orders", *numbered(0))
    first_release = consumer if first_run == "without_topic" else make_consumer("billing", start="now")
    await register_consumers(engine, settings, [first_release], starting=True)
    if first_run == "before_upgrade":
        await rows(engine, "UPDATE counterfoil.consumers SET starts_at_end = false, starts_at = $1", datetime.now(UTC))
    await ensure_topics(settings, ["returns"])
    await publish_return(0, timestamp_ms=1000)
    await publish_return(1)
    await deliver(engine, settings, consumer)
    assert await effects(engine) == ["r-1"]
