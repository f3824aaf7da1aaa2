"""What every command shares: running, failing, reporting and being stopped."""

import json
import sys
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    import asyncio


Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def run[T](command: Coroutine[Any, Any, T]) -> T:
    """Run a command's body, with its errors explained."""
    import asyncio

    import uvloop

    from counterfoil.cli import logs

    with (
        closing(command),
        explained(),
        logs.to_standard_error(),
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        return runner.run(command)


@contextmanager
def explained() -> Iterator[None]:
    """An error that the user can mend becomes one line and exit status 1."""
    try:
        yield
    except Exception as error:
        if (explanation := _explain(error)) is None:
            raise
        fail(explanation)


def _explain(error: Exception) -> str | None:
    from aiokafka.errors import KafkaError
    from asyncpg import PostgresError
    from sqlalchemy.exc import DBAPIError

    from counterfoil.contracts import CounterfoilError
    from counterfoil.runtime import describe

    match error:
        case CounterfoilError():
            return str(error)
        case KafkaError():
            return f"Kafka (COUNTERFOIL_KAFKA_BOOTSTRAP): {describe(error)}"
        case PostgresError() | DBAPIError():
            return f"PostgreSQL: {describe(error)}"
        case TimeoutError():
            return f"a server did not answer in time. {error}"
        case OSError():
            return describe(error)
    return None


def warn(explanation: str) -> None:
    print(f"warning: {printable(explanation)}", file=sys.stderr)


def fail(explanation: str) -> NoReturn:
    print(f"error: {explanation}", file=sys.stderr)
    raise typer.Exit(1)


def stop_requested() -> asyncio.Event:
    """An event that SIGTERM or Ctrl-C sets."""
    import asyncio
    import signal

    requested = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, requested.set)
    return requested


def actor(name: str | None = None) -> str:
    """Who the audit says did it."""
    import getpass

    return f"cli:{name or getpass.getuser()}"


def print_json(report: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(report), indent=2))


def printable(value: object) -> str:
    """Text from a message must not steer the terminal."""
    text = "" if value is None else str(value)
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Where its columns would cut words such as ids, each row is printed as lines of name and value."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    console, cells = Console(), [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, " ".join(texts).split()), default=0) for texts in zip(columns, *cells, strict=True)]
    if len(columns) > 2 and sum(widths) + 3 * len(widths) + 1 > console.width:
        console.print(Text(title, style="bold"))
        for row in cells:
            record = Table.grid(Column(min_width=max(map(len, columns))), Column(overflow="fold"), padding=(0, 2))
            for name, cell in zip(columns, row, strict=True):
                if cell:
                    record.add_row(name, Text(cell))
            console.print("", record)
        return
    headings = (
        Column(name, overflow="fold", no_wrap=len(columns) > 2 and not any(" " in row[at] for row in cells))
        for at, name in enumerate(columns)
    )
    table = Table(*headings, title=Text(title, style="bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for row in cells:
        table.add_row(*map(Text, row))
    console.print(table)
