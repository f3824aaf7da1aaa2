"""Registers consumers before they read: checks their names and groups, applies renames, and fixes start offsets."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.store import consumers, positions
from counterfoil.consumers.store.consumers import ConsumerRenamedError, Registration
from counterfoil.consumers.store.positions import Position
from counterfoil.runtime import Driver, Settings, TopicError, offset_ranges, open_reader, transaction
from counterfoil.runtime.group_ownership import (
    NO_GROUP_OFFSET,
    TAKE_OVER_HINT,
    DatabaseIdentity,
    GroupOffset,
    GroupOwnershipError,
    OffsetOwner,
    RegistrationError,
    check_group_owner,
    read_database_identity,
    read_group_offsets,
)
from counterfoil.runtime.kafka import list_partitions, offsets_at, with_leader
from counterfoil.runtime.kafka_groups import commit_group_offsets
from counterfoil.runtime.kafka_topic_ids import fetch_topic_ids

log = logging.getLogger("counterfoil.consumer")

_HANDLED_PARTITIONS = """
SELECT consumer, topic, partition, topic_id, greatest(next_offset, high_offset) FROM counterfoil.positions
WHERE topic = ANY ($1) AND partition >= 0 AND greatest(next_offset, high_offset) > first_offset ORDER BY 1, 2, 3
"""
_HAS_POSITIONS = "SELECT EXISTS (SELECT FROM counterfoil.positions WHERE consumer = $1 AND partition >= 0)"


@dataclass(frozen=True, slots=True)
class _KafkaState:
    """What Kafka holds for one consumer. The defaults stand for a Kafka that was not queried."""

    partitions: Sequence[TopicPartition] = ()
    available_offsets: Mapping[TopicPartition, range] = field(default_factory=dict)
    """Lacks the partitions that have no leader."""
    topic_ids: Mapping[str, UUID] = field(default_factory=dict)
    group_offsets: Mapping[TopicPartition, GroupOffset] = field(default_factory=dict)
    former_group_offsets: Mapping[TopicPartition, GroupOffset] = field(default_factory=dict)
    """The offsets of the group that `renamed_from` names."""


async def register_consumers(
    engine: AsyncEngine, settings: Settings, declared: Collection[Consumer], *, starting: bool, take_over: bool = False
) -> None:
    """Register all of `declared` in one transaction, or raise `RegistrationError` and change nothing.

    `starting` is False for `migrate`, which runs while the previous release still does. A rename and a first start
    are then only checked. `take_over` moves groups that belong to another database to this one.
    """
    if not declared:
        return
    async with open_reader(settings) as reader:
        # A group's offset must not be ahead of its position row, so it is read first.
        states = {consumer: await _read_kafka_state(reader, settings, consumer) for consumer in declared}
        commits = {}
        async with transaction(engine) as connection:
            await consumers.lock_registry(connection)
            database = await read_database_identity(connection)
            for consumer, state in states.items():
                group = settings.group_prefix + consumer.name
                if not take_over:
                    await _check_group(connection, consumer, group, state, database)
                registered_name = await _register_name(connection, settings, consumer, declared, state, starting)
                registration = (await consumers.read_registrations(connection))[registered_name]
                if registered_name == consumer.name:
                    await _create_positions(connection, reader, consumer, registration, state, starting)
                if starting and registration.start == "now":
                    await consumers.record_start_time(connection, consumer.name)
                rows = await positions.read_positions(connection, consumer.name, state.partitions)
                commits[group] = _build_commits(state, rows, database, registration.id_scope, take_over)
        for group, offsets in commits.items():
            # Kafka rejects this while the group has members. They write the same metadata with their own commits.
            if offsets and not await commit_group_offsets(reader, group, offsets) and take_over:
                raise GroupOwnershipError(f"Kafka group {group} has members: stop them before you take it over")


async def register_names(engine: AsyncEngine, settings: Settings, declared: Collection[Consumer]) -> None:
    """The part of `register_consumers` for `migrate` that needs no Kafka. It assumes that no record has expired."""
    async with transaction(engine) as connection:
        await consumers.lock_registry(connection)
        for consumer in declared:
            await _register_name(connection, settings, consumer, declared, _KafkaState(), starting=False)


async def _read_kafka_state(reader: AIOKafkaConsumer, settings: Settings, consumer: Consumer) -> _KafkaState:
    group_offsets = await read_group_offsets(reader, settings.group_prefix + consumer.name)
    former_group_offsets = {}
    if consumer.renamed_from is not None:
        # The ACL for the former group may have been removed.
        with suppress(TopicError):
            former_group_offsets = await read_group_offsets(reader, settings.group_prefix + consumer.renamed_from)
    partitions = list_partitions(reader, [settings.topic_prefix + topic for topic in consumer.topics])
    return _KafkaState(
        partitions,
        await offset_ranges(reader, with_leader(reader, partitions)),
        await fetch_topic_ids(reader, {partition.topic for partition in partitions}),
        group_offsets,
        former_group_offsets,
    )


async def _check_group(
    connection: Driver, consumer: Consumer, group: str, state: _KafkaState, database: DatabaseIdentity
) -> None:
    check_group_owner(group, state.group_offsets, database.id)
    group_offsets = [state.group_offsets.get(partition, NO_GROUP_OFFSET) for partition in state.partitions]
    if (
        any(offset and owner is None for offset, owner in group_offsets)
        and not any(owner for _, owner in group_offsets)
        and not database.was_upgraded
        and not await connection.fetchval(_HAS_POSITIONS, consumer.name)
    ):
        raise GroupOwnershipError(
            f"Kafka group {group} belongs to another database or program: it has offsets that this database did not"
            f" commit.\n{TAKE_OVER_HINT}"
        )


async def _register_name(
    connection: Driver,
    settings: Settings,
    consumer: Consumer,
    declared: Collection[Consumer],
    state: _KafkaState,
    starting: bool,
) -> str:
    """Return the name under which the consumer's rows are stored: the former one while its rename is pending."""
    name, former_name = consumer.name, consumer.renamed_from
    if any(other.name == former_name for other in declared):
        raise RegistrationError(f'consumer {name} has renamed_from="{former_name}", so {former_name} cannot run too')
    topics = [settings.topic_prefix + topic for topic in consumer.topics]
    registrations = await consumers.read_registrations(connection)
    current, former = registrations.get(name), registrations.get(former_name or "")
    id_scope = None
    if current is not None and current.renamed_to not in (None, former_name):
        raise ConsumerRenamedError(name, str(current.renamed_to))
    if former_name is not None and former is not None and former.renamed_to is None:
        if await connection.fetchval(_HAS_POSITIONS, name):
            raise RegistrationError(
                f"consumer {name} has already run with its own inbox, so it cannot take over from {former_name}:"
                " remove renamed_from=, or choose an unused name"
            )
        if not starting:
            return former_name
        await positions.lock_all_positions(connection, former_name)
        await consumers.rename_consumer(connection, former_name, name)
        log.info("consumer %s has taken over from %s", name, former_name, extra={"consumer": name})
    elif current is None:
        if former is not None:
            raise RegistrationError(
                f'consumer {name} has renamed_from="{former_name}", but that consumer is now called'
                f' {former.renamed_to}: use renamed_from="{former.renamed_to}"'
            )
        id_scope = _recover_id_scope(consumer, state, registrations)
        if id_scope is None and consumer.start is None and not consumer.projection:
            await _check_no_history(connection, consumer, topics, state)
    await consumers.register_consumer(connection, name, consumer.start, id_scope)
    listener_timeout_s = max((route.listener.policy.deadline_s for route in consumer.routes.values()), default=0)
    await consumers.add_subscription(connection, name, topics, listener_timeout_s)
    return name


