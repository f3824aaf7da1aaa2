"""Effects against a database that has lost commits. The provider applies every request unless a test says otherwise."""

import asyncio
import shutil
import subprocess
from datetime import UTC, datetime, timedelta

import asyncpg
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import RecordsToDelete
from pydantic import SecretStr
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, running
from counterfoil.consumers.admin import seek
from counterfoil.consumers.effects import (
    SEND_LOG_TOPIC,
    Applied,
    Indeterminate,
    open_desk,
    open_unlogged_period,
    schedule,
)
from counterfoil.consumers.effects.send_log_topic import SendLogTopic
from counterfoil.contracts import CounterfoilError, Message
from counterfoil.local import LocalPostgres
from counterfoil.outbox import enqueue
from counterfoil.runtime import LIBRARY_SCHEMA, open_admin, open_engine, transaction
from counterfoil.system import migrate
from tests.support import bank
from tests.support.backups import dump_database, restore_database
from tests.support.bank import KeyedPayout, SlowPayout, provider_of, reached, scheduled, stages
from tests.support.processes import command
from tests.support.services import sql
from tests.support.waiting import eventually

RECOVERED = ["RESTORED", "UNKNOWN", "RECONCILING", "RECONCILED"]


class InvoiceApproved(Message, type="invoice.approved"):
    pass


payer = Consumer("payer")


@payer.listener
async def schedule_payout(invoice: InvoiceApproved, session: AsyncSession, delivery: Delivery) -> None:
    await schedule(session, bank.Payout(), operation=delivery.operation)


async def run_effects(settings, engine, effect_ids, provider=bank.bank):
    """Return the stages of each effect once it is final or held."""
    async with running(provider, settings=settings, relay=False):
        return [await reached(engine, effect_id) for effect_id in effect_ids]


async def claim_task(desk, effect_type="payout"):
    (task,) = await eventually(lambda: desk.claim([effect_type], 1, "worker"), "a task")
    return task


async def promote_standby(settings):
    """Return whether the server accepted a connection and was promoted."""
    try:
        connection = await asyncpg.connect(settings.database_url.get_secret_value())
    except OSError, asyncpg.CannotConnectNowError:
        return False
    try:
        return await connection.fetchval("SELECT pg_promote()")
    finally:
        await connection.close()


@pytest.fixture
def settings(settings):
    """No test here waits for a lease to expire."""
    return settings.model_copy(update={"lease_s": 30})


@pytest.mark.parametrize(("look_up", "last_stage"), [(bank.find, "SUCCEEDED"), (None, "HELD")])
async def test_lost_sends_are_not_repeated_and_other_effects_are_sent(settings, engine, faulty, look_up, last_stage):
    provider = provider_of(look_up=look_up)
    in_backup = await scheduled(engine, operation="in backup")
    dump = await dump_database(settings)
    await run_effects(settings, engine, [in_backup, await scheduled(engine, operation="after backup")], provider)
    await restore_database(settings, dump)

    effect_ids = [in_backup, *[await scheduled(engine, operation=key) for key in ("after backup", "new")]]
    assert await run_effects(settings, engine, effect_ids, provider) == [
        [*RECOVERED, last_stage],
        [*RECOVERED, last_stage],
        ["DISPATCHING", "SUCCEEDED"],
    ]
    assert sorted(request.key for request in faulty.requests) == sorted(effect_ids)


