"""Merges partitions so that each key's records from one outbox come in the relay's send order. No I/O.

The relay sends a record only after, or in one transaction with, the earlier records of its key. So a record may be
released once every partition that can hold its key has either a later record of the same outbox next, or no further
record of that outbox below a high watermark that was read after the record was fetched.
"""

import heapq
import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import groupby
from math import gcd, inf
from typing import NamedTuple

from aiokafka import ConsumerRecord, TopicPartition

from counterfoil.consumers.workers.fetch import Fetched
from counterfoil.contracts.ordering import ORDER_HEADER, Routing, parse_order_header, parse_routing

log = logging.getLogger("counterfoil.consumer")

# A partition is not fetched while it has records of this many fetches buffered.
MAX_BUFFERED_FETCHES = 2


class RecordGroup(NamedTuple):
    """Records to handle in list order, and each partition's offset after them. No two groups share a key."""

    records: list[ConsumerRecord]
    ends: dict[TopicPartition, int]


class _Stamp(NamedTuple):
    routing: Routing
    sequence: int


@dataclass(slots=True)
class _Run:
    """Consecutive records with one order header, or one record without a valid header."""

    records: list[ConsumerRecord]
    stamp: _Stamp | None
    sort_key: tuple[float, int, TopicPartition]
    fetch_index: int


class _Match(NamedTuple):
    """A record that a scan has found. `time_ms` is its estimated time, or infinity if it has a stamp."""

    offset: int
    stamp: _Stamp | None
    time_ms: float
    key: bytes | None


@dataclass(slots=True)
class _Search:
    """The search for an outbox's next records beyond a partition's buffer. It keeps the matches of one scan."""

    offset: int = 0
    """The first offset not yet searched."""
    matches: deque[_Match] = field(default_factory=deque)
    sequences: dict[bytes | None, deque[int]] = field(default_factory=dict)
    """Those of the stamped `matches`, by key."""
    watermark: int | None = None
    watermark_fetch_index: int = 0
    complete_fetch_index: int = 0
    """The search has passed a high watermark that was read after this fetch."""

    def add_match(self, match: _Match) -> None:
        self.matches.append(match)
        if match.stamp is not None:
            self.sequences.setdefault(match.key, deque()).append(match.stamp.sequence)

    def advance_to(self, offset: int) -> None:
        """Forget the matches below `offset`, and complete the search if it has reached its watermark."""
        self.offset = max(self.offset, offset)
        while self.matches and self.matches[0].offset < offset:
            match = self.matches.popleft()
            if match.stamp is not None:
                self.sequences[match.key].popleft()
        if not self.matches:
            self.sequences.clear()
        if self.watermark is not None and self.offset >= self.watermark:
            self.complete_fetch_index, self.watermark = self.watermark_fetch_index, None

    def may_have_predecessor(self, records: Iterable[ConsumerRecord], sequence: int) -> bool:
        """Return False if the matches reach `sequence`, and none before it has a key of `records`."""
        if not self.matches or (last_stamp := self.matches[-1].stamp) is None or last_stamp.sequence < sequence:
            return True
        return any((found := self.sequences.get(record.key)) and found[0] < sequence for record in records)


@dataclass(slots=True, eq=False)
class _Partition:
    id: TopicPartition
    is_local: bool
    offset: int = 0
    """The first offset not yet fetched or, if the partition is not local, not known to be handled."""
    released_offset: int = 0
    runs: deque[_Run] = field(default_factory=deque)
    stamps: defaultdict[str, deque[_Stamp]] = field(default_factory=lambda: defaultdict(deque))
    fetch_ends: deque[int] = field(default_factory=deque)
    searches: defaultdict[str | None, _Search] = field(default_factory=lambda: defaultdict(_Search))
    """By outbox id. The search under None is for any record, and in a local partition only fetches advance it."""
    dependencies: dict[Routing | None, list[_Partition]] = field(default_factory=dict)
    """For records with each routing, the partitions that may still hold an earlier record of the same key."""


