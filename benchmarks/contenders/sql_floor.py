"""The ledger's transactions alone: no Kafka, no library, and every argument worked out before the clock starts."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import asyncpg

from benchmarks.checks import check_count
from benchmarks.contenders import our_sql
from benchmarks.contenders.our_sql import APPENDERS, CONSUMER, STATEMENTS
from benchmarks.contenders.receivers import LedgerBooks
from benchmarks.lab import Lab, Site
from benchmarks.race import Figures
from benchmarks.workload import CURRENCY, RECEIPTS, REQUESTS, TENANT, Credits, operation_of, partition_of
from counterfoil.consumers.pipeline.sources import MAX_WINDOW
from counterfoil.consumers.store import inbox
from counterfoil.contracts import fingerprint, operation_id
from counterfoil.contracts.envelope import seal
from counterfoil.credits import CreditApplied
from counterfoil.ledger import ledger
from counterfoil.outbox.scanner import Scanner
from counterfoil.runtime import Driver

Transaction = dict[str, Sequence[Any]]
"""Each statement's arguments or rows, in the order of execution."""


async def apply(lab: Lab, credits: Credits) -> Figures:
    books = LedgerBooks()
    async with lab.site() as site:
        driver = site.driver
        await books.open(site, credits)
        await our_sql.create_positions(site)
        account_ids = {row[0]: row[1] for row in await driver.fetch("SELECT account, id FROM ledger.accounts")}
        shares = [list(_transactions(site, credits, account_ids, share)) for share in range(ledger.concurrency)]
        connections = [await asyncpg.connect(site.url) for _ in shares]
        await site.settle()
        started = time.perf_counter()
        await asyncio.gather(*map(_execute, connections, shares, strict=True))
        elapsed_s = time.perf_counter() - started
        await asyncio.gather(*(connection.close() for connection in connections))
        await books.check(site, credits)
        for table in ("counterfoil.inbox", "counterfoil.outbox"):
            check_count(f"rows in {table}", await driver.fetchval(f"SELECT count(*) FROM {table}"), credits.count)
        relay_s = await _seconds_to_empty_outbox(site.driver)
        check_count("rows left", await driver.fetchval("SELECT count(*) FROM counterfoil.outbox"), 0)
        return {
            "per_second": credits.count / elapsed_s,
            "with_relay_sql_per_second": credits.count / (elapsed_s + relay_s),
            "messages": credits.count,
        }


async def _execute(driver: Driver, transactions: Sequence[Transaction]) -> None:
    for transaction in transactions:
        await driver.execute(f"BEGIN; {STATEMENTS['begin']}")
        for name, arguments in transaction.items():
            if name in APPENDERS:
                await APPENDERS[name].append(driver, arguments)
            else:
                await driver.fetch(STATEMENTS[name], *arguments)
        await driver.execute("COMMIT")


async def _seconds_to_empty_outbox(driver: Driver) -> float:
    scanner, started = Scanner(driver, deletes_done=lambda: asyncio.sleep(0)), time.perf_counter()
    async for page in scanner.window():
        await scanner.delete(driver, [row[0] for row in page])
    return time.perf_counter() - started


def _transactions(site: Site, credits: Credits, account_ids: dict[str, int], share: int) -> Iterator[Transaction]:
    """Those of one connection. There are as many as the ledger has, each with partitions of its own."""

    def partition(number: int) -> int:
        return partition_of(credits.account(number).encode(), site.settings.partitions)

    # A consumer gets its records partition by partition, so a transaction meets few distinct accounts.
    numbers = sorted((n for n in range(credits.count) if partition(n) % ledger.concurrency == share), key=partition)
    balances: Counter[str] = Counter()
    offsets: Counter[int] = Counter()
    for start in range(0, len(numbers), MAX_WINDOW):
        window = numbers[start : start + MAX_WINDOW]
        moved = Counter(map(partition, window))
        offsets.update(moved)
        places = [site.topic(REQUESTS)] * len(moved), list(moved)
        yield {
            "lock_positions": (CONSUMER, *places),
            **_credit_statements(credits, window, account_ids, balances),
            "advance": (CONSUMER, *places, [offsets[each] for each in moved], [0] * len(moved), [0] * len(moved)),
        }


def _credit_statements(
    credits: Credits, window: Sequence[int], account_ids: dict[str, int], balances: Counter[str]
) -> Transaction:
    entries, outgoing, claims = [], [], []
    for number in window:
        account, amount_minor, operation = credits.account(number), credits.amount_minor(number), operation_of(number)
        id = operation_id(CONSUMER, TENANT, REQUESTS, operation)
        balances[account] += amount_minor
        applied = CreditApplied(
            account=account, amount_minor=amount_minor, currency=CURRENCY, entry=id, balance_minor=balances[account]
        )
        receipt = seal(applied, f"{id}-0", CONSUMER, "2026-01-01T00:00:00.000Z", TENANT, f"{id}-0", operation)
        payload = fingerprint(credits.data(number, account).encode())
        entries.append((id, account_ids[account], amount_minor, balances[account], None))
        outgoing.append((RECEIPTS, receipt.key, receipt.data, receipt.attributes))
        claims.append(
            (
                id,
                REQUESTS,
                0,
                number,
                CONSUMER,
                TENANT,
                REQUESTS,
                operation,
                payload,
                "applied",
                inbox.pack_receipts([receipt]),
            )
        )
    names = sorted(set(map(credits.account, window)))
    changed = sorted((account_ids[name], balances[name]) for name in names)
    return {
        "find": ([entry[0] for entry in entries],),
        "lock_accounts": ([TENANT] * len(names), names),
        "set_balances": tuple(zip(*changed, strict=True)),
        "entries": entries,
        "enqueue": outgoing,
        "claim": sorted(claims),
    }