@pytest.mark.parametrize("backup_predates_log", [False, True])
async def test_effect_that_a_listener_schedules_again_is_looked_up(settings, engine, faulty, backup_predates_log):
    async def wait_for_payouts(payout_count):
        query = "SELECT FROM counterfoil.effects WHERE state = 'succeeded' HAVING count(*) = $1"
        await eventually(lambda: sql(settings, query, payout_count), f"{payout_count} payouts")

    async def approve_invoice(number):
        async with engine.begin() as connection:
            await enqueue(connection, InvoiceApproved(), operation=f"invoice-{number}")
        await wait_for_payouts(number)
        await eventually(lambda: sql(settings, "SELECT FROM counterfoil.outbox HAVING count(*) = 0"))

    await migrate(settings, [payer, bank.bank])
    async with running(payer, bank.bank, settings=settings):
        await approve_invoice(1)
        dump = await dump_database(settings)
        await approve_invoice(2)
    await restore_database(settings, dump)
    if backup_predates_log:
        await sql(settings, "UPDATE counterfoil.send_log SET created_at = now(), record_key = 'has no records'")

    async with running(payer, bank.bank, settings=settings):
        await eventually(lambda: sql(settings, "SELECT FROM counterfoil.positions WHERE stopped IS NOT NULL"))
        await seek("payer", engine, settings, "position")
        await wait_for_payouts(2)
    assert (len(faulty.requests), faulty.look_ups) == (2, [faulty.requests[1].key])
    assert await sql(settings, "SELECT unlogged_since IS NOT NULL FROM counterfoil.send_log") == [
        (backup_predates_log,)
    ]


async def test_restart_is_told_from_snapshot_and_promotion_that_lost_a_send(settings, faulty, tmp_path):
    provider, data, snapshot = provider_of(look_up=None), tmp_path / "server" / "data", tmp_path / "snapshot"
    with LocalPostgres(tmp_path / "server", settings={"fsync": "off", "shared_buffers": "16MB"}) as server:
        settings = settings.model_copy(update={"database_url": SecretStr(server.url())})

        async def run_effect(operation):
            async with open_engine(settings) as engine:
                await LIBRARY_SCHEMA.migrate(engine)
                (stage_names,) = await run_effects(
                    settings, engine, [await scheduled(engine, operation=operation)], provider
                )
                return stage_names[-1]

        def restore_snapshot():
            server.stop()
            shutil.rmtree(data)
            subprocess.run(["cp", "-a", snapshot, data], check=True)

        assert await run_effect("before the crash") == "SUCCEEDED"
        server.kill()
        await asyncio.to_thread(subprocess.run, ["cp", "-a", data, snapshot], check=True)
        server.start()
        assert await run_effect("after the crash") == "SUCCEEDED"

        # The same files as after the crash, so the same timeline and system identifier.
        restore_snapshot()
        server.start()
        assert await run_effect("after the crash") == "HELD"

        restore_snapshot()
        (data / "standby.signal").touch()
        startup = asyncio.create_task(asyncio.to_thread(server.start))
        await eventually(lambda: promote_standby(settings), "the promotion")
        await startup
        assert [await run_effect(key) for key in ("after the crash", "after the promotion")] == ["HELD", "SUCCEEDED"]
        assert len(faulty.requests) == 3


@pytest.mark.parametrize("faulty", [True], indirect=True)
async def test_lost_send_is_repeated_while_provider_deduplicates(settings, engine, faulty):
    provider, effect_id = provider_of(look_up=None), await scheduled(engine, KeyedPayout())
    dump = await dump_database(settings)
    await run_effects(settings, engine, [effect_id], provider)
    await restore_database(settings, dump)
    assert await run_effects(settings, engine, [effect_id], provider) == [
        [*RECOVERED, "ATTEMPT_CREATED", "DISPATCHING", "SUCCEEDED"]
    ]
    assert (len(faulty.requests), len(faulty.effects)) == (2, 1)


async def test_idempotency_key_ttl_counts_from_lost_send(settings, engine):
    dump = await dump_database(settings)
    effect_id = await scheduled(engine, bank.BrieflyKeyedPayout())
    async with open_desk(settings) as desk:
        call = await claim_task(desk, "payout.briefly")
        await restore_database(settings, dump)
        await scheduled(engine, bank.BrieflyKeyedPayout())
        look_up = await claim_task(desk, "payout.briefly")
        await desk.complete({(effect_id, look_up.fence): Indeterminate("not found")}, "worker")
    assert (look_up.kind, look_up.first_sent_at) == ("look_up", call.first_sent_at)
    assert await stages(engine, effect_id) == [*RECOVERED, "HELD"]


