"""Who is signed in to the console. A session stands for an API key, and dies with it."""

from dataclasses import dataclass
from secrets import token_urlsafe

from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.gateway.audit import record_control
from counterfoil.gateway.keys import ApiKey, hash_of, read_key
from counterfoil.runtime import connect, transaction

SESSION_S = 12 * 3600

_START = "INSERT INTO gateway.sessions (hash, key_id, expires_at) VALUES ($1, $2, now() + make_interval(secs => $3))"
_FORGET_EXPIRED = "DELETE FROM gateway.sessions WHERE expires_at <= now()"
_FIND = "SELECT key_id, notice FROM gateway.sessions WHERE hash = $1 AND expires_at > now()"
# A page clears only the notice that it showed, and not one that a concurrent request has set since.
_SET_NOTICE = "UPDATE gateway.sessions SET notice = $2 WHERE hash = $1 AND ($2::text IS NOT NULL OR notice = $3)"
_END = "DELETE FROM gateway.sessions WHERE hash = $1"


@dataclass(frozen=True, slots=True, repr=False)
class Session:
    secret: str
    key: ApiKey
    notice: str | None = None
    """The result of its last action, until a page has shown it."""


async def start_session(engine: AsyncEngine, key: ApiKey) -> Session:
    session = Session(token_urlsafe(32), key)
    async with transaction(engine) as driver:
        await driver.execute(_FORGET_EXPIRED)
        await driver.execute(_START, hash_of(session.secret), key.id, SESSION_S)
        await record_control(driver, key.audit_tenant, key.id, "SIGNED_IN")
    return session


async def find_session(engine: AsyncEngine, secret: str) -> Session | None:
    async with connect(engine) as driver:
        if (row := await driver.fetchrow(_FIND, hash_of(secret))) is None:
            return None
        key = await read_key(driver, row["key_id"])
    return None if key.revoked_at else Session(secret, key, row["notice"])


async def set_notice(engine: AsyncEngine, session: Session, notice: str | None) -> None:
    async with transaction(engine) as driver:
        await driver.execute(_SET_NOTICE, hash_of(session.secret), notice, session.notice)


async def end_session(engine: AsyncEngine, session: Session) -> None:
    async with transaction(engine) as driver:
        await driver.execute(_END, hash_of(session.secret))
        await record_control(driver, session.key.audit_tenant, session.key.id, "SIGNED_OUT")
