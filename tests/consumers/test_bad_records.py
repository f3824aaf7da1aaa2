"""Any record is handled or kept, and its neighbours are applied."""

from types import SimpleNamespace

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from counterfoil.consumers.admin import Selection, dismiss_dead_letters, parked_record, retry_dead_letters
from counterfoil.consumers.pipeline.decode import RecordDecoder
from counterfoil.contracts import Refusal
from tests.support.kafka import event, header, publish, read_topic
from tests.support.shop import Order, billing, dead_letters, deliver, effects, move_group, order


def with_headers(record, *extra, without=()):
    return record | {"headers": [each for each in record["headers"] if each[0] not in without] + list(extra)}


UNREADABLE = [
    event("order", "not json", b"{", key="1"),
    event("order", "not utf-8", b'{"customer":"\xff","number":1}', key="2"),
    event("order", "null value", None, key="3"),
    event("order", "deep", b"[" * 10_000 + b"]" * 10_000, key="4"),
    event("order", "wrong shape", {"customer": "x"}, key=b"\0\xff"),
    event("order", "NUL in a field name", {"\0": 1}, key="5"),
    event("order", "NUL \0 in the operation", {"customer": "x", "number": 1}, key="6"),
    event("order", "k" * 3000, {"customer": "x", "number": 1}, key="7"),
    with_headers(order("x", 1, key="8"), without=["ce_type"]),
    with_headers(order("x", 2, key="9"), ("ce_tenant", None), without=["ce_tenant"]),
    with_headers(order("x", 3, key="10"), ("ce_operation", b"\xff"), without=["ce_operation"]),
    with_headers(order("x", 4, key="11"), ("ce_operation", b"another")),
    {"value": b"no headers at all", "key": None, "headers": []},
]
ODD_BUT_READABLE = [
    with_headers(order("binary header", 1), ("trace", b"\xff\0")),
    with_headers(order("null header", 1), ("trace", None)),
    with_headers(order("reply_to", 1), ("reply_to", b"elsewhere")),
    order("NUL key", 1, key=b"\0"),
    order("long key", 1, key=bytes(range(256)) * 20),
    order("no key", 1, key=None),
]


@pytest.mark.usefixtures("shop")
async def test_bad_records_are_kept_byte_for_byte_and_only_once(engine, settings):
    mixed = [each for n, bad in enumerate(UNREADABLE) for each in (bad, order("good", n))] + ODD_BUT_READABLE
    await deliver(engine, settings, billing, *(each | {"partition": 0} for each in mixed))
    await move_group(settings, 0)
    await retry_dead_letters(engine, Selection(cause="unreadable"))
    await deliver(engine, settings, billing, order("last", 1, partition=0))

    assert len(await effects(engine)) == len(UNREADABLE) + len(ODD_BUT_READABLE) + 1
    letters = await dead_letters(engine)
    kept = [await parked_record(engine, letter.id) for letter in letters]
    assert [(r.key, r.value, r.headers) for r in kept] == [(r["key"], r["value"], r["headers"]) for r in UNREADABLE]
    assert {letter.cause for letter in letters} == {"unreadable"}

    assert len(await dismiss_dead_letters(engine, Selection(owner="billing"), "junk")) == len(UNREADABLE)
    await deliver(engine, settings, billing)
    refusals = [r for r in await read_topic(settings, "answers") if header(r, "ce_type") == "order.refused"]
    assert [Refusal[Order].from_wire(each.value).request for each in refusals] == [None] * 6


@pytest.mark.usefixtures("shop")
async def test_a_header_name_that_is_not_utf8_stops_nothing(engine, settings):
    class RawName(str):
        def encode(self, *_):
            return b"\xff\xfe"

    await publish(settings, "orders", *(order("before", n, partition=n) for n in range(3)))
    with pytest.MonkeyPatch.context() as patch:
        # Only the pure-Python builder can be talked into writing what librdkafka writes freely.
        for module in ("message_accumulator", "producer"):
            patch.setattr(f"aiokafka.producer.{module}.DefaultRecordBatchBuilder", _DefaultRecordBatchBuilderPy)
        await publish(settings, "orders", with_headers(order("odd", 1, partition=1), (RawName("x"), b"")))
    await deliver(engine, settings, billing, order("after", 1, partition=1))
    assert sorted(await effects(engine)) == ["after-1", "before-0", "before-1", "before-2", "odd-1"]


@pytest.mark.usefixtures("shop")
async def test_one_dismissal_by_cause_clears_a_key_full_of_unreadable_messages(engine, settings):
    junk = [event("order", str(n), b"{", key="a") for n in range(150)]
    await deliver(engine, settings, billing, *junk[:100], order("a", 1), *junk[100:], order("a", 2))
    assert len(await dismiss_dead_letters(engine, Selection(cause="unreadable"), "junk")) == 150
    await deliver(engine, settings, billing)
    assert await effects(engine) == ["a-1", "a-2"]


@pytest.mark.usefixtures("shop")
@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
async def test_compressed_transactions_apply_only_if_they_committed(engine, settings, codec):
    async with AIOKafkaProducer(
        bootstrap_servers=settings.kafka_bootstrap, transactional_id=settings.group_prefix, compression_type=codec
    ) as producer:
        for number, end in enumerate([producer.abort_transaction, producer.commit_transaction] * 2):
            await producer.begin_transaction()
            await producer.send_and_wait(settings.topic_prefix + "orders", **order("a", number, "x" * 500))
            await end()
    await deliver(engine, settings, billing, order("a", 4))
    assert await effects(engine) == ["a-1", "a-3", "a-4"]


names = st.sampled_from(["ce_type", "ce_operation", "ce_tenant", "ce_id", "ce_source", "ce_time"]) | st.text(max_size=3)
values = st.none() | st.just(b"order") | st.binary(max_size=20) | st.text(max_size=20).map(str.encode)
fragments = st.sampled_from([b"{", b"}", b"[", b"]", b'"a"', b":", b",", b"1e400", b"-", b"\\u", b'"', b"null", b"0.1"])


@hypothesis_settings(derandomize=True, max_examples=500, deadline=None, database=None)
@given(
    headers=st.lists(st.tuples(names, values), max_size=6),
    well_named=st.booleans(),
    key=st.none() | st.binary(max_size=8),
    value=st.none() | st.binary(max_size=40) | st.lists(fragments, max_size=10).map(b"".join),
)
def test_any_bytes_and_headers_decode_to_a_message_or_a_dead_letter(headers, well_named, key, value):
    headers += [("ce_type", b"order"), ("ce_operation", b"1")] if well_named else []
    record = SimpleNamespace(topic="orders", partition=0, offset=0, timestamp=-1, key=key, value=value, headers=headers)
    (message,) = RecordDecoder(billing, "", "billing").decode_records([record])
    assert message.route or message.failure
    assert (len(message.id), len(message.compute_ordering_key("billing")), len(message.fingerprint)) == (32, 32, 32)
    assert "\0" not in message.tenant + message.type + message.operation
    assert message.time.tzinfo is not None
