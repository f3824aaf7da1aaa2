"""Data stored by commit 41a550e is processed completely, once and in order after `migrate`."""

from collections import Counter, defaultdict
from hashlib import sha256
from secrets import token_hex

import pytest

from counterfoil.consumers import running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters, list_parked, retry_dead_letters
from counterfoil.consumers.effects import list_holds, schedule
from counterfoil.gateway import GATEWAY_SCHEMA
from counterfoil.ledger import LEDGER_SCHEMA
from counterfoil.local import LocalKafka
from counterfoil.outbox import enqueue
from counterfoil.runtime import LIBRARY_SCHEMA, ensure_topics, open_engine
from counterfoil.system import migrate, serving, verify
from tests.support.kafka import data, header, publish, read_topic
from tests.support.processes import command
from tests.support.services import client
from tests.support.shop import rows
from tests.support.waiting import eventually
from tests.upgrade import application
from tests.upgrade.application import ACTIONS, TENANT, OrderCancelled, OrderPlaced, Payout
from tests.upgrade.restore import MANIFEST, restore_fixture

PAYOUT_INVOICES = ["dispatching", "held", "scheduled", "succeeded", "unknown"]
EXPECTED_OPERATIONS = {
    "alice": ["alice-1"],
    "carol": ["carol-1", "carol-2", "carol-3", "carol-4", "carol-5"],
    "carol-cancel": ["carol-cancel-1", "carol-cancel-2"],
    "dave": ["dave-1", "dave-2", "dave-3", "dave-4", "dave-5"],
    "erin": ["erin-2"],
    "grace": ["grace-1", "grace-2"],
    "ivan": ["ivan-due"],
}
EXPECTED_REFUSALS = {"bob-1": "no_credit", "erin-1": "dismissed"}


@pytest.mark.parametrize("schema", [LIBRARY_SCHEMA, GATEWAY_SCHEMA, LEDGER_SCHEMA], ids=lambda schema: schema.name)
def test_released_migrations_are_unchanged_and_come_first(schema):
    expected = list(MANIFEST["migration_checksums"][schema.name].items())
    actual = [(name, sha256(sql.encode()).hexdigest()) for name, sql in schema.migrations().items()]
    assert actual[: len(expected)] == expected


@pytest.fixture
async def settings(counterfoil_sandboxes, tmp_path):
    """The restored deployment. It needs its own broker, because stored hashes fix the topic prefix."""
    urls = [counterfoil_sandboxes.create(f"upgrade{token_hex(5)}").url for _ in range(2)]
    with LocalKafka(tmp_path / "kafka") as kafka:
        settings = application.create_settings(*urls, kafka.bootstrap, tmp_path)
        await restore_fixture(settings)
        yield settings
        kafka.kill_broker(0)


async def test_stored_work_completes_once_and_in_order_after_migrate(settings):
    async with open_engine(settings) as engine:
        billing, bank = application.create_billing(errors={}), application.create_bank(engine)
        await migrate(settings, actions=ACTIONS)
        await migrate(settings, [billing, bank])
        async with (
            running(billing, bank, settings=settings, relay=False),
            serving(settings, port=0, actions=ACTIONS, providers=[bank]) as server,
            client(server.url) as http,
        ):
            await check_consumer_messages(engine)
            await check_relay_messages(engine, settings)
            await check_effects(engine, settings)
            await check_intents(http, settings)
            await check_resends_are_duplicates(engine, settings)
            await wait_for_rows(engine, "SELECT delayed FROM counterfoil.outbox", [(True,)])
        assert await list_parked(engine, Selection(), states=("retrying", "waiting", "dead")) == []
        assert await fetch_applied_operations(engine) == EXPECTED_OPERATIONS
        payments = await rows(engine, "SELECT invoice FROM bank_payments")
        assert sorted(invoice for (invoice,) in payments) == sorted([*PAYOUT_INVOICES, "held-intent"])
    report = await verify(settings)
    assert (report.violations, report.entries, report.pending) == ([], 5, 0)


async def check_consumer_messages(engine):
    """Retries resume without a command. A dead letter blocks its key, for new messages too, until it is retried."""
    async with engine.begin() as connection:
        await enqueue(connection, OrderPlaced(customer="dave"), operation="dave-5", tenant=TENANT)
    unblocked = {key: operations for key, operations in EXPECTED_OPERATIONS.items() if key != "dave"}
    await wait_for_parked(engine, "billing", "waiting", ["dave-2", "dave-3", "dave-4", "dave-5"])
    await wait_for_value(lambda: fetch_applied_operations(engine), unblocked)

    assert len(await retry_dead_letters(engine, Selection(cause="PermissionError"))) == 2
    assert len(await dismiss_dead_letters(engine, Selection(cause="unreadable"), "not JSON")) == 1
    await wait_for_value(lambda: fetch_applied_operations(engine), EXPECTED_OPERATIONS)
    await wait_for_rows(engine, "SELECT operation FROM applied_operations WHERE tenant = 'globex'", [("dave-1",)])


async def check_relay_messages(engine, settings):
    """Unsent rows queue behind the relay's parked rows of the same key."""
    await wait_for_parked(engine, "relay", "waiting", ["document-2", "document-3", "shipment-2", "shipment-3"])
    await ensure_topics(settings, ["shipment"])
    assert len(await retry_dead_letters(engine, Selection(cause="MessageSizeTooLargeError"))) == 1
    for topic in ("shipment", "document"):
        operations = [header(record, "ce_operation") for record in await read_topic(settings, topic, at_least=3)]
        assert list(dict.fromkeys(operations)) == [f"{topic}-{number}" for number in (1, 2, 3)]


