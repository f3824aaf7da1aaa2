"""Signing in with an API key, and out."""

from secrets import token_urlsafe

from starlette.responses import Response

from counterfoil.console.visit import Visit
from counterfoil.gateway import ApiKey, Keyring, end_session, find_session, start_session


async def show(visit: Visit) -> Response:
    complaint = "Your session had ended, so that was not done. Sign in and repeat it." if visit.text("undone") else None
    return visit.with_cookie(visit.render("sign_in", complaint=complaint), visit.secret)


async def sign_in(visit: Visit) -> Response:
    key = await _find_submitted_key(visit)
    if key is None:
        return visit.render("sign_in", 401, complaint="This key is unknown or revoked.")
    if key.role == "worker":
        return visit.render("sign_in", 403, complaint="A worker's key cannot sign in.")
    return visit.with_cookie(visit.go_back("/"), (await start_session(visit.engine, key)).secret)


async def is_signed_in_with_submitted_key(visit: Visit) -> bool:
    session = await find_session(visit.engine, visit.secret)
    return session is not None and (key := await _find_submitted_key(visit)) is not None and key.id == session.key.id


async def _find_submitted_key(visit: Visit) -> ApiKey | None:
    return await Keyring(visit.engine, takes_every_tenant=True).find(visit.text("key").strip())


async def sign_out(visit: Visit) -> Response:
    assert visit.session is not None
    await end_session(visit.engine, visit.session)
    return visit.with_cookie(visit.go_back("/sign-in"), token_urlsafe(32))
