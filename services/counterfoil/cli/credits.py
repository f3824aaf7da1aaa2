"""`credits import`."""

import sys
from collections import Counter
from collections.abc import Collection, Sequence
from datetime import date
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from counterfoil.cli import shell

if TYPE_CHECKING:
    from counterfoil.bulk import Checked, FaultList, GatewayReport, ResultFile, Run

commands = typer.Typer(name="credits", help="Send credits in bulk.", no_args_is_help=True)

_LISTED = 10


class DecimalMark(StrEnum):
    point = "point"
    comma = "comma"


@commands.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A CSV or .xlsx file with columns key, account, amount, currency.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and show its totals.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Send without asking.")] = False,
    wait: Annotated[
        int, typer.Option(min=0, max=86_400, metavar="SECONDS", help="How long to wait for outcomes after sending.")
    ] = 120,
    result: Annotated[Path | None, typer.Option(help="The result file. [default: NAME.result.csv or .xlsx]")] = None,
    decimal: Annotated[DecimalMark | None, typer.Option(help="The mark that starts an amount's decimals.")] = None,
    encoding: Annotated[str, typer.Option(help="Such as cp1252 or utf-16.")] = "utf-8-sig",
    sheet: Annotated[str | None, typer.Option(help="The worksheet to read, if several have credits.")] = None,
    json: shell.Json = False,
) -> None:
    """Check a file of credits, then send them. Safe to repeat. Reads COUNTERFOIL_URL and COUNTERFOIL_TOKEN."""
    from counterfoil.runtime import require_extra

    with shell.explained():
        require_extra("services")
    from counterfoil.bulk import ResultFile, Run, check_file

    checked = check_file(file, encoding=encoding, decimal=decimal, sheet_name=sheet)
    if checked.faults:
        _fail_with_faults(checked, checked, json)
    if not json:
        _print_check(checked)
    if dry_run:
        if json:
            shell.print_json(_check_report(checked) | {"credits": checked.credits})
        return

    with shell.explained():
        result_file = ResultFile(file, result)
    if not yes:
        _confirm(checked, json)
    run = Run(checked.credits)
    written = shell.run(_send(run, wait, result_file, checked.delimiter))
    if run.gateway_report.faults:
        _fail_with_faults(checked, run.gateway_report, json)
    _report_run(checked, run, str(result_file.path) if written else None, json)


def _totals(checked: Checked) -> list[str]:
    from counterfoil.contracts import format_money

    return [
        f"{format_money(total, currency)} in {count:,} credit{'s' * (count > 1)}"
        for currency, count, total in checked.totals()
    ]


def _check_report(checked: Checked) -> dict[str, Any]:
    return {
        "count": len(checked.credits),
        "totals": {currency: {"count": count, "amount_minor": total} for currency, count, total in checked.totals()},
        "skipped_rows": checked.skipped_rows,
        "ignored_columns": checked.ignored_columns,
        "ignored_sheets": checked.ignored_sheets,
        "fault_count": 0,
        "faults": [],
    }


def _fail_with_faults(checked: Checked, fault_list: FaultList, json: bool) -> NoReturn:
    faults, fault_count = fault_list.faults, fault_list.fault_count
    if json:
        problems = [{"row": fault.row, "problem": str(fault)} for fault in faults]
        report = {"count": 0, "totals": {}, "fault_count": fault_count, "faults": problems, "credits": []}
        shell.print_json(_check_report(checked) | report)
    else:
        for fault in faults:
            print(shell.printable(f"row {fault.row}: {fault}" if fault.row else fault), file=sys.stderr)
    listed = f", the first {len(faults)} listed" if fault_count > len(faults) else ""
    shell.fail(f"faults found: {fault_count:,}{listed}. Nothing was sent")


def _print_check(checked: Checked) -> None:
    print(f"Credits: {len(checked.credits):,}", *_totals(checked), sep="\n  ")
    _print_list("Title and total rows skipped", checked.skipped_rows)
    _print_list("Columns ignored", checked.ignored_columns)
    _print_list("Worksheets ignored", checked.ignored_sheets)


def _print_list(title: str, items: Sequence[object]) -> None:
    if items:
        more = f" and {len(items) - _LISTED:,} more" if len(items) > _LISTED else ""
        print(f"{title}: {', '.join(map(repr, items[:_LISTED]))}{more}")


def _format_dates(dates: Collection[date]) -> str:
    first, last = min(dates), max(dates)
    return f"on {first}" if first == last else f"from {first} to {last}"


def _confirm(checked: Checked, json: bool) -> None:
    from counterfoil.bulk import check_against_gateway
    from counterfoil.client import open_gateway

    async def query_gateway() -> tuple[str, GatewayReport]:
        async with open_gateway() as gateway:
            return (await gateway.key()).tenant, await check_against_gateway(gateway, checked.credits)

    if not sys.stdin.isatty():
        shell.fail("there is no terminal to confirm on: give --yes to send, or --dry-run. Nothing was sent")
    # The run checks again, since the question may stay open for long.
    tenant, report = shell.run(query_gateway())
    if report.faults:
        _fail_with_faults(checked, report, json)
    if dates := report.payment_dates.values():
        print(
            f"Keys paid earlier, which will not be paid again: {len(dates):,}, {_format_dates(dates)}", file=sys.stderr
        )
    question = f"Send {' and '.join(_totals(checked))} for the tenant {shell.printable(tenant)}?"
    if not typer.confirm(question, err=True):
        shell.fail("not confirmed. Nothing was sent")


async def _send(run: Run, wait_s: int, result_file: ResultFile, delimiter: str | None) -> bool:
    import asyncio

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
        sent, settled = (progress.add_task(name, total=len(run.credits)) for name in ("Sent", "Settled"))
        work = asyncio.create_task(run.carry_out(wait_s, shell.stop_requested()))
        while not work.done():
            await asyncio.wait([work], timeout=0.1)
            progress.update(sent, completed=run.answered)
            progress.update(settled, completed=run.settled)
    # Here, where a second Ctrl-C is still caught, and before any error is raised.
    written = not run.gateway_report.faults and result_file.write(run, delimiter)
    await work
    return written


def _report_run(checked: Checked, run: Run, path: str | None, json: bool) -> None:
    statuses, repeats = run.statuses(), sum(outcome.repeat for outcome in run.outcomes)
    dates = [outcome.paid_earlier_on for outcome in run.outcomes if outcome.paid_earlier_on]
    if json:
        report = {"statuses": dict(statuses), "repeats": repeats, "stopped_by": run.stopped_by, "result_file": path}
        paid_earlier = {str(day): count for day, count in sorted(Counter(dates).items())}
        shell.print_json(_check_report(checked) | report | {"paid_earlier": paid_earlier})
    else:
        print("Outcomes:", *(f"{count:,} {status}" for status, count in statuses.most_common()), sep="\n  ")
        if repeats:
            print(f"Already at the gateway, and not paid again: {repeats:,}")
        if dates:
            print(f"Paid earlier, and not by this run: {len(dates):,}, {_format_dates(dates)}")
        print(f"Result file: {path}" if path else "The earlier result file is unchanged.")
    if rest := len(run.credits) - statuses["fulfilled"]:
        why = f"{shell.printable(run.stopped_by)}. " if run.stopped_by else ""
        shell.fail(f"{why}Not fulfilled: {rest:,} of {len(run.credits):,}. Importing the same file again is safe")
