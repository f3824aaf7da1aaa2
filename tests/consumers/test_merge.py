"""The merge and the assignor, on generated histories. They do no I/O."""

import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from aiokafka.coordinator.protocol import ConsumerProtocolMemberMetadata

from counterfoil.consumers.workers.assignor import CopartitionAssignor
from counterfoil.consumers.workers.fetch import Fetched
from counterfoil.consumers.workers.merge import MAX_BUFFERED_FETCHES, PartitionMerger
from counterfoil.contracts.ordering import ORDER_HEADER, Routing, build_order_header

FETCH_RECORD_COUNT = 5


def append_record(logs, partition, headers, *, key=None, number=0, timestamp=None):
    log = logs[partition]
    fields = partition._asdict() | {"offset": len(log), "key": key, "number": number}
    log.append(SimpleNamespace(**fields, timestamp=timestamp, headers=headers))


def generate_history(generator, counts):
    """Yield each record's arguments for `append_record`, raising `counts` at random. Timestamps are meaningless."""
    sequences = {"a": 10**9, "b": 0, "c": 500}
    resize_counts, used_counts = defaultdict(int), {}
    for number in range(400):
        if generator.random() < 0.005:
            counts[generator.choice(list(counts))] += generator.choice((1, 2, 6))
        (outbox_id,) = generator.choices(("a", "b", "c", None), (20, 10, 1, 3))
        topic, key_hash = generator.choice(list(counts)), generator.randrange(30)
        options = {"number": number, "timestamp": generator.choice((None, -1, generator.randrange(10**6)))}
        headers = []
        if outbox_id is not None:
            resize_counts[outbox_id] += used_counts.get((outbox_id, topic), counts[topic]) != counts[topic]
            used_counts[outbox_id, topic] = counts[topic]
            sequences[outbox_id] += 1
            routing = Routing(outbox_id, resize_counts[outbox_id], counts[topic])
            headers, options["key"] = [build_order_header(routing, sequences[outbox_id])], (outbox_id, key_hash)
        yield TopicPartition(topic, key_hash % counts[topic]), headers, options


def fetch_records(logs, partition, offset):
    records = logs[partition][offset : offset + FETCH_RECORD_COUNT]
    return Fetched(records, offset + len(records))


def step_member(merger, logs, positions, generator):
    """Do what `OrderedReader` does, with some fetches left unanswered, and return the records in handling order."""
    offsets = merger.get_fetch_offsets()
    for partition, offset in offsets.items():
        assert offset - positions[partition] < MAX_BUFFERED_FETCHES * FETCH_RECORD_COUNT
    merger.add_records(
        {
            partition: fetch_records(logs, partition, offset)
            for partition, offset in offsets.items()
            if offset < len(logs[partition]) and generator.random() < 0.5
        }
    )
    groups = merger.release_records()
    merger.set_watermarks({partition: len(logs[partition]) for partition in merger.get_missing_watermarks()})
    merger.set_positions(positions)
    for partition, offset in merger.get_scan_offsets().items():
        merger.add_scan(partition, fetch_records(logs, partition, offset))
    generator.shuffle(groups)
    for group in groups:
        positions.update(group.ends)
    return [record for group in groups for record in group.records]


@pytest.mark.parametrize("member_count", [1, 3])
@pytest.mark.parametrize("initial_counts", [{"x": 6}, {"x": 4, "y": 4}, {"x": 6, "y": 4, "z": 2}], ids=str)
def test_merge_keeps_key_order_of_each_outbox_with_bounded_buffers(initial_counts, member_count, caplog):
    for seed in range(12):
        generator, counts, logs = random.Random(seed), dict(initial_counts), defaultdict(list)
        history = list(generate_history(generator, counts))
        partitions = [TopicPartition(topic, index) for topic, count in counts.items() for index in range(count)]
        generator.shuffle(partitions)
        positions = dict.fromkeys(partitions, 0)
        mergers = [
            PartitionMerger(dict.fromkeys(partitions[index::member_count], 0), counts) for index in range(member_count)
        ]
        for merger in mergers:
            merger.add_partitions(counts)
        handled, pending = [], history[::-1]
        for step_index in range(5000):
            # Even seeds read a backlog, and odd seeds read while the records are appended.
            for _ in range(min(len(pending), 3 if seed % 2 else len(pending))):
                partition, headers, options = pending.pop()
                append_record(logs, partition, headers, **options)
            merger = mergers[step_index % member_count]
            merger.are_counts_settled = not pending
            handled += step_member(merger, logs, positions, generator)
            if len(handled) == len(history):
                break
        assert sorted(record.number for record in handled) == list(range(len(history))), f"seed {seed}"
        numbers = defaultdict(list)
        for record in handled:
            numbers[record.key or (record.topic, record.partition)].append(record.number)
        assert all(key_numbers == sorted(key_numbers) for key_numbers in numbers.values()), f"seed {seed}"
    assert not caplog.records


