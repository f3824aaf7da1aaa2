"""No message blocks other keys for ever, whatever its listener raises and however it ends or stalls the process."""

import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest
from asyncpg import QueryCanceledError
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, ListenerError, Policy, Refused
from counterfoil.consumers.admin import Selection, retry_dead_letters
from counterfoil.consumers.pipeline import processor, sizer, watchdog
from counterfoil.consumers.pipeline.sources import CRASH_TRACKED_TRANSACTIONS
from counterfoil.consumers.store.positions import Cursor, lock_all_positions
from counterfoil.runtime import transaction
from tests.support.delivery import build_live_source, open_processor, process_events, retry_parked
from tests.support.kafka import publish
from tests.support.processes import counterfoil_process
from tests.support.shop import Order, dead_letters, effects, order, prepare, rows, write_effect
from tests.support.waiting import eventually

EVENTS = order("a", 1), order("bad", 1, "!"), order("b", 1)


def make_consumer(misbehave, **policy):
    consumer = Consumer("billing")

    @consumer.listener(policy=Policy(**{"attempts": 1} | policy))
    async def bill(order: Order, session: AsyncSession) -> None:
        await write_effect(session, order)
        if order.note:
            await misbehave(session)

    return consumer


def make_raiser(error):
    async def raise_error(session):
        raise error

    return raise_error


