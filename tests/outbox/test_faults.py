"""The relay against crashes, refusals and restores."""

import signal
import subprocess
from secrets import token_hex
from unittest.mock import Mock

import pytest
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from pydantic import SecretStr

from counterfoil.consumers import running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters, list_parked, retry_dead_letters, status
from counterfoil.contracts import Message
from counterfoil.local import LocalKafka, LocalPostgres
from counterfoil.outbox import Relay, parking, sender
from counterfoil.runtime import LIBRARY_SCHEMA, ensure_topics, open_admin, open_engine
from tests.support.kafka import data, read_topic
from tests.support.processes import counterfoil_process
from tests.support.sending import commit, drain, first_deliveries, orders, outbox_empties, sent
from tests.support.shop import dead_letters, rows
from tests.support.waiting import eventually


class Audit(Message, type="audit", key="subject"):
    subject: str | None
    number: int


async def create_topic(settings, name, configs):
    async with open_admin(settings) as admin:
        await admin.create_topics([NewTopic(settings.topic_prefix + name, 1, 1, topic_configs=configs)])
    await ensure_topics(settings, [name])


async def lift_size_limit(settings):
    async with open_admin(settings) as admin:
        name = settings.topic_prefix + "orders"
        await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, name, {"max.message.bytes": "1048588"})])


@pytest.mark.usefixtures("topic")
@pytest.mark.parametrize(("point", "copies"), [("relay.before_send", 1), ("relay.after_ack", 2)])
async def test_a_relay_killed_around_the_acknowledgement_loses_nothing(engine, settings, tmp_path, point, copies):
    await commit(engine, orders("a", 1, 2, 3))
    with counterfoil_process(settings, tmp_path, "relay", fault=point) as doomed:
        assert doomed.wait(60) == -signal.SIGKILL
    assert await rows(engine, "SELECT count(*) FROM counterfoil.outbox") == [(3,)]
    async with running(settings=settings):
        await outbox_empties(engine)
    assert await sent(settings) == {"a": [1, 2, 3] * copies}


@pytest.mark.usefixtures("topic")
async def test_sigterm_hands_the_lease_to_a_standby_without_waiting_for_it_to_expire(engine, settings, tmp_path, relay):
    with counterfoil_process(settings.model_copy(update={"lease_s": 3600}), tmp_path, "relay") as active:
        await commit(engine, orders("a", 1))
        await outbox_empties(engine)
        assert not await relay.step()
        assert (await status(engine, settings)).leases[0].holder.endswith(f":{active.pid}")
        active.send_signal(signal.SIGTERM)
        assert active.wait(60) == 0
    await commit(engine, orders("a", 2))
    await drain(relay)
    assert await sent(settings) == {"a": [1, 2]}


async def test_an_oversized_record_and_a_missing_topic_hold_up_only_their_own_keys(engine, settings):
    await create_topic(settings, "orders", {"max.message.bytes": "20000"})
    audits = [Audit(subject="s", number=n) for n in range(3)]
    middle = [*orders("big", 0), *orders("big", 1, note="x" * 30_000), *orders("big", 2), *audits[:2]]
    await commit(engine, [*orders("small", *range(200)), *middle, *orders("small", *range(200, 400))])
    async with running(settings=settings):
        await outbox_empties(engine)
        await commit(engine, [*orders("big", 3), audits[2], *orders("small", 400)])
        await outbox_empties(engine)
        assert await sent(settings) == {"small": list(range(401)), "big": [0]}
        parked = await list_parked(engine, Selection(), states=["retrying"])
        assert [(each.cause, each.behind) for each in parked] == [("MessageSizeTooLargeError", 2), ("missing_topic", 2)]

        await lift_size_limit(settings)
        await ensure_topics(settings, ["audit"])
        assert (await sent(settings, 405))["big"] == [0, 1, 2, 3]
        assert [data(record)["number"] for record in await read_topic(settings, "audit", 3)] == [0, 1, 2]


async def test_a_record_that_kafka_keeps_refusing_dies_until_retried_or_dismissed(engine, settings, monkeypatch):
    monkeypatch.setattr(parking, "ATTEMPTS", 1)
    await create_topic(settings, "orders", {"max.message.bytes": "20000"})
    for customer in "ab":
        await commit(engine, [*orders(customer, 1, note="x" * 30_000), *orders(customer, 2)])
    async with running(settings=settings):
        await outbox_empties(engine)
        first, second = await dead_letters(engine)
        assert await dismiss_dead_letters(engine, Selection([first.id]), "too big") == [first.id]
        assert await sent(settings, 1) == {"a": [2]}
        await lift_size_limit(settings)

        async def retried():
            await retry_dead_letters(engine, Selection([second.id]))
            return "b" in await sent(settings)

        await eventually(retried)
        assert await sent(settings, 3) == {"a": [2], "b": [1, 2]}


async def test_a_keyless_record_on_a_compacted_topic_is_parked_alone(engine, settings, relay):
    await create_topic(settings, "audit", {"cleanup.policy": "compact"})
    await commit(engine, [Audit(subject=None if n == 5 else str(n), number=n) for n in range(10)])
    await drain(relay)
    assert [data(record)["number"] for record in await read_topic(settings, "audit")] == [0, 1, 2, 3, 4, 6, 7, 8, 9]
    assert len(await list_parked(engine, Selection(), states=["retrying"])) == 1


