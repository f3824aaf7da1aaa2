"""`status`."""

from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell, targets

if TYPE_CHECKING:
    from counterfoil.consumers.admin import Stall, Status
    from counterfoil.runtime import Settings

commands = typer.Typer()


@commands.command()
def status(
    stall_timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to watch waiting work for progress. 0 skips that.")
    ] = 15,
    json: shell.Json = False,
) -> None:
    """Backlog, lag, parked messages, effects and leases.

    Fails if Kafka is unavailable, a partition is stopped, or work is waiting and its worker makes no progress.
    """
    reports, stalls = shell.run(_inspect_databases(stall_timeout))
    if json:
        shell.print_json({"databases": reports, "stalls": stalls})
    else:
        for database, report in reports.items():
            _print(f" ({database} database)" if len(reports) > 1 else "", report)
    problems = [f"Kafka: {report.kafka_error}" for report in reports.values() if report.kafka_error][:1]
    for database, report in reports.items():
        for entry in report.partitions:
            partition = f"{entry.topic}[{entry.partition}]"
            if entry.stopped:
                problems.append(
                    f"{entry.consumer} stopped reading {partition}: {entry.stopped}. See `counterfoil seek`"
                )
            elif entry.expired:
                problems.append(f"{entry.expired:,} offsets of {partition} expired before {entry.consumer} read them")
            if entry.expiring:
                shell.warn(
                    f"{entry.expiring:,} records of {partition} that {entry.consumer} has not read will expire: they"
                    " have used over half of the topic's retention. Raise retention.ms and retention.bytes"
                )
        location = f" in the {database} database" if len(reports) > 1 else ""
        problems += (f"{stall.worker}{location} makes no progress: {stall.detail}" for stall in stalls[database])
    if problems:
        shell.fail("\nerror: ".join(problems))


async def _inspect_databases(stall_timeout_s: float) -> tuple[dict[str, Status], dict[str, list[Stall]]]:
    import asyncio

    databases = targets.databases()
    results = await asyncio.gather(*(_inspect_database(settings, stall_timeout_s) for settings in databases.values()))
    reports, stalls = zip(*results, strict=True)
    return dict(zip(databases, reports, strict=True)), dict(zip(databases, stalls, strict=True))


async def _inspect_database(settings: Settings, stall_timeout_s: float) -> tuple[Status, list[Stall]]:
    from counterfoil.consumers import admin
    from counterfoil.runtime import LIBRARY_SCHEMA, open_engine

    async with open_engine(settings) as engine:
        await LIBRARY_SCHEMA.require(engine)
        report = await admin.status(engine, settings)
        if not stall_timeout_s or report.kafka_error or any(entry.stopped for entry in report.partitions):
            return report, []
        stalls = await admin.find_stalls(engine, settings, report, stall_timeout_s)
        # A partition may have stopped in the meantime.
        return await admin.status(engine, settings), stalls


def _print(where: str, report: Status) -> None:
    outbox = report.outbox
    holders = ", ".join(f"{lease.name}: {lease.holder or 'nobody'} (fence {lease.fence})" for lease in report.leases)
    shell.print_table(
        f"Outbox{where}",
        ("backlog", "oldest unsent", "delayed", "leases"),
        [(f"{outbox.backlog:,}", _age(outbox.oldest_unsent_s), f"{outbox.delayed:,}", holders)],
    )
    consumers = []
    for name, grouped in groupby(report.partitions, key=lambda each: each.consumer):
        partitions = list(grouped)
        lags = [each.lag for each in partitions]
        counts = sum(each.duplicates for each in partitions), sum(each.skipped for each in partitions)
        lag = "unknown" if None in lags else f"{sum(filter(None, lags)):,}"
        shown = f"{name} (paused)" if name in report.paused else name
        consumers.append((shown, len(partitions), lag, *counts, report.conflicts.get(name, 0)))
    if consumers:
        columns = "consumer", "partitions", "lag", "duplicates", "skipped", "conflicts"
        shell.print_table(f"Consumers{where}", columns, consumers)
    if report.parked:
        rows = ((each.owner, each.retrying, each.waiting, each.dead, _age(each.oldest_s)) for each in report.parked)
        shell.print_table(f"Parked{where}", ("owner", "retrying", "waiting behind", "dead", "oldest"), rows)
    if report.effects:
        effects = ((each.type, each.state, f"{each.count:,}", _age(each.oldest_s)) for each in report.effects)
        shell.print_table(f"Unfinished effects{where}", ("type", "state", "count", "oldest"), effects)


def _age(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.1f} s"