def make_sqlstate_raiser(sqlstate):
    async def raise_sqlstate(session):
        await session.execute(text(f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$"))

    return raise_sqlstate


async def exit_interpreter(session):
    sys.exit(3)


async def sleep_blocking(session):
    with suppress(Exception):
        time.sleep(600)  # noqa: ASYNC251


async def spin_in_task(session):
    async def spin():
        while True:
            pass

    async with asyncio.TaskGroup() as group:
        group.create_task(spin())


async def ignore_cancellation(session):
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.Event().wait()


async def run_endless_statement(session):
    await session.execute(text("SET LOCAL statement_timeout = 0"))
    await session.execute(text("SELECT pg_sleep(600)"))


async def leave_prepared_statement_running(session):
    driver = (await (await session.connection()).get_raw_connection()).driver_connection
    statement = await driver.prepare("SELECT pg_sleep(0.2)")
    task = asyncio.create_task(statement.fetch(), eager_start=True)
    task.add_done_callback(asyncio.Task.exception)
    raise KeyError


@pytest.mark.parametrize(
    ("misbehave", "cause"),
    [
        (make_sqlstate_raiser("40001"), "DBAPIError"),
        (make_sqlstate_raiser("53100"), "DBAPIError"),
        (exit_interpreter, "SystemExit"),
        (sleep_blocking, "timeout"),
        (spin_in_task, "timeout"),
        (ignore_cancellation, "timeout"),
        (run_endless_statement, "timeout"),
        (leave_prepared_statement_running, "KeyError"),
        (make_raiser(ExceptionGroup("", [Refused("closed"), KeyError()])), "KeyError"),
    ],
)
async def test_persistent_fault_becomes_dead_letter(counterfoil_database, monkeypatch, caplog, misbehave, cause):
    monkeypatch.setattr(watchdog, "GRACE_S", 0)
    monkeypatch.setattr(sizer, "MAX_TRANSIENT_ABORTS", 3)
    await process_events(counterfoil_database, make_consumer(misbehave, deadline_s=1), *EVENTS)
    assert await effects(counterfoil_database.engine) == ["a-1", "b-1"]
    (letter,) = await dead_letters(counterfoil_database.engine)
    assert letter.operation == "bad-1"
    assert letter.cause == cause or (cause == "DBAPIError" and "RAISE SQLSTATE" in letter.detail)
    assert "'bad-1' of 'acme' is a dead letter" in caplog.text


async def test_timeout_is_recorded_although_another_transaction_timed_out_on_its_locks(
    counterfoil_database, monkeypatch
):
    monkeypatch.setattr(processor, "_GRACE_S", 0.5)
    sessions = []

    async def hang(session):
        sessions.append(session)
        await asyncio.Event().wait()

    engine, consumer = counterfoil_database.engine, make_consumer(hang, deadline_s=0.5)
    await process_events(counterfoil_database, consumer, order("a", 1))
    async with open_processor(counterfoil_database, consumer) as shared_processor:
        source = build_live_source([order("bad", 1, "!")], Cursor(1, 0, transaction_count=CRASH_TRACKED_TRANSACTIONS))
        await shared_processor.process_window(source)
        async with transaction(engine) as connection:
            await lock_all_positions(connection, consumer.name)
            with pytest.raises(QueryCanceledError):
                await shared_processor.process_window(source)
        await shared_processor.process_window(source)
    assert (len(sessions), source.counts.parked) == (1, 1)


async def test_timeout_uses_no_attempt_when_another_listener_blocked_the_event_loop(counterfoil_database, monkeypatch):
    monkeypatch.setattr(watchdog, "GRACE_S", 0)
    waiting_started, blocking_ended = asyncio.Event(), asyncio.Event()
    waiting, blocking = Consumer("waiting"), Consumer("blocking")

    @waiting.listener(policy=Policy(attempts=1, deadline_s=1.5))
    async def wait(order: Order, session: AsyncSession) -> None:
        waiting_started.set()
        await blocking_ended.wait()
        await write_effect(session, order)

    @blocking.listener(policy=Policy(attempts=1, deadline_s=2))
    async def block(order: Order) -> None:
        try:
            await waiting_started.wait()
            time.sleep(600)  # noqa: ASYNC251
        finally:
            blocking_ended.set()

    await asyncio.gather(*(process_events(counterfoil_database, each, order("a", 1)) for each in (blocking, waiting)))
    assert await effects(counterfoil_database.engine) == ["a-1"]


async def test_slow_failure_of_list_listener_is_bisected_over_several_transactions(counterfoil_database):
    consumer, call_counts = Consumer("billing"), Counter()

    @consumer.listener(policy=Policy(attempts=1, deadline_s=0.5))
    async def bill(orders: list[Order], session: AsyncSession) -> None:
        if orders[0].note:
            call_counts[await session.scalar(text("SELECT pg_current_xact_id()::text"))] += 1
            await asyncio.sleep(0.3)
            raise KeyError

    events = order("bad", 1, "!"), *(order("a", number) for number in range(7))
    counts = await process_events(counterfoil_database, consumer, *events)
    assert (counts.parked, counts.applied) == (1, 7)
    assert max(call_counts.values()) <= 2


def test_never_retry_must_hold_exception_classes():
    with pytest.raises(ListenerError, match="never_retry must be a tuple of exception classes"):
        Policy(never_retry=[KeyError])


def wrap_error(error):
    wrapper = RuntimeError("wrapped")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize(
    "wrap", [wrap_error, lambda error: ExceptionGroup("", [ExceptionGroup("", [wrap_error(error)])])]
)
async def test_wrapped_and_grouped_errors_are_classified_by_their_content(counterfoil_database, wrap):
    async def deliver_error(error):
        consumer = make_consumer(make_raiser(wrap(error)), attempts=5, never_retry=(PermissionError,))
        return await counterfoil_database.deliver(consumer, Order(customer=repr(error), number=1, note="!"))

    assert (await deliver_error(Refused("closed"))).kind == "refused"
    assert not (await deliver_error(PermissionError())).will_retry
    assert (await deliver_error(KeyError())).will_retry


@pytest.mark.parametrize("sqlstate", ["40P01", "55P03", "53200"])
async def test_grouped_transient_error_uses_no_attempt(counterfoil_database, sqlstate):
    raisers = [make_sqlstate_raiser(sqlstate)] * 2

    async def fail_twice(session):
        if raisers:
            async with asyncio.TaskGroup() as group:
                group.create_task(raisers.pop()(session))

    await process_events(counterfoil_database, make_consumer(fail_twice), *EVENTS)
    assert await effects(counterfoil_database.engine) == ["a-1", "bad-1", "b-1"]


async def test_schema_change_under_a_cached_statement_uses_no_attempt(counterfoil_database):
    engine, consumer = counterfoil_database.engine, Consumer("billing")
    await rows(engine, "CREATE TABLE tariffs (price int)")

    @consumer.listener(policy=Policy(attempts=1))
    async def bill(order: Order, session: AsyncSession) -> None:
        await session.execute(text("SELECT * FROM tariffs"))
        await write_effect(session, order)
        if order.note:
            await session.execute(text("ALTER TABLE tariffs ADD currency text"))

    await process_events(counterfoil_database, consumer, *EVENTS)
    assert await effects(engine) == ["a-1", "bad-1", "b-1"]


async def test_failed_retry_does_not_run_the_rest_of_its_queue(counterfoil_database):
    consumer = Consumer("billing")

    @consumer.listener(policy=Policy(attempts=1))
    async def fail(message: Order) -> None:
        raise KeyError

    await process_events(counterfoil_database, consumer, *(order("a", number) for number in range(200)))
    await retry_dead_letters(counterfoil_database.engine, Selection())
    for statement in (
        "CREATE TABLE position_updates (n int)",
        "CREATE RULE counted AS ON UPDATE TO counterfoil.positions DO ALSO INSERT INTO position_updates VALUES (1)",
    ):
        await rows(counterfoil_database.engine, statement)
    await retry_parked(counterfoil_database, consumer)
    assert await rows(counterfoil_database.engine, "SELECT count(*) FROM position_updates") == [(1,)]


async def kill_process(session):
    os.kill(os.getpid(), signal.SIGKILL)


crashing = make_consumer(kill_process, attempts=10)


async def test_message_that_kills_its_process_becomes_dead_letter(engine, settings, tmp_path):
    await prepare(engine, settings)
    await publish(settings, "orders", *(event | {"partition": 0} for event in EVENTS))
    arguments = "run", "tests.consumers.test_listener_errors:crashing", "--no-relay"
    for _ in range(6):
        with counterfoil_process(settings, tmp_path, *arguments) as process:

            async def has_ended_or_finished():
                return process.poll() is not None or len(await effects(engine)) == 2

            await eventually(has_ended_or_finished)
            if process.poll() is None:
                break
    assert await effects(engine) == ["a-1", "b-1"]
    assert [(letter.operation, letter.cause) for letter in await dead_letters(engine)] == [("bad-1", "process_exit")]
    assert "'bad-1' of 'acme' is a dead letter" in "".join(log.read_text() for log in tmp_path.glob("run-*.log"))
    assert await rows(engine, "SELECT FROM counterfoil.crash_markers WHERE message_ids <> '{}'") == []
