"""The consumers that apply credits and publish receipts."""

import json
import subprocess
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from benchmarks import plain_ledger
from benchmarks.checks import check_balances, check_count
from benchmarks.contenders import jvm, our_sql
from benchmarks.lab import Lab, Site
from benchmarks.tuning import Options
from benchmarks.workload import CURRENCY, RECEIPTS, REQUESTS, TENANT, Credits
from counterfoil.ledger import LEDGER_SCHEMA
from counterfoil.local import java_program
from counterfoil.runtime import open_engine


class Books:
    """The two plain tables."""

    accounts, entries = "accounts", "receipts"

    async def create(self, site: Site) -> None:
        await site.driver.execute(plain_ledger.TABLES)

    async def open(self, site: Site, credits: Credits) -> None:
        await site.migrate_library()
        await self.create(site)
        await site.driver.execute(
            f"INSERT INTO {self.accounts} (tenant, currency, account) SELECT $1, $2, unnest($3::text[])",
            TENANT,
            CURRENCY,
            credits.account_names(),
        )
        await site.driver.execute(f"ANALYZE {self.accounts}")

    async def check(self, site: Site, credits: Credits) -> None:
        rows = await site.driver.fetch(f"SELECT account, balance_minor FROM {self.accounts}")
        check_balances(credits, {row[0]: row[1] for row in rows})
        applied = credits.count - sum(map(credits.is_refused, range(credits.count)))
        check_count("entries", await site.driver.fetchval(f"SELECT count(*) FROM {self.entries}"), applied)


class LedgerBooks(Books):
    accounts, entries = "ledger.accounts", "ledger.entries"

    async def create(self, site: Site) -> None:
        async with open_engine(site.settings) as engine:
            await LEDGER_SCHEMA.migrate(engine)


class Receiver(ABC):
    books = Books()

    @abstractmethod
    def running(self, site: Site) -> AbstractAsyncContextManager[object]: ...


@asynccontextmanager
async def our_consumer(site: Site, *command: str) -> AsyncIterator[None]:
    """Entered once the consumer has joined its group."""
    with site.python("counterfoil.cli", *command):
        await site.until(lambda: site.driver.fetchval("SELECT true FROM counterfoil.positions"), "the consumer")
        yield


class CounterfoilLedger(Receiver):
    books = LedgerBooks()

    def running(self, site: Site) -> AbstractAsyncContextManager[object]:
        return our_consumer(site, "serve", "ledger", "--port", "0")


class CounterfoilListener(Receiver):
    def __init__(self, name: str) -> None:
        self._target = f"benchmarks.apps:{name}"

    def running(self, site: Site) -> AbstractAsyncContextManager[object]:
        return our_consumer(site, "run", self._target)


class Textbook(Receiver):
    def __init__(self, options: Options) -> None:
        self._options = options

    @asynccontextmanager
    async def running(self, site: Site) -> AsyncIterator[None]:
        with site.python("benchmarks.peers.textbook", json.dumps(self._options)):
            yield


class Spring(Receiver):
    def __init__(self, options: Options) -> None:
        self._options = {name: str(value) for name, value in options.items()}

    @asynccontextmanager
    async def running(self, site: Site) -> AsyncIterator[None]:
        here = {
            "bootstrap": site.settings.kafka_bootstrap,
            "requests": site.topic(REQUESTS),
            "receipts": site.topic(RECEIPTS),
            "partitions": str(site.settings.partitions),
            "group": site.topic("spring"),
        }
        async with jvm.awake(
            site, "spring", self._options["jvm"], lambda port: _compile_spring(site.lab, port), "/"
        ) as control:
            jvm.require_success(await control.post("/start", json=self._options | here | jvm.jdbc_login(site)))
            yield
            jvm.require_success(await control.post("/stop"))


class SpringBatch(Spring):
    books = LedgerBooks()

    def __init__(self, options: Options) -> None:
        # It publishes from memory, so it needs the rows' ids to delete them, and reads none back.
        statements = our_sql.STATEMENTS | {
            "enqueue": our_sql.STATEMENTS["enqueue"] + " RETURNING id",
            "delete": "SELECT set_config('synchronous_commit', 'off', true), counterfoil.outbox_delete($1)",
        }
        super().__init__(options | {f"sql.{name}": text for name, text in statements.items()})

    @asynccontextmanager
    async def running(self, site: Site) -> AsyncIterator[None]:
        await our_sql.create_positions(site)
        async with super().running(site):
            yield


def _compile_spring(lab: Lab, port: int) -> list[str]:
    jars, classes = jvm.classpath("spring.pins"), lab.directory / f"spring-{port}"
    javac = java_program(jdk=True).with_name("javac")
    sources = sorted((jvm.PEERS / "spring").glob("*.java"))
    subprocess.run([javac, "--release", "25", "-proc:none", "-cp", jars, "-d", classes, *sources], check=True)
    return ["-cp", f"{classes}:{jars}", "Control", str(port)]