@pytest.mark.usefixtures("topic")
async def test_a_page_full_of_refused_records_is_parked_without_trying_each(engine, settings, relay, monkeypatch):
    monkeypatch.setattr(sender, "SIFTING_S", 0.1)
    await create_topic(settings, "audit", {"cleanup.policy": "compact"})
    await commit(engine, [*orders("a", 1), *(Audit(subject=None, number=n) for n in range(3000)), *orders("a", 2)])
    await drain(relay)
    causes = dict(await rows(engine, "SELECT cause, count(*) FROM counterfoil.parked GROUP BY cause"))
    assert sum(causes.values()) == 3000 and causes["among_refused"] > 0
    assert await sent(settings) == {"a": [1, 2]}


@pytest.mark.usefixtures("topic")
async def test_the_producer_is_replaced_before_its_sequence_could_wrap(engine, settings, relay, monkeypatch):
    monkeypatch.setattr(sender, "_RECORDS_PER_PRODUCER", 3)
    built = Mock(wraps=sender.create_producer)
    monkeypatch.setattr(sender, "create_producer", built)
    for numbers in ([1, 2], [3, 4], [5, 6]):
        await commit(engine, orders("a", *numbers))
        await drain(relay)
    assert [(call.kwargs["acks"], call.kwargs["enable_idempotence"]) for call in built.call_args_list] == [
        ("all", True)
    ] * 2
    assert await sent(settings) == {"a": [1, 2, 3, 4, 5, 6]}


async def test_a_leaderless_partition_holds_up_only_itself(engine, settings, tmp_path):
    with LocalKafka(tmp_path / "kafka", brokers=3) as kafka:
        settings = settings.model_copy(update={"kafka_bootstrap": kafka.bootstrap, "replication_factor": 1})
        await ensure_topics(settings, ["orders"])
        customers = [f"c{n}" for n in range(12)]
        async with running(settings=settings):
            await commit(engine, [order for customer in customers for order in orders(customer, 1)])
            await outbox_empties(engine)
            kafka.kill_broker(2)
            for number in (2, 3):
                await commit(engine, [order for customer in customers for order in orders(customer, number)])
                await outbox_empties(engine)
            held = await list_parked(engine, Selection(), states=["retrying"])
            assert 0 < len(held) < len(customers)
            assert {(each.attempts, each.behind) for each in held} == {(0, 1)}
            kafka.start_broker(2)

            async def all_sent():
                return not (await status(engine, settings)).parked

            await eventually(all_sent)
            assert first_deliveries(await sent(settings, 36)) == {customer: [1, 2, 3] for customer in customers}


@pytest.mark.usefixtures("topic")
async def test_rows_dumped_unsent_are_published_from_a_new_cluster(settings, tmp_path):
    def on(server):
        return settings.model_copy(update={"database_url": SecretStr(server.url())})

    with LocalPostgres(tmp_path / "old") as old, LocalPostgres(tmp_path / "new") as new:
        async with open_engine(on(old)) as engine:
            await LIBRARY_SCHEMA.migrate(engine)
            await rows(
                engine, "DO $$ BEGIN FOR n IN 1..5000 LOOP PERFORM pg_current_xact_id(); ROLLBACK; END LOOP; END $$"
            )
            await commit(engine, orders("a", 1, 2))
        dump = subprocess.run([old.program("pg_dump"), old.url()], capture_output=True, check=True).stdout  # noqa: ASYNC221
        subprocess.run([new.program("psql"), "-qv", "ON_ERROR_STOP=1", new.url()], input=dump, check=True)  # noqa: ASYNC221
        async with open_engine(on(new)) as engine:
            assert await rows(engine, "SELECT min(xid) > pg_current_xact_id() FROM counterfoil.outbox") == [(True,)]
            await commit(engine, orders("a", 3))
            relay = Relay(engine, on(new))
            await drain(relay)
            await commit(engine, orders("a", 4))
            await drain(relay)
            await relay.close()
    assert await sent(settings) == {"a": [1, 2, 3, 4]}


async def test_a_kafka_outage_parks_nothing_and_loses_nothing(engine, settings, tmp_path):
    with LocalKafka(tmp_path / token_hex(2)) as kafka:
        settings = settings.model_copy(update={"kafka_bootstrap": kafka.bootstrap})
        await ensure_topics(settings, ["orders"])
        async with running(settings=settings) as supervisor:
            await commit(engine, orders("a", 1))
            await outbox_empties(engine)
            kafka.kill_broker(0)
            await commit(engine, orders("a", 2, 3))

            async def noticed():
                return supervisor.problems

            await eventually(noticed)
            report = await status(engine, settings)
            assert (report.outbox.backlog, report.parked, bool(report.kafka_error)) == (2, [], True)
            kafka.start_broker(0)
            await outbox_empties(engine)
            assert first_deliveries(await sent(settings, 3)) == {"a": [1, 2, 3]}
