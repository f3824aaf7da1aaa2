"""Logical backups of a test's database."""

import asyncio
import subprocess

from counterfoil.local.programs import postgres_programs


async def _run_program(settings, name, *arguments, stdin=None):
    command = [postgres_programs(None) / name, f"--dbname={settings.database_url.get_secret_value()}", *arguments]
    process = await asyncio.to_thread(subprocess.run, command, input=stdin, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stderr.decode()
    return process.stdout


async def dump_database(settings):
    return await _run_program(settings, "pg_dump", "--format=custom")


async def restore_database(settings, dump):
    """Replace the database's contents in one transaction, so that workers may keep running."""
    await _run_program(settings, "pg_restore", "--clean", "--single-transaction", stdin=dump)
