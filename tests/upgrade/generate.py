"""Writes `fixture/`. Run it with the interpreter of a checkout of commit 41a550e: see README.md."""

import asyncio
import json
import re
import subprocess
import tempfile
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path
from unittest import mock

import asyncpg
import httpx
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import NewTopic
from sqlalchemy import create_engine

from counterfoil.consumers import Refused, running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters
from counterfoil.consumers.effects import Indeterminate, schedule
from counterfoil.gateway import GATEWAY_SCHEMA, create_key
from counterfoil.ledger import LEDGER_SCHEMA
from counterfoil.local import LocalKafka, LocalPostgres
from counterfoil.outbox import enqueue
from counterfoil.runtime import LIBRARY_SCHEMA, open_admin, open_engine
from counterfoil.system import migrate, serving
from tests.upgrade import application
from tests.upgrade.application import ACTIONS, TENANT, Document, OrderCancelled, OrderPlaced, Payout, Shipment

FIXTURE_DIRECTORY = Path(__file__).with_name("fixture")
LISTENER_ERRORS = {
    "bob-1": Refused("no credit", code="no_credit"),
    "carol-1": RuntimeError("transient failure"),
    "carol-cancel-1": RuntimeError("transient failure"),
    "dave-1": PermissionError("permanent failure"),
    "erin-1": PermissionError("permanent failure"),
}


async def fail_after_payment(invoice):
    if invoice == "dispatching":
        await asyncio.Event().wait()
    if invoice in ("unknown", "held", "held-intent"):
        raise ConnectionError("the response was lost")


async def fail_lookup(invoice):
    if invoice.startswith("held"):
        return Indeterminate("the replica lags")
    raise ConnectionError("the lookup is unavailable")


