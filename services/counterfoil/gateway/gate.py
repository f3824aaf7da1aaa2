"""The one way out. Proposal, approval and each send of an effect are decided in a transaction of this kind."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import TypeVar

import msgspec
from asyncpg import UniqueViolationError
from sqlalchemy.ext.asyncio import AsyncEngine

from counterfoil.consumers.effects import effect_row, insert_effects
from counterfoil.gateway import lineage
from counterfoil.gateway.actions import Actions
from counterfoil.gateway.budgets import Meter, Overtaken, Spending
from counterfoil.gateway.duplicates import require_approval_for_duplicates
from counterfoil.gateway.intents import Declined, Status
from counterfoil.gateway.policy import Case, Decision, Policy, PolicyFile, decide
from counterfoil.gateway.proposals import OVERSEER, Proposal
from counterfoil.gateway.recount import BudgetDefinitions, build_budget_definitions, recount_budgets
from counterfoil.outbox import enqueue_sealed
from counterfoil.runtime import Driver, fault_point, is_contention, tracing, transaction
from counterfoil.runtime.supervisor import abandon

T = TypeVar("T")

DEADLINE_S = 10

_LOCK_GATE = "SELECT now, switches, gateway.get_counted_budgets_digest() FROM gateway.lock_gate(alone => false)"
_KEEP_POLICY = "INSERT INTO gateway.policies (version, text) VALUES ($1, $2) ON CONFLICT DO NOTHING"


class Ruling(msgspec.Struct, gc=False):
    status: Status
    verdict: str
    rule: str
    policy_version: str
    code: str | None = None
    reason: str | None = None
    expires_at: datetime | None = None
    counters: str | None = None
    stage: str = "DENIED"
    """What the audit calls its result."""


class Gate:
    """An open transaction, with the policy and the kill switches as they are for it."""

    def __init__(
        self, driver: Driver, policy: Policy | None, now: datetime, switches: list[list[str]], budgets_digest: str
    ) -> None:
        self.driver = driver
        self.now = now
        self.budgets_digest = budgets_digest
        """Of the budget definitions that the counters are complete for."""
        self.released: list[Proposal] = []
        self._policy = policy
        self._switches = switches
        self._spending = Spending(now)

    @classmethod
    async def open(cls, driver: Driver, policy: Policy | None) -> Gate:
        ((now, switches, budgets_digest),) = await driver.fetch(_LOCK_GATE)
        return cls(driver, policy, now, switches, budgets_digest)

    def closed_to_action(self, actions: Actions, tenant: str, name: str) -> Declined | None:
        if name not in actions:
            return Declined("action_unavailable", f"this gateway was started without the action {name}")
        return self.closed_to(tenant, actions[name].group)

    def closed_to(self, tenant: str, group: str) -> Declined | None:
        """Why nothing can be decided just now. That is never final."""
        for stopped_tenant, stopped_group in self._switches:
            if stopped_tenant in ("", tenant) and stopped_group in ("", group):
                return Declined("kill_switch", f"the kill switch is on for {stopped_group or 'all actions'}")
        if self._policy is None:
            return Declined("policy_unavailable", "the policy file is missing or invalid, so every action is denied")
        return None

    def decide(self, proposal: Proposal) -> tuple[Decision, str]:
        """For what was released already, and so has its budgets. Also gives the policy's version."""
        assert self._policy is not None
        return decide(self._policy, proposal.case, self.now), self._policy.version

    @property
    def has_policy(self) -> bool:
        return self._policy is not None

    def charge_past_release(self, case: Case) -> str:
        """Charge the current period of each budget that selects `case`, past its cap too. Returns the counter ids.

        Do not combine it with `rule_on` in one transaction, whose releases could then pass a cap.
        """
        assert self._policy is not None
        budgets = [budget for budget in self._policy.scope(case).budgets if getattr(case, budget.per)]
        meters = self._spending.meters(budgets, case, shadow=False)
        for meter in meters:
            meter.may_exceed_cap = True
        self._spending.charge(meters, case)
        return "".join(meter.id for meter in meters)

    async def rule_on(self, proposals: Sequence[Proposal], *, approved: bool = False) -> list[Ruling]:
        """Decide those that the gate is open to, in order. What is allowed is released with the commit."""
        if not proposals:
            return []
        policy, spending = self._policy, self._spending
        assert policy is not None
        decisions = [decide(policy, proposal.case, self.now) for proposal in proposals]
        if policy.duplicate_window and not approved:
            await require_approval_for_duplicates(self.driver, proposals, decisions, self.now, policy.duplicate_window)
        meters = [
            spending.meters(decision.budgets, proposal.case, decision.shadow) if decision.verdict != "deny" else []
            for proposal, decision in zip(proposals, decisions, strict=True)
        ]
        await spending.read(self.driver)
        return [self._rule(*each, policy.version, approved) for each in zip(proposals, decisions, meters, strict=True)]

    def _rule(
        self, proposal: Proposal, decision: Decision, meters: list[Meter], version: str, approved: bool
    ) -> Ruling:
        ruling = Ruling("denied", decision.verdict, decision.rule, version, decision.code, decision.reason)
        due = decision.verdict == "allow" or (approved and decision.verdict == "ask")
        if due and (budget := self._spending.exceeded(meters, proposal.case)):
            reason = f"this would pass the cap of budget {budget.id}"
            ruling, due = Ruling("denied", "deny", budget.id, version, "over_budget", reason), False
        if due:
            self._spending.charge(meters, proposal.case)
        if decision.shadow:
            ruling.status, ruling.stage = "shadowed", "SHADOWED"
        elif due:
            self._release(proposal, ruling, meters)
        elif ruling.verdict == "ask":
            assert decision.expires_after is not None
            ruling.status, ruling.stage = "awaiting_approval", "APPROVAL_REQUESTED"
            ruling.expires_at = self.now + decision.expires_after
        return ruling

    def _release(self, proposal: Proposal, ruling: Ruling, meters: list[Meter]) -> None:
        self.released.append(proposal)
        action = proposal.action
        ruling.status = "pending" if action.receipt or action.effect else "fulfilled"
        ruling.stage = "ATTEMPT_CREATED" if action.effect else "RELEASED"
        ruling.counters = "".join([meter.id for meter in meters]) or None

    async def write(self) -> None:
        messages, effects = [], []
        traced = tracing.is_on()
        for each in self.released:
            origin = await lineage.origin(self.driver, each) if traced else None
            if (effect := each.action.effect) is None:
                messages.append(each.message if origin is None else tracing.created(each.message, origin))
            else:
                effects.append(effect_row(effect, each.message, each.case.tenant, each.key, OVERSEER, origin))
        await enqueue_sealed(self.driver, messages)
        await insert_effects(self.driver, effects)
        await self._spending.write(self.driver)


