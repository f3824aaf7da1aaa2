"""Holds a consumer still, in all its processes. Its messages wait in Kafka."""

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.replaying import known_positions
from counterfoil.consumers.store import positions
from counterfoil.runtime import transaction

_SET = """
UPDATE counterfoil.consumers SET paused_at = CASE WHEN $2 THEN now() END
WHERE name = $1 AND (paused_at IS NOT NULL) <> $2 RETURNING true
"""


async def pause(engine: AsyncEngine, consumer: str) -> bool:
    """Once this returns, only a replay or a rebuild calls its listeners. Returns whether it was running."""
    return await _set(engine, consumer, paused=True)


async def resume(engine: AsyncEngine, consumer: str) -> bool:
    """Returns whether it was paused."""
    return await _set(engine, consumer, paused=False)


async def _set(engine: AsyncEngine, consumer: str, *, paused: bool) -> bool:
    async with transaction(engine) as driver:
        await positions.touch_positions(driver, consumer, await known_positions(driver, consumer, lock=True))
        return bool(await driver.fetchval(_SET, consumer, paused))
