import pytest

from counterfoil.console.routes import ROUTES
from counterfoil.contracts import CounterfoilError
from counterfoil.gateway import EVERY_TENANT, create_key, revoke_key
from counterfoil.runtime import open_engine
from tests.console import scenes
from tests.console.visitor import Page, Visitor
from tests.support.services import sql

ANYBODY, OVERSEERS = "proposer approver operator", "approver operator"
WHO_MAY = {
    "GET /": ANYBODY,
    "GET /operations": ANYBODY,
    "GET /operation": ANYBODY,
    "GET /trace": ANYBODY,
    "GET /approvals": ANYBODY,
    "POST /approvals/approve": "approver",
    "POST /approvals/reject": "approver",
    "POST /approvals/cancel": "proposer operator",
    "GET /shadow": OVERSEERS,
    "POST /shadow/review": "approver",
    "GET /budgets": OVERSEERS,
    "GET /controls": OVERSEERS,
    "GET /audit": OVERSEERS,
    "GET /throughput": "operator",
    "GET /holds": "operator",
    "POST /holds/recheck": "operator",
    "POST /holds/resolve": "operator",
    "GET /dead-letters": "operator",
    "GET /dead-letters/group": "operator",
    "GET /dead-letters/letter": "operator",
    "GET /dead-letters/change": "operator",
    "POST /dead-letters/change": "operator",
    "POST /controls/switch": "operator",
    "POST /controls/consumer": "operator",
    "POST /sign-out": ANYBODY,
}


async def test_each_page_and_action_takes_only_its_roles(acme, signed_in, http):
    assert {f"{route.method} {route.path}" for route in ROUTES} == {*WHO_MAY, "GET /sign-in", "POST /sign-in"}
    for role in ANYBODY.split():
        visitor = await signed_in(acme.keys[role])
        for route, roles in WHO_MAY.items():
            method, path = route.split()
            page = await (visitor.get(path) if method == "GET" else visitor.post(path))
            assert page.status < 500, (role, route)
            assert ("needs a key with the role" not in page) == (role in roles), (role, route)
    for method, path in map(str.split, WHO_MAY):
        answer = await http.request(method, f"/console{path}", headers=acme.headers("operator"))
        assert answer.headers["location"].startswith("/console/sign-in")
    assert (await Visitor(http).sign_in(acme.keys["worker"].key)).status == 403
    assert (await Visitor(http).sign_in("cf_unknown")).status == 401


async def test_no_tenant_sees_or_changes_anything_of_anothers(deployed, acme, rival, signed_in, admin_key):
    await scenes.unreadable(deployed, acme, "private-letter")
    paid, large = await acme.credit("private-credit"), await scenes.awaiting(acme, "private-large")
    invoice = await scenes.shadowed(acme, "private-invoice")
    await scenes.held(acme, "private-payout")
    owner = await signed_in(acme.keys["operator"])
    await owner.post("/controls/switch", turn="on", tenant=acme.name, reason="private-reason")
    group = {"database": "ledger", "owner": "ledger", "cause": "unreadable"}
    letter = (await owner.until("private-letter", "/dead-letters/group", **group)).link("/letter?")
    letter_id, hold_id = letter.rpartition("=")[2], (await owner.get("/holds")).forms[-1][0].rpartition("=")[2]

    views = {
        ("/", ""): "private-",
        ("/operations", ""): "private-credit",
        ("/operations", "q=private-credit"): "25.00 EUR",
        ("/operations", "q=alice"): "private-credit",
        ("/operations", f"q={paid['id']}-0"): "private-credit",
        ("/operations", f"q={hold_id}"): "private-payout",
        ("/operations", "q=private-letter"): "Messages and effects",
        ("/operation", "key=private-credit"): "25.00 EUR",
        ("/operation", "key=private-letter"): "Parked by ledger",
        ("/trace", f"id={paid['trace_id']}"): "Succeeded",
        ("/approvals", ""): "private-large",
        ("/holds", ""): "480.00 EUR",
        ("/dead-letters", ""): "CreditRequested",
        ("/dead-letters/group", "database=ledger&owner=ledger&cause=unreadable"): "private-letter",
        ("/dead-letters/letter", f"database=ledger&id={letter_id}"): "private-letter",
        ("/shadow", ""): "pay_supplier",
        ("/budgets", ""): "alice",
        ("/controls", ""): "private-reason",
        ("/audit", ""): "private-reason",
    }
    stranger, admin = await signed_in(rival.keys["operator"]), await signed_in(admin_key)
    for (path, query), shown in views.items():
        address = f"{path}?{query}&tenant={acme.name}"
        assert shown in await owner.get(address), address
        assert shown in await admin.get(address), address
        page = await stranger.get(address)
        assert shown not in page and page.status < 500, address

    approver = await signed_in(rival.keys["approver"])
    given = {"tenant": acme.name, "reason": "not theirs"}
    for visitor, path, fields, status in [
        (approver, "/approvals/approve", {"id": large["id"]}, 404),
        (approver, "/approvals/reject", {"id": large["id"]}, 404),
        (stranger, "/approvals/cancel", {"id": large["id"]}, 404),
        (approver, "/shadow/review", {"id": invoice["id"], "happened": "yes"}, 404),
        (stranger, "/holds/resolve", {"id": hold_id, "finding": "applied"}, 409),
        (stranger, "/holds/recheck", {"id": hold_id}, 409),
        (stranger, "/controls/switch", {"turn": "off"}, 403),
        (stranger, "/controls/switch", {"turn": "on", "tenant": ""}, 403),
        (stranger, "/controls/consumer", {"verb": "pause", "database": "ledger", "consumer": "ledger"}, 403),
    ]:
        assert (await visitor.post(path, **given | fields)).status == status, path
    assert "This request changed nothing" in await stranger.post(
        "/dead-letters/change", verb="dismiss", ids=letter_id, **group | given
    )
    assert "Approvals 1 waiting for a decision Holds 1 need a finding Dead letters 1" in await owner.get("/")
    assert "Approvals 0 waiting for a decision Holds 0 need a finding Dead letters 0" in await stranger.get("/")


