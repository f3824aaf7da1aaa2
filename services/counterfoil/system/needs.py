"""The topics and ACLs that a deployment needs, for whoever administers its Kafka."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from counterfoil.consumers import Consumer
from counterfoil.consumers.effects import SEND_LOG_TOPIC, Provider
from counterfoil.contracts.names import check_kafka_name
from counterfoil.gateway import Actions, ReceiptKeeper
from counterfoil.runtime import Settings
from counterfoil.runtime.kafka import MAX_REPLICAS, topic_configs
from counterfoil.system.migration import named_or_built_in


@dataclass(frozen=True, slots=True)
class Topic:
    name: str
    partitions: int
    replication_factor: int
    configs: dict[str, str]


@dataclass(frozen=True, slots=True, order=True)
class Acl:
    resource: Literal["topic", "group"]
    name: str
    operation: Literal["Read", "Write"]


@dataclass(frozen=True, slots=True)
class Needs:
    """Names are Kafka's own, with their prefixes."""

    topics: list[Topic]
    acls: list[Acl]

    def names(self, resource: str, operation: str) -> list[str]:
        return [acl.name for acl in self.acls if (acl.resource, acl.operation) == (resource, operation)]


def needs_of(
    settings: Settings,
    parts: Collection[Consumer | Provider] = (),
    topics: Collection[str] = (),
    *,
    actions: Actions | None = None,
) -> Needs:
    """For these or, given none, for gateway and ledger. It asks no server."""
    parts = named_or_built_in(parts, topics, actions)
    consumers = [part for part in parts if isinstance(part, Consumer)]
    read = {topic for consumer in consumers for topic in consumer.topics | consumer.reply_topics}
    written = {check_kafka_name("a topic's name", topic) for topic in topics}
    written = written.union(*(_written_by(part, actions or Actions()) for part in parts))
    read |= written & {SEND_LOG_TOPIC}
    acls = [
        *(Acl("topic", settings.topic_prefix + topic, "Read") for topic in read),
        *(Acl("topic", settings.topic_prefix + topic, "Write") for topic in written),
        *(Acl("group", settings.group_prefix + consumer.name, "Read") for consumer in consumers),
    ]
    replicas = settings.replication_factor or MAX_REPLICAS
    return Needs(
        [
            Topic(settings.topic_prefix + name, settings.partitions, replicas, topic_configs(replicas))
            for name in sorted(read | written)
        ],
        sorted(set(acls)),
    )


def _written_by(part: Consumer | Provider, actions: Actions) -> set[str]:
    if isinstance(part, Provider):
        return part.all_topics
    # A topic may be both read and written, so the difference alone would miss it.
    written: set[str | None] = {*(part.all_topics - part.topics)}
    for route in part.routes.values():
        written |= {part.get_refusal_topic(route), *(contract.topic for contract in route.listener.emits)}
    if isinstance(part, ReceiptKeeper):
        written |= {action.contract.replies if action.effect else action.contract.topic for action in actions.values()}
    return set(filter(None, written))
