"""The thirteen cases of the receiver contract, sent straight to the ledger's topic."""

import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from counterfoil.consumers import running
from counterfoil.ledger import find_account, ledger, open_account
from counterfoil.runtime import connect, open_admin, transaction
from counterfoil.system import migrate
from tests.support.kafka import data, header, list_message_headers, publish, read_topic
from tests.support.processes import counterfoil_process
from tests.support.services import credit_event, params
from tests.support.shop import rows
from tests.support.waiting import eventually


@pytest.fixture(autouse=True)
async def accounts(settings, engine):
    await migrate(settings, [ledger])
    for tenant, account in [("acme", "alice"), ("acme", "bob"), ("globex", "alice")]:
        await open_account(engine, tenant, account, "EUR")


async def send(settings, *events):
    await publish(settings, "credit.requested", *events)


async def answers(settings, count):
    return await read_topic(settings, "credit.receipts", count)


async def settle(settings, *events):
    await send(settings, *events)
    async with running(ledger, settings=settings):
        return await answers(settings, len(events))


async def books(engine, account="alice", tenant="acme"):
    """An account's balance, and how many entries the whole ledger has."""
    ((entries,),) = await rows(engine, "SELECT count(*) FROM ledger.entries")
    return (await find_account(engine, tenant, account)).balance_minor, entries


def types(records):
    return sorted(header(record, "ce_type") for record in records)


def distinct(records):
    return {(record.value, list_message_headers(record)) for record in records}


async def test_a_repeated_request_gets_the_saved_receipt(settings, engine):
    async with running(ledger, settings=settings):
        await send(settings, credit_event("k"))
        await answers(settings, 1)
        await send(settings, credit_event("k"))
        receipts = await answers(settings, 2)
    assert len(distinct(receipts)) == 1
    assert params().items() <= data(receipts[0]).items()
    assert await books(engine) == (2500, 1)


async def check_conflict(settings, engine, **change):
    first, changed = credit_event("k") | {"partition": 0}, credit_event("k", **change) | {"partition": 0}
    records = {header(record, "ce_type"): data(record) for record in await settle(settings, first, changed)}
    assert records.keys() == {"credit.applied", "credit.requested.conflict"}
    assert records["credit.requested.conflict"]["request"] == params(**change)
    assert await books(engine) == (2500, 1)


async def test_a_changed_amount_is_a_conflict(settings, engine):
    await check_conflict(settings, engine, amount_minor=2501)


async def test_a_changed_destination_is_a_conflict(settings, engine):
    await check_conflict(settings, engine, account="bob")


async def test_a_changed_currency_is_a_conflict(settings, engine):
    await check_conflict(settings, engine, currency="USD")


async def test_identities_are_scoped_to_their_tenant(settings, engine):
    receipts = await settle(settings, credit_event("k"), credit_event("k", tenant="globex", amount_minor=7))
    assert types(receipts) == ["credit.applied"] * 2
    assert (await books(engine), await books(engine, tenant="globex")) == ((2500, 2), (7, 2))


async def test_invalid_input_has_no_effect(settings, engine):
    changes = [{"amount_minor": each} for each in (0, -1, 25.0, "2500", True, 2**63)] + [{"currency": "eur"}, {"x": 1}]
    # Each has a key of its own, so that none waits behind another.
    await send(settings, *(credit_event(f"k{n}", **change) | {"key": b"%d" % n} for n, change in enumerate(changes)))

    async def all_are_dead_letters():
        return await rows(engine, "SELECT state, cause FROM counterfoil.parked") == [("dead", "unreadable")] * 8

    async with running(ledger, settings=settings):
        await eventually(all_are_dead_letters)
    assert await books(engine) == (0, 0)


async def test_a_missing_account_is_refused_for_good(settings, engine):
    async with running(ledger, settings=settings):
        await send(settings, credit_event("k", account="carol"))
        await answers(settings, 1)
        await open_account(engine, "acme", "carol", "EUR")
        await send(settings, credit_event("k", account="carol"))
        refusals = await answers(settings, 2)
    assert [data(refusal)["code"] for refusal in refusals] == ["unknown_account"] * 2
    assert await books(engine, "carol") == (0, 0)


