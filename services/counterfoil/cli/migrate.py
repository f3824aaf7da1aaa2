"""`migrate`."""

from typing import Annotated

import typer

from counterfoil.cli import shell, targets

commands = typer.Typer()


@commands.command()
def migrate(
    consumers: Annotated[list[str] | None, typer.Argument(metavar="[MODULE:NAME]...")] = None,
    topic: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A topic that you send to.")] = None,
    actions: targets.ActionModules = None,
    console: Annotated[bool, typer.Option("--console", help="What the console needs, without a gateway.")] = False,
    no_topics: Annotated[bool, typer.Option("--no-topics", help="Create no topics.")] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="Move the consumers' Kafka groups from another database to this one.")
    ] = False,
    sql: Annotated[bool, typer.Option("--sql", help="Print the schemas' SQL, and connect to nothing.")] = False,
    json: shell.Json = False,
) -> None:
    """Create schemas and topics: for your consumers and topics or, given none, for gateway and ledger."""
    from counterfoil import system
    from counterfoil.gateway import ReceiptKeeper
    from counterfoil.runtime import Settings

    with shell.explained():
        declared = targets.load_actions(actions)
        parts = [ReceiptKeeper(declared) if name == "gateway" else targets.load_part(name) for name in consumers or ()]
        if sql:
            script = system.migration_script(parts, topic or (), console=console)
            _report({"sql": script}, script, json)
            return
        done = shell.run(
            system.migrate(
                Settings(),
                parts,
                topic or (),
                actions=declared,
                create_topics=not no_topics,
                console=console,
                take_over=take_over,
            )
        )
    lines = [f"Applied {name}" for name in done.migrations] + [f"Created topic {name}" for name in done.topics]
    _report(done, "\n".join(lines) or f"Schemas{'' if no_topics else ' and topics'} are up to date.", json)
    for warning in done.warnings:
        shell.warn(warning)


def _report(report: object, text: str, json: bool) -> None:
    if json:
        shell.print_json(report)
    else:
        print(text)