def _recover_id_scope(consumer: Consumer, state: _KafkaState, registrations: Mapping[str, Registration]) -> str | None:
    """Return the id scope with which the consumer ran before a restore removed its row, or None if it is new."""
    for _, owner in state.group_offsets.values():
        if owner is not None and owner.first_offset is not None:
            for name, registration in registrations.items():
                if registration.id_scope == owner.id_scope and registration.renamed_to is None:
                    raise RegistrationError(
                        f"the database was restored to a time when consumer {consumer.name} was called {name}:"
                        f' add renamed_from="{name}"'
                    )
            return owner.id_scope
    return None


async def _check_no_history(connection: Driver, consumer: Consumer, topics: list[str], state: _KafkaState) -> None:
    """Raise `RegistrationError` if Kafka still holds records of `topics` that another consumer has handled."""
    for other_name, topic, number, topic_id, handled_offset in await connection.fetch(_HANDLED_PARTITIONS, topics):
        available_offsets = state.available_offsets.get(TopicPartition(topic, number))
        is_same_log = topic_id is not None and topic_id == state.topic_ids.get(topic)
        # Another topic id can be a mirror of the same records, so only an empty log rules them out.
        if available_offsets is None or (
            available_offsets and not (is_same_log and available_offsets.start >= handled_offset)
        ):
            unknown = f" (this database has no consumer {consumer.renamed_from})" if consumer.renamed_from else ""
            raise RegistrationError(
                f"consumer {consumer.name} is new{unknown}, and {other_name} has already applied records of {topic}."
                f' Add renamed_from="{other_name}" if it replaces that consumer. Otherwise add start="beginning" to'
                ' apply those records too, or start="now" to skip them'
            )