class _UncountedBudgetsError(Exception):
    """The counters were kept for other budget definitions than those of this gateway's policy."""


@dataclass
class Gateway:
    """What deciding takes."""

    engine: AsyncEngine
    policy: PolicyFile
    actions: Actions = field(default_factory=Actions)
    _kept_version: str | None = None
    _definitions: tuple[Policy, BudgetDefinitions] | None = None
    _recount_task: asyncio.Task[None] | None = None

    async def through_gate(self, work: Callable[[Gate], Awaitable[T]]) -> T:
        """Run `work` and commit, again from the start if it was overtaken. After an error it may have committed."""
        async with asyncio.timeout(DEADLINE_S):
            while True:
                try:
                    return await self._attempt(work)
                except _UncountedBudgetsError:
                    await self.recount_budgets()
                except Overtaken, UniqueViolationError:
                    continue
                except Exception as error:
                    if not is_contention(error):
                        raise

    async def _attempt(self, work: Callable[[Gate], Awaitable[T]]) -> T:
        policy = await self.current_policy()
        async with transaction(self.engine, idle_limit_s=DEADLINE_S, lock_timeout_s=DEADLINE_S) as driver:
            gate = await Gate.open(driver, policy)
            if policy is not None and gate.budgets_digest != self._get_definitions(policy).digest:
                raise _UncountedBudgetsError
            result = await work(gate)
            await gate.write()
            if gate.released:
                fault_point("gateway.before_commit")
        if gate.released:
            fault_point("gateway.after_commit")
        return result

    async def current_policy(self) -> Policy | None:
        policy = await self.policy.current()
        if policy is not None and policy.version != self._kept_version:
            async with transaction(self.engine) as driver:
                await driver.execute(_KEEP_POLICY, policy.version, policy.text)
            self._kept_version = policy.version
        return policy

    async def recount_budgets(self) -> None:
        """Count earlier releases for the current policy's budgets, unless that has been done.

        The count continues if the caller is cancelled, since it may take longer than a request's timeout.
        """
        if self._recount_task is None or self._recount_task.done():
            self._recount_task = asyncio.create_task(self._run_recount())
        await asyncio.shield(self._recount_task)

    async def cancel_recount(self) -> None:
        await abandon(self._recount_task)

    async def _run_recount(self) -> None:
        while (policy := await self.policy.current()) is not None:
            try:
                await recount_budgets(self.engine, self._get_definitions(policy), self.actions.group_by_action)
                return
            except Exception as error:
                if not is_contention(error):
                    raise

    def _get_definitions(self, policy: Policy) -> BudgetDefinitions:
        if self._definitions is None or self._definitions[0] is not policy:
            self._definitions = policy, build_budget_definitions(policy, self.actions.group_by_action)
        return self._definitions[1]
