import asyncio

from counterfoil.gateway import Actions
from tests.support import bank
from tests.support.services import new_tenant, served, sql
from tests.support.waiting import eventually


async def test_a_worker_claims_beats_and_completes_only_its_tenants_effects_under_its_fence(settings):
    async def post(tenant, path, **body):
        return await tenant.http.post(f"/v1/effects/{path}", json=body, headers=tenant.headers("worker"))

    async def claimed(tenant):
        return (await post(tenant, "claim", types=["payout", "os.system"], limit=5)).json()["tasks"]

    async with served(settings, ["gateway"], actions=Actions([bank.pay_out])) as acme:
        globex = await new_tenant(settings, acme.http)
        intent = (await acme.submit("k", {"action": "pay_out", "params": {}})).json()["id"]
        assert await claimed(globex) == []
        (call,) = await claimed(acme)
        assert (call["kind"], call["request"], await claimed(acme)) == ("call", {"amount_minor": 100}, [])
        beat, complete = f"{call['id']}/heartbeat", f"{call['id']}/complete"
        assert [(await post(each, beat, fence=call["fence"])).status_code for each in (globex, acme)] == [409, 204]
        assert (await post(globex, complete, fence=call["fence"], outcome="applied")).status_code == 409

        # Only a look-up can confirm that nothing was applied.
        assert (await post(acme, complete, fence=call["fence"], outcome="not_applied")).status_code == 204
        await asyncio.sleep(call["deadline_s"])
        (look_up,) = await claimed(acme)
        stale = await post(acme, complete, fence=call["fence"], outcome="refused")
        assert (look_up["kind"], stale.status_code, stale.json()["code"]) == ("look_up", 409, "lease_lost")
        await post(acme, complete, fence=look_up["fence"], outcome="applied", result={"id": "p\0"})
        assert (await acme.outcome(intent))["receipt"] == {"result": {"id": "p\0"}, "request": {"amount_minor": 100}}


async def test_worker_reports_not_sent_mismatch_and_late_failure(settings):
    async def post_as_worker(path, **body):
        return await acme.http.post(f"/v1/effects/{path}", json=body, headers=acme.headers("worker"))

    async def claim_tasks():
        return (await post_as_worker("claim", types=["payout"])).json()["tasks"]

    async def complete_next_task(**body):
        await sql(settings, "UPDATE counterfoil.effects SET due_at = now()")
        (task,) = await eventually(claim_tasks)
        return (await post_as_worker(f"{task['id']}/complete", fence=task["fence"], **body)).raise_for_status()

    async def submit_payout(key):
        return (await acme.submit(key, {"action": "pay_out", "params": {}})).json()["id"]

    async with served(settings, ["gateway"], actions=Actions([bank.pay_out])) as acme:
        intent_id = await submit_payout("returned")
        await complete_next_task(outcome="not_sent", retry_after_s=3600)
        query = "SELECT sends, due_at > now() + interval '30 minutes' FROM counterfoil.effects"
        assert await sql(settings, query) == [(0, True)]
        await complete_next_task(outcome="applied", watch_s=86_400)
        assert (await acme.outcome(intent_id))["status"] == "fulfilled"
        await complete_next_task(outcome="failed", code="returned")
        assert (await acme.outcome(intent_id))["receipt"]["code"] == "returned"

        intent_id = await submit_payout("mismatch")
        await complete_next_task(outcome="mismatch", reason="another amount")
        assert (await acme.outcome(intent_id))["status"] == "held"
        for invalid_field in ({"watch_s": 1e300}, {"retry_after_s": -1}):
            response = await post_as_worker(f"{intent_id}/complete", fence=1, outcome="applied", **invalid_field)
            assert response.status_code == 422
