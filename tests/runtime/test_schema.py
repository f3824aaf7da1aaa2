"""What `migrate` and start-up require of a database: UTF8, and sequences above the stored ids."""

import asyncio
from secrets import token_hex

import pytest
from sqlalchemy.exc import DBAPIError

from counterfoil.consumers import running
from counterfoil.gateway import GATEWAY_SCHEMA
from counterfoil.ledger import LEDGER_SCHEMA
from counterfoil.outbox import Relay
from counterfoil.runtime import LIBRARY_SCHEMA, SchemaError, connect, ensure_topics, open_engine
from counterfoil.system.doctor import examine
from tests.adoption.test_schema import connected, database_of, printed_sql, psql, revision
from tests.managed.secured import changed
from tests.runtime.test_parked import apply_changes, fetch_states, make_row
from tests.support.kafka import header, read_topic
from tests.support.shop import rows
from tests.support.waiting import eventually

ENQUEUE = "SELECT counterfoil.enqueue('orders', '{}', key => 'key', operation => $1)"
OUTBOX_SEQUENCE = "counterfoil.outbox_id_seq"
INSERT_AUDIT_ROWS = """
INSERT INTO gateway.audit (tenant, trace_id, stage, actor)
SELECT 'acme', gen_random_uuid(), 'proposed', repeat('x', 1000) FROM generate_series(1, $1::integer)
"""


async def reset_sequences(engine):
    """Leave every sequence as logical replication does."""
    await rows(engine, "SELECT setval(seqrelid, 1, false) FROM pg_sequence")


async def fetch_next_value(engine, sequence):
    ((value,),) = await rows(engine, f"SELECT last_value + is_called::integer FROM {sequence}")
    return value


async def enqueue_with_id(engine, id, operation="old"):
    await rows(engine, f"SELECT setval('{OUTBOX_SEQUENCE}', $1, false)", id)
    await rows(engine, ENQUEUE, operation)


async def find_failed_checks(settings):
    findings = await examine(settings, (), ["orders"])
    return {finding.check for finding in findings if finding.level == "failure"}


def replace_url(settings, **parts):
    return changed(settings, database_url=database_of(settings).set(**parts).render_as_string(hide_password=False))


@pytest.fixture
async def role(engine):
    """A role with privileges on the library's tables, and none on its sequences."""
    name = f"r{token_hex(4)}"
    async with connect(engine) as driver:
        await driver.execute(
            f"CREATE ROLE {name} LOGIN PASSWORD 'secret'; GRANT USAGE ON SCHEMA counterfoil TO {name};"
            f" GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA counterfoil TO {name}"
        )
        yield name
        await driver.execute(f"DROP OWNED BY {name}; DROP ROLE {name}")


async def test_every_entry_point_repairs_sequences_of_all_schemas(settings, engine):
    schemas = [LIBRARY_SCHEMA, GATEWAY_SCHEMA, LEDGER_SCHEMA]
    for schema in schemas:
        await schema.migrate(engine)
    await enqueue_with_id(engine, 1000)
    # More pages than are scanned in full, and no index begins with the id.
    await rows(engine, INSERT_AUDIT_ROWS, 5000)
    await rows(engine, "INSERT INTO ledger.accounts (tenant, account, currency) VALUES ('acme', 'alice', 'EUR')")
    expected = {OUTBOX_SEQUENCE: 1001, "gateway.audit_id_seq": 5001, "ledger.accounts_id_seq": 2}

    for repair in (
        lambda: asyncio.gather(*(schema.require(engine) for schema in schemas * 2)),
        lambda: asyncio.gather(*(schema.migrate(engine) for schema in schemas)),
        lambda: asyncio.gather(*(connected(settings, "psycopg", revision(schema)) for schema in schemas)),
        lambda: asyncio.to_thread(psql, settings, printed_sql()),
    ):
        await reset_sequences(engine)
        await repair()
        assert {sequence: await fetch_next_value(engine, sequence) for sequence in expected} == expected

    await rows(engine, "SELECT setval('gateway.audit_id_seq', 4999)")
    await GATEWAY_SCHEMA.require(engine)
    assert await fetch_next_value(engine, "gateway.audit_id_seq") == 5001


async def test_repair_does_not_lower_sequence_that_advanced_while_it_waited(engine):
    await enqueue_with_id(engine, 1000)
    await reset_sequences(engine)
    async with connect(engine) as producer, producer.transaction():
        await producer.execute(ENQUEUE, "new")
        repair = asyncio.create_task(LIBRARY_SCHEMA.require(engine))
        waiting = "SELECT FROM pg_locks WHERE relation = 'counterfoil.outbox'::regclass AND NOT granted"
        await eventually(lambda: rows(engine, waiting), "the repair to wait for the producer", 20)
        await producer.execute(f"SELECT setval('{OUTBOX_SEQUENCE}', 2000)")
    await repair
    assert await fetch_next_value(engine, OUTBOX_SEQUENCE) == 2001


