"""`pause`, `resume` and `retire`."""

from typing import Annotated

import typer

from counterfoil.cli import shell, targets

commands = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="CONSUMER", help="Its name.")]


@commands.command()
def pause(consumer: Name, json: shell.Json = False) -> None:
    """Stop a consumer's deliveries and retries, in all its processes. Its messages wait in Kafka."""
    _set(consumer, json, paused=True)


@commands.command()
def resume(consumer: Name, json: shell.Json = False) -> None:
    """Let a paused consumer go on from where it stopped."""
    _set(consumer, json, paused=False)


@commands.command()
def retire(
    consumer: Name,
    topic: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Retire it only from this topic, which it no longer reads.")
    ] = None,
    json: shell.Json = False,
) -> None:
    """Remove a consumer that no longer runs from status, metrics and alerts. Its inbox is kept."""
    from counterfoil.consumers import admin
    from counterfoil.runtime import LIBRARY_SCHEMA, open_engine

    async def retire_consumer() -> list[str]:
        settings = targets.settings_of(consumer)
        async with open_engine(settings) as engine:
            await LIBRARY_SCHEMA.require(engine)
            return await admin.retire_consumer(engine, settings, targets.name_of(consumer), topic or ())

    topics = shell.run(retire_consumer())
    if json:
        shell.print_json({"consumer": consumer, "retired_topics": topics})
    else:
        print(f"{consumer} is retired from {', '.join(topics)}." if topics else f"{consumer} was already retired.")


def _set(consumer: str, json: bool, *, paused: bool) -> None:
    from counterfoil.consumers import admin
    from counterfoil.runtime import open_engine

    async def change() -> bool:
        async with open_engine(targets.settings_of(consumer)) as engine:
            return await (admin.pause if paused else admin.resume)(engine, targets.name_of(consumer))

    changed = shell.run(change())
    if json:
        shell.print_json({"consumer": consumer, "paused": paused, "changed": changed})
    else:
        print(f"{consumer} {'is' if changed else 'was already'} {'paused' if paused else 'running'}.")
