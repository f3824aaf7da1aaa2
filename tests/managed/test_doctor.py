import json
import time
from secrets import token_hex

import asyncpg
import pytest
from aiokafka.admin import NewPartitions, NewTopic

from counterfoil.local import LocalKafka, free_port
from counterfoil.runtime import ensure_topics, open_admin
from counterfoil.system import migrate
from counterfoil.system.doctor import examine
from counterfoil.system.needs import needs_of
from tests.managed.bouncer import bouncer_before
from tests.managed.secured import changed
from tests.support.kafka import partitions_of
from tests.support.processes import command
from tests.support.services import sql
from tests.support.shop import billing, deliver, order, prepare, rows
from tests.support.waiting import eventually


async def found(settings, level, parts=(), topics=("orders",), **options):
    return [each for each in await examine(settings, parts, topics, **options) if each.level == level]


async def checks(settings, level="failure", *arguments, **options):
    return {each.check for each in await found(settings, level, *arguments, **options)}


async def create(settings, name, replicas=1, **configs):
    configs = {name.replace("_", "."): value for name, value in configs.items()}
    async with open_admin(settings) as admin:
        await admin.create_topics([NewTopic(settings.topic_prefix + name, 1, replicas, topic_configs=configs)])

        async def listed():
            return settings.topic_prefix + name in await admin.list_topics()

        await eventually(listed)


async def test_the_command_fails_until_the_deployment_is_sound(settings):
    settings.policy_file.write_text("rules: [{id: a, then: alow}]")
    printed = (await command(settings, "doctor", code=1)).stdout
    assert "failure: migrations:database\n  schema gateway lacks 0001_gateway.sql" in printed
    assert "fix: Run `counterfoil migrate`" in printed
    assert f"failure: topic:{settings.topic_prefix}credit.requested" in printed
    assert "failure: policy:gateway\n  line 1" in printed

    settings.policy_file.write_text("rules: [{id: a, then: allow}]")
    await migrate(settings)
    report = json.loads((await command(settings, "doctor", "--json")).stdout)
    assert report["ok"]
    assert {each["check"] for each in report["findings"] if each["level"] != "ok"} == {"replication", "write"}


async def test_each_server_that_is_away_is_named(settings):
    away = f"127.0.0.1:{free_port()}"
    settings = changed(settings, ledger_database_url=f"postgres://me:hunter2@{away}/db", kafka_bootstrap=away)
    failures = await found(settings, "failure", topics=())
    assert [each.subject for each in failures if each.check == "reachable"] == ["ledger-database", "kafka"]
    assert "hunter2" not in repr(failures)


async def test_each_fix_that_it_names_mends_the_database(elsewhere):
    await migrate(elsewhere, topics=["orders"])
    ((database,),) = await sql(elsewhere, "SELECT current_database()")
    producer, unrelated = f"r{token_hex(4)}", f"r{token_hex(4)}"
    for statement in (
        "ALTER TABLE counterfoil.outbox SET UNLOGGED, ALTER id SET CACHE 20",
        "CREATE UNLOGGED TABLE scratch ()",
        *(f"CREATE ROLE {role}" for role in (producer, unrelated)),
        f"GRANT USAGE ON SCHEMA counterfoil TO {producer}",
        *(f"ALTER ROLE {role} SET synchronous_commit = off" for role in (producer, unrelated)),
        f"ALTER ROLE {producer} IN DATABASE {database} SET synchronous_commit = false",
        f"ALTER DATABASE {database} SET synchronous_commit = off",
    ):
        await sql(elsewhere, statement)
    fixes = [each.fix for each in await found(elsewhere, "failure") if each.fix.startswith("ALTER")]
    assert len(fixes) == 5
    assert await checks(elsewhere, "warning") == {"unlogged", "replication"}
    for fix in fixes:
        await sql(elsewhere, fix)
    assert await checks(elsewhere) == set()


async def test_a_role_that_does_not_own_the_tables(elsewhere):
    await migrate(elsewhere, topics=["orders"])
    role = f"R{token_hex(4)}"
    for statement in (
        f"CREATE ROLE \"{role}\" LOGIN PASSWORD 'secret'",
        f'GRANT USAGE ON SCHEMA counterfoil TO "{role}"',
        f'GRANT SELECT, INSERT ON ALL TABLES IN SCHEMA counterfoil TO "{role}"',
        "ALTER TABLE counterfoil.outbox ENABLE ROW LEVEL SECURITY",
    ):
        await sql(elsewhere, statement)
    address = elsewhere.database_url.get_secret_value().partition("@")[2]
    limited = changed(elsewhere, database_url=f"postgres://{role}:secret@{address}")
    failures = await found(limited, "failure")
    assert [each.check for each in failures] == ["rights", "row-security"]
    assert "lacks UPDATE, DELETE in" in failures[0].detail
    for each in failures:
        await sql(elsewhere, each.fix)
    assert await checks(limited) == set()


