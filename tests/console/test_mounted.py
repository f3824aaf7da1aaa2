"""In a user's own app, with the library alone."""

import asyncio
import re

import httpx
import pytest
from pydantic import SecretStr

from counterfoil.consumers import Consumer, Policy, Refused, running
from counterfoil.contracts import Message
from counterfoil.local import free_port
from counterfoil.outbox import enqueue
from counterfoil.runtime import ensure_topics
from counterfoil.system import migrate, migration_script
from tests.console.mounting import PREFIX, mounted
from tests.console.visitor import Visitor
from tests.support.bank import scheduled
from tests.support.processes import ROOT, command, environment
from tests.support.shop import Billed, Order, caught_up, deliver, order, rows


@pytest.fixture
async def prepared(settings):
    await migrate(settings, console=True)


async def send(engine, operation, customer="ann"):
    async with engine.begin() as connection:
        await enqueue(connection, Order(customer=customer, number=1), operation=operation)


async def test_a_message_is_followed_from_the_outbox_through_a_dead_letter_to_its_receipt(settings, engine, prepared):
    billing, faults = Consumer("billing"), ["the tax service is down"]

    @billing.listener(policy=Policy(attempts=1))
    async def bill(order: Order) -> Billed:
        if faults:
            raise LookupError(*faults)
        return Billed(customer=order.customer, number=order.number)

    await ensure_topics(settings, billing.all_topics)
    await send(engine, "first")
    await send(engine, "second")
    async with mounted(settings, engine) as visitor:
        found = await visitor.get("/operations", q="first")
        assert "in the outbox, and not yet in Kafka. No relay is running" in await visitor.open(found.link("key=first"))
        overview = await visitor.get("/")
        assert "No relay is running" in overview and "2 in the outbox" in overview
        assert all(link.startswith((PREFIX, "#")) for link in overview.links)

        async with running(billing, settings=settings):
            behind = await visitor.until("behind an earlier one of its key", "/operation", key="second")
            letter = await visitor.open(behind.link("/letter?"))
            assert "Operation first" in letter and "the tax service is down" in letter
            assert "is running" not in await visitor.until("billing 1 process", "/")
            faults.clear()
            counted = await visitor.open(letter.link("verb=retry"))
            assert "Retried 1 of 1 dead letter." in await visitor.submit(counted, "/change")
            await caught_up(engine, settings)

        page = await visitor.get("/operation", key="second")
        assert "Applied by billing" in page and "Why it is waiting" not in page
        (receipt,) = re.findall(r"[0-9a-f]{32}-0", page.text)
        assert "second Applied" in await visitor.get("/operations", q=receipt)
        await visitor.until("No process is running consumer billing", "/")
        assert "Dead letters retried" in await visitor.get("/audit")


async def test_operation_page_shows_redacted_refusal_that_has_no_reply_topic(settings, engine, prepared):
    class Note(Message, type="note", topic="notes"):
        text: str

    notes = Consumer("notes")

    @notes.listener
    async def save(note: Note) -> None:
        raise Refused(f"card {note.text} is blocked", code="blocked_card")

    await ensure_topics(settings, notes.all_topics)
    async with engine.begin() as connection:
        await enqueue(connection, Note(text="4242424242424242"), operation="note-1")
    async with mounted(settings, engine) as visitor, running(notes, settings=settings):
        page = await visitor.until("Refused by notes", "/operation", key="note-1")
    assert "Refused. card" in page and "code blocked_card" in page and "4242424242424242" not in page


async def test_blocked_dismissal_reports_cause_and_state_of_dead_letters(settings, engine, prepared):
    billing = Consumer("billing")

    @billing.listener(policy=Policy(attempts=1))
    async def bill(order: Order) -> Billed:
        raise LookupError("the tax service is down")

    await ensure_topics(settings, billing.all_topics)
    await deliver(engine, settings, billing, order("ann", 1))
    # As after a restore, before the consumer has compared the database with its reply topics.
    await rows(engine, "DELETE FROM counterfoil.reply_checkpoints")
    async with mounted(settings, engine, tenant="*") as visitor:
        confirmation = await visitor.open((await visitor.get("/dead-letters")).link("verb=dismiss"))
        result = await visitor.submit(confirmation, "/change", reason="a duplicate")
        assert result.status == 409 and "start it, then dismiss. Still dead: 1." in result
        assert "Dismiss stopped" in await visitor.get("/audit")

        for cause, verb, warning in [
            ("no_listener", "retry", "until billing has a listener"),
            ("process_exit", "retry", "will end the process again"),
            ("published_outcome_differs", "dismiss", "is not told of a dismissal"),
        ]:
            await rows(engine, f"UPDATE counterfoil.parked SET cause = '{cause}'")
            assert warning in await visitor.open((await visitor.get("/dead-letters")).link(f"verb={verb}"))


