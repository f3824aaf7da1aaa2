"""A form that is submitted twice reports the real outcome, whether the requests are sequential or concurrent."""

import asyncio

from tests.console import scenes
from tests.console.visitor import Visitor

NOT_DONE = "was not done"


async def test_repeated_approval_reports_payment_and_opposite_decision_changes_nothing(acme, signed_in):
    intent = await scenes.awaiting(acme)
    visitor = await signed_in(acme.keys["approver"])
    page = await visitor.get("/approvals")
    for result in await asyncio.gather(*(visitor.submit(page, "/approve") for _ in range(2))):
        assert result.status == 200 and NOT_DONE not in result
    assert (await acme.outcome(intent["id"]))["receipt"]["balance_minor"] == 75_000

    repeated = await visitor.submit(page, "/approve")
    assert repeated.status == 200 and "large was already approved, and is fulfilled" in repeated
    rejected = await visitor.submit(page, "/reject", reason="too late")
    assert rejected.status == 409 and "large was already approved, and is fulfilled" in rejected


async def test_repeated_approval_of_refused_credit_reports_refusal(acme, signed_in):
    intent = await scenes.awaiting(acme, account="nobody")
    visitor = await signed_in(acme.keys["approver"])
    await visitor.submit(page := await visitor.get("/approvals"), "/approve")
    await acme.outcome(intent["id"])
    repeated = await visitor.submit(page, "/approve")
    assert repeated.status == 409 and "large was already approved, and is refused" in repeated


async def test_repeated_rejection_and_cancellation_report_first_outcome(acme, signed_in):
    for role, action, outcome in [("approver", "/reject", "rejected"), ("operator", "/cancel", "cancelled")]:
        await scenes.awaiting(acme, role)
        visitor = await signed_in(acme.keys[role])
        await visitor.submit(page := await visitor.get("/approvals"), action, reason="a mistake")
        repeated = await visitor.submit(page, action, reason="a mistake")
        assert repeated.status == 200 and f"{role} was already {outcome}, and nothing was released" in repeated


async def test_repeated_resolution_reports_recorded_finding(acme, signed_in):
    await scenes.held(acme)
    visitor = await signed_in(acme.keys["operator"])
    page, form = await visitor.get("/holds"), {"finding": "applied", "reason": "on the statement"}
    results = await asyncio.gather(*(visitor.submit(page, "/resolve", **form) for _ in range(3)))
    assert [result.status for result in results] == [200] * 3
    assert "payout was already resolved as applied" in await visitor.submit(page, "/resolve", **form)
    for action in ("/resolve", "/recheck"):
        opposite = await visitor.submit(page, action, **form | {"finding": "not applied"})
        assert opposite.status == 409 and "payout was already resolved as applied" in opposite
    assert (await visitor.get("/audit")).text.count("Hold resolved") == 1


async def test_repeated_shadow_review_reports_recorded_review(acme, signed_in):
    await scenes.shadowed(acme)
    visitor = await signed_in(acme.keys["approver"])
    await visitor.submit(page := await visitor.get("/shadow"), "/review", happened="yes")
    for happened, expected_status in [("yes", 200), ("no", 409)]:
        repeated = await visitor.submit(page, "/review", happened=happened)
        assert repeated.status == expected_status and "invoice was already reviewed: the gateway agreed" in repeated


async def test_repeated_sign_in_and_sign_out_report_no_error(acme, http):
    visitor = Visitor(http)
    form = await visitor.get("/sign-in")
    for _ in range(2):
        page = await visitor.submit(form, "/sign-in", key=acme.keys["approver"].key)
        assert page.status == 200 and "Overview" in page
    assert (await visitor.submit(form, "/sign-in", key=acme.keys["operator"].key)).status == 403
    for _ in range(2):
        signed_out = await visitor.submit(page, "/sign-out")
        assert "Sign in" in signed_out and NOT_DONE not in signed_out
