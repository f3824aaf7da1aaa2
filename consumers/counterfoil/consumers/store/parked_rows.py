"""SQL for what only consumers do with parked rows. `runtime.parked` has the queues themselves."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import UUID

from counterfoil.consumers.pipeline.types import NO_LISTENER, DecodedMessage
from counterfoil.runtime import Driver
from counterfoil.runtime.parked import Parked

MAX_GROUPS = 100
MAX_RELEASED_ROWS = 1000

# A dismissal includes a copy of the decoded payload, and an operator's commands have no decoder.
_SAVE_PAYLOADS = """
INSERT INTO counterfoil.echoes SELECT * FROM unnest($1::uuid[], $2::bytea[])
ON CONFLICT (inbox_id) DO UPDATE SET data = excluded.data WHERE echoes.data IS DISTINCT FROM excluded.data
"""
_FIND_IDENTIFIED = "SELECT id FROM counterfoil.parked WHERE id = ANY ($1) AND type <> ''"
_POP_PAYLOADS = "DELETE FROM counterfoil.echoes WHERE inbox_id = ANY ($1::uuid[]) RETURNING inbox_id, data"

_UPDATE_IDENTITY = """
UPDATE counterfoil.parked
SET inbox_id = $2, tenant = $3, type = $4, operation = $5, replies = $6, cause = $7, detail = NULL WHERE id = $1
"""

# The expression and the predicate of the index `parked_without_listener`.
_GROUP = "counterfoil.hash_parked_group(topic, type, attempts)"
_WITHOUT_LISTENER = f"counterfoil.parked WHERE owner = $1 AND state = 'dead' AND cause = '{NO_LISTENER}'"
_NEXT_GROUP = f"""
SELECT {_GROUP} AS id, topic, type, operation, attempts
FROM {_WITHOUT_LISTENER} AND {_GROUP} > {{}} ORDER BY 1 LIMIT 1
"""
_LIST_GROUPS = f"""
WITH RECURSIVE groups AS (
    ({_NEXT_GROUP.format("$2")}) UNION ALL SELECT next.* FROM groups, LATERAL ({_NEXT_GROUP.format("groups.id")}) next
) SELECT * FROM groups LIMIT {MAX_GROUPS}
"""
_RELEASE_GROUP = f"""
UPDATE counterfoil.parked SET state = 'retrying', due_at = now()
WHERE id = ANY (ARRAY(
    SELECT id FROM {_WITHOUT_LISTENER} AND {_GROUP} = $2 LIMIT {MAX_RELEASED_ROWS}
    FOR NO KEY UPDATE SKIP LOCKED
))
RETURNING id
"""


class UnroutedGroup(NamedTuple):
    """The dead letters of one topic and type that wait for a listener, described by one of them."""

    id: UUID
    topic: str
    type: str
    operation: str
    attempts: int


async def save_decoded_payloads(driver: Driver, messages: Sequence[DecodedMessage]) -> None:
    """Save each payload that differs from its record's value."""
    if decoded := [message for message in messages if message.data != message.record.value]:
        await driver.execute(_SAVE_PAYLOADS, [message.id for message in decoded], [message.data for message in decoded])


async def pop_decoded_payloads(driver: Driver, inbox_ids: Sequence[str]) -> dict[str, bytes | None]:
    """Delete the payloads of operations that are no longer parked, and return them."""
    return {id.hex: data for id, data in await driver.fetch(_POP_PAYLOADS, inbox_ids)} if inbox_ids else {}


async def find_identified_ids(driver: Driver, row_ids: Sequence[int]) -> set[int]:
    """Return those of `row_ids` whose row has an identity, and not a placeholder."""
    return {id for (id,) in await driver.fetch(_FIND_IDENTIFIED, row_ids)} if row_ids else set()


async def update_identities(driver: Driver, rows: Sequence[Parked]) -> None:
    if rows:
        await driver.executemany(
            _UPDATE_IDENTITY,
            [(row.id, row.inbox_id, row.tenant, row.type, row.operation, row.replies, row.cause) for row in rows],
        )


async def list_unrouted_groups(driver: Driver, owner: str, after_id: UUID) -> list[UnroutedGroup]:
    """Return up to `MAX_GROUPS` in id order, with one index probe for each."""
    return [UnroutedGroup(**row) for row in await driver.fetch(_LIST_GROUPS, owner, after_id)]


async def release_unrouted_group(driver: Driver, owner: str, group_id: UUID) -> int:
    """Make up to `MAX_RELEASED_ROWS` of the group's dead letters due, and return their number."""
    return len(await driver.fetch(_RELEASE_GROUP, owner, group_id))
