"""Each kind of fault. A fault returns once it has really happened and its target is running again."""

import asyncio
import shutil
import signal
from contextlib import asynccontextmanager
from functools import partial

from counterfoil.runtime import FAULT_POINTS
from tests.chaos import producers, standby
from tests.chaos.fleet import COMMANDS, CONSUMERS, RELAYS
from tests.chaos.journal import RECEIPTS, REQUESTS
from tests.chaos.site import SESSION_TIMEOUT_S, in_thread
from tests.chaos.steps import TOPIC

POLL_S = 0.1
INCREASED_PARTITION_COUNT = 8
# Large enough that a consumer's share of one batch is written with COPY.
COPY_BATCH_SIZE = 200
TRIGGER_INTERVAL_S = 5

_LEASE_HOLDER = "SELECT holder FROM counterfoil.leases WHERE name = 'relay' AND expires_at > clock_timestamp()"
_UNDER_WAY = """
SELECT FROM counterfoil.effects
WHERE state IN ('dispatching', 'unknown', 'reconciling') OR state = 'scheduled' AND postponed_at IS NULL
"""
_STOPPED_RESENDS = (
    "SELECT FROM counterfoil.effects WHERE state = 'scheduled' AND sends > 0 AND postponed_at IS NOT NULL"
)
_PARKED_WITHOUT_LISTENER = "SELECT id FROM counterfoil.parked WHERE state = 'dead' AND cause = 'no_listener'"