async def _create_positions(
    connection: Driver,
    reader: AIOKafkaConsumer,
    consumer: Consumer,
    registration: Registration,
    state: _KafkaState,
    starting: bool,
) -> None:
    """Insert the missing position rows, and store the topic id in those that lack one."""
    if starting:
        await positions.reactivate_positions(connection, consumer.name, state.partitions)
    rows = await positions.read_positions(connection, consumer.name, state.partitions)
    unidentified = [
        partition
        for partition, row in rows.items()
        if row.topic_id is None and not row.stopped and _get_group_offset(state, partition).offset is not None
    ]
    await positions.set_topic_ids(connection, consumer.name, unidentified, state.topic_ids)

    first_offsets: dict[TopicPartition, int] = {}
    for topic in sorted({partition.topic for partition in state.partitions if partition not in rows}):
        missing = [partition for partition in state.partitions if partition.topic == topic and partition not in rows]
        if any(partition.topic == topic for partition in rows):
            # These were added after the consumer's start, so it has to read every record that they ever held.
            first_offsets |= dict.fromkeys(missing, 0)
        elif all(partition in state.available_offsets for partition in missing):
            first_offsets |= await _resolve_first_offsets(reader, consumer, registration, state, missing)
    if starting or rows:
        await positions.create_positions(connection, consumer.name, first_offsets, state.topic_ids)


async def _resolve_first_offsets(
    reader: AIOKafkaConsumer,
    consumer: Consumer,
    registration: Registration,
    state: _KafkaState,
    partitions: Sequence[TopicPartition],
) -> dict[TopicPartition, int]:
    """Return where the consumer starts in all `partitions` of a topic for which it has no position rows."""
    ranges = {partition: state.available_offsets[partition] for partition in partitions}
    group_offsets = {partition: state.group_offsets.get(partition, NO_GROUP_OFFSET) for partition in partitions}
    if any(
        offset is not None or (owner and owner.first_offset is not None) for offset, owner in group_offsets.values()
    ):
        # The consumer has started on this topic before, so a restore lost the rows. A later start would hide that.
        return {
            partition: ranges[partition].start if owner is None or owner.first_offset is None else owner.first_offset
            for partition, (_, owner) in group_offsets.items()
        }
    if registration.start == "now":
        return {partition: offsets.stop for partition, offsets in ranges.items()}
    if isinstance(registration.start, datetime):
        return await offsets_at(reader, registration.start, ranges)
    for (topic, number), offsets in ranges.items():
        if consumer.projection and consumer.start is None and offsets.start > 0:
            raise RegistrationError(
                f"projection {consumer.name} would be incomplete: offsets 0 to {offsets.start - 1} of {topic}[{number}]"
                ' have expired from Kafka. Add start="beginning" to build it from the remaining records'
            )
    return {partition: offsets.start for partition, offsets in ranges.items()}


def _get_group_offset(state: _KafkaState, partition: TopicPartition) -> GroupOffset:
    """Return the group's offset or, if it has none yet, that of the group which the consumer was renamed from."""
    own = state.group_offsets.get(partition, NO_GROUP_OFFSET)
    return own if own.offset is not None else state.former_group_offsets.get(partition, NO_GROUP_OFFSET)


def _build_commits(
    state: _KafkaState,
    rows: Mapping[TopicPartition, Position],
    database: DatabaseIdentity,
    id_scope: str,
    take_over: bool,
) -> dict[TopicPartition, OffsetAndMetadata]:
    """Return the commits that mark the group as this database's. They move no offset that the group has."""
    commits = {}
    for partition in {*state.partitions, *(state.group_offsets if take_over else ())}:
        offset, owner = state.group_offsets.get(partition, NO_GROUP_OFFSET)
        row = rows.get(partition)
        if offset and owner is None and not take_over and (row is None or offset > row.next_offset):
            # Either this database was restored, or the group is another's. The operator's `seek` decides.
            return {}
        if row is not None:
            offset = _get_group_offset(state, partition).offset
        elif owner is not None and owner.database_id == database.id:
            continue
        first_offset = None if row is None else row.first_offset
        new_owner = OffsetOwner(database.id, id_scope, first_offset, is_placeholder=offset is None)
        if new_owner != owner:
            commits[partition] = new_owner.attach_to(offset or 0)
    return commits
