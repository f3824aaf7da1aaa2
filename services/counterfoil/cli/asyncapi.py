"""`asyncapi`."""

from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell, targets

if TYPE_CHECKING:
    from counterfoil.system.asyncapi import Part

commands = typer.Typer()


@commands.command()
def asyncapi(
    names: Annotated[list[str] | None, typer.Argument(metavar="[MODULE:NAME]...")] = None,
    actions: targets.ActionModules = None,
    title: Annotated[str, typer.Option(help="The document's title.")] = "Counterfoil",
    version: Annotated[str, typer.Option(help="The version of your API.")] = "1",
    topic_prefix: Annotated[str, typer.Option(envvar="COUNTERFOIL_TOPIC_PREFIX")] = "",
    group_prefix: Annotated[str, typer.Option(envvar="COUNTERFOIL_GROUP_PREFIX")] = "",
    json: Annotated[bool, typer.Option("--json", help="It prints JSON anyway.")] = True,
) -> None:
    """Print AsyncAPI 3 for your consumers, providers and messages or, given none, for gateway and ledger."""
    from counterfoil.system.asyncapi import asyncapi_document

    named = [*(names or ["gateway", "ledger"]), *(["gateway"] if actions else [])]
    with shell.explained():
        parts = [_load(name, actions) for name in dict.fromkeys(named)]
        shell.print_json(
            asyncapi_document(parts, title=title, version=version, topic_prefix=topic_prefix, group_prefix=group_prefix)
        )


def _load(target: str, action_modules: list[str] | None) -> Part:
    from counterfoil.contracts import Message

    if target == "gateway":
        return targets.load_actions(action_modules)
    module, _, name = target.partition(":")
    found = getattr(targets.load_module(module), name, None) if module and name else None
    return found if isinstance(found, type) and issubclass(found, Message) else targets.load_part(target)
