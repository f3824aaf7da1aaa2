"""Retires a consumer, or one of its topics."""

from collections.abc import Collection

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.points import AdminError
from counterfoil.consumers.store import consumers, positions
from counterfoil.runtime import Settings, open_reader, transaction
from counterfoil.runtime.group_ownership import read_database_identity, read_group_offsets
from counterfoil.runtime.kafka_groups import fetch_group_assignments

_READ_TOPICS = """
SELECT topics || ARRAY(SELECT topic::text FROM counterfoil.positions WHERE consumer = name AND NOT retired)
FROM counterfoil.consumers WHERE name = $1 AND renamed_to IS NULL
"""
_COUNT_PARKED = "SELECT count(*) FROM counterfoil.parked WHERE owner = $1 AND topic = ANY ($2) AND state <> 'dismissed'"
_RETIRE = """
WITH retired AS (UPDATE counterfoil.positions SET retired = true WHERE consumer = $1 AND topic = ANY ($2))
UPDATE counterfoil.consumers SET topics = ARRAY(SELECT unnest(topics) EXCEPT SELECT unnest($2::text[]) ORDER BY 1)
WHERE name = $1
"""


async def retire_consumer(
    engine: AsyncEngine, settings: Settings, name: str, topics: Collection[str] = ()
) -> list[str]:
    """Stop reporting the consumer's positions in `topics`, or in all its topics. Returns their names in Kafka.

    Its inbox and offsets are kept: a new consumer of those topics still has to declare its start, and this one
    continues where it was if it ever runs again. Raises `AdminError` while it reads them or has parked messages.
    """
    async with open_reader(settings) as reader, transaction(engine, idle_limit_s=60) as connection:
        await consumers.lock_registry(connection)
        await positions.lock_all_positions(connection, name)
        if (subscribed := await connection.fetchval(_READ_TOPICS, name)) is None:
            raise AdminError(f"this database has no consumer called {name}")
        requested = {topic if topic in subscribed else settings.topic_prefix + topic for topic in topics}
        if unknown := requested.difference(subscribed):
            raise AdminError(f"consumer {name} does not read topic {min(unknown)}")
        retired = sorted(requested or set(subscribed))
        group, database = settings.group_prefix + name, await read_database_identity(connection)
        owners = {owner.database_id for _, owner in (await read_group_offsets(reader, group)).values() if owner}
        # After a take-over, the group's members are the processes of another database.
        is_taken_over = bool(owners) and database.id not in owners
        for assignment in [] if is_taken_over else await fetch_group_assignments(reader, group):
            if not topics or not assignment or any(partition.topic in retired for partition in assignment):
                raise AdminError(f"consumer {name} is running: stop its processes, or deploy it without the topic")
        if parked_count := await connection.fetchval(_COUNT_PARKED, name, retired):
            raise AdminError(
                f"consumer {name} has {parked_count} parked messages: let it apply them, or dismiss them."
                " See `counterfoil dead-letters list`"
            )
        await connection.execute(_RETIRE, name, retired)
    return retired
