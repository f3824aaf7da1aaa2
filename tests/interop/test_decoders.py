"""What a decoder found is what every later step goes by; the record is what a dead letter keeps."""

import base64
import json
import re
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from cloudevents.core.bindings import kafka as cloudevents_kafka
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from sqlalchemy.ext.asyncio import AsyncSession

from counterfoil.consumers import Consumer, Delivery, ListenerError, Policy, running
from counterfoil.consumers.admin import Selection, dismiss_dead_letters, parked_record, replay, retry_dead_letters
from counterfoil.consumers.decoders import CloudEvents, Debezium, Decoded, FromField, FromHeader, FromOffset, Spring
from counterfoil.consumers.pipeline.decode import RecordDecoder
from counterfoil.consumers.pipeline.processor import Processor
from counterfoil.consumers.pipeline.sources import RetrySource
from counterfoil.consumers.pipeline.types import IgnoredRecord
from counterfoil.contracts import Conflict, ContractError, Refusal, Tombstone, seal
from counterfoil.runtime import ensure_topics
from tests.support.kafka import event, header, publish, read_topic
from tests.support.processes import ROOT
from tests.support.sending import commit
from tests.support.shop import (
    Billed,
    Order,
    bill,
    caught_up,
    dead_letters,
    deliver,
    effects,
    finish,
    move_group,
    prepare,
    rows,
)


class Erased(Tombstone, type="erased", topic="orders", key="customer"):
    customer: str


@pytest.fixture
async def shop(engine, settings):
    await prepare(engine, settings)


def billing(decoder, erased=None):
    consumer = Consumer("billing", decoder=decoder)

    @consumer.listener(policy=Policy(attempts=2, first_retry_s=0.01))
    async def take(order: Order, session: AsyncSession, delivery: Delivery) -> Billed:
        assert order.note != "fail"
        return await bill(order, session, delivery)

    if erased is not None:

        @consumer.listener
        async def erase(tombstone: Erased) -> None:
            erased.append(tombstone.customer)

    return consumer


def foreign(value, key=b"a", **headers):
    value = json.dumps(value).encode() if isinstance(value, dict) else value
    return {"key": key, "value": value, "partition": 0, "headers": [(n, v.encode()) for n, v in headers.items()]}


def payload(number, note="", customer="a"):
    return {"customer": customer, "number": number, "note": note}


def wrapped(number, note="", *, id=None, key=b"a"):
    return foreign(
        {"schema": {"type": "string"}, "payload": json.dumps(payload(number, note))}, key, id=id or str(number)
    )


def typed(name, number):
    return foreign(payload(number), id=str(number), __TypeId__=name)


def spring(**types):
    return Spring(types, operation=FromHeader("id"), tenant="acme")


def read(consumer, sent, **place):
    record = SimpleNamespace(**{"topic": "orders", "offset": 0, "timestamp": 0} | sent | {"partition": 0} | place)
    return RecordDecoder(consumer, "", consumer.name).decode_records([record])[0]


@pytest.mark.usefixtures("shop")
async def test_duplicates_conflicts_refusals_retries_dismissals_and_replay_use_the_decoded_data(engine, settings):
    consumer, failing = billing(Debezium(Order)), wrapped(5, "fail", key=b"other")
    same_but_bare, changed = foreign(payload(1), id="1"), wrapped(2, id="1")
    sent = [wrapped(1), same_but_bare, changed, wrapped(3, "refuse"), wrapped(4, "fail once"), failing]
    await deliver(engine, settings, consumer, *sent)
    (letter,) = await dead_letters(engine)
    assert (await parked_record(engine, letter.id)).value == failing["value"]
    await dismiss_dead_letters(engine, Selection(owner="billing"), "no")
    await deliver(engine, settings, consumer)

    answers = await read_topic(settings, "answers")
    refusals = [Refusal[Order].from_wire(r.value) for r in answers if header(r, "ce_type") == "order.refused"]
    conflicts = [Conflict[Order].from_wire(r.value) for r in answers if header(r, "ce_type") == "order.conflict"]
    assert {each.code: each.request.number for each in refusals + conflicts} == {
        "conflict": 2,
        "no_credit": 3,
        "dismissed": 5,
    }
    tally = (await finish(replay(consumer, engine, settings, start="beginning"))).tally
    assert (tally.duplicate, tally.conflicting) == (5, 1)
    assert await effects(engine) == ["a-1", "a-4"]
    assert await rows(engine, "TABLE counterfoil.echoes") == []


