"""Each console page and `status`, with 5,000 operations stored and with 5 million.

History is made by SQL. What waits for a person is made through the product, and is the same at both sizes.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from statistics import median
from time import perf_counter

import asyncpg
import httpx

from benchmarks.checks import CheckFailed, check_count
from benchmarks.lab import PATIENCE_S, Lab, Site
from benchmarks.race import Figures, Score, Scores, once_each
from counterfoil.consumers.admin import Status, status
from counterfoil.gateway import intent_id
from counterfoil.local import free_port
from counterfoil.runtime import open_engine
from counterfoil.showcase import is_ready, sample
from counterfoil.showcase.provisioning import TENANT, provision

_SMALL, _LARGE = 5000, 5_000_000
_TIMINGS, _COMMAND_TIMINGS = 9, 3

# Ids are spread over their whole range, in rising order, which loads several times faster.
_EACH = f"""
(SELECT n, (lpad(to_hex(n * (4294967295 / $1::bigint)), 8, '0') || repeat('0', 24))::uuid AS id,
        '{TENANT}' AS tenant, 'old-' || n AS key, decode(repeat('00', 32), 'hex') AS hash
 FROM generate_series(1, $1::bigint, {{step}}) n) each
"""
# Each has its step: it adds a row for every so many operations. The lists load side by side.
_HISTORY = (
    (
        (
            1,
            """INSERT INTO gateway.intents (id, created_at, tenant, operation, trace_id, proposer, action, params, sent,
                   account, amount_minor, currency, type, fingerprint, verdict, status, rule, policy_version)
               SELECT id, now(), tenant, key, id, 'old', 'credit', '{}', '',
                   CASE WHEN n % 10 = 1 THEN 'busy' ELSE 'old-' || n / 100 END, 100, 'EUR', 'credit.requested', hash,
                   'allow', CASE n % 50 WHEN 0 THEN 'shadowed' WHEN 1 THEN 'refused' ELSE 'fulfilled' END, 'old', 'old'
               FROM""",
        ),
        (
            20,
            """INSERT INTO counterfoil.effects (id, tenant, type, operation, data, fingerprint, deadline_s, remembers_s,
                   max_sends, first_retry_s, overseer, state)
               SELECT id, tenant, 'sample.payout', key, '{}', hash, 1, 0, 1, 1, '', 'succeeded' FROM""",
        ),
        (
            20,
            """INSERT INTO gateway.counters (id, tenant, budget, subject, currency, starts_at, spent)
               SELECT id, tenant, 'monthly-per-account', key, 'EUR', '2000-01-01', 100 FROM""",
        ),
        (
            1000,
            """INSERT INTO counterfoil.parked (owner, lane, state, attempts, cause, topic, partition, kafka_offset,
                   timestamp_ms, headers, tenant, type, operation)
               SELECT 'ledger', id, 'dismissed', 1, 'unreadable', 'old', 0, n, 0, decode('90', 'hex'),
                   tenant, 'old', key FROM""",
        ),
        (
            1000,
            """INSERT INTO counterfoil.conflicts (inbox_id, fingerprint, consumer, tenant, type, operation, topic,
                   partition, kafka_offset)
               SELECT id, hash, 'ledger', tenant, 'credit.requested', key, 'old', 0, n FROM""",
        ),
    ),
    (
        (
            1,
            """INSERT INTO counterfoil.inbox (id, consumer, tenant, type, operation, outcome, fingerprint)
               SELECT id, 'ledger', tenant, 'credit.requested', key, 'applied', hash FROM""",
        ),
        (
            1,
            """INSERT INTO gateway.audit (tenant, trace_id, intent_id, stage, actor)
               SELECT tenant, id, id, 'POLICY_DECIDED', 'gateway' FROM""",
        ),
    ),
)

_ID = intent_id(TENANT, "refund-7001")
_GROUP = "database=main&owner=ledger&cause=unreadable"
# Each with what its answer must hold.
_PAGES = {
    "overview": ("/", "2,030.00 EUR"),
    "chart": ("/throughput", "Throughput"),
    "operations": ("/operations", "refund-7006"),
    "later_operations": ("/operations?before=2500", ">old-2499<"),
    "by_status": ("/operations?status=denied", "refund-7003"),
    "by_key": ("/operations?q=refund-7001", "25.00 EUR"),
    "by_message_key": ("/operations?q=legacy-credit-1", "Dead"),
    "by_receipt": (f"/operations?q={_ID}-0", "refund-7001"),
    "by_trace": (f"/operations?q={_ID}", "Every stage"),
    "by_quiet_account": ("/operations?q=wallet-closed", "refund-7002"),
    "by_busy_account": ("/operations?account=busy", "Next page"),
    "by_account_and_status": ("/operations?account=busy&status=denied", "Nothing to list"),
    "by_nothing": ("/operations?q=unheard-of", "Nothing to list"),
    "timeline": (f"/operation?tenant={TENANT}&key=refund-7001", "3 duplicates absorbed"),
    "held_timeline": (f"/operation?tenant={TENANT}&key=payout-881", "held for a person"),
    "trace": (f"/trace?id={_ID}", "Succeeded"),
    "approvals": ("/approvals", "1,250.00 EUR"),
    "holds": ("/holds", "480.00 EUR"),
    "dead_letters": ("/dead-letters", "<strong>3</strong>"),
    "dead_letter_group": (f"/dead-letters/group?{_GROUP}", "legacy-credit-2"),
    "dead_letter": ("/dead-letters/letter?database=main&id=1", "Dismissed"),
    "dead_letter_count": (f"/dead-letters/change?verb=dismiss&{_GROUP}", "Dismiss 3 dead letters"),
    "shadow": ("/shadow", "88.9%"),
    "budgets": ("/budgets", "wallet-4560"),
    "controls": ("/controls", "1 process"),
    "audit": ("/audit", "Signed in"),
}

Probe = Callable[[], Awaitable[None]]


async def run(lab: Lab) -> Scores:
    """`slowdown` has each page's ratio, and `worst_ms` is the time of the page whose ratio is highest."""
    small: Figures = {}
    large: Figures = {}
    scores = await once_each(lab, {"slowdown": partial(_compare, lab, small, large)})
    failure = scores["slowdown"].failure
    return scores | {
        name: Score([figures], None if failure else figures, failure)
        for name, figures in (("small", small), ("large", large))
    }


