"""The real Spring Kafka and Debezium: `make interop`. They must still write what the golden files hold."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.contenders import jvm
from benchmarks.contenders.debezium import Debezium
from benchmarks.lab import BUILD, LOGS, Lab
from counterfoil.consumers import running
from counterfoil.contracts.ordering import ORDER_HEADER
from counterfoil.ledger import find_account, ledger
from counterfoil.local import LocalKafka, LocalPostgres, java_program
from counterfoil.runtime import ensure_topics
from tests.interop import wire
from tests.interop.wire import golden, written
from tests.support.kafka import read_topic

pytestmark = [pytest.mark.interop, pytest.mark.timeout(600)]

STRING, JSON = "org.apache.kafka.connect.storage.StringConverter", "org.apache.kafka.connect.json.JsonConverter"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Servers of its own, because Debezium needs logical decoding."""
    directory = tmp_path_factory.mktemp("peers")
    LOGS.mkdir(parents=True, exist_ok=True)
    with (
        LocalPostgres(directory / "postgres", settings={"wal_level": "logical"}) as postgres,
        LocalKafka(directory / "kafka") as kafka,
    ):
        opened = Lab(postgres, kafka, directory, scale=1, rounds=1)
        yield opened
        opened.stop_jvms()


@pytest.fixture
async def site(lab):
    async with lab.site(partitions=3) as opened:
        yield opened


@pytest.fixture
def settings(site):
    return site.settings


@pytest.fixture(scope="module")
def classpath(tmp_path_factory):
    jars, classes = jvm.classpath("spring.pins"), tmp_path_factory.mktemp("classes")
    javac, source = java_program().with_name("javac"), Path(__file__).with_name("Neighbour.java")
    subprocess.run([javac, "-proc:none", "-cp", jars, "-d", classes, source], check=True)
    return f"{classes}:{jars}"


@pytest.fixture
def spring(classpath, settings):
    """Runs the application, and returns what it printed."""
    options = [f"-Dbootstrap={settings.kafka_bootstrap}", f"-Dprefix={settings.topic_prefix}"]

    async def run(*arguments):
        command = [java_program(), "-cp", classpath, *options, "Neighbour", *arguments]
        finished = await asyncio.to_thread(subprocess.run, command, capture_output=True, encoding="utf-8", timeout=300)
        assert finished.returncode == 0, finished.stderr
        return json.loads(finished.stdout)

    return run


def check_golden(name, seen):
    captured = BUILD / "interop" / f"{name}.json"
    captured.parent.mkdir(exist_ok=True)
    captured.write_text(json.dumps(seen, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    assert seen == golden(name), f"if the change is meant, copy {captured} to {wire.GOLDEN}"


async def test_a_spring_application_sends_a_credit_twice_and_reads_one_receipt_twice(engine, settings, spring):
    await wire.open_books(engine, settings)
    async with running(ledger, settings=settings):
        answers = await spring("credit")
    assert (await find_account(engine, "acme", wire.ACCOUNT)).balance_minor == 2500
    check_golden("request", written((await read_topic(settings, wire.REQUESTS))[0], varying=ORDER_HEADER))
    check_golden("receipt", written((await read_topic(settings, wire.RECEIPTS))[0], varying=("ce_time", ORDER_HEADER)))
    receipt = json.loads(golden("receipt")["value"])
    assert answers == [{"type": "credit.applied", "to": "refund-42", "data": receipt}] * 2


async def test_springs_own_format_is_consumed(engine, settings, spring):
    await wire.open_books(engine, settings)
    await spring("typed")
    await wire.check_consumed(engine, settings, wire.SPRING)
    check_golden("spring", [written(each) for each in await read_topic(settings, wire.REQUESTS)])


async def test_keys_land_where_javas_producer_puts_them(engine, settings, spring, tmp_path):
    (tmp_path / "keys").write_text("\n".join(wire.KEYS), encoding="utf-8")
    for count in wire.PARTITION_COUNTS:
        await ensure_topics(settings.model_copy(update={"partitions": count}), [f"java{count}"])
    java = await spring("keys", tmp_path / "keys", ",".join(f"java{n}" for n in wire.PARTITION_COUNTS))
    assert [await wire.relayed_partitions(engine, settings, count) for count in wire.PARTITION_COUNTS] == java
    picked = zip(wire.PARTITION_COUNTS, java, strict=True)
    check_golden("partitions", {str(count): " ".join(map(str, each)) for count, each in picked})


@pytest.mark.parametrize(
    ("shape", "converter", "schemas", "expand"),
    [
        ("plain", STRING, False, False),
        ("string", JSON, False, False),
        ("wrapped-string", JSON, True, False),
        ("wrapped-object", JSON, True, True),
    ],
    ids=lambda value: str(value).rpartition(".")[2],
)
async def test_debeziums_output_is_consumed(engine, settings, site, shape, converter, schemas, expand):
    peer = Debezium(
        {
            "jvm": "-Xmx512m -XX:TieredStopAtLevel=1",
            "transforms": "outbox",
            "transforms.outbox.table.fields.additional.placement": "ce_type:header:type",
            "transforms.outbox.table.expand.json.payload": expand,
            "transforms.outbox.route.tombstone.on.empty.payload": True,
            "header.converter": "org.apache.kafka.connect.storage.SimpleHeaderConverter",
            **{f"{part}.converter": converter for part in ("key", "value")},
            **{f"{part}.converter.schemas.enable": schemas for part in ("key", "value")},
        }
    )
    await wire.open_books(engine, settings)
    # The role is called counterfoil, so the peer's table would otherwise land beside our own outbox.
    await peer.prepare(site)
    insert = "INSERT INTO outbox (aggregatetype, aggregateid, id, ce_type, payload) VALUES ($1, $2, $3, $4, $5)"
    for id, amount_minor in [("first", 2500), ("first", 2500), ("second", wire.LARGE_MINOR)]:
        payload = json.dumps({"account": wire.ACCOUNT, "amount_minor": amount_minor, "currency": "EUR"})
        await site.driver.execute(insert, wire.REQUESTS, wire.ACCOUNT, id, "CreditRequested", payload)
    await site.driver.execute(insert, wire.REQUESTS, wire.ACCOUNT, "third", "AccountErased", None)
    async with peer.running(site):
        records = await read_topic(settings, wire.REQUESTS, 4)
    await wire.check_consumed(engine, settings, wire.DEBEZIUM)
    check_golden(f"debezium-{shape}", [written(each) for each in records])
