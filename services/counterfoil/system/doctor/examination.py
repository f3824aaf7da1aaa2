from collections.abc import Collection
from dataclasses import replace

from counterfoil.consumers import Consumer
from counterfoil.consumers.effects import Provider
from counterfoil.gateway import Actions, ReceiptKeeper
from counterfoil.gateway.policy import PolicyError, read_policy
from counterfoil.runtime import LIBRARY_SCHEMA, Schema, Settings
from counterfoil.system.doctor.findings import Finding, Findings
from counterfoil.system.doctor.kafka import examine_kafka
from counterfoil.system.doctor.postgres import examine_postgres
from counterfoil.system.migration import home_of, named_or_built_in
from counterfoil.system.needs import needs_of


async def examine(
    settings: Settings,
    parts: Collection[Consumer | Provider] = (),
    topics: Collection[str] = (),
    *,
    actions: Actions | None = None,
    accept: Collection[str] = (),
) -> list[Finding]:
    """For these or, given none, gateway and ledger. `accept` holds `CHECK` or `CHECK:SUBJECT` of known risks."""
    parts = named_or_built_in(parts, topics, actions)
    needs = needs_of(settings, parts, topics, actions=actions)
    homes = [home_of(part, settings) for part in parts] + ([(settings, [LIBRARY_SCHEMA])] if topics else [])
    databases: dict[str, tuple[Settings, list[Schema]]] = {}
    for home, schemas in homes:
        subject = "database" if home.database_url == settings.database_url else "ledger-database"
        databases.setdefault(subject, (home, []))[1].extend(schemas)

    report: list[Finding] = []
    partitions_read: dict[str, int] = {}
    for subject, (home, schemas) in databases.items():
        partitions_read |= await examine_postgres(Findings(report, subject), home, list(dict.fromkeys(schemas)))
    consumers = [part for part in parts if isinstance(part, Consumer)]
    await examine_kafka(Findings(report, "kafka"), settings, needs, consumers, partitions_read)
    for consumer in consumers:
        for line in consumer.list_undeclared_answers():
            detail, _, fix = line.rpartition(": ")
            Findings(report, consumer.name).add("warning", "answers", detail, fix)
    if any(isinstance(part, ReceiptKeeper) for part in parts):
        _examine_policy(Findings(report, "gateway"), settings, actions or Actions())
    return [_unless_accepted(finding, accept) for finding in report]


def _examine_policy(found: Findings, settings: Settings, actions: Actions) -> None:
    try:
        found.add("ok", "policy", f"version {read_policy(settings.policy_file, actions.group_by_action).version}")
    except PolicyError as error:
        for fault in error.faults:
            where = f"line {fault.line}: " if fault.line else ""
            found.add("failure", "policy", f"{where}{fault.cause}: every action is denied", fault.fix)


def _unless_accepted(finding: Finding, accept: Collection[str]) -> Finding:
    named = finding.check in accept or f"{finding.check}:{finding.subject}" in accept
    return replace(finding, level="accepted") if named and finding.level in ("warning", "failure") else finding
