"""Reads many accounts in one query."""

from collections.abc import Sequence

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.runtime import transaction

# A subquery for each name, so that stale statistics cannot make it read all of a tenant's accounts.
_FIND_CURRENCIES = """
SELECT name, (SELECT currency FROM ledger.accounts WHERE tenant = $1 AND account = name) AS currency
FROM unnest($2::text[]) AS requested (name)
"""


async def find_account_currencies(engine: AsyncEngine, tenant: str, accounts: Sequence[str]) -> dict[str, str]:
    """Return the currency of each of `accounts` that `tenant` has opened."""
    async with transaction(engine) as connection:
        rows = await connection.fetch(_FIND_CURRENCIES, tenant, accounts)
    return {row["name"]: row["currency"] for row in rows if row["currency"]}
