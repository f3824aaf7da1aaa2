"""The parked table under concurrent transactions, with corrupt rows, and at a large size."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from counterfoil.runtime import USE_INDEXES, connect, parked, transaction
from counterfoil.runtime.parked import Parked, Setback, lane_of
from tests.support.shop import rows
from tests.support.waiting import eventually

OWNER = "billing"
LANE = lane_of(OWNER, b"key")
DEAD = Setback("failed", "detail", 1, None)
ISOLATION_LEVELS = ["READ COMMITTED", "REPEATABLE READ"]
STORED_ROW_COUNT = 20_000
# A scan of the smallest index reads more pages than this.
MAX_PAGE_READS = 55


def make_row(operation, lane=LANE):
    return Parked(lane=lane, topic="orders", key=b"key", value=b"{}", headers=[], operation=operation)


async def apply_changes(engine, **changes):
    async with transaction(engine) as driver:
        await parked.settle(driver, OWNER, **changes)


async def fetch_due_rows(engine):
    async with transaction(engine) as driver:
        return await parked.due(driver, OWNER, 100)


async def fetch_states(engine):
    return await rows(engine, "SELECT operation, state FROM counterfoil.parked WHERE state <> 'dismissed' ORDER BY id")


@asynccontextmanager
async def begin_transaction(engine, isolation):
    async with connect(engine) as driver, driver.transaction():
        await driver.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}; {USE_INDEXES}; SELECT")
        yield driver


async def run_concurrently(engine, isolation, first_change, second_change):
    """Commit `first_change` while `second_change` waits for its lock. Repeat the second on SQLSTATE 40001."""

    async def run_second():
        try:
            async with begin_transaction(engine, isolation) as driver:
                await second_change(driver)
        except asyncpg.SerializationError:
            assert isolation == "REPEATABLE READ"
            await run_second()

    blocked = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    async with begin_transaction(engine, isolation) as driver:
        await first_change(driver)
        second = asyncio.create_task(run_second())
        await eventually(lambda: rows(engine, blocked), "the second transaction to wait for a lock", 20)
    await second


@pytest.mark.parametrize("isolation", ISOLATION_LEVELS)
async def test_lane_keeps_head_when_append_races_with_removal(engine, isolation):
    async def append_row(driver):
        await parked.settle(driver, OWNER, arrived=[make_row("appended")])

    async def delete_head(driver):
        head_id = await driver.fetchval("SELECT id FROM counterfoil.parked WHERE operation = 'head'")
        await parked.settle(driver, OWNER, left=[head_id])

    async def dismiss_head(driver):
        await driver.execute(
            "UPDATE counterfoil.parked SET state = 'dismissed', due_at = NULL WHERE operation = 'head'"
        )
        await parked.promote(driver, [LANE])

    for remove_head in (delete_head, dismiss_head):
        for changes in ((append_row, remove_head), (remove_head, append_row)):
            for queued, expected in (
                ([], [("appended", "retrying")]),
                ([make_row("queued")], [("queued", "retrying"), ("appended", "waiting")]),
            ):
                await rows(engine, "DELETE FROM counterfoil.parked")
                await apply_changes(engine, arrived=[make_row("head"), *queued])
                await run_concurrently(engine, isolation, *changes)
                assert await fetch_states(engine) == expected


@pytest.mark.parametrize("isolation", ISOLATION_LEVELS)
async def test_setback_is_recorded_on_failed_row_during_append(engine, isolation):
    await apply_changes(engine, arrived=[make_row("applied"), make_row("failed")])
    applied, _ = await fetch_due_rows(engine)
    await run_concurrently(
        engine,
        isolation,
        lambda driver: parked.settle(driver, OWNER, arrived=[make_row("appended")]),
        lambda driver: parked.settle(driver, OWNER, left=[applied.id], setbacks={LANE: DEAD}),
    )
    assert await fetch_states(engine) == [("failed", "dead"), ("appended", "waiting")]


async def test_failed_arrival_violates_head_constraint_if_lane_was_created_meanwhile(engine):
    await apply_changes(engine, arrived=[make_row("first")])
    with pytest.raises(asyncpg.UniqueViolationError) as raised:
        await apply_changes(engine, arrived=[make_row("second")], setbacks={LANE: DEAD})
    assert raised.value.constraint_name == parked.HEAD_CONSTRAINT
    assert await fetch_states(engine) == [("first", "retrying")]


@pytest.mark.parametrize("headers", [b"", b"\x91\x01", b"\x91\x92\xa1\xff\xc0"])
async def test_row_with_undecodable_headers_becomes_dead_letter_and_blocks_only_its_lane(engine, headers):
    other_row = make_row("other", lane_of(OWNER, b"other"))
    await apply_changes(engine, arrived=[make_row("first"), make_row("corrupt"), make_row("last"), other_row])
    await rows(engine, "UPDATE counterfoil.parked SET headers = $1 WHERE operation = 'corrupt'", headers)
    due_rows = await fetch_due_rows(engine)
    assert [row.operation for row in due_rows] == ["first", "other"]
    await apply_changes(engine, left=[row.id for row in due_rows])
    assert await fetch_due_rows(engine) == []
    assert await fetch_states(engine) == [("corrupt", "dead"), ("last", "waiting")]


async def test_extreme_values_are_stored_and_read(engine):
    await apply_changes(engine, arrived=[make_row("a\0b")], setbacks={LANE: Setback("failed", "", 2**31, float("inf"))})
    await rows(engine, "UPDATE counterfoil.parked SET parked_at = '200000-01-01', due_at = '4000-01-01 BC'")
    assert [row.operation for row in await fetch_due_rows(engine)] == ["a\\x00b"]


# The lane and the state of the nth stored row.
DISTRIBUTIONS = {
    "empty": None,
    "long queue": ("0", "CASE n WHEN 1 THEN 'retrying' ELSE 'waiting' END"),
    "many dead heads": ("n", "'dead'"),
    "many due heads": ("n", "'retrying'"),
    "many dismissed": ("0", "'dismissed'"),
}
INSERT_ROWS = """
INSERT INTO counterfoil.parked (owner, lane, state, due_at, attempts, topic, partition, kafka_offset, timestamp_ms,
                                headers, tenant, type, operation)
