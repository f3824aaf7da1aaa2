"""Reads both databases with plain SQL and the topics with a plain Kafka client."""

import asyncio
import json
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition

from tests.chaos.journal import RECEIPTS, REQUESTS
from tests.chaos.schedule import Wedged
from tests.chaos.steps import TOPIC

SETTLE_DEADLINE_S = 120
QUIET_S = 1

_UNFINISHED = """
SELECT 'unsent rows', count(*) FROM counterfoil.outbox
UNION ALL SELECT 'retries of ' || owner, count(*) FROM counterfoil.parked
WHERE state = 'retrying' OR cause = 'no_listener' GROUP BY owner
UNION ALL SELECT state || ' effects', count(*) FROM counterfoil.effects
WHERE state NOT IN ('succeeded', 'failed', 'held') GROUP BY state
"""
_POSITIONS = "SELECT topic, partition, next_offset, stopped FROM counterfoil.positions"
_PARKED = "SELECT owner, operation, state, cause FROM counterfoil.parked ORDER BY id"
_DUPLICATES = "SELECT consumer, sum(duplicates)::bigint FROM counterfoil.positions GROUP BY 1 ORDER BY 1"
_INTENTS = "SELECT operation, params FROM gateway.intents"
_STATUSES = "SELECT operation, status FROM gateway.intents"
# An effect's release is the creation of its first attempt, which has no number.
_STAGES = """
SELECT operation, CASE stage WHEN 'ATTEMPT_CREATED' THEN 'RELEASED' ELSE stage END
FROM gateway.audit LEFT JOIN gateway.intents ON intents.id = intent_id
WHERE stage IN ('RELEASED', 'SUCCEEDED', 'REFUSED', 'DENIED', 'DISPATCHING', 'KILL_SWITCH_ON', 'KILL_SWITCH_OFF')
   OR stage = 'ATTEMPT_CREATED' AND coalesce(attempt, 1) = 1
ORDER BY audit.id
"""
_SPENT = "SELECT coalesce(sum(spent), 0)::bigint FROM gateway.counters"
_RECLAIMED = "SELECT count(*) FROM counterfoil.effect_events WHERE actor = 'scanner'"
_LOST_SENDS = """
SELECT coalesce(operation, effect_id::text)
FROM counterfoil.lost_effect_events LEFT JOIN counterfoil.effects ON id = effect_id WHERE stage = 'DISPATCHING'
"""
_KEPT_RECEIPTS = "SELECT operation, data FROM gateway.receipts LEFT JOIN gateway.intents ON intents.id = intent_id"
# Credits are positive, so an account's balances rise in the order in which they were applied.
_ENTRIES = """
SELECT reference, account, amount_minor, entries.balance_minor
FROM ledger.entries JOIN ledger.accounts ON accounts.id = account_id ORDER BY account_id, entries.balance_minor
"""


@dataclass
class Evidence:
    topics: dict
    """For each topic and (Kafka key, partition), the (operation, data) of its records. A receipt names its request."""
    intents: list
    statuses: dict
    stages: list
    """The (operation, stage) of each release, send, outcome and kill switch in the audit, in order."""
    spent: int
    sends: dict
    """For each payout that was released."""
    reclaimed: int
    paid: list
    """The (action, data) of each effect at a bank."""
    kept_receipts: list
    entries: list
    balances: dict
    committed_steps: set
    handled_steps: list
    step_outcomes: dict
    parked: list
    duplicates: dict
    lost_sends: list
    """The payouts with a send that the product found in its log in Kafka and not in the database."""

    def count_moved_keys(self):
        """Return the number of keys that have records in more than one partition of a topic."""
        partition_counts = Counter((topic, key) for topic, records in self.topics.items() for key, _ in records)
        return sum(count > 1 for count in partition_counts.values())


