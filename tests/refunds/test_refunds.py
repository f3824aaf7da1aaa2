"""Refunds from the proposal to the receipt."""

import json
import re
from dataclasses import replace
from secrets import token_hex

import pytest
from asyncpg import IntegrityConstraintViolationError

from counterfoil.gateway import Actions
from counterfoil.local import free_port
from counterfoil.refunds import Refund, refund, stripe_refunds
from tests.support.kafka import header, read_topic
from tests.support.policies import capped
from tests.support.processes import ROOT, command, counterfoil_process
from tests.support.services import client, new_tenant, served, sql, until_listening
from tests.support.waiting import eventually


@pytest.fixture
async def acme(settings, mock, monkeypatch):
    # A look-up waits for the call's deadline.
    monkeypatch.setattr(Refund, "terms", replace(Refund.terms, deadline_s=1.5, first_retry_s=0.05, max_sends=3))
    async with served(settings, ["gateway"], actions=Actions([refund]), providers=[stripe_refunds]) as tenant:
        yield tenant


async def refunded(tenant, charge, **changes):
    params = {"charge": charge, "amount_minor": 2500, "currency": "EUR"} | changes
    accepted = await tenant.submit(token_hex(8), {"action": "refund", "params": params})
    return await tenant.outcome(accepted.raise_for_status().json()["id"])


async def test_the_documented_proposal_is_refunded_by_the_serve_command(settings, mock, tmp_path):
    page, charge, port = (ROOT / "docs/stripe.md").read_text(), mock.charge(), free_port()
    proposal = json.loads(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1].replace("ch_123", charge))
    settings.policy_file.write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    await command(settings, "migrate", "--actions", "counterfoil.refunds")
    with counterfoil_process(settings, tmp_path, "serve", "gateway", f"--port={port}", "--actions=counterfoil.refunds"):
        async with client(await until_listening(port)) as http:
            acme = await new_tenant(settings, http, "acme")
            intent = await acme.outcome((await acme.submit(token_hex(8), proposal)).raise_for_status().json()["id"])
    (made,) = mock.refunds(charge)
    assert intent["receipt"] == {"request": proposal["params"], "result": {"refund": made["id"], "status": "succeeded"}}
    assert made["amount"] == 2500


@pytest.mark.parametrize(("list_lags", "posts"), [(False, 1), (True, 2)])
async def test_an_answer_lost_after_applying_ends_in_one_refund(acme, mock, list_lags, posts):
    mock.control(script=[{"loseAnswer": True}], listLags=list_lags)
    intent = await refunded(acme, charge := mock.charge())
    (made,) = mock.refunds(charge)
    assert (intent["status"], intent["receipt"]["result"]["refund"]) == ("fulfilled", made["id"])
    assert [each["idempotency-key"] for each in mock.posts()] == [made["metadata"]["counterfoil_key"]] * posts


async def test_a_refund_that_failed_after_its_answer_was_lost_is_refused_and_not_replayed_as_a_success(acme, mock):
    mock.control(script=[{"loseAnswer": True, "later": {"status": "failed"}}])
    intent = await refunded(acme, mock.charge())
    assert (intent["status"], intent["receipt"]["code"], len(mock.posts())) == ("refused", "refund_failed", 1)


async def test_refund_stays_open_until_it_succeeds_and_late_failure_is_published(settings, acme, mock):
    async def get_intent_status():
        return (await acme.outcome(intent_id))["status"]

    async def is_refused():
        return await get_intent_status() == "refused"

    async def is_pending():
        return "PENDING" in await acme.stages(intent_id)

    async def submit_whole_budget():
        return await acme.submit(token_hex(8), {"action": "refund", "params": params})

    settings.policy_file.write_text(capped("tenant"))
    rate_limit = {"status": 429, "error": {"type": "invalid_request_error", "code": "rate_limit"}}
    mock.control(script=[rate_limit] * Refund.terms.max_sends + [{"made": {"status": "pending"}}])
    params = {"charge": mock.charge(), "amount_minor": 10_000, "currency": "EUR"}
    intent_id = (await submit_whole_budget()).raise_for_status().json()["id"]
    await eventually(is_pending)
    assert await sql(settings, "SELECT status FROM gateway.intents") == [("pending",)]

    (created_refund,) = mock.refunds(params["charge"])
    mock.control(overrides={created_refund["id"]: {"status": "succeeded"}})
    assert await get_intent_status() == "fulfilled"
    assert (await submit_whole_budget()).json()["rule"] == "cap"
    settings.policy_file.write_text(capped("tenant").replace("id: cap", "id: renamed"))
    assert (await submit_whole_budget()).json()["rule"] == "renamed"
    with pytest.raises(IntegrityConstraintViolationError, match="unless its effect has failed"):
        await sql(settings, "UPDATE gateway.intents SET status = 'refused' WHERE status = 'fulfilled'")

    mock.control(overrides={created_refund["id"]: {"status": "failed"}})
    await sql(settings, "UPDATE counterfoil.effects SET due_at = now()")
    await eventually(is_refused)
    assert (await acme.outcome(intent_id))["receipt"]["code"] == "refund_failed"
    records = await read_topic(settings, "stripe.refund.receipts", 2)
    assert [header(record, "ce_type") for record in records] == ["stripe.refund.applied", "stripe.refund.refused"]
    assert (await submit_whole_budget()).is_success


async def test_a_500_that_stripe_keeps_replaying_is_held_until_its_refund_shows(settings, acme, mock):
    mock.control(script=[{"status": 500, "error": {"type": "api_error"}}] * 3)
    intent = await refunded(acme, charge := mock.charge())
    (key,) = {each["idempotency-key"] for each in mock.posts()}
    assert intent["status"] == "held"

    mock.create("refunds", charge=charge, amount=2500, **{"metadata[counterfoil_key]": key})
    await command(settings, "holds", "recheck", key)
    assert ((await acme.outcome(intent["id"]))["status"], len(mock.refunds(charge))) == ("fulfilled", 1)


async def test_a_wrong_tenant_currency_charge_or_amount_is_refused_and_refunds_nothing(settings, acme, mock):
    charge, globex = mock.charge(), await new_tenant(settings, acme.http)
    intents = [await refunded(globex, charge)]
    assert mock.control()["seen"] == []
    intents += [await refunded(acme, charge, currency="JPY"), await refunded(acme, "ch_none")]
    assert mock.posts() == []
    intents += [await refunded(acme, charge, amount_minor=100_001)]
    assert [(each["status"], each["receipt"]["code"]) for each in intents] == [
        ("refused", code)
        for code in ("no_stripe_key", "currency_mismatch", "resource_missing", "invalid_request_error")
    ]
    assert mock.refunds(charge) == []
    params = {"charge": charge, "amount_minor": 5, "currency": "UGX"}
    invalid = await acme.submit("shillings", {"action": "refund", "params": params})
    assert (invalid.status_code, "UGX is not certain" in invalid.text) == (422, True)
