"""Takes records from a Kafka client into a batch, losing none to the client's own parsing."""

import asyncio
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.consumer.fetcher import READ_COMMITTED, PartitionRecords
from aiokafka.errors import LeaderNotAvailableError, for_code
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords, _MemoryRecordsPy

from counterfoil.runtime.kafka import READING, REQUEST_DEADLINE_S, with_leader

# A fetch is bounded in bytes, but those may be compressed.
MAX_RECORDS = 12_000


class Fetched(NamedTuple):
    records: list[ConsumerRecord]
    end: int


async def fetch(
    client: AIOKafkaConsumer, offsets: Mapping[TopicPartition, int], wait_s: float
) -> dict[TopicPartition, Fetched]:
    """What follows `offsets`, where the client now stands, in each partition that moved.

    After any error the client has moved past records that it did not return: discard it.
    """
    try:
        fetched = await client.getmany(timeout_ms=wait_s * 1000, max_records=MAX_RECORDS)
    except UnicodeDecodeError:
        fetched = {}
        for partition, offset in offsets.items():
            client.seek(partition, offset)
        for partition in with_leader(client, offsets):
            fetched[partition], end = await fetch_from_leader(client, partition, offsets[partition])
            client.seek(partition, end)
    ends = {partition: await client.position(partition) for partition in offsets}
    return {each: Fetched(fetched.get(each, []), end) for each, end in ends.items() if end != offsets[each]}


async def fetch_from_leader(client: AIOKafkaConsumer, partition: TopicPartition, offset: int) -> Fetched:
    """Fetch once from `offset` without waiting. The partition need not be assigned, and its position does not move.

    Kafka stores a header name that is not UTF-8, and aiokafka can never read past one. Such a response goes through
    aiokafka's pure-Python parser, made to escape those bytes.
    """
    if not with_leader(client, [partition]):
        raise LeaderNotAvailableError(partition)
    limit = READING["max_partition_fetch_bytes"]
    request = FetchRequest(0, 0, limit, READ_COMMITTED, [(partition.topic, [(partition.partition, offset, limit)])])
    async with asyncio.timeout(REQUEST_DEADLINE_S):
        response = await client._client.send(client._client.cluster.leader_for_partition(partition), request)
    # Checked first, because to_object() fails on the null arrays of an error response.
    ((_, ((_, error_code, *_),)),) = response.topics
    if error_code:
        raise for_code(error_code)()
    answer = response.to_object()["topics"][0]["partitions"][0]
    aborted = [(each["producer_id"], each["first_offset"]) for each in answer["aborted_transactions"] or ()]

    def parse_records(batches: Any) -> Fetched:
        records = PartitionRecords(partition, batches, list(aborted), offset, None, None, True, READ_COMMITTED)
        return Fetched(list(islice(records, MAX_RECORDS)), records.next_fetch_offset)

    try:
        return parse_records(MemoryRecords(answer["message_set"]))
    except UnicodeDecodeError:
        return parse_records(_LenientRecords(answer["message_set"]))


class _LenientBytes(bytearray):
    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _LenientBytes(part) if isinstance(index, slice) else part

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return super().decode(encoding, "backslashreplace")


class _LenientBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        self._buffer: bytearray = _LenientBytes(self._buffer)


class _LenientRecords(_MemoryRecordsPy):  # type: ignore[misc]
    def next_batch(self) -> _LenientBatch:
        batch = _LenientBatch(self._next_slice)
        self._cache_next()
        return batch
