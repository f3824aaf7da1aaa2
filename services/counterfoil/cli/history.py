"""`replay`, `rebuild` and `seek`."""

from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell, targets

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

    from counterfoil.consumers import Consumer
    from counterfoil.consumers.admin import Progress
    from counterfoil.runtime import Settings

    Job = Callable[[Consumer, AsyncEngine, Settings], AsyncIterator[Progress]]

commands = typer.Typer()

Target = Annotated[str, typer.Argument(metavar="CONSUMER", help="ledger, gateway or MODULE:NAME.")]
_POINTS = "a time with its zone, `beginning`, or offsets such as 0:120,1:95"


@commands.command()
def replay(
    consumer: Target,
    start: Annotated[str | None, typer.Option("--from", help=f"{_POINTS}. Default: where it first started.")] = None,
    stop: Annotated[str, typer.Option("--to", help="The same forms, not inclusive.")] = "end",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    resend_receipts: Annotated[bool, typer.Option("--resend-receipts", help="Emit saved receipts again.")] = False,
    json: shell.Json = False,
) -> None:
    """Read a range of a consumer's topics through its inbox again. Nothing is applied twice."""
    from counterfoil.consumers import admin

    def job(consumer: Consumer, engine: AsyncEngine, settings: Settings) -> AsyncIterator[Progress]:
        first, last = None if start is None else admin.parse_point(start), admin.parse_point(stop)
        return admin.replay(
            consumer, engine, settings, start=first, stop=last, dry_run=dry_run, resend_receipts=resend_receipts
        )

    _report("Dry run" if dry_run else "Replay", shell.run(_follow(consumer, job)), json, dry_run=dry_run)


@commands.command()
def rebuild(consumer: Target, json: shell.Json = False) -> None:
    """Empty a projection and fill it again from its topics."""
    from counterfoil.consumers import admin

    _report("Rebuild", shell.run(_follow(consumer, admin.rebuild)), json)


@commands.command()
def seek(
    consumer: Annotated[str, typer.Argument(help="Its name.")],
    to: Annotated[str, typer.Option(help=f"`position` (where the database stands), `end`, {_POINTS}.")],
    skip: Annotated[bool, typer.Option("--skip", help="Allow passing over unread messages.")] = False,
    json: shell.Json = False,
) -> None:
    """Move a consumer: its stopped partitions if it has any, else all."""
    from dataclasses import astuple

    from counterfoil.consumers import admin
    from counterfoil.runtime import open_engine

    async def move() -> list[admin.Move]:
        name = targets.name_of(consumer)
        settings = targets.settings_of(consumer)
        async with open_engine(settings) as engine:
            return await admin.seek(
                name, engine, settings, "position" if to == "position" else admin.parse_point(to), skip=skip
            )

    moves = shell.run(move())
    if json:
        shell.print_json({"moves": moves})
    else:
        shell.print_table("Moved", ("topic", "partition", "from", "to"), map(astuple, moves))


async def _follow(target: str, job: Job) -> Progress:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    from counterfoil.contracts import CounterfoilError
    from counterfoil.runtime import LIBRARY_SCHEMA, open_engine

    stop = shell.stop_requested()
    consumer = targets.load_consumer(target)
    settings = targets.settings_of(target)
    console = Console(stderr=True)
    columns = *Bar.get_default_columns(), MofNCompleteColumn()
    async with open_engine(settings) as engine, consumer.lifespan():
        await LIBRARY_SCHEMA.require(engine)
        if stop.is_set():
            raise CounterfoilError("interrupted before anything was changed")
        with Bar(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(consumer.name, total=None)
            async for progress in job(consumer, engine, settings):
                bar.update(task, total=progress.total, completed=progress.passed)
                if stop.is_set():
                    break
    return progress


def _report(title: str, progress: Progress, json: bool, **extra: bool) -> None:
    from dataclasses import asdict

    counts, complete = asdict(progress.tally), progress.passed == progress.total
    if json:
        shell.print_json(counts | extra | {"complete": complete, "no_longer_in_kafka": progress.no_longer_in_kafka})
    else:
        shell.print_table(title, list(counts), [[f"{count:,}" for count in counts.values()]])
        for gone in progress.no_longer_in_kafka:
            print(f"Kafka no longer has {gone}.")
    if not complete:
        shell.fail(f"interrupted after {progress.passed:,} of {progress.total:,}; it is safe to run again")
