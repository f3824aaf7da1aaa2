import asyncio

import pytest
from opentelemetry import trace
from opentelemetry.trace import SpanKind, StatusCode

from counterfoil.consumers import Consumer, running
from counterfoil.contracts import MAX_MESSAGE_BYTES, ContractError, headers_of
from counterfoil.gateway import Actions, Coalescer, Gateway, Keyring, ProposalReader, create_key
from counterfoil.gateway.policy import PolicyFile
from counterfoil.outbox import enqueue, enqueue_many
from counterfoil.runtime import ensure_topics, tracing
from counterfoil.system import migrate
from counterfoil.testing import FaultyProvider
from tests.outbox.test_producers import transaction_of
from tests.support import bank
from tests.support.kafka import header, publish, read_topic
from tests.support.policies import ASK_ABOVE_500
from tests.support.services import item, params, served
from tests.support.shop import Billed, Order, caught_up, dead_letters, deliver, order, prepare, rows
from tests.telemetry.app import billing
from tests.telemetry.reading import MARK, linked, traceparent

TO_THE_RECEIPT = ["create credit.requested", "process credit.requested", "create credit.receipts"]


def in_span(name):
    return trace.get_tracer("test").start_as_current_span(name)


def traced(event, parent, state=None):
    headers = [("traceparent", parent), ("tracestate", state)]
    given = [(name, value.encode() if isinstance(value, str) else value) for name, value in headers if value]
    return event | {"headers": event["headers"] + given}


def credit(**changes):
    return {"action": "credit", "params": params(account=MARK, **changes)}


async def test_a_credit_is_one_trace_from_the_request_to_the_gateways_receipt(settings, spans):
    settings.policy_file.write_text(ASK_ABOVE_500)
    async with served(settings) as acme:
        await acme.open(MARK)
        await acme.balance(MARK)

        # Concurrent requests share transactions, and each keeps its own trace.
        numbers = range(1, 9)
        await asyncio.gather(*(acme.submit(f"k{n}", credit(), traceparent=traceparent(n)) for n in numbers))
        for number in numbers:
            (kept,) = await spans.ended("process credit.receipts", number)
            assert spans.ancestry(kept) == ["POST /v1/intents", *TO_THE_RECEIPT, "process credit.receipts"]
            (request,) = spans.named("POST /v1/intents", number)
            assert (request.parent.span_id, request.kind) == (number, SpanKind.SERVER)
            assert (
                spans.named("process credit.requested", number)[0].attributes["counterfoil.operation"] == f"k{number}"
            )
            for topic in ("credit.requested", "credit.receipts"):
                (sent,) = await spans.ended(f"send {topic}", number)
                assert spans.ancestry(sent)[-2] == f"create {topic}"

        # With no traceparent, the audit's trace id is the span's.
        (result,) = (await acme.batch([item("batched", account=MARK)])).json()["results"]
        (kept,) = await spans.ended("process credit.receipts", int(result["intent"]["trace_id"], 16))
        assert spans.ancestry(kept)[0] == "POST /v1/intents/batch"

        asked = (await acme.submit("large", credit(amount_minor=60_000), traceparent=traceparent(99))).json()
        assert asked["status"] == "awaiting_approval"
        await acme.act(asked["id"], "approve")
        (kept,) = await spans.ended("process credit.receipts", 99)
        assert spans.ancestry(kept) == ["POST /v1/intents", *TO_THE_RECEIPT, "process credit.receipts"]
        (approval,) = spans.named("POST /v1/intents/{id}/approve")
        assert linked(spans.named("create credit.requested", 99)[0]) == {approval.context.span_id}
    assert MARK not in spans.text() and acme.keys["proposer"].key not in spans.text()


async def test_a_shared_transaction_links_to_each_request_and_belongs_to_none(engine, settings, spans):
    await migrate(settings, create_topics=False)
    gateway = Gateway(engine, PolicyFile(settings.policy_file, {"credit": "credits"}))
    coalescer = Coalescer(gateway)
    caller = await Keyring(engine).find((await create_key(engine, "acme", "proposer")).key)

    async def propose(key):
        with in_span(key):
            await coalescer.accept(ProposalReader(gateway.actions, caller, span=tracing.current()).read(key, credit()))
            return tracing.current().span_id

    requests = await asyncio.gather(*map(propose, "abc"))
    (shared,) = spans.named("accept proposals")
    assert (shared.parent, linked(shared)) == (None, set(requests))
    assert [spans.ancestry(each)[0] for each in spans.named("create credit.requested")] == list("abc")


