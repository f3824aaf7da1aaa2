"""Finds workers that have work waiting and make no progress, by watching that work for a limited time.

Only work that was waiting at the start is watched, so new arrivals cannot hide progress. Workers send no heartbeat for
this: one that is down, hung, crash-looping or failing looks the same, and none can report itself healthy.
"""

import asyncio
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.admin.backlog import Status
from counterfoil.consumers.admin.points import label
from counterfoil.runtime import Settings, TopicError, open_reader, transaction
from counterfoil.runtime.kafka_groups import fetch_group_assignments
from counterfoil.runtime.parked import RELAY

POLL_INTERVAL_S = 0.25
_ASSIGNMENT_TIMEOUT_S = 5

_START = "SELECT now(), coalesce(max(id), 0) FROM counterfoil.outbox"
# Each row is a kind of work, its owner, and how much of it was waiting at the time $1 and still is.
_WAITING = """
SELECT 'outbox', '', count(*) FROM (
    SELECT FROM counterfoil.outbox WHERE NOT delayed AND id <= $2
    UNION ALL SELECT FROM counterfoil.outbox WHERE delayed AND enqueued_at <= $1
) due HAVING count(*) > 0
UNION ALL
SELECT 'retries', owner, count(*) FROM counterfoil.parked
WHERE state = 'retrying' AND due_at <= $1
  AND owner NOT IN (SELECT name FROM counterfoil.consumers WHERE paused_at IS NOT NULL)
GROUP BY owner
UNION ALL
SELECT 'effects', coalesce(provider, type), count(*) FROM (
    SELECT type FROM counterfoil.effects WHERE state IN ('scheduled', 'unknown', 'pending') AND due_at <= $1
    UNION ALL SELECT type FROM counterfoil.effects WHERE state IN ('dispatching', 'reconciling') AND due_at <= $1
) due LEFT JOIN counterfoil.provider_types USING (type) GROUP BY 2
"""
_PROVIDERS_IN_CALL = """
SELECT DISTINCT coalesce(provider, type) FROM counterfoil.effects LEFT JOIN counterfoil.provider_types USING (type)
WHERE state IN ('dispatching', 'reconciling') AND due_at > now()
"""
# xmax is the transaction that locked the row last, and pg_locks lists it while it is in progress.
_POSITIONS = """
SELECT consumer, topic, partition, next_offset, stopped IS NOT NULL, paused_at IS NOT NULL, listener_timeout_s,
       CASE WHEN positions.xmax = ANY (ARRAY(SELECT transactionid FROM pg_locks WHERE locktype = 'transactionid'))
            THEN positions.xmax::text END
FROM counterfoil.positions JOIN counterfoil.consumers ON name = consumer WHERE NOT retired
"""


@dataclass(frozen=True, slots=True)
class Stall:
    worker: str
    detail: str


class _Queue(NamedTuple):
    kind: str
    owner: str


class _ConsumerPartition(NamedTuple):
    consumer: str
    partition: TopicPartition


