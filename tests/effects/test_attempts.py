import asyncio
import importlib.util
import json
import re

import httpx
import pytest
from asyncpg import CheckViolationError
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, Refused, running
from counterfoil.consumers.effects import Desk, Dispatcher, Receipt, Unknown, list_holds, schedule
from counterfoil.contracts import CounterfoilError, Message, Refusal
from counterfoil.outbox import EnqueueError, enqueue
from counterfoil.runtime import Supervisor, ensure_topics
from tests.support import bank
from tests.support.bank import BrieflyKeyedPayout, KeyedPayout, Payout, provider_of, reached, scheduled
from tests.support.kafka import header, read_topic
from tests.support.processes import ROOT, command
from tests.support.services import sql
from tests.support.shop import rows
from tests.support.waiting import eventually

AFTER, BEFORE = "times_out_after_applying", "times_out_before_applying"
LOOKED_UP = ["DISPATCHING", "UNKNOWN", "RECONCILING", "RECONCILED"]
deduplicating = pytest.mark.parametrize("faulty", [True], indirect=True)


async def outcome(settings, engine, effect=None, provider=bank.bank):
    id = await scheduled(engine, effect)
    async with running(provider, settings=settings, relay=False):
        return await reached(engine, id)


def counts(faulty):
    return len(faulty.requests), len(faulty.effects)


@pytest.mark.parametrize(
    ("script", "lags", "end", "requests", "effects"),
    [
        (["normal"], False, "SUCCEEDED", 1, 1),
        (["refuses"], False, "REFUSED", 1, 0),
        ([AFTER], False, "SUCCEEDED", 1, 1),
        ([AFTER], True, "HELD", 1, 1),
        ([BEFORE], True, "HELD", 1, 0),
        ([BEFORE], False, "SUCCEEDED", 2, 1),
        ([BEFORE, "refuses"], False, "REFUSED", 2, 0),
        ([BEFORE] * 9, False, "HELD", 3, 0),
    ],
)
async def test_only_confirmed_not_applied_permits_a_resend(
    settings, engine, faulty, script, lags, end, requests, effects
):
    faulty.script(*script)
    faulty.look_up_lags = lags
    assert ((await outcome(settings, engine))[-1], *counts(faulty)) == (end, requests, effects)
    assert len({request.key for request in faulty.requests}) == 1


async def test_a_finding_does_not_settle_a_send_that_its_author_had_not_seen(settings, engine, faulty):
    faulty.script(*[BEFORE] * 3)
    await outcome(settings, engine)
    (hold,) = await list_holds(engine)
    with pytest.raises(CounterfoilError, match="sent again since"):
        await Desk(engine).resolve(hold.id, applied=False, actor="operator", reason="not on the statement", sends=2)
    assert await list_holds(engine) == [hold]


async def test_calls_stop_while_outcomes_cannot_be_saved_and_none_is_repeated(engine, faulty):
    ids = [await scheduled(engine, bank.SlowPayout(), f"k{number}") for number in range(12)]
    await rows(engine, "ALTER TABLE counterfoil.effects ADD CONSTRAINT unsaved CHECK (state <> 'succeeded')")
    dispatcher, failures = Dispatcher(provider_of(concurrency=2), Desk(engine, lease_s=60)), 0
    async with bank.connected():
        while failures < 15:
            try:
                await dispatcher.step()
            except CheckViolationError:
                failures += 1
        assert len(faulty.requests) <= 6
        await rows(engine, "ALTER TABLE counterfoil.effects DROP CONSTRAINT unsaved")
        async with Supervisor([dispatcher]):
            assert [await reached(engine, id) for id in ids] == [["DISPATCHING", "SUCCEEDED"]] * 12
    assert counts(faulty) == (12, 12)


@deduplicating
async def test_a_provider_that_still_honours_the_key_permits_a_resend(settings, engine, faulty):
    faulty.script(AFTER)
    assert (await outcome(settings, engine, KeyedPayout(), provider_of(look_up=None)))[-1] == "SUCCEEDED"
    assert counts(faulty) == (2, 1)


@deduplicating
async def test_a_key_that_may_have_expired_permits_none(settings, engine, faulty):
    async def forgetful(payout, attempt):
        faulty.expire_keys()
        return await bank.find(payout, attempt)

    faulty.script(AFTER)
    faulty.look_up_lags = True
    assert await outcome(settings, engine, BrieflyKeyedPayout(), provider_of(look_up=forgetful)) == [*LOOKED_UP, "HELD"]
    assert counts(faulty) == (1, 1)