async def test_an_effects_attempts_and_receipt_stay_in_the_requests_trace(settings, spans, monkeypatch):
    with FaultyProvider() as provider:
        monkeypatch.setenv("BANK_URL", provider.url)
        provider.script("times_out_after_applying")
        async with served(settings, ["gateway"], actions=Actions([bank.pay_out]), providers=[bank.bank]) as acme:
            await acme.submit("k", {"action": "pay_out", "params": {}}, traceparent=traceparent(7))
            (sent,) = await spans.ended("send payout.receipts", 7)
    assert spans.ancestry(sent)[:3] == ["POST /v1/intents", "schedule payout", "create payout.receipts"]
    for name, outcome in ("call payout", "unknown"), ("look_up payout", "applied"):
        (attempt,) = spans.named(name, 7)
        assert (spans.ancestry(attempt)[-2], attempt.attributes["counterfoil.outcome"]) == ("schedule payout", outcome)


async def test_each_kind_of_enqueue_continues_its_callers_trace_through_the_relays_parking(engine, settings, spans):
    def enqueue_sync(kind):
        with in_span(kind), transaction_of(kind, settings) as transaction:
            enqueue(transaction, Order(customer="a", number=1))

    for kind in ("session", "django"):
        await asyncio.to_thread(enqueue_sync, kind)
    with in_span("async"):
        async with engine.begin() as connection:
            await enqueue_many(connection, [Order(customer="a", number=1)])
            await bank.scheduled(engine)
    assert spans.ancestry(spans.named("schedule payout")[0]) == ["async", "schedule payout"]

    async with running(settings=settings):
        failed = (await spans.ended("send orders"))[0]
        assert failed.attributes["error.type"] == "missing_topic"
        await prepare(engine, settings)
        async with running(billing, settings=settings, relay=False):
            receipts = await spans.ended("create answers", count=3)
    assert [spans.ancestry(each) for each in receipts] == [
        [kind, "create orders", "process orders", "create answers"] for kind in ("session", "django", "async")
    ]
    record, created = (await read_topic(settings, "orders", 3))[0], spans.named("create orders")[0].context
    assert (
        header(record, "traceparent") == f"00-{created.trace_id:032x}-{created.span_id:016x}-{created.trace_flags:02x}"
    )
    assert header(record, "ce_inreplyto") is None
    processed = spans.named("process orders")[0]
    assert (processed.kind, linked(processed)) == (SpanKind.CONSUMER, {created.span_id})
    assert dict(processed.attributes).items() >= {
        ("messaging.system", "kafka"),
        ("messaging.operation.type", "process"),
        ("messaging.destination.name", record.topic),
        ("messaging.consumer.group.name", settings.group_prefix + "billing"),
        ("messaging.destination.partition.id", str(record.partition)),
        ("messaging.kafka.offset", record.offset),
    }


async def test_a_batch_links_to_its_messages_whose_receipts_keep_their_own_traces(engine, settings, spans):
    consumer = Consumer("billing")

    @consumer.listener
    async def bill(orders: list[Order]) -> list[Billed]:
        with in_span("the listener's own"):
            return [Billed(customer=each.customer, number=each.number) for each in orders]

    await prepare(engine, settings)
    await deliver(engine, settings, consumer, *(traced(order("a", n), traceparent(n), f"v={n}") for n in (1, 2, 3)))
    (batch,) = [each for each in spans.named("process orders") if "messaging.batch.message_count" in each.attributes]
    assert (batch.parent, linked(batch), batch.attributes["messaging.batch.message_count"]) == (None, {1, 2, 3}, 3)
    assert spans.named("the listener's own")[0].parent.span_id == batch.context.span_id
    for number, receipt in enumerate(await read_topic(settings, "answers", 3), 1):
        assert linked(spans.named("process orders", number)[0]) == {number, batch.context.span_id}
        assert header(receipt, "traceparent")[:36] == traceparent(number)[:36]
        assert (header(receipt, "tracestate"), header(receipt, "ce_inreplyto")) == (f"v={number}", f"a-{number}")


