"""Applies the kill switch to every send, whether or not the effect has an overseer."""

from collections.abc import Sequence

from counterfoil.consumers.effects.progress import Progress, Withheld
from counterfoil.runtime import Driver

_STOPPED = Withheld("kill_switch", "the kill switch is on for all actions", final=False)


async def find_stopped_sends(connection: Driver, effects: Sequence[Progress]) -> dict[str, Withheld]:
    """Return a temporary denial, by effect id, for each send that a switch for all actions covers.

    No switch can be enabled until the caller's transaction ends. Look-ups change nothing, and are never stopped.
    Only the gateway knows an action's group, so its overseer applies the switches for one group.
    """
    sends = [effect for effect in effects if effect.state == "scheduled"]
    if not sends:
        return {}
    tenants = set(await connection.fetchval("SELECT counterfoil.lock_stopped_tenants()"))
    return {send.id: _STOPPED for send in sends if "" in tenants or send.tenant in tenants}
