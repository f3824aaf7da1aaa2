from datetime import UTC, datetime, timedelta

from tests.console import scenes
from tests.support.kafka import publish
from tests.support.services import credit_event, item, new_tenant, params

MARKUP = "<marquee>\"'&amp;{{7*7}}"
CARD = "4242424242424242"


async def test_a_timeline_runs_from_proposal_to_receipt_and_is_found_by_every_name(deployed, acme, signed_in):
    trace_id = "5b8aa5a2d2c872e8321cf37308d69df2"
    traceparent = f"00-{trace_id}-051581bf3cb55c13-01"
    body = {"action": "credit", "params": params(75_000)}
    id = (await acme.submit("refund-1", body, traceparent=traceparent)).json()["id"]
    await acme.credit("other", account="bob")
    visitor = await signed_in(acme.keys["approver"])
    page = await visitor.get("/operation", key="refund-1")
    assert "Rule large-amounts asks for an approver" in page
    assert "Approved refund-1" in await visitor.submit(page, "/approve")
    receipt = (await acme.outcome(id))["receipt"]
    await acme.submit("refund-1", body)
    await publish(deployed, "credit.requested", *[credit_event("refund-1", acme.name, amount_minor=75_000)] * 2)

    page = await visitor.until("3 duplicates absorbed", "/operation", key="refund-1")
    story = "Proposed", "rule large-amounts", "Approved by", "Released", "Applied by ledger", "at offset", "Succeeded"
    places = [page.text.index(each) for each in story]
    assert places == sorted(places)
    assert "Why it is waiting" not in page and "Approved refund-1" not in page
    assert '"balance_minor": 75000' in page
    for name in ("refund-1", " refund-1 ", "alice", id, receipt["entry"].upper(), f"{id}-0", trace_id, traceparent):
        found = await visitor.get("/operations", q=name)
        assert found.text.count("750.00 EUR") == 1 and "bob" not in found, name
    assert "Refused. there is no account" in await visitor.get("/operation", key="other")


async def test_pages_follow_on_and_keep_their_filters(acme, signed_in):
    wanted = [item(f"usd-{n}", currency="USD") for n in range(60)]
    await acme.batch([*wanted, item("other-account", currency="USD", account="bob"), item("other-status")])
    visitor = await signed_in(acme.keys["proposer"])
    first = await visitor.get("/operations", account="alice", status="denied")
    second = await visitor.open(first.link("before="))
    keys = [link.rpartition("=")[2] for page in (first, second) for link in page.links if "key=" in link]
    assert sorted(keys) == sorted(each["key"] for each in wanted)
    assert "Next page" not in second


async def test_an_approver_sees_the_true_terms_and_the_evidences_expiry_but_no_secret(acme, signed_in):
    until = (datetime.now(UTC) + timedelta(hours=5, minutes=30)).isoformat()
    evidence = [{"name": "quote", "value": {"card": CARD, "password": "hunter2"}, "valid_until": until}]
    body = {"action": "credit", "params": params(123_456, "pay@example.com\u202e"), "evidence": evidence}
    id = (await acme.submit("large", body)).json()["id"]
    visitor = await signed_in(acme.keys["approver"])
    for address in ("/approvals", "/operation?key=large"):
        page = await visitor.get(address)
        assert "Approve 1,234.56 EUR" in page and r"Account pay@example.com\u202e" in page
        assert "Evidence: quote Expires in 5 h" in page
        assert CARD not in page.answer.text and "hunter2" not in page.answer.text

    assert "Rejected large" in await visitor.submit(page, "/reject", reason="no such order")
    assert (await acme.outcome(id))["decision"]["reason"] == "no such order"
    stale = await visitor.submit(page, "/approve")
    assert stale.status == 409 and "large was already rejected, and nothing was released" in stale


async def test_evidence_valid_past_the_last_utc_date_does_not_hide_the_approvals(acme, signed_in):
    evidence = [{"name": "quote", "value": 1, "valid_until": "9999-12-31T23:59:59-12:00"}]
    await acme.submit("large", {"action": "credit", "params": params(75_000), "evidence": evidence})
    page = await (await signed_in(acme.keys["approver"])).get("/approvals")
    assert "Approve 750.00 EUR" in page and "9999-12-31 23:59:59 UTC-12:00" in page.answer.text


