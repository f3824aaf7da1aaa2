"""Assigns the partitions that can hold the same key, in all of a consumer's topics, to one group member."""

from collections import defaultdict
from collections.abc import Mapping
from math import gcd

from aiokafka.cluster import ClusterMetadata
from aiokafka.coordinator.assignors.roundrobin import RoundRobinPartitionAssignor
from aiokafka.coordinator.protocol import ConsumerProtocolMemberAssignment, ConsumerProtocolMemberMetadata


class CopartitionAssignor(RoundRobinPartitionAssignor):  # type: ignore[misc]
    """Distributes groups of partitions whose indexes are equal modulo the gcd of the topics' partition counts.

    It inherits the protocol name `roundrobin`, so it can join a group that has members of format version 1.
    If one of those is the leader and splits a group, `PartitionMerger` still keeps the order, more slowly.
    """

    @classmethod
    def assign(
        cls, cluster: ClusterMetadata, members: Mapping[str, ConsumerProtocolMemberMetadata]
    ) -> dict[str, ConsumerProtocolMemberAssignment]:
        subscriptions = {member: set(members[member].subscription) for member in sorted(members)}
        topics = set().union(*subscriptions.values())
        counts = {topic: len(cluster.partitions_for_topic(topic) or ()) for topic in topics}
        group_count = gcd(*counts.values())
        assigned: dict[str, dict[str, list[int]]] = {member: defaultdict(list) for member in members}
        # Subscriptions differ during a deploy that adds a topic. The members that cover most topics go first.
        while topics:
            covered = max((subscription & topics for subscription in subscriptions.values()), key=len)
            owners = [member for member, subscription in subscriptions.items() if subscription >= covered]
            for topic in covered:
                for index in range(counts[topic]):
                    assigned[owners[index % group_count % len(owners)]][topic].append(index)
            topics -= covered
        return {
            member: ConsumerProtocolMemberAssignment(cls.version, sorted(partitions.items()), b"")
            for member, partitions in assigned.items()
        }