@pytest.mark.usefixtures("shop")
async def test_a_mended_decoder_applies_its_dead_letters_once_and_in_order(engine, settings):
    sent = [typed("old", 1), typed("new", 1), typed("new", 2), typed("new", 2), typed("old", 3), typed("new", 3)]
    await deliver(engine, settings, billing(spring(old=Order, noise=None)), typed("noise", 9), *sent, typed("new", 4))
    (letter,) = await dead_letters(engine)
    assert "'new'" in letter.detail
    assert await effects(engine) == ["a-1"]

    mended = billing(spring(old=Order, new=Order, noise=None))
    await retry_dead_letters(engine, Selection(owner="billing"))
    await deliver(engine, settings, mended)
    await move_group(settings, 0)
    await deliver(engine, settings, mended, typed("new", 2), typed("new", 5))
    assert await effects(engine) == ["a-1", "a-2", "a-3", "a-4", "a-5"]
    assert await rows(engine, "TABLE counterfoil.parked") == []
    assert await rows(engine, "SELECT outcome, count(*) FROM counterfoil.inbox GROUP BY 1") == [("applied", 5)]


@pytest.mark.usefixtures("shop")
async def test_a_dismissed_record_is_not_applied_by_a_decoder_that_can_read_it(engine, settings):
    await deliver(engine, settings, billing(spring(old=Order)), typed("new", 1))
    await dismiss_dead_letters(engine, Selection(owner="billing"), "not ours")
    await move_group(settings, 0)
    await deliver(engine, settings, billing(spring(old=Order, new=Order)), typed("new", 2))
    assert await effects(engine) == ["a-2"]
    assert await dead_letters(engine) == []


@pytest.mark.usefixtures("shop")
async def test_two_processes_that_identify_the_same_dead_letter_do_not_lose_it(engine, settings):
    await deliver(engine, settings, billing(spring(old=Order)), typed("new", 1))
    (id,) = await retry_dead_letters(engine, Selection(owner="billing"))
    mended, read_by_both = billing(spring(new=Order)), await parked_record(engine, id)
    for _ in range(2):
        await Processor(mended, engine, settings).process_window(RetrySource(records=[read_by_both]))
    await deliver(engine, settings, mended)
    assert await effects(engine) == ["a-1"]


@pytest.mark.usefixtures("shop")
async def test_a_parked_message_is_never_applied_under_another_identity(engine, settings):
    await deliver(engine, settings, billing(Debezium(Order)), wrapped(1, "fail"), wrapped(2))
    await dismiss_dead_letters(engine, Selection(owner="billing"), "no")
    await deliver(engine, settings, billing(Debezium(Order, tenant="other")))
    (letter,) = await dead_letters(engine)
    assert (letter.tenant, letter.operation, await effects(engine)) == ("default", "2", [])
    assert "identity" in letter.detail


@pytest.mark.usefixtures("shop")
async def test_a_decoder_that_raises_or_answers_nonsense_gives_dead_letters(engine, settings):
    data = json.dumps(payload(1)).encode()
    answers = {
        b"nothing": None,
        b"text": Decoded("order", "1", data.decode()),
        b"untyped": Decoded(None, "1", data),
        b"NUL": Decoded("order", "\0", data),
        b"surrogate": Decoded("order", "1", data, "\ud800"),
        b"number": Decoded("order", 1, data),
        b"good": Decoded("order", "1", data),
    }
    values = [b"\xff raises", *answers]
    await deliver(engine, settings, billing(lambda record: answers[record.value]), *(foreign(v, v) for v in values))
    letters = await dead_letters(engine)
    assert [(await parked_record(engine, each.id)).value for each in letters] == values[:-1]
    assert "KeyError" in letters[0].detail
    assert await effects(engine) == ["a-1"]


