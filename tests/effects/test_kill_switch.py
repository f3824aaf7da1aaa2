"""The kill switch on effects that no gateway released."""

import asyncio

import pytest

from counterfoil.consumers import running
from counterfoil.consumers.effects import Desk
from counterfoil.gateway import Actions, set_switch
from counterfoil.runtime import connect
from counterfoil.system import migrate, migration_script
from tests.console.mounting import mounted
from tests.support import bank
from tests.support.services import served
from tests.support.shop import rows
from tests.support.waiting import eventually


@pytest.fixture
async def console_schema(settings):
    await migrate(settings, console=True)


async def claim_tenants(engine):
    return sorted(task.tenant for task in await Desk(engine, lease_s=60).claim(["payout"], 10, "worker"))


async def test_console_switch_postpones_scheduled_effect_without_gateway(settings, engine, faulty, console_schema):
    async with mounted(settings, engine, tenant="*") as visitor, running(bank.bank, settings=settings):
        page = await visitor.submit(await visitor.get("/controls"), "turn=on", reason="an incident")
        effect_id = await bank.scheduled(engine, operation="payout-1")
        assert await bank.reached(engine, effect_id, "POSTPONED", "SUCCEEDED") == ["POSTPONED"]
        assert "the kill switch is on" in await visitor.get("/operation", tenant="default", key="payout-1")
        assert faulty.requests == []
        await visitor.submit(page, "turn=off", reason="resolved")
        assert await bank.reached(engine, effect_id) == ["POSTPONED", "DISPATCHING", "SUCCEEDED"]
    assert len(faulty.effects) == 1


async def test_switch_for_one_tenant_or_group_does_not_postpone_other_effects(settings, engine, console_schema):
    async with mounted(settings, engine, tenant="*") as visitor:
        page = await visitor.post("/controls/switch", turn="on", tenant="default", reason="an incident")
        assert "is now on" in page
    await set_switch(engine, True, group="credits", actor="test", reason="drill")
    for tenant in ("default", "globex"):
        await bank.scheduled(engine, tenant=tenant)
    assert await claim_tenants(engine) == ["globex"]


async def test_http_worker_gets_no_call_while_switch_is_on(settings, engine):
    async with served(settings, ["gateway"], actions=Actions([bank.pay_out])) as acme:

        async def claim_tasks():
            body = {"types": ["payout"], "limit": 5}
            return (await acme.http.post("/v1/effects/claim", json=body, headers=acme.headers("worker"))).json()[
                "tasks"
            ]

        await bank.scheduled(engine, tenant=acme.name)
        await set_switch(engine, True, tenant=acme.name, actor="test", reason="drill")
        assert await claim_tasks() == []
        await set_switch(engine, False, tenant=acme.name, actor="test", reason="over")
        assert [task["kind"] for task in await eventually(claim_tasks)] == ["call"]


async def test_claim_waits_for_switch_that_has_not_committed(engine, console_schema):
    async def wait_for_lock(lock_type):
        query = f"""SELECT true FROM pg_locks JOIN pg_database ON oid = database
        WHERE NOT granted AND locktype = '{lock_type}' AND datname = current_database()"""
        await eventually(lambda: rows(engine, query), f"a blocked {lock_type} lock", 20)

    await bank.scheduled(engine)
    async with connect(engine) as connection, connection.transaction():
        await connection.execute("LOCK gateway.audit IN SHARE MODE")
        switch = asyncio.create_task(set_switch(engine, True, actor="test", reason="drill"))
        await wait_for_lock("relation")
        claim = asyncio.create_task(claim_tenants(engine))
        await wait_for_lock("advisory")
    assert (await switch, await claim) == (True, [])


async def test_switch_is_read_when_caller_and_library_owner_have_no_grant_on_gateway_schema(engine):
    async with connect(engine) as connection:
        await connection.execute(f"""
            BEGIN; CREATE ROLE library_owner; CREATE ROLE library_user;
            GRANT USAGE ON SCHEMA counterfoil TO library_user;
            ALTER FUNCTION counterfoil.lock_stopped_tenants OWNER TO library_owner;
            DROP SCHEMA IF EXISTS gateway CASCADE; {migration_script(console=True)}
            INSERT INTO gateway.switches (tenant, action_group, actor, reason) VALUES ('globex', '', 'test', 'drill');
            SET LOCAL ROLE library_user
        """)
        stopped_tenants = await connection.fetchval("SELECT counterfoil.lock_stopped_tenants()")
        await connection.execute("ROLLBACK")
    assert stopped_tenants == ["globex"]