class PartitionMerger:
    """Buffers fetched records, and releases those that no unhandled record must precede.

    The local partitions, given in `offsets`, are fetched by the caller, who handles all released records before
    calling `release_records` again. The others are handled elsewhere. After each `release_records`, the `get_`
    methods and `awaited_positions` say what the merger has to learn before it can release more.
    """

    def __init__(self, offsets: Mapping[TopicPartition, int], partition_counts: Mapping[str, int]) -> None:
        self._partitions = {id: _Partition(id, True, offset, offset) for id, offset in offsets.items()}
        self._partition_counts = dict(partition_counts)
        self._fetch_index = 0
        self._unmerged: dict[TopicPartition, Fetched] = {}
        self._open_searches: dict[_Partition, set[str | None]] = defaultdict(set)
        self._blockers: dict[_Partition, _Partition] = {}
        self.routings: set[Routing] = set()
        """Those of all records that have been buffered."""
        self.awaited_positions: set[TopicPartition] = set()
        self.unavailable_partitions: set[TopicPartition] = set()
        self.are_counts_settled = False
        """Whether every relay can be assumed to know the current partition counts."""

    def add_partitions(self, partition_counts: Mapping[str, int]) -> None:
        """Track all partitions of these topics. Those not yet known are not local."""
        for topic, count in partition_counts.items():
            self._partition_counts[topic] = max(count, self._partition_counts.get(topic, 0))
        ids = [
            TopicPartition(topic, index) for topic, count in self._partition_counts.items() for index in range(count)
        ]
        if new_ids := [id for id in ids if id not in self._partitions]:
            self._partitions.update((id, _Partition(id, False)) for id in new_ids)
            for partition in self._partitions.values():
                partition.dependencies.clear()

    def add_records(self, fetched: Mapping[TopicPartition, Fetched]) -> None:
        self._fetch_index += 1
        is_independent = len(self._partition_counts) == 1 and not self._blockers
        is_independent = is_independent and all(self._is_independent(id, part.records) for id, part in fetched.items())
        for id, (records, end) in fetched.items():
            partition = self._partitions[id]
            partition.offset = end
            if is_independent:
                self._unmerged[id] = fetched[id]
            elif records:
                partition.fetch_ends.append(records[-1].offset)
                for run in _split_into_runs(id, records, self._fetch_index):
                    partition.runs.append(run)
                    if run.stamp is not None:
                        partition.stamps[run.stamp.routing.outbox_id].append(run.stamp)
                        self.routings.add(run.stamp.routing)

    def _is_independent(self, id: TopicPartition, records: Iterable[ConsumerRecord]) -> bool:
        """Return whether no record of a single-topic consumer can have a predecessor in another partition."""
        dependencies = self._partitions[id].dependencies
        routings = map(parse_routing, {value.partition(b":")[0] for value in set(map(_get_order_value, records))})
        return all(not routing or not routing.resize_count or dependencies.get(routing) == [] for routing in routings)

    def release_records(self) -> list[RecordGroup]:
        if self._unmerged:
            unmerged, self._unmerged = self._unmerged, {}
            for id, part in unmerged.items():
                self._partitions[id].released_offset = part.end
            return [RecordGroup(part.records, {id: part.end}) for id, part in unmerged.items()]
        runs = self._merge_runs()
        while (cycle_member := self._find_cycle_member()) is not None:
            log.warning("order headers in %s[%d] contradict those of another partition", *cycle_member.id)
            runs += [self._pop_run(cycle_member), *self._merge_runs()]
        return self._group_runs(runs)

    def _merge_runs(self) -> list[_Run]:
        self._open_searches.clear()
        self._blockers.clear()
        self.awaited_positions.clear()
        heap = [partition.runs[0].sort_key for partition in self._partitions.values() if partition.runs]
        heapq.heapify(heap)
        waiters: dict[_Partition, list[_Partition]] = defaultdict(list)
        runs = []
        while heap:
            partition = self._partitions[heapq.heappop(heap)[2]]
            if (blocker := self._find_blocker(partition)) is not None:
                self._blockers[partition] = blocker
                waiters[blocker].append(partition)
                continue
            self._blockers.pop(partition, None)
            runs.append(self._pop_run(partition))
            for candidate in (partition, *waiters.pop(partition, ())):
                if candidate.runs:
                    heapq.heappush(heap, candidate.runs[0].sort_key)
        return runs

    @staticmethod
    def _pop_run(partition: _Partition) -> _Run:
        run = partition.runs.popleft()
        if run.stamp is not None:
            partition.stamps[run.stamp.routing.outbox_id].popleft()
        if run.records[-1].offset == partition.fetch_ends[0]:
            partition.fetch_ends.popleft()
        return run

    def _find_blocker(self, partition: _Partition) -> _Partition | None:
        """Return a partition that holds, or may hold, a predecessor of the first run of `partition`."""
        run = partition.runs[0]
        routing = None if run.stamp is None else run.stamp.routing
        if routing not in partition.dependencies:
            partition.dependencies[routing] = self._list_dependencies(partition, routing)
        # All are checked, so that one round trip answers every open search.
        blockers = [other for other in partition.dependencies[routing] if self._is_blocked_by(partition, run, other)]
        return next((other for other in blockers if other in self._open_searches), blockers[0]) if blockers else None

    def _list_dependencies(self, partition: _Partition, routing: Routing | None) -> list[_Partition]:
        others = [other for other in self._partitions.values() if other is not partition]
        if routing is None:
            return [other for other in others if other.is_local and self._can_share_keys(partition, other)]
        return [other for other in others if routing.resize_count or other.id.topic != partition.id.topic]

    def _can_share_keys(self, partition: _Partition, other: _Partition) -> bool:
        counts = self._partition_counts[partition.id.topic], self._partition_counts[other.id.topic]
        return _are_congruent(partition, other, *counts)

    def _is_blocked_by(self, partition: _Partition, run: _Run, other: _Partition) -> bool:
        stamp = run.stamp
        is_unavailable = self.unavailable_partitions and other.id in self.unavailable_partitions
        if is_unavailable and not (stamp and stamp.routing.resize_count) and not self._can_share_keys(partition, other):
            return False
        if other.runs:
            if other.runs[0].stamp is None and other.runs[0].sort_key < run.sort_key:
                return True
        elif other.is_local and not self._is_search_complete(other, None, run):
            return True
        if stamp is None:
            return False
        routing = stamp.routing
        if routing.resize_count and not other.is_local and self._has_earlier_unstamped_record(other, run):
            return True
        next_stamp = self._get_next_stamp(other, routing.outbox_id)
        if next_stamp is None:
            if (other.runs or not other.is_local) and not self._is_search_complete(other, routing.outbox_id, run):
                return True
            is_current = self.are_counts_settled and (
                routing.partition_count == self._partition_counts[partition.id.topic]
            )
            is_final = other.id.topic == partition.id.topic or (
                is_current and not self._can_share_keys(partition, other)
            )
        else:
            next_routing = next_stamp.routing
            is_final = next_routing.resize_count > routing.resize_count or (
                next_routing.resize_count == routing.resize_count
                and not _are_congruent(partition, other, routing.partition_count, next_routing.partition_count)
            )
            if not is_final and next_stamp.sequence < stamp.sequence:
                if other.is_local:
                    return True
                # Comparing keys saves two members from taking turns for every record.
                if other.searches[routing.outbox_id].may_have_predecessor(run.records, stamp.sequence):
                    self.awaited_positions.add(other.id)
                    return True
        if is_final:
            partition.dependencies[routing] = [item for item in partition.dependencies[routing] if item is not other]
        return False

    def _has_earlier_unstamped_record(self, partition: _Partition, run: _Run) -> bool:
        """Return whether the next record of a partition that is not local has, or may have, no stamp and be older."""
        matches = self._get_search(partition, None).matches
        if not matches:
            return not self._is_search_complete(partition, None, run)
        if is_earlier := matches[0].time_ms < run.sort_key[0]:
            self.awaited_positions.add(partition.id)
        return is_earlier

    def _get_next_stamp(self, partition: _Partition, outbox_id: str) -> _Stamp | None:
        if stamps := partition.stamps[outbox_id]:
            return stamps[0]
        matches = self._get_search(partition, outbox_id).matches
        return matches[0].stamp if matches else None

    @staticmethod
    def _get_search(partition: _Partition, outbox_id: str | None) -> _Search:
        search = partition.searches[outbox_id]
        search.advance_to(partition.offset)
        return search

    def _is_search_complete(self, partition: _Partition, outbox_id: str | None, run: _Run) -> bool:
        if self._get_search(partition, outbox_id).complete_fetch_index >= run.fetch_index:
            return True
        self._open_searches[partition].add(outbox_id)
        return False

    def _find_cycle_member(self) -> _Partition | None:
        """Return the partition with the oldest first record in a cycle of partitions that wait for each other.

        A relay writes no cycle. Headers that another producer has copied or altered can.
        """
        for partition in self._blockers:
            path: list[_Partition] = []
            while partition in self._blockers and partition not in self._open_searches and partition not in path:
                path.append(partition)
                partition = self._blockers[partition]
            if partition in path:
                return min(path[path.index(partition) :], key=lambda member: member.runs[0].sort_key)
        return None

    def _group_runs(self, runs: Sequence[_Run]) -> list[RecordGroup]:
        counts = self._partition_counts
        # After a resize, a record without a stamp can have been routed with any count.
        has_resize = any(run.stamp and run.stamp.routing.resize_count for run in runs)
        has_old_count = any(
            run.stamp.routing.partition_count != counts[run.records[0].topic] if run.stamp else has_resize
            for run in runs
        )
        group_count = 1 if has_old_count else gcd(*counts.values())
        groups: dict[int, RecordGroup] = defaultdict(lambda: RecordGroup([], {}))
        for run in runs:
            groups[run.records[0].partition % group_count].records.extend(run.records)
        for id, partition in self._partitions.items():
            end = partition.runs[0].records[0].offset if partition.runs else partition.offset
            if partition.is_local and end != partition.released_offset:
                groups[id.partition % group_count].ends[id] = partition.released_offset = end
        return list(groups.values())

    def get_fetch_offsets(self) -> dict[TopicPartition, int]:
        """Return the next offset of each local partition whose buffer has room."""
        return {id: partition.offset for id, partition in self._partitions.items() if _is_fetchable(partition)}

    def get_blockers(self) -> dict[TopicPartition, TopicPartition]:
        """Return, for each partition with buffered records, a partition for which it waits."""
        return {partition.id: blocker.id for partition, blocker in self._blockers.items()}

    def get_missing_watermarks(self) -> list[TopicPartition]:
        return [
            partition.id
            for partition, outbox_ids in self._open_searches.items()
            if any(partition.searches[outbox_id].watermark is None for outbox_id in outbox_ids)
        ]

    def set_watermarks(self, watermarks: Mapping[TopicPartition, int]) -> None:
        """Store high watermarks that were read after the last `add_records`."""
        for id, watermark in watermarks.items():
            partition = self._partitions[id]
            for outbox_id in self._open_searches[partition]:
                # An unreached watermark stays, or a search of a busy partition would never complete.
                if (search := partition.searches[outbox_id]).watermark is None:
                    search.watermark, search.watermark_fetch_index = watermark, self._fetch_index

    def get_scan_offsets(self) -> dict[TopicPartition, int]:
        """Return where to read ahead, in the partitions whose open searches no fetch will advance."""
        offsets = {}
        for partition in self._open_searches:
            if not _is_fetchable(partition) and (searches := self._list_scannable_searches(partition)):
                offsets[partition.id] = min(search.offset for search in searches.values())
        return offsets

    def _list_scannable_searches(self, partition: _Partition) -> dict[str | None, _Search]:
        outbox_ids = self._open_searches[partition] - ({None} if partition.is_local else set())
        searches = {id: self._get_search(partition, id) for id in outbox_ids}
        return {id: search for id, search in searches.items() if not search.matches and search.watermark is not None}

    def add_scan(self, id: TopicPartition, scanned: Fetched) -> None:
        """Search the records that follow the partition's offset in `get_scan_offsets`, without buffering them."""
        searches = self._list_scannable_searches(self._partitions[id])
        for value, group in groupby(scanned.records, _get_order_value):
            routing, sequence = parse_order_header(value)
            stamp = None if routing is None else _Stamp(routing, sequence)
            outbox_ids = (None,) if routing is None else (None, routing.outbox_id)
            if matching_searches := [searches[outbox_id] for outbox_id in outbox_ids if outbox_id in searches]:
                for record in group:
                    match = _Match(record.offset, stamp, inf if stamp else _estimate_time_ms(record), record.key)
                    for search in matching_searches:
                        if record.offset >= search.offset:
                            search.add_match(match)
        for search in searches.values():
            search.offset = max(search.offset, scanned.end)

    def set_positions(self, next_offsets: Mapping[TopicPartition, int]) -> None:
        """Store the offsets below which the partitions that are not local have been handled."""
        for id, next_offset in next_offsets.items():
            if (partition := self._partitions.get(id)) is not None and not partition.is_local:
                partition.offset = max(partition.offset, next_offset)


