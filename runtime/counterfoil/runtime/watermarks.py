"""Reads high watermarks, which aiokafka reports only to a consumer that also reads aborted records."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from aiokafka import AIOKafkaClient, TopicPartition
from aiokafka.consumer.fetcher import READ_UNCOMMITTED
from aiokafka.errors import KafkaError
from aiokafka.protocol.offset import OffsetRequest, OffsetResetStrategy

WATERMARK_TIMEOUT_S = 2


async def fetch_high_watermarks(
    client: AIOKafkaClient, partitions: Iterable[TopicPartition]
) -> dict[TopicPartition, int]:
    """Return the offset after each partition's last record, counting those of open transactions.

    A partition is omitted if it has no leader, or if its leader does not answer within `WATERMARK_TIMEOUT_S`.
    """
    requests: dict[int, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    for partition in partitions:
        if (leader := client.cluster.leader_for_partition(partition)) not in (None, -1):
            requests[leader][partition.topic].append((partition.partition, OffsetResetStrategy.LATEST))
    watermarks = {}

    async def query_leader(leader: int) -> None:
        try:
            async with asyncio.timeout(WATERMARK_TIMEOUT_S):
                request = OffsetRequest(-1, READ_UNCOMMITTED, list(requests[leader].items()))
                response = await client.send(leader, request)
        except KafkaError, TimeoutError:
            return
        for topic, results in response.topics:
            for index, error_code, _, offset, *_ in results:
                if not error_code:
                    watermarks[TopicPartition(topic, index)] = offset

    await asyncio.gather(*map(query_leader, requests))
    return watermarks
