"""Every change to an effect, for workers in any language, scanners and operators alike."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import aclosing, asynccontextmanager
from datetime import datetime
from typing import Literal, Protocol

import msgspec
from msgspec.structs import astuple
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.effects.kill_switch import find_stopped_sends
from counterfoil.consumers.effects.outcomes import Outcome, Result
from counterfoil.consumers.effects.progress import Progress, Withheld
from counterfoil.consumers.effects.send_log import MAY_HAVE_LOST_EVENTS, SendLog, recover_lost_events
from counterfoil.contracts import CounterfoilError, Envelope, Receipt, Refusal, check_name, event_time
from counterfoil.contracts.envelope import attributes
from counterfoil.outbox import enqueue_sealed
from counterfoil.runtime import Appender, Driver, Settings, describe, open_engine, tracing, transaction

MAX_CLAIM = 1000
# An overseer can withhold all of a claim, with permitted effects waiting behind them.
_ROUNDS = 10
# The share of a lease that a write to the send log may take. The rest is for undoing the claim.
_SEND_LOG_LEASE_SHARE = 0.5

_FIELDS = Progress.__struct_fields__[: Progress.__struct_fields__.index("notes")]
_CHANGING = _FIELDS[_FIELDS.index("state") :]
_SELECT = f"SELECT {', '.join(_FIELDS).replace(' now,', ' statement_timestamp(),')}"
# An effect that has an overseer is invisible to a desk without it, so nothing sends or settles it unseen.
_OURS = "overseer IN ('', $1) AND tenant = coalesce($2, tenant)"

_DUE_OF_TYPE = f'FROM counterfoil.effects WHERE type = requested.name COLLATE "C" AND due_at <= now() AND {_OURS}'
# One for each partial index.
_DUE_UNFINISHED = f"{_DUE_OF_TYPE} AND state IN ('scheduled', 'unknown', 'pending') ORDER BY due_at"
_DUE_WATCHED = f"{_DUE_OF_TYPE} AND watch_until IS NOT NULL ORDER BY due_at"
# Watched effects come last, so that they delay no send.
_DUE = f"""
{_SELECT}, {MAY_HAVE_LOST_EVENTS} FROM unnest($3::text[]) AS requested (name), LATERAL (
    SELECT * FROM (SELECT * {_DUE_UNFINISHED} LIMIT $4 FOR NO KEY UPDATE SKIP LOCKED) unfinished
    UNION ALL SELECT * FROM (SELECT * {_DUE_WATCHED} LIMIT $4 FOR NO KEY UPDATE SKIP LOCKED) watched
) due ORDER BY watch_until IS NOT NULL, due_at LIMIT $4
"""
_ANY_DUE = f"""
SELECT true FROM unnest($3::text[]) AS requested (name), LATERAL (
    (SELECT {_DUE_UNFINISHED} LIMIT 1) UNION ALL (SELECT {_DUE_WATCHED} LIMIT 1)
) due LIMIT 1
"""
_STALE = f"""
{_SELECT} FROM counterfoil.effects WHERE state IN ('dispatching', 'reconciling') AND due_at <= now() AND {_OURS}
ORDER BY due_at LIMIT {MAX_CLAIM} FOR NO KEY UPDATE SKIP LOCKED
"""
_BY_ID = f"{_SELECT} FROM counterfoil.effects WHERE id = ANY ($3::uuid[]) AND {_OURS} ORDER BY id FOR NO KEY UPDATE"
_SAVE = f"""
UPDATE counterfoil.effects SET {", ".join(f"{name} = ${n}" for n, name in enumerate(_CHANGING, 2))} WHERE id = $1
"""
_EVENTS = Appender(
    "counterfoil.effect_events",
    effect_id="uuid",
    at="timestamptz",
    stage="text",
    attempt="integer",
    actor="text",
    detail="text",
)


class Overseer(Protocol):
    """Governs the effects that were scheduled in its name. Both methods run in the desk's transaction."""

    name: str

    async def permit(self, driver: Driver, effects: Sequence[Progress]) -> list[Withheld | None]:
        """Asked before each send."""

    async def observe(self, driver: Driver, effects: Sequence[Progress]) -> None:
        """Told of each change. An effect's `holder` made it."""


