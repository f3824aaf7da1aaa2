"""Binds a consumer's Kafka group to one database, through the metadata of the group's committed offsets."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC
from typing import NamedTuple

import msgspec
from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.contracts import CounterfoilError
from counterfoil.runtime.database import Driver, transaction
from counterfoil.runtime.kafka import TopicError, open_reader
from counterfoil.runtime.kafka_groups import fetch_group_offsets
from counterfoil.runtime.settings import Settings

# Migrations that are applied in one transaction have the same applied_at.
_READ_IDENTITY = """
SELECT first.applied_at, first.applied_at <> registry.applied_at
FROM counterfoil.migrations first, counterfoil.migrations registry
WHERE first.name = '0001_outbox.sql' AND registry.name = '0008_consumer_registry.sql'
"""
_LIST_SUBSCRIPTIONS = "SELECT name, topics FROM counterfoil.consumers WHERE topics <> '{}' ORDER BY name"

TAKE_OVER_HINT = (
    "Give this deployment its own COUNTERFOIL_TOPIC_PREFIX and COUNTERFOIL_GROUP_PREFIX. To move the group to this"
    " database on purpose, stop its processes and run `counterfoil migrate --take-over`"
)


class RegistrationError(CounterfoilError):
    """A consumer may not run on this database as it is declared."""


class GroupOwnershipError(RegistrationError):
    """The consumer's Kafka group belongs to another database."""


@dataclass(frozen=True, slots=True)
class DatabaseIdentity:
    id: str
    """The time of the database's first migration, in microseconds.

    Every kind of copy keeps it. A generated id would be missing from backups that predate its migration.
    """
    was_upgraded: bool
    """The database existed before offsets carried an `OffsetOwner`, so offsets without one may be its own."""


class OffsetOwner(msgspec.Struct, frozen=True, omit_defaults=True):
    """The metadata of a committed offset. It also holds what a restore of the database could lose."""

    database_id: str = msgspec.field(name="counterfoil_database")
    id_scope: str
    first_offset: int | None = None
    is_placeholder: bool = False
    """The offset was committed only to carry this metadata, and says nothing about what was read."""

    def attach_to(self, offset: int) -> OffsetAndMetadata:
        return OffsetAndMetadata(offset, msgspec.json.encode(self).decode())


class GroupOffset(NamedTuple):
    offset: int | None
    """None for a placeholder."""
    owner: OffsetOwner | None


NO_GROUP_OFFSET = GroupOffset(None, None)


async def read_database_identity(connection: Driver) -> DatabaseIdentity:
    ((created_at, was_upgraded),) = await connection.fetch(_READ_IDENTITY)
    return DatabaseIdentity(f"{created_at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}", was_upgraded)


async def read_group_offsets(client: AIOKafkaConsumer, group: str) -> dict[TopicPartition, GroupOffset]:
    group_offsets = {}
    for partition, (offset, metadata) in (await fetch_group_offsets(client, group)).items():
        try:
            owner = msgspec.json.decode(metadata, type=OffsetOwner)
        except msgspec.DecodeError:
            owner = None
        group_offsets[partition] = GroupOffset(None if owner and owner.is_placeholder else offset, owner)
    return group_offsets


def check_group_owner(group: str, group_offsets: Mapping[TopicPartition, GroupOffset], database_id: str) -> None:
    """Raise `GroupOwnershipError` if another database has committed one of the offsets."""
    for _, owner in group_offsets.values():
        if owner is not None and owner.database_id != database_id:
            raise GroupOwnershipError(
                f"Kafka group {group} belongs to another database, first migrated at {owner.database_id}; this one was"
                f" at {database_id}.\n{TAKE_OVER_HINT}"
            )


async def check_registered_groups(engine: AsyncEngine, settings: Settings) -> None:
    """Raise `GroupOwnershipError` if another database owns the group of a consumer that is registered in this one.

    This is for a process that may run none of them. It skips a group for which it has no ACL, and ignores offsets on
    other topics, because such a process may not have the consumers' `group_prefix`.
    """
    async with transaction(engine) as connection:
        subscriptions = await connection.fetch(_LIST_SUBSCRIPTIONS)
        if not subscriptions:
            return
        database = await read_database_identity(connection)
    async with open_reader(settings) as reader:
        for name, topics in subscriptions:
            group = settings.group_prefix + name
            try:
                group_offsets = await read_group_offsets(reader, group)
            except TopicError:
                continue
            subscribed = {partition: offset for partition, offset in group_offsets.items() if partition.topic in topics}
            try:
                check_group_owner(group, subscribed, database.id)
            except GroupOwnershipError as error:
                raise GroupOwnershipError(
                    f"{error}. If consumer {name} has moved to that database, run `counterfoil retire {name}` here"
                ) from None
