"""Intents whose release a restore of the gateway's database has lost."""

import pytest
from asyncpg import IntegrityConstraintViolationError

from counterfoil.consumers.admin import seek
from counterfoil.gateway import Actions, housekeeper
from counterfoil.system import verify
from tests.support import bank
from tests.support.backups import dump_database, restore_database
from tests.support.policies import capped
from tests.support.services import served, sql, with_ledger_database
from tests.support.waiting import eventually

ASK = "rules: [{id: all, currency: EUR, then: ask}]"
PAYOUT = {"action": "pay_out", "params": {"amount_minor": 2500}}


async def wait_for_status(tenant, intent_id, status):
    async def get_intent():
        intent = (await tenant.get(f"/v1/intents/{intent_id}")).json()
        return intent["status"] == status and intent

    return await eventually(get_intent, f"status {status}")


async def wait_for_spent(settings, amount_minor):
    async def has_amount():
        return await sql(settings, "SELECT spent FROM gateway.counters") == [(amount_minor,)]

    await eventually(has_amount, f"a budget counter of {amount_minor}")


async def end_wait(settings, tenant, intent_id, ending):
    if ending == "expire":
        await sql(settings, "ALTER TABLE gateway.intents DISABLE TRIGGER an_intent_is_immutable")
        await sql(settings, "UPDATE gateway.intents SET expires_at = now() WHERE id = $1", intent_id)
        await sql(settings, "ALTER TABLE gateway.intents ENABLE TRIGGER an_intent_is_immutable")
        await wait_for_status(tenant, intent_id, "denied")
    elif ending != "wait":
        role = "approver" if ending == "reject" else "operator"
        (await tenant.act(intent_id, ending, role, reason="unknown to us")).raise_for_status()


async def test_applied_receipt_overrides_every_unreleased_status(settings, servers, engine):
    settings = with_ledger_database(settings, servers)
    settings.policy_file.write_text(capped("tenant", "1000.00 EUR", ASK))
    statuses = {"wait": "awaiting_approval", "expire": "denied", "reject": "denied", "cancel": "cancelled"}
    async with served(settings) as acme:
        await acme.open()
        intent_ids = {key: (await acme.propose(key)).json()["id"] for key in statuses}
        dump = await dump_database(settings)
        later_ids = {key: (await acme.propose(key)).json()["id"] for key in ("retry", "changed")}
        receipts = {}
        for key, intent_id in (intent_ids | later_ids).items():
            (await acme.act(intent_id, "approve")).raise_for_status()
            receipts[key] = (await acme.outcome(intent_id))["receipt"]
    await restore_database(settings, dump)

    settings.policy_file.write_text(capped("tenant", "30.00 EUR", "rules: [{id: none, then: deny}]"))
    async with served(settings, ["gateway"]) as acme:
        for ending, intent_id in intent_ids.items():
            await end_wait(settings, acme, intent_id, ending)
        await seek("gateway", engine, settings, "position")
        for key, intent_id in intent_ids.items():
            intent = await wait_for_status(acme, intent_id, "fulfilled")
            assert (intent["receipt"], "code" in intent["decision"]) == (receipts[key], False)
            overridden, succeeded = (await acme.trace(intent_id))[-2:]
            assert (overridden["stage"], succeeded["stage"]) == ("STATUS_OVERRIDDEN", "SUCCEEDED")
            assert overridden["detail"] == {"status": statuses[key], "proof": "receipt"}

        # The receipt comes first, and the policy denies the caller's retry.
        await eventually(lambda: sql(settings, "SELECT FROM gateway.receipts HAVING count(*) = 6"))
        response = await acme.propose("retry")
        assert (response.status_code, response.json()["receipt"]) == (202, receipts["retry"])
        await wait_for_spent(settings, 5 * 2500)
        report = await verify(settings)
        assert (report.violations, report.fulfilled, report.overridden) == ([], 5, 5)

        assert (await acme.propose("changed", amount_minor=1)).status_code == 403
        for change in ("status = 'fulfilled'", "status = 'fulfilled', overridden_status = status"):
            with pytest.raises(IntegrityConstraintViolationError):
                await sql(settings, f"UPDATE gateway.intents SET {change} WHERE status = 'denied'")
        with pytest.raises(IntegrityConstraintViolationError):
            await sql(settings, "UPDATE gateway.intents SET counters = '' WHERE status = 'fulfilled'")


