"""`dead-letters list|show|retry|dismiss`, across the main database and the ledger's."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from counterfoil.cli import shell, targets

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

    from counterfoil.consumers.admin import Selection


commands = typer.Typer(name="dead-letters", help="Messages that wait for an operator.", no_args_is_help=True)

Ids = Annotated[list[str] | None, typer.Argument(help="As `list` prints them.")]
Cause = Annotated[str | None, typer.Option(help="All with this cause.")]
Owner = Annotated[str | None, typer.Option("--consumer", help="All of this consumer; `relay` for what Kafka refused.")]

_ID = re.compile(r"(ledger-)?([0-9]{1,18})")
_LISTED = ("id", "owner", "state", "cause", "attempts", "tenant", "type", "operation", "behind")


@commands.command("list")
def list_(
    cause: Cause = None,
    consumer: Owner = None,
    retrying: Annotated[bool, typer.Option("--retrying", help="Also those that will be tried again.")] = False,
    limit: Annotated[int, typer.Option(min=1, max=100_000, help="For each database.")] = 100,
    json: shell.Json = False,
) -> None:
    """List them, oldest first."""
    from dataclasses import asdict

    from counterfoil.consumers.admin import list_parked

    states = ("dead", "retrying") if retrying else ("dead",)
    found = _in_each_database(None, consumer, cause, lambda *where: list_parked(*where, states=states, limit=limit))
    letters = [asdict(letter) | {"id": f"{prefix}{letter.id}"} for prefix, each in found.items() for letter in each]
    if json:
        shell.print_json(letters)
    elif not letters:
        print("No dead letters.")
    else:
        shell.print_table("Dead letters", _LISTED, ([letter[name] for name in _LISTED] for letter in letters))
        if any(len(each) == limit for each in found.values()):
            print("There may be more: raise --limit, or see the counts in `counterfoil status`.")


@commands.command()
def show(id: str, json: shell.Json = False) -> None:
    """Show one with its cause and its record. In JSON, the record's bytes are base64."""
    from dataclasses import asdict

    from counterfoil.consumers.admin import list_parked, parked_record

    async def look(engine: AsyncEngine, selection: Selection) -> dict[str, Any] | None:
        for letter in await list_parked(engine, selection, states=("dead", "retrying", "waiting", "dismissed")):
            if record := await parked_record(engine, letter.id):
                return asdict(letter) | {"id": id, "key": record.key, "headers": record.headers, "value": record.value}
        return None

    letter = next(filter(None, _in_each_database([id], None, None, look).values()), None)
    if letter is None:
        shell.fail(f"there is no parked message {id}")
    if json:
        shell.print_json(letter)
    else:
        letter["headers"] = "\n".join(f"{name}: {_text(value)}" for name, value in letter["headers"])
        shell.print_table(f"Parked message {id}", ("", ""), ((name, _text(value)) for name, value in letter.items()))


@commands.command()
def retry(ids: Ids = None, cause: Cause = None, consumer: Owner = None, json: shell.Json = False) -> None:
    """Try them again, with their identity and in their key's order."""
    from counterfoil.consumers.admin import retry_dead_letters

    _change("retried", ids, consumer, cause, retry_dead_letters, json)


@commands.command()
def dismiss(
    ids: Ids = None,
    cause: Cause = None,
    consumer: Owner = None,
    reason: Annotated[str, typer.Option(help="Goes into the refusal.")] = "dismissed by an operator",
    json: shell.Json = False,
) -> None:
    """Refuse them for good. No replay will apply them."""
    from counterfoil.consumers.admin import dismiss_dead_letters

    _change("dismissed", ids, consumer, cause, partial(dismiss_dead_letters, reason=reason), json)


def _change(
    verb: str,
    ids: list[str] | None,
    owner: str | None,
    cause: str | None,
    change: Callable[[AsyncEngine, Selection], Awaitable[list[int]]],
    json: bool,
) -> None:
    if not (ids or owner or cause):
        shell.fail("say which: ids, --cause or --consumer")
    changed = [f"{prefix}{id}" for prefix, each in _in_each_database(ids, owner, cause, change).items() for id in each]
    if json:
        shell.print_json({verb: changed})
    else:
        print(f"{len(changed):,} {verb}.")
    if missed := sorted(set(ids or ()) - set(changed)):
        shell.fail(f"not {verb}: {', '.join(missed)}. `counterfoil dead-letters show ID` gives the state and cause")
    if not changed:
        shell.fail(f"no dead letter that matches can be {verb}")


def _in_each_database[T](
    ids: list[str] | None,
    owner: str | None,
    cause: str | None,
    action: Callable[[AsyncEngine, Selection], Awaitable[T]],
) -> dict[str, T]:
    """Results by the prefix that the ids of their database carry."""
    from counterfoil.consumers.admin import Selection
    from counterfoil.runtime import LIBRARY_SCHEMA, open_engine

    parsed = [_ID.fullmatch(id) or shell.fail(f"{id!r} is not an id such as 17 or ledger-17") for id in ids or ()]

    async def act() -> dict[str, T]:
        results = {}
        for database, settings in targets.databases().items():
            prefix = "" if database == "main" else f"{database}-"
            own = [int(id[2]) for id in parsed if (id[1] or "") == prefix]
            async with open_engine(settings) as engine:
                await LIBRARY_SCHEMA.require(engine)
                results[prefix] = await action(engine, Selection(own if ids else None, owner, cause))
        return results

    return shell.run(act())


def _text(value: object) -> object:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