async def test_start_up_does_not_wait_for_producers_if_no_sequence_is_stale(engine):
    await enqueue_with_id(engine, 1000)
    async with connect(engine) as producer, producer.transaction():
        await producer.execute(ENQUEUE, "new")
        await LIBRARY_SCHEMA.require(engine)
    assert await fetch_next_value(engine, OUTBOX_SEQUENCE) == 1002


async def test_messages_enqueued_before_repair_follow_rows_from_old_cluster(settings, engine):
    await ensure_topics(settings, ["orders"])
    await enqueue_with_id(engine, 1000, "old-1")
    await rows(engine, ENQUEUE, "old-2")
    await rows(engine, "UPDATE counterfoil.outbox SET xid = '9000000000' WHERE id = 1000")
    await reset_sequences(engine)
    for operation in ("new-1", "new-2"):
        await rows(engine, ENQUEUE, operation)
    assert await find_failed_checks(settings) - {"fsync", "full_page_writes", "synchronous_commit"} == {
        "sequence-values"
    }
    assert await fetch_next_value(engine, OUTBOX_SEQUENCE) == 3

    # A relay that outlives the move has no start-up.
    relay = Relay(engine, settings.model_copy(update={"lease_s": 60}))
    try:
        await eventually(relay.step)
    finally:
        await relay.close()
    records = await read_topic(settings, "orders", 4)
    assert [header(record, "ce_operation") for record in records] == ["old-1", "old-2", "new-1", "new-2"]


async def test_running_consumer_parks_behind_rows_from_old_cluster(engine):
    await rows(engine, "SELECT setval('counterfoil.parked_id_seq', 1000)")
    await apply_changes(engine, arrived=[make_row("old")])
    await reset_sequences(engine)
    await apply_changes(engine, arrived=[make_row("new")])
    assert await fetch_states(engine) == [("old", "retrying"), ("new", "waiting")]


async def test_start_up_repairs_with_table_privileges_only(settings, engine, role):
    await enqueue_with_id(engine, 1000)
    await reset_sequences(engine)
    async with running(settings=replace_url(settings, username=role, password="secret"), relay=False):
        assert await fetch_next_value(engine, OUTBOX_SEQUENCE) == 1001


async def test_error_names_grant_that_function_owner_lacks(engine, role):
    await enqueue_with_id(engine, 1000)
    await reset_sequences(engine)
    await rows(engine, f"ALTER FUNCTION counterfoil.repair_sequences OWNER TO {role}")
    with pytest.raises(SchemaError, match=f"cannot repair sequence {OUTBOX_SEQUENCE}") as raised:
        await LIBRARY_SCHEMA.require(engine)
    await rows(engine, str(raised.value).partition("run ")[2])
    await LIBRARY_SCHEMA.require(engine)
    assert await fetch_next_value(engine, OUTBOX_SEQUENCE) == 1001


async def test_table_of_untrusted_owner_is_not_read(engine, role):
    await LEDGER_SCHEMA.migrate(engine)
    await rows(engine, f"ALTER TABLE ledger.accounts OWNER TO {role}")
    with pytest.raises(SchemaError, match="owner is not trusted") as raised:
        await LEDGER_SCHEMA.require(engine)
    await rows(engine, str(raised.value).partition("run ")[2])
    await LEDGER_SCHEMA.require(engine)
    await rows(engine, "ALTER TABLE ledger.accounts OWNER TO CURRENT_USER")


async def test_database_that_is_not_utf8_is_refused(settings, engine):
    name = f"e{token_hex(4)}"
    await rows(engine, f"CREATE DATABASE {name} ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0")
    legacy_settings, message = replace_url(settings, database=name), "encoding must be UTF8, got WIN1252"
    try:
        async with open_engine(legacy_settings) as legacy_engine:
            for prepare in (LIBRARY_SCHEMA.migrate, LIBRARY_SCHEMA.require):
                with pytest.raises(SchemaError, match=message):
                    await prepare(legacy_engine)
        with pytest.raises(DBAPIError, match=message):
            await connected(legacy_settings, "psycopg", revision())
        assert message in psql(legacy_settings, printed_sql()).stderr
        assert "encoding" in await find_failed_checks(legacy_settings)
    finally:
        await rows(engine, f"DROP DATABASE {name} WITH (FORCE)")
