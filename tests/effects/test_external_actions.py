import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.consumers import running
from counterfoil.consumers.effects import Desk
from counterfoil.gateway import Actions, Facts, action, revoke_key, set_switch
from tests.support import bank
from tests.support.policies import capped
from tests.support.processes import command
from tests.support.services import served, sql
from tests.support.waiting import eventually

ACTIONS = Actions([bank.pay_out, bank.pay_out_keyed])
PAYOUT = {"action": "pay_out", "params": {"amount_minor": 10_000}}


@pytest.fixture
async def acme(settings, faulty):
    settings.policy_file.write_text(capped("tenant"))
    async with served(settings, ["gateway"], actions=ACTIONS, providers=[bank.bank]) as tenant:
        yield tenant


async def proposed(tenant, key="k", **changes):
    return (await tenant.submit(key, PAYOUT | changes)).raise_for_status().json()["id"]


async def until(tenant, id, stage):
    async def there():
        return stage in await tenant.stages(id)

    await eventually(there, stage)


async def test_the_twelve_stage_trace(acme, faulty):
    faulty.script("times_out_before_applying")
    id = await proposed(acme)
    assert (await acme.outcome(id))["status"] == "fulfilled"
    trace = await acme.trace(id)
    assert [(each["stage"], each["attempt"]) for each in trace] == [
        *[(stage, None) for stage in ("REQUEST_RECEIVED", "VALIDATED", "POLICY_DECIDED")],
        *[(stage, 1) for stage in ("ATTEMPT_CREATED", "DISPATCHING", "UNKNOWN", "RECONCILING", "RECONCILED")],
        ("POLICY_REEVALUATED", 1),
        *[(stage, 2) for stage in ("ATTEMPT_CREATED", "DISPATCHING", "SUCCEEDED")],
    ]
    lines = {(each["intent"], each["rule"], len(each["policy_version"]), each["external_key"]) for each in trace}
    assert lines == {(id, "all", 12, effect.key) for effect in faulty.effects}


async def test_a_kill_switch_between_attempts_stops_the_resend_until_it_is_lifted(acme, engine, faulty):
    faulty.script("times_out_before_applying")
    id = await proposed(acme)
    await until(acme, id, "DISPATCHING")
    await set_switch(engine, True, group="payouts", actor="test", reason="drill")
    await until(acme, id, "POSTPONED")
    await asyncio.sleep(1.2)
    assert (len(faulty.requests), (await acme.stages(id))[-2:]) == (1, ["RECONCILED", "POSTPONED"])
    await set_switch(engine, False, group="payouts", actor="test", reason="over")
    assert ((await acme.outcome(id))["status"], len(faulty.effects)) == ("fulfilled", 1)


@pytest.mark.parametrize(("then", "code"), [("deny", "denied_by_rule"), ("ask", "policy_tightened")])
async def test_a_policy_tightened_between_attempts_denies_and_frees_the_budget(settings, acme, faulty, then, code):
    faulty.script("times_out_before_applying")
    id = await proposed(acme)
    await until(acme, id, "DISPATCHING")
    settings.policy_file.write_text(capped("tenant", rules=f"rules: [{{id: tight, currency: EUR, then: {then}}}]"))
    intent = await acme.outcome(id)
    assert (intent["status"], intent["decision"]["rule"], intent["decision"]["code"]) == ("denied", "tight", code)
    assert len(faulty.requests) == 1
    settings.policy_file.write_text(capped("tenant"))
    await proposed(acme, "the whole budget again")


