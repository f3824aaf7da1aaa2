"""An MCP proposal that repeats a payment under another key needs approval."""

import asyncio

from tests.support.services import item, new_tenant


async def get_rule(tenant, key, **changes):
    return (await tenant.propose(key, **changes)).raise_for_status().json()["decision"]["rule"]


async def test_concurrent_duplicates_on_two_replicas_release_one(acme, replica):
    for amount_minor in range(1, 6):
        proposals = (
            (acme, replica)[index % 2].propose(f"mcp:{amount_minor}:{index}", amount_minor=amount_minor)
            for index in range(4)
        )
        statuses = sorted(response.json()["status"] for response in await asyncio.gather(*proposals))
        assert statuses == ["awaiting_approval"] * 3 + ["pending"]
    results = (await acme.batch([item("mcp:a"), item("mcp:b")])).json()["results"]
    assert [result["intent"]["status"] for result in results] == ["pending", "awaiting_approval"]
    (await acme.act(results[1]["intent"]["id"], "approve")).raise_for_status()
    assert (await acme.outcome(results[1]["intent"]["id"]))["status"] == "fulfilled"


async def test_other_payments_and_retries_after_refusal_need_no_approval(shared, http, acme):
    await acme.credit("mcp:first")
    assert (await acme.credit("mcp:refused", account="nobody"))["status"] == "refused"
    assert {
        await get_rule(acme, "mcp:retry", account="nobody"),
        await get_rule(acme, "mcp:amount", amount_minor=2501),
        await get_rule(acme, "mcp:currency", currency="USD"),
        await get_rule(acme, "plain-key"),
        await get_rule(await new_tenant(shared, http), "mcp:tenant"),
    } == {"everything"}
    assert await get_rule(acme, "mcp:second") == "@duplicate"


async def test_duplicate_window_expires_and_can_be_disabled(acme, policy):
    await acme.credit("mcp:first")
    policy("duplicate_window: off\nrules: [{id: all, then: allow}]")
    assert (await acme.credit("mcp:disabled"))["status"] == "fulfilled"
    policy("duplicate_window: 1s\nrules: [{id: all, then: allow}]")
    await asyncio.sleep(1)
    assert await get_rule(acme, "mcp:expired") == "all"
