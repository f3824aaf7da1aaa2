"""A consumer's Kafka group belongs to one database."""

from secrets import token_hex

import pytest
from pydantic import SecretStr

from counterfoil.consumers import RegistrationError, running
from counterfoil.consumers.admin import retire_consumer, seek
from counterfoil.consumers.registry import register_names
from counterfoil.consumers.workers import gate
from counterfoil.outbox import Relay
from counterfoil.runtime import LIBRARY_SCHEMA, Supervisor, open_engine
from counterfoil.system import migrate
from tests.support.kafka import publish, read_topic
from tests.support.sending import commit, orders
from tests.support.shop import (
    billing,
    caught_up,
    deliver,
    effects,
    move_group,
    numbered,
    prepare,
    recorder,
    rows,
    why_stopped,
)
from tests.support.waiting import eventually

pytestmark = pytest.mark.usefixtures("shop")


@pytest.fixture
def other_settings(servers, settings):
    return settings.model_copy(update={"database_url": SecretStr(servers.create_database(f"other{token_hex(6)}"))})


@pytest.fixture
async def other_engine(other_settings):
    async with open_engine(other_settings) as engine:
        await LIBRARY_SCHEMA.migrate(engine)
        await prepare(engine, other_settings)
        yield engine


async def copy_database_identity(source_engine, target_engine):
    """Make the target what a restore of a backup from before the consumer's first run would be."""
    for name, applied_at in await rows(source_engine, "TABLE counterfoil.migrations"):
        await rows(target_engine, "UPDATE counterfoil.migrations SET applied_at = $2 WHERE name = $1", name, applied_at)


async def test_second_database_is_rejected_at_migrate_and_at_start(engine, settings, other_engine, other_settings):
    await migrate(settings, [billing])
    with pytest.raises(RegistrationError, match=r"(?s)belongs to another database.*migrate --take-over"):
        await migrate(other_settings, [billing])
    await deliver(engine, settings, billing, *numbered(0))
    with pytest.raises(RegistrationError, match="belongs to another database"):
        async with running(billing, settings=other_settings):
            pass
    assert await rows(other_engine, "TABLE counterfoil.consumers") == []


async def test_relay_of_second_database_publishes_nothing_if_check_outlasts_start(
    settings, other_engine, other_settings, monkeypatch
):
    monkeypatch.setattr(gate, "STARTUP_TIMEOUT_S", 0)
    await migrate(settings, [billing])
    await commit(other_engine, orders("staging", 1))
    async with running(billing, settings=other_settings) as supervisor:

        async def has_relay_failed_twice():
            return supervisor.failures["relay"] >= 2

        await eventually(has_relay_failed_twice)
        assert "belongs to another database" in supervisor.problems["relay"]
    assert await read_topic(settings, "orders") == []


async def test_standalone_relay_publishes_nothing_until_consumer_of_foreign_group_is_retired(
    engine, settings, other_engine, other_settings
):
    await register_names(other_engine, other_settings, [billing])
    await commit(other_engine, orders("staging", 1))
    async with running(billing, settings=settings), Supervisor([Relay(other_engine, other_settings)]) as supervisor:

        async def has_failed_twice_or_published():
            return supervisor.failures["relay"] >= 2 or await read_topic(settings, "orders")

        await eventually(has_failed_twice_or_published)
        assert await read_topic(settings, "orders") == []
        assert "belongs to another database" in supervisor.problems["relay"]
        await caught_up(engine, settings)
        await retire_consumer(other_engine, other_settings, "billing")
        await eventually(lambda: effects(engine))


async def test_relay_ignores_foreign_group_of_same_name_that_reads_other_topics(settings, other_engine, other_settings):
    await migrate(settings, [billing])
    staging = other_settings.model_copy(update={"topic_prefix": settings.topic_prefix + "staging."})
    await migrate(staging.model_copy(update={"group_prefix": settings.group_prefix + "staging."}), [billing])
    await commit(other_engine, orders("staging", 1))
    async with Supervisor([Relay(other_engine, staging)]):
        await eventually(lambda: read_topic(staging, "orders"))


async def test_take_over_moves_empty_group_and_stops_partitions_that_it_has_read(
    engine, settings, other_engine, other_settings
):
    async with running(billing, settings=settings):
        await publish(settings, "orders", *numbered(0))
        await caught_up(engine, settings)
        with pytest.raises(RegistrationError, match="has members"):
            await migrate(other_settings, [billing], take_over=True)
    await migrate(other_settings, [billing], take_over=True)
    with pytest.raises(RegistrationError, match="belongs to another database"):
        await migrate(settings, [billing])
    async with running(billing, settings=other_settings):
        assert "group is at offset 1" in await why_stopped(other_engine, other_settings)
    assert await effects(other_engine) == []


async def test_copy_from_before_first_run_recovers_start_offsets(engine, settings, other_engine, other_settings):
    consumer = recorder(start="now")
    await deliver(engine, settings, consumer, *numbered(0))
    await deliver(engine, settings, consumer, *numbered(1))
    await copy_database_identity(engine, other_engine)
    await migrate(other_settings, [consumer])
    async with running(consumer, settings=other_settings):
        assert "group is at offset 2" in await why_stopped(other_engine, other_settings)
        await seek("billing", other_engine, other_settings, "position")
        await caught_up(other_engine, other_settings)
    assert await effects(other_engine) == await effects(engine) == ["a-1"]


async def test_offsets_without_owner_are_accepted_only_by_database_that_may_have_committed_them(engine, settings):
    await publish(settings, "orders", *numbered(0))
    await move_group(settings, 1)
    with pytest.raises(RegistrationError, match="another database or program"):
        await migrate(settings, [billing])
    await rows(engine, "UPDATE counterfoil.migrations SET applied_at = '2026-01-01' WHERE name < '0007'")
    await migrate(settings, [billing])
    async with running(billing, settings=settings):
        assert "group is at offset 1" in await why_stopped(engine, settings)
