"""Parks what Kafka did not take, holds back later messages of the same keys, and retries them in order."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.contracts.envelope import MAX_ATTRIBUTE_CHARS, attributes_of, headers_of, trace_of
from counterfoil.outbox.packing import Record
from counterfoil.outbox.sender import BEHIND, MISSING_TOPIC, Rejection, Sender
from counterfoil.runtime import Driver, fault_point, parked, transaction
from counterfoil.runtime.backoff import backoff_s
from counterfoil.runtime.lease import Lease
from counterfoil.runtime.logs import Subject
from counterfoil.runtime.parked import RELAY, Parked, Setback

log = logging.getLogger("counterfoil.relay")

ATTEMPTS = 100
FIRST_RETRY_S = 0.5
LONGEST_RETRY_S = 10
RETRY_ROWS = 2000
LOOK_FOR_RETRIES_EVERY_S = 0.25


class Parking:
    def __init__(self, engine: AsyncEngine, lease: Lease, sender: Sender) -> None:
        self._engine = engine
        self._lease = lease
        self._sender = sender
        # Only the lease holder parks, so a "no" stays true until we park something ourselves.
        self._any_parked = True
        self._look_at = 0.0

    async def send_or_park(
        self, records: Sequence[Record], delete: Callable[[Driver, Sequence[int]], Awaitable[None]]
    ) -> Collection[int]:
        """Returns the ids of the rows that moved from the outbox to the parked table. Kafka has the rest."""
        rejected: dict[int, Rejection] = {}
        blocked_keys: set[str] = set()
        if self._any_parked:
            ordering_keys = {record[0]: _compute_ordering_keys(record) for record in records}
            async with self._lease.transaction() as driver:
                blocked_keys = await parked.held(driver, set().union(*ordering_keys.values()))
            rejected = {id: BEHIND for id, keys in ordering_keys.items() if not blocked_keys.isdisjoint(keys)}
        rejected |= await self._sender.send([r for r in records if r[0] not in rejected] if rejected else records)
        if rejected:
            fault_point("relay.before_park")
            self._any_parked = True
            rows = _build_parked_rows(records, rejected, blocked_keys)
            async with self._lease.transaction() as driver:
                await delete(driver, list(rejected))
                await parked.settle(driver, RELAY, arrived=rows, setbacks=_setbacks(rows, rejected))
        return rejected

    async def retry_due(self) -> bool:
        now = asyncio.get_running_loop().time()
        if not self._any_parked or now < self._look_at:
            return False
        async with transaction(self._engine) as driver:
            self._any_parked = await parked.any_parked(driver, RELAY)
            rows = await parked.due(driver, RELAY, RETRY_ROWS)
        rejected: dict[int, Rejection] = {}
        if rows:
            rejected = await self._sender.send(
                [(r.id, r.topic, r.key, r.value, attributes_of(r.headers)) for r in rows]
            )
            sent = [row.id for row in rows if row.id not in rejected]
            async with self._lease.transaction() as driver:
                await parked.settle(driver, RELAY, left=sent, setbacks=_setbacks(rows, rejected))
        if rejected or not rows:
            # However many messages keep failing, they get only a fifth of the relay's time.
            ended = asyncio.get_running_loop().time()
            self._look_at = ended + max(LOOK_FOR_RETRIES_EVERY_S, 4 * (ended - now))
        return len(rejected) < len(rows)


def _compute_ordering_keys(record: Record) -> tuple[str, str]:
    """Return the ordering key of the record's topic and key, and that of its key in all topics.

    The first is for a missing topic, which must not hold back other topics, and for rows of format version 1.
    """
    id, topic, key, _, attributes, *_ = record
    if key is None:
        ordering_key = parked.lane_of(f"{RELAY}\n{topic}\nkeyless {id}", attributes)
        return ordering_key, ordering_key
    return parked.lane_of(f"{RELAY}\n{topic}", key), parked.lane_of(RELAY, key)


def _build_parked_rows(
    records: Sequence[Record], rejected: dict[int, Rejection], blocked_keys: set[str]
) -> list[Parked]:
    """Queue each rejected record behind its key's parked rows. Adds the ordering keys used to `blocked_keys`."""
    rows = []
    for record in records:
        id, topic, key, data, attributes, *_ = record
        if id not in rejected:
            continue
        topic_key, shared_key = _compute_ordering_keys(record)
        is_topic_blocked = topic_key in blocked_keys or (
            rejected[id].cause == MISSING_TOPIC and shared_key not in blocked_keys
        )
        ordering_key = topic_key if is_topic_blocked else shared_key
        blocked_keys.add(ordering_key)
        headers = headers_of(attributes)
        # A row that was not written by `enqueue` can hold any bytes.
        names = {name: value.decode(errors="replace")[:MAX_ATTRIBUTE_CHARS] for name, value in headers}
        rows.append(
            Parked(
                id=id,
                lane=ordering_key,
                topic=topic,
                key=key,
                value=data,
                headers=headers,
                tenant=names["ce_tenant"],
                type=names["ce_type"],
                operation=names["ce_operation"],
            )
        )
    return rows


def _setbacks(rows: Sequence[Parked], rejected: dict[int, Rejection]) -> dict[str, Setback]:
    """For each lane, what befell its first rejected row."""
    firsts = {row.lane: row for row in reversed(rows) if row.id in rejected}
    setbacks = {}
    for lane, row in firsts.items():
        rejection = rejected[row.id]
        if rejection is BEHIND:
            continue
        # An absent topic or broker is not the message's fault, and uses up none of its attempts.
        attempts = row.attempts + rejection.own_fault
        retry_in_s = backoff_s(attempts or 3, FIRST_RETRY_S, LONGEST_RETRY_S) if attempts < ATTEMPTS else None
        setbacks[lane] = Setback(rejection.cause, rejection.detail, attempts, retry_in_s)
    # One record for each reason, which names one of its messages.
    for detail, row in {each.detail: firsts[lane] for lane, each in setbacks.items() if not firsts[lane].cause}.items():
        trace = trace_of(attributes_of(row.headers))
        subject = Subject(None, row.tenant, row.type, row.operation, trace.get)
        log.warning("parked messages because %s", detail, extra=subject.fields())
    return setbacks
