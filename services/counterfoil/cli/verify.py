"""`verify`."""

from typing import TYPE_CHECKING

import typer

from counterfoil.cli import shell

if TYPE_CHECKING:
    from counterfoil.system import Report

commands = typer.Typer()


@commands.command()
def verify(json: shell.Json = False) -> None:
    """Prove that balances, entries, receipts and intents agree. Safe under traffic."""
    report = shell.run(_verify())
    if json:
        shell.print_json(report)
    else:
        _print(report)
    if not report.ok:
        shell.fail(f"violations found: {report.violation_count:,}")


async def _verify() -> Report:
    from counterfoil import system
    from counterfoil.runtime import Settings

    return await system.verify(Settings())


def _print(report: Report) -> None:
    since = f" since {report.pending_since:%Y-%m-%d %H:%M:%S %Z}" if report.pending_since else ""
    print(
        f"Ledger:  {report.accounts:,} accounts, {report.entries:,} entries, {report.operations:,} operations"
        f" ({report.parked:,} parked, {report.without_intent:,} without an intent)\n"
        f"Gateway: {report.receipts:,} receipts, {report.intents:,} intents"
        f" ({report.fulfilled:,} fulfilled, {report.refused:,} refused, {report.pending:,} pending{since})"
    )
    if report.overridden:
        print(f"{report.overridden:,} intents were released with no release on record, as after a restore.")
    if report.ok:
        print("Balances, entries, receipts and intents agree.")
    else:
        rows = [(each.kind, each.subject, each.detail) for each in report.violations]
        shell.print_table(f"Violations ({len(rows)} of {report.violation_count:,})", ("Kind", "Of", "Detail"), rows)
