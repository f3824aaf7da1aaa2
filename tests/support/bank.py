"""Effects on the faulty provider at BANK_URL, and the actions that release them."""

import os
from contextlib import asynccontextmanager
from datetime import timedelta

import httpx

from counterfoil.consumers import Refused
from counterfoil.consumers.effects import (
    Applied,
    Attempt,
    Effect,
    Failed,
    Indeterminate,
    NotApplied,
    NotSent,
    Pending,
    Provider,
    Terms,
    evidence_of,
    schedule,
)
from counterfoil.gateway import Facts, action
from counterfoil.runtime import connect
from tests.support.waiting import eventually

QUICK = {"deadline_s": 1, "first_retry_s": 0.05, "max_sends": 3}


class Payout(Effect, type="payout", replies="payout.receipts"):
    """Its provider promises nothing about keys."""

    terms = Terms(**QUICK)

    amount_minor: int = 100


class KeyedPayout(Payout, type="payout.keyed"):
    terms = Terms(**QUICK, remembers_key=timedelta(hours=1))


class BrieflyKeyedPayout(Payout, type="payout.briefly"):
    terms = Terms(**QUICK, remembers_key=timedelta(seconds=2))


class SlowPayout(Payout, type="payout.slow"):
    terms = Terms(deadline_s=60)


clients = []


@asynccontextmanager
async def connected():
    async with httpx.AsyncClient(base_url=os.environ["BANK_URL"], timeout=None, verify=False, trust_env=False) as http:
        clients.append(http)
        yield


async def send(payout, attempt):
    headers = {"Idempotency-Key": attempt.key, "Deadline": attempt.deadline_at.isoformat()}
    answer = await clients[-1].post("/payouts", json=payout.model_dump(), headers=headers)
    if answer.status_code == 402:
        raise Refused("the bank said no", code="declined")
    if answer.status_code == 429:
        return NotSent("HTTP 429")
    if answer.status_code == 202:
        return Pending()
    return answer.raise_for_status().json()


async def find(_, attempt):
    answer = await clients[-1].get(f"/payouts/{attempt.key}")
    if answer.status_code == 202:
        return Pending()
    if answer.status_code == 402:
        return Failed("the bank returned it", code="returned")
    if answer.status_code == 404:
        return NotApplied() if answer.json()["confirmed"] else Indeterminate("not found on a replica")
    return Applied(answer.raise_for_status().json())


def provider_of(call=send, look_up=find, **options):
    provider = Provider("bank", lifespan=connected, **options)
    for model in (Payout, KeyedPayout, BrieflyKeyedPayout, SlowPayout):
        for register, function in filter(all, [(provider.call, call), (provider.look_up, look_up)]):
            register(_typed(model, function))
    return provider


def _typed(model, function):
    async def typed(payout: model, attempt: Attempt):
        return await function(payout, attempt)

    return typed


bank = provider_of()


def _facts(payout):
    return Facts(amount_minor=payout.amount_minor, currency="EUR")


@action(group="payouts", facts=_facts)
def pay_out(payout: Payout) -> Payout:
    return payout


@action(group="payouts", facts=_facts)
def pay_out_keyed(payout: KeyedPayout) -> KeyedPayout:
    return payout


async def scheduled(engine, effect=None, operation="k", **options):
    async with engine.begin() as connection:
        return await schedule(connection, effect or Payout(), operation=operation, **options)


async def stages(engine, id):
    async with connect(engine) as driver:
        return [each.stage for each in (await evidence_of(driver, [id]))[id]]


async def reached(engine, id, *wanted):
    """Its stages, once the last is one of these or, given none, an end."""

    async def there():
        seen = await stages(engine, id)
        return seen and seen[-1] in (wanted or ("SUCCEEDED", "REFUSED", "DENIED", "HELD")) and seen

    return await eventually(there, f"effect {id}")