@pytest.mark.usefixtures("shop")
async def test_a_tombstone_is_sent_with_a_null_value_and_received_once(engine, settings):
    erased = []
    for _ in range(2):
        await commit(engine, [Erased(customer="zoë")])
    async with running(billing(CloudEvents(), erased), settings=settings):
        first, _ = await read_topic(settings, "orders", 2)
        await publish(settings, "orders", {"key": first.key, "value": None, "headers": list(first.headers)})
        await caught_up(engine, settings)
    assert (first.key, first.value, header(first, "ce_type")) == ("zoë".encode(), None, "erased")
    assert erased == ["zoë"] * 2


@pytest.mark.usefixtures("shop")
async def test_a_bare_tombstone_takes_its_identity_from_the_offset_only_by_choice(engine, settings):
    erased = []
    await deliver(engine, settings, billing(CloudEvents(), erased), foreign(None), foreign(None))
    (letter,) = await dead_letters(engine)
    assert ("tombstones=FromOffset()" in letter.detail, erased) == (True, [])

    chosen = billing(CloudEvents(tombstones=FromOffset()), erased)
    await retry_dead_letters(engine, Selection(owner="billing"))
    await deliver(engine, settings, chosen)
    await move_group(settings, 0)
    await deliver(engine, settings, chosen, foreign(None, b"b"))
    assert erased == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("decoder", "sent", "complaint"),
    [
        (CloudEvents(tombstones=FromOffset()), event("order", "1", None, key="a"), "value is null"),
        (CloudEvents(), event("erased", "1", {"customer": "a"}, key="a"), "a null value"),
        (CloudEvents(), event("erased", "1", None), "must have a key"),
        (CloudEvents(), event("erased", "1", None, key=b"\xff"), "UTF-8"),
        (CloudEvents(), foreign(b"[{}]", **{"content-type": "application/cloudevents-batch+json"}), "structured"),
        (CloudEvents(), foreign({"id": "1"}, **{"content-type": "application/cloudevents+json"}), "ce_type"),
        (spring(order=Order), foreign(payload(1), id="1"), "__TypeId__ header is missing"),
        (spring(order=Order), typed("os.system", 1), "map that to a contract"),
        (spring(order=Order), foreign(payload(1), __TypeId__="order"), "id header is missing"),
        (Debezium(Order), wrapped(1) | {"headers": [("id", b"1"), ("id", b"2")]}, "appears twice"),
        (Debezium(Order), foreign(b'"{"', id="1"), "not valid JSON"),
        (Debezium(Order, tenant=FromHeader("tenant")), wrapped(1), "tenant header is missing"),
        *[
            (Debezium(Order, operation=FromField("id")), foreign({"id": id}), "field id")
            for id in (1.5, True, None, "")
        ],
    ],
)
def test_what_cannot_be_told_is_a_dead_letter_that_says_why(decoder, sent, complaint):
    assert complaint in read(billing(decoder, []), sent).failure.detail


def test_a_null_value_is_a_dead_letter_where_no_tombstone_is_declared():
    assert "Tombstone" in read(billing(Debezium(Order)), foreign(None, id="1")).failure.detail


def test_identity_comes_from_the_fields_that_the_user_names():
    decoder = Debezium(Order, operation=FromField("meta", "id"), tenant=FromField("shop"))
    found = read(billing(decoder), foreign({"schema": None, "payload": {"meta": {"id": 2**70}, "shop": "acme"}}))
    assert (found.tenant, found.operation) == ("acme", str(2**70))


