"""Runs the gateway, the ledger or both: their consumers, relays and HTTP server."""

import logging
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from pydantic import SecretStr
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers import exporting, start_providers, workers_of
from counterfoil.consumers.effects import Provider, open_desk
from counterfoil.consumers.workers.gate import RegistrationGate
from counterfoil.contracts import CounterfoilError
from counterfoil.gateway import Actions, ExternalActions, Gateway, Housekeeper, LostSendWorker, ReceiptKeeper, Watcher
from counterfoil.gateway.policy import PolicyFile
from counterfoil.ledger import ledger
from counterfoil.outbox import Relay
from counterfoil.runtime import LIBRARY_SCHEMA, Settings, Supervisor, Worker, connect, open_engine, require_extra
from counterfoil.runtime.metrics import Metrics, process_registry
from counterfoil.system.migration import home_of

log = logging.getLogger("counterfoil.serve")

SERVICES = ("gateway", "ledger")


@dataclass(frozen=True, slots=True)
class Serving:
    url: str
    supervisor: Supervisor


class _DatabaseProbe(Worker):
    """An idle consumer does not touch its database, and would stay ready without it."""

    longest_pause_s = 1
    step_deadline_s = 5

    def __init__(self, service: str, engine: AsyncEngine) -> None:
        self.name = f"{service} database"
        self._engine = engine

    async def step(self) -> bool:
        async with connect(self._engine) as driver:
            await driver.execute("SELECT")
        return False


@asynccontextmanager
async def serving(
    settings: Settings,
    services: Collection[str] = SERVICES,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    relay: bool = True,
    metrics: bool = True,
    actions: Actions | None = None,
    providers: Collection[Provider] = (),
) -> AsyncIterator[Serving]:
    """Serve for as long as this is entered; port 0 takes a free one. Leaving finishes what is in progress."""
    if not services or not set(services) <= set(SERVICES):
        raise CounterfoilError(f"the services are {' and '.join(SERVICES)}, not {', '.join(services) or 'none'}")
    require_extra("services")
    from counterfoil.console import Console
    from counterfoil.system.web import add_console, add_gateway, create_app, listening

    actions = actions or Actions()
    consumers = {"gateway": ReceiptKeeper(actions), "ledger": ledger}
    counts = Metrics() if metrics else None
    async with AsyncExitStack() as stack:
        # A pool for each, even on one database, so that a flood of requests cannot starve the ledger.
        # They connect on first use: neither service depends on the other's database being up.
        engines = {
            name: await stack.enter_async_context(open_engine(home_of(consumer, settings)[0]))
            for name, consumer in consumers.items()
        }
        gateway = Gateway(engines["gateway"], PolicyFile(settings.policy_file, actions.group_by_action), actions)
        watcher = Watcher(gateway.engine)
        desk = await stack.enter_async_context(open_desk(settings, ExternalActions(gateway)))
        workers: list[Worker] = []
        if "gateway" in services:
            workers += [watcher, gateway.policy, Housekeeper(gateway)]
            if desk.send_log and any(action.effect for action in actions.values()):
                workers.append(LostSendWorker(gateway, desk.send_log))
            await LIBRARY_SCHEMA.require(desk.engine)
            workers += await start_providers(stack, providers, desk, counts)
        databases = {}
        names_by_database: dict[SecretStr, list[str]] = {}
        for name in dict.fromkeys(services):
            home, schemas = home_of(consumers[name], settings)
            for schema in schemas:
                await schema.require(engines[name])
            databases[home.database_url] = engines[name], home
            names_by_database.setdefault(home.database_url, []).append(name)
        for database_url, names in names_by_database.items():
            engine, home = engines[names[0]], databases[database_url][1]
            gate = RegistrationGate(engine, home, [consumers[name] for name in names])
            await gate.try_open()
            for name in names:
                workers.append(_DatabaseProbe(name, engines[name]))
                workers += gate.guard_workers(*workers_of(consumers[name], engines[name], home, counts))
            if relay:
                workers += gate.guard_workers(Relay(engine, home, name=f"{names[0]} relay", metrics=counts))
        supervisor = await stack.enter_async_context(Supervisor(workers))

        registry = None
        if counts is not None:
            registry = process_registry()
            await stack.enter_async_context(exporting(registry, counts, supervisor, databases.values()))
        app = create_app(supervisor, counts, registry)
        if "gateway" in services:
            add_gateway(
                app, gateway, engines["ledger"], watcher, desk, {type for each in providers for type in each.calls}
            )
            add_console(app, await stack.enter_async_context(Console(settings, actions=actions)))
        url = await stack.enter_async_context(listening(app, host, port))
        stack.push_async_callback(watcher.close)
        log.info("serving %s at %s", " and ".join(services), url)
        yield Serving(url, supervisor)
