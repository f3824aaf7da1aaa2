"""Choosing the writable server, and leaving one that has become read-only."""

import asyncio
import socket
import subprocess
from contextlib import AsyncExitStack, ExitStack, contextmanager

import asyncpg
import pytest

from counterfoil.local import LocalPostgres
from counterfoil.runtime import connect, connector, open_engine, transaction
from counterfoil.runtime.database import Unreachable
from tests.failover.network import LOOPBACK, open_proxy, replace_ports
from tests.managed.secured import changed
from tests.support.services import sql
from tests.support.waiting import eventually

SERVER_PORT = "SELECT inet_server_port()"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A primary, and a standby that was copied from it."""
    directory = tmp_path_factory.mktemp("cluster")
    options = {"shared_buffers": "16MB", "fsync": "off"}
    primary, standby = (LocalPostgres(directory / name, settings=options) for name in ("primary", "standby"))
    with primary:
        pass
    subprocess.run(["cp", "-a", primary.directory, standby.directory], check=True)
    (standby.directory / "port").unlink()
    (standby.directory / "data" / "standby.signal").touch(mode=0o666)
    with primary, standby:
        yield primary, standby


@pytest.fixture
def cluster_settings(settings, cluster):
    return changed(settings, database_url=cluster[0].url())


@contextmanager
def reserve_refusing_port():
    with socket.socket() as bound:
        bound.bind((LOOPBACK, 0))
        yield bound.getsockname()[1]


@contextmanager
def reserve_blackholed_port():
    """Yield a port whose accept queue is full, so that the kernel drops further connection requests."""
    with socket.create_server((LOOPBACK, 0), backlog=0) as server, ExitStack() as stack:
        for _ in range(3):
            client = stack.enter_context(socket.socket())
            client.setblocking(False)
            client.connect_ex(server.getsockname())
        yield server.getsockname()[1]


@contextmanager
def reserve_silent_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        yield server.getsockname()[1]


@pytest.mark.parametrize("query", ["", "target_session_attrs=read-write"])
async def test_primary_is_found_after_refusing_blackholed_silent_and_read_only_hosts(cluster_settings, cluster, query):
    primary, standby = cluster
    with reserve_refusing_port() as refusing, reserve_blackholed_port() as blackholed, reserve_silent_port() as silent:
        settings = replace_ports(
            cluster_settings, refusing, blackholed, silent, standby.port, primary.port, query=query
        )
        assert await sql(settings, SERVER_PORT) == [(primary.port,)]


async def test_engine_moves_to_next_host_when_its_host_stops_responding(cluster_settings, cluster, monkeypatch):
    # Long enough for the first host to be chosen at the start, also on a busy machine.
    monkeypatch.setattr(connector, "NEXT_HOST_DELAY_S", 2)
    primary, _ = cluster
    async with (
        asyncio.timeout(30),
        open_proxy(primary.port) as first_host,
        open_engine(replace_ports(cluster_settings, first_host.port, primary.port)) as engine,
    ):
        with reserve_silent_port() as silent:
            async with connect(engine) as connection:
                first_host.target_port = silent
                first_host.drop_open_connections()
                with pytest.raises(asyncpg.ConnectionDoesNotExistError):
                    await connection.fetchval(SERVER_PORT)
            async with connect(engine) as connection:
                assert await connection.fetchval(SERVER_PORT) == primary.port


async def test_hosts_in_query_parameters_are_tried_separately(cluster_settings, cluster):
    primary, standby = cluster
    credentials = primary.url().rpartition("@")[0]
    with reserve_silent_port() as silent:
        query = f"host={LOOPBACK},{LOOPBACK},{LOOPBACK}&port={silent},{standby.port},{primary.port}"
        settings = changed(cluster_settings, database_url=f"{credentials}@/postgres?{query}")
        assert await sql(settings, SERVER_PORT) == [(primary.port,)]


async def test_standby_is_used_when_url_prefers_it_or_no_primary_answers(cluster_settings, cluster):
    primary, standby = cluster
    preferring = replace_ports(
        cluster_settings, primary.port, standby.port, query="target_session_attrs=prefer-standby"
    )
    assert await sql(preferring, SERVER_PORT) == [(standby.port,)]
    with reserve_refusing_port() as refusing:
        assert await sql(replace_ports(cluster_settings, refusing, standby.port), SERVER_PORT) == [(standby.port,)]


async def test_error_names_each_failure_when_no_host_is_usable(cluster_settings, cluster, monkeypatch):
    monkeypatch.setattr(connector, "CONNECT_TIMEOUT_S", 2)
    with reserve_refusing_port() as refusing, reserve_silent_port() as silent:
        ports = refusing, silent, cluster[1].port
        with pytest.raises(Unreachable, match=r"ConnectionRefusedError.*TimeoutError.*target attribute"):
            await sql(replace_ports(cluster_settings, *ports, query="target_session_attrs=primary"), SERVER_PORT)


async def test_engine_that_only_reads_leaves_standby_once_address_leads_to_primary(cluster_settings, cluster):
    primary, standby = cluster

    async def is_whole_pool_on_primary():
        try:
            async with AsyncExitStack() as stack:
                connections = [await stack.enter_async_context(connect(engine)) for _ in range(3)]
                return {await connection.fetchval(SERVER_PORT) for connection in connections} == {primary.port}
        except asyncpg.InterfaceError, asyncpg.ConnectionDoesNotExistError:
            return False

    async with (
        open_proxy(standby.port) as proxy,
        open_engine(replace_ports(cluster_settings, proxy.port)) as engine,
        connect(engine) as long_held,
    ):
        assert not await is_whole_pool_on_primary()
        proxy.target_port = primary.port
        await eventually(is_whole_pool_on_primary, "the pool to move to the primary", 30)
        assert long_held.is_closed()


async def test_statement_on_primary_finishes_while_new_connections_reach_only_standby(cluster_settings, cluster):
    primary, standby = cluster
    async with (
        open_proxy(primary.port) as proxy,
        open_engine(replace_ports(cluster_settings, proxy.port)) as engine,
        connect(engine) as connection,
    ):
        proxy.target_port = standby.port
        assert await connection.fetchval("SELECT inet_server_port() FROM pg_sleep(1.5)") == primary.port


async def test_connection_is_replaced_after_its_first_read_only_error(cluster_settings):
    async def write_row():
        async with transaction(engine) as connection:
            return await connection.execute("CREATE TEMPORARY TABLE numbers ()")

    async with asyncio.timeout(30), open_engine(cluster_settings) as engine:
        async with connect(engine) as connection:
            await connection.execute("SET default_transaction_read_only = on")
        with pytest.raises(asyncpg.ReadOnlySQLTransactionError):
            await write_row()
        assert await write_row() == "CREATE TABLE"