async def _compare(lab: Lab, small: Figures, large: Figures) -> Figures:
    sizes = _SMALL, max(lab.sized(_LARGE), _SMALL)
    slowdowns = {}
    async with AsyncExitStack() as stack:
        sites = [await stack.enter_async_context(_filled(lab, size)) for size in sizes]
        for name in sites[0]:
            timings = _COMMAND_TIMINGS if name == "status_command" else _TIMINGS
            # In turns, so that a drifting machine favours neither.
            turns = [[await _time_ms(probes[name]) for probes in sites] for _ in range(timings)]
            small[f"{name}_ms"], large[f"{name}_ms"] = map(median, zip(*turns, strict=True))
            slowdowns[name] = large[f"{name}_ms"] / small[f"{name}_ms"]
    worst = max(slowdowns, key=slowdowns.__getitem__)
    for figures, size in zip((small, large), sizes, strict=True):
        figures |= {"worst_ms": figures[f"{worst}_ms"], "operations": size}
    return {"worst": slowdowns[worst], **slowdowns}


async def _time_ms(probe: Probe) -> float:
    started = perf_counter()
    await probe()
    return (perf_counter() - started) * 1000


@asynccontextmanager
async def _filled(lab: Lab, operations: int) -> AsyncIterator[dict[str, Probe]]:
    async with lab.site(partitions=6) as site, AsyncExitStack() as stack:
        tokens = await provision(site.settings, lab.directory / f"{site.name}-keys.json")
        await asyncio.gather(*(_load(site, statements, operations) for statements in _HISTORY))
        check_count("intents", await site.driver.fetchval("SELECT max(position) FROM gateway.intents"), operations)

        # The loaded history counts against the budgets, so the sample's caps would deny every new credit.
        policy = lab.directory / "console-policy.yaml"
        policy.write_text(sample.POLICY.replace("cap: ", "cap: 1000000"))
        port, variables = free_port(), {"COUNTERFOIL_POLICY_FILE": str(policy), "COUNTERFOIL_ACTIONS": sample.ACTIONS}
        stack.enter_context(site.python("counterfoil.cli", "serve", "--port", str(port), env=variables))
        url = f"http://127.0.0.1:{port}"
        await site.until(partial(asyncio.to_thread, is_ready, url), "the services")
        await asyncio.to_thread(sample.make_sample, url, tokens, site.settings)
        engine = await stack.enter_async_context(open_engine(site.settings))

        async def is_settled() -> bool:
            return _is_settled(await status(engine, site.settings))

        async def ask_status() -> None:
            check_count("settled reports", await is_settled(), 1)

        await site.until(is_settled, "the sample to settle")
        await site.settle()
        probes: dict[str, Probe] = {"status": ask_status, "status_command": partial(_run_status, site)}
        for holder, suffix in (("operator", ""), ("admin", "_of_all_tenants")):
            http = await stack.enter_async_context(_signed_in(url, tokens[holder]))
            probes |= {name + suffix: partial(_get, http, *page) for name, page in _PAGES.items()}
        yield probes


async def _load(site: Site, statements: tuple[tuple[int, str], ...], operations: int) -> None:
    driver = await asyncpg.connect(site.url)
    try:
        for step, statement in statements:
            await driver.execute(statement + _EACH.format(step=step), operations)
            # Or autovacuum would start on it during the timed work.
            await driver.execute(f"VACUUM ANALYZE {statement.split()[2]}")
    finally:
        driver.terminate()


def _is_settled(report: Status) -> bool:
    idle = not report.outbox.backlog and {each.lag for each in report.partitions} == {0}
    return idle and [each.dead for each in report.parked] == [3] and [each.state for each in report.effects] == ["held"]


@asynccontextmanager
async def _signed_in(url: str, key: str) -> AsyncIterator[httpx.AsyncClient]:
    async with httpx.AsyncClient(base_url=f"{url}/console", timeout=PATIENCE_S, trust_env=False) as http:
        (token,) = re.findall(r'name="csrf" value="(\w+)"', (await http.get("/sign-in")).text)
        await http.post("/sign-in", data={"csrf": token, "key": key})
        yield http


async def _get(http: httpx.AsyncClient, path: str, expected: str) -> None:
    answer = await http.get(path)
    if answer.status_code != 200 or expected not in answer.text or "so this page lacks" in answer.text:
        raise CheckFailed(f"{path} answered {answer.status_code}, and should hold {expected!r}")


async def _run_status(site: Site) -> None:
    with site.python("counterfoil.cli", "status", "--json") as command:
        command.require_success(timeout_s=PATIENCE_S)
    output = command.log.read_text()
    report, _ = json.JSONDecoder().raw_decode(output, output.rindex('{\n  "databases"'))
    check_count("dead letters", report["databases"]["main"]["parked"][0]["dead"], 3)
