"""Ends the waits that no request or message will end."""

import math
import time

from counterfoil.gateway.approvals import expire
from counterfoil.gateway.gate import Gateway
from counterfoil.gateway.lost_releases import charge_lost_releases
from counterfoil.gateway.outcomes import ANSWER, UNRELEASED_STATUSES, settle
from counterfoil.runtime import Worker, transaction

# Acceptance and the receipt's listener each check for the other, so this scan finds only concurrent commits.
UNRELEASED_SCAN_INTERVAL_S = 60

_PAGE = 1000

_READ_PAGE = f"""
SELECT tenant, position, id, (SELECT true {ANSWER}) AS answered FROM gateway.intents
WHERE status = $1 AND (tenant, position) > ($2, $3) ORDER BY tenant, position LIMIT {_PAGE}
"""


class Housekeeper(Worker):
    """Expires approvals, keeps budgets counted, and scans for receipts that committed before their intent."""

    name = "gateway housekeeping"
    longest_pause_s = shortest_pause_s = 0.5

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._cursors: dict[str, tuple[str, int]] = {}
        self._unscanned_statuses: list[str] = []
        self._scan_ended_at = -math.inf
        self._counted_version: str | None = None

    async def step(self) -> bool:
        await self._recount_after_policy_change()
        settled = [await self._settle_page("pending"), await self._settle_unreleased_page()]
        expired_count = await expire(self._gateway.engine)
        return await charge_lost_releases(self._gateway) or expired_count > 0 or any(settled)

    async def close(self) -> None:
        await self._gateway.cancel_recount()

    async def _recount_after_policy_change(self) -> None:
        """Once per version, so that idle replicas with different policies do not recount in turn."""
        policy = await self._gateway.policy.current()
        if policy is not None and policy.version != self._counted_version:
            await self._gateway.recount_budgets()
            self._counted_version = policy.version

    async def _settle_unreleased_page(self) -> bool:
        """Continue the scan of all unreleased intents, or start one if the last is `UNRELEASED_SCAN_INTERVAL_S` old."""
        if not self._unscanned_statuses:
            if time.monotonic() - self._scan_ended_at < UNRELEASED_SCAN_INTERVAL_S:
                return False
            self._unscanned_statuses = list(UNRELEASED_STATUSES)
        status = self._unscanned_statuses[0]
        has_settled = await self._settle_page(status)
        if status not in self._cursors:
            self._unscanned_statuses.remove(status)
            self._scan_ended_at = time.monotonic()
        return has_settled

    async def _settle_page(self, status: str) -> bool:
        """Apply the stored receipts of the next page of intents with `status`, and return whether there were any."""
        async with transaction(self._gateway.engine) as driver:
            page = await driver.fetch(_READ_PAGE, status, *self._cursors.get(status, ("", 0)))
            if answered := [row["id"].hex for row in page if row["answered"]]:
                await settle(driver, answered)
        if len(page) == _PAGE:
            self._cursors[status] = page[-1]["tenant"], page[-1]["position"]
        else:
            self._cursors.pop(status, None)
        return bool(answered)
