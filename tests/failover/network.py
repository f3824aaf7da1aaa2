"""A loopback TCP proxy that simulates the network failures between a client and PostgreSQL."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from tests.managed.secured import changed

LOOPBACK = "127.0.0.1"


@dataclass(eq=False)
class Link:
    """One proxied connection. Once `is_dropping` is set, neither data nor a close is forwarded."""

    is_dropping: bool = False


class FaultProxy:
    def __init__(self, target_port):
        self.target_port = target_port
        self.port = None
        self.links = []
        self._writers = []

    def drop_open_connections(self):
        for link in self.links:
            link.is_dropping = True

    async def _serve_client(self, client_reader, client_writer):
        self.links.append(link := Link())
        self._writers.append(client_writer)
        server_reader, server_writer = await asyncio.open_connection(LOOPBACK, self.target_port)
        self._writers.append(server_writer)
        await asyncio.gather(
            _forward_data(link, client_reader, server_writer), _forward_data(link, server_reader, client_writer)
        )


async def _forward_data(link, reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            if not link.is_dropping and not writer.is_closing():
                writer.write(data)
    if not link.is_dropping:
        writer.close()


@asynccontextmanager
async def open_proxy(target_port):
    proxy = FaultProxy(target_port)
    server = await asyncio.start_server(proxy._serve_client, LOOPBACK, 0)
    proxy.port = server.sockets[0].getsockname()[1]
    try:
        yield proxy
    finally:
        server.close()
        for writer in proxy._writers:
            writer.transport.abort()


def get_database_port(settings):
    return urlsplit(settings.database_url.get_secret_value()).port


def replace_ports(settings, *ports, query=""):
    """Return `settings` with a database URL that lists one loopback host for each of `ports`."""
    url = urlsplit(settings.database_url.get_secret_value())
    hosts = ",".join(f"{LOOPBACK}:{port}" for port in ports)
    netloc = f"{url.netloc.rpartition('@')[0]}@{hosts}"
    return changed(settings, database_url=url._replace(netloc=netloc, query=query).geturl())
