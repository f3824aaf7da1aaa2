import asyncio
from collections import Counter

from counterfoil.gateway import create_key
from counterfoil.runtime import open_engine
from tests.support.policies import capped
from tests.support.services import item, new_tenant, params, served


async def test_fifty_concurrent_requests_on_two_replicas_never_overshoot(acme, replica, policy):
    policy(capped("tenant"))
    answers = await asyncio.gather(*((acme, replica)[n % 2].propose(f"k{n}", amount_minor=700) for n in range(50)))
    assert Counter(answer.status_code for answer in answers) == {202: 14, 403: 36}
    assert (await acme.credit("the rest", amount_minor=200))["receipt"]["balance_minor"] == 10_000
    assert (await acme.propose("a cent more", amount_minor=1)).json()["rule"] == "cap"


async def test_concurrent_batches_never_overshoot(acme, replica, policy):
    policy(capped("account"))
    batches = [[item(f"{n}-{m}", amount_minor=7) for m in range(300)] for n in range(8)]
    answers = await asyncio.gather(*((acme, replica)[n % 2].batch(items) for n, items in enumerate(batches)))
    assert sum(each["status"] == 202 for answer in answers for each in answer.json()["results"]) == 10_000 // 7


async def test_two_keys_for_one_order_cannot_refund_it_past_its_cap(acme, policy):
    policy(capped("reference"))
    assert (await acme.propose("a", amount_minor=6000, reference="Order 7")).status_code == 202
    respelt = {"action": "credit", "params": params(6000), "reference": " or\u00adder  7\u200b"}
    assert (await acme.submit("b", respelt)).status_code == 403
    assert (await acme.propose("c", amount_minor=1)).status_code == 403
    assert (await acme.propose("d", amount_minor=6000, reference="order 8")).status_code == 202
    assert (await acme.propose("a", amount_minor=6000, reference="Order 7")).status_code == 202
    assert (await acme.propose("e", amount_minor=4000, reference="order 7")).status_code == 202


async def test_each_tenant_and_proposer_has_its_own_and_a_new_key_has_no_new_one(shared, http, acme, policy):
    policy(capped("proposer"))
    statuses = []
    async with open_engine(shared) as engine:
        for n, (tenant, name) in enumerate(
            [(acme, "a"), (acme, "a"), (acme, "b"), (await new_tenant(shared, http), "a")]
        ):
            tenant.keys["proposer"] = await create_key(engine, tenant.name, "proposer", name)
            statuses.append((await tenant.propose(f"k{n}", amount_minor=10_000)).status_code)
    assert statuses == [202, 403, 202, 202]


async def test_a_refusal_frees_what_it_reserved_once(acme, policy):
    policy(capped("tenant").replace("}]", "}, {id: count, per: tenant, max_count: 1, period: day}]", 1))
    for _ in range(2):
        assert (await acme.credit("a", amount_minor=10_000, account="nobody"))["status"] == "refused"
    assert (await acme.credit("b", amount_minor=9000))["status"] == "fulfilled"
    assert [(await acme.propose(f"k{n}", amount_minor=n)).json()["rule"] for n in (1001, 1)] == ["cap", "count"]


async def test_a_reservation_is_kept_while_the_outcome_is_unknown(settings):
    settings.policy_file.write_text(capped("tenant"))
    async with served(settings, ["gateway"]) as acme:
        assert [(await acme.propose(key, amount_minor=10_000)).status_code for key in "ab"] == [202, 403]


async def test_naming_no_amount_dodges_no_cap_and_no_approval(acme, policy):
    note = {"action": "send_note", "params": {"to": "bob"}}
    for rule, text in [
        ("@default", capped("tenant")),
        ("ask", "rules: [{id: ask, up_to: 9 EUR, then: ask}, {id: all, then: allow}]"),
    ]:
        policy(text)
        assert (await acme.submit(rule, note)).json()["rule"] == rule


async def test_shadow_verdicts_count_against_budgets_of_their_own(acme, policy):
    policy("shadow: [credits]\n" + capped("tenant"))
    assert [(await acme.credit(key, amount_minor=10_000))["decision"]["verdict"] for key in "ab"] == ["allow", "deny"]
    policy(capped("tenant"))
    assert (await acme.credit("live", amount_minor=10_000))["status"] == "fulfilled"