class FixtureGenerator:
    def __init__(self, settings, engine, postgres):
        self._settings = settings
        self._engine = engine
        self._postgres = postgres
        self._billing = application.create_billing(LISTENER_ERRORS)
        self._bank = application.create_bank(engine, fail_after_payment, fail_lookup)
        self._api_keys = {}
        self._intents = {}

    async def generate(self):
        await migrate(self._settings, actions=ACTIONS)
        await migrate(self._settings, [self._billing, self._bank])
        async with open_admin(self._settings) as admin:
            await admin.create_topics([NewTopic("shop.document", 2, 1, topic_configs={"max.message.bytes": "1000"})])
        for statement in application.TABLES.strip().splitlines():
            await self._fetch_value(statement)
        for role in ("proposer", "approver", "operator"):
            self._api_keys[role] = (await create_key(self._engine, TENANT, role)).key
        await self._create_intents()
        await self._create_consumed_messages()
        await self._create_unread_messages()
        await self._create_unsent_messages()
        kafka = await self._read_kafka()
        await self._schedule_payouts("succeeded", "held")
        async with running(self._bank, settings=self._settings, relay=False):
            await self._wait_for_row("counterfoil.effects WHERE operation = 'held' AND state = 'held'")
            await self._schedule_payouts("unknown", "dispatching")
            await self._wait_for_row("counterfoil.effects WHERE operation = 'unknown' AND state = 'unknown'")
            await self._wait_for_row("bank_payments WHERE invoice = 'dispatching'")
            # Nothing below yields to the event loop, so the dump holds what a crash during the call would leave.
            self._schedule_payout_synchronously("scheduled")
            self._write_fixture(kafka)

    async def _create_intents(self):
        async with self._serve("gateway", "ledger", providers=[self._bank]) as http:
            headers = {"Authorization": f"Bearer {self._api_keys['operator']}"}
            response = await http.post("/v1/accounts", json={"account": "alice", "currency": "EUR"}, headers=headers)
            response.raise_for_status()
            await self._propose_credit(http, "fulfilled", 1)
            await self._propose_credit(http, "refused", 2, account="opened-after-upgrade")
            await self._propose_credit(http, "awaiting-approval", 75_000)
            await self._propose(http, "held-intent", {"action": "pay_out", "params": {"invoice": "held-intent"}})
            for status in ("fulfilled", "refused", "held"):
                await self._wait_for_row(f"gateway.intents WHERE status = '{status}'")
        async with self._serve("gateway") as http:
            await self._propose_credit(http, "receipt-unsent", 10)
            await self._wait_until_outbox_empty()
        async with self._serve("ledger", relay=False):
            await self._wait_for_row("counterfoil.outbox", "ledger")
        async with self._serve("gateway") as http:
            await self._propose_credit(http, "request-unread", 100)
            await self._wait_until_outbox_empty()

    async def _create_consumed_messages(self):
        await self._enqueue_orders("alice-1", "alice-1", "bob-1", "carol-1", "carol-2", "carol-3")
        await self._enqueue_orders("dave-1", "dave-2", "erin-1", "erin-2")
        await self._enqueue(OrderPlaced(customer="alice", amount_minor=999), "alice-1")
        await self._enqueue(OrderPlaced(customer="dave"), "dave-1", tenant="globex")
        for number in (1, 2):
            await self._enqueue(OrderCancelled(customer="carol"), f"carol-cancel-{number}")
            await self._enqueue(Shipment(customer="judy"), f"shipment-{number}")
        await self._enqueue(Document(customer="judy", content="x" * 1000), "document-1")
        await self._enqueue(Document(customer="judy"), "document-2")
        async with AIOKafkaProducer(bootstrap_servers=self._settings.kafka_bootstrap) as producer:
            await producer.send_and_wait("shop.order.placed", b"no headers and no JSON", key=b"frank")
        # The relay's 100 attempts would take 12 minutes.
        with mock.patch("counterfoil.outbox.parking.ATTEMPTS", 1):
            async with running(self._billing, settings=self._settings):
                await self._wait_for_row("counterfoil.parked HAVING count(*) = 15")
                await self._wait_for_row("counterfoil.conflicts")
                parked_id = await self._fetch_value("SELECT id FROM counterfoil.parked WHERE operation = 'erin-1'")
                await dismiss_dead_letters(self._engine, Selection(ids=[parked_id]), "sent in error")
                await self._wait_for_row("applied_operations WHERE operation = 'erin-2'")
                await self._wait_until_outbox_empty()

    async def _create_unread_messages(self):
        await self._enqueue_orders("carol-4", "dave-3", "grace-1")
        async with running(settings=self._settings):
            await self._wait_until_outbox_empty()

    async def _create_unsent_messages(self):
        await self._enqueue_orders("carol-5", "dave-4", "grace-2")
        await self._enqueue(Shipment(customer="judy"), "shipment-3")
        await self._enqueue(Document(customer="judy"), "document-3")
        await self._enqueue(OrderPlaced(customer="ivan"), "ivan-due", after=timedelta(seconds=30))
        await self._enqueue(OrderPlaced(customer="ivan"), "ivan-not-due", after=timedelta(days=30))
        async with self._serve("gateway", relay=False) as http:
            await self._propose_credit(http, "request-unsent", 1000)

    async def _read_kafka(self):
        topics = {}
        async with open_admin(self._settings) as admin:
            names = sorted(name for name in await admin.list_topics() if name.startswith("shop."))
            groups = {}
            for group, *_ in sorted(await admin.list_consumer_groups()):
                offsets = await admin.list_consumer_group_offsets(group)
                groups[group] = sorted([*partition, committed.offset] for partition, committed in offsets.items())
        options = {"bootstrap_servers": self._settings.kafka_bootstrap, "auto_offset_reset": "earliest"}
        async with AIOKafkaConsumer(**options) as reader:
            for name in names:
                topics[name] = []
                for partition in (TopicPartition(name, number) for number in range(self._settings.partitions)):
                    reader.assign([partition])
                    end_offset = (await reader.end_offsets([partition]))[partition]
                    topics[name] += [serialize_record(await reader.getone()) for _ in range(end_offset)]
        return {"topics": topics, "group_offsets": groups}

    def _write_fixture(self, kafka):
        for database in ("main", "ledger"):
            options = ["--inserts", "--no-owner", "--no-privileges", self._postgres.url(database)]
            dump = subprocess.check_output([self._postgres.program("pg_dump"), *options], text=True)
            # Removes psql's meta-commands and pg_dump's own comments.
            dump = re.sub(
                r"^(\\(un)?restrict .*|--|-- (Name|Data for Name|Dumped|PostgreSQL).*)\n+", "", dump, flags=re.M
            )
            # Stored tracebacks name the directory of the checkout.
            dump = re.sub(r'File "/[^"]*?/(?=(consumers/counterfoil|tests)/)', 'File "', dump)
            (FIXTURE_DIRECTORY / f"{database}.sql").write_text(re.sub(r"\n{3,}", "\n\n", dump).strip() + "\n")
        manifest = {
            "generated_at": datetime.now(UTC).isoformat(),
            "api_keys": self._api_keys,
            "intents": self._intents,
            "migration_checksums": {
                schema.name: {name: sha256(sql.encode()).hexdigest() for name, sql in schema.migrations().items()}
                for schema in (LIBRARY_SCHEMA, GATEWAY_SCHEMA, LEDGER_SCHEMA)
            },
        }
        for name, content in ("kafka", kafka), ("manifest", manifest):
            (FIXTURE_DIRECTORY / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")

    @asynccontextmanager
    async def _serve(self, *services, **options):
        async with (
            serving(self._settings, services, port=0, actions=ACTIONS, **options) as server,
            httpx.AsyncClient(base_url=server.url, trust_env=False) as http,
        ):
            yield http

    async def _propose_credit(self, http, key, amount_minor, account="alice"):
        params = {"account": account, "amount_minor": amount_minor, "currency": "EUR"}
        await self._propose(http, key, {"action": "credit", "params": params})

    async def _propose(self, http, key, body):
        headers = {"Authorization": f"Bearer {self._api_keys['proposer']}", "Idempotency-Key": key}
        response = (await http.post("/v1/intents", json=body, headers=headers)).raise_for_status()
        self._intents[key] = {"id": response.json()["id"], "body": body}

    async def _enqueue(self, message, operation, tenant=TENANT, **options):
        async with self._engine.begin() as connection:
            await enqueue(connection, message, operation=operation, tenant=tenant, **options)

    async def _enqueue_orders(self, *operations):
        for operation in operations:
            await self._enqueue(OrderPlaced(customer=operation.partition("-")[0]), operation)

    async def _schedule_payouts(self, *invoices):
        async with self._engine.begin() as connection:
            for invoice in invoices:
                await schedule(connection, Payout(invoice=invoice), operation=invoice, tenant=TENANT)

    def _schedule_payout_synchronously(self, invoice):
        engine = create_engine(self._postgres.url("main").replace("postgresql:", "postgresql+psycopg:"))
        with engine.begin() as connection:
            schedule(connection, Payout(invoice=invoice), operation=invoice, tenant=TENANT)
        engine.dispose()

    async def _fetch_value(self, query, database="main"):
        connection = await asyncpg.connect(self._postgres.url(database))
        try:
            return await connection.fetchval(query)
        finally:
            await connection.close()

    async def _wait_for_row(self, source, database="main"):
        async with asyncio.timeout(60):
            while not await self._fetch_value(f"SELECT true FROM {source}", database):  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def _wait_until_outbox_empty(self):
        await self._wait_for_row("counterfoil.outbox HAVING count(*) = 0")


def serialize_record(record):
    return {
        "partition": record.partition,
        "offset": record.offset,
        "timestamp_ms": record.timestamp,
        "key": record.key and record.key.decode(),
        "value": record.value.decode(),
        "headers": {name: value.decode() for name, value in record.headers},
    }


async def generate_fixture(directory, postgres, kafka):
    urls = [postgres.create_database(name) for name in ("main", "ledger")]
    settings = application.create_settings(*urls, kafka.bootstrap, directory)
    async with open_engine(settings) as engine:
        await FixtureGenerator(settings, engine, postgres).generate()


if __name__ == "__main__":
    if len(LIBRARY_SCHEMA.migrations()) != 6:
        raise SystemExit("the installed counterfoil is not commit 41a550e: see tests/upgrade/README.md")
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalPostgres(Path(directory, "postgres")) as postgres,
        LocalKafka(Path(directory, "kafka")) as kafka,
    ):
        asyncio.run(generate_fixture(Path(directory), postgres, kafka))
