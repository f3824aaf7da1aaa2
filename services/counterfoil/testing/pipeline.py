"""The whole way from outbox to effects, for one test."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from counterfoil.consumers import Consumer, running
from counterfoil.consumers.effects import Provider
from counterfoil.consumers.registry import register_consumers
from counterfoil.contracts import CounterfoilError, Message
from counterfoil.outbox import enqueue
from counterfoil.runtime import Settings, Supervisor, connect, ensure_topics, open_reader
from counterfoil.testing.activity import Activity, Survey
from counterfoil.testing.database import Database

# Neither PostgreSQL nor Kafka signals that it has gone quiet.
_POLL_S = 0.01
_REASONS_SHOWN = 10


class DrainError(CounterfoilError):
    """The pipeline did not come to rest, or left something that needs a person."""


class Pipeline:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self.settings = settings
        self._expected: list[tuple[Consumer | Provider, ...]] = []
        self._ever_expected: set[str] = set()
        self._supervisors: list[Supervisor] = []

    async def expect(self, *parts: Consumer | Provider, topics: Collection[str] = ()) -> None:
        """Create their topics and any others named, and have `drain` wait for them. Your application runs them."""
        await ensure_topics(self.settings, {*topics, *(topic for part in parts for topic in part.all_topics)})
        consumers = [part for part in parts if isinstance(part, Consumer)]
        # Fixes start="now" at this moment, not at whenever the application starts them.
        await register_consumers(self.database.engine, self.settings, consumers, starting=True)
        self._ever_expected.update(consumer.name for consumer in consumers)
        self._expected.append(parts)

    @asynccontextmanager
    async def running(self, *parts: Consumer | Provider, topics: Collection[str] = ()) -> AsyncIterator[None]:
        """`expect` them, and run them with a relay for as long as this is entered."""
        await self.expect(*parts, topics=topics)
        async with running(*parts, settings=self.settings) as supervisor:
            self._supervisors.append(supervisor)
            try:
                yield
            finally:
                self._supervisors.remove(supervisor)
                self._expected.remove(parts)

    async def send(self, message: Message, *, operation: str | None = None, tenant: str | None = None) -> str:
        """Enqueue a message in a transaction of its own, and return its operation key."""
        async with self.database.sessions.begin() as session:
            return await enqueue(session, message, operation=operation, tenant=tenant)

    async def drain(self, *, deadline_s: float = 30, retries: bool = True) -> None:
        """Return once nothing is on its way, cascades included, or raise `DrainError` with the cause.

        A failed message is retried without its back-off, and an effect is awaited until it is settled.
        With `retries=False`, those that are not yet due are left as they are.
        """
        __tracebackhide__ = True
        if not self._expected:
            raise DrainError("nothing is running: call drain() inside `async with running(...)`, or after expect()")
        parts = [part for together in self._expected for part in together]
        activity = Activity(moving=["the servers have not answered"])
        try:
            async with (
                asyncio.timeout(deadline_s) as deadline,
                connect(self.database.engine) as driver,
                open_reader(self.settings) as kafka,
            ):
                survey = Survey(driver, kafka, self.settings.topic_prefix, parts, self._ever_expected, retries)
                while (activity := await self._look(survey)).moving:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise _error(f"not quiet after {deadline_s:g} s", activity.stuck + activity.moving) from None
        if activity.stuck:
            raise _error("the pipeline is stuck", activity.stuck)

    async def _look(self, survey: Survey) -> Activity:
        # Read first: a consumer that has just become ready may have stopped a partition in doing so.
        problems = [f"{name}: {why}" for each in self._supervisors for name, why in each.problems.items()]
        activity = await survey.take()
        if activity.moving or not activity.stuck:
            activity.moving[:0] = problems
        return activity


def _error(headline: str, reasons: list[str]) -> DrainError:
    more = [f"and {len(reasons) - _REASONS_SHOWN} more"] if len(reasons) > _REASONS_SHOWN else []
    return DrainError("\n- ".join([headline, *reasons[:_REASONS_SHOWN], *more]))