async def check_effects(engine, settings):
    """Open effects finish without a command, and holds stay until an operator asks for a lookup."""
    query = "SELECT operation, state FROM counterfoil.effects WHERE state <> 'succeeded' ORDER BY 1"
    await wait_for_rows(engine, query, [("held", "held"), ("held-intent", "held")])
    assert len(await list_holds(engine)) == 2
    await command(settings, "holds", "recheck", "--all")
    await wait_for_rows(engine, query, [])
    receipts = await read_topic(settings, "payout.receipts", at_least=len(PAYOUT_INVOICES) + 1)
    assert {data(record)["result"]["paid"] for record in receipts} == {*PAYOUT_INVOICES, "held-intent"}
    async with engine.begin() as connection:
        for invoice in PAYOUT_INVOICES:
            await schedule(connection, Payout(invoice=invoice), operation=invoice, tenant=TENANT)
    assert await rows(engine, "SELECT count(*) FROM counterfoil.effects") == [(len(PAYOUT_INVOICES) + 1,)]


async def check_intents(http, settings):
    """Stored API keys work, every intent ends, and a repeated request is a replay."""
    headers = {role: {"Authorization": f"Bearer {key}"} for role, key in MANIFEST["api_keys"].items()}
    account = {"account": "opened-after-upgrade", "currency": "EUR"}
    (await http.post("/v1/accounts", json=account, headers=headers["operator"])).raise_for_status()
    approval_path = f"/v1/intents/{MANIFEST['intents']['awaiting-approval']['id']}/approve"
    (await http.post(approval_path, headers=headers["approver"])).raise_for_status()
    for key, intent in MANIFEST["intents"].items():
        response = await http.get(f"/v1/intents/{intent['id']}?wait=45", headers=headers["proposer"])
        assert response.json()["status"] == ("refused" if key == "refused" else "fulfilled"), key
        repeat = await http.post(
            "/v1/intents", json=intent["body"], headers=headers["proposer"] | {"Idempotency-Key": key}
        )
        assert "idempotent-replayed" in repeat.headers, key
        assert (repeat.json()["id"], repeat.json()["receipt"]) == (intent["id"], response.json()["receipt"])

    requests = await read_topic(settings, "credit.requested")
    receipt_count = len(await read_topic(settings, "credit.receipts"))
    copies = [{"key": record.key, "value": record.value, "headers": list(record.headers)} for record in requests]
    await publish(settings, "credit.requested", *copies)
    receipts = await read_topic(settings, "credit.receipts", at_least=receipt_count + len(requests))
    assert len({(header(record, "ce_id"), record.value) for record in receipts}) == 6
    for name, balance_minor in ("alice", 76_111), ("opened-after-upgrade", 0):
        response = await http.get(f"/v1/accounts/{name}", headers=headers["proposer"])
        assert response.json()["balance_minor"] == balance_minor


async def check_resends_are_duplicates(engine, settings):
    """Each resend gets the reply that was saved for it, although the listeners would now apply all of them."""
    applied = [operation for operations in EXPECTED_OPERATIONS.values() for operation in operations]
    operations = [*applied, *EXPECTED_REFUSALS]
    await wait_for_rows(engine, "SELECT delayed FROM counterfoil.outbox", [(True,)])
    replies_before = await count_replies(settings)
    codes = {(operation, code) for operation, code, _ in replies_before}
    assert codes == {(operation, EXPECTED_REFUSALS.get(operation)) for operation in operations} | {
        ("alice-1", "conflict")
    }
    async with engine.begin() as connection:
        await enqueue(connection, OrderPlaced(customer="alice", amount_minor=999), operation="alice-1", tenant=TENANT)
        for operation in operations:
            model = OrderCancelled if "cancel" in operation else OrderPlaced
            await enqueue(connection, model(customer=operation.partition("-")[0]), operation=operation, tenant=TENANT)

    async def find_replies_not_repeated():
        replies = await count_replies(settings)
        assert replies.keys() == replies_before.keys()
        return [reply for reply, count in replies.items() if count == replies_before[reply]]

    await wait_for_value(find_replies_not_repeated, [])
    assert await rows(engine, "SELECT operation FROM counterfoil.conflicts") == [("alice-1",)]


async def count_replies(settings):
    """Count the tenant's replies by request, refusal code and message id."""
    return Counter(
        (header(record, "ce_inreplyto"), data(record).get("code"), header(record, "ce_id"))
        for record in await read_topic(settings, "order.replies")
        if header(record, "ce_tenant") == TENANT
    )


async def fetch_applied_operations(engine):
    """Return the tenant's operations in the order of their effects, grouped by customer and topic."""
    operations = defaultdict(list)
    for (operation,) in await rows(
        engine, "SELECT operation FROM applied_operations WHERE tenant = $1 ORDER BY id", TENANT
    ):
        operations[operation.rpartition("-")[0]].append(operation)
    return dict(operations)


async def wait_for_parked(engine, owner, state, expected):
    async def fetch_operations():
        messages = await list_parked(engine, Selection(), states=(state,))
        return sorted(message.operation for message in messages if message.owner == owner)

    await wait_for_value(fetch_operations, expected)


async def wait_for_rows(engine, query, expected):
    await wait_for_value(lambda: rows(engine, query), expected)


async def wait_for_value(fetch_value, expected):
    """Poll until `fetch_value()` returns `expected`. A failure shows the last value."""
    value = None

    async def is_expected():
        nonlocal value
        value = await fetch_value()
        return value == expected

    try:
        await eventually(is_expected)
    except AssertionError as error:
        error.add_note(f"expected {expected}, got {value}")
        raise
