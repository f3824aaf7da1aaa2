import asyncio
import re
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from counterfoil.consumers import gauges, running
from counterfoil.consumers.admin import pause
from counterfoil.consumers.effects import Provider
from counterfoil.consumers.effects.provider import Attempt
from counterfoil.contracts import CounterfoilError
from counterfoil.outbox import enqueue
from counterfoil.runtime import ensure_topics
from counterfoil.system import serving
from tests.support import bank
from tests.support.kafka import publish
from tests.support.processes import ROOT
from tests.support.programs import installed
from tests.support.services import client, new_tenant, served, sql, with_ledger_database
from tests.support.shop import Order, caught_up, order, prepare
from tests.support.waiting import eventually
from tests.telemetry.app import billing
from tests.telemetry.reading import MARK, samples, total

RULES = ROOT / "services/counterfoil/cli/alerts.yaml"

silent = Provider("silent")


@silent.call
async def never_answer(payout: bank.Payout, attempt: Attempt) -> None:
    raise ConnectionError(MARK)


@pytest.fixture(autouse=True)
def quick_readings(monkeypatch):
    monkeypatch.setattr(gauges, "REFRESH_S", 0.05)


async def scrape_with(registry, name, value, **labels):
    async def there():
        text = generate_latest(registry).decode()
        return total(text, name, **labels) == value and text

    return await eventually(there, f"{name} to be {value}")


async def test_the_metrics_say_what_happened_and_hold_all_that_rules_and_docs_name(engine, settings):
    await prepare(engine, settings)
    await ensure_topics(settings, silent.all_topics)
    await bank.scheduled(engine, tenant=MARK)
    notes = [("a", ""), ("a", ""), ("a", "other"), ("b", "refuse"), ("c", "raise")]
    await publish(settings, "orders", *(order(key, 1, note, tenant=MARK) for key, note in notes))
    await publish(settings, "orders", order("c", 2, tenant=MARK))
    registry = CollectorRegistry()
    async with running(billing, silent, settings=settings, registry=registry) as supervisor:
        await scrape_with(registry, "dead_letters", 1, owner="billing")
        await caught_up(engine, settings)
        await pause(engine, "billing")
        await scrape_with(registry, "consumer_paused", 1)
        await publish(settings, "orders", order("d", 1), order("d", 2))
        await scrape_with(registry, "consumer_lag", 2)
        text = await scrape_with(registry, "holds", 1)
        assert not supervisor.problems

    outcomes = {"applied": 1, "duplicate": 1, "conflicting": 1, "refused": 1, "skipped": 0}
    assert {each: total(text, "consumer_messages_total", outcome=each) for each in outcomes} == outcomes
    expected = {"conflicts": 1, "consumer_paused": 1, "relay_active": 1, "stopped_partitions": 0, "outbox_unsent": 0}
    expected |= {"consumer_position": 6, "database_up": 1, "kafka_up": 1}
    assert {name: total(text, name, database="main") for name in expected} == expected
    assert total(text, "parked", state="waiting") == total(text, "effect_attempts_total", outcome="unknown") == 1
    assert total(text, "relay_messages_total", outcome="sent") == 4
    assert total(text, "dead_letters", owner="relay") == 0 and total(text, "worker_ready", worker="billing") == 1
    assert MARK not in text and not generate_latest(registry)

    assert set(re.findall(r"counterfoil_\w+", RULES.read_text())) <= {each.name for each in samples(text)}
    section = (ROOT / "docs/monitoring.md").read_text().partition("## Metrics")[2].partition("###")[0]
    documented = {name for cell in re.findall(r"^\| (`.*?) \|", section, re.M) for name in re.findall(r"\w+", cell)}
    assert documented == set(re.findall(r"# TYPE counterfoil_(\w+)(?<!_created) ", text))
    linted = await asyncio.to_thread(
        subprocess.run, [installed("promtool", package="prometheus"), "check", "metrics"], input=text.encode()
    )
    assert linted.returncode == 0


async def test_through_an_outage_the_figures_stay_and_say_that_they_are_old(engine, settings, servers):
    elsewhere = with_ledger_database(settings, servers).for_ledger()
    ((name,),) = await sql(settings, "SELECT current_database()")
    async with engine.begin() as connection:
        await enqueue(connection, Order(customer="a", number=1))
    await prepare(engine, settings)
    registry = CollectorRegistry()
    async with running(billing, settings=settings, relay=False, registry=registry) as supervisor:
        await scrape_with(registry, "outbox_unsent", 1)
        await sql(elsewhere, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        await sql(elsewhere, "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", name)
        first = await scrape_with(registry, "database_up", 0)
        later = await scrape_with(registry, "worker_ready", 0, worker="billing retries")
        assert total(generate_latest(registry).decode(), "backlog_age_seconds") > total(first, "backlog_age_seconds")
        assert (total(later, "outbox_unsent"), total(later, "relay_active")) == (1, 0)
        assert total(later, "outbox_oldest_unsent_seconds") > 0 and total(later, "worker_failures_total") > 0
        assert not supervisor.ended
        await sql(elsewhere, f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        await scrape_with(registry, "database_up", 1)

        with pytest.raises(CounterfoilError, match="metrics already"):
            async with running(settings=settings, registry=registry):
                pass


async def test_the_gateways_public_metrics_name_no_tenant_account_or_path(settings, servers):
    settings = with_ledger_database(settings, servers)
    async with served(settings) as acme:
        tenant = await new_tenant(settings, acme.http, MARK)
        await tenant.open(MARK)
        await tenant.credit(MARK, account=MARK)
        await tenant.balance(MARK)
        for path in (f"/{MARK}", f"/console/{MARK}", f"/v1/{MARK}"):
            await tenant.get(path, q=MARK)

        async def read_both():
            response = await acme.http.get("/metrics")
            return total(response.text, "relay_active") == 2 and response

        response = await eventually(read_both)
        async with serving(settings, ["ledger"], port=0, metrics=False) as bare, client(bare.url) as http:
            assert (await http.get("/metrics")).status_code == 404
    text = response.text
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert MARK not in text and "process_cpu_seconds_total" in text
    assert total(text, "http_request_duration_seconds_count", route="/v1/intents", method="POST", status="202") == 1
    assert total(text, "http_request_duration_seconds_count", route="/v1/accounts/{account}") == 1
    assert total(text, "consumer_messages_total", consumer="ledger", outcome="applied") == 1
    assert total(text, "database_up", database="ledger") == total(text, "database_up", database="main") == 1