async def test_a_key_of_every_tenant_is_an_operators_and_opens_only_the_console(deployed, admin_key, http):
    assert (await http.get("/v1/key", headers={"Authorization": f"Bearer {admin_key.key}"})).status_code == 401
    async with open_engine(deployed) as engine:
        with pytest.raises(CounterfoilError, match="only an operator's key"):
            await create_key(engine, EVERY_TENANT, "approver")


async def test_a_form_without_this_sessions_token_does_nothing(acme, signed_in, http):
    large = await scenes.awaiting(acme)
    visitor, other = await signed_in(acme.keys["approver"]), await signed_in(acme.keys["approver"])
    address, own = (await visitor.get("/approvals")).forms[2]
    _, foreign = (await other.get("/approvals")).forms[2]
    for fields, headers in [({}, {}), (foreign, {}), ({"csrf": "é"}, {}), (own, {"Sec-Fetch-Site": "same-site"})]:
        for target in (address, "/console/sign-out"):
            assert (await visitor.http.post(target, data=fields, headers=headers)).status_code == 403
    assert (await visitor.http.get(address)).status_code == 405
    assert (await http.post("/console/sign-in", data={"key": acme.keys["approver"].key})).status_code == 403
    assert (await acme.get(f"/v1/intents/{large['id']}")).json()["status"] == "awaiting_approval"
    assert "Approved large" in Page(await visitor.http.post(address, data=own, follow_redirects=True))


@pytest.mark.parametrize("end", ["sign-out", "revocation", "expiry"])
async def test_a_session_ends_with(end, deployed, acme, signed_in):
    key = acme.keys["proposer"]
    visitor = await signed_in(key)
    cookie = visitor.http.cookies["counterfoil_console"]
    assert cookie not in str(await sql(deployed, "TABLE gateway.sessions")) and key.key not in cookie
    if end == "sign-out":
        await visitor.post("/sign-out")
    elif end == "expiry":
        await sql(deployed, "UPDATE gateway.sessions SET expires_at = now() WHERE key_id = $1", key.id)
    else:
        async with open_engine(deployed) as engine:
            await revoke_key(engine, key.id)
    answer = await visitor.http.get("/console/", headers={"Cookie": f"counterfoil_console={cookie}"})
    assert answer.headers["location"].startswith("/console/sign-in")
    late = await visitor.http.post("/console/approvals/cancel", follow_redirects=True)
    assert "Your session had ended, so that was not done" in Page(late)


async def test_signing_in_leads_back_to_the_link_and_never_off_the_site(acme, http):
    visitor, key = Visitor(http), acme.keys["proposer"].key
    asked = await visitor.open("/console/operations?status=denied&q=a+b")
    before = http.cookies["counterfoil_console"]
    page = await visitor.submit(asked, "/sign-in", key=key)
    assert page.answer.url.raw_path == b"/console/operations?status=denied&q=a+b"
    assert http.cookies["counterfoil_console"] != before
    assert {"HttpOnly", "SameSite=lax", "Path=/console"} <= set(
        page.answer.history[0].headers["set-cookie"].split("; ")
    )
    assert "frame-ancestors 'none'" in page.answer.headers["content-security-policy"]
    assert page.answer.headers["cache-control"] == "no-store"
    for back in ("//example.invalid", "/../docs", "https://example.invalid"):
        address, hidden = (await visitor.get("/sign-in")).forms[0]
        answer = await http.post(address, data=hidden | {"key": key, "back": back})
        assert answer.headers["location"] == "/console/"
    assert "Overview" in await visitor.open("/console")


async def test_bad_input_gets_an_explanation(acme, signed_in):
    visitor = await signed_in(acme.keys["operator"])
    for address, status, explanation in [
        ("/operations?q=%00", 400, "NUL"),
        (f"/operations?q={'a' * 3000}", 400, "at most 2,100"),
        ("/operations?status=paid", 400, "must be one of"),
        (f"/operations?before={10**19}", 400, "whole number"),
        ("/dead-letters/group?database=other", 400, "main, ledger"),
        ("/dead-letters/change?verb=retry&database=main&ids=1,2", 400, "whole numbers"),
        ("/operation?key=unheard-of", 404, "Nothing is recorded"),
        (f"/trace?id={'0' * 32}", 404, "no trace"),
        ("/nowhere", 404, "no such page"),
    ]:
        page = await visitor.get(address)
        assert (page.status, explanation in page) == (status, True), page
    assert (await visitor.post("/holds/resolve", reason="a" * 300_000)).status == 413
    assert "must be one of" in await visitor.post("/controls/switch", turn="on", tenant=acme.name, group="credit")
    assert "Give a reason" in await visitor.post("/controls/switch", turn="on", tenant=acme.name, reason=" ")