@asynccontextmanager
async def _reading(site, topics):
    options = {"bootstrap_servers": site.kafka.bootstrap, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
    async with AIOKafkaConsumer(*topics, **options) as reader:
        await reader.topics()
        yield reader, [TopicPartition(topic, each) for topic in topics for each in reader.partitions_for_topic(topic)]


async def settle(site):
    """Wait until nothing is unsent, unread, due for a retry or with a bank, and nothing has moved for a moment."""
    give_up_at = asyncio.get_running_loop().time() + SETTLE_DEADLINE_S
    async with _reading(site, (REQUESTS, RECEIPTS, TOPIC)) as (reader, partitions):
        quiet_at = None
        while True:
            ends = await reader.end_offsets(partitions)
            unfinished = await _unfinished(site, ends)
            if not unfinished and ends == quiet_at:
                return
            if asyncio.get_running_loop().time() > give_up_at:
                raise Wedged(f"after {SETTLE_DEADLINE_S} s without faults: {'; '.join(unfinished) or 'still moving'}")
            quiet_at = None if unfinished else ends
            await asyncio.sleep(QUIET_S / 4 if unfinished else QUIET_S)


async def _unfinished(site, ends):
    found, unread = [], dict(ends)
    for database in site.urls:
        found += [f"{count} {what} in {database}" for what, count in await site.rows(database, _UNFINISHED) if count]
        for topic, partition, offset, stopped in await site.rows(database, _POSITIONS):
            if stopped:
                raise Wedged(f"{topic}[{partition}] is stopped: {stopped}")
            unread[topic, partition] -= offset
    return found + [f"{count} unread in {topic}[{number}]" for (topic, number), count in unread.items() if count]


async def gather(site, step_topics):
    async def from_both(statement):
        return [*await site.rows("main", statement), *await site.rows("ledger", statement)]

    outcomes = "SELECT operation, outcome FROM counterfoil.inbox WHERE consumer = 'steps'"
    return Evidence(
        topics=await _read_topics(site, (REQUESTS, RECEIPTS, *step_topics)),
        intents=[(key, json.loads(data)) for key, data in await site.rows("main", _INTENTS)],
        statuses=dict(await site.rows("main", _STATUSES)),
        stages=await site.rows("main", _STAGES),
        spent=(await site.rows("main", _SPENT))[0][0],
        sends=dict(await site.rows("main", "SELECT operation, sends FROM counterfoil.effects")),
        reclaimed=(await site.rows("main", _RECLAIMED))[0][0],
        paid=[
            (action, json.loads(each.body)) for action, bank in site.banks.by_action.items() for each in bank.effects
        ],
        kept_receipts=[(key, json.loads(data)) for key, data in await site.rows("main", _KEPT_RECEIPTS)],
        entries=await site.rows("ledger", _ENTRIES),
        balances=dict(await site.rows("ledger", "SELECT account, balance_minor FROM ledger.accounts")),
        committed_steps={key for (key,) in await site.rows("main", "TABLE committed")},
        handled_steps=await site.rows("main", "SELECT operation, lane, value, attempt FROM handled ORDER BY id"),
        step_outcomes=dict(await site.rows("main", outcomes)),
        parked=await from_both(_PARKED),
        lost_sends=[key for (key,) in await site.rows("main", _LOST_SENDS)],
        duplicates=dict(await from_both(_DUPLICATES)),
    )


async def _read_topics(site, topics):
    found = {topic: defaultdict(list) for topic in topics}
    async with _reading(site, topics) as (reader, partitions):
        ends = await reader.end_offsets(partitions)
        unread = {partition for partition, end in ends.items() if end}
        while unread:
            for partition, records in (await reader.getmany(timeout_ms=200)).items():
                naming = "ce_inreplyto" if partition.topic == RECEIPTS else "ce_operation"
                for record in records:
                    operation = dict(record.headers)[naming].decode()
                    found[partition.topic][record.key, record.partition].append((operation, json.loads(record.value)))
                if records[-1].offset + 1 >= ends[partition]:
                    unread.discard(partition)
    return found
