"""`kill-switch`, `trace` and `shadow`."""

import json as jsonlib
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import shell, targets

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

    from counterfoil.gateway import Stage

commands = typer.Typer()
switch = typer.Typer(name="kill-switch", help="Stop releasing actions, on every replica at once.", no_args_is_help=True)
commands.add_typer(switch)

Tenant = Annotated[str | None, typer.Option(help="Default: every tenant.")]
Group = Annotated[str | None, typer.Option(help="Default: every group of actions.")]
Reason = Annotated[str, typer.Option(help="For the audit.")]


@switch.command()
def on(
    reason: Reason = "none given",
    group: Group = None,
    tenant: Tenant = None,
    actions: targets.ActionModules = None,
    json: shell.Json = False,
) -> None:
    """Once this returns, no action is released and no effect is claimed for a send. Released messages still run."""
    from counterfoil.contracts import DEFAULT_TENANT
    from counterfoil.gateway import list_keys

    # A misspelt name would stop nothing, and look as if it had.
    with shell.explained():
        if group is not None and group not in (groups := targets.load_actions(actions).groups):
            shell.fail(f"no action is in group {group!r}; the groups are {', '.join(groups)}. Is --actions missing?")
    if tenant not in (None, DEFAULT_TENANT) and not shell.run(targets.on_gateway(list_keys, tenant)):
        shell.fail(f"tenant {tenant!r} has no API key; `counterfoil keys list` shows the tenants")
    _change(True, tenant, group, reason, json)


@switch.command()
def off(reason: Reason = "none given", group: Group = None, tenant: Tenant = None, json: shell.Json = False) -> None:
    """Lift the switch that has exactly this group and tenant."""
    _change(False, tenant, group, reason, json)


def _change(on: bool, tenant: str | None, group: str | None, reason: str, json: bool) -> None:
    from counterfoil.gateway import set_switch

    shell.run(targets.on_gateway(set_switch, on, tenant=tenant, group=group, actor=shell.actor(), reason=reason))
    list_(json)


@switch.command("list")
def list_(json: shell.Json = False) -> None:
    """Show the switches that are on."""
    from counterfoil.gateway import list_switches

    switches = shell.run(targets.on_gateway(list_switches))
    if json:
        shell.print_json(switches)
    elif switches:
        rows = [
            (each.tenant or "all", each.group or "all", f"{each.thrown_at:%F %T}", each.actor, each.reason)
            for each in switches
        ]
        shell.print_table("Kill switches that are on", ("tenant", "group", "since (UTC)", "by", "reason"), rows)
    else:
        print("No kill switch is on.")


@commands.command()
def trace(
    name: Annotated[str, typer.Argument(metavar="ID", help="A trace's id, an intent's id, `controls`, or a key.")],
    tenant: Annotated[str | None, typer.Option(help="Needed with an idempotency key.")] = None,
    json: shell.Json = False,
) -> None:
    """Show every stage from request to receipt."""
    stages = shell.run(targets.on_gateway(_stages, name, tenant))
    if not stages:
        shell.fail("nothing has that id. With an idempotency key, give --tenant")
    if json:
        shell.print_json({"stages": stages})
        return
    rows = [
        (
            *(f"{each.at:%F %T.%f}"[:-3], each.stage, each.actor_name or each.actor, each.intent and each.intent[:8]),
            *(
                each.policy_version,
                each.rule,
                each.attempt,
                each.detail and jsonlib.dumps(each.detail, ensure_ascii=False),
            ),
        )
        for each in stages
    ]
    shell.print_table("Trace", ("at (UTC)", "stage", "actor", "intent", "policy", "rule", "attempt", "detail"), rows)


async def _stages(engine: AsyncEngine, name: str, tenant: str | None) -> list[Stage]:
    from counterfoil.gateway import CONTROL_TRACE, find_intent, intent_id, is_id, read_trace

    ids = [CONTROL_TRACE] if name == "controls" else filter(is_id, (name, intent_id(tenant, name) if tenant else ""))
    for id in ids:
        intent = await find_intent(engine, tenant, id)
        trace_id, only = (id, None) if intent is None else (intent.trace_id, id)
        if stages := await read_trace(engine, trace_id, tenant=tenant, intent=only, limit=None):
            return stages
    return []


@commands.command()
def shadow(tenant: Tenant = None, json: shell.Json = False) -> None:
    """For each action in shadow, how often the gateway agreed with what really happened."""
    from counterfoil.gateway import shadow_report

    report = shell.run(targets.on_gateway(shadow_report, tenant))
    if json:
        shell.print_json(report)
        return
    rows = [
        (
            each.tenant,
            each.action,
            each.shadowed,
            each.reviewed,
            "-" if each.agreement is None else f"{each.agreement:.1%}",
        )
        for each in report
    ]
    shell.print_table("Shadow mode", ("tenant", "action", "shadowed", "reviewed", "agreement"), rows)