async def test_receipt_that_was_stored_without_seeing_its_denied_intent_overrides_it(settings, monkeypatch):
    monkeypatch.setattr(housekeeper, "UNRELEASED_SCAN_INTERVAL_S", 0)
    settings.policy_file.write_text("rules: [{id: none, then: deny}]")
    async with served(settings, ["gateway"]) as acme:
        await acme.propose("k")
        ((intent_id,),) = await sql(
            settings,
            "INSERT INTO gateway.receipts (intent_id, id, kind, sender, type, fingerprint, data)"
            " SELECT id, id, 'applied', 'ledger', type, fingerprint, params FROM gateway.intents RETURNING intent_id",
        )
        assert (await wait_for_status(acme, intent_id.hex, "fulfilled"))["receipt"]["amount_minor"] == 2500


async def test_lost_send_reopens_unreleased_intent_for_look_up_only(settings):
    settings = settings.model_copy(update={"lease_s": 30})
    settings.policy_file.write_text(capped("tenant", rules=ASK))

    async def post(path, **body):
        response = await acme.http.post(f"/v1/effects/{path}", json=body, headers=acme.headers("worker"))
        return response.raise_for_status()

    async def claim_tasks(task_count):
        tasks = {}

        async def claim_more():
            response = await post("claim", types=["payout"], limit=10)
            tasks.update({task["operation"]: task for task in response.json()["tasks"]})
            return len(tasks) == task_count

        await eventually(claim_more, f"{task_count} tasks")
        return tasks

    async with served(settings, ["gateway"], actions=Actions([bank.pay_out])) as acme:
        intent_ids = {key: (await acme.submit(key, PAYOUT)).json()["id"] for key in ("applied", "not_applied")}
        dump = await dump_database(settings)
        intent_ids["indeterminate"] = (await acme.submit("indeterminate", PAYOUT)).json()["id"]
        for intent_id in intent_ids.values():
            (await acme.act(intent_id, "approve")).raise_for_status()
        assert {task["kind"] for task in (await claim_tasks(3)).values()} == {"call"}
    await restore_database(settings, dump)
    await sql(settings, "UPDATE gateway.intents SET status = 'cancelled' WHERE operation = 'not_applied'")

    # This policy would allow the cancelled payout to be sent again.
    rules = "rules: [{id: small, up_to: 25.00 EUR, then: allow}]"
    settings.policy_file.write_text(capped("tenant", rules=rules))
    async with served(settings, ["gateway"], actions=Actions([bank.pay_out])) as acme:
        assert (await acme.submit("indeterminate", PAYOUT)).status_code == 202
        await wait_for_spent(settings, 3 * 2500)
        for outcome, task in (await claim_tasks(3)).items():
            assert task["kind"] == "look_up"
            await post(f"{task['id']}/complete", fence=task["fence"], outcome=outcome)

        async def is_denied():
            assert (await post("claim", types=["payout"])).json()["tasks"] == []
            return await sql(settings, "SELECT FROM gateway.intents WHERE code = 'release_lost'")

        await eventually(is_denied)
        statuses = [(await acme.outcome(intent_id))["status"] for intent_id in intent_ids.values()]
        assert statuses == ["fulfilled", "denied", "held"]
        assert "STATUS_OVERRIDDEN" in await acme.stages(intent_ids["applied"])
        await wait_for_spent(settings, 2 * 2500)
