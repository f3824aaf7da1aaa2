import asyncio
import os
import sys
from pathlib import Path
from secrets import token_hex

from pydantic import SecretStr

from counterfoil.local import ChildProcess
from tests.support.forked_cli import run_forked_cli

ROOT = Path(__file__).parents[2]


def environment(settings):
    """The variables that give another process these settings."""
    return {
        f"COUNTERFOIL_{name.upper()}": value.get_secret_value() if isinstance(value, SecretStr) else str(value)
        for name, value in settings
        if value is not None
    }


def counterfoil_process(settings, directory, *arguments, fault=None):
    """`counterfoil ARGUMENTS` as a child that cannot outlive the test. It can import `tests.*`."""
    return ChildProcess(
        [sys.executable, "-m", "counterfoil.cli", *arguments],
        log=directory / f"{arguments[0]}-{token_hex(3)}.log",
        env=environment(settings) | {"COUNTERFOIL_FAULT": fault},
        cwd=ROOT,
    )


async def command(settings, *arguments, code=0):
    """Run `counterfoil ARGUMENTS` to its end, and check its exit status."""
    variables = os.environ | environment(settings) | {"COLUMNS": "200"}
    finished = await asyncio.to_thread(run_forked_cli, arguments, environment=variables, directory=ROOT, timeout_s=120)
    assert finished.returncode == code, finished.stdout + finished.stderr
    return finished
