"""`doctor`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell, targets
from counterfoil.cli.topics import Parts, SentTo

if TYPE_CHECKING:
    from counterfoil.system.doctor import Finding

commands = typer.Typer()


@commands.command()
def doctor(
    parts: Parts = None,
    topic: SentTo = None,
    actions: targets.ActionModules = None,
    accept: Annotated[
        list[str] | None, typer.Option(metavar="CHECK[:SUBJECT]", help="A risk that you know of, and take.")
    ] = None,
    json: shell.Json = False,
) -> None:
    """Check a deployment, and name each fix. Fails on what voids a guarantee or keeps it from running."""
    findings = shell.run(_examine(parts or [], topic or [], actions, accept or []))
    counts = Counter(finding.level for finding in findings)
    if json:
        shell.print_json({"ok": not counts["failure"], "findings": findings})
    else:
        for each in findings:
            if each.level != "ok":
                print(shell.printable(f"{each.level}: {each.check}:{each.subject}\n  {each.detail}"))
                print(shell.printable(f"  fix: {each.fix}\n") if each.fix else "")
        print(", ".join(f"{count} {level}" for level, count in counts.most_common()))
    if counts["failure"]:
        raise typer.Exit(1)


async def _examine(parts: list[str], topics: list[str], modules: list[str] | None, accept: list[str]) -> list[Finding]:
    from counterfoil.runtime import Settings
    from counterfoil.system.doctor import examine

    loaded = [targets.load_part(target) for target in parts]
    return await examine(Settings(), loaded, topics, actions=targets.load_actions(modules), accept=accept)
