"""The statements of one ledger transaction, imported so that they cannot drift from the product's."""

from aiokafka import TopicPartition

from benchmarks.lab import Site
from benchmarks.workload import REQUESTS
from counterfoil.consumers.store import consumers, inbox, positions
from counterfoil.ledger import listener
from counterfoil.outbox import writer
from counterfoil.runtime import USE_INDEXES

CONSUMER = listener.ledger.name

APPENDERS = {"entries": listener._ENTRIES, "enqueue": writer._OUTBOX, "claim": inbox._CLAIMS}

STATEMENTS = {
    "begin": USE_INDEXES,
    "lock_positions": f"{positions._SELECT} {positions._THESE} {positions._LOCKING}",
    "find": inbox._FIND,
    "lock_accounts": listener._LOCK,
    "set_balances": listener._SET_BALANCES,
    "advance": positions._ADVANCE,
} | {name: appender.insert for name, appender in APPENDERS.items()}


async def create_positions(site: Site) -> None:
    partitions = site.settings.partitions
    await consumers.register_consumer(site.driver, CONSUMER, "beginning")
    first_offsets = {TopicPartition(site.topic(REQUESTS), number): 0 for number in range(partitions)}
    await positions.create_positions(site.driver, CONSUMER, first_offsets)
