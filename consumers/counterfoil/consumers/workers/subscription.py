"""Membership of the consumer's Kafka group, hosted by FastStream.

The subscriber has no handler, so FastStream starts no loop of its own: its acknowledgement
policies and its parser can each skip a batch. We poll its client, and commit explicit offsets.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from faststream import AckPolicy
from faststream.kafka import KafkaBroker

from counterfoil.consumers.consumer import Consumer
from counterfoil.consumers.workers.assignor import CopartitionAssignor
from counterfoil.runtime import Settings, SettingsError
from counterfoil.runtime.kafka import READING, REQUEST_DEADLINE_S, connecting, connection_options, require_access
from counterfoil.runtime.kafka_security import is_security_option
from counterfoil.runtime.supervisor import best_effort

_DAY_MS = 86_400_000


def connection_of(broker: KafkaBroker) -> dict[str, Any]:
    """Where an application's own broker connects, and as whom.

    Our clients stay apart from its clients: we stop a stuck one, and could not promise order with its producer.
    """
    if not isinstance(broker, KafkaBroker):
        kind = type(broker)
        raise SettingsError(f"broker must be a faststream.kafka.KafkaBroker, not {kind.__module__}.{kind.__name__}")
    return {
        name: value
        for name, value in broker._connection_kwargs.items()
        if name in ("bootstrap_servers", "client_id") or is_security_option(name)
    }


class Subscription(ConsumerRebalanceListener):  # type: ignore[misc]
    """`generation` rises at both ends of each rebalance. Partitions arrive paused."""

    def __init__(self, consumer: Consumer, settings: Settings, on_revoke: Callable[[], Awaitable[None]]) -> None:
        self._settings = settings
        self._topics = consumer.topics
        self._on_revoke = on_revoke
        self.generation = 0
        self.assigned = asyncio.Event()
        session_ms = int(settings.session_timeout_s * 1000)
        self._group = settings.group_prefix + consumer.name
        options = connection_options(settings)
        self._broker = KafkaBroker(
            client_id=options["client_id"], consumer_only=True, allow_auto_create_topics=False, logger=None
        )
        # Its constructor takes security only as objects, which it turns back into these arguments.
        self._broker._connection_kwargs |= options
        self._subscriber = self._broker.subscriber(
            *sorted(settings.topic_prefix + topic for topic in consumer.topics),
            group_id=self._group,
            ack_policy=AckPolicy.MANUAL,
            no_reply=True,
            listener=self,
            partition_assignment_strategy=(CopartitionAssignor,),
            session_timeout_ms=session_ms,
            # Members learn of a rebalance from a heartbeat, so this bounds a hand-over.
            heartbeat_interval_ms=min(500, session_ms // 3),
            rebalance_timeout_ms=25_000,
            # A slow batch is not a dead member. The supervisor's deadlines catch a stuck one.
            max_poll_interval_ms=_DAY_MS,
            **READING,
        )

    @property
    def client(self) -> AIOKafkaConsumer:
        return self._subscriber.consumer

    async def start(self) -> None:
        await require_access(self._settings, self._topics, self._group)
        async with connecting(self._settings, 3 * REQUEST_DEADLINE_S):
            await self._broker.start()

    async def stop(self) -> None:
        client = self.client
        await best_effort("leave the Kafka group", self._broker.stop(), 3)
        if client is not None:
            # A stop that timed out leaves the client's tasks running, and it has no public way to end them.
            for part in (client._fetcher, client._client):
                if part is not None and self.client is not None:
                    await best_effort("close a Kafka client", part.close(), 2)

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        self.assigned.clear()
        self.generation += 1
        await self._on_revoke()

    async def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        # Nothing is awaited here, or records would be fetched before the tripwire has been checked.
        for partition in assigned:
            self.client.seek(partition, 0)
        self.client.pause(*assigned)
        self.generation += 1
        self.assigned.set()
