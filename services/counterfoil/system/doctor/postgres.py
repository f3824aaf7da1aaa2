"""Whether PostgreSQL keeps what it committed, in the order in which the relay expects it."""

from collections.abc import Collection
from time import time

from asyncpg import InsufficientPrivilegeError, PostgresError
from sqlalchemy.exc import DBAPIError

from counterfoil.runtime import Driver, Schema, SchemaError, Settings, connect, describe, open_engine
from counterfoil.runtime.database import Unreachable
from counterfoil.runtime.pooler import is_behind_pooler
from counterfoil.system.doctor.findings import Findings
from counterfoil.system.doctor.storage import check_encoding, check_sequence_values

OLDEST_VERSION = 14
MAX_SKEW_S = 2

_SETTINGS = """
SELECT name, setting, source FROM pg_settings WHERE name IN
    ('fsync', 'full_page_writes', 'synchronous_commit', 'synchronous_standby_names', 'transaction_read_only',
     'track_activities')
"""
# Roles that cannot reach our schema commit nothing that we publish.
_LAZY_COMMITTERS = """
SELECT CASE WHEN setrole = 0 AND setdatabase <> 0 THEN format('DATABASE %I', current_database())
            ELSE concat('ROLE ', CASE setrole WHEN 0 THEN 'ALL' ELSE setrole::regrole::text END,
                        CASE WHEN setdatabase <> 0 THEN format(' IN DATABASE %I', current_database()) END) END
FROM pg_db_role_setting, unnest(setconfig) setting
WHERE setting ~* '^synchronous_commit=(off|false|no|0)$'
  AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
  AND CASE setrole WHEN 0 THEN true ELSE
      coalesce(has_schema_privilege(setrole, to_regnamespace('counterfoil')::oid, 'USAGE'), true) END
ORDER BY 1
"""
_REPLICAS = "SELECT count(*) FROM pg_stat_replication"
_UNLOGGED = """
SELECT format('%I.%I', nspname, relname), nspname = ANY ($1::text[])
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relpersistence = 'u' AND relkind = 'r' ORDER BY 1
"""
_RIGHTS_LACKING = """
SELECT format('%I.%I', nspname, relname), row_security_active(pg_class.oid), quote_ident(current_user), ARRAY(
    SELECT privilege FROM unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
    WHERE NOT has_table_privilege(pg_class.oid, privilege)
)
FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE nspname = 'counterfoil' AND relkind = 'r' AND relname <> 'migrations' ORDER BY 1
"""
_SEQUENCE_CACHE = """
SELECT seqcache FROM pg_sequence WHERE seqrelid = pg_get_serial_sequence('counterfoil.outbox', 'id')::regclass
"""
_PARTITIONS_READ = "SELECT topic, max(partition) + 1 FROM counterfoil.positions WHERE NOT retired GROUP BY topic"

_FORGETS = "a crash undoes commits whose messages have already gone out"


async def examine_postgres(found: Findings, settings: Settings, schemas: Collection[Schema]) -> dict[str, int]:
    """Returns how many partitions of each topic this database's consumers have known."""
    try:
        async with open_engine(settings) as engine, connect(engine) as driver:
            found.add("ok", "reachable", "through a pooler" if await is_behind_pooler(driver) else "directly")
            await _server(found, driver)
            await check_encoding(found, driver)
            await _tables(found, driver, [schema.name for schema in schemas])
            await _clock(found, driver)
            if await _migrations(found, driver, schemas):
                await _rights(found, driver)
                await _sequence(found, driver)
                await check_sequence_values(found, driver, schemas)
                return await _partitions_read(found, driver)
            found.add("unchecked", "sequence-cache", "the schema is not ready", "Mend the migrations first")
    except (Unreachable, PostgresError, DBAPIError) as error:
        detail = str(error) if isinstance(error, Unreachable) else describe(error)
        fix = "Check the database's URL, that the server is up, and that no pooler is in statement mode"
        found.add("failure", "reachable", detail, fix)
    return {}