async def test_lost_refusal_stays_final(settings, engine, faulty):
    faulty.script("refuses")
    effect_id, dump = await scheduled(engine), await dump_database(settings)
    await run_effects(settings, engine, [effect_id])
    receipts = await sql(settings, "SELECT receipt FROM counterfoil.effects")
    await restore_database(settings, dump)
    assert await run_effects(settings, engine, [effect_id]) == [["RESTORED", "RESTORED", "REFUSED"]]
    assert (await sql(settings, "SELECT receipt FROM counterfoil.effects"), faulty.effects) == (receipts, [])


@pytest.mark.parametrize(("applied", "last_stage"), [(True, "HELD"), (False, "REFUSED")])
async def test_effect_is_not_sent_after_its_resolution_is_lost(settings, engine, applied, last_stage):
    effect_id, dump = await scheduled(engine), await dump_database(settings)
    async with open_desk(settings) as desk:
        await desk.resolve(effect_id, applied=applied, actor="operator", reason="settled by hand")
        await restore_database(settings, dump)
        assert await desk.claim(["payout"], 1, "worker") == []
    assert (await stages(engine, effect_id))[-1] == last_stage


@pytest.mark.parametrize("check_follows_send", [False, True])
async def test_no_call_is_issued_when_restore_comes_between_check_and_claim(settings, engine, check_follows_send):
    effect_id, dump = await scheduled(engine, SlowPayout()), await dump_database(settings)
    async with open_desk(settings) as first_desk, open_desk(settings) as second_desk:
        assert await second_desk.prepare_claim(["payout.slow"])
        call = await claim_task(first_desk, "payout.slow")
        await first_desk.complete({(effect_id, call.fence): Applied()}, "worker")
        if check_follows_send:
            await second_desk.send_log.find_lost_events()
        await restore_database(settings, dump)
        assert await second_desk.claim_prepared(["payout.slow"], 1, "worker") == []
    assert await stages(engine, effect_id) == ["DISPATCHING", "NOT_SENT", "RESTORED", "UNKNOWN"]


async def test_no_call_is_issued_when_lost_send_is_found_between_claim_and_append(settings, engine, monkeypatch):
    await scheduled(engine, SlowPayout())
    dump = await dump_database(settings)
    async with open_desk(settings) as desk:
        record_sends = desk.send_log.record_sends

        async def check_log_and_record_sends(sends):
            await desk.send_log.find_lost_events()
            return await record_sends(sends)

        await claim_task(desk, "payout.slow")
        await restore_database(settings, dump)
        monkeypatch.setattr(desk.send_log, "record_sends", check_log_and_record_sends)
        assert await desk.claim_prepared(["payout.slow"], 1, "worker") == []


async def test_no_call_is_issued_when_its_claim_is_lost_before_it_is_logged(settings, engine, monkeypatch):
    await scheduled(engine, SlowPayout())
    dump, append_record = await dump_database(settings), SendLogTopic.append_record

    async def restore_and_append(topic, key, value):
        await restore_database(settings, dump)
        return await append_record(topic, key, value)

    monkeypatch.setattr(SendLogTopic, "append_record", restore_and_append)
    async with open_desk(settings) as desk:
        assert await desk.prepare_claim(["payout.slow"])
        assert await desk.claim_prepared(["payout.slow"], 1, "worker") == []


async def test_failed_append_issues_no_call_and_leaves_no_doubt(settings, engine, monkeypatch):
    effect_id, append_record = await scheduled(engine), SendLogTopic.append_record

    async def append_and_time_out(topic, key, value):
        await append_record(topic, key, value)
        raise TimeoutError

    async with open_desk(settings) as desk:
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(SendLogTopic, "append_record", append_and_time_out)
            await claim_task(desk)
        call = await claim_task(desk)
    assert (call.kind, call.attempt) == ("call", 1)
    assert await stages(engine, effect_id) == ["DISPATCHING", "NOT_SENT", "DISPATCHING"]


