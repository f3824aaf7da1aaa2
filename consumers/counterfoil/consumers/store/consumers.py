"""The consumer's row: the state that all of its processes share."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from counterfoil.consumers.store.published_replies import IS_CHECKPOINT_VALID
from counterfoil.runtime import Driver
from counterfoil.runtime.group_ownership import RegistrationError

_READ = f"""
SELECT renamed_to, id_scope, paused_at IS NOT NULL AS paused, pruned_until, now(),
       EXISTS (SELECT FROM counterfoil.inbox WHERE consumer = id_scope AND type = '') AS has_nameless,
       (SELECT true FROM counterfoil.parked WHERE owner = name AND state IN ('retrying', 'dead')
        ORDER BY due_at LIMIT 1) IS NOT NULL AS has_parked,
       EXISTS (SELECT FROM counterfoil.published_replies WHERE id_scope = consumers.id_scope) AS has_published_replies,
       NOT EXISTS (
           SELECT FROM counterfoil.reply_checkpoints WHERE id_scope = consumers.id_scope AND {IS_CHECKPOINT_VALID}
       ) AS needs_reply_recovery
FROM counterfoil.consumers WHERE name = $1
"""
_LOCK_REGISTRY = "SELECT pg_advisory_xact_lock(hashtextextended('counterfoil.consumers', 0))"
_LIST = "SELECT name, id_scope, renamed_to, starts_at, starts_at_end FROM counterfoil.consumers"
_REGISTER = """
INSERT INTO counterfoil.consumers (name, id_scope, starts_at_end, starts_at) VALUES ($1, $2, $3, $4)
ON CONFLICT DO NOTHING
"""
_SET_START = """
UPDATE counterfoil.consumers SET starts_at_end = $2, starts_at = $3
WHERE name = $1 AND (starts_at_end, starts_at) IS DISTINCT FROM ($2, $3)
"""
# Release 0.1.0 stored start="now" as the time of the first run, in starts_at alone.
_SET_START_NOW = """
UPDATE counterfoil.consumers
SET starts_at_end = true,
    starts_at = CASE WHEN EXISTS (SELECT FROM counterfoil.positions WHERE consumer = name) THEN starts_at END
WHERE name = $1 AND NOT starts_at_end
"""
_RECORD_START_TIME = "UPDATE counterfoil.consumers SET starts_at = now() WHERE name = $1"
_ADD_SUBSCRIPTION = """
UPDATE counterfoil.consumers
SET topics = ARRAY(SELECT DISTINCT unnest(topics || $2::text[]) ORDER BY 1), listener_timeout_s = $3
WHERE name = $1 AND NOT (topics @> $2::text[] AND listener_timeout_s = $3)
"""
_ADD_TYPES = """
UPDATE counterfoil.consumers SET types = ARRAY(SELECT DISTINCT unnest(types || $2::text[]) ORDER BY 1)
WHERE name = $1 AND NOT types @> $2::text[]
"""
_DELETE = """
WITH listeners AS (DELETE FROM counterfoil.listeners WHERE consumer = $1)
DELETE FROM counterfoil.consumers WHERE name = $1
"""
# The position rows follow through their foreign key.
_RENAME = "UPDATE counterfoil.consumers SET name = $2 WHERE name = $1"
_RENAME_DEPENDENTS = """
WITH listeners AS (UPDATE counterfoil.listeners SET consumer = $2 WHERE consumer = $1),
     crash_markers AS (UPDATE counterfoil.crash_markers SET consumer = $2 WHERE consumer = $1)
UPDATE counterfoil.parked SET owner = $2 WHERE owner = $1
"""
_RECORD_FORMER_NAME = """
WITH earlier_names AS (UPDATE counterfoil.consumers SET renamed_to = $2 WHERE renamed_to = $1)
INSERT INTO counterfoil.consumers (name, id_scope, renamed_to)
SELECT $1, id_scope, name FROM counterfoil.consumers WHERE name = $2
"""


class ConsumerRenamedError(RegistrationError):
    def __init__(self, name: str, renamed_to: str) -> None:
        super().__init__(
            f"consumer {name} was renamed to {renamed_to} and may no longer run. Deploy {renamed_to}, or undo the"
            f' rename with Consumer("{name}", renamed_from="{renamed_to}")'
        )


@dataclass(frozen=True, slots=True)
class ConsumerState:
    id_scope: str
    """The name from which its ids derive, and under which its inbox and conflict rows are stored."""
    paused: bool = False
    pruned_until: datetime | None = None
    has_nameless: bool = False
    """It has met a record in which it could read no identity."""
    has_parked: bool = False
    has_published_replies: bool = False
    needs_reply_recovery: bool = False
    """The database has not been compared with the consumer's reply topics since its server started."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))
    """The start of the transaction, by the database's clock."""


@dataclass(frozen=True, slots=True)
class Registration:
    id_scope: str
    renamed_to: str | None
    """The consumer's current name, if this row is that of a former one."""
    start: str | datetime | None
    """`"now"` until the first run, and its time from then on; a declared time; or None for the beginning."""


async def read_consumer_state(driver: Driver, consumer: str) -> ConsumerState:
    """Whoever changes it holds the position locks, so it stays true for one who reads it under them.

    Raises `ConsumerRenamedError` for a former name, which fences the processes that still use it.
    """
    columns: dict[str, Any] = dict(await driver.fetchrow(_READ, consumer) or {"id_scope": consumer})
    if (renamed_to := columns.pop("renamed_to", None)) is not None:
        raise ConsumerRenamedError(consumer, renamed_to)
    return ConsumerState(**columns)


async def lock_registry(connection: Driver) -> None:
    """Serialize this transaction with all others that register, rename or retire a consumer."""
    await connection.execute(_LOCK_REGISTRY)


async def read_registrations(connection: Driver) -> dict[str, Registration]:
    return {
        name: Registration(id_scope, renamed_to, starts_at or ("now" if starts_at_end else None))
        for name, id_scope, renamed_to, starts_at, starts_at_end in await connection.fetch(_LIST)
    }


async def register_consumer(
    connection: Driver, name: str, start: str | datetime | None, id_scope: str | None = None
) -> None:
    """Insert the consumer's row if it has none, and store `start` if it is not None."""
    start_columns = start == "now", start if isinstance(start, datetime) else None
    await connection.execute(_REGISTER, name, id_scope or name, *start_columns)
    if start == "now":
        await connection.execute(_SET_START_NOW, name)
    elif start is not None:
        await connection.execute(_SET_START, name, *start_columns)


async def record_start_time(connection: Driver, name: str) -> None:
    """Store when a consumer with `start="now"` first ran. A topic that it reads only later starts at that time."""
    await connection.execute(_RECORD_START_TIME, name)


async def add_subscription(connection: Driver, name: str, topics: Collection[str], listener_timeout_s: float) -> None:
    await connection.execute(_ADD_SUBSCRIPTION, name, list(topics), listener_timeout_s)


async def add_listener_types(driver: Driver, consumer: str, types: Collection[str]) -> None:
    await driver.execute(_ADD_TYPES, consumer, list(types))


async def rename_consumer(connection: Driver, former_name: str, name: str) -> None:
    """Move a consumer's row, positions and parked messages to `name`, replacing any row of that name.

    The caller holds the registry lock and all position locks of `former_name`.
    """
    await connection.execute(_DELETE, name)
    await connection.execute(_RENAME, former_name, name)
    await connection.execute(_RENAME_DEPENDENTS, former_name, name)
    await connection.execute(_RECORD_FORMER_NAME, former_name, name)