async def test_an_effect_that_no_worker_takes_is_reported(settings, engine, prepared):
    id = await scheduled(engine, operation="payout-1")
    async with mounted(settings, engine) as visitor:
        assert "overdue" not in await visitor.get("/")
        await rows(engine, "UPDATE counterfoil.effects SET due_at = now() - interval '5 min'")
        assert "payout: 1 effect overdue" in await visitor.get("/")
        found = await visitor.get("/operations", q=id)
        assert "no worker for payout has taken it" in await visitor.open(found.link("key=payout-1"))


async def test_pages_answer_and_say_so_when_kafka_and_the_ledgers_database_are_away(settings, engine, prepared):
    nobody = f"127.0.0.1:{free_port()}"
    away = {"kafka_bootstrap": nobody, "ledger_database_url": SecretStr(f"postgresql://u@{nobody}/ledger")}
    await send(engine, "stuck")
    async with mounted(settings.model_copy(update=away), engine) as visitor:
        for path in ("/", "/operation?key=stuck"):
            page = await visitor.get(path)
            assert page.status == 200 and "Kafka is not answering" in page
            assert "The ledger database is not answering" in page
    async with mounted(settings.model_copy(update={"database_url": away["ledger_database_url"]})) as visitor:
        page = await visitor.get("/")
        assert page.status == 503 and "did not answer" in page and nobody not in page


async def test_a_page_waits_only_once_for_a_database_that_hangs(settings, engine, prepared, monkeypatch):
    monkeypatch.setattr("counterfoil.console.deployment.READ_DEADLINE_S", 2)
    callers = []
    async with await asyncio.start_server(lambda _, writer: callers.append(writer), "127.0.0.1") as mute:
        url = SecretStr(f"postgresql://u@127.0.0.1:{mute.sockets[0].getsockname()[1]}/ledger")
        await send(engine, "stuck")
        async with mounted(settings.model_copy(update={"ledger_database_url": url}), engine) as visitor:
            before = len(callers)
            page = await visitor.get("/operations", q="stuck ")
            assert "stuck Unsent" in page and "The ledger database is not answering" in page
            assert len(callers) == before + 1
        for writer in callers:
            writer.close()


async def test_a_tenant_with_no_key_is_searched_once_it_is_named(settings, engine, prepared):
    await scheduled(engine, operation="payout-1")
    await rows(engine, "UPDATE counterfoil.effects SET tenant = 'keyless'")
    async with mounted(settings, engine, tenant="*") as visitor:
        assert "fill in Tenant too" in await visitor.get("/operations", q="payout-1")
        assert "payout-1 keyless Scheduled" in await visitor.get("/operations", q="payout-1", tenant="keyless")


async def test_the_cookie_is_secure_over_https(settings, prepared):
    async with mounted(settings, scheme="https") as visitor:
        assert "Secure" in (await visitor.get("/sign-in")).answer.headers["set-cookie"]
    async with mounted(settings) as visitor:
        assert "Secure" not in (await visitor.get("/sign-in")).answer.headers["set-cookie"]
        proxied = await visitor.http.get(f"{PREFIX}/sign-in", headers={"X-Forwarded-Proto": "https"})
        assert "Secure" in proxied.headers["set-cookie"]


async def test_the_documented_steps_give_a_console_with_no_gateway_ledger_or_lifespan(settings, engine, monkeypatch):
    text = (ROOT / "docs/console.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], names := {})
    for name, value in environment(settings).items():
        monkeypatch.setenv(name, value)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(names["app"]), base_url="http://shop") as http:
        visitor = Visitor(http, "/ops")
        assert "counterfoil migrate --console" in await visitor.get("/")
        for line in re.search(r"```sh\ncounterfoil (migrate.*?)\n```", text, re.DOTALL)[1].split("\ncounterfoil "):
            printed = (await command(settings, *line.replace("'", "").split())).stdout
        assert "Operator · every tenant" in await visitor.sign_in(printed)
        async with names["console"]:
            assert "Throughput" in await visitor.get("/")
    assert await rows(engine, "SELECT FROM pg_namespace WHERE nspname = 'ledger'") == []
    assert "gateway.sessions" in migration_script(console=True) and "ledger.entries" not in migration_script(
        console=True
    )