class Injector:
    def __init__(self, site, fleet, producers, callers):
        self._site = site
        self._fleet = fleet
        self._producers = producers
        self._callers = callers

    async def kill(self, role, chance):
        await self._fleet.signal(await self._busy_member(role, chance), signal.SIGKILL)
        await self._fleet.restore(role)

    async def terminate(self, role, chance):
        await self._fleet.terminate(await self._busy_member(role, chance))
        await self._fleet.restore(role)

    async def crash_at(self, role, chance, point):
        """Only the process itself sends the SIGKILL that this waits for."""
        if role in RELAYS:
            # The armed relay must get the lease, and keep it.
            await self._fleet.terminate_all(role)
        parks = point == "relay.before_park"
        passes = chance.randint(1, 3 if parks or point.startswith("effect.") else 10)
        async with self._parking(parks):
            armed = await self._fleet.start(role, fault=f"{point}:{passes}")
            if (status := await self._fleet.exit_of(armed)) != -signal.SIGKILL:
                raise armed.process.failure(f"ended with status {status}, not at {point}")
            await self._fleet.restore(role)

    async def freeze_relay(self, role, chance):
        frozen = await self._busy_member(role, chance)
        frozen.process.pause()
        await self._lease_holder(role, other_than=frozen)
        await asyncio.sleep(chance.uniform(0, 1))
        frozen.process.resume()

    async def freeze_consumer(self, role, chance):
        frozen = await self._busy_member(role, chance)
        if chance.random() < 0.5:
            await self._site.proxy.next_write(frozen.name, lambda _: frozen.process.pause())
        else:
            frozen.process.pause()
        await asyncio.sleep(SESSION_TIMEOUT_S + chance.uniform(1, 3))
        frozen.process.resume()

    async def freeze_worker(self, role, chance):
        """With a call at the bank, and until another gateway has taken the attempt away."""
        frozen = chance.choice(self._fleet.members(role))
        pid = frozen.process.pid
        await self._site.banks.next_call(pid=pid, action=frozen.process.pause)
        leased = f"SELECT FROM counterfoil.effects WHERE state = 'dispatching' AND holder LIKE '%:{pid}'"
        while await self._site.rows("main", leased):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        await asyncio.sleep(chance.uniform(0, 1))
        frozen.process.resume()

    async def freeze_in_statement(self, role, chance, moment):
        """Freeze a process that holds row locks at `moment`, until it has lost them and another has taken over."""
        async with self._parking(role == "relay"):
            frozen, link = await self._freeze_lock_holder(role, moment)
            await self._wait_until_no_rows(_build_transaction_query([link]))
            if role == "relay":
                await self._lease_holder(role, other_than=frozen)
            else:
                await self._site.proxy.next_write(f"{role}.")
            await asyncio.sleep(chance.uniform(0, 1))
            link.forward_withheld_data()
            frozen.process.resume()

    async def _freeze_lock_holder(self, role, moment):
        """Return a frozen member and its link, whose backend is `active`, waits for the client and holds row locks."""

        def pause_member(name):
            self._fleet.get_member(name).process.pause()

        # The listener's transaction has the short timeout of its policy, and the consumer's others have 30 s.
        sql_fragment = b"INSERT INTO handled" if (role, moment) == ("steps", "prepare") else b""
        trigger = asyncio.create_task(self._trigger_statements(role, moment))
        try:
            while True:
                link = await self._site.proxy.wait_for_statement(f"{role}.", moment, pause_member, sql_fragment)
                frozen = self._fleet.get_member(link.name)
                await asyncio.sleep(POLL_S)
                query = f"{_build_transaction_query([link])} AND state = 'active' AND wait_event = 'ClientRead'"
                if await self._site.rows("main", query):
                    return frozen, link
                link.forward_withheld_data()
                frozen.process.resume()
        finally:
            trigger.cancel()

    async def _trigger_statements(self, role, moment):
        """Repeatedly give the role's processes a reason to send a `prepare` or a `copy`."""
        while True:
            if moment == "copy":
                (self._producers if role == "steps" else self._callers).next_batch_size = COPY_BATCH_SIZE
            else:
                # A connection prepares each statement only once.
                for link in self._site.proxy.get_links(f"{role}."):
                    link.disconnect()
            await asyncio.sleep(TRIGGER_INTERVAL_S)

    async def hang_connections(self, role, chance):
        """Blackhole one process's open connections, until it has replaced them and their locks are free."""
        member = await self._busy_member(role, chance)
        if role not in RELAYS:
            await self._site.proxy.next_write(member.name)
        links = self._site.proxy.get_links(member.name)
        for link in links:
            link.is_blackholed = True
        while not any(link.is_client_waiting for link in links):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        while any(link.is_client_waiting for link in links):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        await self._wait_until_no_rows(_build_transaction_query(links))
        await (self._lease_holder(role) if role in RELAYS else self._site.proxy.next_write(member.name))

    async def deploy_new_type(self, role, chance):
        """Send a new message type before any replica has its listener, then replace the replicas one by one."""
        self._producers.steps_version += 1
        while not (parked := await self._site.rows("main", _PARKED_WITHOUT_LISTENER)):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        self._site.steps_version += 1
        for old_member in self._fleet.members(role):
            await self._fleet.start(role)
            # On the first pass, every old replica is still running.
            await self._wait_until_no_rows(f"SELECT FROM counterfoil.parked WHERE id = {parked[0]['id']}")
            await asyncio.sleep(chance.uniform(0, 1))
            await self._fleet.terminate(old_member)

    async def add_partitions(self, target, _):
        """Raise a topic's partition count, and wait until its consumer has read from a new partition."""
        topic = target.removeprefix("topic ")
        await self._site.increase_partitions(topic, INCREASED_PARTITION_COUNT)
        query = (
            "SELECT FROM counterfoil.positions"
            f" WHERE topic = '{topic}' AND partition >= {self._site.settings.partitions} AND next_offset > 0"
        )
        while not await self._site.rows("ledger" if topic == REQUESTS else "main", query):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)

    async def promote_standby(self, _, chance):
        """Kill the primary, send connections to its synchronous standby while that is read-only, and promote it."""
        site, primary = self._site, self._site.postgres
        directory = site.directory / f"postgres-{site.postgres_restarts}"
        site.standby = await in_thread(standby.clone_as_standby, primary, directory)
        await in_thread(site.standby.start)
        await standby.enable_synchronous_replication(primary)
        site.postgres_up.clear()
        await in_thread(primary.kill)
        site.postgres, site.proxy.postgres_port = site.standby, site.standby.port
        await in_thread(primary.stop)
        await in_thread(shutil.rmtree, primary.directory / "data")
        await asyncio.sleep(chance.uniform(0.5, 2))
        await standby.promote_server(site.postgres)
        site.postgres_restarts += 1
        site.postgres_up.set()

    async def kill_switch(self, _, chance):
        """Thrown just after a call was lost, as often as it takes to stop a resend."""
        landed = False
        while not landed:
            await self._site.banks.next_call(behaviour="times_out_before_applying")
            await self._site.switch_payouts(stopped=True)
            while await self._site.rows("main", _UNDER_WAY):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)
            landed = bool(await self._site.rows("main", _STOPPED_RESENDS))
            await asyncio.sleep(chance.uniform(0, 1.5))
            await self._site.switch_payouts(stopped=False)

    async def rebalance(self, role, chance):
        """One more member joins the group, does some of its work, and leaves."""
        extra = await self._fleet.start(role)
        await self._site.proxy.next_write(extra.name)
        await asyncio.sleep(chance.uniform(0.5, 1.5))
        await self._fleet.terminate(extra)

    async def cut(self, role, chance, moment):
        # A relay sends a COMMIT only when it parks.
        async with self._parking(role == "relay"):
            await self._site.proxy.cut(role if role == producers.NAME else f"{role}.", moment)

    async def kill_broker(self, _, chance):
        kafka = self._site.kafka
        index = chance.randrange(kafka.brokers)
        await in_thread(kafka.kill_broker, index)
        # In a cluster, sometimes long enough for the others to take over its partitions.
        await asyncio.sleep(chance.uniform(0, 6 if kafka.brokers > 1 else 2))
        await in_thread(kafka.start_broker, index)

    async def kafka_outage(self, seconds):
        kafka = self._site.kafka
        for index in range(kafka.brokers):
            await in_thread(kafka.kill_broker, index)
        await asyncio.sleep(seconds)
        await in_thread(kafka.start_broker, *range(kafka.brokers))

    async def kill_postgres(self, _, chance):
        await self.postgres_outage(chance.uniform(0, 3))

    async def postgres_outage(self, seconds):
        self._site.postgres_up.clear()
        await in_thread(self._site.postgres.kill)
        await asyncio.sleep(seconds)
        await in_thread(self._site.postgres.start)
        self._site.postgres_restarts += 1
        self._site.postgres_up.set()

    @asynccontextmanager
    async def _parking(self, wanted):
        """Has the main relay park messages meanwhile, and lets them go only once some are parked."""
        if not wanted:
            yield
            return
        async with self._producers.missing_topic() as topic:
            yield
            parked = f"SELECT FROM counterfoil.parked WHERE topic = '{topic}' LIMIT 1"
            while not await self._site.rows("main", parked):  # noqa: ASYNC110
                await asyncio.sleep(POLL_S)

    async def _wait_until_no_rows(self, query):
        while await self._site.rows("main", query):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)

    async def _busy_member(self, role, chance):
        """After a random wait: the active relay, or any copy of another role."""
        await asyncio.sleep(chance.uniform(0, 1))
        return await self._lease_holder(role) if role in RELAYS else chance.choice(self._fleet.members(role))

    async def _lease_holder(self, role, other_than=None):
        while True:
            for (holder,) in await self._site.rows("main" if role == "relay" else "ledger", _LEASE_HOLDER):
                for member in self._fleet.members(role):
                    if member is not other_than and holder.endswith(f":{member.process.pid}"):
                        return member
            await asyncio.sleep(POLL_S)