class Task(msgspec.Struct, gc=False):
    """A send or a look-up, leased to one worker."""

    id: str
    """Also the key for the provider."""
    fence: int
    kind: Literal["call", "look_up"]
    tenant: str
    type: str
    operation: str
    request: msgspec.Raw
    attempt: int
    first_sent_at: datetime
    deadline_at: datetime
    deadline_s: float
    lease_s: float
    trace: dict[str, str] = {}
    """The W3C headers of the trace that scheduled it, if any."""


class Desk:
    """Given a tenant, each method sees only that tenant's effects.

    Without `send_log` it cannot detect a restore, so a desk that serves workers comes from `open_desk`.
    """

    def __init__(
        self,
        engine: AsyncEngine,
        lease_s: float = 10,
        overseer: Overseer | None = None,
        send_log: SendLog | None = None,
    ) -> None:
        self.engine = engine
        self.lease_s = lease_s
        self.send_log = send_log
        self._overseer = overseer
        self._overseer_name = overseer.name if overseer else ""

    async def claim(self, types: Collection[str], limit: int, holder: str, tenant: str | None = None) -> list[Task]:
        """Lease due tasks to a worker that counts their deadlines from before this call."""
        started_at = asyncio.get_running_loop().time()
        if not await self.prepare_claim(types, tenant):
            return []
        # Catching up with the send log may have used up the lease. The worker's next claim is then fast.
        if asyncio.get_running_loop().time() - started_at > self.lease_s * _SEND_LOG_LEASE_SHARE:
            return []
        return await self.claim_prepared(types, limit, holder, tenant)

    async def prepare_claim(self, types: Collection[str], tenant: str | None = None) -> bool:
        """Return whether any effect may be due. If so, find the events that the database has lost."""
        # `_log_sends` checks each send again. Only an overseer's denial, which is final, depends on this check.
        if self._overseer is None and self.send_log is not None and self.send_log.is_busy:
            return True
        async with transaction(self.engine, idle_limit_s=self.lease_s) as driver:
            any_due = bool(await driver.fetchval(_ANY_DUE, self._overseer_name, tenant, list(set(types))))
        if any_due and self.send_log is not None:
            await self.send_log.find_lost_events()
        return any_due

    async def claim_prepared(
        self, types: Collection[str], limit: int, holder: str, tenant: str | None = None
    ) -> list[Task]:
        """Lease due tasks after `prepare_claim`. Each call has committed as DISPATCHING, and is in the send log."""
        for _ in range(_ROUNDS):
            async with transaction(self.engine, idle_limit_s=self.lease_s) as driver:
                rows = await driver.fetch(_DUE, self._overseer_name, tenant, list(set(types)), min(limit, MAX_CLAIM))
                effects = [Progress(row[0].hex, *row[1:-1]) for row in rows]
                ids_to_recover = [row[0].hex for row in rows if row[-1]]
                lost_events = await recover_lost_events(driver, ids_to_recover) if ids_to_recover else {}
                for effect in effects:
                    if effect.id in lost_events:
                        effect.recover_events(lost_events[effect.id])
                withheld = await find_stopped_sends(driver, effects) | await self._withheld(driver, effects)
                for effect in effects:
                    if effect.id in withheld:
                        effect.withhold(withheld[effect.id])
                    elif effect.id not in lost_events:
                        effect.claim(holder, self.lease_s)
                await self._save(driver, effects, holder)
            cancelled_ids = await self._log_sends(effects, holder)
            await self._log_outcomes(effects)
            tasks = [self._task(effect) for effect in effects if effect.leased and effect.id not in cancelled_ids]
            if tasks or not effects:
                break
        return tasks

    async def _log_sends(self, effects: Sequence[Progress], holder: str) -> set[str]:
        """Append the claimed sends to the send log. Cancel those that must not be made, and return their ids."""
        sends = [effect for effect in effects if effect.state == "dispatching"]
        if not sends or self.send_log is None:
            return set()
        try:
            async with asyncio.timeout(self.lease_s * _SEND_LOG_LEASE_SHARE):
                unsafe_ids = await self.send_log.record_sends([effect.to_logged_event() for effect in sends])
        except Exception as error:
            await self._cancel_sends(sends, holder, f"the send log is unavailable: {describe(error)}")
            raise
        if unsafe_sends := [effect for effect in sends if effect.id in unsafe_ids]:
            await self._cancel_sends(unsafe_sends, holder, "the send log has an event that the database lost")
        return unsafe_ids

    async def _cancel_sends(self, sends: Sequence[Progress], holder: str, reason: str) -> None:
        # After a restore another claim can have the same fence, but not the same deadline.
        claims = {(effect.id, effect.state, effect.fence, effect.deadline_at) for effect in sends}
        async with transaction(self.engine, idle_limit_s=self.lease_s) as driver:
            effects = [
                effect
                for effect in await self._lock(driver, _BY_ID, None, [effect.id for effect in sends])
                if (effect.id, effect.state, effect.fence, effect.deadline_at) in claims
            ]
            for effect in effects:
                effect.cancel_send(reason)
            await self._save(driver, effects, holder)

    async def _log_outcomes(self, effects: Sequence[Progress]) -> None:
        """Append the outcomes that a look-up could not find again: failures, `NotSent` and operators' findings."""
        outcomes = [effect.to_logged_event() for effect in effects if effect.has_outcome_to_log]
        if outcomes and self.send_log is not None:
            await self.send_log.record_outcomes(outcomes, self.lease_s * _SEND_LOG_LEASE_SHARE)

    async def heartbeat(self, id: str, fence: int, holder: str, tenant: str | None = None) -> bool:
        """Extend a lease. False means that the worker must stop: the lease is gone, or the deadline has passed."""
        async with transaction(self.engine, idle_limit_s=self.lease_s) as driver:
            for effect in await self._lock(driver, _BY_ID, tenant, [id]):
                if effect.holder == holder and effect.extend(fence, self.lease_s):
                    await self._save(driver, [effect], holder)
                    return True
        return False

    async def complete(
        self, outcomes: dict[tuple[str, int], Outcome], holder: str, tenant: str | None = None
    ) -> set[str]:
        """Record outcomes by id and fence, each with its receipt. Returns the ids recorded: the rest were stale."""
        async with transaction(self.engine, idle_limit_s=self.lease_s) as driver:
            effects = await self._lock(driver, _BY_ID, tenant, [id for id, _ in outcomes])
            current = [
                each
                for each in effects
                if (each.id, each.fence) in outcomes and each.holder == holder and each.lease_is_live
            ]
            for effect in current:
                effect.complete(outcomes[effect.id, effect.fence])
            await self._save(driver, current, holder)
        await self._log_outcomes(current)
        return {effect.id for effect in current}

    async def reclaim(self) -> int:
        """Mark some of the attempts whose lease ran out as unknown, and say how many."""
        async with transaction(self.engine, idle_limit_s=self.lease_s) as driver:
            effects = await self._lock(driver, _STALE, None)
            for effect in effects:
                effect.reclaim()
            await self._save(driver, effects, "scanner")
        return len(effects)

    async def recheck(self, ids: Collection[str], actor: str, tenant: str | None = None) -> list[str]:
        """Have held effects looked up again, under the usual rules. Returns those that were held."""
        async with transaction(self.engine) as driver:
            effects = [each for each in await self._lock(driver, _BY_ID, tenant, list(ids)) if each.state == "held"]
            for effect in effects:
                effect.recheck()
            await self._save(driver, effects, actor)
        return [effect.id for effect in effects]

    async def resolve(
        self,
        id: str,
        *,
        applied: bool,
        actor: str,
        reason: str,
        result: Result = None,
        tenant: str | None = None,
        sends: int | None = None,
    ) -> None:
        """A person's finding on an effect that is held, or waits to be sent. It is final, and nothing is sent.

        `sends` is how many sends the person knew of: a finding says nothing of a later one. For the same reason, this
        raises `CounterfoilError` if the send log has events of the effect that the database lost, and recovers them.
        """
        check_name("actor", actor)
        check_name("reason", reason)
        if self.send_log is not None:
            await self.send_log.find_lost_events()
        async with transaction(self.engine) as driver:
            effects = await self._lock(driver, _BY_ID, tenant, [id])
            if not effects or effects[0].state not in ("held", "scheduled"):
                raise CounterfoilError(f"this effect is {effects[0].state}, not held" if effects else "no such effect")
            if sends not in (None, effects[0].sends):
                raise CounterfoilError("this effect has been sent again since: look at it once more")
            if lost_events := (await recover_lost_events(driver, [id])).get(effects[0].id):
                effects[0].recover_events(lost_events)
            # Lost sends that ended as NotSent leave no note, and contradict no finding.
            is_outdated = bool(effects[0].notes)
            if not is_outdated:
                effects[0].resolve(applied, reason, result)
            await self._save(driver, effects, actor)
        await self._log_outcomes(effects)
        if is_outdated:
            raise CounterfoilError(
                "the finding was not recorded: the database had lost events of this effect, as in a restore, and its"
                f" state is now {effects[0].state}"
            )

    async def _lock(self, driver: Driver, query: str, tenant: str | None, *arguments: object) -> list[Progress]:
        rows = await driver.fetch(query, self._overseer_name, tenant, *arguments)
        return [Progress(row[0].hex, *row[1:]) for row in rows]

    async def _withheld(self, driver: Driver, effects: Sequence[Progress]) -> dict[str, Withheld]:
        sends = [effect for effect in effects if effect.overseer and effect.state == "scheduled"]
        if not sends or self._overseer is None:
            return {}
        answers = await self._overseer.permit(driver, sends)
        return {effect.id: answer for effect, answer in zip(sends, answers, strict=True) if answer is not None}

    async def _save(self, driver: Driver, effects: Sequence[Progress], actor: str) -> None:
        if not effects:
            return
        changing = slice(len(_FIELDS) - len(_CHANGING), len(_FIELDS))
        for effect in effects:
            effect.holder = actor
        await driver.executemany(_SAVE, [(effect.id, *astuple(effect)[changing]) for effect in effects])
        events = [
            (each.id, each.now, note.stage, note.attempt, each.holder, note.detail)
            for each in effects
            for note in each.notes
        ]
        await _EVENTS.append(driver, events)
        await enqueue_sealed(driver, [sealed for effect in effects if (sealed := _receipt(effect))])
        if self._overseer and (overseen := [effect for effect in effects if effect.overseer and effect.notes]):
            await self._overseer.observe(driver, overseen)

    def _task(self, effect: Progress) -> Task:
        assert effect.first_sent_at and effect.deadline_at
        return Task(
            id=effect.id,
            fence=effect.fence,
            kind="call" if effect.state == "dispatching" else "look_up",
            tenant=effect.tenant,
            type=effect.type,
            operation=effect.operation,
            request=msgspec.Raw(effect.data),
            attempt=max(effect.sends, 1),
            first_sent_at=effect.first_sent_at,
            deadline_at=effect.deadline_at,
            deadline_s=effect.deadline_s,
            lease_s=self.lease_s,
            trace=effect.trace_headers,
        )


@asynccontextmanager
async def open_desk(settings: Settings, overseer: Overseer | None = None) -> AsyncIterator[Desk]:
    """Open a desk with the send log, and with its own connection pool so that nothing else can delay a heartbeat."""
    async with open_engine(settings) as engine, aclosing(SendLog(engine, settings)) as send_log:
        yield Desk(engine, settings.lease_s, overseer, send_log)


def _receipt(effect: Progress) -> Envelope | None:
    if effect.receipt is None or effect.replies is None or not effect.has_new_receipt:
        return None
    suffix = Receipt.suffix if effect.state == "succeeded" else Refusal.suffix
    id, time = effect.id + suffix, event_time(effect.now)
    packed = attributes(id, "effects", effect.type + suffix, time, effect.tenant, id, effect.operation)
    receipt = Envelope(effect.replies, effect.key, effect.receipt, packed)
    if effect.trace and tracing.is_on():
        return tracing.created(receipt, tracing.context_in(effect.trace_headers.get))
    return receipt