def test_a_topic_that_was_made_again_does_not_repeat_offset_identities():
    consumer = billing(Spring(Order, operation=FromOffset()))
    assert len({read(consumer, foreign(payload(1)), timestamp=time).id for time in (1, 1, 2)}) == 2


def test_one_event_is_the_same_operation_in_structured_and_binary_mode():
    time = datetime(2026, 1, 1, tzinfo=UTC)
    names = {"id": "1", "source": "shop", "type": "order", "time": time, "tenant": "acme", "inreplyto": "asked"}
    theirs = CloudEvent(names | {"specversion": "1.0", "datacontenttype": "application/json"}, payload(1))
    messages = [cloudevents_kafka.to_binary_event(theirs), cloudevents_kafka.to_structured_event(theirs)]
    sent = [{"key": None, "value": each.value, "headers": list(each.headers.items())} for each in messages]
    encoded = json.loads(sent[1]["value"])
    encoded["data_base64"] = base64.b64encode(json.dumps(encoded.pop("data")).encode()).decode()
    sent.append(foreign(encoded, **{"content-type": "Application/CloudEvents+JSON; charset=UTF-8"}))
    found = [read(billing(CloudEvents()), each) for each in sent]
    assert len({(each.id, each.fingerprint) for each in found}) == 1
    assert {(f.failure, f.tenant, f.time, f.in_reply_to) for f in found} == {(None, "acme", time, "asked")}


def test_structured_and_binary_mode_expose_same_attributes():
    attributes = {"specversion": "1.0", "id": "1", "source": "shop", "type": "order", "subject": 'zoë "7"'}
    attributes |= {"dataschema": "urn:order", "priority": 5, "urgent": True, "region": None}
    expected = {f"ce_{name}": value for name, value in attributes.items()} | {"ce_priority": "5", "ce_urgent": "true"}
    expected["content-type"] = "application/json"
    binary = foreign(payload(1), **{name: value for name, value in expected.items() if value is not None})
    structured = foreign(attributes | {"data": payload(1)}, **{"content-type": "application/cloudevents+json"})
    for sent in (binary, structured):
        message = read(billing(CloudEvents()), sent)
        assert {name: message.header(name) for name in expected} == expected
        assert (message.failure, message.header("ce_data")) == (None, None)


def test_structured_event_with_contradicting_type_header_is_dead_letter():
    structured = {"id": "1", "source": "shop", "type": "order", "data": payload(1)}
    headers = {"content-type": "application/cloudevents+json"}
    assert read(billing(CloudEvents()), foreign(structured, ce_type="order", **headers)).failure is None
    assert "differs" in read(billing(CloudEvents()), foreign(structured, ce_type="refund", **headers)).failure.detail


@pytest.mark.parametrize("value", [payload(1), None])
@pytest.mark.parametrize(
    ("decoder", "headers"),
    [
        (Debezium(Order), {"type": "OrderCancelled"}),
        (Debezium(Order), {"type": "cancelled.order"}),
        (Debezium(Order), {"ce_type": "order.cancelled"}),
        (Debezium(Order), {"eventType": "OrderCancelled"}),
        (Debezium(Order, type_header="eventType"), {"eventType": "OrderCancelled"}),
        (Spring(Order, operation=FromHeader("id")), {"__TypeId__": "com.acme.OrderCancelled"}),
    ],
)
def test_fixed_type_decoder_parks_record_that_states_another_type(decoder, headers, value):
    failure = read(billing(decoder, []), foreign(value, id="1", **headers)).failure
    assert f"{headers.copy().popitem()[1]!r}, but the decoder reads only Order" in failure.detail


@pytest.mark.parametrize(
    ("preset", "headers"),
    [
        (Debezium, {"type": "Order"}),
        (Debezium, {"type": "ORDER"}),
        (Debezium, {"ce_type": "order"}),
        (Debezium, {"eventType": "Order"}),
        (Spring, {"__TypeId__": "com.acme.Events$Order"}),
    ],
)
def test_fixed_type_decoder_keeps_identity_of_record_that_states_its_type(preset, headers):
    consumer = billing(preset(Order, operation=FromHeader("id")))
    stated, unstated = (read(consumer, foreign(payload(1), id="1", **extra)) for extra in (headers, {}))
    assert (stated.failure, stated.id, stated.fingerprint) == (None, unstated.id, unstated.fingerprint)