async def test_a_key_that_expires_while_its_resend_waits_permits_none(settings, engine, faulty):
    class Patient(KeyedPayout, type="payout.keyed"):
        terms = bank.Terms(deadline_s=0.5, first_retry_s=3600, remembers_key=KeyedPayout.terms.remembers_key)

    faulty.script(AFTER)
    id = await scheduled(engine, Patient())
    async with running(provider_of(look_up=None), settings=settings, relay=False):
        await reached(engine, id, "RECONCILED")
        await sql(settings, "UPDATE counterfoil.effects SET due_at = now(), first_sent_at = now() - interval '1 hour'")
        assert (await reached(engine, id))[-1] == "HELD"
    assert counts(faulty) == (1, 1)


@deduplicating
@pytest.mark.parametrize(
    ("first", "lag_ends", "end"), [(AFTER, False, "HELD"), (AFTER, True, "SUCCEEDED"), (BEFORE, True, "REFUSED")]
)
async def test_the_refusal_of_a_resend_does_not_settle_an_earlier_unknown(
    settings, engine, faulty, first, lag_ends, end
):
    async def lagging(payout, attempt):
        faulty.look_up_lags = attempt.number == 1 or not lag_ends
        return await bank.find(payout, attempt)

    faulty.script(first, "refuses")
    assert (await outcome(settings, engine, KeyedPayout(), provider_of(look_up=lagging)))[-1] == end
    assert len(faulty.requests) == 2


async def test_an_error_is_unknown_and_is_looked_up_only_after_the_deadline(settings, engine, faulty):
    async def failing(payout, attempt):
        await bank.send(payout, attempt)
        raise httpx.ReadError("reset for ada@example.com \0 at http://me:hunter2@bank/pay?key=hunter2")

    async def wrong(payout, attempt):
        raise Refused("a look-up cannot refuse")

    assert await outcome(settings, engine, provider=provider_of(failing, wrong)) == [*LOOKED_UP, "HELD"]
    ((sent, unknown, looked_up, *_),) = [hold.evidence for hold in await list_holds(engine)]
    assert (looked_up.at - sent.at).total_seconds() >= 0.9 and "reset for [email]" in unknown.detail
    assert unknown.detail.endswith("http://bank/pay?[query]")


async def test_a_look_up_that_fails_is_tried_again(settings, engine, faulty):
    failures = [OSError("down")] * 2

    async def flaky(payout, attempt):
        if failures:
            raise failures.pop()
        return await bank.find(payout, attempt)

    faulty.script(AFTER)
    seen = await outcome(settings, engine, provider=provider_of(look_up=flaky))
    assert (seen.count("LOOK_UP_FAILED"), seen[-1], *counts(faulty)) == (2, "SUCCEEDED", 1, 1)


async def test_a_result_that_cannot_be_stored_is_still_a_success(settings, engine, faulty):
    async def odd(payout, attempt):
        return {"raw": object()}

    assert await outcome(settings, engine, provider=provider_of(odd)) == ["DISPATCHING", "SUCCEEDED"]


async def test_concurrency_is_bounded_and_a_shutdown_waits_for_calls(settings, engine, faulty):
    in_flight, most = set(), []

    async def slow(payout, attempt):
        in_flight.add(attempt.key)
        most.append(len(in_flight))
        await asyncio.sleep(0.1)
        in_flight.remove(attempt.key)

    async def busy():
        return len(most) > 6

    for n in range(30):
        await scheduled(engine, operation=f"k{n}")
    async with running(provider_of(slow, concurrency=3), settings=settings, relay=False):
        await eventually(busy)
    states = dict(await sql(settings, "SELECT state, count(*) FROM counterfoil.effects GROUP BY 1"))
    assert (max(most), states) == (3, {"succeeded": len(most), "scheduled": 30 - len(most)})


async def test_an_effect_exists_once_and_only_if_its_transaction_commits(settings, engine):
    async with engine.connect() as connection:
        await connection.begin()
        await schedule(connection, Payout(), operation="rolled back")
    assert await scheduled(engine) == await scheduled(engine) != await scheduled(engine, tenant="globex")
    with pytest.raises(EnqueueError, match="another payload"):
        await scheduled(engine, Payout(amount_minor=1))
    assert await sql(settings, "SELECT operation FROM counterfoil.effects") == [("k",), ("k",)]