async def test_failures_stay_in_their_trace_and_no_span_quotes_a_payload(engine, settings, spans):
    await prepare(engine, settings)
    events = [
        order("a", 1, f"once {MARK}"),
        order("a", 1, f"once {MARK}"),
        order("a", 1, f"other {MARK}"),
        order(MARK, 4, f"refuse {MARK}", operation="for bob@example.com"),
        order("e", 5, f"sql {MARK}"),
        order("f", 6) | {"value": f'{{"number": "{MARK}"}}'.encode()},
    ]
    await deliver(engine, settings, billing, *(traced(each, traceparent(n)) for n, each in enumerate(events, 1)))

    def told(name, number):
        about = [each.attributes for each in spans.named(name, number)]
        return [(each.get("counterfoil.outcome"), each.get("error.type")) for each in about]

    assert told("process orders", 1) == [(None, "ValueError"), (None, None)]
    assert spans.named("process orders", 1)[0].status.status_code == StatusCode.ERROR
    assert told("settle orders", 1) == [("parked", "ValueError")]
    assert (told("process orders", 2), told("settle orders", 2)) == ([], [("duplicate", None)])
    assert told("settle orders", 3) == [("conflicting", "conflict")]
    assert told("process orders", 4) == [("refused", None)]
    assert told("settle orders", 6) == [("parked", "unreadable")]
    answers = {
        header(each, "ce_type"): header(each, "traceparent") for each in await read_topic(settings, "answers", 3)
    }
    assert {type: int(parent[3:35], 16) for type, parent in answers.items()} == {
        "billed": 1,
        "order.conflict": 3,
        "order.refused": 4,
    }
    assert MARK not in spans.text() and "bob@" not in spans.text()


async def test_a_malformed_context_is_ignored(engine, settings, spans):
    await prepare(engine, settings)
    parents = [b"\xff\xfe", "00-zz-1-01", traceparent(0), traceparent(1) + "\nce_tenant", "0" * 100_000]
    states = [b"\xff", "a=1\nb=2", ",".join(f"key{n}={'x' * 200}" for n in range(4))]
    events = [traced(order("a", n), parent) for n, parent in enumerate(parents)]
    events += [traced(order("a", 10 + n), traceparent(2), state) for n, state in enumerate(states)]
    await deliver(engine, settings, billing, *events)
    receipts = await read_topic(settings, "answers", len(events))
    assert not await dead_letters(engine)
    assert [each.parent is None for each in spans.named("process orders")] == [True] * 5 + [False] * 3
    assert {header(each, "tracestate") for each in receipts} == {None}


async def test_the_largest_message_is_the_same_with_a_trace_and_reaches_kafka(engine, settings, spans):
    await ensure_topics(settings, ["orders"])
    async with engine.begin() as connection:
        await enqueue(connection, Order(customer="a", number=1))
        ((data, attributes),) = (
            await connection.exec_driver_sql("SELECT data, attributes FROM counterfoil.outbox")
        ).all()
        room = MAX_MESSAGE_BYTES - len(data) - len(attributes.rpartition(b"\n\n")[0]) - 1
        await enqueue(connection, Order(customer="a", number=1, note="x" * room))
        with pytest.raises(ContractError, match="1,000,001 bytes"):
            await enqueue(connection, Order(customer="a", number=1, note="x" * (room + 1)))
    async with running(settings=settings):
        assert header((await read_topic(settings, "orders", 2))[1], "traceparent")


async def test_with_tracing_off_no_context_is_written_or_passed_on(engine, settings):
    await prepare(engine, settings)
    caller = trace.NonRecordingSpan(trace.SpanContext(1, 1, is_remote=True))
    with trace.use_span(caller):
        async with engine.begin() as connection:
            await enqueue(connection, Order(customer="a", number=1))
    ((attributes,),) = await rows(engine, "SELECT attributes FROM counterfoil.outbox")
    assert attributes.count(b"\n") == 5 and len(headers_of(attributes)) == 8
    await publish(settings, "orders", traced(order("b", 2), traceparent(2)))
    async with running(billing, settings=settings):
        receipts = await read_topic(settings, "answers", 2)
        await caught_up(engine, settings)
    assert [[name for name, _ in each.headers[-2:]] for each in receipts] == [["ce_inreplyto", "counterfoil_order"]] * 2
