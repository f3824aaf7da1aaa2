"""Checks credits against the gateway's keys and the ledger's accounts. Nothing is proposed, so no key is used."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, date
from functools import partial
from itertools import batched

from counterfoil.bulk.checking import Credit
from counterfoil.bulk.faults import FaultList, quoted
from counterfoil.client import Gateway, UsedKey, retry_request
from counterfoil.system.web.shapes import MAX_BATCH


@dataclass(slots=True)
class GatewayReport(FaultList):
    """The result of `check_against_gateway`."""

    payment_dates: dict[str, date] = field(default_factory=dict)
    """The UTC date on which each already fulfilled key was paid."""


async def check_against_gateway(gateway: Gateway, credits: Sequence[Credit]) -> GatewayReport:
    """Report each new key that resembles a used key, or whose account is not open in the credit's currency."""
    report = GatewayReport()
    currencies: dict[str, str] = {}
    for batch in batched(credits, MAX_BATCH, strict=False):
        used_keys = await retry_request(partial(gateway.find_used_keys, [credit.key for credit in batch]))
        if accounts := {credit.account for credit in batch if credit.account not in currencies}:
            currencies |= await retry_request(partial(gateway.find_account_currencies, sorted(accounts)))
        for credit in batch:
            used_key = used_keys.get(credit.key)
            if used_key is None:
                _check_account(report, credit, currencies.get(credit.account))
            elif used_key.used_key != credit.key:
                report.add_fault(_describe_similar_key(used_key), credit.row)
            elif used_key.paid_at:
                report.payment_dates[credit.key] = used_key.paid_at.astimezone(UTC).date()
    return report


def _check_account(report: GatewayReport, credit: Credit, account_currency: str | None) -> None:
    if account_currency is None:
        problem = "does not exist: correct its name, including letter case and leading zeros, or open it"
    elif account_currency != credit.currency:
        problem = f"holds {account_currency}, not {credit.currency}: correct the account or the currency"
    else:
        return
    report.add_fault(f"account {quoted(credit.account)} {problem}", credit.row)


def _describe_similar_key(used_key: UsedKey) -> str:
    event, timestamp = ("paid", used_key.paid_at) if used_key.paid_at else ("proposed", used_key.created_at)
    return (
        f"key {quoted(used_key.key)} differs only by zeros or letter case from {quoted(used_key.used_key)}, which was"
        f" {event} on {timestamp.astimezone(UTC).date()}: restore that key, or give a different credit a distinct key"
    )
