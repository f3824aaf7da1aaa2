"""API keys. Each carries a tenant and a role, and only its hash is stored."""

from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from secrets import token_hex, token_urlsafe
from time import monotonic
from typing import Literal, get_args

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.contracts import CounterfoilError, check_name
from counterfoil.credits import canonical_reference
from counterfoil.runtime import Driver, connect, transaction

Role = Literal["proposer", "approver", "operator", "worker"]

REVOKED_WITHIN_S = 1
EVERY_TENANT = "*"
"""The tenant of an operator's key that reaches all of them. Only the console takes such a key."""

_COLUMNS = "id, tenant, role, name, created_at, revoked_at"
_CREATE = "INSERT INTO gateway.api_keys (id, hash, tenant, role, name) VALUES ($1, $2, $3, $4, $5)"
_LIST = f"SELECT {_COLUMNS} FROM gateway.api_keys WHERE tenant = coalesce($1, tenant) ORDER BY created_at, id"
_REVOKE = f"UPDATE gateway.api_keys SET revoked_at = coalesce(revoked_at, now()) WHERE id = $1 RETURNING {_COLUMNS}"
_READ = f"SELECT {_COLUMNS} FROM gateway.api_keys WHERE id = $1"
_FIND_LIVE = f"SELECT {_COLUMNS} FROM gateway.api_keys WHERE hash = $1 AND revoked_at IS NULL"
_TENANTS = "SELECT DISTINCT tenant FROM gateway.api_keys WHERE tenant <> $1 ORDER BY tenant"


@dataclass(frozen=True, slots=True)
class ApiKey:
    id: str
    tenant: str
    role: Role
    name: str | None
    created_at: datetime
    revoked_at: datetime | None

    @property
    def principal(self) -> str:
        """Who holds it. Keys of one name are one holder, so a new key gets no new budget and no second vote."""
        return self.id if self.name is None else canonical_reference(self.name)

    @property
    def audit_tenant(self) -> str:
        return "" if self.tenant == EVERY_TENANT else self.tenant


@dataclass(frozen=True, slots=True, repr=False)
class NewKey:
    id: str
    key: str
    """The secret. It cannot be read again."""
    tenant: str
    role: Role
    name: str | None


def hash_of(secret: str) -> bytes:
    return sha256(secret.encode()).digest()


async def create_key(engine: AsyncEngine, tenant: str, role: Role, name: str | None = None) -> NewKey:
    check_name("tenant", tenant)
    if name is not None:
        check_name("name", name)
    if role not in get_args(Role):
        raise CounterfoilError(f"role must be one of {', '.join(get_args(Role))}, got {role!r}")
    if tenant == EVERY_TENANT and role != "operator":
        raise CounterfoilError(f"tenant {EVERY_TENANT} means every tenant, and only an operator's key can have it")
    new = NewKey(f"key_{token_hex(8)}", f"cf_{token_urlsafe(32)}", tenant, role, name)
    async with transaction(engine) as driver:
        await driver.execute(_CREATE, new.id, hash_of(new.key), tenant, role, name)
    return new


async def list_keys(engine: AsyncEngine, tenant: str | None = None) -> list[ApiKey]:
    async with connect(engine) as driver:
        return [ApiKey(*row) for row in await driver.fetch(_LIST, tenant)]


async def list_tenants(engine: AsyncEngine) -> list[str]:
    """All that have ever had a key, and so all that can have an intent."""
    async with connect(engine) as driver:
        return [row[0] for row in await driver.fetch(_TENANTS, EVERY_TENANT)]


async def read_key(driver: Driver, id: str) -> ApiKey:
    (row,) = await driver.fetch(_READ, id)
    return ApiKey(*row)


async def read_principals(connection: Driver) -> dict[str, str]:
    """Return the principal of every key, revoked or not, by key id."""
    return {row["id"]: ApiKey(*row).principal for row in await connection.fetch(_LIST, None)}


async def revoke_key(engine: AsyncEngine, id: str) -> ApiKey:
    """Safe to repeat. Every replica refuses the key within `REVOKED_WITHIN_S`."""
    async with transaction(engine) as driver:
        row = await driver.fetchrow(_REVOKE, id)
    if row is None:
        # Not quoted: it may be the secret, pasted by mistake.
        raise CounterfoilError("no key has that id: `counterfoil keys list` shows the ids")
    return ApiKey(*row)


class Keyring:
    """Checks keys, and briefly remembers the good ones. Bad ones are never kept, so they cannot fill it."""

    def __init__(self, engine: AsyncEngine, *, takes_every_tenant: bool = False) -> None:
        self._engine = engine
        self._takes_every_tenant = takes_every_tenant
        self._trusted: dict[bytes, tuple[ApiKey, float]] = {}

    async def find(self, key: str) -> ApiKey | None:
        digest, asked_at = hash_of(key), monotonic()
        if (trusted := self._trusted.get(digest)) and asked_at < trusted[1]:
            return trusted[0]
        async with connect(self._engine) as driver:
            row = await driver.fetchrow(_FIND_LIVE, digest)
        if row is None or (row["tenant"] == EVERY_TENANT and not self._takes_every_tenant):
            self._trusted.pop(digest, None)
            return None
        found = ApiKey(*row)
        self._trusted[digest] = found, asked_at + REVOKED_WITHIN_S
        return found
