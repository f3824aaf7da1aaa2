"""uvicorn, inside the caller's event loop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI

from counterfoil.runtime.probes import listen
from counterfoil.system.web.protocol import LimitedHttpProtocol

DRAIN_DEADLINE_S = 15
# Longer than clients and load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE_S = 75


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to whoever entered `listening`, which has workers to stop as well."""
        yield


@asynccontextmanager
async def listening(app: FastAPI, host: str, port: int) -> AsyncIterator[str]:
    """Yields the URL. Leaving stops accepting, and answers the requests in progress."""
    config = uvicorn.Config(
        app,
        http=LimitedHttpProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=DRAIN_DEADLINE_S,
    )
    # Bound here, because uvicorn answers a taken port by ending the process.
    listener, url = listen(host, port)
    with listener:
        # Inherited by each connection. asyncio's own loop would not set it on a socket made this way.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = True
            await task