def _build_transaction_query(links):
    """Return a query for the backends of `links` whose open transaction has written or locked rows."""
    ports = ", ".join(str(link.backend_client_port) for link in links)
    return f"SELECT FROM pg_stat_activity WHERE client_port IN ({ports}) AND backend_xid IS NOT NULL"


def _passing(point):
    """The roles that pass a fault point. Only the main relay is sent to a missing topic."""
    if point == "relay.before_park":
        return ("relay",)
    roles = {"gateway": ("gateway",), "effect": ("gateway",), "relay": RELAYS, "consumer": CONSUMERS}
    return roles[point.partition(".")[0]]


_COMMITTERS = (*CONSUMERS, "relay", producers.NAME)

STALL_KINDS = {
    "freeze_relay_after_prepare": (partial(Injector.freeze_in_statement, moment="prepare"), ("relay",)),
    "freeze_consumer_after_prepare": (partial(Injector.freeze_in_statement, moment="prepare"), ("steps", "gateway")),
    "freeze_consumer_in_copy": (partial(Injector.freeze_in_statement, moment="copy"), ("steps", "ledger")),
    "hang_connections": (Injector.hang_connections, ("ledger", "relay", "gateway", "steps")),
}
"""Kinds that leave locks or connections stalled. A restart of PostgreSQL would end the stall for the product."""

ONCE_PER_TARGET_KINDS = {
    **STALL_KINDS,
    "add_partitions": (Injector.add_partitions, tuple(f"topic {topic}" for topic in (TOPIC, REQUESTS, RECEIPTS))),
    "promote_standby": (Injector.promote_standby, ("postgres",)),
}
"""Kinds that wait out a timeout or are costly to repeat. A run injects each once for each target, in this order."""

KINDS = {
    "kill_gateway": (Injector.kill, ("gateway",)),
    "kill_relay": (Injector.kill, RELAYS),
    "kill_consumer": (Injector.kill, ("ledger", "steps")),
    **{point: (partial(Injector.crash_at, point=point), _passing(point)) for point in FAULT_POINTS},
    "freeze_relay": (Injector.freeze_relay, RELAYS),
    "freeze_consumer": (Injector.freeze_consumer, CONSUMERS),
    "freeze_worker": (Injector.freeze_worker, ("gateway",)),
    "kill_switch": (Injector.kill_switch, ("payouts",)),
    "rebalance": (Injector.rebalance, ("ledger", "steps")),
    "deploy_new_type": (Injector.deploy_new_type, ("steps",)),
    "terminate": (Injector.terminate, tuple(COMMANDS)),
    "kill_broker": (Injector.kill_broker, ("kafka",)),
    "kill_postgres": (Injector.kill_postgres, ("postgres",)),
    "cut_before_commit": (partial(Injector.cut, moment="before_commit"), _COMMITTERS),
    "cut_after_commit": (partial(Injector.cut, moment="after_commit"), _COMMITTERS),
    **ONCE_PER_TARGET_KINDS,
}
"""Each kind's function, and the targets that it can be aimed at."""
