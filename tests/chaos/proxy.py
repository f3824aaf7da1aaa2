"""A loopback TCP proxy for PostgreSQL that can act at a chosen moment of a transaction, or drop all traffic."""

import asyncio
import re
from collections.abc import Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from urllib.parse import urlsplit

LOOPBACK = "127.0.0.1"

_CLIENT_NAME = re.compile(rb"\0application_name\0([^\0]+)\0")
_COMMIT = re.compile(rb"Q\0\0\0[\x0b\x0c]COMMIT;?\0")
_ROWS_WRITTEN = re.compile(rb"C\0\0\0.(INSERT 0|UPDATE|DELETE) [1-9]", re.DOTALL)
_READY_OUTSIDE_A_TRANSACTION = b"Z\0\0\0\x05I"
_READY_INSIDE_A_TRANSACTION = b"Z\0\0\0\x05T"
_FLUSH = b"H\0\0\0\x04"
_COPY_FROM_STDIN = re.compile(rb"Q....COPY [^\0]* FROM STDIN[^\0]*\0", re.DOTALL)
# Every relay polls the first table and every consumer the second, once its start-up checks have passed.
_POLLING = re.compile(rb"counterfoil\.(leases|parked)")


@dataclass(eq=False)
class _Trap:
    client: str
    moment: str
    action: Callable[[str], None] | None
    sprung: asyncio.Future
    sql_fragment: bytes


class Proxy:
    """Clients are told apart by their `application_name`, which a trap gives whole or as `ROLE.`."""

    def __init__(self, postgres_port):
        self.postgres_port = postgres_port
        self.port = None
        self.at_work = set()
        self.traps = []
        self.links = set()

    @asynccontextmanager
    async def listening(self):
        server = await asyncio.get_running_loop().create_server(lambda: _Link(self), LOOPBACK, 0)
        self.port = server.sockets[0].getsockname()[1]
        try:
            yield self
        finally:
            server.close()

    def url(self, direct_url, client):
        parts = urlsplit(direct_url)
        netloc = f"{parts.netloc.rpartition(':')[0]}:{self.port}"
        return parts._replace(netloc=netloc, query=f"sslmode=disable&application_name={client}").geturl()

    async def cut(self, client, moment):
        """Cut the next transaction that wrote rows, `before_commit` or `after_commit` reaches the server."""
        await self._wait(client, moment, None)

    async def next_write(self, client, action=None):
        """Wait until the client writes rows in a transaction. `action(client_name)` runs before the response."""
        await self._wait(client, "write", action)

    async def wait_for_statement(self, client, moment, action, sql_fragment=b""):
        """Wait for a `prepare` or a `copy` in a transaction whose SQL contains `sql_fragment`, and return its link.

        `action(client_name)` runs first. A `copy` then stalls until `forward_withheld_data()`.
        """
        return await self._wait(client, moment, action, sql_fragment)

    def get_links(self, client):
        return [link for link in self.links if _matches_client(link.name, client)]

    async def _wait(self, client, moment, action, sql_fragment=b""):
        trap = _Trap(client, moment, action, asyncio.get_running_loop().create_future(), sql_fragment)
        self.traps.append(trap)
        try:
            return await trap.sprung
        finally:
            self.traps.remove(trap)

    def spring(self, link, moment, statement=b""):
        for trap in self.traps:
            is_match = trap.moment == moment and trap.sql_fragment in statement
            if is_match and _matches_client(link.name, trap.client) and not trap.sprung.done():
                trap.sprung.set_result(link)
                if trap.action:
                    trap.action(link.name)
                return True
        return False


def _matches_client(name, client):
    return name.startswith(client) if client.endswith(".") else name == client


class _Link(asyncio.Protocol):
    """One client's connection. Each side waits for the other's answer, so nothing piles up in between."""

    def __init__(self, proxy):
        self._proxy = proxy
        self.name = ""
        self._wrote = False
        self._server = None
        self._early = b""
        self._withheld_data = None
        self._is_in_transaction = False
        self.is_blackholed = False
        """Data and disconnections are dropped in both directions."""
        self.is_client_waiting = False
        self.backend_client_port = 0
        """The `client_port` of this link's backend in `pg_stat_activity`."""

    def forward_withheld_data(self):
        data, self._withheld_data = self._withheld_data, None
        _write(self._server, data or b"")

    def disconnect(self):
        self.client.abort()
        if self._server is not None:
            self._server.close()

    def connection_made(self, transport):
        self.client = transport
        self._proxy.links.add(self)
        self._connecting = asyncio.create_task(self._connect())

    async def _connect(self):
        try:
            self._server, _ = await asyncio.get_running_loop().create_connection(
                lambda: _ServerSide(self), LOOPBACK, self._proxy.postgres_port
            )
        except OSError:
            self.client.abort()
            return
        self.backend_client_port = self._server.get_extra_info("sockname")[1]
        if self.client.is_closing():
            self._server.close()
        else:
            _write(self._server, self._early)

    def data_received(self, data):
        self.is_client_waiting = True
        if self.is_blackholed:
            return
        if not self.name and (named := _CLIENT_NAME.search(data)):
            self.name = named[1].decode()
        if self.name not in self._proxy.at_work and _POLLING.search(data):
            self._proxy.at_work.add(self.name)
        if self._withheld_data is not None:
            self._withheld_data += data
            return
        if self._server is None:
            self._early += data
            return
        # A Parse that ends in Flush, not Sync, leaves the backend active until the client sends Bind and Execute.
        if self._is_in_transaction and data.startswith(b"P") and data.endswith(_FLUSH):
            self._proxy.spring(self, "prepare", data)
        # asyncpg sends a COPY's rows without waiting for a response, so they must be withheld.
        if (copy := _COPY_FROM_STDIN.match(data)) and self._proxy.spring(self, "copy", copy[0]):
            data, self._withheld_data = copy[0], data[copy.end() :]
        committing = self._wrote and _COMMIT.fullmatch(data)
        if committing and self._proxy.spring(self, "before_commit"):
            self.client.abort()
            return
        _write(self._server, data)
        if committing and self._proxy.spring(self, "after_commit"):
            self.client.abort()

    def answer_received(self, data):
        if self.is_blackholed:
            return
        self.is_client_waiting = False
        if data.endswith(_READY_OUTSIDE_A_TRANSACTION):
            self._wrote = self._is_in_transaction = False
        elif data.endswith(_READY_INSIDE_A_TRANSACTION):
            self._is_in_transaction = True
            if self._proxy.traps and _ROWS_WRITTEN.search(data):
                self._wrote = True
                self._proxy.spring(self, "write")
        _write(self.client, data)

    def connection_lost(self, error):
        self._proxy.links.discard(self)
        self.is_client_waiting = False
        if self._server is not None and not self.is_blackholed:
            # Not abort(): the server must still get what was forwarded.
            self._server.close()


class _ServerSide(asyncio.Protocol):
    def __init__(self, link):
        self._link = link

    def data_received(self, data):
        self._link.answer_received(data)

    def connection_lost(self, error):
        if not self._link.is_blackholed:
            self._link.client.close()


def _write(transport, data):
    if not transport.is_closing():
        transport.write(data)