def test_contradictory_and_malformed_order_headers_do_not_stop_merge(caplog):
    logs, first, second = defaultdict(list), TopicPartition("x", 0), TopicPartition("y", 0)
    for partition, outbox_id, sequence in ((first, "a", 9), (first, "b", 1), (second, "b", 9), (second, "a", 1)):
        append_record(logs, partition, [build_order_header(Routing(outbox_id, 0, 1), sequence)])
    for value in (None, b"\xff", b"a.0.0:1", b"a.0.1:z"):
        append_record(logs, first, [("ce_time", value), (ORDER_HEADER, value)])
    positions = {first: 0, second: 0}
    merger, generator = PartitionMerger(positions, {"x": 1, "y": 1}), random.Random(0)
    assert sum(len(step_member(merger, logs, positions, generator)) for _ in range(50)) == 8
    assert "contradict" in caplog.text


def test_record_after_partition_increase_waits_for_older_unstamped_records_of_another_member():
    logs, old_partition, new_partition = defaultdict(list), TopicPartition("x", 0), TopicPartition("x", 1)
    for timestamp in (10, 20, 40):
        append_record(logs, old_partition, [], timestamp=timestamp)
    append_record(logs, new_partition, [build_order_header(Routing("a", 1, 2), 1)], timestamp=30)
    merger, generator = PartitionMerger({new_partition: 0}, {"x": 2}), random.Random(0)
    merger.add_partitions({"x": 2})
    released_counts = []
    for next_offset in range(3):
        positions = {old_partition: next_offset, new_partition: 0}
        released_counts.append(sum(len(step_member(merger, logs, positions, generator)) for _ in range(20)))
    assert released_counts == [0, 0, 1]


def test_unstamped_record_and_its_successor_after_partition_increase_share_a_group():
    logs, partitions = defaultdict(list), [TopicPartition("x", index) for index in range(3)]
    append_record(logs, partitions[1], [], number=1, timestamp=1)
    for number, partition in enumerate(partitions, 2):
        header = build_order_header(Routing("a", 1, 3), number)
        append_record(logs, partition, [header], number=number, timestamp=number)
    merger = PartitionMerger(dict.fromkeys(partitions, 0), {"x": 3})
    merger.add_records({partition: fetch_records(logs, partition, 0) for partition in partitions})
    assert [[record.number for record in group.records] for group in merger.release_records()] == [[1, 2]]


def test_record_is_held_while_partition_with_same_keys_is_unavailable():
    logs = defaultdict(list)
    partitions = [TopicPartition(topic, index) for topic in "xy" for index in range(2)]
    merger = PartitionMerger(dict.fromkeys(partitions, 0), {"x": 2, "y": 2})
    merger.unavailable_partitions.add(TopicPartition("y", 0))
    for partition in partitions[:2]:
        append_record(logs, partition, [build_order_header(Routing("a", 0, 2), 1)])
    merger.add_records({partition: fetch_records(logs, partition, 0) for partition in partitions[:2]})
    assert merger.release_records() == []
    merger.set_watermarks({TopicPartition("y", 1): 0})
    assert [group.ends for group in merger.release_records()] == [{TopicPartition("x", 1): 1}]


@pytest.mark.parametrize(
    ("subscriptions", "expected"),
    [
        (["x", "x"], [{"x": [0, 2]}, {"x": [1, 3]}]),
        (["xy", "xy", "xy"], [{"x": [0, 2], "y": [0, 2, 4]}, {"x": [1, 3], "y": [1, 3, 5]}, {}]),
        (["x", "xy", "z"], [{}, {"x": [0, 1, 2, 3], "y": [0, 1, 2, 3, 4, 5]}, {"z": [0, 1]}]),
    ],
)
def test_assignor_gives_partitions_that_share_keys_to_one_member(subscriptions, expected):
    cluster = SimpleNamespace(partitions_for_topic=lambda topic: set(range({"x": 4, "y": 6, "z": 2}[topic])))
    members = {
        str(index): ConsumerProtocolMemberMetadata(0, list(topics), b"") for index, topics in enumerate(subscriptions)
    }
    assignments = CopartitionAssignor.assign(cluster, members)
    assert [dict(assignments[member].assignment) for member in members] == expected
