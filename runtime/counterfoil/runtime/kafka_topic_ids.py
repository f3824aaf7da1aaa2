"""Reads Kafka's topic ids. They need Metadata version 10 (Kafka 2.8), which aiokafka does not implement."""

import asyncio
from collections.abc import Collection
from io import BytesIO
from uuid import UUID

from aiokafka import AIOKafkaConsumer
from aiokafka.errors import for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

from counterfoil.runtime.kafka import REQUEST_DEADLINE_S

_NO_ID = UUID(int=0)
_STRING = CompactString("utf-8")


class _Uuid:
    @staticmethod
    def encode(value: UUID) -> bytes:
        return value.bytes

    @staticmethod
    def decode(data: BytesIO) -> UUID:
        return UUID(bytes=data.read(16))

    repr = staticmethod(str)


class _MetadataResponseV10(Response):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        (
            "brokers",
            CompactArray(("node_id", Int32), ("host", _STRING), ("port", Int32), ("rack", _STRING), tagged_fields=()),
        ),
        ("cluster_id", _STRING),
        ("controller_id", Int32),
        (
            "topics",
            CompactArray(
                ("error_code", Int16),
                ("name", _STRING),
                ("topic_id", _Uuid),
                ("is_internal", Boolean),
                (
                    "partitions",
                    CompactArray(
                        ("error_code", Int16),
                        ("partition_index", Int32),
                        ("leader_id", Int32),
                        ("leader_epoch", Int32),
                        ("replica_nodes", CompactArray(Int32)),
                        ("isr_nodes", CompactArray(Int32)),
                        ("offline_replicas", CompactArray(Int32)),
                        tagged_fields=(),
                    ),
                ),
                ("topic_authorized_operations", Int32),
                tagged_fields=(),
            ),
        ),
        ("cluster_authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY = 3
    API_VERSION = 10
    RESPONSE_TYPE = _MetadataResponseV10
    SCHEMA = Schema(
        ("topics", CompactArray(("topic_id", _Uuid), ("name", _STRING), tagged_fields=())),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class _TopicIdsRequest(Request[_MetadataRequestV10]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: Collection[str]) -> None:
        self._topics = topics

    def build(self, request_struct_class: type[_MetadataRequestV10]) -> _MetadataRequestV10:
        return request_struct_class([(_NO_ID, topic) for topic in self._topics], False, False, False)


async def fetch_topic_ids(client: AIOKafkaConsumer, topics: Collection[str]) -> dict[str, UUID]:
    """Return the id of each topic. The result is empty for a broker that has no topic ids.

    Raises the broker's `KafkaError` for a topic that does not exist.
    """
    if not topics:
        return {}
    try:
        async with asyncio.timeout(REQUEST_DEADLINE_S):
            response = await client._client.send(client._client.get_random_node(), _TopicIdsRequest(topics))
    except NotImplementedError:
        # aiokafka's error for a request version that the broker does not support.
        return {}
    topic_ids = {}
    for error_code, name, topic_id, *_ in response.topics:
        if error_code:
            raise for_code(error_code)(name)
        if topic_id != _NO_ID:
            topic_ids[name] = topic_id
    return topic_ids
