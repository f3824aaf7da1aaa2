"""Reads and writes a consumer group's state without joining it. The Read ACL on the group covers all of it."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from aiokafka import AIOKafkaConsumer, OffsetAndMetadata, TopicPartition
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment
from aiokafka.errors import (
    GroupAuthorizationFailedError,
    GroupCoordinatorNotAvailableError,
    GroupLoadInProgressError,
    IllegalGenerationError,
    NotCoordinatorForGroupError,
    RebalanceInProgressError,
    UnknownMemberIdError,
    for_code,
)
from aiokafka.protocol.admin import DescribeGroupsRequest
from aiokafka.protocol.api import Request
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest

from counterfoil.runtime.kafka import REQUEST_DEADLINE_S, TopicError

_COORDINATOR_RETRY_INTERVAL_S = 0.05


async def fetch_group_offsets(client: AIOKafkaConsumer, group: str) -> dict[TopicPartition, OffsetAndMetadata]:
    """Return the group's committed offsets on all topics."""
    response = await _send_to_coordinator(
        client,
        group,
        OffsetFetchRequest(group, None),
        lambda response: [response.error_code, *_list_partition_error_codes(response)],
    )
    return {
        TopicPartition(topic, partition): OffsetAndMetadata(offset, metadata or "")
        for topic, partitions in response.topics
        for partition, offset, metadata, _ in partitions
        if offset >= 0
    }


async def commit_group_offsets(
    client: AIOKafkaConsumer, group: str, offsets: Mapping[TopicPartition, OffsetAndMetadata]
) -> bool:
    """Commit offsets as a non-member. Returns False, with nothing committed, if the group has members."""
    by_topic: dict[str, list[tuple[int, int, str]]] = {}
    for (topic, partition), (offset, metadata) in offsets.items():
        by_topic.setdefault(topic, []).append((partition, offset, metadata))
    request = OffsetCommitRequest(
        group,
        OffsetCommitRequest.DEFAULT_GENERATION_ID,
        "",
        OffsetCommitRequest.DEFAULT_RETENTION_TIME,
        list(by_topic.items()),
    )
    try:
        await _send_to_coordinator(client, group, request, _list_partition_error_codes)
    except UnknownMemberIdError, IllegalGenerationError, RebalanceInProgressError:
        return False
    return True


async def fetch_group_assignments(client: AIOKafkaConsumer, group: str) -> list[set[TopicPartition]]:
    """Return the partitions of each member of the group. The sets are empty during a rebalance."""
    response = await _send_to_coordinator(
        client, group, DescribeGroupsRequest([group]), lambda response: [response.groups[0][0]]
    )
    encoded_assignments = [member["member_assignment"] for member in response.to_object()["groups"][0]["members"]]
    return [
        set(ConsumerProtocolMemberAssignment.decode(encoded).partitions()) if encoded else set()
        for encoded in encoded_assignments
    ]


def _list_partition_error_codes(response: Any) -> list[int]:
    return [partition[-1] for _, partitions in response.topics for partition in partitions]


async def _send_to_coordinator(
    client: AIOKafkaConsumer, group: str, request: Request, list_error_codes: Callable[[Any], Iterable[int]]
) -> Any:
    connections = client._client
    async with asyncio.timeout(REQUEST_DEADLINE_S):
        while True:
            try:
                coordinator = await connections.send(connections.get_random_node(), FindCoordinatorRequest(group, 0))
                _raise_first_error([coordinator.error_code])
                response = await connections.send(coordinator.coordinator_id, request)
                _raise_first_error(list_error_codes(response))
            except GroupCoordinatorNotAvailableError, GroupLoadInProgressError, NotCoordinatorForGroupError:
                await asyncio.sleep(_COORDINATOR_RETRY_INTERVAL_S)
            except GroupAuthorizationFailedError:
                raise TopicError(f"not authorized for group {group}: `counterfoil topics` lists the ACLs") from None
            else:
                return response


def _raise_first_error(error_codes: Iterable[int]) -> None:
    for error_code in filter(None, error_codes):
        raise for_code(error_code)()
