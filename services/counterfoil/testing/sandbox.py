"""A database and Kafka names for each test, on servers that may hold other people's data."""

import asyncio
import re
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from secrets import token_hex
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import asyncpg
from aiokafka.errors import GroupIdNotFound, NoError, NonEmptyGroup, UnknownTopicOrPartitionError, for_code
from aiokafka.protocol.admin import DeleteGroupsRequest
from pydantic import SecretStr

from counterfoil.contracts import CounterfoilError
from counterfoil.runtime import Settings, connect, describe, open_admin, open_engine
from counterfoil.runtime.kafka import REQUEST_DEADLINE_S

T = TypeVar("T")

# Settings need an address even where nothing connects to Kafka.
_NO_KAFKA = "127.0.0.1:0"
# A group that still counts a killed member expires by itself, once its topics are gone.
_AS_GOOD_AS_REMOVED = (NoError, UnknownTopicOrPartitionError, GroupIdNotFound, NonEmptyGroup)


def wait_for[T](work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, which leaves the test's event loop alone, running or not."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


def _settings(**values: Any) -> Settings:
    """The application's variables describe its real servers, so only COUNTERFOIL_TEST_* are read."""
    return Settings(**values | {"_env_prefix": "COUNTERFOIL_TEST_"})


def variables_of(settings: Settings) -> dict[str, str | None]:
    """The environment in which `Settings()` gives these. None means unset."""
    plain = {name: value.get_secret_value() if isinstance(value, SecretStr) else value for name, value in settings}
    return {f"COUNTERFOIL_{name.upper()}": None if value is None else str(value) for name, value in plain.items()}


@dataclass(frozen=True, slots=True)
class Sandbox:
    name: str
    url: str = field(repr=False)

    def settings(self, kafka_bootstrap: str = _NO_KAFKA) -> Settings:
        return _settings(
            database_url=self.url,
            ledger_database_url=None,
            kafka_bootstrap=kafka_bootstrap,
            topic_prefix=f"{self.name}.",
            group_prefix=f"{self.name}.",
            partitions=3,
        )


class Sweeper:
    """Cleans up behind the tests, so that none waits for it. Leaving waits, and raises what went wrong."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "counterfoil-sweeper")
        self._jobs: list[Future[None]] = []

    def later(self, job: Callable[[T], Coroutine[Any, Any, None]], subject: T) -> None:
        self._jobs.append(self._thread.submit(lambda: asyncio.run(job(subject))))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
        if errors := [describe(error) for job in self._jobs if (error := job.exception())]:
            raise CounterfoilError(f"could not clean up after {len(errors)} tests: {errors[0]}")


class Sandboxes(Sweeper):
    """The database that the URL names is only connected to. Nothing is dropped that was not created here."""

    def __init__(self, server_url: str) -> None:
        super().__init__()
        self._server = _settings(database_url=server_url, kafka_bootstrap=_NO_KAFKA)
        self._made: set[Sandbox] = set()

    def create(self, name: str | None = None) -> Sandbox:
        """A name that is taken is an error, so what is dropped later was made here."""
        name = name or f"cftest{token_hex(6)}"
        if not re.fullmatch(r"[a-z0-9_-]{1,63}", name):
            raise CounterfoilError(f"a test database's name is 1 to 63 of a-z, 0-9, _ and -, unlike {name!r}")
        wait_for(self._execute(f'CREATE DATABASE "{name}" TEMPLATE template0'))
        server = urlsplit(self._server.database_url.get_secret_value())
        # libpq lets these overrule the path.
        query = "&".join(part for part in server.query.split("&") if not part.startswith(("dbname=", "database=")))
        sandbox = Sandbox(name, f"postgresql://{server.netloc}/{name}?{query}".removesuffix("?"))
        self._made.add(sandbox)
        # By default a role called counterfoil, as on local servers, would put the test's tables in our schema.
        wait_for(self._execute(f'ALTER DATABASE "{name}" SET search_path = public'))
        return sandbox

    def discard(self, sandbox: Sandbox) -> None:
        self._made.remove(sandbox)
        self.later(self._execute, f'DROP DATABASE IF EXISTS "{sandbox.name}" WITH (FORCE)')

    def __exit__(self, *_: object) -> None:
        for sandbox in list(self._made):
            self.discard(sandbox)
        super().__exit__()

    async def _execute(self, statement: str) -> None:
        async with open_engine(self._server) as engine, connect(engine) as driver:
            try:
                await driver.execute(statement)
            except asyncpg.PostgresError as error:
                raise CounterfoilError(f"{statement} failed: {describe(error)}") from None


async def remove_from_kafka(settings: Settings) -> None:
    """The topics and groups under a sandbox's prefixes."""
    async with open_admin(settings) as admin, asyncio.timeout(4 * REQUEST_DEADLINE_S):
        topics = [topic for topic in await admin.list_topics() if topic.startswith(settings.topic_prefix)]
        answers = list((await admin.delete_topics(topics)).topic_error_codes) if topics else []
        for group, *_ in await admin.list_consumer_groups():
            if group.startswith(settings.group_prefix):
                # aiokafka has the request, but no method for it.
                answer = await admin._send_request(DeleteGroupsRequest([group]), await admin.find_coordinator(group))
                answers += answer.results
    for name, code in answers:
        if for_code(code) not in _AS_GOOD_AS_REMOVED:
            raise CounterfoilError(f"Kafka did not remove {name}: {for_code(code).__name__}")