async def test_evidence_that_expires_while_a_send_is_in_doubt_holds_it_and_its_budget(settings, acme, faulty):
    faulty.script("times_out_after_applying")
    faulty.look_up_lags = True
    quote = {"name": "quote", "valid_until": (datetime.now(UTC) + timedelta(seconds=1)).isoformat()}
    id = await proposed(acme, action="pay_out_keyed", evidence=[quote])
    assert ((await acme.outcome(id))["status"], len(faulty.requests)) == ("held", 1)
    assert (await acme.submit("more", PAYOUT)).json()["rule"] == "cap"

    await command(settings, "holds", "resolve", faulty.requests[0].key, "--not-applied", "--reason=asked", "--by=ops")
    assert (await acme.outcome(id))["receipt"]["code"] == "not_applied"
    assert [(each["stage"], each["actor"]) for each in (await acme.trace(id))[-2:]] == [
        ("RESOLVED", "cli:ops"),
        ("REFUSED", "cli:ops"),
    ]
    await proposed(acme, "the whole budget again")


async def test_an_approved_effect_is_sent_and_a_refusal_frees_its_budget(settings, acme, faulty):
    settings.policy_file.write_text(capped("tenant", rules="rules: [{id: all, currency: EUR, then: ask}]"))
    faulty.script("refuses")
    statuses = []
    for key in "ab":
        (await acme.act(id := await proposed(acme, key), "approve")).raise_for_status()
        statuses.append((await acme.outcome(id))["status"])
    assert statuses == ["refused", "fulfilled"]


async def test_effect_of_revoked_key_is_denied_when_kill_switch_is_disabled(settings, engine, faulty):
    settings.policy_file.write_text(capped("tenant"))
    async with served(settings, ["gateway"], actions=ACTIONS) as acme:
        intent_id = await proposed(acme)
    await set_switch(engine, True, actor="test", reason="leaked key")
    async with served(settings, ["gateway"], actions=ACTIONS, providers=[bank.bank]) as rotated:
        await until(rotated, intent_id, "POSTPONED")
        await revoke_key(engine, acme.keys["proposer"].id)
        await set_switch(engine, False, actor="test", reason="key revoked")
        intent = await rotated.outcome(intent_id)
        assert (intent["status"], intent["decision"].get("code"), faulty.requests) == ("denied", "proposer_revoked", [])
        await proposed(rotated, "the whole budget again")


async def test_no_worker_gets_past_the_gateways_checks(settings, engine, faulty):
    async with served(settings, ["gateway"], actions=ACTIONS) as acme, running(bank.bank, settings=settings):
        id = await proposed(acme)
        assert await Desk(engine).claim(["payout"], 1, "ungoverned") == []
        own = await bank.scheduled(engine)
        await bank.reached(engine, own)
        assert ([each.key for each in faulty.requests], (await acme.stages(id))[-1]) == ([own], "ATTEMPT_CREATED")


async def test_an_action_that_changed_or_broke_since_its_release_sends_nothing_and_holds_nobody_up(settings, faulty):
    scales = {1: 1, 2: 10}

    @action(
        group="payouts",
        facts=lambda each: Facts(amount_minor=each.amount_minor // scales[each.amount_minor % 10], currency="EUR"),
    )
    def pay_out(payout: bank.Payout) -> bank.Payout:
        return payout

    async with served(settings, ["gateway"], actions=ACTIONS) as acme:
        ids = [await proposed(acme, f"k{minor}", params={"amount_minor": minor}) for minor in (103, 102, 101)]
    async with served(settings, ["gateway"], actions=Actions([pay_out]), providers=[bank.bank]) as acme:
        assert [(await acme.outcome(id))["status"] for id in ids] == ["denied", "denied", "fulfilled"]
    assert len(faulty.requests) == 1


async def test_recount_does_not_rewrite_intent_whose_effect_can_no_longer_fail(settings, acme, faulty):
    intent_id = await proposed(acme)
    assert (await acme.outcome(intent_id))["status"] == "fulfilled"
    query = "SELECT xmin::text FROM gateway.intents WHERE id = $1"
    row_version = await sql(settings, query, intent_id)
    settings.policy_file.write_text(capped("tenant").replace("id: cap", "id: renamed"))
    assert (await acme.submit("more", PAYOUT)).json()["rule"] == "renamed"
    assert await sql(settings, query, intent_id) == row_version
