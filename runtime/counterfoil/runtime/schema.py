"""Numbered, forward-only SQL migrations. One statement applies them, whoever runs it."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files

import asyncpg
from sqlalchemy import DDL, Connection
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine

from counterfoil.contracts import CounterfoilError
from counterfoil.runtime.database import PLAN_AS_USUAL, Driver, transaction

# Makes racing migrations take turns. It is a transaction's lock, so it works through a pooler.
_TAKE_TURNS = "pg_advisory_xact_lock(hashtextextended('counterfoil.migrate', 0))"

# Not to_regclass(): it reads a cache that waiting for an advisory lock does not refresh.
_HAS_HISTORY = "EXISTS (SELECT FROM pg_tables WHERE schemaname = '{schema}' AND tablename = 'migrations')"

# Not CREATE ... IF NOT EXISTS, which demands the right to create even when there is nothing to do.
_START_HISTORY = f"""
IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{{schema}}') THEN
    CREATE SCHEMA {{schema}};
END IF;
IF NOT {_HAS_HISTORY} THEN
    CREATE TABLE {{schema}}.migrations (name text PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
END IF;
"""

_APPLY_ONCE = """
IF NOT EXISTS (SELECT FROM {schema}.migrations WHERE name = '{name}') THEN
    EXECUTE $migration$
{sql}$migration$;
    INSERT INTO {schema}.migrations (name) VALUES ('{name}');
END IF;
"""

# Another encoding cannot store every operation key and error text, and one such value would stop a consumer.
_ENCODING_ERROR = (
    "the database's encoding must be UTF8, got {encoding}:"
    " restore a dump of it into a database created with ENCODING UTF8"
)
_REQUIRE_UTF8 = f"""
IF getdatabaseencoding() <> 'UTF8' THEN
    RAISE EXCEPTION $message${_ENCODING_ERROR.format(encoding="%")}$message$, getdatabaseencoding();
END IF;
"""

# The function is absent if a service's schema is migrated before the library's.
_REPAIR_SEQUENCES = """
IF EXISTS (SELECT FROM pg_proc JOIN pg_namespace ON pg_namespace.oid = pronamespace
           WHERE nspname = 'counterfoil' AND proname = 'repair_sequences') THEN
    PERFORM counterfoil.repair_sequences('{schema}');
END IF;
"""


class SchemaError(CounterfoilError):
    pass


@dataclass(frozen=True)
class Schema:
    """A PostgreSQL schema, built by the files `migrations/NNNN_*.sql` of a Python package."""

    name: str
    package: str

    async def migrate(self, engine: AsyncEngine) -> list[str]:
        """Apply what is missing, all or nothing, and return its names. Safe to repeat and to race.

        It also repairs stale sequences, and raises `SchemaError` if the database's encoding is not UTF8.
        """
        async with transaction(engine) as driver:
            await _require_utf8(driver)
            await driver.execute(f"{PLAN_AS_USUAL}; SELECT {_TAKE_TURNS}")
            if pending := await self._pending(driver):
                await driver.execute(migration_sql([self]))
            else:
                await self._repair_sequences(driver)
            return pending

    def upgrade(self, connection: Connection) -> None:
        """Apply what is missing in the connection's transaction. In Alembic, pass `op.get_bind()`."""
        if isinstance(connection, AsyncConnection):
            raise SchemaError("upgrade takes a sync connection: write `await connection.run_sync(SCHEMA.upgrade)`")
        # Unlike exec_driver_sql(), DDL also works in Alembic's offline mode. It reads % as a placeholder.
        connection.execute(DDL(migration_sql([self]).replace("%", "%%")))  # type: ignore[no-untyped-call]

    async def require(self, engine: AsyncEngine) -> None:
        """Prepare for start-up: check the encoding and the migrations, and repair stale sequences.

        Raises `SchemaError` if the database cannot be used. It writes only if a sequence is stale.
        """
        async with transaction(engine) as driver:
            await _require_utf8(driver)
            await self.require_migrations(driver)
            await self._repair_sequences(driver)

    async def require_migrations(self, driver: Driver) -> None:
        """Raise `SchemaError` unless every migration has been applied."""
        if pending := await self._pending(driver):
            raise SchemaError(
                f"schema {self.name} lacks {', '.join(pending)}: run `counterfoil migrate`,"
                " or a new Alembic revision that calls upgrade()"
            )

    def migrations(self) -> dict[str, str]:
        """The SQL of each file by its name, in order."""
        scripts = sorted((files(self.package) / "migrations").iterdir(), key=lambda script: script.name)
        return {script.name: script.read_text(encoding="utf-8") for script in scripts if script.name.endswith(".sql")}

    async def _repair_sequences(self, driver: Driver) -> None:
        try:
            await driver.execute(f"DO $$ BEGIN {_REPAIR_SEQUENCES.format(schema=self.name)} END $$")
        except (asyncpg.InsufficientPrivilegeError, asyncpg.LockNotAvailableError) as error:
            raise SchemaError(f"schema {self.name}: {error}") from error

    async def _pending(self, driver: Driver) -> list[str]:
        applied: set[str] = set()
        if await driver.fetchval(f"SELECT {_HAS_HISTORY.format(schema=self.name)}"):
            applied = {row[0] for row in await driver.fetch(f"SELECT name FROM {self.name}.migrations")}
        return [name for name in self.migrations() if name not in applied]


async def _require_utf8(driver: Driver) -> None:
    if (encoding := await driver.fetchval("SELECT getdatabaseencoding()")) != "UTF8":
        raise SchemaError(_ENCODING_ERROR.format(encoding=encoding))


def migration_sql(schemas: Iterable[Schema]) -> str:
    """Applies what a database lacks. Being one statement, it is all or nothing, and any driver can send it."""
    steps = [_REQUIRE_UTF8, f"PERFORM {_TAKE_TURNS};\n"]
    for schema in schemas:
        steps.append(_START_HISTORY.format(schema=schema.name))
        steps += (
            _APPLY_ONCE.format(schema=schema.name, name=name, sql=sql) for name, sql in schema.migrations().items()
        )
        steps.append(_REPAIR_SEQUENCES.format(schema=schema.name))
    return f"DO $counterfoil$ BEGIN\n{''.join(steps)}\nEND $counterfoil$"


LIBRARY_SCHEMA = Schema("counterfoil", "counterfoil.runtime")