SELECT $1, md5(({0})::text)::uuid, {1}, CASE {1} WHEN 'retrying' THEN now() END,
       0, 'orders', 0, n, 0, '\\x90', '', '', n
FROM generate_series(1, $2::integer) n
"""
# Pages, unlike rows, also reveal an index scan that discards entries.
COUNT_PAGE_READS = """
SELECT sum(pg_stat_get_xact_blocks_fetched(oid)) FROM pg_class
WHERE oid = 'counterfoil.parked'::regclass
   OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = 'counterfoil.parked'::regclass)
"""


async def count_page_reads(driver):
    """Call each function on a few rows, roll back, and return the number of pages that each call read."""
    stored_lane = await driver.fetchval("SELECT md5('0')")
    lanes, page_counts = [stored_lane, LANE], {}

    async def measure(name, call):
        initial_count = await driver.fetchval(COUNT_PAGE_READS)
        result = await call
        page_counts[name] = await driver.fetchval(COUNT_PAGE_READS) - initial_count
        return result

    await driver.execute(f"BEGIN; {USE_INDEXES}")
    for owner in (OWNER, "other"):
        await measure(f"any_parked {owner}", parked.any_parked(driver, owner))
    await measure("held", parked.held(driver, lanes))
    await measure("append", parked.settle(driver, OWNER, arrived=[make_row("new", lane) for lane in lanes]))
    due_rows = await measure("due", parked.due(driver, OWNER, 4))
    assert await measure("runnable", parked.runnable(driver, [row.id for row in due_rows]))
    await measure("setback", parked.settle(driver, OWNER, setbacks={LANE: DEAD}))
    await measure("delete", parked.settle(driver, OWNER, left=[due_rows[0].id]))
    await measure("promote", parked.promote(driver, lanes))
    await driver.execute("ROLLBACK")
    return page_counts


@pytest.mark.parametrize("stored", [name for name in DISTRIBUTIONS if name != "empty"])
async def test_page_reads_do_not_depend_on_stored_rows_or_statistics(engine, stored):
    async with connect(engine) as driver:
        await driver.execute("ALTER TABLE counterfoil.parked SET (autovacuum_enabled = false)")
        for analyzed, expressions in DISTRIBUTIONS.items():
            await driver.execute("TRUNCATE counterfoil.parked")
            if expressions:
                await driver.execute(INSERT_ROWS.format(*expressions), OWNER, 1000)
            await driver.execute("ANALYZE counterfoil.parked")
            await driver.execute("DELETE FROM counterfoil.parked")
            # Caches the plans, which then outlive the growth of the table.
            await count_page_reads(driver)
            await driver.execute(INSERT_ROWS.format(*DISTRIBUTIONS[stored]), OWNER, STORED_ROW_COUNT)
            # The first scan marks the deleted rows' index entries as dead.
            await count_page_reads(driver)
            page_counts = await count_page_reads(driver)
            assert max(page_counts.values()) < MAX_PAGE_READS, (analyzed, page_counts)
        await driver.execute("ANALYZE counterfoil.parked")
        page_counts = await count_page_reads(driver)
        assert max(page_counts.values()) < MAX_PAGE_READS, page_counts
