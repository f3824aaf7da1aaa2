"""Who is calling, and whether their role may."""

import asyncio
from collections.abc import Awaitable
from typing import Any

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from counterfoil.gateway import ApiKey, Keyring, Role
from counterfoil.system.web.problems import Problem

DATABASE_DEADLINE_S = 10


async def in_time[T](query: Awaitable[T]) -> T:
    async with asyncio.timeout(DATABASE_DEADLINE_S):
        return await query


class Callers:
    """Routes' dependencies: each gives the caller's key, if it has one of the roles."""

    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        self.proposer, self.approver = self.among("proposer"), self.among("approver")
        self.operator, self.anybody = self.among("operator"), self.among("proposer", "approver", "operator")

    def among(self, *roles: Role) -> Any:
        return Depends(_Caller(self._keyring, roles))


class _Caller(HTTPBearer):
    def __init__(self, keyring: Keyring, roles: tuple[Role, ...]) -> None:
        super().__init__(scheme_name="ApiKey", description="From `counterfoil keys create`.", auto_error=False)
        self._keyring = keyring
        self._roles = roles

    async def __call__(self, request: Request) -> ApiKey:  # type: ignore[override]
        credentials = await super().__call__(request)
        if credentials is None:
            raise _unauthorized("send an API key as `Authorization: Bearer KEY`")
        key = await in_time(self._keyring.find(credentials.credentials))
        if key is None:
            raise _unauthorized("this API key is unknown, revoked, or only for the console")
        if key.role not in self._roles:
            raise Problem(
                403, "wrong_role", f"this needs a key with the role {' or '.join(self._roles)}, not {key.role}"
            )
        return key


def _unauthorized(detail: str) -> Problem:
    return Problem(401, "unauthorized", detail, headers={"WWW-Authenticate": "Bearer"})
