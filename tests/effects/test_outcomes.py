"""`NotSent`, `Pending`, `Failed`, `Mismatch`, `watch_s` and the rate limit, through a desk with the send log."""

from types import SimpleNamespace

import pytest

from counterfoil.consumers import ListenerError
from counterfoil.consumers.effects import (
    Applied,
    Dispatcher,
    Failed,
    Indeterminate,
    Mismatch,
    NotApplied,
    NotSent,
    Pending,
    Unknown,
    open_desk,
    open_unlogged_period,
    rate_limit,
)
from counterfoil.consumers.effects.progress import MAX_LOOK_UPS
from counterfoil.runtime import transaction
from tests.support.backups import dump_database, restore_database
from tests.support.bank import KeyedPayout, SlowPayout, provider_of, scheduled, stages
from tests.support.waiting import eventually

TYPES = ["payout", "payout.keyed", "payout.slow"]
WATCHED = Applied(watch_s=86_400)
NOT_SENT = NotSent("HTTP 429")
FAILED = Failed("the account is closed", code="returned")


@pytest.fixture
async def desk(settings, engine):
    async with open_desk(settings.model_copy(update={"lease_s": 60})) as desk:
        yield desk


async def execute_sql(desk, query):
    async with transaction(desk.engine) as connection:
        return [tuple(row) for row in await connection.fetch(query)]


async def claim_without_delay(desk):
    await execute_sql(desk, "UPDATE counterfoil.effects SET due_at = now()")
    return await desk.claim(TYPES, 1, "worker")


async def report_outcomes(desk, *outcomes):
    """Complete one task with each outcome, and return the tasks."""
    tasks = []
    for outcome in outcomes:
        (task,) = await eventually(lambda: claim_without_delay(desk), "a task")
        assert await desk.complete({(task.id, task.fence): outcome}, "worker") == {task.id}
        assert await desk.complete({(task.id, task.fence): outcome}, "worker") == set()
        tasks.append(task)
    return tasks


async def get_state_and_receipt_count(desk):
    (row,) = await execute_sql(desk, "SELECT state, (SELECT count(*) FROM counterfoil.outbox) FROM counterfoil.effects")
    return row


async def test_not_sent_uses_no_send_and_backs_off(desk, engine):
    delay_query = """
    SELECT date_part('epoch', due_at - (SELECT max(at) FROM counterfoil.effect_events)), in_doubt, first_sent_at
    FROM counterfoil.effects
    """
    await scheduled(engine, SlowPayout())
    tasks = await report_outcomes(desk, *[NOT_SENT] * 7)
    ((delay_s, in_doubt, first_sent_at),) = await execute_sql(desk, delay_query)
    assert (32 <= delay_s <= 64, in_doubt, first_sent_at) == (True, False, None)
    tasks += await report_outcomes(desk, NotSent("HTTP 429", retry_after_s=1000))
    assert await execute_sql(desk, delay_query) == [(1000, False, None)]
    tasks += await report_outcomes(desk, Applied())
    assert {(task.kind, task.attempt) for task in tasks} == {("call", 1)}


async def test_not_sent_resend_leaves_earlier_send_in_doubt(desk, engine):
    await scheduled(engine, KeyedPayout())
    await report_outcomes(desk, Unknown("timeout"), Indeterminate("not found"), NOT_SENT)
    await execute_sql(desk, "UPDATE counterfoil.effects SET first_sent_at = first_sent_at - interval '1 hour'")
    assert (await claim_without_delay(desk), await get_state_and_receipt_count(desk)) == ([], ("held", 0))


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([Unknown("timeout"), *[NOT_SENT] * MAX_LOOK_UPS, Unknown("HTTP 500"), Applied()], ("succeeded", 1)),
        ([Pending(), Pending(), NotApplied(), *[Unknown("HTTP 500")] * MAX_LOOK_UPS], ("pending", 0)),
        ([Pending(), *[Indeterminate("not found")] * MAX_LOOK_UPS], ("held", 0)),
        ([Unknown("timeout"), Pending(), Applied()], ("succeeded", 1)),
        ([Pending(), FAILED], ("failed", 1)),
        ([Unknown("timeout"), FAILED], ("failed", 1)),
        ([Mismatch("amount")], ("held", 0)),
        ([Unknown("timeout"), Mismatch("amount")], ("held", 0)),
        ([WATCHED, WATCHED, NotApplied(), Pending(), Unknown("HTTP 500"), Mismatch("amount")], ("succeeded", 1)),
        ([WATCHED, WATCHED, FAILED], ("failed", 2)),
    ],
)
async def test_outcomes_lead_to_state_without_second_call(desk, engine, outcomes, expected):
    await scheduled(engine)
    tasks = await report_outcomes(desk, *outcomes)
    assert [task.kind for task in tasks] == ["call"] + ["look_up"] * (len(outcomes) - 1)
    assert await get_state_and_receipt_count(desk) == expected