async def find_stalls(engine: AsyncEngine, settings: Settings, report: Status, timeout_s: float) -> list[Stall]:
    """Watch the waiting work until each worker has made progress, and return those that made none in `timeout_s`.

    `report` gives the consumers' lag. A listener's transaction that is in progress at the timeout is awaited for up to
    that listener's own timeout. The result is empty if a partition stops meanwhile, which the next `Status` shows.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + timeout_s
    watch = _Watch(engine, settings, report)
    await watch.start()
    while watch.is_waiting and clock() < deadline:
        await asyncio.sleep(POLL_INTERVAL_S)
        await watch.poll()
    awaited_transactions = watch.list_open_transactions()
    while watch.is_waiting and any(
        clock() < deadline + listener_timeout_s and transaction_id in awaited_transactions
        for transaction_id, listener_timeout_s in watch.list_open_transactions().items()
    ):
        await asyncio.sleep(POLL_INTERVAL_S)
        await watch.poll()
    return await watch.list_stalls()


class _Watch:
    """Holds the work for which no progress has been seen yet."""

    def __init__(self, engine: AsyncEngine, settings: Settings, report: Status) -> None:
        self._engine = engine
        self._settings = settings
        self._start: tuple[datetime, int]
        self._queues: dict[_Queue, int] = {}
        self._initial = {_ConsumerPartition(entry.consumer, entry.key): entry for entry in report.partitions}
        self._lagging = {
            key for key, entry in self._initial.items() if entry.lag and entry.consumer not in report.paused
        }
        self._advanced: set[_ConsumerPartition] = set()
        self._open_transactions: dict[str, tuple[str, float]] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._queues or self._lagging)

    async def start(self) -> None:
        async with transaction(self._engine) as connection:
            ((started_at, last_outbox_id),) = await connection.fetch(_START)
            self._start = started_at, last_outbox_id
            rows = await connection.fetch(_WAITING, *self._start)
        self._queues = {_Queue(kind, owner): count for kind, owner, count in rows}

    async def poll(self) -> None:
        async with transaction(self._engine, one_snapshot=True) as connection:
            waiting = await connection.fetch(_WAITING, *self._start) if self._queues else []
            rows = await connection.fetch(_POSITIONS)
        counts = {_Queue(kind, owner): count for kind, owner, count in waiting}
        self._queues = {queue: counts[queue] for queue, count in self._queues.items() if counts.get(queue, 0) >= count}
        self._open_transactions = {}
        for consumer, topic, number, next_offset, is_stopped, is_paused, listener_timeout_s, transaction_id in rows:
            key = _ConsumerPartition(consumer, TopicPartition(topic, number))
            initial = self._initial.get(key)
            if is_stopped and not (initial and initial.stopped):
                self._queues, self._lagging = {}, set()
            if is_paused or (initial is not None and next_offset != initial.position):
                self._advanced.add(key)
            if transaction_id is not None:
                self._open_transactions[transaction_id] = consumer, listener_timeout_s
        self._lagging -= self._advanced
        await self._excuse_busy_members()

    async def _excuse_busy_members(self) -> None:
        """A process works through its partitions in turn, so progress in one of them counts for all."""
        for consumer in {key.consumer for key in self._lagging} & {key.consumer for key in self._advanced}:
            advanced = {key.partition for key in self._advanced if key.consumer == consumer}
            try:
                async with asyncio.timeout(_ASSIGNMENT_TIMEOUT_S), open_reader(self._settings) as reader:
                    assignments = await fetch_group_assignments(reader, self._settings.group_prefix + consumer)
            except KafkaError, TopicError, TimeoutError:
                assignments = [{key.partition for key in self._initial if key.consumer == consumer}]
            for assignment in assignments:
                if assignment & advanced:
                    self._lagging -= {_ConsumerPartition(consumer, partition) for partition in assignment}

    def list_open_transactions(self) -> dict[str, float]:
        """Return the listener timeout of each transaction in progress of a consumer that has work waiting."""
        consumers = {key.consumer for key in self._lagging}
        consumers |= {queue.owner for queue in self._queues if queue.kind == "retries"}
        return {
            transaction_id: listener_timeout_s
            for transaction_id, (consumer, listener_timeout_s) in self._open_transactions.items()
            if consumer in consumers
        }

    async def list_stalls(self) -> list[Stall]:
        stalls = []
        async with transaction(self._engine) as connection:
            # All of a provider's call slots can be taken by calls that outlast the watch.
            providers_in_call = {row[0] for row in await connection.fetch(_PROVIDERS_IN_CALL)}
        for (kind, owner), count in sorted(self._queues.items()):
            if kind == "outbox":
                stalls.append(Stall(RELAY, f"{count:,} messages are unsent"))
            elif kind == "retries":
                stalls.append(Stall(f"{owner} retries", f"{count:,} parked messages are due"))
            elif owner not in providers_in_call:
                stalls.append(Stall(f"{owner} effects", f"{count:,} effects are due"))
        for consumer in sorted({key.consumer for key in self._lagging}):
            keys = sorted(key for key in self._lagging if key.consumer == consumer)
            lag = sum(self._initial[key].lag or 0 for key in keys)
            labels = ", ".join(label(key.partition) for key in keys)
            stalls.append(Stall(consumer, f"{lag:,} records are unread in {labels}"))
        return stalls
