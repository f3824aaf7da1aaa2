"""The offset consistency check: decides where a newly assigned partition is read from, or that it must stop."""

from uuid import UUID

from counterfoil.consumers.store.positions import Cursor, Position, Stop, StopCode


def resolve_start_offset(
    position: Position,
    available_offsets: range,
    topic_id: UUID | None,
    group_offset: int | None,
    committed_cursor: Cursor | None,
) -> int | Stop:
    """Return the offset to read from, or the reason why reading on could lose or double a message.

    `available_offsets` and `topic_id` describe the log that Kafka has now. `group_offset` is the group's committed
    offset, and `committed_cursor` the last position that this process committed to the database.
    """
    next_offset = position.next_offset
    if position.is_other_topic(topic_id):
        return Stop(
            StopCode.TOPIC_RECREATED,
            f"the topic was recreated: offset {next_offset} refers to topic id {position.topic_id}, and Kafka now has"
            f" {topic_id}. Records of the former topic that were not read are lost",
        )
    if not position.seek_pending:
        if group_offset is not None and group_offset > next_offset:
            return Stop(
                StopCode.GROUP_AHEAD,
                f"Kafka's group is at offset {group_offset} but the database has handled only up to {next_offset}:"
                " the database was restored, or the group was moved forward or taken over",
            )
        if (
            committed_cursor is not None
            and committed_cursor.seek_generation == position.seek_generation
            and committed_cursor.offset > next_offset
        ):
            return Stop(
                StopCode.DATABASE_BEHIND,
                f"this process committed up to offset {committed_cursor.offset}"
                f" but the database now says {next_offset}",
            )
    if next_offset < available_offsets.start:
        return Stop(StopCode.RECORDS_EXPIRED, describe_expired_offsets(next_offset, available_offsets))
    if position.furthest_offset > available_offsets.stop:
        return Stop(
            StopCode.LOG_TRUNCATED,
            f"the database has handled up to offset {position.furthest_offset} but the partition ends at"
            f" {available_offsets.stop}: Kafka lost messages, or the topic was recreated",
        )
    if position.seek_pending:
        return next_offset
    if group_offset is not None:
        # Kafka deletes a group's offsets together with their topic, so this is the log that was read before.
        return max(group_offset, available_offsets.start)
    if position.furthest_offset and (position.topic_id is None or topic_id is None):
        return Stop(
            StopCode.LOG_UNKNOWN,
            "Kafka has no offset for the group and there is no topic id to compare:"
            " the group's offsets expired, or the topic was recreated",
        )
    return next_offset


def describe_expired_offsets(next_offset: int, available_offsets: range) -> str:
    return f"offsets {next_offset} to {available_offsets.start - 1} expired from Kafka before they were read"
