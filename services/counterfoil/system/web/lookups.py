"""Read-only routes with which a caller checks many keys and accounts before it proposes."""

from typing import Annotated

from fastapi import Request
from pydantic import BaseModel, Field, StringConstraints
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.credits import Label
from counterfoil.gateway import ApiKey
from counterfoil.gateway.key_lookup import UsedKey, find_used_keys
from counterfoil.ledger.account_lookup import find_account_currencies
from counterfoil.system.web.access import Callers, in_time
from counterfoil.system.web.bodies import read_body
from counterfoil.system.web.openapi import Api
from counterfoil.system.web.shapes import KEY_PATTERN, MAX_BATCH, Body

# Fits MAX_BATCH names of 255 four-byte characters.
MAX_LOOKUP_BYTES = 1024 * 1024


class KeyLookup(Body):
    keys: list[Annotated[str, StringConstraints(pattern=KEY_PATTERN)]] = Field(max_length=MAX_BATCH)


class UsedKeys(BaseModel):
    used_keys: list[UsedKey]


class AccountLookup(Body):
    accounts: list[Label] = Field(max_length=MAX_BATCH)


class AccountCurrencies(BaseModel):
    currencies: dict[str, str] = Field(description="The currency of each requested account that is open.")


def add_lookup_routes(app: Api, gateway_engine: AsyncEngine, ledger_engine: AsyncEngine, callers: Callers) -> None:
    @app.post("/v1/lookups/keys", openapi_extra=app.takes(KeyLookup))
    async def look_up_keys(request: Request, caller: Annotated[ApiKey, callers.anybody]) -> UsedKeys:
        """Lists the keys that are used, or that differ from a used key only by letter case or zeros."""
        body = await read_body(request, KeyLookup, MAX_LOOKUP_BYTES)
        return UsedKeys(used_keys=await in_time(find_used_keys(gateway_engine, caller.tenant, body.keys)))

    @app.post("/v1/lookups/accounts", openapi_extra=app.takes(AccountLookup))
    async def look_up_accounts(request: Request, caller: Annotated[ApiKey, callers.anybody]) -> AccountCurrencies:
        """Lists the accounts that are open."""
        body = await read_body(request, AccountLookup, MAX_LOOKUP_BYTES)
        currencies = await in_time(find_account_currencies(ledger_engine, caller.tenant, body.accounts))
        return AccountCurrencies(currencies=currencies)
