"""Pruning forgets identities, and never lets one be applied again or a new one be dropped."""

from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.consumers import running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters, rebuild, replay, retry_dead_letters, seek
from tests.support.kafka import event, publish
from tests.support.shop import (
    caught_up,
    dead_letters,
    deliver,
    effects,
    finish,
    make_topic_again,
    move_group,
    numbered,
    order,
    recorder,
    rows,
    why_stopped,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")

HOUR = timedelta(hours=1)
OLD = order("a", 0, partition=0)
OLD["headers"].append(("ce_time", (datetime.now(UTC) - 3 * HOUR).isoformat().encode()))


async def prune(engine, settings, consumer):
    await rows(engine, "UPDATE counterfoil.inbox SET handled_at = now() - interval '2 hours'")

    async def pruned():
        return not await rows(engine, "SELECT FROM counterfoil.inbox WHERE outcome = 'applied'")

    async with running(consumer, settings=settings):
        await eventually(pruned)


async def test_nothing_pruned_is_applied_again_by_rewind_replay_or_resend(engine, settings):
    forgetful = recorder(retention=HOUR)
    await deliver(engine, settings, forgetful, OLD, *numbered(1, 1))
    await prune(engine, settings, forgetful)
    await move_group(settings, 0)
    await deliver(engine, settings, forgetful, *numbered(2), OLD)
    assert (await finish(replay(forgetful, engine, settings, start="beginning"))).tally.expired == 2
    assert await effects(engine) == ["a-0", "a-1", "a-2"]
    assert [letter.cause for letter in await dead_letters(engine)] == ["older_than_retention"]
    assert await retry_dead_letters(engine, Selection(owner="billing")) == []


async def test_a_parked_operation_keeps_its_identity_however_old(engine, settings):
    forgetful = recorder(retention=HOUR)
    await deliver(engine, settings, forgetful, *numbered(1), event("order", "b-1", b"{"))
    await prune(engine, settings, forgetful)
    await deliver(engine, settings, forgetful, order("b", 1))
    assert await effects(engine) == ["a-1"]


@pytest.mark.parametrize("outgrown", ["before it is noticed", "while it is stopped"])
async def test_a_topic_made_again_loses_nothing_to_the_old_pruning_mark(engine, settings, outgrown):
    forgetful, new = recorder(retention=HOUR), numbered(10, 11, 12)
    await deliver(engine, settings, forgetful, *numbered(0, 1))
    await prune(engine, settings, forgetful)
    await make_topic_again(settings)
    await publish(settings, "orders", *(new if outgrown == "before it is noticed" else []))
    async with running(forgetful, settings=settings):
        assert "recreated" in await why_stopped(engine, settings)
        await publish(settings, "orders", *new)
        await seek("billing", engine, settings, "beginning")
        await caught_up(engine, settings)
    assert await effects(engine) == ["a-0", "a-1", "a-10", "a-11", "a-12"]


async def test_a_rebuild_after_pruning_gives_the_same_projection(engine, settings):
    view = recorder(picky=True, projection=True, retention=HOUR)
    winners = order("winner", 1, operation="p", partition=2), order("winner", 2, operation="q", partition=0)
    losers = order("loser", 1, operation="p", partition=0), order("loser", 2, operation="q", partition=2)
    await deliver(engine, settings, view, OLD, *winners, order("refused", 1, "refuse"))
    await deliver(engine, settings, view, *losers)
    await prune(engine, settings, view)
    await deliver(engine, settings, view, OLD)
    assert await dismiss_dead_letters(engine, Selection(cause="older_than_retention"), "a late resend")
    await finish(rebuild(recorder(projection=True), engine, settings))
    assert sorted(await effects(engine)) == ["a-0", "winner-1", "winner-2"]
