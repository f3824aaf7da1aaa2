"""The servers that all contenders share, and the fresh site on them that each trial gets."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import asyncpg

from counterfoil.local import ChildProcess, LocalKafka, LocalPostgres
from counterfoil.runtime import LIBRARY_SCHEMA, Driver, Settings, open_admin, open_engine

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build"
LOGS = BUILD / "bench-logs"

# A peer's concurrency cannot pass the number of partitions, so there are more than our default six.
PARTITIONS = 12
PATIENCE_S = 90

# Debezium needs logical decoding. The rest keeps checkpoints out of the timed work.
_POSTGRES = {"wal_level": "logical", "max_wal_size": "16GB", "checkpoint_timeout": "1h"}
# The broker's clock times everybody. A finished trial's files go at once, not during a later one.
_KAFKA = {"log.message.timestamp.type": "LogAppendTime", "log.segment.delete.delay.ms": "0"}


@dataclass
class Site:
    """An empty database, and topics and groups that no other trial sees."""

    lab: Lab
    name: str
    settings: Settings
    driver: Driver
    processes: list[ChildProcess] = field(default_factory=list)
    """Those that are working here now."""

    @property
    def url(self) -> str:
        return self.settings.database_url.get_secret_value()

    def topic(self, name: str) -> str:
        return self.settings.topic_prefix + name

    async def migrate_library(self) -> None:
        async with open_engine(self.settings) as engine:
            await LIBRARY_SCHEMA.migrate(engine)

    @contextmanager
    def python(self, module: str, *arguments: str, env: Mapping[str, str] = {}) -> Iterator[ChildProcess]:
        """`python -m module`, told where this site is and nothing more."""
        variables = {name: None for name in os.environ if name.startswith("COUNTERFOIL_")} | {
            "COUNTERFOIL_DATABASE_URL": self.url,
            "COUNTERFOIL_KAFKA_BOOTSTRAP": self.settings.kafka_bootstrap,
            "COUNTERFOIL_TOPIC_PREFIX": self.settings.topic_prefix,
            "COUNTERFOIL_GROUP_PREFIX": self.settings.group_prefix,
            "COUNTERFOIL_PARTITIONS": str(self.settings.partitions),
            **env,
        }
        command, log = [sys.executable, "-m", module, *arguments], LOGS / f"{self.name}-{module}.log"
        with ChildProcess(command, name=module, log=log, env=variables, cwd=ROOT) as child, self.watching(child):
            yield child

    @contextmanager
    def watching(self, child: ChildProcess) -> Iterator[None]:
        self.processes.append(child)
        try:
            yield
        finally:
            self.processes.remove(child)

    async def until(self, done: Callable[[], Awaitable[object]], what: str, patience_s: float = PATIENCE_S) -> None:
        """Asks rarely, so as to leave the processor to the contender."""
        deadline = asyncio.get_running_loop().time() + patience_s
        while not await done():
            for child in self.processes:
                child.require_running()
            if asyncio.get_running_loop().time() > deadline:
                raise TimeoutError(f"waited {patience_s:g} s for {what}; the logs are in {LOGS}")
            await asyncio.sleep(0.1)

    async def earliest_ms(self, table: str, column: str) -> float:
        return float(await self.driver.fetchval(f"SELECT extract(epoch FROM min({column})) * 1000 FROM {table}"))

    async def settle(self) -> None:
        """Write out what earlier work left in memory, so that the next contender does not pay for it."""
        await self.driver.execute("CHECKPOINT")
        os.sync()


class Lab:
    def __init__(self, postgres: LocalPostgres, kafka: LocalKafka, directory: Path, scale: float, rounds: int) -> None:
        self.postgres = postgres
        self.kafka = kafka
        self.directory = directory
        self.scale = scale
        self.rounds = rounds
        self.jvms: dict[Sequence[str], tuple[ChildProcess, int]] = {}
        """Each with its control port, by its name and options."""
        self._numbers = count(1)

    def sized(self, full_size: float) -> int:
        return max(round(full_size * self.scale), 1)

    def stop_jvms(self) -> None:
        while self.jvms:
            self.jvms.popitem()[1][0].kill()

    @asynccontextmanager
    async def site(self, partitions: int = PARTITIONS, *, topics_of: Site | None = None) -> AsyncIterator[Site]:
        name = f"trial{next(self._numbers)}"
        prefix = f"{topics_of.name if topics_of else name}."
        url = self.postgres.create_database(name)
        settings = Settings(
            database_url=url,
            kafka_bootstrap=self.kafka.bootstrap,
            topic_prefix=prefix,
            group_prefix=prefix,
            partitions=partitions,
        )
        driver = await asyncpg.connect(url)
        try:
            yield Site(self, name, settings, driver)
        finally:
            driver.terminate()
            server = await asyncpg.connect(self.postgres.url())
            await server.execute(f"DROP DATABASE {name} WITH (FORCE)")
            await server.close()
            async with open_admin(settings) as admin:
                if topics := [topic for topic in await admin.list_topics() if topic.startswith(f"{name}.")]:
                    await admin.delete_topics(topics)


@contextmanager
def open_lab(scale: float, rounds: int) -> Iterator[Lab]:
    # The loader's first write to a new topic is often retried, with a warning.
    logging.getLogger("aiokafka").setLevel(logging.ERROR)
    LOGS.mkdir(parents=True, exist_ok=True)
    for old_log in LOGS.glob("*.log"):
        old_log.unlink()
    with ExitStack() as stack:
        # Not the system's temporary folder, which may be in memory, where fsync costs nothing.
        directory = Path(stack.enter_context(TemporaryDirectory(prefix="bench-", dir=BUILD)))
        postgres = stack.enter_context(LocalPostgres(directory / "postgres", settings=_POSTGRES))
        kafka = stack.enter_context(LocalKafka(directory / "kafka", settings=_KAFKA))
        lab = Lab(postgres, kafka, directory, scale, rounds)
        stack.callback(lab.stop_jvms)
        yield lab
