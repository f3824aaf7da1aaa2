"""The gateway over HTTP, on a proposer's key."""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from counterfoil.client.answers import (
    Accepted,
    AccountCurrencies,
    Action,
    Actions,
    Batch,
    Failed,
    Intent,
    Intents,
    Key,
    Problem,
    UsedKey,
    UsedKeys,
)
from counterfoil.contracts import CounterfoilError
from counterfoil.runtime import describe

# Longer than the gateway waits for its database, so that its own answer comes first.
ANSWER_DEADLINE_S = 15
_RETRY_DELAYS_S = (0.5, 2)

# Checked here because the HTTP library's own complaint would quote them.
_VARIABLES = {
    "COUNTERFOIL_URL": (r"https?://(\[[0-9A-Fa-f:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", "the gateway's http(s) URL"),
    "COUNTERFOIL_TOKEN": (r"[!-~]+", "a proposer's key, from `counterfoil keys create`"),
}

M = TypeVar("M", bound=BaseModel)


class NoAnswer(CounterfoilError):
    """The request may or may not have taken effect."""


class TurnedDown(CounterfoilError):
    """The gateway's own no, as opposed to a failure or a proxy's error page."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(f"the gateway answered: {problem.detail}")
        self.problem = problem


class Gateway:
    def __init__(self, http: httpx.AsyncClient) -> None:
        self._http = http

    async def key(self) -> Key:
        return await self._ask(Key, "GET", "/v1/key")

    async def actions(self) -> list[Action]:
        return (await self._ask(Actions, "GET", "/v1/actions")).actions

    async def propose(self, key: str, proposal: Mapping[str, object]) -> Intent:
        headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
        return await self._ask(Intent, "POST", "/v1/intents", headers=headers, content=json.dumps(proposal))

    async def propose_batch(self, proposals: Sequence[Mapping[str, object]]) -> list[Accepted | Failed]:
        """One result for each proposal, in order. Each carries its own `key`."""
        results = (await self._ask(Batch, "POST", "/v1/intents/batch", json={"intents": proposals})).results
        if len(results) != len(proposals):
            raise NoAnswer(f"COUNTERFOIL_URL answered {len(proposals):,} proposals with {len(results):,} results")
        return results

    async def find_used_keys(self, keys: Sequence[str]) -> dict[str, UsedKey]:
        """Return the match for each of `keys` that is used, or differs from a used key only by case or zeros."""
        response = await self._ask(UsedKeys, "POST", "/v1/lookups/keys", json={"keys": keys})
        return {used_key.key: used_key for used_key in response.used_keys}

    async def find_account_currencies(self, accounts: Sequence[str]) -> dict[str, str]:
        """Return the currency of each of `accounts` that is open."""
        response = await self._ask(AccountCurrencies, "POST", "/v1/lookups/accounts", json={"accounts": accounts})
        return response.currencies

    async def intents_before(self, id: str, limit: int) -> list[Intent]:
        """The tenant's, newest first."""
        return (await self._ask(Intents, "GET", "/v1/intents", params={"before": id, "limit": limit})).intents

    async def intent(self, id: str, wait_s: float) -> Intent:
        return await self._ask(Intent, "GET", f"/v1/intents/{id}", wait_s, params={"wait": wait_s})

    async def _ask(self, expected: type[M], method: str, path: str, wait_s: float = 0, **request: Any) -> M:
        try:
            async with asyncio.timeout(wait_s + ANSWER_DEADLINE_S):
                response = await self._http.request(method, path, **request)
        except (httpx.RequestError, TimeoutError) as error:
            raise NoAnswer(f"the gateway (COUNTERFOIL_URL) did not answer: {describe(error)}") from None
        try:
            if response.is_success:
                return expected.model_validate_json(response.content)
            if response.is_client_error:
                raise TurnedDown(Problem.model_validate_json(response.content))
        except ValidationError:
            raise NoAnswer(f"COUNTERFOIL_URL answered {response.status_code}, but not as a gateway does") from None
        raise NoAnswer(f"the gateway (COUNTERFOIL_URL) answered {response.status_code}")


@asynccontextmanager
async def open_gateway() -> AsyncIterator[Gateway]:
    """The gateway that `COUNTERFOIL_URL` and `COUNTERFOIL_TOKEN` name, if the token is a proposer's."""
    url, token = (_variable(name, *rule) for name, rule in _VARIABLES.items())
    try:
        http = httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=None)
    except httpx.InvalidURL as error:
        raise CounterfoilError(f"COUNTERFOIL_URL: {error}") from None
    async with http:
        gateway = Gateway(http)
        if (role := (await gateway.key()).role) != "proposer":
            raise CounterfoilError(f"COUNTERFOIL_TOKEN has the role {role}: this command takes only a proposer's key")
        yield gateway


async def retry_request[T](request: Callable[[], Awaitable[T]]) -> T:
    """Call an idempotent `request` up to three times, while it raises `NoAnswer`."""
    for delay_s in _RETRY_DELAYS_S:
        try:
            return await request()
        except NoAnswer:
            await asyncio.sleep(delay_s)
    return await request()


def _variable(name: str, pattern: str, meaning: str) -> str:
    value = os.environ.get(name, "").strip()
    if not re.fullmatch(pattern, value, re.ASCII):
        raise CounterfoilError(f"{name} must be set to {meaning}")
    return value
