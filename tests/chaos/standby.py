"""Creates a synchronous standby of the suite's PostgreSQL server."""

import asyncio
import os
import shutil
import subprocess

import asyncpg

from counterfoil.local import LocalPostgres

POLL_INTERVAL_S = 0.1
# The checkpointer turns synchronous replication on after a reload, and no view shows when it has.
RELOAD_DELAY_S = 1


def clone_as_standby(primary, directory):
    """Return a server, not yet started, that streams from `primary`."""
    directory.mkdir()
    shutil.copy(primary.directory / "password", directory)
    data_directory = directory / "data"
    options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
    subprocess.run([primary.program("pg_basebackup"), "-d", primary.url(), "-D", data_directory, *options], check=True)
    owner = (primary.directory / "data").stat()
    for path in (data_directory, *data_directory.rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)
    return LocalPostgres(directory)


async def enable_synchronous_replication(primary):
    """Return once the standby has every commit that `primary` has acknowledged, and will have every later one."""
    connection = await asyncpg.connect(primary.url())
    try:
        await _wait_for_standby(connection, "state = 'streaming'")
        await connection.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        await connection.execute("SELECT pg_reload_conf()")
        await _wait_for_standby(connection, "sync_state = 'sync'")
        await asyncio.sleep(RELOAD_DELAY_S)
        lsn = await connection.fetchval("SELECT pg_current_wal_flush_lsn()::text")
        await _wait_for_standby(connection, f"replay_lsn >= '{lsn}'")
    finally:
        await connection.close()


async def promote_server(standby):
    connection = await asyncpg.connect(standby.url())
    try:
        if not await connection.fetchval("SELECT pg_promote()"):
            raise TimeoutError("pg_promote() did not finish within 60 s")
    finally:
        await connection.close()


async def _wait_for_standby(connection, condition):
    while not await connection.fetch(f"SELECT FROM pg_stat_replication WHERE {condition}"):  # noqa: ASYNC110
        await asyncio.sleep(POLL_INTERVAL_S)
