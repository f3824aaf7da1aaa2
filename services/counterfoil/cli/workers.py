"""`run` and `relay`."""

from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell, targets

if TYPE_CHECKING:
    import asyncio

    from prometheus_client import CollectorRegistry

    from counterfoil.runtime import Supervisor

commands = typer.Typer()

Port = Annotated[int | None, typer.Option(min=0, max=65535, help="Answer /healthz, /readyz and /metrics here.")]
Host = Annotated[str, typer.Option(help="The address for --port.")]


@commands.command()
def run(
    consumer: Annotated[str, typer.Argument(metavar="MODULE:NAME")],
    relay: Annotated[bool, typer.Option(help="Also run a relay for its database.")] = True,
    port: Port = None,
    host: Host = "127.0.0.1",
) -> None:
    """Run one of your consumers or providers until stopped."""
    shell.run(_run(consumer, relay, host, port))


@commands.command()
def relay(
    ledger: Annotated[bool, typer.Option("--ledger", help="Serve the ledger's database.")] = False,
    port: Port = None,
    host: Host = "127.0.0.1",
) -> None:
    """Publish the outbox until stopped. Further relays stand by."""
    shell.run(_relay(ledger, host, port))


async def _run(target: str, relay: bool, host: str, port: int | None) -> None:
    from counterfoil.consumers import running
    from counterfoil.runtime.metrics import process_registry

    stop = shell.stop_requested()
    consumer = targets.load_part(target)
    registry = None if port is None else process_registry()
    async with running(consumer, settings=targets.settings_of(target), relay=relay, registry=registry) as supervisor:
        await _until(stop, supervisor, registry, host, port)


async def _relay(ledger: bool, host: str, port: int | None) -> None:
    from contextlib import AsyncExitStack

    from counterfoil.outbox import Relay
    from counterfoil.runtime import LIBRARY_SCHEMA, Settings, Supervisor, open_engine
    from counterfoil.runtime.metrics import Metrics, process_registry

    stop = shell.stop_requested()
    settings = Settings().for_ledger() if ledger else Settings()
    metrics, registry = (None, None) if port is None else (Metrics(), process_registry())
    async with open_engine(settings) as engine, AsyncExitStack() as stack:
        await LIBRARY_SCHEMA.require(engine)
        supervisor = await stack.enter_async_context(Supervisor([Relay(engine, settings, metrics=metrics)]))
        if metrics is not None and registry is not None:
            from counterfoil.consumers import exporting

            await stack.enter_async_context(exporting(registry, metrics, supervisor, [(engine, settings)]))
        await _until(stop, supervisor, registry, host, port)


async def _until(
    stop: asyncio.Event, supervisor: Supervisor, registry: CollectorRegistry | None, host: str, port: int | None
) -> None:
    from counterfoil.runtime.probes import answering_probes

    if registry is None or port is None:
        await stop.wait()
        return
    async with answering_probes(supervisor, registry, host, port):
        await stop.wait()