async def test_an_operator_of_every_tenant_cancels_and_is_named_in_the_trace(acme, signed_in, admin_key):
    large = await scenes.awaiting(acme)
    admin = await signed_in(admin_key)
    await admin.submit(await admin.get("/operation", tenant=acme.name, key="large"), "/cancel", reason="a mistake")
    assert [(each["stage"], each["actor"]) for each in await acme.trace(large["id"])][-1] == ("CANCELLED", admin_key.id)


async def test_a_hold_shows_its_evidence_and_counts_as_unknown_money_until_resolved(acme, signed_in):
    payout = await scenes.held(acme)
    await scenes.awaiting(acme)
    visitor = await signed_in(acme.keys["operator"])
    assert "750.00 EUR 1 intent 0.00 EUR 480.00 EUR 1 intent" in await visitor.get("/")
    page = await visitor.get("/holds")
    assert "the bank hung up" in page and "statement for today" in page

    assert "look payout up again" in await visitor.submit(page, "/recheck")
    stale, page = page, await visitor.until("Recheck requested", "/holds")
    refused = await visitor.submit(stale, "/resolve", finding="not applied", reason="not on the statement")
    assert refused.status == 409 and "More has happened" in refused
    assert "Nothing is held" in await visitor.submit(page, "/resolve", finding="applied", reason="on the statement")
    assert (await acme.outcome(payout["id"]))["status"] == "fulfilled"
    assert "750.00 EUR 1 intent 0.00 EUR 0.00 EUR" in await visitor.get("/")
    audit = await visitor.get("/audit")
    assert f"finding applied reason on the statement by {acme.keys['operator'].id}" in audit
    assert audit.text.index("Hold resolved") < audit.text.index("Hold rechecked") < audit.text.index("Signed in")


async def test_a_tenants_audit_names_a_hold_that_an_operator_of_every_tenant_resolved(acme, signed_in, admin_key):
    await scenes.held(acme, key := f"payout-of-{acme.name}")
    visitor, admin = await signed_in(acme.keys["operator"]), await signed_in(admin_key)
    action = (await visitor.get("/holds")).forms[-1][0]
    await admin.submit(await admin.get("/holds"), action, finding="not applied", reason="asked the bank")
    assert f"Hold resolved operation {key} " in await visitor.get("/audit")


async def test_a_bulk_dismissal_takes_only_what_it_counted(deployed, acme, signed_in):
    await scenes.unreadable(deployed, acme, "one", "two", note=f"card {CARD}", api_key="hunter2")
    visitor = await signed_in(acme.keys["operator"])
    groups = await visitor.until("ledger 2 ", "/dead-letters")
    letter = await visitor.open((await visitor.open(groups.link("/group?"))).link("/letter?"))
    assert '"amount_minor": "19.99"' in letter and CARD not in letter and "hunter2" not in letter

    counted = await visitor.open(groups.link("verb=dismiss"))
    assert "Dismiss 2 dead letters?" in counted
    await scenes.unreadable(deployed, acme, "late")
    await visitor.until("ledger 3 ", "/dead-letters")
    result = await visitor.submit(counted, "/change", reason="a retired format")
    assert "Dismissed 2 of 2 dead letters" in result and "ledger 1 " in result
    assert "changed nothing. Already dismissed: 2." in await visitor.submit(counted, "/change", reason="again")
    assert "Refused by ledger" in await visitor.get("/operation", key="one")
    assert "is a dead letter of ledger" in await visitor.get("/operation", key="late")
    assert "count 2 reason a retired format" in await visitor.get("/audit")


async def test_the_kill_switch_stops_one_tenant_or_all(acme, rival, signed_in, admin_key):
    visitor, admin = await signed_in(acme.keys["operator"]), await signed_in(admin_key)
    page = await visitor.submit(await visitor.get("/controls"), "turn=on", group="credits", reason="a runaway agent")
    assert [(await each.propose("k")).status_code for each in (acme, rival)] == [403, 202]
    assert "kill switch is on for credits" in await visitor.get("/")
    await visitor.submit(page, "turn=off", reason="mended")
    assert (await acme.propose("k")).status_code == 202

    page = await admin.submit(await admin.get("/controls"), "turn=on", reason="an incident")
    try:
        assert (await rival.propose("later")).json()["code"] == "kill_switch"
        assert "an incident" in (seen := await visitor.get("/controls"))
        assert not any("turn=off" in action for action, _ in seen.forms)
    finally:
        await admin.submit(page, "turn=off", reason="over")
    assert (await rival.propose("later")).status_code == 202