async def test_a_replica_that_no_commit_waits_for(elsewhere):
    replica = await asyncpg.connect(
        elsewhere.database_url.get_secret_value(), server_settings={"replication": "database"}
    )
    try:
        assert "replicas" in await checks(elsewhere, "warning")
    finally:
        await replica.close()


async def test_a_pooler_in_statement_mode_is_a_finding(settings):
    with bouncer_before(settings, "statement") as bouncer:
        failures = await found(bouncer.settings, "failure")
    assert [each.check for each in failures] == ["reachable", "topic"]
    assert "statement pooling mode" in failures[0].detail


async def test_topics_asks_for_no_config_that_doctor_would_fail(settings):
    for replicas, in_sync in ((1, "1"), (2, "2"), (5, "2")):
        (topic,) = needs_of(changed(settings, replication_factor=replicas), topics=["orders"]).topics
        assert topic.configs["min.insync.replicas"] == in_sync
    assert "\n  unclean.leader.election.enable=false\n" in (await command(settings, "topics")).stdout


async def test_a_server_that_forgets_or_stands_by(elsewhere, postgres):
    await migrate(elsewhere, topics=["orders"])
    unsafe = {"fsync", "full_page_writes", "synchronous_commit"}
    data = postgres.directory / "data"
    try:
        postgres.stop()
        (data / "postgresql.auto.conf").write_text("".join(f"{name} = off\n" for name in unsafe))
        (data / "standby.signal").touch()
        postgres.start()
        assert await checks(elsewhere) == unsafe | {"writable"}
        accept = ["fsync", "writable:database", "full_page_writes:another"]
        assert await checks(elsewhere, accept=accept) == unsafe - {"fsync"}
    finally:
        postgres.stop()
        (data / "postgresql.auto.conf").write_text("")
        (data / "standby.signal").unlink()
        postgres.start()


async def test_topic_configs_that_lose_messages(settings, engine):
    risky = {"retention_ms": "3600000", "retention_bytes": "1000000000", "max_message_bytes": "100000"}
    await create(settings, "orders", cleanup_policy="compact,delete", unclean_leader_election_enable="true", **risky)
    assert await checks(settings) == {"cleanup.policy", "unclean.leader.election.enable"}
    assert await checks(settings, "warning") == {"replication", *(name.replace("_", ".") for name in risky)}


async def test_a_partition_count_that_changed(settings, engine):
    await prepare(engine, settings)
    await deliver(engine, settings, billing, *(order(f"c{number}", 1) for number in range(20)))
    assert {"partitions", "placement"} <= await checks(settings, "ok", [billing])
    async with open_admin(settings) as admin:
        await admin.create_partitions({settings.topic_prefix + "orders": NewPartitions(5)})

    async def grown():
        return len(await partitions_of(settings, "orders")) == 5

    await eventually(grown)
    assert await checks(settings, "failure", [billing]) == set()
    assert "placement" in await checks(settings, "warning", [billing])
    await rows(engine, "UPDATE counterfoil.positions SET partition = 5 WHERE partition = 0")
    assert await checks(settings, "failure", [billing]) == {"partitions"}


@pytest.mark.parametrize("skew_s", [-30, 30])
async def test_clock_skew(settings, engine, monkeypatch, skew_s):
    monkeypatch.setattr("counterfoil.system.doctor.postgres.time", lambda: time.time() + skew_s)
    assert "clock" in await checks(settings, "warning")


async def test_topics_on_three_brokers_survive_one_even_if_it_is_down_when_they_are_made(settings, engine, tmp_path):
    careless = {"min.insync.replicas": "1", "unclean.leader.election.enable": "true"}
    with LocalKafka(tmp_path / "kafka", brokers=3, settings=careless) as cluster:
        settings = changed(settings, kafka_bootstrap=cluster.bootstrap)
        await create(settings, "alone")
        await create(settings, "hasty", replicas=3)

        async def told():
            return await checks(settings, topics=["alone", "hasty"]) == {"replication", *careless}

        await eventually(told)
        cluster.kill_broker(2)
        settings = changed(settings, kafka_bootstrap=cluster.bootstrap.rpartition(",")[0])

        async def missed():
            async with open_admin(settings) as admin:
                return len(admin._client.cluster.brokers()) == 2

        async def replicated():
            return {"replication", *careless} <= await checks(settings, "ok")

        await eventually(missed)
        await ensure_topics(settings, ["orders"])
        await eventually(replicated, deadline_s=20)
        assert await checks(settings, "warning") == {"topic"}
        for index in (0, 1):
            cluster.kill_broker(index)
