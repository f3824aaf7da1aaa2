"""Two gateways and a ledger for all these tests. Each test has tenants of its own."""

import asyncio
from contextlib import ExitStack
from secrets import token_hex

import pytest

from counterfoil.gateway import Actions
from counterfoil.local import free_port
from counterfoil.runtime import Settings
from counterfoil.system import migrate
from tests.support import notes
from tests.support.policies import allow_everything
from tests.support.processes import counterfoil_process
from tests.support.services import Tenant, client, new_tenant, until_listening, with_ledger_database


@pytest.fixture(scope="package")
def shared(servers, tmp_path_factory):
    name = f"g{token_hex(5)}"
    settings = Settings(
        database_url=servers.create_database(name),
        kafka_bootstrap=servers.bootstrap,
        topic_prefix=f"{name}.",
        group_prefix=f"{name}.",
        policy_file=allow_everything(tmp_path_factory.mktemp("policy")),
        partitions=3,
    )
    asyncio.run(migrate(settings := with_ledger_database(settings, servers), actions=Actions(notes.ACTIONS)))
    return settings


@pytest.fixture(scope="package")
def urls(shared, tmp_path_factory):
    ports = free_port(), free_port()
    with ExitStack() as stack:
        for port, services in zip(ports, ([], ["gateway"]), strict=True):
            command = "serve", *services, f"--port={port}", "--actions=tests.support.notes"
            stack.enter_context(counterfoil_process(shared, tmp_path_factory.mktemp("serve"), *command))
        yield [asyncio.run(until_listening(port)) for port in ports]


@pytest.fixture
def url(urls):
    return urls[0]


@pytest.fixture
async def replica(urls, acme):
    """The same tenant, through the other gateway."""
    async with client(urls[1]) as http:
        yield Tenant(http, acme.name, acme.keys)


@pytest.fixture
def policy(shared):
    """Sets the policy file's text for this test."""
    yield shared.policy_file.write_text
    allow_everything(shared.policy_file.parent)


@pytest.fixture
async def http(url):
    async with client(url) as opened:
        yield opened


@pytest.fixture
async def acme(shared, http):
    tenant = await new_tenant(shared, http)
    await tenant.open()
    return tenant