async def test_effect_pending_too_long_is_held_and_recheck_does_not_resend_it(desk, engine):
    effect_id = await scheduled(engine, KeyedPayout())
    await report_outcomes(desk, Pending())
    await execute_sql(desk, "UPDATE counterfoil.effects SET accepted_at = now() - interval '61 days'")
    for outcome in (Pending(), NotApplied()):
        assert (await report_outcomes(desk, outcome))[0].kind == "look_up"
        assert await desk.recheck([effect_id], "operator") == [effect_id]


async def test_watch_survives_expired_lease_and_ends_with_confirmation_after_its_period(desk, engine):
    await scheduled(engine)
    await report_outcomes(desk, WATCHED)
    assert await desk.claim(TYPES, 1, "worker") == []
    (expired_task,) = await claim_without_delay(desk)
    await execute_sql(desk, "UPDATE counterfoil.effects SET watch_until = now()")
    await report_outcomes(desk, Unknown("HTTP 500"))
    assert await desk.complete({(expired_task.id, expired_task.fence): FAILED}, "worker") == set()
    await report_outcomes(desk, WATCHED)
    assert (await claim_without_delay(desk), await get_state_and_receipt_count(desk)) == ([], ("succeeded", 1))


@pytest.mark.parametrize(
    ("after_backup", "expected_task"),
    [
        ([NOT_SENT] * 4, ("call", 1)),
        ([NOT_SENT, NOT_SENT, Pending()], ("look_up", 1)),
        ([Unknown("timeout"), Indeterminate("not found"), NOT_SENT], ("look_up", 1)),
    ],
)
async def test_restore_counts_only_lost_sends_that_provider_may_have_processed(
    settings, desk, engine, after_backup, expected_task
):
    await scheduled(engine, KeyedPayout())
    dump = await dump_database(settings)
    await report_outcomes(desk, *after_backup)
    await restore_database(settings, dump)
    (task,) = await report_outcomes(desk, Applied())
    assert (task.kind, task.attempt) == expected_task


async def test_lost_late_failure_is_recorded_again(settings, desk, engine):
    effect_id = await scheduled(engine)
    await report_outcomes(desk, WATCHED)
    dump = await dump_database(settings)
    await report_outcomes(desk, FAILED)
    await restore_database(settings, dump)
    assert await claim_without_delay(desk) == []
    assert await stages(engine, effect_id) == ["DISPATCHING", "SUCCEEDED", "RESTORED", "REFUSED"]


@pytest.mark.parametrize(("outcome", "expected"), [(Pending(), ("pending", 0)), (WATCHED, ("succeeded", 1))])
async def test_unlogged_period_does_not_put_accepted_effect_in_doubt(desk, engine, outcome, expected):
    await scheduled(engine)
    (call,) = await report_outcomes(desk, outcome)
    async with transaction(engine) as connection:
        await open_unlogged_period(connection, call.first_sent_at)
    await report_outcomes(desk, Indeterminate("not found"))
    assert await get_state_and_receipt_count(desk) == expected


@pytest.mark.parametrize(("max_per_second", "expected_counts"), [(2, [2, 2, 4, 6]), (0.5, [1, 1, 1, 2])])
async def test_rate_limit_bounds_claims(desk, engine, monkeypatch, max_per_second, expected_counts):
    async def apply_payout(payout, attempt):
        return None

    for number in range(7):
        await scheduled(engine, SlowPayout(), f"k{number}")
    dispatcher, claim_counts = Dispatcher(provider_of(apply_payout, max_per_second=max_per_second), desk), []
    for now in (0, 0.9, 1, 2):
        monkeypatch.setattr(rate_limit, "time", SimpleNamespace(monotonic=lambda now=now: now))
        while await dispatcher.step():
            pass
        claim_counts.append(len(await execute_sql(desk, "SELECT FROM counterfoil.effects WHERE sends > 0")))
    assert claim_counts == expected_counts


@pytest.mark.parametrize("max_per_second", [0, float("nan"), float("inf")])
def test_invalid_rate_limit_is_rejected(max_per_second):
    with pytest.raises(ListenerError, match="max_per_second"):
        provider_of(max_per_second=max_per_second)


async def test_mismatch_of_watched_effect_is_recorded(desk, engine):
    await scheduled(engine)
    await report_outcomes(desk, WATCHED, Mismatch("several refunds have this key"))
    events = await execute_sql(desk, "SELECT stage, detail FROM counterfoil.effect_events ORDER BY id DESC LIMIT 1")
    assert events == [("LOOK_UP_FAILED", "the provider's record differs: several refunds have this key")]
    assert await get_state_and_receipt_count(desk) == ("succeeded", 1)