async def test_sends_of_another_database_put_nothing_in_doubt(settings, engine, servers):
    other_url = servers.create_database(settings.topic_prefix.replace(".", "-other"))
    other_settings = settings.model_copy(update={"database_url": SecretStr(other_url)})
    async with open_desk(other_settings) as other_desk, open_desk(settings) as desk:
        await LIBRARY_SCHEMA.migrate(other_desk.engine)
        for current_desk in (other_desk, desk):
            await scheduled(current_desk.engine)
            assert (await claim_task(current_desk)).kind == "call"


async def test_records_that_expired_unread_put_every_effect_in_doubt(settings, engine):
    async with open_desk(settings) as desk:
        await scheduled(engine, operation="before the backup")
        await claim_task(desk)
        effect_id, dump = await scheduled(engine), await dump_database(settings)
        await claim_task(desk)
        async with open_admin(settings) as admin:
            await admin.delete_records({TopicPartition(settings.topic_prefix + SEND_LOG_TOPIC, 0): RecordsToDelete(2)})
        await restore_database(settings, dump)
        task = await claim_task(desk)
    assert (task.id, task.kind) == (effect_id, "look_up")


async def test_log_is_read_again_when_it_ends_below_stored_position(settings, engine):
    for operation in ("first", "second"):
        await scheduled(engine, operation=operation)
        async with open_desk(settings) as desk:
            assert (await claim_task(desk)).kind == "call"
        await sql(settings, "UPDATE counterfoil.send_log SET next_offset = next_offset + 100")
    assert await sql(settings, "SELECT next_offset FROM counterfoil.send_log") == [(102,)]


async def test_restored_command_requires_look_up_until_it_is_ended(settings, engine, faulty):
    since = datetime.now(UTC) - timedelta(hours=2)
    effect_ids = [await scheduled(engine, operation="in backup")]
    await command(settings, "holds", "restored", f"--since={since.isoformat()}")
    effect_ids.append(await scheduled(engine, operation="scheduled later"))
    for stage_names in await run_effects(settings, engine, effect_ids):
        assert stage_names == [*RECOVERED, "DISPATCHING", "SUCCEEDED"]

    # Its provider retains a key for one hour.
    provider, keyed_id = provider_of(look_up=None), await scheduled(engine, KeyedPayout())
    assert await run_effects(settings, engine, [keyed_id], provider) == [[*RECOVERED, "HELD"]]

    await command(settings, "holds", "restored", "--end")
    new_id = await scheduled(engine, operation="after the end")
    assert await run_effects(settings, engine, [new_id], provider) == [["DISPATCHING", "SUCCEEDED"]]


@pytest.mark.parametrize(
    ("since", "message"), [(datetime(2020, 1, 1), "timezone-aware"), (datetime(2999, 1, 1, tzinfo=UTC), "future")]
)
async def test_unlogged_period_rejects_invalid_start(engine, since, message):
    with pytest.raises(CounterfoilError, match=message):
        async with transaction(engine) as connection:
            await open_unlogged_period(connection, since)


@pytest.mark.parametrize(("lost_event", "last_stage"), [("send", "UNKNOWN"), ("refusal", "REFUSED")])
async def test_resolve_is_rejected_when_database_has_lost_an_event_of_the_effect(
    settings, engine, lost_event, last_stage
):
    effect_id, dump = await scheduled(engine, SlowPayout()), await dump_database(settings)
    async with open_desk(settings) as desk:
        if lost_event == "send":
            await claim_task(desk, "payout.slow")
        else:
            await desk.resolve(effect_id, applied=False, actor="operator", reason="not needed")
        await restore_database(settings, dump)
        with pytest.raises(CounterfoilError, match="the database had lost events"):
            await desk.resolve(effect_id, applied=lost_event != "send", actor="operator", reason="it shows no send")
    assert (await stages(engine, effect_id))[-1] == last_stage
