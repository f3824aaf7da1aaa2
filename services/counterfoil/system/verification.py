"""Proves that balances, entries, saved receipts and intents agree, in bounded memory and under traffic."""

from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import datetime
from operator import attrgetter
from typing import Any

import msgspec

from counterfoil.consumers import Consumer, saved_operations
from counterfoil.gateway import Actions, IntentRecord, ReceiptKeeper, all_intents, all_receipts
from counterfoil.ledger import account_totals, all_entries, ledger
from counterfoil.runtime import Driver, Settings, connect, open_engine
from counterfoil.runtime.database import build_local_settings
from counterfoil.system.agreement import Fault, intent_faults, ledger_faults, receipt_faults, saved_receipt
from counterfoil.system.migration import home_of

MAX_LISTED = 100

_KEEPER = ReceiptKeeper(Actions())
_ID = attrgetter("id")
# The SELECT fixes the snapshot. The setting has cursors planned for reading to the end.
# The timeout is long because one snapshot is idle while the other is read. Only a migration waits for either.
_SNAPSHOT = f"SET LOCAL cursor_tuple_fraction = 1; {build_local_settings(3600)}; SELECT"


@dataclass(frozen=True, slots=True)
class Violation:
    kind: str
    subject: str
    detail: str


@dataclass(slots=True)
class Report:
    ok: bool = True
    accounts: int = 0
    entries: int = 0
    operations: int = 0
    """In the ledger's inbox: applied, refused or parked."""
    parked: int = 0
    without_intent: int = 0
    """Operations sent straight to Kafka, accepted after the check began, or lost by a restored gateway."""
    receipts: int = 0
    """Kept by the gateway, conflicts included."""
    intents: int = 0
    fulfilled: int = 0
    overridden: int = 0
    """Intents with no release on record that a receipt or a send proved released, as after a restore."""
    refused: int = 0
    pending: int = 0
    pending_since: datetime | None = None
    violation_count: int = 0
    violations: list[Violation] = field(default_factory=list)
    """The first `MAX_LISTED`."""

    def add(self, subject: str, faults: Iterable[Fault]) -> None:
        for kind, detail in faults:
            self.ok = False
            self.violation_count += 1
            if len(self.violations) < MAX_LISTED:
                self.violations.append(Violation(kind, subject, detail))


async def verify(settings: Settings) -> Report:
    report = Report()
    # The gateway's snapshot comes first, so the ledger's holds the cause of every receipt in it.
    async with _snapshot(_KEEPER, settings) as gateway, _snapshot(ledger, settings) as books:
        await _check_balances(report, books)
        try:
            await _check_operations(report, gateway, books)
            await _check_receipts_were_received(report, gateway)
        except msgspec.DecodeError as error:
            report.add("inbox", [("unreadable", f"the check stopped at a saved receipt that is damaged: {error}")])
    return report


@asynccontextmanager
async def _snapshot(consumer: Consumer, settings: Settings) -> AsyncIterator[Driver]:
    home, schemas = home_of(consumer, settings)
    async with open_engine(home) as engine:
        for schema in schemas:
            await schema.require(engine)
        async with connect(engine) as driver, driver.transaction(isolation="repeatable_read", readonly=True):
            await driver.execute(_SNAPSHOT)
            yield driver


async def _check_balances(report: Report, books: Driver) -> None:
    async for total in account_totals(books):
        report.accounts += 1
        if total.balance_minor != total.entries_minor:
            detail = f"the balance is {total.balance_minor}, and the entries add up to {total.entries_minor}"
            report.add(f"account {total.account!r} of {total.tenant!r}", [("balance_differs", detail)])


async def _check_operations(report: Report, gateway: Driver, books: Driver) -> None:
    async for id, (operations, entries, intents, kept) in _side_by_side(
        (saved_operations(books, ledger.name), _ID),
        (all_entries(books), _ID),
        (all_intents(gateway), _ID),
        (all_receipts(gateway, "intent_id"), attrgetter("intent_id")),
    ):
        operation, subject = operations[0] if operations else None, f"operation {id}"
        saved = saved_receipt(operation)
        report.add(subject, ledger_faults(operation, saved, entries[0] if entries else None))
        report.add(subject, receipt_faults(operation, saved, kept))
        report.entries += len(entries)
        report.receipts += len(kept)
        if operation is not None:
            report.operations += 1
            report.parked += operation.outcome == "parked"
            report.without_intent += not intents
        for intent in intents:
            report.add(subject, intent_faults(intent, operation, saved))
            _count(report, intent)


def _count(report: Report, intent: IntentRecord) -> None:
    report.intents += 1
    report.fulfilled += intent.status == "fulfilled"
    report.overridden += intent.overridden_status is not None
    report.refused += intent.status == "refused"
    if intent.status == "pending":
        report.pending += 1
        report.pending_since = min(report.pending_since or intent.created_at, intent.created_at)


async def _check_receipts_were_received(report: Report, gateway: Driver) -> None:
    """A lost receipt would pass for one in flight, were it not in the gateway's inbox."""
    async for _, (received, kept) in _side_by_side(
        (saved_operations(gateway, _KEEPER.name), _ID), (all_receipts(gateway, "id"), _ID)
    ):
        if received and received[0].outcome == "applied" and not kept:
            lost = "receipt_lost", "the gateway received it, and no longer has it"
            report.add(f"receipt {received[0].operation}", [lost])
        elif kept and not received:
            report.add(f"operation {kept[0].intent_id}", [("receipt_not_received", "its receipt is in no inbox")])


async def _side_by_side(
    *streams: tuple[AsyncIterator[Any], Callable[[Any], str]],
) -> AsyncIterator[tuple[str, list[list[Any]]]]:
    """Merge streams that are sorted by their keys: each key once, with what each stream has for it."""
    heads = [await anext(rows, None) for rows, _ in streams]
    while keys := [key(head) for head, (_, key) in zip(heads, streams, strict=True) if head is not None]:
        lowest = min(keys)
        groups: list[list[Any]] = [[] for _ in streams]
        for index, (rows, key) in enumerate(streams):
            while heads[index] is not None and key(heads[index]) == lowest:
                groups[index].append(heads[index])
                heads[index] = await anext(rows, None)
        yield lowest, groups
