"""One `counterfoil serve` on two databases for these tests. Each test has tenants of its own."""

import asyncio
from contextlib import AsyncExitStack
from secrets import token_hex

import pytest

from counterfoil.gateway import EVERY_TENANT, create_key
from counterfoil.local import free_port
from counterfoil.runtime import Settings, open_engine
from counterfoil.showcase import sample
from counterfoil.system import migrate
from tests.console.visitor import Visitor
from tests.support.processes import counterfoil_process
from tests.support.services import client, new_tenant, until_listening, with_ledger_database


@pytest.fixture(scope="package")
def deployed(servers, tmp_path_factory):
    name, policy = f"c{token_hex(5)}", tmp_path_factory.mktemp("policy") / "policy.yaml"
    policy.write_text(sample.POLICY)
    settings = Settings(
        database_url=servers.create_database(name),
        kafka_bootstrap=servers.bootstrap,
        topic_prefix=f"{name}.",
        group_prefix=f"{name}.",
        policy_file=policy,
        partitions=2,
    )
    asyncio.run(migrate(settings := with_ledger_database(settings, servers)))
    return settings


@pytest.fixture(scope="package")
def site(deployed, tmp_path_factory):
    port = free_port()
    command = "serve", f"--port={port}", f"--actions={sample.ACTIONS}"
    with counterfoil_process(deployed, tmp_path_factory.mktemp("serve"), *command):
        yield asyncio.run(until_listening(port))


@pytest.fixture
async def http(site):
    async with client(site) as opened:
        yield opened


@pytest.fixture
async def acme(deployed, http):
    tenant = await new_tenant(deployed, http)
    await tenant.open()
    return tenant


@pytest.fixture
async def rival(deployed, http):
    return await new_tenant(deployed, http)


@pytest.fixture
async def admin_key(deployed):
    async with open_engine(deployed) as engine:
        return await create_key(engine, EVERY_TENANT, "operator")


@pytest.fixture
async def signed_in(site):
    async with AsyncExitStack() as stack:

        async def sign_in(key):
            visitor = Visitor(await stack.enter_async_context(client(site)))
            assert "Sign out" in await visitor.sign_in(key.key)
            return visitor

        yield sign_in
