"""SQL for the types that a consumer's running processes have listeners for. They differ during a rolling deploy."""

from collections.abc import Collection

from counterfoil.consumers.consumer import Consumer
from counterfoil.runtime import Driver

HEARTBEAT_INTERVAL_S = 5
# After this long without a heartbeat, a listener counts as removed.
LISTENER_TTL_S = 30

_SAVE = """
INSERT INTO counterfoil.listeners SELECT $1, *, now() FROM unnest($2::text[], $3::text[]) ORDER BY 2
ON CONFLICT (consumer, type) DO UPDATE SET reply_topic = excluded.reply_topic, seen_at = excluded.seen_at
"""
_FIND = """
SELECT type FROM counterfoil.listeners
WHERE consumer = $1 AND type = ANY ($2) AND seen_at > now() - make_interval(secs => $3)
"""
_REPLY_TOPICS = "SELECT type, reply_topic FROM counterfoil.listeners WHERE consumer = $1"


async def save_listeners(driver: Driver, consumer: Consumer) -> None:
    """Record a heartbeat for each of this process's listeners."""
    reply_topics = {route.contract.type: consumer.replies(route) for route in consumer.routes.values()}
    await driver.execute(_SAVE, consumer.name, list(reply_topics), list(reply_topics.values()))


async def find_listened_types(driver: Driver, consumer: Consumer, types: Collection[str]) -> set[str]:
    """Return those of `types` that have a listener in another process, and none in this one."""
    candidates = set(types).difference(type for _, type in consumer.routes)
    return {row[0] for row in await driver.fetch(_FIND, consumer.name, list(candidates), LISTENER_TTL_S)}


async def read_reply_topics(driver: Driver, consumer_name: str) -> dict[str, str | None]:
    """Return, by type, where the latest listener publishes refusals: None if it does not answer the request."""
    return {row["type"]: row["reply_topic"] for row in await driver.fetch(_REPLY_TOPICS, consumer_name)}
