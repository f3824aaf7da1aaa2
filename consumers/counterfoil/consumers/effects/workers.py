"""The background loops of effects: one calls a provider, and one reclaims what dead workers left."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from functools import partial

from opentelemetry.trace import SpanKind

from counterfoil.consumers.effects.desk import Desk, Task
from counterfoil.consumers.effects.outcomes import (
    Applied,
    Failed,
    Indeterminate,
    Mismatch,
    NotApplied,
    NotSent,
    Outcome,
    Pending,
    Unknown,
)
from counterfoil.consumers.effects.provider import Provider
from counterfoil.consumers.effects.rate_limit import RateLimiter
from counterfoil.consumers.errors import Refused
from counterfoil.runtime import Worker, describe, fault_point, tracing
from counterfoil.runtime.lease import LeaseLost, Tenure, this_process
from counterfoil.runtime.logs import SUBJECT, Subject
from counterfoil.runtime.metrics import Metrics
from counterfoil.runtime.supervisor import abandon, being_cancelled

log = logging.getLogger("counterfoil.effects")

# Calls that end within this of each other share a transaction.
_GATHER_S = 0.002
_POLL_S = 0.05
_DRAIN_S = 8
SEND_LOG_CHECK_INTERVAL_S = 60

_OUTCOMES = {
    Applied: "applied",
    Refused: "refused",
    Pending: "pending",
    Failed: "failed",
    Mismatch: "mismatch",
    NotSent: "not_sent",
    NotApplied: "not_applied",
    Indeterminate: "indeterminate",
    Unknown: "unknown",
}


class Dispatcher(Worker):
    """Each step starts as many calls as there is room for. Those that have ended are recorded meanwhile."""

    longest_pause_s = 0.1

    def __init__(self, provider: Provider, desk: Desk, metrics: Metrics | None = None) -> None:
        provider.check()
        self.name = f"{provider.name} effects"
        self._provider = provider
        self._desk = desk
        self._metrics = metrics
        self._rate_limiter = RateLimiter(provider.max_per_second) if provider.max_per_second else None
        self._holder = this_process()
        self._running: set[asyncio.Task[None]] = set()
        self._ended: dict[tuple[str, int], Outcome] = {}
        self._recording: asyncio.Task[None] | None = None
        self._some_ended = asyncio.Event()

    async def step(self) -> bool:
        self._some_ended.clear()
        self._keep_recording()
        room = self._provider.concurrency - len(self._running)
        if self._rate_limiter is not None:
            # Applied before the claim, so that waiting uses none of a task's lease or deadline.
            room = min(room, self._rate_limiter.count_available())
        # Outcomes that cannot be saved must not pile up: each would end as an unknown.
        can_start = room > 0 and len(self._ended) <= self._provider.concurrency
        if can_start and await self._desk.prepare_claim(self._provider.calls):
            # Taken before the claim, so that our clock never runs out later than the database's.
            asked_at = asyncio.get_running_loop().time()
            for task in await self._desk.claim_prepared(self._provider.calls, room, self._holder):
                self._running.add(running := asyncio.create_task(self._run(task, asked_at)))
                running.add_done_callback(self._running.discard)
                if self._rate_limiter is not None:
                    self._rate_limiter.record_start()
        if self._running or self._ended:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._some_ended.wait(), _POLL_S)
            await asyncio.sleep(_GATHER_S)
        return bool(self._running or self._ended)

    def _keep_recording(self) -> None:
        """Raises what the last recording raised."""
        if self._recording is not None and self._recording.done():
            finished, self._recording = self._recording, None
            finished.result()
        if self._recording is None and self._ended:
            self._recording = asyncio.create_task(self._record())
            self._recording.add_done_callback(lambda _: self._some_ended.set())

    async def _record(self) -> None:
        """After an error the outcomes are kept, and offered again."""
        if outcomes := dict(self._ended):
            fault_point("effect.after_call")
            async with asyncio.timeout(self.step_deadline_s):
                recorded = await self._desk.complete(outcomes, self._holder)
            for id, fence in outcomes:
                del self._ended[id, fence]
                if id not in recorded:
                    log.info("%s: the lease on effect %s was lost, so its outcome is left to a look-up", self.name, id)
            if self._metrics is not None:
                counts = Counter(map(_name_of, outcomes.values()))
                self._metrics.attempted(self._provider.name, {name: counts[name] for name in _OUTCOMES.values()})

    async def _run(self, task: Task, asked_at: float) -> None:
        beat = partial(self._desk.heartbeat, task.id, task.fence, self._holder)
        tenure = Tenure(f"effect {task.id}", task.lease_s, asked_at, beat)
        subject = Subject(None, task.tenant, task.type, task.operation, task.trace.get)
        SUBJECT.set(subject)
        perform = self._traced if tracing.is_on() else self._perform
        try:
            async with tenure.guard():
                self._ended[task.id, task.fence] = await perform(task, asked_at + task.deadline_s)
        except LeaseLost as lost:
            log.info("%s: %s, so the work was cancelled", self.name, lost, extra=subject.fields())
        finally:
            tenure.end()
            self._some_ended.set()

    async def _traced(self, task: Task, deadline: float) -> Outcome:
        about = tracing.identity(task.tenant, task.type, task.operation) | {"counterfoil.attempt": task.attempt}
        parent = tracing.context_in(task.trace.get)
        with tracing.within(tracing.start(f"{task.kind} {task.type}", SpanKind.CONSUMER, parent, about)) as span:
            outcome = await self._perform(task, deadline)
            span.set_attribute(tracing.OUTCOME, _name_of(outcome))
            if isinstance(outcome, Unknown):
                tracing.fail(span, "unknown")
            return outcome

    async def _perform(self, task: Task, deadline: float) -> Outcome:
        if asyncio.get_running_loop().time() >= deadline:
            return NotSent("the deadline passed before the worker could start")
        if task.kind == "call":
            fault_point("effect.before_call")
        try:
            async with asyncio.timeout_at(deadline):
                return await self._provider.perform(task)
        except TimeoutError:
            return Unknown(f"no answer within {task.deadline_s:g} s")
        except (Exception, asyncio.CancelledError) as error:
            if being_cancelled():
                raise
            return Unknown(describe(error))

    async def close(self) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_S):
                    if self._recording is not None:
                        await asyncio.wait([self._recording])
                    while self._running:
                        await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
                        await self._record()
        finally:
            await abandon(*self._running, self._recording)
        await self._record()


def _name_of(outcome: Outcome) -> str:
    return next(name for kind, name in _OUTCOMES.items() if isinstance(outcome, kind))


class Scanner(Worker):
    """Any number can run: each stale attempt is locked by one."""

    name = "effect scanner"
    shortest_pause_s = longest_pause_s = 0.5

    def __init__(self, desk: Desk) -> None:
        self._desk = desk
        self._send_log_checked_at = time.monotonic()

    async def step(self) -> bool:
        # An idle database must keep up with the log too, or other databases' records could expire unread.
        if self._desk.send_log and time.monotonic() - self._send_log_checked_at >= SEND_LOG_CHECK_INTERVAL_S:
            self._send_log_checked_at = time.monotonic()
            await self._desk.send_log.find_lost_events(only_if_used=True)
        return bool(await self._desk.reclaim())