async def test_a_paused_consumer_is_why_an_operation_waits(acme, signed_in, admin_key):
    await acme.credit("first")
    visitor, admin = await signed_in(acme.keys["operator"]), await signed_in(admin_key)
    controls = await admin.submit(await admin.get("/controls"), "consumer=ledger", reason="a migration")
    try:
        id = (await acme.propose("second")).json()["id"]
        await visitor.until("The message waits for ledger, which is paused", "/operation", key="second")
        overview = await visitor.get("/")
        assert "Consumer ledger was paused" in overview and "0.00 EUR 25.00 EUR 1 intent" in overview
        assert "Lag 0 " not in overview
        assert "Pending" in (await visitor.get("/operations", account="alice")).text.partition("second")[2]
    finally:
        assert "is now running" in await admin.submit(controls, "verb=resume", reason="done")
    assert (await acme.outcome(id))["status"] == "fulfilled"
    assert "Consumer paused" in await admin.get("/audit")


async def test_shadow_agreement_and_budgets_add_up(acme, signed_in):
    for key in ("first", "second"):
        await scenes.shadowed(acme, key)
    await acme.open("ann@example.com")
    await acme.credit("paid", account="ann@example.com")
    visitor = await signed_in(acme.keys["approver"])
    page = await visitor.submit(await visitor.get("/shadow"), "/review", happened="yes")
    assert "pay_supplier 2 2 1 50.0%" in await visitor.submit(page, "/review", happened="no")

    for n in range(9):
        await acme.open(f"wallet-{n}")
    await acme.batch([item(f"k{n}", account=f"wallet-{n}", amount_minor=100) for n in range(9)])
    page = await visitor.get("/budgets")
    assert f"{acme.name} 34.00 EUR 24,966.00 EUR" in page and "ann@example.com 25.00 EUR 4,975.00 EUR" in page
    rest = await visitor.open(page.link("start="))
    assert [f"wallet-{n}" in page for n in range(9)] == [f"wallet-{n}" not in rest for n in range(9)]


async def test_markup_in_any_users_text_stays_text(deployed, http, signed_in, admin_key):
    tenant = await new_tenant(deployed, http, MARKUP)
    await tenant.open(MARKUP)
    await scenes.unreadable(deployed, tenant, f"dead{MARKUP}", **{MARKUP: MARKUP})
    await tenant.credit(f"paid{MARKUP}", account=MARKUP)
    await scenes.shadowed(tenant, f"shadow{MARKUP}")
    evidence = [{"name": MARKUP, "value": MARKUP}]
    body = {"action": "credit", "params": params(75_000, MARKUP, reference=MARKUP), "model": MARKUP}
    await tenant.submit(MARKUP, body | {"evidence": evidence})
    admin = await signed_in(admin_key)
    pages = [await admin.post("/controls/switch", turn="on", tenant=MARKUP, reason=MARKUP)]
    dead = await admin.until("Parked", "/operation", tenant=MARKUP, key=f"dead{MARKUP}")
    pages += [dead, await admin.open(dead.link("/letter?")), await admin.get("/operations", q=MARKUP)]
    pages += [await admin.get("/operation", tenant=MARKUP, key=key) for key in (MARKUP, f"paid{MARKUP}")]
    pages += [await admin.get(path, tenant=MARKUP) for path in ("/", "/approvals", "/shadow", "/budgets", "/audit")]
    for page in pages:
        assert MARKUP in page and "marquee" not in page.tags, page


async def test_receipt_id_of_refused_credit_shows_refusal_and_never_applied(acme, signed_in):
    receipt_id = f"{(await acme.credit('unpaid', account='nobody'))['id']}-refused"
    visitor = await signed_in(acme.keys["operator"])
    results = await visitor.get("/operations", q=receipt_id)
    assert "25.00 EUR Refused" in results and "Applied" not in results
    receipt_page = await visitor.get("/operation", key=receipt_id)
    assert "Operation unpaid Refused" in receipt_page and "Applied" not in receipt_page
    assert 'class="badge good"' not in receipt_page.answer.text
