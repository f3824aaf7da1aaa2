"""The pure stages of the consumer pipeline: decode, classify and build the write set."""

from copy import copy
from types import SimpleNamespace

from counterfoil.consumers.pipeline.classify import classify_records
from counterfoil.consumers.pipeline.decode import RecordDecoder, find_undeclared_types
from counterfoil.consumers.pipeline.types import (
    Blocked,
    Completed,
    DispatchResult,
    Failed,
    Failure,
    InboxEntry,
    InboxSnapshot,
    OutcomeCounts,
)
from counterfoil.consumers.pipeline.write_set import WriteRules, build_write_set
from counterfoil.contracts import Envelope
from tests.support.kafka import event
from tests.support.shop import billing, order

RULES = WriteRules(
    consumer=billing, id_scope="billing", time="2027-01-01T00:00:00.000Z", counts_deliveries=True, resends_replies=True
)


def build_records(*events):
    return [
        SimpleNamespace(**event | {"topic": "orders", "partition": 0, "offset": offset, "timestamp": 0})
        for offset, event in enumerate(events)
    ]


def decode_events(*events):
    return RecordDecoder(billing, "", "billing").decode_records(build_records(*events))


def test_ordering_key_depends_on_tenant_and_key_but_not_on_topic_or_partition():
    first, moved, other_tenant = decode_events(order("a", 1), order("a", 2), order("a", 3, tenant="other"))
    moved.record.topic, moved.record.partition = "cancellations", 7
    keys = [message.compute_ordering_key("billing") for message in (first, moved, other_tenant)]
    assert keys[0] == keys[1] != keys[2]


def test_only_types_without_listener_are_undeclared():
    records = build_records(order("a", 1), event("refund", "1", {}), event("order", "2", b"{"))
    assert find_undeclared_types(billing, "", records) == {("orders", "refund")}


def test_classification_covers_inbox_window_and_handled_offsets():
    changed = order("a", 9, operation="a-3")
    window = decode_events(order("a", 1), order("a", 2), order("a", 3), order("a", 3), changed)
    entries = {window[1].id: InboxEntry(window[1].fingerprint, "applied", None)}
    classified = classify_records(window, InboxSnapshot(entries=entries), None, {("orders", 0): 2})
    assert [type(item).__name__ for item in classified] == ["Expired", "Duplicate", "New", "Duplicate", "Conflicting"]


def test_write_set_ends_at_first_unprocessed_message_and_mutates_no_input():
    window = decode_events(order("a", 1), order("a", 1), order("b", 1), order("b", 2), order("c", 1))
    receipt, entries = Envelope("answers", b"a", b"{}", b"id"), {}
    results = {
        window[0].id: Completed("applied", [receipt]),
        window[2].id: Failed(Failure("KeyError", "missing")),
        window[3].id: Blocked(None),
    }
    classified = classify_records(window, InboxSnapshot(), None, {})
    classified_before = [copy(item) for item in classified]
    write_set = build_write_set(classified, DispatchResult(results, window[4], ()), entries, RULES)
    assert write_set.counts == OutcomeCounts(applied=1, duplicate=1, parked=2)
    assert write_set.envelopes == [receipt]
    assert [row.operation for row in write_set.inserted_rows] == ["b-1", "b-2"]
    assert [attempt.cause for attempt in write_set.failed_attempts.values()] == ["KeyError"]
    (update,) = write_set.position_updates.values()
    assert (write_set.processed_count, update.next_offset, update.duplicate_count) == (4, 4, 1)
    assert (entries, classified) == ({}, classified_before)