def _is_fetchable(partition: _Partition) -> bool:
    return partition.is_local and len(partition.fetch_ends) < MAX_BUFFERED_FETCHES


def _are_congruent(partition: _Partition, other: _Partition, count: int, other_count: int) -> bool:
    """Return whether a key can hash to both partitions, given their topics' partition counts."""
    return (partition.id.partition - other.id.partition) % gcd(count, other_count) == 0  # type: ignore[no-any-return]


def _get_order_value(record: ConsumerRecord) -> bytes:
    for name, value in reversed(record.headers):
        if name == ORDER_HEADER:
            return value or b""
    return b""


def _split_into_runs(id: TopicPartition, records: Iterable[ConsumerRecord], fetch_index: int) -> Iterator[_Run]:
    for value, group in groupby(records, _get_order_value):
        routing, sequence = parse_order_header(value)
        if routing is None:
            yield from (_Run([record], None, (_estimate_time_ms(record), 0, id), fetch_index) for record in group)
        else:
            run_records = list(group)
            # The timestamp only interleaves different producers. The stamp alone orders the records of an outbox.
            sort_key = run_records[0].timestamp or 0, sequence, id
            yield _Run(run_records, _Stamp(routing, sequence), sort_key, fetch_index)


def _estimate_time_ms(record: ConsumerRecord) -> float:
    """Return the earlier of `ce_time` and the timestamp, or 0 if the record has neither.

    `ce_time` tells apart the records that were sent together. The timestamp limits a producer's clock that is ahead.
    """
    times = [record.timestamp] if record.timestamp is not None and record.timestamp > 0 else []
    if event_time := dict(record.headers).get("ce_time"):
        with suppress(ValueError, OverflowError):
            times.append(datetime.fromisoformat(event_time.decode()).timestamp() * 1000)
    return min(times, default=0)
