"""Budgets that are added or redefined count what was released before."""

import asyncio
from contextlib import asynccontextmanager

from counterfoil.gateway import create_key
from tests.support.policies import ASK_ABOVE_500, capped
from tests.support.services import served, sql

ALLOW_EUR = "rules: [{id: all, currency: EUR, then: allow}]"


async def assert_remaining(tenant, amount_minor, key, **params):
    """Assert that exactly `amount_minor` fits in the budget, and spend it."""
    too_much = await tenant.propose(f"{key}-over", amount_minor=amount_minor + 1, **params)
    assert too_much.status_code == 403 and "cap" in too_much.json()["detail"]
    assert (await tenant.propose(key, amount_minor=amount_minor, **params)).status_code == 202


@asynccontextmanager
async def disable_intent_triggers(settings):
    await sql(settings, "ALTER TABLE gateway.intents DISABLE TRIGGER USER")
    yield
    await sql(settings, "ALTER TABLE gateway.intents ENABLE TRIGGER USER")


async def test_added_renamed_and_restored_budgets_count_earlier_releases(acme, policy):
    await acme.credit("paid", amount_minor=6000, reference="Order 7")
    await acme.credit("refused", amount_minor=3000, reference="Order 7", account="nobody")
    await acme.credit("other order", amount_minor=500, reference="Order 8")
    policy(capped("reference"))
    await assert_remaining(acme, 4000, "added", reference="ORDER  7")
    policy(capped("reference", "110.00 EUR").replace("id: cap", "id: renamed"))
    await assert_remaining(acme, 1000, "renamed", reference="order 7")
    policy(capped("reference", "115.00 EUR"))
    await assert_remaining(acme, 500, "restored", reference="order 7")
    for index, per in enumerate(("tenant", "account", "proposer"), 1):
        policy(capped(per, f"{120 + index}.00 EUR"))
        await assert_remaining(acme, 100, per)


async def test_widened_selector_and_count_budget_count_earlier_releases(acme, policy):
    budget = "budgets: [{id: cap, action: %s, per: tenant, max_count: 2, period: forever}]\n"
    policy(budget % "credit" + "rules: [{id: all, then: allow}]")
    await acme.credit("credit")
    (await acme.submit("note", {"action": "send_note", "params": {"to": "bob"}})).raise_for_status()
    policy(budget % "[credit, send_note]" + "rules: [{id: all, then: allow}]")
    assert (await acme.propose("third")).json()["rule"] == "cap"


async def test_refusal_after_recount_frees_the_new_budget(settings, engine):
    async with served(settings, ["gateway"]) as acme:
        await acme.open()
        refused_id = (await acme.propose("refused", amount_minor=6000, account="nobody")).json()["id"]
        settings.policy_file.write_text(capped("tenant"))
        await assert_remaining(acme, 4000, "while pending")
        async with served(settings, ["ledger"]):
            assert (await acme.outcome(refused_id))["status"] == "refused"
        await assert_remaining(acme, 6000, "after refusal")


async def test_recount_uses_release_time_and_key_name(settings, engine):
    settings.policy_file.write_text(ASK_ABOVE_500)
    async with served(settings, ["gateway"]) as acme:
        acme.keys["proposer"] = await create_key(engine, "acme", "proposer", "Agent")
        await acme.propose("earlier period", amount_minor=7000)
        await acme.propose("never approved", amount_minor=70_000)
        approved_id = (await acme.propose("approved", amount_minor=60_000)).json()["id"]
        (await acme.act(approved_id, "approve")).raise_for_status()
        async with disable_intent_triggers(settings):
            await sql(settings, "UPDATE gateway.intents SET created_at = created_at - interval '40 days'")
        acme.keys["proposer"] = await create_key(engine, "acme", "proposer", "agent")
        settings.policy_file.write_text(capped("proposer", "610.00 EUR").replace("forever", "month"))
        await assert_remaining(acme, 1000, "rest")


async def test_releases_of_replica_without_the_budget_are_counted(settings, tmp_path):
    (stale_file := tmp_path / "stale.yaml").write_text(ALLOW_EUR)
    settings.policy_file.write_text(capped("tenant"))
    async with (
        served(settings, ["gateway"]) as current,
        served(settings.model_copy(update={"policy_file": stale_file}), ["gateway"]) as stale,
    ):
        proposals = ((current, stale)[index % 2].propose(f"k{index}", amount_minor=100) for index in range(20))
        assert {response.status_code for response in await asyncio.gather(*proposals)} == {202}
        (await stale.propose("last", amount_minor=1000)).raise_for_status()
        await assert_remaining(current, 7000, "rest")
