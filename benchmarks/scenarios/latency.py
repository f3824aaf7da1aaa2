"""From commit to a consumer's hands, at a steady thousand messages a second."""

import asyncio
import gc
import time
from functools import partial
from statistics import quantiles

import asyncpg
from aiokafka import AIOKafkaConsumer

from benchmarks import topics, tuning
from benchmarks.checks import CheckFailed
from benchmarks.contenders.debezium import Debezium
from benchmarks.contenders.relays import CounterfoilRelay, Outbox
from benchmarks.lab import PATIENCE_S, Lab, Site
from benchmarks.race import Entry, Figures, Scores, race
from benchmarks.scenarios import relay
from benchmarks.workload import Notes, Workload, number_of

RATE = 1000
_WRITERS = 8
_UNTIMED = 1500


async def run(lab: Lab) -> Scores:
    ours, theirs = CounterfoilRelay(), Debezium(tuning.best("debezium_latency"))
    return await race(
        lab,
        {
            "counterfoil": Entry(partial(steady, lab, ours, 6000), partial(steady, lab, ours, 1000)),
            "debezium": Entry(partial(steady, lab, theirs, 6000), partial(warm_up, lab, theirs)),
        },
    )


async def warm_up(lab: Lab, outbox: Outbox) -> Figures:
    # At this rate the JIT compiler would take minutes to finish, so a backlog comes first.
    await relay.drain(lab, outbox, Notes(lab.sized(relay.JVM_WARM_UP / 2)))
    return await steady(lab, outbox, 4000)


async def steady(lab: Lab, outbox: Outbox, full_count: int) -> Figures:
    notes = Notes(1 + trickle_size(lab, full_count))
    async with lab.site() as site:
        await relay.prepare(site, outbox, notes)
        await site.settle()
        async with topics.counter(site, notes.topic) as published, outbox.running(site):
            await outbox.load(site, Notes(1))
            await published.reach(1)
            figures = await trickle(site, outbox, notes, range(1, notes.count))
        # Concurrent writers commit in no fixed order.
        await relay.check_published(site, outbox, notes, ordered=False)
        return figures


def trickle_size(lab: Lab, timed_at_full_size: int) -> int:
    return _UNTIMED + max(lab.sized(timed_at_full_size), RATE // 2)


async def trickle(site: Site, outbox: Outbox, workload: Workload, numbers: range) -> Figures:
    """One message a transaction, on a schedule that does not wait for the relay. The first are not timed."""
    committed: dict[int, float] = {}
    due, insert = iter(numbers), outbox.insert

    async def write(connection: asyncpg.Connection[asyncpg.Record], start: float) -> None:
        for number in due:
            await asyncio.sleep(max(start + (number - numbers[0]) / RATE - time.perf_counter(), 0))
            await connection.execute(insert, *outbox.row(workload.topic, workload.event(number)))
            committed[number] = time.perf_counter()

    connections = [await asyncpg.connect(site.url) for _ in range(_WRITERS)]
    # A collection here would be counted as the contender's delay.
    gc.disable()
    try:
        async with topics.reader(site, workload.topic) as consumer, asyncio.timeout(PATIENCE_S):
            for partition, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
                consumer.seek(partition, end)
            writing = asyncio.gather(*(write(connection, time.perf_counter()) for connection in connections))
            arrived, _ = await asyncio.gather(arrivals(consumer, len(numbers)), writing)
    finally:
        gc.enable()
        await asyncio.gather(*(connection.close() for connection in connections))
    timed = numbers[_UNTIMED:]
    if not arrived.keys() >= set(timed):
        raise CheckFailed("a message that was committed did not arrive")
    cuts = quantiles([(arrived[number] - committed[number]) * 1000 for number in timed], n=100, method="inclusive")
    offered = len(timed) / (committed[timed[-1]] - committed[timed[0]])
    return {"p99_ms": cuts[98], "p50_ms": cuts[49], "offered_per_second": offered}


async def arrivals(consumer: AIOKafkaConsumer, count: int) -> dict[int, float]:
    """When each message was first seen, by its number."""
    arrived: dict[int, float] = {}
    while len(arrived) < count:
        fetched = await consumer.getmany(timeout_ms=1000)
        now = time.perf_counter()
        for records in fetched.values():
            for record in records:
                arrived.setdefault(number_of(dict(record.headers)["ce_operation"]), now)
    return arrived