def test_ignored_type_needs_no_identity():
    ignoring = Consumer("billing", ignores=["other"])
    assert isinstance(read(ignoring, foreign(b"x", ce_type="other")), IgnoredRecord)
    mapping = billing(Spring({"o": Order, "x": None}, operation=FromOffset(), tenant=FromHeader("t")))
    assert isinstance(read(mapping, typed("x", 1)), IgnoredRecord)
    assert read(billing(CloudEvents()), foreign(b"x", ce_type="other")).failure.cause == "unreadable"


@pytest.mark.parametrize(
    ("declare", "complaint"),
    [
        (lambda: Spring(Order), "say where the operation key is"),
        (lambda: Spring(Order, operation="id"), "FromHeader"),
        (lambda: Debezium(Order, tenant=FromOffset()), "no tenant"),
        (lambda: billing(CloudEvents), "preset such as"),
        (lambda: billing({"order": Debezium(Order)}).check(), "no listener on that topic"),
        (lambda: billing(Debezium(Billed)).check(), "would never be called"),
    ],
)
def test_a_decoder_that_could_lose_messages_is_refused_at_the_start(declare, complaint):
    with pytest.raises(ListenerError, match=complaint):
        declare()


def test_a_tombstone_has_a_key_and_nothing_else():
    with pytest.raises(ContractError, match="only its key"):

        class WithReason(Erased, type="erased", key="customer"):
            reason: str

    class Optional(Tombstone, type="erased", key="id"):
        id: int | None

    with pytest.raises(ContractError, match="no key"):
        seal(Optional(id=None), "1", "test", "", "acme", "1")


FRAGMENTS = [b"{", b"}", b'"', b":", b",", b'"schema":1,', b'"payload":', b'"id":', b"null", b"\\ud800", b"\xff", b"1"]


@hypothesis_settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(value=st.none() | st.lists(st.sampled_from([*FRAGMENTS, b"[" * 5000]), max_size=8).map(b"".join))
def test_no_value_makes_a_preset_raise_or_skip(value):
    sent = foreign(value, value, id="1", **{"content-type": "application/cloudevents+json"})
    for decoder in (CloudEvents(), Debezium(Order), Spring(Order, operation=FromField("id"))):
        found = read(billing(decoder, []), sent)
        assert not isinstance(found, IgnoredRecord)
        assert found.failure is None or "decoder raised" not in found.failure.detail


async def test_the_examples_in_the_docs_do_what_the_page_says(engine, settings, capsys):
    page = {}
    for block in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/interop.md").read_text(), re.DOTALL | re.MULTILINE):
        exec(block, page)
    await ensure_topics(settings, page["crm"].topics)
    joined = foreign({"id": 7, "name": "Zoë"}, b"7", eventId="1", __TypeId__="com.acme.CustomerJoined")
    await publish(
        settings, "customers", joined, foreign(b"{}", __TypeId__="com.acme.CustomerSeen"), foreign(None, b"7")
    )
    await publish(settings, "outbox.event.order", foreign(b'"{\\"total_minor\\":5}"', id="1"))
    async with running(page["crm"], settings=settings):
        await caught_up(engine, settings, "crm")
    printed = sorted(capsys.readouterr().out.splitlines())
    assert printed == ["CustomerErased(id=7)", "CustomerJoined(id=7, name='Zoë')", "OrderPlaced(total_minor=5)"]
    assert await dead_letters(engine) == []
    assert page["legacy"](SimpleNamespace(value=b"e;5")) == Decoded("order.placed", "e", b'{"total_minor": 5}', "acme")
