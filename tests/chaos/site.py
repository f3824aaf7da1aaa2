"""The suite's own servers, with schemas, topics and keys in place."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
from aiokafka.admin import NewPartitions
from aiokafka.errors import InvalidPartitionsError, KafkaError
from sqlalchemy.exc import DBAPIError

from counterfoil.gateway import create_key, set_switch
from counterfoil.local import LocalKafka, LocalPostgres
from counterfoil.runtime import Settings, TopicError, ensure_topics, open_admin, open_engine
from counterfoil.system import migrate
from tests.chaos import payouts, steps
from tests.chaos.banks import Banks
from tests.chaos.journal import TENANT
from tests.chaos.proxy import Proxy

LEASE_S = 2
SESSION_TIMEOUT_S = 3
RETRY_S = 0.2

# Never reached. The checker compares its counter with what was released and may have been paid.
POLICY = """
budgets: [{id: released, per: tenant, max_count: 1000000000, period: forever}]
rules: [{id: all, then: allow}]
"""

DATABASE_AWAY = (
    OSError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.ReadOnlySQLTransactionError,
)


class Site:
    def __init__(self, directory, brokers, seed):
        self.directory = directory
        self.banks = Banks(seed)
        self.postgres = LocalPostgres(directory / "postgres")
        self.kafka = LocalKafka(directory / "kafka", brokers=brokers)
        self.postgres_up = asyncio.Event()
        self.postgres_restarts = 0
        self.standby = None
        self.steps_version = 1
        """The version of `steps` that a new process runs."""
        self.urls, self.tokens, self._pools = {}, {}, {}

    @asynccontextmanager
    async def running(self):
        async with AsyncExitStack() as stack:
            stack.callback(self._discard_servers)
            async with asyncio.TaskGroup() as starts:
                for server in (self.postgres, self.kafka):
                    starts.create_task(in_thread(server.start))
            self.postgres_up.set()
            stack.enter_context(self.banks.serving())
            self.proxy = await stack.enter_async_context(Proxy(self.postgres.port).listening())
            for name in ("main", "ledger"):
                # Through the proxy, which follows a promotion. No fault is aimed at this client name.
                self.urls[name] = self.proxy.url(self.postgres.create_database(name), "suite")
                self._pools[name] = await asyncpg.create_pool(self.urls[name], min_size=0, max_size=3)
                stack.callback(self._pools[name].terminate)
            await self._prepare()
            yield self

    async def _prepare(self):
        (policy_file := self.directory / "policy.yaml").write_text(POLICY)
        self.settings = Settings(
            policy_file=policy_file,
            database_url=self.urls["main"],
            ledger_database_url=self.urls["ledger"],
            kafka_bootstrap=self.kafka.bootstrap,
            topic_prefix="",
            group_prefix="",
            partitions=6,
            replication_factor=min(self.kafka.brokers, 3),
            lease_s=LEASE_S,
            session_timeout_s=SESSION_TIMEOUT_S,
        )
        await migrate(self.settings)
        await migrate(self.settings, [steps.steps])
        await self._pools["main"].execute(steps.TABLES)
        async with open_engine(self.settings) as engine:
            for role in ("proposer", "operator"):
                self.tokens[role] = (await create_key(engine, TENANT, role)).key

    def _discard_servers(self):
        # A clean shutdown of a whole cluster waits for a quorum that has gone.
        for index in range(self.kafka.brokers):
            self.kafka.kill_broker(index)
        self.kafka.stop()
        self.postgres.stop()
        if self.standby is not None:
            self.standby.stop()

    async def rows(self, database, statement):
        """Run a query, waiting for PostgreSQL if it is down."""
        while True:
            try:
                return await self._pools[database].fetch(statement)
            except DATABASE_AWAY:
                await asyncio.sleep(RETRY_S)

    async def switch_payouts(self, *, stopped):
        """Not through a gateway: a frozen one could throw the switch again after it was lifted."""
        while True:
            try:
                async with open_engine(self.settings) as engine:
                    return await set_switch(engine, stopped, group=payouts.GROUP, actor="chaos", reason="a fault")
            except (DBAPIError, *DATABASE_AWAY):
                await asyncio.sleep(RETRY_S)

    async def create_topic(self, topic):
        """Waits for Kafka if it is down."""
        while True:
            try:
                return await ensure_topics(self.settings.model_copy(update={"partitions": 2}), [topic])
            except KafkaError, TopicError, OSError:
                await asyncio.sleep(RETRY_S)

    async def increase_partitions(self, topic, partition_count):
        """Raise the topic's partition count to `partition_count`, waiting for Kafka if it is down."""
        while True:
            try:
                async with open_admin(self.settings) as admin:
                    await admin.create_partitions({topic: NewPartitions(partition_count)})
                return
            except InvalidPartitionsError:
                # An earlier attempt succeeded, and its response was lost.
                return
            except KafkaError, TopicError, OSError:
                await asyncio.sleep(RETRY_S)


async def in_thread(function, *arguments):
    """A thread cannot be cancelled, so wait it out: a server that it starts must not outlive the clean-up."""
    work = asyncio.ensure_future(asyncio.to_thread(function, *arguments))
    try:
        return await asyncio.shield(work)
    finally:
        await asyncio.wait([work])
