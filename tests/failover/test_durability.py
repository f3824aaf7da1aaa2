"""Our commits wait for the disk even where the server's default does not."""

import pytest

from counterfoil.gateway import create_key, revoke_key
from counterfoil.runtime import open_engine, transaction
from counterfoil.runtime.database import open_session_transaction
from counterfoil.system import migrate
from tests.failover.network import get_database_port, replace_ports
from tests.support.services import served, sql

# If a server crash undoes one of these, work is repeated and no result changes.
ASYNCHRONOUS_WRITES = {("outbox", "DELETE"), ("crash_markers", "INSERT"), ("send_log", "UPDATE")}

# A deferred trigger runs at COMMIT, and so sees the setting that the commit uses.
RECORD_COMMIT_SETTINGS = """
DO $$ DECLARE name text; BEGIN
    CREATE TABLE commit_settings (table_name text, operation text, setting text);
    CREATE FUNCTION record_setting() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN
        INSERT INTO public.commit_settings VALUES (TG_TABLE_NAME, TG_OP, current_setting('synchronous_commit'));
        RETURN NULL;
    END $body$;
    FOR name IN SELECT format('%I.%I', schemaname, tablename) FROM pg_tables
        WHERE schemaname IN ('counterfoil', 'gateway', 'ledger')
    LOOP
        EXECUTE format('CREATE CONSTRAINT TRIGGER record_setting AFTER INSERT OR UPDATE OR DELETE ON %s'
            ' INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION record_setting()', name);
    END LOOP;
END $$
"""


def set_synchronous_commit(settings, value):
    return replace_ports(settings, get_database_port(settings), query=f"synchronous_commit={value}")


@pytest.mark.parametrize(("default", "expected"), [("off", "on"), ("local", "local"), ("remote_apply", "remote_apply")])
async def test_transactions_raise_synchronous_commit_only_from_off(settings, default, expected):
    async with open_engine(set_synchronous_commit(settings, default)) as engine:
        async with transaction(engine) as connection:
            assert await connection.fetchval("SHOW synchronous_commit") == expected
        async with open_session_transaction(engine, timeout_s=30) as (_, connection):
            assert await connection.fetchval("SHOW synchronous_commit") == expected


async def test_only_writes_that_are_safe_to_lose_commit_asynchronously(settings):
    await migrate(settings)
    await sql(settings, RECORD_COMMIT_SETTINGS)
    async with served(set_synchronous_commit(settings, "off")) as acme:
        await acme.open()
        assert (await acme.credit("valid"))["status"] == "fulfilled"
        assert (await acme.propose("invalid", amount_minor=-1)).status_code == 422
    async with open_engine(set_synchronous_commit(settings, "off")) as engine:
        await revoke_key(engine, (await create_key(engine, "acme", "operator")).id)
    rows = await sql(settings, "SELECT DISTINCT table_name, operation, setting FROM commit_settings")
    assert {row[:2] for row in rows if row[2] == "off"} <= ASYNCHRONOUS_WRITES
    assert {row[2] for row in rows if row[:2] == ("outbox", "DELETE")} == {"off"}
    assert {row[0] for row in rows} >= {"leases", "inbox", "positions", "intents"}
