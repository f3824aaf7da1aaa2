"""`holds list`, `recheck`, `resolve` and `restored`."""

import json as jsonlib
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from datetime import datetime
from typing import TYPE_CHECKING, Annotated
from uuid import UUID

import typer

from counterfoil.cli import shell

if TYPE_CHECKING:
    from counterfoil.consumers.effects import Desk


commands = typer.Typer(name="holds", help="Outside calls whose outcome only a person can tell.", no_args_is_help=True)

Tenant = Annotated[str | None, typer.Option(help="Default: every tenant.")]
Limit = Annotated[int, typer.Option(min=1, max=100_000, help="The oldest so many.")]


@commands.command("list")
def list_(
    tenant: Tenant = None,
    limit: Limit = 100,
    waiting: Annotated[bool, typer.Option("--waiting", help="Those that wait to be sent, instead.")] = False,
    json: shell.Json = False,
) -> None:
    """Show each with its evidence, oldest first."""
    from counterfoil.consumers.effects import list_holds

    holds = shell.run(_at_desk(lambda desk: list_holds(desk.engine, tenant, limit, waiting=waiting)))
    if json:
        shell.print_json(holds)
    elif not holds:
        print("Nothing is waiting." if waiting else "Nothing is held.")
    for hold in [] if json else holds:
        print(shell.printable(f"{hold.type} {hold.operation} of {hold.tenant}: {jsonlib.dumps(hold.request)}"))
        rows = [(f"{each.at:%F %T}", each.attempt, each.stage, each.actor, each.detail) for each in hold.evidence]
        shell.print_table(f"Key {hold.id}", ("at (UTC)", "attempt", "stage", "actor", "detail"), rows)


@commands.command()
def recheck(
    ids: Annotated[list[UUID] | None, typer.Argument(metavar="[ID]...")] = None,
    all: Annotated[bool, typer.Option("--all", help="Every hold, up to --limit.")] = False,
    tenant: Tenant = None,
    limit: Limit = 10_000,
    json: shell.Json = False,
) -> None:
    """Have the provider asked again. It is resent only if the usual rules allow."""
    from counterfoil.consumers.effects import list_holds

    if bool(ids) == all:
        shell.fail("give ids, or --all")

    async def ask(desk: Desk) -> list[str]:
        chosen = [id.hex for id in ids] if ids else [hold.id for hold in await list_holds(desk.engine, tenant, limit)]
        return await desk.recheck(chosen, shell.actor(), tenant)

    asked = shell.run(_at_desk(ask))
    if json:
        shell.print_json({"rechecking": asked})
    else:
        print(f"A worker will look up {len(asked):,} again.")
    if missed := [id.hex for id in ids or () if id.hex not in asked]:
        shell.fail(f"not held: {', '.join(missed)}")


@commands.command()
def resolve(
    id: Annotated[UUID, typer.Argument(metavar="ID")],
    applied: Annotated[bool, typer.Option("--applied", help="The provider did it.")] = False,
    not_applied: Annotated[bool, typer.Option("--not-applied", help="The provider did not, and never will.")] = False,
    reason: Annotated[str, typer.Option(help="How you know.")] = "",
    by: Annotated[str | None, typer.Option(help="Who found that out. Default: this login.")] = None,
    json: shell.Json = False,
) -> None:
    """Record what a person found out. That is final, and nothing is sent."""
    if applied == not_applied or not reason.strip():
        shell.fail("give one of --applied and --not-applied, and a --reason")
    actor = shell.actor(by)
    shell.run(_at_desk(lambda desk: desk.resolve(id.hex, applied=applied, actor=actor, reason=reason)))
    if json:
        shell.print_json({"id": id.hex, "applied": applied, "by": actor})
    else:
        print(f"Resolved {id.hex} as {'applied' if applied else 'not applied'}.")


@commands.command("restored")
def mark_restored(
    since: Annotated[
        datetime | None,
        typer.Option(parser=datetime.fromisoformat, metavar="TIME", help="The backup's time, with a UTC offset."),
    ] = None,
    end: Annotated[bool, typer.Option("--end", help="Every lost effect has been scheduled again.")] = False,
    json: shell.Json = False,
) -> None:
    """Have every effect looked up before it is sent, after a restore that the send log does not cover."""
    from counterfoil.consumers.effects import close_unlogged_period, open_unlogged_period
    from counterfoil.runtime import transaction

    if (since is not None) == end:
        shell.fail("give one of --since and --end")

    async def update_period(desk: Desk) -> datetime | None:
        async with transaction(desk.engine) as connection:
            if since is not None:
                return await open_unlogged_period(connection, since)
            await close_unlogged_period(connection)
            return None

    start = shell.run(_at_desk(update_period))
    if json:
        shell.print_json({"since": start})
    elif start is None:
        print("Only the effects that the send log names are looked up first.")
    else:
        print(f"Every effect counts as possibly sent since {start.isoformat()}, until `holds restored --end`.")


async def _at_desk[T](work: Callable[[Desk], Awaitable[T]]) -> T:
    from counterfoil.consumers.effects import Desk, SendLog
    from counterfoil.gateway import ExternalActions, Gateway
    from counterfoil.gateway.policy import PolicyFile
    from counterfoil.runtime import LIBRARY_SCHEMA, Settings, open_engine

    settings = Settings()
    async with open_engine(settings) as engine, aclosing(SendLog(engine, settings)) as send_log:
        await LIBRARY_SCHEMA.require(engine)
        # It only follows here, and never decides: so it needs no policy, nor its schema unless the effect is its own.
        return await work(
            Desk(engine, overseer=ExternalActions(Gateway(engine, PolicyFile(None, {}))), send_log=send_log)
        )