async def test_a_listener_schedules_an_effect_and_another_gets_its_outcome(settings, engine, faulty):
    class Invoiced(Message, type="invoiced"):
        amount_minor: int

    billing, told = Consumer("billing"), []

    @billing.listener
    async def pay(invoiced: Invoiced, session: AsyncSession, delivery: Delivery):
        await schedule(session, Payout(amount_minor=invoiced.amount_minor), operation=delivery.operation)

    @billing.listener
    async def hear(answer: Receipt[Payout] | Refusal[Payout], delivery: Delivery):
        told.append((delivery.tenant, delivery.in_reply_to, answer.request.amount_minor, getattr(answer, "code", None)))

    async def both():
        return len(told) == 2

    faulty.behaviour = lambda request: "refuses" if b"2" in request.body else "normal"
    await ensure_topics(settings, billing.all_topics)
    async with engine.begin() as connection:
        for amount in (1, 1, 2):
            await enqueue(connection, Invoiced(amount_minor=amount), tenant="acme", operation=f"k{amount}")
    async with running(billing, bank.bank, settings=settings):
        await eventually(both)
    assert (sorted(told), counts(faulty)) == ([("acme", "k1", 1, None), ("acme", "k2", 2, "declined")], (2, 1))


async def test_an_operator_rechecks_or_resolves_a_hold_and_cannot_retry_it(settings, engine, faulty):
    faulty.script(AFTER, AFTER, BEFORE)
    faulty.look_up_lags = True
    await ensure_topics(settings, ["payout.receipts"])
    async with running(bank.bank, settings=settings):
        ids = []
        for operation in ("found", "applied", "not applied"):
            ids.append(await scheduled(engine, operation=operation))
            await eventually(lambda: asyncio.sleep(0, len(faulty.requests) == len(ids)))
        for id in ids:
            await reached(engine, id, "HELD")
        listed = json.loads((await command(settings, "holds", "list", "--json")).stdout)
        assert [[each["stage"] for each in hold["evidence"]] for hold in listed] == [[*LOOKED_UP, "HELD"]] * 3
        assert "not found on a replica" in (await command(settings, "holds", "list")).stdout

        faulty.look_up_lags = False
        await command(settings, "holds", "recheck", ids[0])
        assert "--reason" in (await command(settings, "holds", "resolve", ids[1], "--applied", code=1)).stderr
        for id, finding in zip(ids[1:], ("--applied", "--not-applied"), strict=True):
            await command(settings, "holds", "resolve", id, finding, "--reason=the statement", "--by=ops")
        assert (
            "not held"
            in (await command(settings, "holds", "resolve", ids[2], "--applied", "--reason=x", code=1)).stderr
        )
        receipts = await read_topic(settings, "payout.receipts", 3)
    assert {header(each, "ce_inreplyto"): header(each, "ce_type") for each in receipts} == {
        "found": "payout.applied",
        "applied": "payout.applied",
        "not applied": "payout.refused",
    }
    resolutions = "SELECT actor, detail FROM counterfoil.effect_events WHERE stage = 'RESOLVED' ORDER BY id"
    assert await sql(settings, resolutions) == [
        ("cli:ops", "applied: the statement"),
        ("cli:ops", "not applied: the statement"),
    ]
    assert counts(faulty) == (3, 2)


@deduplicating
async def test_the_manuals_example_pays(settings, engine, faulty, tmp_path):
    (file := tmp_path / "payouts.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/effects.md").read_text(), re.S)[0]
    )
    payouts = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("payouts", file))
    spec.loader.exec_module(payouts)
    await ensure_topics(settings, payouts.bank.all_topics)
    async with AsyncSession(engine) as session, session.begin():
        await payouts.pay(session, 42, "alice", 2500)
    async with running(payouts.bank, settings=settings):
        (record,) = await read_topic(settings, "payout.receipts", 1)
    assert Receipt[payouts.Payout].from_wire(record.value).result == {"id": f"effect-{faulty.effects[0].key}"}


@pytest.mark.parametrize("answer", [False, httpx.Response(500), Unknown(OSError("odd"))])
async def test_a_call_that_returns_no_result_has_not_succeeded(settings, engine, faulty, answer):
    async def careless(payout, attempt):
        return answer

    assert await outcome(settings, engine, provider=provider_of(careless, None)) == [*LOOKED_UP, "HELD"]


async def test_an_effect_that_nobody_serves_shows_and_can_be_settled(settings, engine):
    id = await scheduled(engine)
    stalled = await command(settings, "status", "--json", "--stall-timeout", "0.3", code=1)
    assert "payout effects makes no progress" in stalled.stderr
    (counted,) = json.loads(stalled.stdout)["databases"]["main"]["effects"]
    assert (counted["type"], counted["state"], counted["count"]) == ("payout", "scheduled", 1)
    assert [each.id for each in await list_holds(engine, waiting=True)] == [id]
    await command(settings, "holds", "resolve", id, "--not-applied", "--reason=withdrawn")
    assert await bank.stages(engine, id) == ["RESOLVED", "REFUSED"]