async def _server(found: Findings, driver: Driver) -> None:
    major = driver.get_server_version().major
    found.expect(
        "version",
        major >= OLDEST_VERSION,
        f"PostgreSQL {major}",
        risk="too old",
        fix=f"Upgrade to {OLDEST_VERSION} or later",
    )
    rows = await driver.fetch(_SETTINGS)
    value, source = ({row["name"]: row[column] for row in rows} for column in ("setting", "source"))
    standby = await driver.fetchval("SELECT pg_is_in_recovery()")
    found.expect(
        "writable",
        value["transaction_read_only"] == "off",
        "a standby" if standby else f"a primary, with transaction_read_only {value['transaction_read_only']}",
        risk="nothing can be written",
        fix="Point the URL at the primary" if standby else "Turn default_transaction_read_only off",
    )
    for name, risk in (
        ("fsync", "a power cut can lose commits and corrupt the database"),
        ("full_page_writes", "a power cut can corrupt the database"),
        ("synchronous_commit", _FORGETS),
        ("track_activities", "a frozen process can keep its locks, and block those that should take over"),
    ):
        fix = f"Set {name} = on; it now comes from: {source[name]}"
        found.expect(name, value[name] != "off", f"{name} is {value[name]}", risk=risk, fix=fix)
    for (who,) in await driver.fetch(_LAZY_COMMITTERS):
        found.add(
            "failure", "synchronous_commit", f"off for {who}: {_FORGETS}", f"ALTER {who} RESET synchronous_commit"
        )
    if source["synchronous_commit"] in ("user", "database user", "client", "session"):
        hidden = "our role or URL sets its own, which hides what other producers get"
        found.add("unchecked", "synchronous_commit", hidden, "Run this as a producer's role too")
    if replicas := await driver.fetchval(_REPLICAS):
        waits = bool(value["synchronous_standby_names"]) and value["synchronous_commit"] not in ("off", "local")
        found.expect(
            "replicas",
            waits,
            f"{replicas} streaming, and a commit waits for {'some' if waits else 'none'}",
            risk="a failover to one loses the last commits",
            fix="Set synchronous_standby_names, or never promote them",
            otherwise="warning",
        )


async def _tables(found: Findings, driver: Driver, schemas: list[str]) -> None:
    unlogged = await driver.fetch(_UNLOGGED, schemas)
    for table, ours in unlogged:
        risk = "a crash empties it" if ours else "a crash empties it, and what a listener wrote there is not redone"
        found.add("failure" if ours else "warning", "unlogged", f"{table}: {risk}", f"ALTER TABLE {table} SET LOGGED")
    if not unlogged:
        found.add("ok", "unlogged", "every table is logged")


async def _clock(found: Findings, driver: Driver) -> None:
    before = time()
    theirs = await driver.fetchval("SELECT date_part('epoch', clock_timestamp())")
    skew_s = max(before - theirs, theirs - time(), 0)
    found.expect(
        "clock",
        skew_s <= MAX_SKEW_S,
        f"{skew_s:.1f} s from this machine's",
        risk="message times are compared with it for retention, delays and starting points",
        fix="Run NTP on both",
        otherwise="warning",
    )


async def _migrations(found: Findings, driver: Driver, schemas: Collection[Schema]) -> bool:
    complete = True
    for schema in schemas:
        try:
            await schema.require_migrations(driver)
        except SchemaError as error:
            complete = False
            found.add("failure", "migrations", str(error).partition(": ")[0], "Run `counterfoil migrate`")
        except InsufficientPrivilegeError:
            complete = False
            denied = f"our role may not read {schema.name}.migrations, so nothing starts"
            found.add("failure", "migrations", denied, f"Grant it the use of schema {schema.name} and its tables")
        else:
            found.add("ok", "migrations", f"schema {schema.name} is up to date")
    return complete


async def _rights(found: Findings, driver: Driver) -> None:
    """Whoever migrated owns the tables, and on a hosted database that is seldom the role that runs."""
    tables = await driver.fetch(_RIGHTS_LACKING)
    lacks = {table: privileges for table, _, _, privileges in tables if privileges}
    missing = ", ".join(dict.fromkeys(privilege for privileges in lacks.values() for privilege in privileges))
    found.expect(
        "rights",
        not lacks,
        f"our role lacks {missing or 'no right'} in schema counterfoil",
        risk="the relay and consumers cannot work, or send the same messages again and again",
        fix=f"GRANT {missing} ON {', '.join(lacks)} TO {tables[0][2]}",
    )
    for table, filtered, *_ in tables:
        if filtered:
            hidden = f"{table}: a row that it hides from us is never sent, retried or recognised"
            found.add("failure", "row-security", hidden, f"ALTER TABLE {table} DISABLE ROW LEVEL SECURITY")


async def _sequence(found: Findings, driver: Driver) -> None:
    cache = await driver.fetchval(_SEQUENCE_CACHE)
    found.expect(
        "sequence-cache",
        cache == 1,
        f"the outbox's sequence caches {cache}",
        risk="a later message can get a lower id, and overtake",
        fix="ALTER TABLE counterfoil.outbox ALTER id SET CACHE 1",
    )


async def _partitions_read(found: Findings, driver: Driver) -> dict[str, int]:
    try:
        return {row[0]: row[1] for row in await driver.fetch(_PARTITIONS_READ)}
    except InsufficientPrivilegeError:
        found.add("unchecked", "partitions", "no right to read positions", "Grant SELECT on counterfoil.positions")
        return {}