async def test_a_rollback_before_commit_leaves_nothing_and_the_retry_credits_once(settings, engine):
    async with connect(engine) as driver:
        await driver.execute("""
            CREATE SEQUENCE commits;
            CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS
                $$ BEGIN IF nextval('commits') = 1 THEN RAISE 'not this time'; END IF; RETURN NULL; END $$;
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON ledger.entries
                INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION fail_once()""")
    receipts = await settle(settings, credit_event("k"))
    assert await rows(engine, "SELECT last_value FROM commits") == [(2,)]
    assert [data(receipt)["balance_minor"] for receipt in receipts] == [2500]
    assert await books(engine) == (2500, 1)


async def test_a_response_lost_after_commit_is_recovered_by_a_retry(settings, engine):
    await send(settings, credit_event("k"))
    async with running(ledger, settings=settings, relay=False):
        ((lost,),) = await eventually(lambda: rows(engine, "DELETE FROM counterfoil.outbox RETURNING data"))
    assert [receipt.value for receipt in await settle(settings, credit_event("k"))] == [lost]
    assert await books(engine) == (2500, 1)


@asynccontextmanager
async def three_ledgers(settings):
    async def one_partition_each():
        async with open_admin(settings) as admin:
            (described,) = await admin.describe_consumer_groups([settings.group_prefix + "ledger"])
        group = described.to_object()["groups"][0]
        return group["state"] == "Stable" and len(group["members"]) == 3

    async with AsyncExitStack() as stack:
        await asyncio.gather(*(stack.enter_async_context(running(ledger, settings=settings)) for _ in range(3)))
        await eventually(one_partition_each)
        yield


async def race(settings, engine, keys):
    """Spreads the requests over three ledgers, and lets them go only when all three want the account."""

    async def all_are_waiting():
        return await rows(
            engine,
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            " AND query LIKE '%ledger.accounts%' HAVING count(*) = 3",
        )

    async with three_ledgers(settings):
        async with transaction(engine) as driver:
            await driver.execute("SELECT FROM ledger.accounts FOR UPDATE")
            await send(settings, *(credit_event(key) | {"partition": n % 3} for n, key in enumerate(keys)))
            await eventually(all_are_waiting, deadline_s=25)
        return await answers(settings, len(keys))


async def test_twelve_concurrent_attempts_with_one_key_credit_once(settings, engine):
    receipts = await race(settings, engine, ["k"] * 12)
    assert (len(receipts), len(distinct(receipts))) == (12, 1)
    assert await books(engine) == (2500, 1)


async def test_twelve_concurrent_attempts_with_twelve_keys_lose_no_update(settings, engine):
    receipts = await race(settings, engine, [f"k{n}" for n in range(12)])
    assert sorted(data(receipt)["balance_minor"] for receipt in receipts) == [2500 * n for n in range(1, 13)]
    assert await books(engine) == (30_000, 12)


async def halt(settings, directory, fault):
    await send(settings, credit_event("k"))
    with counterfoil_process(settings, directory, "run", "ledger", "--no-relay", fault=fault) as process:
        assert await asyncio.to_thread(process.wait, 60) == -signal.SIGKILL


async def check_recovery(settings, engine):
    await send(settings, credit_event("k"))
    async with running(ledger, settings=settings):
        assert len(distinct(await answers(settings, 2))) == 1
    assert await books(engine) == (2500, 1)


async def test_a_process_halt_before_commit_recovers_with_zero_initial_effect(settings, engine, tmp_path):
    await halt(settings, tmp_path, "consumer.before_commit")
    assert await books(engine) == (0, 0)
    await check_recovery(settings, engine)


async def test_a_process_halt_after_commit_recovers_with_one_initial_effect(settings, engine, tmp_path):
    await halt(settings, tmp_path, "consumer.after_commit")
    assert await books(engine) == (2500, 1)
    await check_recovery(settings, engine)
