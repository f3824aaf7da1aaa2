"""Prunes identities older than a consumer's retention, having first made sure that none can be applied again."""

from datetime import timedelta

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.store import consumers, positions
from counterfoil.consumers.store.inbox import CLOCK_TOLERANCE
from counterfoil.runtime import Worker, transaction

PRUNE_ROWS = 5000

_OLD = "FROM counterfoil.inbox WHERE consumer = $1 AND handled_at < now() - $2::interval AND outcome = ANY ($3)"
_ANY_OLD = f"SELECT true {_OLD} ORDER BY handled_at LIMIT 1"
_PRUNE = f"""
WITH pruned AS (
    DELETE FROM counterfoil.inbox WHERE id = ANY (ARRAY(SELECT id {_OLD} ORDER BY handled_at LIMIT {PRUNE_ROWS}))
    RETURNING id
), conflicts AS (
    DELETE FROM counterfoil.conflicts WHERE $4 AND inbox_id = ANY (ARRAY(SELECT id FROM pruned))
), replies AS (
    DELETE FROM counterfoil.published_replies WHERE inbox_id = ANY (ARRAY(SELECT id FROM pruned))
), sent_times AS (
    DELETE FROM counterfoil.sent_times WHERE inbox_id = ANY (ARRAY(
        SELECT inbox_id FROM counterfoil.sent_times WHERE id_scope = $1 AND sent_at <= now() - $6::interval
        LIMIT {2 * PRUNE_ROWS}
    ))
), by_offset AS (
    UPDATE counterfoil.positions SET pruned_below = greatest(pruned_below, high_offset) WHERE consumer = $5
)
UPDATE counterfoil.consumers SET pruned_until = greatest(pruned_until, now() - $6::interval) WHERE name = $5
"""


class RetentionWorker(Worker):
    """Two marks guard what was pruned: offsets, against a rewind, and a time, against a late resend."""

    longest_pause_s = 60

    def __init__(self, engine: AsyncEngine, consumer: Consumer, retention: timedelta) -> None:
        self.name = f"{consumer.name} retention"
        self._engine = engine
        self._consumer = consumer
        self._retention = retention

    async def step(self) -> bool:
        name, is_projection = self._consumer.name, self._consumer.projection
        # A rebuild clears both marks, so a projection keeps its refusals and conflicts for them to stay final.
        outcomes = ["applied"] if is_projection else ["applied", "refused"]
        async with transaction(self._engine) as driver:
            id_scope = (await consumers.read_consumer_state(driver, name)).id_scope
            selection = id_scope, self._retention + CLOCK_TOLERANCE, outcomes
            if not await driver.fetchval(_ANY_OLD, *selection):
                return False
            await positions.read_positions(driver, name, lock=True)
            # What waits behind a pause would come to look older than all that is retained.
            if (await consumers.read_consumer_state(driver, name)).paused:
                return False
            await driver.execute(_PRUNE, *selection, not is_projection, name, self._retention)
        return True
